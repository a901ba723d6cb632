"""Ops that rearrange elements and compute nothing."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal

from reprokit import loops
from reprokit.errors import ProgramError, counted
from reprokit.ir.types import DType, ShapeError, format_shape, int64
from reprokit.loops import Expr, Select, Tensor, Var, compute
from reprokit.loops.expressions import Extent, as_expression
from reprokit.loops.reductions import coordinates, product_of
from reprokit.loops.tensors import Shape, broadcast_index, broadcast_shapes, is_one, may_equal, same_extent
from reprokit.ops.lowering import integers, is_lowering, value_of
from reprokit.ops.rules import Ints, core_op, normalize_axes, normalize_axis, replaced

PartialShape = tuple[int | None, ...]
"""A shape in which each None is filled from the op's next scalar operand."""
# Each element of a concatenation evaluates every part, so more parts than this are joined as a tree.
_MOST_PARTS = 8


def _filled(shape: PartialShape, extents: Sequence[Tensor]) -> list[Any]:
    if shape.count(None) != len(extents):
        needed = counted(shape.count(None), "extent")
        raise ProgramError(f"The shape {format_shape(shape)} needs {needed}, not {len(extents)}.")
    given = iter([integers(extent)[0] if is_lowering() else Var("") for extent in extents])
    return [next(given) if extent is None else extent for extent in shape]


def same_shape(first: Shape, second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(same_extent, first, second))


def linear_index(index: Sequence[Any], shape: Shape) -> Any:
    position: Any = 0
    for i, extent in zip(index, shape, strict=True):
        position = position * extent + i
    return position


