"""Sorting and selecting along the rows of a matrix of integer keys. Equal keys keep their order.

Every step computes all its elements independently, so it is as parallel on a GPU as it is vectorized on a CPU.
"""

import math
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from reprokit import loops
from reprokit.ir.types import int32, int64, uint64
from reprokit.loops import Cast, Constant, Expr, Select, Tensor, Var, compute
from reprokit.loops.control import Body, Branch, repeat
from reprokit.loops.tensors import serials
from reprokit.ops.indexing import reorder
from reprokit.ops.shapes import stack, strided

Keys = Callable[[Expr, Expr], Expr]
"""The key at a row and a column."""
_MOST_COUNTED_PAIRS = 1 << 18
_LEAST_LANES = 16
_MOST_ROUNDS = 8
_LEAST_BLOCKED_LENGTH = 256


def _order_by_counting(keys: Tensor) -> Tensor:
    """A key's rank is the number of keys before it. That is quadratic, but takes only two kernels."""

    def rank(row: Var, column: Var) -> Expr:
        other = loops.reduce_axis(keys.shape[1])
        own, theirs = keys[row, column], keys[row, other]
        return loops.sum(Cast(int32, (theirs < own) | ((theirs == own) & (other < column))), other)

    ranks = compute(keys.shape, rank)

    def source(row: Var, place: Var) -> Expr:
        column = loops.reduce_axis(keys.shape[1])
        return Cast(int64, loops.sum(Select(ranks[row, column] == Cast(int32, place), Cast(int32, column), 0), column))

    return compute(keys.shape, source)


