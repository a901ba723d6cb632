"""Replacing ops at any depth by other ops or by values."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

import numpy as np

from reprokit.ir.graph import Op, Region, Value
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example, Values

Substitutes = Mapping[Value, Value]
"""For each value that goes away, the one that its users read instead."""
_NO_VALUES: Mapping[Value, Value] = MappingProxyType({})


def constant_op(result: Value, array: np.ndarray) -> Op:
    return Op("core.constant", (), (result,), {"value": array})


def _spliced(region: Region, replacements: Mapping[int, Sequence[Op]]) -> Region:
    ops = [new for old in region.ops for new in replacements.get(id(old), [old])]
    return region._replace(
        ops=tuple(op._replace(regions=tuple(_spliced(inner, replacements) for inner in op.regions)) for op in ops)
    )


def _without_unused_constants(body: Region) -> Region:
    used = {value for region in (body, *surgery.inner_regions(body)) for value in region.results}
    used.update(value for op in body.walk() for value in op.operands if value)
    return _spliced(body, {id(op): [] for op in body.walk() if surgery.is_constant(op) and used.isdisjoint(op.results)})


def _count_outer_results(body: Region) -> int:
    return sum(
        len(set(region.results) - set(region.arguments) - surgery.made_by(region.ops))
        for region in surgery.inner_regions(body)
    )


def spliced(
    example: Example,
    replacements: Mapping[int, Sequence[Op]],
    substitutes: Substitutes = _NO_VALUES,
    new_inputs: Values = _NO_VALUES,
) -> Example | None:
    """With each op whose id is in `replacements` replaced by the ops there. None if that leaves no sound program.

    A result that is no longer made must be in `substitutes` or `new_inputs`, unless it was only an output.
    """
    program = example.program

    def last_substitute(value: Value) -> Value:
        while value in substitutes:
            value = substitutes[value]
        return value

    body = _without_unused_constants(surgery.substituted(_spliced(program.body, replacements), last_substitute))
    made = surgery.made_by(surgery.working_ops(body.ops))
    results = [result for result in body.results if result in made]
    # Some formats do not let a region hand back a value of the program around it.
    if not results or _count_outer_results(body) > _count_outer_results(program.body):
        return None
    return surgery.assemble(program, body.ops, results, {**example.input_values(), **new_inputs})