def reshape(x: Tensor, shape: Sequence[Any], zero_copies: bool = False) -> Tensor:
    """One extent may be -1, which takes up the rest. With `zero_copies`, a 0 stands for the extent of `x` there."""
    if zero_copies:
        shape = [extent or x.shape[axis] for axis, extent in enumerate(shape)]
    free = [axis for axis, extent in enumerate(shape) if same_extent(extent, -1)]
    known = product_of([extent for axis, extent in enumerate(shape) if axis not in free])
    if len(free) == 1 and not same_extent(known, 0):
        shape = replaced(shape, free[0], x.size // known)
    if any(isinstance(extent, int) and extent < 0 for extent in shape) or not may_equal(product_of(shape), x.size):
        raise ShapeError(f"{x!r} cannot be reshaped to {format_shape(shape)}.")
    if same_shape(x.shape, shape):
        return x
    if same_extent(x.size, 0):
        return compute(shape, lambda *_: x[[0] * x.ndim])
    return compute(shape, lambda *index: x[coordinates(linear_index(index, tuple(shape)), x.shape)])


def broadcast_to(x: Tensor, shape: Sequence[Any]) -> Tensor:
    joined = broadcast_shapes(x.shape, tuple(shape))
    if len(joined) != len(shape) or not all(map(may_equal, joined, shape)):
        raise ShapeError(f"{x!r} cannot be broadcast to {format_shape(shape)}.")
    return x if same_shape(x.shape, shape) else compute(shape, lambda *index: x[broadcast_index(x.shape, index)])


def arange(count: Extent) -> Tensor:
    return compute((count,), lambda i: i)


def progression(start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    """`start`, `start + step` and so on, short of `limit`."""
    first, last, stride = (value_of(bound).item() for bound in (start, limit, step))
    count = math.ceil((last - first) / stride) if start.dtype.is_float else -((first - last) // stride)
    return reshape(start, ()) + loops.Cast(start.dtype, arange(max(count, 0))) * reshape(step, ())


def full(shape: Sequence[Any], value: Any, dtype: DType) -> Tensor:
    return compute(shape, lambda *_: loops.constant(value, dtype))


def _reshape(x: Tensor, *extents: Tensor, shape: PartialShape) -> Tensor:
    return reshape(x, _filled(shape, extents))


def _broadcast_to(x: Tensor, *extents: Tensor, shape: PartialShape) -> Tensor:
    return broadcast_to(x, _filled(shape, extents))


def _arange(*extents: Tensor, shape: PartialShape) -> Tensor:
    (count,) = _filled(shape, extents)
    return arange(max(count, 0) if isinstance(count, int) else count)


core_op("reshape")(_reshape)
core_op("broadcast_to")(_broadcast_to)
core_op("arange")(_arange)


@core_op()
def dimension(x: Tensor, *, axis: int) -> Tensor:
    return compute((), lambda: as_expression(x.shape[normalize_axis(axis, x.ndim)], int64))


@core_op()
def transpose(x: Tensor, *, axes: Ints) -> Tensor:
    order = [normalize_axis(axis, x.ndim) for axis in axes]
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"{list(axes)} is not an order of the {x.ndim} axes.")
    if order == sorted(order):
        return x
    inverse = [order.index(axis) for axis in range(x.ndim)]
    return compute([x.shape[axis] for axis in order], lambda *index: x[[index[axis] for axis in inverse]])


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != normalize_axis(source, x.ndim)]
    order.insert(normalize_axis(destination, x.ndim), source)
    return transpose(x, axes=tuple(order))


@core_op()
def expand_dims(x: Tensor, *, axes: Ints) -> Tensor:
    rank = x.ndim + len(axes)
    new, extents = normalize_axes(axes, rank), iter(x.shape)
    shape = [1 if axis in new else next(extents) for axis in range(rank)]
    return compute(shape, lambda *index: x[[i for axis, i in enumerate(index) if axis not in new]])


@core_op()
def squeeze(x: Tensor, *, axes: Ints | None = None, is_every_axis: bool = False) -> Tensor:
    """`is_every_axis` says that `axes` were taken to be all those of extent 1, before the extents were known."""
    ones = [axis for axis, extent in enumerate(x.shape) if is_one(extent)]
    dropped = ones if axes is None else normalize_axes(axes, x.ndim)
    if not all(may_equal(x.shape[axis], 1) for axis in dropped):
        raise ShapeError(f"The axes {dropped} of {x!r} are not all of extent 1.")
    if is_every_axis and (kept := set(ones) - set(dropped)):
        raise ShapeError(
            f"NumPy's squeeze would also drop the dynamic axis {min(kept)} of {x!r}, but a program's ranks are fixed. "
            "Give squeeze an axis."
        )

    def element(*index: Var) -> Expr:
        kept = iter(index)
        return x[[0 if axis in dropped else next(kept) for axis in range(x.ndim)]]

    return compute([extent for axis, extent in enumerate(x.shape) if axis not in dropped], element)


def strided(x: Tensor, axis: int, start: Any, count: Extent, step: int = 1) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    return compute(replaced(x.shape, axis, count), lambda *index: x[replaced(index, axis, index[axis] * step + start)])


@core_op()
def slice_(x: Tensor, *, axis: int, start: int | None = None, stop: int | None = None, step: int = 1) -> Tensor:
    """As a Python slice."""
    extent = x.shape[normalize_axis(axis, x.ndim)]
    if step == 0:
        raise ShapeError("A slice's step cannot be 0.")
    if not isinstance(extent, int):
        # The extent is symbolic only during type inference, where the start does not matter.
        return strided(x, axis, 0, extent if start is None and stop is None and abs(step) == 1 else Var(""))
    chosen = range(extent)[start:stop:step]
    if chosen == range(extent):
        return x
    # With at most one element the step is unused, and a huge one would overflow the index arithmetic.
    return strided(x, axis, chosen.start, len(chosen), step if len(chosen) > 1 else 1)


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        x = slice_(x, axis=axis, step=-1)
    return x


def even_sizes(extent: int, count: int) -> list[int]:
    """`count` parts of one size, of which the last ones may be shorter."""
    size = -(-extent // count)
    return [max(min(size, extent - part * size), 0) for part in range(count)]


def split(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    if min(sizes, default=0) < 0 or sum(sizes) != x.shape[normalize_axis(axis, x.ndim)]:
        raise ShapeError(f"Axis {axis} of {x!r} cannot be split into {list(sizes)}.")
    return [strided(x, axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)]


@core_op()
def concatenate(*parts: Tensor, axis: int = 0) -> Tensor:
    first = parts[0]
    axis = normalize_axis(axis, first.ndim)
    for part in parts:
        fits = part.ndim == first.ndim and all(map(may_equal, replaced(part.shape, axis), replaced(first.shape, axis)))
        if part.dtype is not first.dtype or not fits:
            raise ShapeError(f"{first!r} and {part!r} cannot be joined along axis {axis}.")
    parts = tuple(part for part in parts if not same_extent(part.shape[axis], 0)) or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_PARTS:
        size = -(-len(parts) // _MOST_PARTS)
        groups = [concatenate(*parts[start : start + size], axis=axis) for start in range(0, len(parts), size)]
        return concatenate(*groups, axis=axis)
    starts = list(accumulate((part.shape[axis] for part in parts), initial=0))

    def element(*index: Var) -> Expr:
        values = [part[replaced(index, axis, index[axis] - start)] for part, start in zip(parts, starts, strict=False)]
        result = values.pop()
        for end, value in reversed(list(zip(starts[1:], values, strict=False))):
            result = Select(index[axis] < end, value, result)
        return result

    return compute(replaced(first.shape, axis, starts[-1]), element)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concatenate(*(expand_dims(part, axes=(axis,)) for part in parts), axis=axis)


def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    shape = [extent * count for extent, count in zip(x.shape, repeats, strict=True)]
    return compute(shape, lambda *index: x[[i % extent for i, extent in zip(index, x.shape, strict=True)]])


def depth_to_space(x: Tensor, block: int, channels_first: bool) -> Tensor:
    """`channels_first` says that the channel, not the place in the block, varies slowest along the depth."""
    batch, depth, height, width = x.shape
    channels = depth // block**2
    depth_parts = (channels, block, block) if channels_first else (block, block, channels)
    blocks = reshape(x, (batch, *depth_parts, height, width))
    moved = transpose(blocks, axes=(0, 1, 4, 2, 5, 3) if channels_first else (0, 3, 4, 1, 5, 2))
    return reshape(moved, (batch, channels, height * block, width * block))


def is_inside(index: Sequence[Any], shape: Shape) -> Expr:
    inside = as_expression(True)
    for i, extent in zip(index, shape, strict=True):
        inside = inside & (i >= 0) & (i < extent)
    return inside


PadMode = Literal["constant", "edge", "reflect", "wrap"]


@core_op()
def pad(x: Tensor, value: Tensor | None = None, *, before: Ints, after: Ints, mode: PadMode = "constant") -> Tensor:
    """Negative amounts crop, before the other sides are padded."""
    if not len(before) == len(after) == x.ndim:
        raise ShapeError(f"{x!r} needs {counted(x.ndim, 'amount')} of padding on each side.")
    if mode != "constant":
        x = crop(x, before, after)
        before, after = without_cropping(before), without_cropping(after)
    if not any(before) and not any(after):
        return x
    is_padded = [bool(low or high) for low, high in zip(before, after, strict=True)]
    shape = [extent + before[axis] + after[axis] if is_padded[axis] else extent for axis, extent in enumerate(x.shape)]
    if mode != "constant" and same_extent(x.size, 0) and not same_extent(product_of(shape), 0):
        raise ShapeError(f"{x!r} has no elements to pad with.")

    def element(*index: Var) -> Expr:
        shifted = [i - low for i, low in zip(index, before, strict=True)]
        if mode == "constant":
            return Select(is_inside(shifted, x.shape), x[shifted], 0 if value is None else value[[0] * value.ndim])
        return x[[_source(i, x.shape[axis], mode) if is_padded[axis] else i for axis, i in enumerate(shifted)]]

    return compute(shape, element)


def _source(i: Expr, extent: Extent, mode: PadMode) -> Expr:
    """The index within `extent` whose element an index outside it repeats."""
    if mode != "edge":
        period = extent if mode == "wrap" else loops.maximum(2 * extent - 2, 1)
        outside = i % period if mode == "wrap" else extent - 1 - abs(i % period - (extent - 1))
        # The test changes no result. It lets a backend see that the inner part is a plain copy.
        i = Select((i >= 0) & (i < extent), i, outside)
    return loops.clip(i, 0, extent - 1)


def crop(x: Tensor, before: Ints, after: Ints) -> Tensor:
    """Crop `x` wherever an amount of padding is negative."""
    for axis, (low, high) in enumerate(zip(before, after, strict=True)):
        if min(low, high) < 0:
            x = slice_(x, axis=axis, start=max(-low, 0), stop=min(high, 0) or None)
    return x


def without_cropping(amounts: Ints) -> Ints:
    return tuple(max(amount, 0) for amount in amounts)


def triangle(x: Tensor, diagonal: Any, upper: bool) -> Tensor:
    """`x` with zeros on one side of a diagonal of its last two axes."""

    def element(*index: Var) -> Expr:
        offset = index[-1] - index[-2]
        return Select(offset >= diagonal if upper else offset <= diagonal, x[index], 0)

    return compute(x.shape, element)
