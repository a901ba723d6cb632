"""The few ops around a fault."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from reprokit.debug.examples import POSITION, name_of, with_positions
from reprokit.formats.text import format_value
from reprokit.ir.graph import Op, Value
from reprokit.ir.program import Program
from reprokit.rewriting.surgery import is_constant, used_by

_LONGEST_ATTRIBUTES = 300


class Card(NamedTuple):
    kind: str
    name: str
    types: str
    position: int | None = None
    attributes: str = ""


class Surroundings(NamedTuple):
    before: list[Card]
    ops: list[Card]
    after: list[Card]


class Graph:
    """Who makes and who reads each value, at any depth."""

    def __init__(self, program: Program) -> None:
        self.program = with_positions(program)
        self.ops = list(self.program.walk())
        self._makers = {result: op for op in self.ops for result in op.results}
        self._readers: dict[Value, list[Op]] = {}
        for op in self.ops:
            for value in filter(None, op.operands):
                self._readers.setdefault(value, []).append(op)

    @staticmethod
    def card(op: Op, with_attributes: bool = False) -> Card:
        types = ", ".join(str(result.type) for result in op.results if hasattr(result.type, "dtype"))
        attributes = format_value(op.attributes)[1:-1] if with_attributes and op.attributes else ""
        if len(attributes) > _LONGEST_ATTRIBUTES:
            attributes = f"{attributes[:_LONGEST_ATTRIBUTES]}…"
        return Card("constant" if is_constant(op) else op.kind, name_of(op), types, op.notes[POSITION], attributes)

    def _source(self, value: Value) -> Card:
        return self.card(self._makers[value]) if value in self._makers else Card("input", value.name, str(value.type))

    def around(self, positions: Sequence[int]) -> Surroundings:
        ops = [self.ops[position] for position in positions]
        results = [result for op in ops for result in op.results]
        before = [self._source(value) for op in ops for value in used_by(op) if value not in results]
        after = [self.card(reader) for result in results for reader in self._readers.get(result, ())]
        outputs = zip(self.program.output_names, self.program.body.results, strict=True)
        after += [Card("output", name, str(value.type)) for name, value in outputs if value in results]
        return Surroundings(
            list(dict.fromkeys(before)),
            [self.card(op, with_attributes=True) for op in ops],
            [card for card in dict.fromkeys(after) if card.position not in positions],
        )
