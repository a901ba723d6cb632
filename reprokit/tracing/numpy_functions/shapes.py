"""Functions that rearrange elements, at positions that do not depend on data."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from reprokit.errors import ProgramError, UnsupportedError
from reprokit.ops.rules import normalize_axes, normalize_axis
from reprokit.tracing.array import Array, as_array, emit
from reprokit.tracing.dispatch import traces
from reprokit.tracing.promotion import promote

traces("shape")(lambda a: a.shape)
traces("ndim")(lambda a: a.ndim)
traces("size")(lambda a, axis=None: a.size if axis is None else a.extent(axis))


def as_tuple(items: Any) -> Any:
    """NumPy takes one axis or extent where it takes several. None stays None."""
    if items is None:
        return None
    return tuple(items) if isinstance(items, Sequence) or np.ndim(items) else (items,)


def with_one_axis(a: Any, axis: int | None) -> tuple[Array, int]:
    """For the functions that work along one axis, and take None to mean that of the flattened array."""
    array = as_array(a)
    return (array.ravel(), 0) if axis is None else (array, normalize_axis(axis, array.ndim))


def with_rank(a: Any, rank: int) -> Array:
    """With leading axes of extent 1, if it has too few."""
    array = as_array(a)
    return expand_dims(array, range(rank - array.ndim)) if array.ndim < rank else array


def require_not_negative(counts: Any, what: str) -> None:
    """A traced count cannot be checked yet. If it turns out negative, it counts as 0."""
    if any(not isinstance(count, Array) and count < 0 for count in as_tuple(counts)):
        raise ProgramError(f"{what} cannot be negative, but is {counts}.")


def _emit_with_shape(name: str, operands: Sequence[Any], shape: Any) -> Array:
    extents = as_tuple(shape)
    traced = [extent for extent in extents if isinstance(extent, Array)]
    fixed = [None if isinstance(extent, Array) else operator.index(extent) for extent in extents]
    return emit(name, *operands, *traced, shape=fixed)


def arange(count: Any) -> Array:
    """0, 1, ... up to a count that may be traced, which `numpy.arange` does not pass on."""
    return _emit_with_shape("arange", [], count)


traces("reshape")(lambda a, shape: _emit_with_shape("reshape", [a], shape))
traces("ravel")(lambda a: _emit_with_shape("reshape", [a], -1))
traces("broadcast_to")(lambda array, shape: _emit_with_shape("broadcast_to", [array], shape))


@traces("transpose")
def _transpose(a: Array, axes: Any = None) -> Array:
    return emit("transpose", a, axes=tuple(reversed(range(a.ndim))) if axes is None else as_tuple(axes))


@traces("swapaxes")
def _swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = normalize_axis(axis2, a.ndim), normalize_axis(axis1, a.ndim)
    return _transpose(a, order)


@traces("moveaxis")
def _moveaxis(a: Array, source: Any, destination: Any) -> Array:
    # An empty array of the same rank, with each axis as long as its number, shows NumPy's own order.
    return _transpose(a, np.moveaxis(np.empty(tuple(range(a.ndim))), source, destination).shape)


@traces("expand_dims")
def expand_dims(a: Any, axis: Any) -> Array:
    return emit("expand_dims", a, axes=as_tuple(axis))


@traces("squeeze")
def _squeeze(a: Array, axis: Any = None) -> Array:
    """Without an axis, a dynamic extent stays, and the run fails if it is 1: the rank cannot depend on the inputs."""
    if axis is not None:
        return emit("squeeze", a, axes=as_tuple(axis))
    ones = [position for position, extent in enumerate(a.dimensions) if extent == 1]
    if all(isinstance(extent, int) for extent in a.dimensions):
        return emit("squeeze", a, axes=ones)
    return emit("squeeze", a, axes=ones, is_every_axis=True)


@traces("concatenate")
def _concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Array:
    parts = promote(list(arrays))
    if axis is None:
        return emit("concatenate", *(part.ravel() for part in parts), axis=0)
    return emit("concatenate", *parts, axis=axis)


@traces("stack")
def _stack(arrays: Sequence[Any], axis: int = 0) -> Array:
    return _concatenate([expand_dims(array, axis) for array in arrays], axis)


@traces("hstack")
def _hstack(tup: Sequence[Any]) -> Array:
    parts = [with_rank(array, 1) for array in tup]
    return _concatenate(parts, 1 if parts[0].ndim > 1 else 0)


@traces("vstack")
def _vstack(tup: Sequence[Any]) -> Array:
    return _concatenate([with_rank(array, 2) for array in tup])


@traces("flip")
def _flip(m: Array, axis: Any = None) -> Array:
    for position in normalize_axes(as_tuple(axis), m.ndim):
        m = emit("slice", m, axis=position, step=-1)
    return as_array(m)


@traces("pad")
def _pad(array: Array, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Array:
    before, after = np.broadcast_to(np.asarray(pad_width), (array.ndim, 2)).T.tolist()
    require_not_negative(before + after, "The padding")
    if np.ndim(constant_values):
        raise UnsupportedError("numpy.pad is traced with one constant value.")
    return emit("pad", array, as_array(constant_values, array.dtype), before=before, after=after, mode=mode)
