"""Ops in which the order along an axis matters: scans, sorts and searches."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from reprokit import loops
from reprokit.ir.types import DType, ShapeError, boolean, int32, int64, uint8
from reprokit.loops import Buffer, Cast, Expr, For, If, Local, Select, Store, Tensor, Var, compute
from reprokit.loops.reducers import order_key
from reprokit.loops.reductions import CHUNK, coordinates
from reprokit.loops.statements import Statement
from reprokit.ops.indexing import Combine, reorder
from reprokit.ops.lowering import integers, is_lowering
from reprokit.ops.reduction import sum_
from reprokit.ops.rules import core_op, normalize_axis, replaced, wide
from reprokit.ops.shapes import flip, full, move_axis, pad, reshape, stack, strided
from reprokit.ops.sorting import least_positions
from reprokit.ops.undefined import ACCUMULATION, axis_attribute, nan_along, undefined_if

_FLAGS_IN_A_BLOCK = 256
"""So that a position in a block is one byte."""


def _scan_chunks(x: Tensor, combine: Combine) -> Tensor:
    """Along the middle one of three axes, each chunk by itself. What follows the end in the last chunk is of no use."""
    outer, length, inner = x.shape
    size = min(length, CHUNK)
    result = Buffer(x.dtype, (outer, -(-length // size), size, inner))

    def one_line(o: Var, chunk: Var, i: Var, total: Buffer) -> Statement:
        def step(place: Var) -> list[Store]:
            value = x[o, loops.minimum(chunk * size + place, length - 1), i]
            running = Select(place == 0, value, combine(total[()], value))
            return [Store(total, (), running), Store(result, (o, chunk, place, i), total[()])]

        return For(size, step)

    extents = outer, result.shape[1], inner
    return loops.execute(loops.for_each(extents, lambda *line: Local(x.dtype, (), partial(one_line, *line))), result)


def _scan_long(x: Tensor, combine: Combine) -> Tensor:
    own = _scan_chunks(x, combine)
    outer, chunks, size, inner = own.shape
    if chunks == 1:
        return reshape(own, x.shape)
    totals = _scan_long(compute((outer, chunks - 1, inner), lambda o, chunk, i: own[o, chunk, size - 1, i]), combine)

    def element(o: Var, place: Var, i: Var) -> Expr:
        value = own[o, place // size, place % size, i]
        return Select(place < size, value, combine(totals[o, place // size - 1, i], value))

    return compute(x.shape, element)


def _shifted_in(x: Tensor, axis: int, first: Any) -> Tensor:
    """Each element moves on by one along `axis`, and `first` takes the free place."""
    return compute(x.shape, lambda *index: Select(index[axis] == 0, first, x[replaced(index, axis, index[axis] - 1)]))


def scan(x: Tensor, axis: int, combine: Combine, first: Any = None, reverse: bool = False) -> Tensor:
    """Running results along `axis`. With `first`, each leaves its own element out, and they start with that value."""
    axis = normalize_axis(axis, x.ndim)
    flipped_axes = [axis] if reverse else []
    source = flip(wide(x), flipped_axes)
    result = source
    if is_lowering() and x.size:
        result = reshape(_scan_long(reshape(source, (math.prod(x.shape[:axis]), x.shape[axis], -1)), combine), x.shape)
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


def _first_in_order(x: Tensor, axis: int, descending: bool, count: Any) -> Tensor:
    moved = move_axis(x, axis, -1)
    if not is_lowering() or x.size == 0 or count == 0:
        return full(replaced(x.shape, axis, count), 0, int64)
    matrix = reshape(moved, (-1, moved.shape[-1]))

    def key(row: Expr, column: Expr) -> Expr:
        return ~order_key(matrix[row, column]) if descending else order_key(matrix[row, column])

    return move_axis(reshape(least_positions(key, matrix.shape, count), (*moved.shape[:-1], count)), -1, axis)


@core_op(traits=undefined_if(nan_along(axis_attribute(-1))))
def argsort(x: Tensor, *, axis: int = -1, descending: bool = False) -> Tensor:
    """Stable, with NaN highest and the two zeros equal."""
    axis = normalize_axis(axis, x.ndim)
    return _first_in_order(x, axis, descending, x.shape[axis])


def top_k(x: Tensor, k: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    if not 0 <= k <= x.shape[normalize_axis(axis, x.ndim)]:
        raise ShapeError(f"Axis {axis} of {x!r} does not have {k} elements.")
    order = _first_in_order(x, normalize_axis(axis, x.ndim), largest, k)
    return reorder(x, order, axis), order


def _compacted(flags: Tensor) -> Tensor:
    """For each row, the columns of its true flags first."""
    rows, length = flags.shape
    columns = Buffer(uint8, flags.shape)

    def step(row: Var, count: Buffer, column: Var) -> list[Store]:
        # Storing every column, for the next to overwrite, spares a branch that could not be predicted.
        stored = Store(columns, (row, count[()] & length - 1), Cast(uint8, column))
        return [stored, Store(count, (), count[()] + Cast(int64, flags[row, column]))]

    body = For(rows, lambda row: Local(int64, (), lambda count: For(length, partial(step, row, count))))
    return loops.execute(body, columns)


def true_positions(mask: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero."""
    flags = Cast(boolean, reshape(mask, [mask.size]))
    if not flags.size:
        return full([0], 0, int64)
    size = min(_FLAGS_IN_A_BLOCK, 1 << (flags.size - 1).bit_length())
    blocks = reshape(pad(flags, before=(0,), after=(-flags.size % size,)), (-1, size))
    columns, counts = _compacted(blocks), Cast(int64, sum_(Cast(int32, blocks), axes=(1,)))
    ends = cumsum(counts, axis=0)
    (count,) = integers(strided(ends, 0, ends.size - 1, 1))
    if not count:
        return full([0], 0, int64)
    found = Buffer(int64, (-(-count // size), size))

    def place(part: Var, offset: Var, block: Buffer, start: Buffer, end: Buffer) -> list[Statement]:
        rank, last = part * size + offset, ends.size - 1
        search = [
            Store(block, (), count_leading(lambda i: (i < last) & (ends[loops.minimum(i, last)] <= rank), last)),
            Store(end, (), ends[block[()]]),
            Store(start, (), Select(block[()] > 0, ends[block[()] - 1], 0)),
        ]
        position = block[()] * size + Cast(int64, columns[block[()], rank - start[()]])
        return [If((rank >= end[()]) & (rank < count), search), Store(found, (part, offset), position)]

    def one_part(part: Var) -> Statement:
        return with_scalars(int64, 3, lambda *state: For(size, lambda offset: place(part, offset, *state)))

    return strided(reshape(loops.execute(For(found.shape[0], one_part), found), [-1]), 0, 0, count)


def with_scalars(dtype: DType, count: int, body: Callable[..., Any]) -> Statement:
    """`body` of `count` local scalars, which start as zeros."""
    if not count:
        return body()
    return Local(dtype, (), lambda first: with_scalars(dtype, count - 1, partial(body, first)))


def nonzero(x: Tensor) -> Tensor:
    """[rank, count]: the coordinates of the elements that are not zero, in row-major order."""
    positions = true_positions(x)
    return stack(coordinates(positions, x.shape)) if x.ndim else compute((0, positions.size), lambda *_: 0)