def _exchanged(x: Tensor, mask: Expr, parts: int, is_across_parts: bool) -> Tensor:
    """One stage of the network: of the two values whose positions differ by `mask`, the lesser goes first."""
    height = x.shape[0]

    def partner(own: Expr, bits: Expr, extent: int) -> Expr:
        # An absent partner would hold the greatest value, and so would never be exchanged.
        return loops.clip(Select(own ^ bits < extent, own ^ bits, own), 0, extent - 1)

    def element(line: Var, lane: Var) -> Expr:
        if is_across_parts:
            other_lane = lane - lane % parts + partner(lane % parts, mask // height, parts)
            other_line = Select(other_lane == lane, line, partner(line, mask % height, height))
            other, is_first = x[other_line, other_lane], lane < other_lane
        else:
            other_line = partner(line, mask, height)
            other, is_first = x[other_line, lane], line < other_line
        return Select((x[line, lane] < other) == is_first, x[line, lane], other)

    return compute(x.shape, element)


def _after_stages(x: Tensor, masks: Sequence[int], parts: int, is_across_parts: bool) -> Tensor:
    # With two stages in a round, the second writes where the first read, and nothing is copied. A mask of 0 is idle.
    stages = 1 if is_across_parts else 2
    table = Constant(np.array([*masks, *[0] * (len(masks) % stages)], np.int64).reshape(-1, stages))

    def one_round(number: Expr, values: Tensor) -> Tensor:
        for stage in range(stages):
            values = _exchanged(values, table[number, stage], parts, is_across_parts)
        return values

    return repeat(table.shape[0], x, one_round)


def _bitonic_sort(values: Tensor) -> Tensor:
    """Batcher's network, in the form whose comparisons all point one way, so that a row may have any length.

    Rows lie side by side, so a stage compares whole lines of memory. With few rows, each is cut into parts that do.
    """
    rows, length = values.shape
    levels = (length - 1).bit_length()
    height = length if rows >= _LEAST_LANES else 1 << max(levels - ((_LEAST_LANES - 1) // rows).bit_length(), 1)
    parts = -(-length // height)

    def turned(line: Var, lane: Var) -> Expr:
        column = lane % parts * height + line
        return Select(column < length, values[lane // parts, column], int64.limits[1])

    x = compute((height, rows * parts), turned)
    masks = [mask for level in range(levels) for mask in ((2 << level) - 1, *(1 << n for n in reversed(range(level))))]
    for is_across_parts, group in groupby(masks, lambda mask: parts > 1 and mask >= height):
        x = _after_stages(x, list(group), parts, is_across_parts)
    return compute(values.shape, lambda row, column: x[column % height, row * parts + column // height])


def _position_bits(length: int) -> int:
    return (length - 1).bit_length()


def _with_positions(keys: Keys, shape: Sequence[int]) -> Tensor:
    """Each key above its column in one int64. All differ, so any way of sorting them is stable."""
    return compute(shape, lambda row, column: Cast(int64, keys(row, column)) << _position_bits(shape[1]) | column)


def _positions_in(packed: Tensor, length: int) -> Tensor:
    return packed & (1 << _position_bits(length)) - 1


def _order_by_network(keys: Tensor) -> Tensor:
    packed = _with_positions(lambda row, column: keys[row, column], keys.shape)
    return _positions_in(_bitonic_sort(packed), keys.shape[1])


def sorting_order(keys: Tensor) -> Tensor:
    """For each row, its columns from the least key to the greatest."""
    rows, length = keys.shape
    if length == 1:
        return compute(keys.shape, lambda *_: 0)
    if rows * length**2 <= _MOST_COUNTED_PAIRS:
        return _order_by_counting(keys)
    digit_bits = 63 - _position_bits(length)
    if keys.dtype.bits <= digit_bits:
        return _order_by_network(keys)
    # Wider keys are sorted by one digit at a time, from the lowest. Most integers in use need only that one.
    every = [loops.reduce_axis(extent) for extent in keys.shape]
    offsets = Cast(uint64, keys) - Cast(uint64, compute((), lambda: loops.min(keys[every], every)))
    order = _order_by_network(offsets & (1 << digit_bits) - 1)
    for shift in range(digit_bits, keys.dtype.bits, digit_bits):
        is_needed = compute((), lambda shift=shift: loops.any(offsets[every] >> shift != 0, every))
        start = next(serials)
        digits = reorder(offsets, order, 1) >> shift & (1 << digit_bits) - 1
        refined = Body(start, [reorder(order, _order_by_network(digits), 1)])
        (order,) = Branch(is_needed, refined, Body(next(serials), [order])).results()
    return order


def _least_by_rounds(packed: Tensor, count: int) -> Tensor:
    """Each round finds the least value above that of the round before."""
    rows, length = packed.shape
    found: list[Tensor] = []

    def following(row: Var) -> Expr:
        value = packed[row, column := loops.reduce_axis(length)]
        return loops.min(Select(value > found[-1][row], value, int64.limits[1]) if found else value, column)

    for _ in range(count):
        found.append(compute((rows,), following))
    return _positions_in(stack(found, 1), length)


def _least_by_blocks(keys: Keys, rows: int, length: int, count: int) -> Tensor:
    """The `count` least keys lie in the `count` blocks with the least minima, so only those are searched."""
    size = 1 << math.isqrt(length // count).bit_length()

    def padded(row: Expr, column: Expr) -> Expr:
        key = keys(row, column)
        return Select(column < length, key, loops.highest(key.dtype))

    inner = loops.reduce_axis(size)
    minima = compute((rows, -(-length // size)), lambda row, block: loops.min(padded(row, block * size + inner), inner))
    chosen = least_positions(lambda row, block: minima[row, block], minima.shape, count)
    # In their first order, so that equal keys keep theirs.
    blocks = reorder(chosen, sorting_order(chosen), 1)

    def column_of(row: Expr, place: Expr) -> Expr:
        return blocks[row, place // size] * size + place % size

    places = least_positions(lambda row, place: padded(row, column_of(row, place)), (rows, count * size), count, True)
    return compute(places.shape, lambda row, rank: column_of(row, places[row, rank]))


def least_positions(keys: Keys, shape: Sequence[int], count: int, is_gathered: bool = False) -> Tensor:
    """The first `count` columns of the sorting order, found without sorting the rest.

    Keys are computed where they are read, unless `is_gathered` says that reading them is dearer than storing them.
    """
    matrix, (rows, length) = compute(shape, keys), shape
    if length >= max(_LEAST_BLOCKED_LENGTH, 32 * count):
        return _least_by_blocks((lambda row, column: matrix[row, column]) if is_gathered else keys, rows, length, count)
    if count <= _MOST_ROUNDS and matrix.dtype.bits <= 32:
        return _least_by_rounds(_with_positions(keys, matrix.shape), count)
    return strided(sorting_order(matrix), 1, 0, count)
