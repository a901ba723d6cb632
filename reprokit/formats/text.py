"""Programs as text, for reading only."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from reprokit.errors import refusing_deep_nesting
from reprokit.ir.columns import rows_in_order
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.nodes import brief
from reprokit.ir.program import Program
from reprokit.ir.tensors import tensor_digest
from reprokit.ir.types import type_of_array

_SHOWN_ELEMENTS = 8
_DEEPEST_INDENT = 40


class Line(NamedTuple):
    text: str
    op: Op | None = None


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name from a file cannot inject terminal escape sequences."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _word(name: str) -> str:
    return name if re.fullmatch(r"[\w./:-]+", name) else repr(name)


def format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.size > _SHOWN_ELEMENTS:
            return f"{type_of_array(value)}#{tensor_digest(value)[:4].hex()}"
        return f"{type_of_array(value)}({', '.join(map(str, value.flat))})"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_word(str(key))}: {format_value(item)}" for key, item in value.items()) + "}"
    return str(value) if isinstance(value, np.generic) else brief(value, 200)


def _attributes(attributes: Mapping[str, Any]) -> str:
    return f" {format_value(attributes)}" if attributes else ""


def program_lines(program: Program) -> Iterator[Line]:
    names: dict[Value | None, str] = {None: "none"}
    taken: set[str] = set()
    for row in rows_in_order(program.body):
        for value in row.results:
            name = _word(value.name) if value.name else str(len(names) - 1)
            names[value] = "%" + (f"{name}#{len(names) - 1}" if name in taken else name)
            taken.add(name)

    def declared(values: tuple[Value, ...]) -> str:
        return ", ".join(f"{names[value]}: {value.type}" for value in values)

    def used(values: tuple[Value | None, ...]) -> str:
        return ", ".join(names[value] for value in values)

    body = program.body
    yield Line(f"program({declared(body.arguments)}){_attributes(program.attributes)}")
    outputs = (f"{_word(name)}: {names[value]}" for name, value in zip(program.output_names, body.results, strict=True))
    pending: list[tuple[int, Any]] = [(1, f"return {', '.join(outputs)}"), *((1, op) for op in reversed(body.ops))]
    while pending:
        depth, item = pending.pop()
        indent = "  " * min(depth, _DEEPEST_INDENT)
        if isinstance(item, str):
            yield Line(indent + item)
        elif isinstance(item, Region):
            yield Line(f"{indent}region({declared(item.arguments)})")
            pending += [(depth + 1, f"yield {used(item.results)}"), *((depth + 1, op) for op in reversed(item.ops))]
        else:
            results = f"{declared(item.results)} = " if item.results else ""
            label = f"  # {_word(item.label)}" if item.label else ""
            call = f"{_word(item.kind)}({used(item.operands)}){_attributes(item.attributes)}"
            yield Line(indent + results + call + label, item)
            pending += [(depth + 1, region) for region in reversed(item.regions)]


@refusing_deep_nesting("printed")
def to_text(program: Program) -> str:
    return printable("\n".join(line.text for line in program_lines(program)))
