"""Two programs side by side around their first difference, with insertions and deletions aligned."""

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from typing import Any

from reprokit.formats.text import Line, program_lines
from reprokit.ir.equality import AccessPath, Mismatch, structural_digest
from reprokit.ir.program import Program

_WINDOW, _CONTEXT, _MOST_LINES = 400, 3, 40


def _line_number(program: Program, lines: list[Line], path: AccessPath) -> int:
    """The line that a path leads to."""
    steps = re.match(r"<root>((?:\.(?:ops|regions)\[\d+\])*)(.*)", str(path), re.S)
    assert steps
    place: Any = program.body
    op = None
    for name, position in re.findall(r"\.(\w+)\[(\d+)\]", steps[1]):
        place = getattr(place, name)[int(position)]
        op = place if name == "ops" else op
    if op is None:
        return len(lines) - 1 if steps[2].startswith((".output", ".ops")) else 0
    return next(number for number, line in enumerate(lines) if line.op is op)


def _keys(lines: list[Line]) -> list[Any]:
    """What makes two lines the same. Value numbers shift with every insertion, so they are left out."""

    def key(line: Line) -> Any:
        if line.op is None:
            return re.sub(r"%\S+?(?=[:,)]|$)", "%", line.text)
        op, indent = line.op, len(line.text) - len(line.text.lstrip())
        details = structural_digest((op.attributes, [result.type for result in op.results]))
        return indent, op.kind, len(op.operands), details

    return list(map(key, lines))


def aligned_lines(left: Program, right: Program, mismatch: Mismatch) -> Iterator[tuple[str, str]]:
    """Pairs of a mark (`-`, `+`, a space, or `@` for a gap) and a line."""
    sides, keys, first = [], [], []
    for program, path in zip((left, right), mismatch[:2], strict=True):
        lines = list(program_lines(program))
        number = _line_number(program, lines, path)
        start = max(number - _CONTEXT, 0)
        sides.append(lines[start : number + _WINDOW])
        keys.append(_keys(sides[-1]))
        first.append(number - start)
    is_at_an_op = ".regions" not in str(mismatch.left_path).rpartition(".ops")[2]
    if is_at_an_op and keys[0][: first[0] + 1] == keys[1][: first[1] + 1]:
        # The lines differ only in which values they use.
        keys[0][first[0]] = None
    shown = 0
    for group in SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_grouped_opcodes(_CONTEXT):
        if shown:
            yield "@", "..."
        for marked in _marked(group, *sides):
            shown += 1
            if shown > _MOST_LINES:
                yield "@", "... and more"
                return
            yield marked


def _marked(changes: Iterable[Any], left: list[Line], right: list[Line]) -> Iterator[tuple[str, str]]:
    for change, left_start, left_end, right_start, right_end in changes:
        for line in left[left_start:left_end]:
            yield " " if change == "equal" else "-", line.text
        if change != "equal":
            yield from (("+", line.text) for line in right[right_start:right_end])
