"""Writing at positions that are data, or into a view. Updates are applied in the order of their indices."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.torch.rules import views
from reprokit.dialects.torch.rules.arithmetic import divide, multiply
from reprokit.dialects.torch.rules.axes import as_vector, axis_of, flat
from reprokit.dialects.torch.rules.creation import Size, full, full_like
from reprokit.dialects.torch.rules.indexing import Indices, clamped, from_zero, indexed, is_mask
from reprokit.dialects.torch.rules.narrow_steps import added_up
from reprokit.dialects.torch.rules.promotion import Operand, Scalar, as_tensor, cast
from reprokit.dialects.torch.rules.rearranging import positions_of
from reprokit.dialects.torch.rules.registration import as_constants, aten
from reprokit.dialects.torch.rules.traits import Arguments, undefined_by
from reprokit.ir.types import boolean, float32, float64, int64
from reprokit.loops import Cast, Constant, Select, Tensor, compute
from reprokit.ops import indexing, reduction, shapes
from reprokit.ops.lowering import integers
from reprokit.ops.rules import normalize_axis, replaced, wide
from reprokit.ops.traits import Traits, Undefined, Values
from reprokit.ops.undefined import undefined_scatter

Write = Callable[[Tensor, Tensor, str], Tensor]
"""Takes a tensor, the updates, and how they are combined with it, in the terms of `ops.indexing`."""
_COMBINATIONS = {"sum": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _combined(write: Write, x: Tensor, updates: Tensor, how: str, include_self: bool = True) -> Tensor:
    """A narrow float is rounded after each update, as in PyTorch's kernels."""
    combination = _COMBINATIONS.get(how, how)
    if not include_self:
        neutral = {"add": 0, "mul": 1, "max": loops.lowest(x.dtype), "min": loops.highest(x.dtype)}[combination]
        x = write(x, shapes.full(updates.shape, neutral, x.dtype), "none")
    result = write(x, updates, combination)
    if how != "mean":
        return result
    counts = write(full_like(x, include_self, int64), full_like(updates, 1, int64), "add")
    return divide(result, cast(loops.maximum(counts, 1), x.dtype), None if x.dtype.is_float else "floor")


def _unless_repeated(writer: Callable[[Arguments], Write], updates: str) -> Traits:
    """Which of two plain updates of one element stays is left open."""

    def check(arguments: Arguments, results: Values) -> Undefined | None:
        if arguments.get("accumulate") or not isinstance(arguments[updates], np.ndarray):
            return None
        write = writer({name: as_constants(value) for name, value in arguments.items()})
        operands = [arguments["x"], None, arguments[updates]]
        return undefined_scatter(operands, results, "none", lambda x, _, new, how: write(x, new, how))

    return undefined_by(check)


def _at_indices(indices: Indices) -> Write:
    def write(x: Tensor, values: Tensor, how: str) -> Tensor:
        picked = indexed(x, indices)
        count, rank = len(picked.axes), picked.indices[0].ndim
        while values.ndim > len(picked.shape):
            values = shapes.squeeze(values, axes=(0,))
        updates = views.move_axes(
            shapes.broadcast_to(values, picked.shape), range(picked.place, picked.place + rank), range(rank)
        )
        moved = views.move_axes(x, picked.axes, range(count))
        rows = loops.elementwise(lambda *at: shapes.linear_index(at, moved.shape[:count]), *picked.indices)
        result = indexing.scatter_rows(moved, rows, updates, math.prod(moved.shape[count:]), how)
        return views.move_axes(result, range(count), picked.axes)

    return write


@aten(
    "index_put{,_} _unsafe_index_put _index_put_impl{,_}",
    _unless_repeated(lambda given: _at_indices(given["indices"]), "values"),
    ignored=["unsafe"],
)
def index_put(x: Tensor, indices: Indices, values: Operand, accumulate: bool = False) -> Tensor:
    updates, given = as_tensor(values, x.dtype), [(axis, i) for axis, i in enumerate(indices) if i is not None]
    if updates.size == 1 and not accumulate and len(given) == 1 and is_mask(mask := given[0][1]):
        # A fill needs no count of the mask's elements, so it can be planned ahead of the data.
        axis = given[0][0]
        if mask.shape == x.shape[axis : axis + mask.ndim]:
            spread = shapes.reshape(mask, (*mask.shape, *[1] * (x.ndim - axis - mask.ndim)))
            return Select(Cast(boolean, spread), shapes.reshape(updates, ()), x)
    return _at_indices(indices)(x, updates, "add" if accumulate else "none")


@aten("_unsafe_masked_index_put_accumulate")
def masked_index_add(x: Tensor, mask: Tensor, indices: Indices, values: Tensor) -> Tensor:
    return index_put(x, clamped(x, indices), Select(mask, values, 0), accumulate=True) if x.size else x


