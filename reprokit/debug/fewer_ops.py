"""Candidates with fewer ops or outputs. Each pass yields its boldest first."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from reprokit.debug.bypassing import bypass_choices, bypassed
from reprokit.ir.graph import Op
from reprokit.ir.types import DType, TensorType
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter, Example, Values

Item = TypeVar("Item")
Candidates = Iterator[Example | None]


def chunks(items: Sequence[Item]) -> Iterator[list[Item]]:
    """Halves, then quarters, and so on down to single items."""
    size = len(items)
    while size > 1:
        size = -(-size // 2)
        yield from (list(items[start : start + size]) for start in range(0, len(items), size))


def bisected(example: Example, values: Values) -> Candidates:
    """The first half, then the first half of the rest, and so on.

    Most faults lie in one op. Such a fault is in the second half if it is not in the first, so that needs no check.
    """
    cutter, rest = Cutter(example.program), surgery.working_ops(example.program.ops)
    while rest:
        half = -(-len(rest) // 2)
        yield cutter.subset(rest[:half], values)
        rest = rest[half:]


def without_chunks(example: Example, values: Values) -> Candidates:
    """What the dropped ops gave is fed in as it was."""
    cutter, ops = Cutter(example.program), surgery.working_ops(example.program.ops)
    for chunk in chunks(ops):
        dropped = {id(op) for op in chunk}
        yield cutter.subset([op for op in ops if id(op) not in dropped], values)


def single_ops(example: Example, values: Values) -> Candidates:
    """A wrong value can be masked by the ops after it, in every half that has both."""
    cutter, ops = Cutter(example.program), surgery.working_ops(example.program.ops)
    if len(ops) > 2:
        yield from (cutter.subset([op], values) for op in ops)


def bypasses(example: Example, values: Values) -> Candidates:
    """Inside loops and branches too. Ops that nothing uses there go first, since they need no stand-in."""
    program = example.program
    live = surgery.without_dead_ops(program.body, at_any_depth=True)
    yield surgery.assemble(program, live.ops, live.results, example.input_values())
    for region in surgery.inner_regions(program.body):
        yield from (bypassed(example, {id(op): {}}) for op in surgery.unused_ops(region))
    choices = bypass_choices(program, values)
    for chunk in chunks([(identity, ways[0]) for identity, ways in choices.items()]):
        yield bypassed(example, dict(chunk))
    for identity, ways in choices.items():
        yield from (bypassed(example, {identity: way}) for way in ways)


def constant_results(example: Example, _: Values) -> Candidates:
    """A branch or a loop's body has to give something, even where the fault needs none of its ops."""
    program = example.program
    for region in surgery.inner_regions(program.body):
        for op in surgery.working_ops(region.ops):
            declared = op.results[0].type if len(op.results) == 1 and op.results[0] in region.results else None
            if isinstance(declared, TensorType) and isinstance(declared.dtype, DType):
                shape = [extent if isinstance(extent, int) else 1 for extent in declared.shape or ()]
                zeros = Op("core.constant", (), op.results, {"value": np.zeros(shape, declared.dtype.numpy)})
                yield Example(program.replace(op, zeros), example.inputs)


def fewer_outputs(example: Example, _: Values) -> Candidates:
    return (surgery.with_outputs(example, chunk) for chunk in chunks(example.program.body.results))
