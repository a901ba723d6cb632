"""Ops in which the order along an axis matters: scans, sorts and searches."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from reprokit import loops
from reprokit.ir.types import ShapeError, boolean, int64
from reprokit.loops import Buffer, Cast, Expr, Select, Store, Tensor, Var, compute
from reprokit.loops.reducers import order_key
from reprokit.loops.reductions import CHUNK, coordinates
from reprokit.ops.indexing import Combine, reorder
from reprokit.ops.lowering import current, integers, is_lowering
from reprokit.ops.reduction import sum_
from reprokit.ops.rules import core_op, normalize_axis, replaced, wide
from reprokit.ops.shapes import flip, move_axis, pad, reshape, stack, strided
from reprokit.ops.undefined import ACCUMULATION, axis_attribute, nan_along, undefined_if


def _by_rows(x: Tensor, axis: int, dtype: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `change`, which keeps the shape of a matrix, with `axis` laid along its rows."""
    moved = move_axis(x, axis, -1)
    if not is_lowering() or x.size == 0:
        return Cast(dtype, x)
    return move_axis(reshape(change(reshape(moved, (-1, moved.shape[-1]))), moved.shape), -1, axis)


def _scan_short_rows(x: Tensor, combine: Combine) -> Tensor:
    rows, length = x.shape
    result = Buffer(x.dtype, x.shape)

    def step(row: Var, column: Var) -> Store:
        return Store(result, (row, column + 1), combine(result[row, column], result[row, column + 1]))

    return loops.execute(loops.for_each((rows, length - 1), step), result, initial={result: x})


def _scan_rows(x: Tensor, combine: Combine) -> Tensor:
    rows, length = x.shape
    if length <= CHUNK:
        return _scan_short_rows(x, combine)
    chunks = -(-length // CHUNK)
    padded = pad(x, before=(0, 0), after=(0, chunks * CHUNK - length))
    inner = _scan_short_rows(reshape(padded, (-1, CHUNK)), combine)
    totals = _scan_rows(compute((rows, chunks - 1), lambda row, chunk: inner[row * chunks + chunk, CHUNK - 1]), combine)

    def element(row: Var, column: Var) -> Expr:
        own = inner[row * chunks + column // CHUNK, column % CHUNK]
        return Select(column < CHUNK, own, combine(totals[row, column // CHUNK - 1], own))

    return compute(x.shape, element)


def _shifted_in(x: Tensor, axis: int, first: Any) -> Tensor:
    """Each element moves on by one along `axis`, and `first` takes the free place."""
    return compute(x.shape, lambda *index: Select(index[axis] == 0, first, x[replaced(index, axis, index[axis] - 1)]))


def scan(x: Tensor, axis: int, combine: Combine, first: Any = None, reverse: bool = False) -> Tensor:
    """Running results along `axis`. With `first`, each leaves its own element out, and they start with that value."""
    axis = normalize_axis(axis, x.ndim)
    flipped_axes = [axis] if reverse else []
    source = flip(wide(x), flipped_axes)
    result = _by_rows(source, axis, source.dtype, lambda rows: _scan_rows(rows, combine))
    return flip(result if first is None else _shifted_in(result, axis, first), flipped_axes)


@core_op(traits=ACCUMULATION)
def cumsum(x: Tensor, *, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return scan(x, axis, operator.add, 0 if exclusive else None, reverse)


@core_op(traits=ACCUMULATION)
def cumprod(x: Tensor, *, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return scan(x, axis, operator.mul, 1 if exclusive else None, reverse)


def count_leading(holds: Callable[[Expr], Expr], limit: int) -> Expr:
    """By bisection, how many of 0, 1, 2, ... satisfy a condition that holds up to some point below `limit` + 1."""
    count = loops.constant(0, int64)
    for bit in reversed(range(limit.bit_length())):
        count = Select(holds(count + ((1 << bit) - 1)), count + (1 << bit), count)
    return count


def _merge_sort(keys: Tensor) -> Tensor:
    """The sorting order of each row. In a pass, every element finds its source by bisection, so all run in parallel."""
    length = keys.shape[1]

    def merge(number: Tensor, carried: list[Tensor]) -> tuple[None, Sequence[Tensor], Sequence[Tensor]]:
        runs = carried[0]

        def source(row: Var, column: Var) -> Expr:
            width = 1 << number[()]
            start = column & -2 * width
            middle, end = loops.minimum(start + width, length), loops.minimum(start + 2 * width, length)
            rank = column - start

            def goes_first(left: Expr, right: Expr) -> Expr:
                return (left < middle) & ((right >= end) | (runs[row, left] <= runs[row, right]))

            taken = count_leading(lambda i: (i < rank) & goes_first(start + i, middle + rank - i - 1), length - 1)
            left, right = start + taken, middle + rank - taken
            return Select(goes_first(left, right), left, right)

        sources = compute(keys.shape, source)
        return None, [reorder(x, sources, 1) for x in carried], ()

    positions = compute(keys.shape, lambda _, column: column)
    (_, order), _ = current().loop(None, [keys, positions], merge, (length - 1).bit_length())
    return order


@core_op(traits=undefined_if(nan_along(axis_attribute(-1))))
def argsort(x: Tensor, *, axis: int = -1, descending: bool = False) -> Tensor:
    """Stable, with NaN highest and the two zeros equal."""
    keys = loops.elementwise(order_key, x)
    return _by_rows(~keys if descending else keys, normalize_axis(axis, x.ndim), int64, _merge_sort)


def top_k(x: Tensor, k: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    if not 0 <= k <= x.shape[normalize_axis(axis, x.ndim)]:
        raise ShapeError(f"Axis {axis} of {x!r} does not have {k} elements.")
    order = strided(argsort(x, axis=axis, descending=largest), axis, 0, k)
    return reorder(x, order, axis), order


def true_positions(mask: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero."""
    ones = Cast(int64, Cast(boolean, reshape(mask, [mask.size])))
    (count,) = integers(sum_(ones))
    running = cumsum(ones, axis=0)
    return compute((count,), lambda rank: count_leading(lambda i: (i < mask.size) & (running[i] <= rank), mask.size))


def nonzero(x: Tensor) -> Tensor:
    """[rank, count]: the coordinates of the elements that are not zero, in row-major order."""
    positions = true_positions(x)
    return stack(coordinates(positions, x.shape)) if x.ndim else compute((0, positions.size), lambda *_: 0)