def _at_positions(index: Tensor) -> Write:
    return lambda x, source, how: shapes.reshape(_at_indices([flat(index)])(flat(x), flat(source), how), x.shape)


@aten("put{,_}", _unless_repeated(lambda given: _at_positions(given["index"]), "source"))
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return _at_positions(index)(x, source, "add" if accumulate else "none")


def _at_slices(dim: int, index: Tensor) -> Write:
    def write(x: Tensor, source: Tensor, how: str) -> Tensor:
        indices = [*[None] * axis_of(x, dim), from_zero(index, x, dim)]
        return shapes.reshape(_at_indices(indices)(as_vector(x), source, how), x.shape)

    return write


@aten("index_copy{,_}", _unless_repeated(lambda given: _at_slices(given["dim"], given["index"]), "source"))
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _at_slices(dim, index)(x, source, "none")


@aten("index_add{,_}")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Scalar = 1) -> Tensor:
    scaled = source if alpha == 1 else multiply(source, as_tensor(alpha, source.dtype))
    return _at_slices(dim, index)(x, scaled, "add")


@aten("index_reduce{,_}")
def index_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: Literal["prod", "mean", "amax", "amin"],
    include_self: bool = True,
) -> Tensor:
    return _combined(_at_slices(dim, index), x, source, reduce, include_self)


@aten("index_fill{,_}.{int_Scalar,int_Tensor}")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    return shapes.reshape(index_put(as_vector(x), [*[None] * axis_of(x, dim), flat(index)], value), x.shape)


def _along_axis(dim: int, index: Tensor) -> Write:
    def write(x: Tensor, source: Tensor, how: str) -> Tensor:
        if not index.size:
            return x
        safe, updates = from_zero(index, x, dim), as_vector(source)
        for axis, extent in enumerate(safe.shape):
            updates = views.narrow(updates, axis, 0, extent)
        return shapes.reshape(indexing.scatter_along_axis(as_vector(x), safe, updates, axis_of(x, dim), how), x.shape)

    return write


@aten("scatter{,_}.src", _unless_repeated(lambda given: _along_axis(given["dim"], given["index"]), "src"))
def scatter(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _along_axis(dim, index)(x, src, "none")


@aten("scatter{,_}.{value,value_reduce}")
def scatter_value(
    x: Tensor, dim: int, index: Tensor, value: Operand, reduce: Literal["none", "add", "multiply"] = "none"
) -> Tensor:
    return _combined(_along_axis(dim, index), x, full(index.shape, value, x.dtype), reduce)


@aten("scatter_add{,_} scatter{,_}.reduce scatter_reduce{,_}.two")
def scatter_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: Literal["add", "multiply", "sum", "prod", "mean", "amax", "amin"] = "add",
    include_self: bool = True,
) -> Tensor:
    return _combined(_along_axis(dim, index), x, src, reduce, include_self)


