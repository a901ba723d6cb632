"""Candidates in which an ensemble, such as a forest of trees, has fewer members."""

from reprokit.debug.fewer_ops import Candidates, chunks
from reprokit.errors import ProgramError
from reprokit.ir.program import Program
from reprokit.ops.traits import traits_of
from reprokit.rewriting.surgery import Example, Values


def member_count(program: Program) -> int:
    return sum(traits_of(op).member_count(op) for op in program.walk())


def fewer_members(example: Example, _: Values) -> Candidates:
    """Drops a half of an ensemble, then a quarter, and so on."""
    for op in example.program.walk():
        traits = traits_of(op)
        members = range(traits.member_count(op))
        for chunk in chunks(members):
            try:
                smaller = traits.with_members(op, [*members[: chunk[0]], *members[chunk[-1] + 1 :]])
            except ProgramError:
                # A malformed ensemble may be the very fault, but cannot be taken apart.
                break
            yield Example(example.program.replace(op, smaller), example.inputs)
