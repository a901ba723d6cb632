"""Taking from one of our files the definitions that a script needs, so that their logic is written only once."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

_Function = (ast.FunctionDef, ast.AsyncFunctionDef)


class Excerpt(NamedTuple):
    imports: list[str]
    source: str
    names: set[str]
    """All that it defines."""


def _annotation_spans(source: bytes) -> Iterator[tuple[int, int]]:
    starts = [0, *(match.end() for match in re.finditer(b"\n", source))]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, _Function):
            annotation, mark = node.returns, b" ->"
        elif isinstance(node, ast.arg) or (isinstance(node, ast.AnnAssign) and node.value):
            annotation, mark = node.annotation, b":"
        else:
            continue
        if annotation and annotation.end_lineno and annotation.end_col_offset:
            start = source.rindex(mark, 0, starts[annotation.lineno - 1] + annotation.col_offset)
            yield start, starts[annotation.end_lineno - 1] + annotation.end_col_offset


def _without_annotations(text: str) -> str:
    source = text.encode()
    for start, end in sorted(_annotation_spans(source), reverse=True):
        source = source[:start] + source[end:]
    return re.sub(r"  # type: ignore\S*", "", source.decode())


def _names(statement: ast.AST, context: type) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def _defined_by(statement: ast.stmt) -> set[str]:
    return {statement.name} if isinstance(statement, (*_Function, ast.ClassDef)) else _names(statement, ast.Store)


def _used_by(statement: ast.stmt) -> set[str]:
    """Without its parameters and local variables."""
    parameters = {node.arg for node in ast.walk(statement) if isinstance(node, ast.arg)}
    return _names(statement, ast.Load) - _names(statement, ast.Store) - parameters


def _imports(statements: Iterable[ast.stmt], used: set[str]) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            statement.names = [x for x in statement.names if (x.asname or x.name).partition(".")[0] in used]
            if statement.names:
                yield ast.unparse(statement)


def excerpt(module: ModuleType, wanted: Iterable[str]) -> Excerpt:
    """The top-level definitions of `wanted` and all that they use, with their comments and without annotations."""
    text = _without_annotations(Path(str(module.__file__)).read_text(encoding="utf-8"))
    statements, lines = ast.parse(text).body, text.split("\n")
    used, kept = set(wanted), list[ast.stmt]()
    while new := [own for own in statements if own not in kept and _defined_by(own) & used]:
        kept += new
        used = used.union(*map(_used_by, new))
    source, is_after_block = "", False
    for statement in sorted(kept, key=lambda own: own.lineno):
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        is_block = isinstance(statement, (*_Function, ast.ClassDef))
        source += "\n\n\n" if is_block or is_after_block else "\n"
        source += "\n".join(lines[first - 1 : statement.end_lineno])
        is_after_block = is_block
    return Excerpt(list(_imports(statements, used)), source.strip(), set().union(*map(_defined_by, kept)))