@aten("embedding_dense_backward")
def embedding_backward(
    grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    rows, width = flat(indices), grad_output.shape[-1]

    def by_row(terms: Tensor) -> Tensor:
        grad = shapes.reshape(terms, (rows.size, width))
        if scale_grad_by_freq:
            counts = index_add(full((num_weights,), 0, int64), 0, rows, full_like(rows, 1, int64))
            grad /= Cast(grad.dtype, views.unsqueeze(indexing.take(counts, rows), 1))
        grad = Select(views.unsqueeze(loops.equal(Cast(int64, rows), padding_idx), 1), 0, grad)
        return index_add(full((num_weights, width), 0, grad.dtype), 0, rows, grad)

    return added_up(by_row, grad_output)


@aten("slice_scatter")
def slice_scatter(
    x: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    axis = normalize_axis(dim, x.ndim)
    source = shapes.broadcast_to(cast(src, x.dtype), views.slice_(x, dim, start, end, step).shape)
    chosen = range(x.shape[axis])[start:end:step]
    step = step if len(chosen) > 1 else 1

    def element(*index: Any) -> Any:
        offset = index[axis] - chosen.start
        is_chosen = (offset >= 0) & (offset < len(chosen) * step) & (offset % step == 0)
        return Select(is_chosen, source[replaced(index, axis, offset // step)], x[index])

    return compute(x.shape, element) if source.size else x


@aten("select_scatter")
def select_scatter(x: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    position = views.position_in(x, dim, index)
    return slice_scatter(x, views.unsqueeze(src, normalize_axis(dim, x.ndim)), dim, position, position + 1)


def _into_view(view: Callable[[Tensor], Tensor]) -> Write:
    def write(x: Tensor, source: Tensor, how: str) -> Tensor:
        positions = view(positions_of(x.shape))
        return indexing.scatter_rows(x, positions, shapes.broadcast_to(cast(source, x.dtype), positions.shape), 1, how)

    return write


@aten("diagonal_scatter")
def diagonal_scatter(x: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return _into_view(lambda positions: views.diagonal(positions, offset, dim1, dim2))(x, src, "none")


@aten("fill_diagonal_")
def fill_diagonal(x: Tensor, fill_value: Operand, wrap: Literal[False] = False) -> Tensor:
    is_diagonal = compute(x.shape, lambda first, *others: functools.reduce(operator.and_, (i == first for i in others)))
    return Select(is_diagonal, as_tensor(fill_value, x.dtype), x)


def _at_strides(size: Size, stride: Size, offset: int | None) -> Write:
    return _into_view(lambda positions: views.as_strided(positions, size, stride, offset))


@aten(
    "as_strided_scatter",
    _unless_repeated(lambda given: _at_strides(given["size"], given["stride"], given.get("storage_offset")), "src"),
)
def as_strided_scatter(x: Tensor, src: Tensor, size: Size, stride: Size, storage_offset: int | None = None) -> Tensor:
    return _at_strides(size, stride, storage_offset)(x, src, "none")


@aten("slice_backward")
def slice_backward(grad_output: Tensor, input_sizes: Size, dim: int, start: int, end: int, step: int) -> Tensor:
    return slice_scatter(full(input_sizes, 0, grad_output.dtype), grad_output, dim, start, end, step)


@aten("select_backward")
def select_backward(grad_output: Tensor, input_sizes: Size, dim: int, index: int) -> Tensor:
    return select_scatter(full(input_sizes, 0, grad_output.dtype), grad_output, dim, index)


@aten("diagonal_backward")
def diagonal_backward(grad_output: Tensor, input_sizes: Size, offset: int, dim1: int, dim2: int) -> Tensor:
    return diagonal_scatter(full(input_sizes, 0, grad_output.dtype), grad_output, offset, dim1, dim2)


def _in_channels(indices: Tensor, rank: int) -> Write:
    """`indices` count within each channel, whose `rank` axes are the last."""

    def write(x: Tensor, source: Tensor, how: str) -> Tensor:
        rows, at, updates = (views.flatten(each, -rank) for each in (x, indices, source))
        return shapes.reshape(_along_axis(-1, at)(rows, updates, how), x.shape)

    return write


def _register_unpooling(rank: int) -> None:
    def unpool(x: Tensor, indices: Tensor, output_size: Size) -> Tensor:
        return _in_channels(indices, rank)(full((*x.shape[:-rank], *output_size), 0, x.dtype), x, "none")

    def repeated(arguments: Arguments, results: Values) -> Undefined | None:
        write = _in_channels(Constant(arguments["indices"]), rank)
        operands = [results[0], None, arguments["x"]]
        return undefined_scatter(operands, results, "none", lambda x, _, new, how: write(x, new, how))

    def backward(grad_output: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        return added_up(lambda grad: _in_channels(indices, rank)(full_like(x, 0, grad.dtype), grad, "add"), grad_output)

    geometry = ["kernel_size", "stride", "padding", "dilation", "ceil_mode"]
    aten(f"max_unpool{rank}d", undefined_by(repeated), geometry)(unpool)
    aten(f"max_pool{rank}d_with_indices_backward adaptive_max_pool{rank}d_backward", ignored=geometry)(backward)


_register_unpooling(2)
_register_unpooling(3)


@aten("bincount")
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    count = max(integers(reduction.max_(x))[0] + 1 if x.size else 0, minlength)
    if weights is None or not x.size:
        return index_add(full((count,), 0, int64), 0, Cast(int64, x), full_like(x, 1, int64))
    dtype = float32 if weights.dtype is float32 else float64
    return index_add(full((count,), 0, dtype), 0, Cast(int64, x), Cast(dtype, weights))


@aten("histc")
def histogram(x: Tensor, bins: int = 100, min_: Scalar = 0, max_: Scalar = 0) -> Tensor:
    """Equal bounds stand for those of the data. Elements outside them, and NaN, are not counted."""
    data = flat(wide(x))
    low, high = as_tensor(min_, data.dtype), as_tensor(max_, data.dtype)
    if min_ == max_ and x.size:
        low, high = reduction.min_(data), reduction.max_(data)
    widening = Cast(data.dtype, loops.equal(low, high))
    low, high = low - widening, high + widening
    places = loops.minimum(
        Cast(int64, cast(cast(cast(data - low, x.dtype) * bins, x.dtype) / cast(high - low, x.dtype), x.dtype)),
        bins - 1,
    )
    is_counted = (data >= low) & (data <= high)
    return cast(index_add(full((bins,), 0), 0, Select(is_counted, places, 0), Cast(int64, is_counted)), x.dtype)
