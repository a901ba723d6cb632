"""Reading at positions that are data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from reprokit import loops
from reprokit.dialects.torch.rules import views
from reprokit.dialects.torch.rules.axes import as_vector, axis_of, flat
from reprokit.dialects.torch.rules.creation import Size, full
from reprokit.dialects.torch.rules.promotion import Operand, converted
from reprokit.dialects.torch.rules.registration import aten
from reprokit.ir.types import ShapeError, boolean, int64, uint8
from reprokit.loops import Cast, Select, Tensor, compute
from reprokit.loops.tensors import Shape, broadcast_shapes
from reprokit.ops import indexing, ordering, reduction, shapes
from reprokit.ops.distinct import rows_at
from reprokit.ops.indexing import checked_indices
from reprokit.ops.lowering import integers
from reprokit.ops.rules import replaced

Indices = Sequence[Tensor | None]


class Indexed(NamedTuple):
    """What a list of index tensors picks, as in NumPy's advanced indexing."""

    axes: list[int]
    """The axes that have an index, in order."""
    indices: list[Tensor]
    """For each of them, in range and broadcast to one shape."""
    place: int
    """Where that shape stands in the result: in the place of the axes if they are neighbours, and otherwise first."""
    shape: Shape


def is_mask(index: Tensor) -> bool:
    return index.dtype in (boolean, uint8)


def indexed(x: Tensor, indices: Indices) -> Indexed:
    found: dict[int, Tensor] = {}
    axis = 0
    for index in indices:
        if index is not None and is_mask(index):
            if not index.ndim or index.shape != x.shape[axis : axis + index.ndim]:
                raise ShapeError(f"The mask {index!r} does not fit {x!r} at axis {axis}.")
            found |= dict(enumerate(views.unbind(ordering.nonzero(index)), start=axis))
        elif index is not None:
            found[axis] = index
        axis += index.ndim if index is not None and is_mask(index) else 1
    if axis > x.ndim or not found:
        raise ShapeError(f"{x!r} takes from 1 to {x.ndim} indices.")
    axes, spread = list(found), views.broadcast_tensors(list(found.values()))
    # An index that is broadcast to no elements is never used, and may be out of range.
    used = found.values() if spread[0].size else spread
    safe = [checked_indices(index, [x.shape[axis]]) for axis, index in zip(axes, used, strict=True)]
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    others = [extent for axis, extent in enumerate(x.shape) if axis not in found]
    return Indexed(axes, views.broadcast_tensors(safe), place, (*others[:place], *spread[0].shape, *others[place:]))


@aten("index.Tensor _unsafe_index.Tensor")
def index(x: Tensor, indices: Indices) -> Tensor:
    picked = indexed(x, indices)
    first, end = picked.place, picked.place + picked.indices[0].ndim

    def element(*at: loops.Var) -> loops.Expr:
        given, others = dict(zip(picked.axes, picked.indices, strict=True)), iter((*at[:first], *at[end:]))
        return x[[given[axis][at[first:end]] if axis in given else next(others) for axis in range(x.ndim)]]

    return compute(picked.shape, element)


@aten("_unsafe_masked_index")
def masked_index(x: Tensor, mask: Tensor, indices: Indices, fill: Operand) -> Tensor:
    """An index may be out of range where the mask is false."""
    if not x.size:
        return full(indexed(full([extent or 1 for extent in x.shape], 0), clamped(x, indices)).shape, fill, x.dtype)
    return Select(mask, index(x, clamped(x, indices)), converted(fill, x.dtype))


def clamped(x: Tensor, indices: Indices) -> Indices:
    pairs = zip(indices, x.shape, strict=False)
    return [None if at is None else loops.clip(at, -extent, max(extent - 1, 0)) for at, extent in pairs]


@aten("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    y = indexing.take(as_vector(x), flat(index), axis=axis_of(x, dim), negative=False)
    return y if x.ndim else shapes.reshape(y, ())


def from_zero(index: Tensor, x: Tensor, dim: int) -> Tensor:
    """For the ops to which a negative index is an error."""
    return checked_indices(as_vector(index), [as_vector(x).shape[axis_of(x, dim)]], negative=False)


@aten("gather", ignored=["sparse_grad"])
def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not index.size:
        return full(index.shape, 0, x.dtype)
    y = indexing.take_along_axis(as_vector(x), from_zero(index, x, dim), axis=axis_of(x, dim))
    return shapes.reshape(y, index.shape)


@aten("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    return indexing.take(flat(x), index)


@aten("take_along_dim")
def take_along(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return gather(flat(x), 0, flat(indices))
    axis = axis_of(x, dim)
    others = broadcast_shapes(*(tuple(replaced(each.shape, axis, 1)) for each in (x, indices)))
    source, spread = (shapes.broadcast_to(each, replaced(others, axis, each.shape[axis])) for each in (x, indices))
    return indexing.take_along_axis(source, spread, axis=axis)


@aten("embedding", ignored=["padding_idx", "scale_grad_by_freq", "sparse"])
def embedding(weight: Tensor, indices: Tensor) -> Tensor:
    return indexing.take(weight, indices, negative=False)


@aten("one_hot")
def one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    classes = integers(reduction.max_(x))[0] + 1 if num_classes == -1 else num_classes
    safe = checked_indices(x, [classes], negative=False)
    return compute((*x.shape, classes), lambda *at: safe[at[:-1]] == at[-1], int64)


@aten("nonzero argwhere")
def nonzero(x: Tensor) -> Tensor:
    return views.reverse_axes(ordering.nonzero(x))


@aten("nonzero_numpy")
def nonzero_by_axis(x: Tensor) -> list[Tensor]:
    return views.unbind(ordering.nonzero(as_vector(x)))


aten("where")(lambda condition: nonzero_by_axis(condition))


@aten("nonzero_static")
def nonzero_padded(x: Tensor, size: int, fill_value: int = -1) -> Tensor:
    found = nonzero(x)
    return shapes.pad(found, full((), fill_value, int64), before=(0, 0), after=(size - found.shape[0], 0))


@aten("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    source, spread = views.broadcast_tensors([x, mask])
    return rows_at(flat(source), ordering.true_positions(spread))


@aten("masked_fill{,_}.{Scalar,Tensor}")
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return Select(mask, converted(value, x.dtype), x)


@aten("masked_scatter{,_}")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    target, spread = views.broadcast_tensors([x, mask])
    ranks = ordering.cumsum(Cast(int64, flat(spread)), axis=0, exclusive=True)
    # One more element gives the places outside the mask something to read, also from an empty source.
    values = shapes.concatenate(full((1,), 0, x.dtype), flat(source))
    return Select(
        spread, shapes.reshape(indexing.take(values, Select(flat(spread), ranks + 1, 0)), target.shape), target
    )


@aten("masked_scatter_backward")
def masked_scatter_backward(grad_output: Tensor, mask: Tensor, sizes: Size) -> Tensor:
    used = masked_select(grad_output, mask)
    return shapes.reshape(shapes.pad(used, before=(0,), after=(math.prod(sizes) - used.size,)), sizes)
