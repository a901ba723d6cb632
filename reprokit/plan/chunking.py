"""Splitting reductions into the only form that renderers take: at most 1024 elements, padded with a neutral value.

Each rewrite here keeps the order of `docs/numerics.md`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from reprokit.ir.types import boolean, int32, int64
from reprokit.loops import Cast, Expr, Select, Var, constant
from reprokit.loops.expressions import make
from reprokit.loops.reductions import (
    CHUNK,
    LANES,
    Reducer,
    built_in_reducer,
    highest,
    make_reducer,
    multiply_add,
    reducer_of,
    reduction,
)
from reprokit.loops.simplify import integer, rewrite, substitute, within

FEW_CHUNKS = 8
Lift = Callable[[Var, Expr], Callable[[Var], Expr]]
"""Takes a chunk variable and that chunk's partial result. Returns a function that gives it for another variable."""


def neutral_of(node: Expr) -> Sequence[Expr]:
    return node.value.identity if isinstance(node.value, Reducer) else built_in_reducer(node.value, node.dtype)[1]


def combined(reducer: Reducer, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
    done: dict[Expr, Expr] = dict(zip(reducer.left + reducer.right, [*left, *right], strict=True))
    return [rewrite(result, done) for result in reducer.results]


def _with_presence(reducer: Reducer) -> Reducer:
    """A user's identity may change some bits, such as a zero's sign.

    So a leading flag marks which values are padding.
    """

    def combine(left: Any, right: Any) -> list[Expr]:
        parts = zip(combined(reducer, left[1:], right[1:]), left[1:], right[1:], strict=True)
        return [left[0] | right[0], *(Select(left[0], Select(right[0], both, a), b) for both, a, b in parts)]

    return make_reducer(combine, (False, *reducer.identity), (boolean, *(value.dtype for value in reducer.identity)))


def _short_reduction(reducer: Any, axis: Var, bodies: Sequence[Expr]) -> Sequence[Expr]:
    """Finding the greatest key, and then its least position, takes fewer instructions than carrying both along."""
    if reducer != "argmax" or axis.size < LANES:
        return reduction(reducer, axis, bodies)
    (key, position), other = bodies, Var("k", axis.size)
    (top,) = reduction("max", other, [substitute(key, {axis: other})])
    narrow = Cast(int32, position) if within(position, int32.limits[1]) else position
    (first,) = reduction("min", axis, [Select(key == top, narrow, highest(narrow.dtype))])
    return top, Cast(int64, first)


def _unmasked(reducer: Any, axis: Var, bodies: Sequence[Expr]) -> Sequence[Expr]:
    """Each chunk becomes a separate reduction of its exact length, so that no element needs a bounds test."""
    outer = Var("chunk", -(-axis.size // CHUNK))
    chosen: Sequence[Expr] = ()
    for chunk in range(outer.size):
        inner = Var("k", min(CHUNK, axis.size - chunk * CHUNK))
        done: dict[Expr, Expr] = {axis: rewrite(inner + chunk * CHUNK, {})}
        own = _short_reduction(reducer, inner, [rewrite(body, done) for body in bodies])
        chosen = [Select(outer < chunk, a, b) for a, b in zip(chosen, own, strict=True)] if chunk else own
    return reduction(reducer, outer, chosen)


def _chunked(reducer: Any, axis: Var, bodies: Sequence[Expr], lift: Lift) -> Sequence[Expr]:
    if axis.size <= CHUNK:
        return _short_reduction(reducer, axis, bodies)
    if lift is _in_place and axis.size <= FEW_CHUNKS * CHUNK:
        return _unmasked(reducer, axis, bodies)
    neutral = neutral_of(make("reduce", bodies[0].dtype, (axis, *bodies), reducer))
    chunk, inner = Var("chunk", -(-axis.size // CHUNK)), Var("k", CHUNK)
    position = chunk * CHUNK + inner
    done: dict[Expr, Expr] = {axis: rewrite(position, {})}
    padded = [
        Select(position < axis.size, rewrite(body, done), absent) for body, absent in zip(bodies, neutral, strict=True)
    ]
    outer = Var("chunk", chunk.size)
    return _chunked(
        reducer, outer, [lift(chunk, partial)(outer) for partial in _short_reduction(reducer, inner, padded)], lift
    )


def _in_place(chunk: Var, partial: Expr) -> Callable[[Var], Expr]:
    return lambda other: substitute(partial, {chunk: other})


def chunk_reductions(expression: Expr, lift: Callable[[Expr], Lift | None] = lambda _: None) -> Expr:
    """Split each long reduction. `lift(reduction)` may choose to store the partial results in a tensor of their own."""
    items: dict[Expr, Sequence[Expr]] = {}

    def rule(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op == "contract" and args[0].size == 0:  # type: ignore[attr-defined]
            return constant(0, node.dtype)
        if node.op != "item":
            return None
        binder = args[0]
        if binder not in items:
            axis, *bodies = binder.args
            assert isinstance(axis, Var)
            keep = lift(binder) or _in_place
            if axis.size == 0:
                items[binder] = reducer_of(binder).identity
            elif isinstance(binder.value, Reducer):
                items[binder] = _chunked(_with_presence(binder.value), axis, [constant(True, boolean), *bodies], keep)[
                    1:
                ]
            else:
                items[binder] = _chunked(binder.value, axis, bodies, keep)
        return items[binder][node.value]

    return rewrite(expression, {}, rule)


def unroll(expression: Expr, should_unroll: Callable[[Expr], bool]) -> Expr:
    """Write out chosen reductions and contractions of at most 32 elements, or of one block, as plain arithmetic."""
    items: dict[Expr, Sequence[Expr]] = {}

    def elements(node: Expr) -> list[list[Expr]]:
        axis, *bodies = node.args
        assert isinstance(axis, Var)
        return [[substitute(body, {axis: integer(k)}) for body in bodies] for k in range(axis.size)]

    def rule(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op == "contract" and should_unroll(binder := make(node.op, node.dtype, args)):
            total = constant(0, node.dtype)
            for left, right in elements(binder):
                total = multiply_add(left, right, total)
            return total
        if node.op != "item" or not should_unroll(binder := args[0]):
            return None
        if binder not in items:
            lanes = elements(binder)
            for distance in (16, 8, 4, 2, 1):
                for lane, other in enumerate(lanes[distance : 2 * distance]):
                    lanes[lane] = combined(reducer_of(binder), lanes[lane], other)
            items[binder] = lanes[0]
        return items[binder][node.value]

    return rewrite(expression, {}, rule)
