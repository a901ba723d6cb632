"""Gathers, scatters and sorts."""

from functools import partial
from typing import Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.paddle.rules.common import (
    Integers,
    declared_dtype,
    integer_list,
    number_tensor,
    paddle_op,
    with_an_axis,
)
from reprokit.dialects.paddle.rules.shapes import broadcast_together, sliced, unbind
from reprokit.ir.graph import Op
from reprokit.ir.types import boolean, int64
from reprokit.loops import Cast, Select, Tensor, compute
from reprokit.ops import indexing, ordering, shapes
from reprokit.ops.lowering import integers
from reprokit.ops.rules import Floats, Ints
from reprokit.ops.traits import Traits, Undefined, Values
from reprokit.ops.undefined import axis_attribute, nan_along, undefined_scatter

_REDUCTIONS = {"assign": "none", "add": "add", "mul": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _vector(indices: Tensor) -> Tensor:
    """A column of indices counts as a vector."""
    return shapes.reshape(indices, indices.shape[:1]) if indices.shape[1:] == (1,) else indices


@paddle_op("gather", "index_select", "cinn_op.gather")
def gather(x: Tensor, indices: Tensor, along: Tensor | None = None, *, axis: int = 0) -> Tensor:
    return indexing.take(x, _vector(indices), axis=integer_list(along, axis)[0])


paddle_op("gather_nd")(indexing.gather_nd)
paddle_op("take_along_axis")(indexing.take_along_axis)


@paddle_op("index_sample")
def index_sample(x: Tensor, indices: Tensor) -> Tensor:
    return indexing.take_along_axis(x, indices, axis=1)


@paddle_op("embedding", rounds=False, ignored=["sparse"])
def embedding(ids: Tensor, table: Tensor, *, padding_idx: int = -1) -> Tensor:
    if padding_idx == -1:
        return indexing.take(table, ids, negative=False)
    is_padding = loops.equal(Cast(int64, ids), padding_idx)
    rows = indexing.take(table, Select(is_padding, 0, ids), negative=False)
    return Select(shapes.expand_dims(is_padding, axes=(-1,)), 0, rows)


@paddle_op("one_hot", rounds=False)
def one_hot(x: Tensor, classes: Tensor) -> Tensor:
    (count,) = integers(classes)
    chosen = indexing.checked_indices(x, [count], negative=False)
    return compute((*x.shape, count), lambda *index: chosen[index[:-1]] == index[-1], declared_dtype())


def _scatter_rows(x: Tensor, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    rows = shapes.reshape(indices, (-1, 1))
    updates = shapes.strided(updates, 0, 0, rows.size) if indices.ndim else shapes.expand_dims(updates, axes=(0,))
    return indexing.scatter_nd(x, rows, updates, reduction)


def _undefined_rows(op: Op, operands: Values, results: Values) -> Undefined | None:
    reduction = "none" if op.attributes.get("overwrite", True) else "add"
    return undefined_scatter(operands, results, reduction, _scatter_rows)


@paddle_op("scatter", traits=Traits(undefined=_undefined_rows))
def scatter(x: Tensor, indices: Tensor, updates: Tensor, *, overwrite: bool = True) -> Tensor:
    if overwrite:
        return _scatter_rows(x, indices, updates, "none")
    cleared = _scatter_rows(x, indices, shapes.full(updates.shape, 0, x.dtype), "none")
    return _scatter_rows(cleared, indices, updates, "add")


@paddle_op("scatter_nd_add")
def scatter_nd_add(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return indexing.scatter_nd(x, indices, updates, "add")


def _put(x: Tensor, indices: Tensor, values: Tensor, reduction: str, axis: int) -> Tensor:
    updates = sliced(values, tuple(range(x.ndim)), (0,) * x.ndim, indices.shape, ())
    return indexing.scatter_along_axis(x, indices, updates, axis, reduction)


def _undefined_put(op: Op, operands: Values, results: Values) -> Undefined | None:
    reduction = _REDUCTIONS[op.attributes.get("reduce", "assign")]
    return undefined_scatter(operands, results, reduction, partial(_put, axis=op.attributes["axis"]))


@paddle_op("put_along_axis", traits=Traits(undefined=_undefined_put))
def put_along_axis(
    x: Tensor,
    indices: Tensor,
    values: Tensor,
    *,
    axis: int,
    reduce: Literal["assign", "add", "mul", "multiply", "amax", "amin"] = "assign",
    include_self: Literal[True] = True,
) -> Tensor:
    return _put(x, indices, values, _REDUCTIONS[reduce], axis)


@paddle_op("set_value_with_tensor")
def set_value_with_tensor(
    x: Tensor, value: Tensor, *bounds: Integers, axes: Ints, decrease_axes: Ints = (), none_axes: Ints = ()
) -> Tensor:
    """`x[slices] = value`. Each of `none_axes` is a None in the subscript, before that axis of `x` or at the end."""
    positions = sliced(shapes.reshape(shapes.arange(x.size), x.shape), axes, *map(integer_list, bounds))
    target = shapes.squeeze(positions, axes=decrease_axes)
    if none_axes:
        places = [min(axis, x.ndim) - sum(dropped < axis for dropped in decrease_axes) for axis in sorted(none_axes)]
        target = shapes.expand_dims(target, axes=tuple(place + earlier for earlier, place in enumerate(places)))
    if value.ndim > target.ndim:
        value = shapes.reshape(value, value.shape[value.ndim - target.ndim :])
    return indexing.scatter_rows(x, target, shapes.broadcast_to(Cast(x.dtype, value), target.shape), 1, "none")


@paddle_op("set_value")
def set_value(
    x: Tensor,
    *bounds: Integers,
    axes: Ints,
    shape: Ints,
    values: Floats | tuple[bool, ...],
    decrease_axes: Ints = (),
    none_axes: Ints = (),
) -> Tensor:
    value = shapes.reshape(shapes.stack([number_tensor(entry, x.dtype) for entry in values]), shape)
    return set_value_with_tensor(x, value, *bounds, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes)


def _put_at(x: Tensor, indices: list[Tensor], value: Tensor, reduction: str) -> Tensor:
    columns = []
    for part in indices:
        if part.dtype is boolean:
            columns += unbind(ordering.nonzero(part))
        else:
            columns.append(Cast(int64, part))
    places = shapes.stack(broadcast_together(columns), -1)
    updates = shapes.broadcast_to(Cast(x.dtype, value), (*places.shape[:-1], *x.shape[len(columns) :]))
    return indexing.scatter_nd(x, places, updates, reduction)


def _undefined_index_put(op: Op, operands: Values, results: Values) -> Undefined | None:
    return undefined_scatter(operands, results, "add" if op.attributes.get("accumulate") else "none", _put_at)


@paddle_op("index_put", traits=Traits(undefined=_undefined_index_put))
def index_put(x: Tensor, indices: list[Tensor], value: Tensor, *, accumulate: bool = False) -> Tensor:
    return _put_at(x, indices, value, "add" if accumulate else "none")


@paddle_op("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return Select(mask, Cast(x.dtype, value), x)


@paddle_op("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = broadcast_together([x, mask])
    return indexing.take(shapes.reshape(x, (-1,)), ordering.true_positions(mask))


@paddle_op("nonzero", rounds=False)
def nonzero(x: Tensor) -> Tensor:
    return shapes.transpose(ordering.nonzero(x), axes=(1, 0))


def _undefined_order(op: Op, operands: Values, results: Values) -> Undefined | None:
    """For an op that gives sorted values and then their positions. Only a stable sort orders the positions of ties."""
    x, axis = operands[0], op.attributes.get("axis", -1)
    nan = nan_along(axis_attribute(-1))(op, operands, results)
    if op.attributes.get("stable") or not x.ndim or len(results) < 2 or results[1] is None:
        return nan
    ordered, order = np.moveaxis(np.sort(x, axis), axis, -1), np.moveaxis(np.argsort(x, axis), axis, -1)
    equals_next = ordered[..., 1:] == ordered[..., :-1]
    is_tied, is_tied_in_order = np.zeros(ordered.shape, bool), np.zeros(ordered.shape, bool)
    is_tied_in_order[..., 1:] |= equals_next
    is_tied_in_order[..., :-1] |= equals_next
    np.put_along_axis(is_tied, order, is_tied_in_order, -1)
    ties = np.take_along_axis(np.moveaxis(is_tied, -1, axis), results[1], axis)
    if nan and nan.masks and nan.masks[0].any():
        return Undefined(nan.cause, [nan.masks[0], nan.masks[1] | ties])
    return Undefined("the order of equal elements", [False, ties])


_TOP_K = Traits(
    undefined=_undefined_order,
    unordered_axis=lambda op: None if op.attributes.get("sorted", True) else op.attributes.get("axis", -1),
)


@paddle_op("topk", ignored=["sorted"], traits=_TOP_K)
def top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Paddle orders equal values arbitrarily. Here the first comes first."""
    values, positions = ordering.top_k(with_an_axis(x), integers(k)[0], axis, largest)
    return (values, positions) if x.ndim else (x, shapes.reshape(positions, ()))


@paddle_op("argsort", ignored=["stable"], traits=Traits(undefined=_undefined_order))
def argsort(x: Tensor, *, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    order = ordering.argsort(with_an_axis(x), axis=axis, descending=descending)
    return (indexing.reorder(x, order, axis), order) if x.ndim else (x, shapes.reshape(order, ()))
