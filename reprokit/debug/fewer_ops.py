"""Candidates with fewer ops or outputs. Each pass yields the one that removes most first."""

from collections.abc import Iterator, Sequence

from reprokit.debug.bypassing import bypass_choices, bypassed
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter, Example, Values

Candidates = Iterator[Example | None]


def chunks[Item](items: Sequence[Item]) -> Iterator[list[Item]]:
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
    """Drops runs of ops. Their results become inputs, with the values that they had."""
    cutter, ops = Cutter(example.program), surgery.working_ops(example.program.ops)
    for chunk in chunks(ops):
        dropped = {id(op) for op in chunk}
        yield cutter.subset([op for op in ops if id(op) not in dropped], values)


def single_ops(example: Example, values: Values) -> Candidates:
    """Each op alone. Later ops can mask a wrong value, and then no half or quarter that holds the op fails."""
    cutter, ops = Cutter(example.program), surgery.working_ops(example.program.ops)
    if len(ops) > 2:
        yield from (cutter.subset([op], values) for op in ops)


def folded_constants(example: Example, values: Values) -> Candidates:
    """All the ops that depend on no input give way to their results, as constants."""
    cutter, ops = Cutter(example.program), surgery.working_ops(example.program.ops)
    rest = [op for op in ops if not cutter.constants.issuperset(op.results)]
    if len(rest) < len(ops):
        yield cutter.subset(rest, values)


def bypasses(example: Example, values: Values) -> Candidates:
    """Replaces an op by one of its operands, also inside loops and branches. Unused ops there are dropped first."""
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


def fewer_outputs(example: Example, _: Values) -> Candidates:
    return (surgery.with_outputs(example, chunk) for chunk in chunks(example.program.body.results))
