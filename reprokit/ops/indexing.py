"""Reading and writing at positions that are data."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from reprokit import loops
from reprokit.ir.types import ShapeError, int64
from reprokit.loops import Buffer, Expr, For, Select, Store, Tensor, Var, compute
from reprokit.loops.expressions import as_index
from reprokit.loops.tensors import Shape, may_equal
from reprokit.ops.elementwise import add_or_either, multiply_or_both
from reprokit.ops.lowering import check
from reprokit.ops.rules import core_op, normalize_axis, replaced, wide
from reprokit.ops.shapes import full, linear_index, reshape

Combine = Callable[[Expr, Expr], Expr]
_UPDATES: dict[str, Combine] = {
    "none": lambda _, new: new,
    "add": add_or_either,
    "mul": multiply_or_both,
    "max": loops.maximum,
    "min": loops.minimum,
}


def checked_indices(indices: Tensor, extents: Sequence[Any], negative: bool = True) -> Tensor:
    """`indices` as int64 from 0, each within its extent, or the run fails. Several extents go along the last axis."""

    def extent_at(index: Sequence[Var]) -> Any:
        extent = extents[-1]
        for position in reversed(range(len(extents) - 1)):
            extent = Select(index[-1] == position, extents[position], extent)
        return extent

    def is_wrong(*index: Var) -> Expr:
        value = as_index(indices[index])
        return (value < (0 - extent_at(index) if negative else 0)) | (value >= extent_at(index))

    def safe(*index: Var) -> Expr:
        value, extent = as_index(indices[index]), extent_at(index)
        return loops.maximum(loops.minimum(Select(value < 0, value + extent, value), extent - 1), 0)

    limits = " by ".join(map(str, extents))
    message = f"the index at position {{position}} is out of range for an extent of {limits}."
    check(compute(indices.shape, is_wrong), message)
    return compute(indices.shape, safe)


@core_op()
def take(x: Tensor, indices: Tensor, *, axis: int = 0, negative: bool = True) -> Tensor:
    """With `negative`, a negative index counts from the end."""
    axis = normalize_axis(axis, x.ndim)
    safe, end = checked_indices(indices, [x.shape[axis]], negative), axis + indices.ndim
    shape = replaced(x.shape, axis, *indices.shape)
    return compute(shape, lambda *index: x[[*index[:axis], safe[index[axis:end]], *index[end:]]])


def _require_within(indices: Tensor, shape: Shape, axis: int) -> None:
    pairs = zip(replaced(indices.shape, axis), replaced(shape, axis), strict=False)
    is_larger = any(own > limit for own, limit in pairs if isinstance(own, int) and isinstance(limit, int))
    if indices.ndim != len(shape) or is_larger:
        raise ShapeError(f"The indices {indices!r} do not fit the shape {list(shape)} along axis {axis}.")


def reorder(x: Tensor, order: Tensor, axis: int) -> Tensor:
    """`x` along `axis` at positions that are known to be in range."""
    axis = normalize_axis(axis, x.ndim)
    return compute(order.shape, lambda *index: x[replaced(index, axis, order[index])])


@core_op()
def take_along_axis(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    _require_within(indices, x.shape, axis)
    return reorder(x, checked_indices(indices, [x.shape[axis]]), axis)


def _checked_tuples(indices: Tensor, shape: Shape) -> Tensor:
    if not indices.ndim or indices.shape[-1] > len(shape):
        raise ShapeError(f"The indices {indices!r} have more coordinates than the shape {list(shape)}.")
    return checked_indices(indices, shape[: indices.shape[-1]] or [1])


def gather_nd(x: Tensor, indices: Tensor, batch: int = 0) -> Tensor:
    """The last axis of `indices` holds coordinates into the axes of `x` that follow the `batch` shared ones."""
    pairs = zip(x.shape[:batch], indices.shape, strict=False)
    if batch >= indices.ndim or any(extent not in (other, 1) for extent, other in pairs):
        raise ShapeError(f"{x!r} and the indices {indices!r} do not share {batch} leading axes.")
    safe, depth, outer = _checked_tuples(indices, x.shape[batch:]), indices.shape[-1], indices.ndim - 1

    def element(*index: Var) -> Expr:
        shared = [i if extent > 1 else 0 for i, extent in zip(index[:batch], x.shape, strict=False)]
        return x[[*shared, *(safe[[*index[:outer], place]] for place in range(depth)), *index[outer:]]]

    return compute((*indices.shape[:-1], *x.shape[batch + depth :]), element)


def scatter_rows(x: Tensor, rows: Tensor, updates: Tensor, width: int, reduction: str) -> Tensor:
    """`x` seen as rows of `width` elements, with the updates applied in order at `rows`, which must be in range."""
    if updates.dtype is not x.dtype:
        raise ShapeError(f"{x!r} cannot be updated with {updates!r}.")
    if x.size == 0:
        return x
    if reduction == "mean":
        total = scatter_rows(wide(x), rows, wide(updates), width, "add")
        hits = scatter_rows(full(x.shape, 1, int64), rows, full(updates.shape, 1, int64), width, "add")
        count = loops.Cast(total.dtype, hits)
        return total / count if x.dtype.is_float else total // count
    targets, values = reshape(rows, [rows.size]), reshape(updates, [rows.size, width])
    result = Buffer(x.dtype, [x.size // width, width])

    def update(number: Var, column: Var) -> Store:
        place, value = (loops.clip(targets[number], 0, result.shape[0] - 1), column), values[number, column]
        return Store(result, place, _UPDATES[reduction](result[place], value))

    body = For(width, lambda column: For(rows.size, lambda number: update(number, column)))
    return reshape(loops.execute(body, result, initial={result: reshape(x, result.shape)}), x.shape)


def scatter_along_axis(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    _require_within(indices, x.shape, axis)
    if indices.shape != updates.shape:
        raise ShapeError(f"The indices {indices!r} and the updates {updates!r} differ in shape.")
    safe = checked_indices(indices, [x.shape[axis]])
    positions = compute(indices.shape, lambda *index: linear_index(replaced(index, axis, safe[index]), x.shape))
    return scatter_rows(x, positions, updates, 1, reduction)


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    safe, depth = _checked_tuples(indices, x.shape), indices.shape[-1]
    expected = (*indices.shape[:-1], *x.shape[depth:])
    if updates.ndim != len(expected) or not all(map(may_equal, updates.shape, expected)):
        raise ShapeError(f"The updates {updates!r} should have the shape {list(expected)}.")

    def row(*index: Var) -> Expr:
        return linear_index([safe[[*index, place]] for place in range(depth)], x.shape[:depth])

    return scatter_rows(x, compute(indices.shape[:-1], row), updates, math.prod(x.shape[depth:]), reduction)
