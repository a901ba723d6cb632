"""Taking file paths, which name people and machines, out of what a bundle says."""

import os
import re
from dataclasses import replace
from typing import Any

from reprokit.ir.program import Program
from reprokit.ir.table import Table

_PATH = re.compile(
    r"""(?<![\w./\\-])(?:file://|~)?(?:/[^\s/"'():,]+){2,}/?|\b[A-Za-z]:[\\/][^"'\n:,)]*|\\\\[\w.-]+\\[^\s"']*"""
)
_HOMES = re.compile(r"/(?:home|Users)/")
_FILE_ROOTS = re.compile(r"/(?:root|usr|opt|mnt|tmp|var|private|data|work\w*|srv|content|app|scratch)/")
_FILE_SUFFIX = r"\.[a-z]{1,4}$"
_REMOVED = "(removed: it held a path)"


def _is_path(text: str) -> bool:
    if not text.startswith("/") or re.search(_FILE_SUFFIX, text) or os.path.exists("/".join(text.split("/")[:3])):
        return True
    # A module may be called `var` or `data`. The labels of its nodes end in the kind of an op, which has a capital.
    return bool(_HOMES.match(text) or (_FILE_ROOTS.match(text) and not text.rpartition("/")[2][:1].isupper()))


def without_paths(text: str) -> str:
    """Keeps the last part of each path. The label of an exported node, such as /encoder/MatMul, is not one."""

    def shortened(match: re.Match[str]) -> str:
        if not _is_path(match[0]):
            return match[0]
        *folders, last = re.split(r"[\\/]", match[0].rstrip("\\/"))
        # A home folder such as first.last is not a file's name.
        return f".../{last}" if re.search(_FILE_SUFFIX, last) and folders[-1:] not in (["home"], ["Users"]) else "..."

    return _PATH.sub(shortened, text)


def without_private_notes(program: Program) -> Program:
    """Exporters leave stack traces and file names in doc strings and metadata. None of that is structure."""

    def cleaned(table: Table, strings: list[str]) -> Table:
        programs: list[Any] = list(table.programs)
        return replace(table, strings=strings, programs=list(map(without_private_notes, programs)), _objects={})

    columns = program.columns
    strings = [
        _REMOVED if _PATH.search(text) and text != without_paths(text) else text for text in columns.notes.strings
    ]
    if strings == columns.notes.strings and not columns.table.programs:
        return program
    changed = replace(
        columns, notes=cleaned(columns.notes, strings), table=cleaned(columns.table, columns.table.strings)
    )
    return Program.from_columns(changed).validated()
