"""The values that an example takes in our own run, also inside its loops and branches."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from reprokit.debug.examples import POSITION
from reprokit.debug.oracle import Oracle
from reprokit.ir.graph import Op, Value
from reprokit.ops.traits import traits_of
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter, Example, Values


class ObservedValues(Values):
    """Inside a loop, those of the first iteration. A branch that is not taken has none, or with
    `all_branches` those that it would have had.

    Nothing runs until a value is asked for, since several passes never ask.
    """

    def __init__(self, oracle: Oracle, example: Example, all_branches: bool = False) -> None:
        self._oracle, self._example, self._all_branches = oracle, example, all_branches

    @cached_property
    def _top_level(self) -> Values:
        return self._oracle.observe(self._example)

    @cached_property
    def _inner(self) -> Values:
        holders = [op for op in self._example.program.ops if op.regions]
        return {value: known for holder in holders for value, known in self._inside(holder)}

    def _bodies(self, holder: Op) -> Iterator[Example]:
        program, values = self._example.program, self._top_level
        if not (self._all_branches and traits_of(holder).is_branch) or any(own.arguments for own in holder.regions):
            yield from islice(self._oracle.region_examples(Cutter(program), holder, values), len(holder.regions))
        elif all(value in values for value in surgery.used_by(holder)):
            for region in holder.regions:
                made = surgery.made_by(surgery.working_ops(region.ops))
                if results := [result for result in region.results if result in made]:
                    yield surgery.assemble(program, region.ops, results, values)

    def _inside(self, holder: Op) -> Iterator[tuple[Value, Any]]:
        """Each region runs as a program of its own, whose ops are matched with the originals by their positions."""
        inner = [op for region in holder.regions for op in region.walk()]
        originals = {op.notes[POSITION]: op for op in inner if POSITION in op.notes}
        for body in self._bodies(holder):
            values = ObservedValues(self._oracle, body, self._all_branches)
            for op in surgery.working_ops(body.program.walk()):
                if original := originals.pop(op.notes.get(POSITION), None):
                    pairs = zip((*original.operands, *original.results), (*op.operands, *op.results), strict=True)
                    yield from ((value, values[copy]) for value, copy in pairs if value and copy and copy in values)

    def __getitem__(self, value: Value) -> Any:
        return self._top_level[value] if value in self._top_level else self._inner[value]

    def __iter__(self) -> Iterator[Value]:
        return iter({**self._inner, **self._top_level})

    def __len__(self) -> int:
        return sum(1 for _ in self)
