"""Indexing, and the functions that are made of it."""

import operator
from itertools import pairwise
from typing import Any

import numpy as np

from reprokit.errors import ProgramError, UnsupportedError
from reprokit.ops.rules import normalize_axis
from reprokit.tracing.array import Array, as_array, emit
from reprokit.tracing.dispatch import traces
from reprokit.tracing.numpy_functions.elementwise import clip, where
from reprokit.tracing.numpy_functions.shapes import (
    arange,
    as_tuple,
    expand_dims,
    require_not_negative,
    with_one_axis,
    with_rank,
)
from reprokit.tracing.promotion import as_position


def _as_indices(indices: Any) -> Array:
    """NumPy would make an empty list an array of floats."""
    return as_array(indices, np.int64 if isinstance(indices, list | tuple | range) and not indices else None)


@traces("take")
def _take(a: Any, indices: Any, axis: int | None = None) -> Array:
    array, along = with_one_axis(a, axis)
    return emit("take", array, _as_indices(indices), axis=along)


def _broadcast_beside(array: Array, other: Array, axis: int) -> Array:
    """`array` broadcast against `other`, on all axes but one."""
    pairs = enumerate(zip(array.dimensions, other.dimensions, strict=True))
    differing = [
        own for position, (own, theirs) in pairs if position != axis and (not isinstance(own, int) or own != theirs)
    ]
    return where(other.any(axis, keepdims=True), array, array) if differing else array


@traces("take_along_axis")
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Array:
    (array, along), positions = with_one_axis(arr, axis), as_array(indices)
    if positions.ndim != array.ndim:
        raise ProgramError(f"The indices {positions.type} need as many axes as {array.type}.")
    broadcast = _broadcast_beside(array, positions, along), _broadcast_beside(positions, array, along)
    return emit("take_along_axis", *broadcast, axis=along)


@traces("argsort")
def _argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    """Every sort is stable, which is a valid result of each kind."""
    array, along = with_one_axis(a, axis)
    return emit("argsort", array, axis=along)


@traces("sort")
def _sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    array, along = with_one_axis(a, axis)
    return emit("take_along_axis", array, _argsort(array, along), axis=along)


def _slice(array: Array, axis: int, item: slice) -> Array:
    if isinstance(item.start, Array) or isinstance(item.stop, Array):
        return _slice_between_traced_bounds(array, axis, item)
    parts = {"start": item.start, "stop": item.stop, "step": item.step}
    given = {name: operator.index(part) for name, part in parts.items() if part is not None}
    return emit("slice", array, axis=axis, **given) if given else array


def _slice_between_traced_bounds(array: Array, axis: int, item: slice) -> Array:
    step, extent = 1 if item.step is None else operator.index(item.step), array.extent(axis)
    if step < 1:
        raise UnsupportedError("A slice with traced bounds needs a positive step.")

    def resolved(bound: Any, default: Any) -> Array:
        position = as_position(default if bound is None else bound)
        return clip(where(position < 0, position + extent, position), 0, extent)

    start, stop = resolved(item.start, 0), resolved(item.stop, extent)
    count = clip((stop - start - 1) // step + 1, 0)
    return _take(array, arange(count) * step + start, axis)


def _require_axes_in_place(items: list[Any]) -> None:
    """Refuse two cases of advanced indexing: several index arrays, and one that a slice separates from an integer.

    NumPy broadcasts the arrays together in the first case, and moves the array's axes to the front in the second.
    """
    places = [place for place, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    arrays = sum(np.ndim(items[place]) > 0 for place in places)
    if arrays > 1 or (arrays and places[-1] - places[0] >= len(places)):
        raise UnsupportedError("Indexing is traced with one index array, next to any integers. Use take_along_axis.")


@traces("ndarray.__getitem__")
def _index(array: Array, key: Any) -> Array:
    items = list(key) if isinstance(key, tuple) else [key]
    under_ellipsis = array.ndim - sum(item is not None and item is not ... for item in items)
    if under_ellipsis < 0 or sum(item is ... for item in items) > 1:
        raise ProgramError(f"Too many indices for {array.type}.")
    _require_axes_in_place(items)
    axis = 0
    for item in items:
        if item is ...:
            axis += under_ellipsis
        elif item is None:
            array, axis = expand_dims(array, axis), axis + 1
        elif isinstance(item, slice):
            array, axis = _slice(array, axis, item), axis + 1
        else:
            indices = _as_indices(item)
            if indices.dtype == bool:
                raise UnsupportedError("Indexing with a mask gives a shape that depends on data. Use numpy.where.")
            array, axis = _take(array, indices, axis), axis + indices.ndim
    return array


@traces("split")
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    array, along = with_one_axis(ary, operator.index(axis))
    cuts, extent = indices_or_sections, array.dimensions[along]
    if not isinstance(cuts, list | tuple) and not np.ndim(cuts):
        if not isinstance(extent, int) or cuts < 1 or extent % cuts:
            raise ProgramError(f"Axis {axis} of {array.type} is not known to split into {cuts} equal parts.")
        cuts = [part * extent // cuts for part in range(1, cuts)]
    return [_slice(array, along, slice(start, stop)) for start, stop in pairwise([None, *cuts, None])]


@traces("diff")
def _diff(a: Array, n: int = 1, axis: int = -1) -> Array:
    require_not_negative(n, "The order of a difference")
    along = normalize_axis(axis, a.ndim)
    for _ in range(n):
        later, earlier = _slice(a, along, slice(1, None)), _slice(a, along, slice(None, -1))
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@traces("repeat")
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Array:
    if np.ndim(repeats):
        raise UnsupportedError("numpy.repeat is traced with one count for all elements.")
    require_not_negative(repeats, "The number of repeats")
    (array, along), count = with_one_axis(a, axis), _as_count(repeats)
    return _take(array, arange(array.extent(along) * count) // count, along)


def _as_count(count: Any) -> Any:
    """A known count stays a Python int, so that the extent that it gives is known too."""
    return as_position(count) if isinstance(count, Array) else operator.index(count)


@traces("tile")
def _tile(A: Any, reps: Any) -> Array:
    require_not_negative(reps, "The number of repeats")
    counts = list(map(_as_count, as_tuple(reps)))
    array = with_rank(A, len(counts))
    for axis, count in enumerate(counts, start=array.ndim - len(counts)):
        if isinstance(count, Array) or count != 1:
            extent = array.extent(axis)
            array = _take(array, arange(extent * count) % extent, axis)
    return array


@traces("roll")
def _roll(a: Array, shift: Any, axis: Any = None) -> Array:
    if np.ndim(shift) or np.ndim(axis):
        raise UnsupportedError("numpy.roll is traced along one axis at a time.")
    array, along = with_one_axis(a, axis)
    extent = array.extent(along)
    # The shift is reduced first, or a huge one would wrap.
    rolled = _take(array, (arange(extent) - as_position(shift) % extent) % extent, along)
    return rolled.reshape(a.shape) if axis is None else rolled


def _diagonal_numbers(matrices: Array) -> Array:
    if matrices.ndim < 2:
        raise UnsupportedError("numpy.tril and numpy.triu are traced for at least two axes.")
    return arange(matrices.extent(-1)) - arange(matrices.extent(-2))[:, None]


traces("tril")(lambda m, k=0: where(_diagonal_numbers(m) <= k, m, np.zeros((), m.dtype)))
traces("triu")(lambda m, k=0: where(_diagonal_numbers(m) >= k, m, np.zeros((), m.dtype)))
