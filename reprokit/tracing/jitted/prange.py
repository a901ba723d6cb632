"""Reductions over a `prange`, in an order that follows from the number of rounds alone."""

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

from numba import types

from reprokit.loops import Buffer, Expr, constant, maximum, minimum
from reprokit.numba_internals import Instruction, Literal
from reprokit.tracing.jitted.emitter import Emitter
from reprokit.tracing.jitted.flow import IN_PLACE_OPERATORS, Flow, names_in
from reprokit.tracing.jitted.scalars import greater_of, lesser_of
from reprokit.tracing.jitted.values import simple

MOST_PARTS = 1024
Combine = Callable[[Expr, Expr], Expr]
_COMBINED_BY: dict[Any, Combine] = {
    operator.add: operator.add,
    operator.sub: operator.add,
    operator.mul: operator.mul,
    operator.and_: operator.and_,
    operator.or_: operator.or_,
    max: greater_of,
    min: lesser_of,
}


def _combining(flow: Flow, step: Instruction, chain: set[str]) -> Combine | None:
    """How partial results join, if the step takes one value of the chain and one from outside it."""
    if step.op != "call" or len(step.operands) != 3:
        return None
    function, left, right = step.operands
    if isinstance(function, str) and flow.definitions[function].op == "copy":
        function = flow.definitions[function].operands[0]
    known = function.value if isinstance(function, Literal) else None
    known = IN_PLACE_OPERATORS.get(known, known)
    is_one_sided = (left in chain) != (right in chain) and not (known is operator.sub and right in chain)
    return _COMBINED_BY.get(known) if is_one_sided else None


def _reduction(flow: Flow, header: int, phi: Instruction) -> Combine | None:
    """The variable's values in the loop form a chain. Nothing may read one but the step that gives the next."""
    body, kind = flow.loops[header], flow.types[phi.target]
    steps = [step for block, step in flow.instructions() if block in body and step is not phi]
    chain = {phi.target}
    while new := {step.target for step in steps if chain.intersection(names_in(step))} - chain:
        chain |= new
    carried = [operand for operand, source in zip(phi.operands, phi.detail, strict=True) if source in body]
    if "" in chain or not chain.issuperset(carried) or any(flow.types[name] != kind for name in chain):
        return None
    if any(other is not phi and other.target in chain for other in flow.phis(header)):
        return None
    updates = [
        step
        for step in steps
        if step.target in chain and not (step.op in ("phi", "copy") and chain.issuperset(step.operands))
    ]
    found = {_combining(flow, step, chain) for step in updates}
    is_exact = isinstance(kind, types.Integer | types.Boolean)
    # Without parallel=True, Numba adds floats in order, and that order is kept.
    return (
        found.pop()
        if len(found) == 1 and (is_exact or (isinstance(kind, types.Float) and flow.function.is_parallel))
        else None
    )


def reductions_of(flow: Flow, header: int) -> dict[str, Combine]:
    """Empty unless all that the loop carries from round to round are reductions, and it runs to its end."""
    body = flow.loops[header]
    exits = {own for block in body - {header} for own in flow.successors(block) if own not in body}
    found = {phi.target: _reduction(flow, header, phi) for phi in flow.phis(header)}
    if None in found.values() or any(flow.blocks[block][-1].op != "raise" for block in exits):
        return {}
    return found  # type: ignore[return-value]


@contextmanager
def reduction_rounds(
    emit: Emitter,
    length: Expr,
    reductions: Mapping[str, Combine],
    scalars: MutableMapping[Hashable, Buffer],
    values: MutableMapping[str, Any],
) -> Iterator[Expr]:
    """The rounds are cut into runs of one length. Each run is reduced in order, and then so are the runs' results."""
    run = emit.kept(simple(maximum((length + (MOST_PARTS - 1)) // MOST_PARTS, 1)))
    count = simple(minimum(maximum((length + run - 1) // run, 0), MOST_PARTS))
    totals = {name: scalars[name,] for name in reductions}
    parts = {name: emit.allocate(total.dtype, [count]) for name, total in totals.items()}
    with emit.loop(count) as part:
        for name, total in totals.items():
            # A minimum and the like may take in the first value any number of times.
            neutral = {operator.add: -0.0, operator.mul: 1}.get(reductions[name])
            scalars[name,] = emit.variable(total[()] if neutral is None else constant(neutral, total.dtype))
            values[name] = scalars[name,][()]
        with emit.loop(minimum(run, length - part * run)) as number:
            yield simple(part * run + number)
        for name in totals:
            emit.store(parts[name], [part], scalars[name,][()])
    with emit.loop(count) as part:
        for name, total in totals.items():
            emit.set(total, reductions[name](total[()], parts[name].at(part)))
            scalars[name,], values[name] = total, total[()]
