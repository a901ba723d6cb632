"""What a bundle says of the machine that recorded it, and what it must not say."""

import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import llvmlite
import numpy as np

from reprokit.backends.cpu.target import current_target, numba_version
from reprokit.ir.program import Program
from reprokit.ir.table import Table
from reprokit.version import VERSION

_PATH = re.compile(
    r"""(?<![\w./\\-])(?:file://|~)?(?:/[^\s/"'():,]+){2,}/?|\b[A-Za-z]:[\\/][^"'\n:,)]*|\\\\[\w.-]+\\[^\s"']*"""
)
_HOMES = re.compile(r"/(?:home|Users)/")
_FILE_ROOTS = re.compile(r"/(?:root|usr|opt|mnt|tmp|var|private|data|work\w*|srv|content|app|scratch)/")
_FILE_SUFFIX = r"\.[a-z]{1,4}$"
_DISTRIBUTIONS = {"onnxruntime": ("onnxruntime", "onnxruntime-gpu"), "paddle": ("paddlepaddle", "paddlepaddle-gpu")}
_REMOVED = "(removed: it held a path)"


@cache
def _libraries() -> dict[str, str]:
    return {
        "reprokit": VERSION,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "numpy": np.__version__,
        "numba": numba_version(),
        "llvmlite": llvmlite.__version__,
    }


def describe_environment(backends: Iterable[str] = ()) -> dict[str, str]:
    """A fixed list of facts, none of which names a person, a host or a path. Call it after the backends have run."""
    facts = _libraries() | {"cpu": current_target().describe()}
    for name in backends:
        if name == "cuda":
            from reprokit.backends.cuda.gpu import find_gpu

            facts["gpu"] = getattr(find_gpu(), "description", "none")
        elif name in _DISTRIBUTIONS and name in sys.modules:
            facts[name] = sys.modules[name].__version__
        elif name in _DISTRIBUTIONS:
            # The runtime has crashed in a worker, and may do so here too if it is imported.
            from importlib import metadata

            for distribution in _DISTRIBUTIONS[name]:
                with suppress(metadata.PackageNotFoundError):
                    facts[name] = metadata.version(distribution)
    return facts


def environment_changes(recorded: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"{key} was {recorded[key]}, and is {value}" for key, value in now.items() if recorded.get(key, value) != value
    ]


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
