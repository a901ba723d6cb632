"""Candidates with simpler loops and branches.

These passes know no op. They rely on a layout that the control flow of all our dialects shares: an op's operands line
up with its region's arguments, and its results with its region's results, when both are counted from the end. Where an
op departs from that, the candidate does not run on our side and is dropped.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from reprokit.debug.fewer_ops import Candidates, chunks
from reprokit.debug.splicing import constant_op, spliced
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.types import DType, TensorType
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example, Values

_MOST_LEADING_ARGUMENTS = 2
"""Before the values that it carries, a loop's body may take the iteration number and the condition."""


def _holders(example: Example) -> list[Op]:
    return [op for op in example.program.walk() if op.regions]


def _aligned(keys: Sequence[Value], others: Sequence[Value | None]) -> dict[Value, Value]:
    """Pairs the two lists from their ends."""
    return {key: other for key, other in zip(reversed(keys), reversed(others), strict=False) if other is not None}


def _without[Item](items: Sequence[Item], position: int) -> tuple[Item, ...]:
    """`position` is negative: it counts from the end."""
    return (*items[:position], *items[len(items) + position + 1 :])


def _inlined(example: Example, op: Op, region: Region, values: Values) -> Candidates:
    results, bound = _aligned(op.results, region.results), _aligned(region.arguments, op.operands)
    if len(results) < len(op.results):
        return
    # The iteration number and the condition have no operand that gives their first value.
    for count in range(min(len(region.arguments), _MOST_LEADING_ARGUMENTS), -1, -1):
        leading = {x: values[x] for x in region.arguments[:count] if isinstance(values.get(x), np.ndarray)}
        operands = {argument: operand for argument, operand in bound.items() if argument not in leading}
        used = surgery.values_in_use(region._replace(results=tuple(results.values())))
        if used.isdisjoint(set(region.arguments) - leading.keys() - operands.keys()):
            ops = [*(constant_op(*entry) for entry in leading.items()), *region.ops]
            pruned = surgery.without_dead_ops(Region((), tuple(ops), tuple(results.values())), at_any_depth=False)
            yield spliced(example, {id(op): pruned.ops}, results | operands)


def inlined_regions(example: Example, values: Values) -> Candidates:
    """A branch gives way to one of its sides, and a loop to one iteration of its body."""
    for op in _holders(example):
        for region in op.regions:
            yield from _inlined(example, op, region, values)


def _without_result(op: Op, position: int) -> Op:
    regions = tuple(region._replace(results=_without(region.results, position)) for region in op.regions)
    return op._replace(results=_without(op.results, position), regions=regions)


def _without_carried(example: Example, op: Op, index: int) -> Candidates:
    """The loop no longer carries the value of its result `index`: all users read the initial value instead."""
    (body,), result = op.regions, op.results[index]
    initial = _aligned(body.arguments, op.operands)
    for argument in reversed(body.arguments[index : index + _MOST_LEADING_ARGUMENTS + 1]):
        if argument in initial and _may_share_dtype(argument, result):
            position = body.arguments.index(argument) - len(body.arguments)
            smaller = _without_result(op, index - len(op.results))
            smaller = smaller._replace(
                operands=_without(op.operands, position),
                regions=(smaller.regions[0]._replace(arguments=_without(body.arguments, position)),),
            )
            yield spliced(example, {id(op): [smaller]}, dict.fromkeys((argument, result), initial[argument]))


def _may_share_dtype(first: Value, second: Value) -> bool:
    return len({x.type.dtype for x in (first, second) if isinstance(x.type, TensorType)}) < 2


def fewer_results(example: Example, _: Values) -> Candidates:
    """Drops one carried value of a loop, or one result of a loop or branch that no op reads."""
    body = example.program.body
    used = {x for op in body.walk() for x in op.operands}
    used.update(x for region in surgery.inner_regions(body) for x in region.results)
    for op in _holders(example):
        if len(op.results) < 2 or any(len(region.results) < len(op.results) for region in op.regions):
            continue
        for index, result in enumerate(op.results):
            if len(op.regions) == 1:
                yield from _without_carried(example, op, index)
            if result not in used:
                yield spliced(example, {id(op): [_without_result(op, index - len(op.results))]})


def _frozen(example: Example, ops: Sequence[Op], values: Values, as_inputs: bool) -> Example | None:
    regions = surgery.inner_regions(example.program.body)
    handed_back = {result for region in regions for result in region.results}
    known = {result: values[result] for op in ops for result in op.results if result in values}
    inputs = {result: array for result, array in known.items() if as_inputs and result not in handed_back}
    constants = {id(op): [constant_op(x, known[x]) for x in op.results if x in known and x not in inputs] for op in ops}
    return spliced(example, constants, new_inputs=inputs)


def frozen_inner_ops(example: Example, values: Values) -> Candidates:
    """Ops inside regions give way to what they gave: as inputs of the program, or else as constants."""
    ops = []
    for region in surgery.inner_regions(example.program.body):
        used = surgery.values_in_use(region)
        for op in surgery.working_ops(region.ops):
            results = [result for result in op.results if result in used]
            if results and all(isinstance(values.get(result), np.ndarray) for result in results):
                ops.append(op)
    for chunk in chunks(ops) if len(ops) > 1 else [ops] * len(ops):
        yield from (_frozen(example, chunk, values, as_inputs) for as_inputs in (True, False))


def _zeros_for(result: Value, sibling: Value | None, values: Values) -> Iterator[np.ndarray]:
    """`sibling` is the result of the branch itself, whose shape the side that is not taken probably has too."""
    if sibling is not None and isinstance(known := values.get(sibling), np.ndarray):
        yield np.zeros_like(known)
    declared = result.type
    if isinstance(declared, TensorType) and isinstance(declared.dtype, DType):
        shape = [extent if isinstance(extent, int) else 1 for extent in declared.shape or ()]
        yield np.zeros(shape, declared.dtype.numpy)


def zero_results(example: Example, values: Values) -> Candidates:
    """A region has to give something, even where the fault needs none of its ops."""
    for holder in _holders(example):
        for region in holder.regions:
            siblings = _aligned(region.results, holder.results) if len(holder.regions) > 1 else {}
            for op in surgery.working_ops(region.ops):
                used = [result for result in op.results if result in surgery.values_in_use(region)]
                if used and set(used) <= set(region.results):
                    choices = (_zeros_for(result, siblings.get(result), values) for result in used)
                    for zeros in zip(*choices, strict=False):
                        yield spliced(example, {id(op): list(map(constant_op, used, zeros))})
