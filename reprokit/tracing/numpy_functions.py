"""NumPy's functions on traced arrays, as core ops with NumPy's dtypes and axis conventions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from reprokit.errors import ProgramError, UnsupportedError
from reprokit.ir.types import as_dtype
from reprokit.ops.rules import Function, normalize_axes, normalize_axis
from reprokit.tracing.array import NUMPY_FUNCTIONS, Array, as_array, emit, promote, scalar_function


def traces(function: Function) -> Function:
    NUMPY_FUNCTIONS[function.__name__.lstrip("_")] = function
    return function


def _as_tuple(items: Any) -> Any:
    return items if items is None else tuple(items) if isinstance(items, Sequence | np.ndarray) else (items,)


def _accumulator(a: Any, dtype: Any) -> Array:
    array = as_array(a)
    own = as_dtype(array.dtype)
    return as_array(array, dtype or (own if own.is_float else np.uint64 if own.name[0] == "u" else np.int64))


def _reduction(name: str, prepare: Callable[[Any, Any], Array]) -> Callable[..., Array]:
    def reduce(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
        return emit(name, prepare(a, dtype), axes=_as_tuple(axis), keepdims=bool(keepdims))

    return reduce


def floating(a: Any, dtype: Any = None) -> Array:
    array = as_array(a)
    return as_array(array, dtype or (array.dtype if as_dtype(array.dtype).is_float else np.float64))


def _scan(name: str) -> Callable[..., Array]:
    def scan(a: Any, axis: int | None = None, dtype: Any = None) -> Array:
        return emit(name, _accumulator(_ravel(a) if axis is None else a, dtype), axis=axis or 0)

    return scan


def _logical(name: str) -> Callable[..., Array]:
    return lambda *operands: scalar_function(name, *(as_array(operand, bool) for operand in operands))


NUMPY_FUNCTIONS.update(
    {name: _reduction(name, _accumulator) for name in ("sum", "prod")},
    **{name: _reduction(name, as_array) for name in ("max", "min", "all", "any", "argmax", "argmin")},
    **{name: _scan(name) for name in ("cumsum", "cumprod")},
    **{f"logical_{name}": _logical(f"bitwise_{name}") for name in ("and", "or", "xor")},
    amax=_reduction("max", as_array),
    amin=_reduction("min", as_array),
    mean=_reduction("mean", floating),
    logical_not=_logical("invert"),
    greater=lambda a, b: scalar_function("less", b, a),
    greater_equal=lambda a, b: scalar_function("less_equal", b, a),
    square=lambda a: a * a,
    positive=lambda a: a,
    copy=lambda a: a,
    reciprocal=lambda a: as_array(1 / a, a.dtype),
    fabs=lambda a: abs(promote([a], "f")[0]),
    exp2=lambda a: 2 ** promote([a], "f")[0],
    isfinite=lambda a: abs(floating(a)) < np.inf,
    shape=lambda a: a.shape,
    ndim=lambda a: a.ndim,
    size=lambda a: a.size,
    astype=as_array,
)


@traces
def _where(condition: Any, x: Any, y: Any) -> Array:
    return emit("where", as_array(condition, bool), *promote([x, y]))


@traces
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Array:
    for name, limit in (("maximum", a_min), ("maximum", min), ("minimum", a_max), ("minimum", max)):
        a = a if limit is None else scalar_function(name, a, limit)
    return a


@traces
def _matmul(a: Any, b: Any) -> Array:
    return emit("matmul", *promote([a, b]))


@traces
def _dot(a: Any, b: Any) -> Array:
    if np.ndim(b) > 2:
        raise UnsupportedError("numpy.dot is traced for a second operand of at most two axes. Use @ or einsum.")
    return _matmul(a, b) if np.ndim(a) and np.ndim(b) else as_array(a) * as_array(b)


@traces
def _outer(a: Any, b: Any) -> Array:
    return _ravel(a)[:, None] * _ravel(b)


@traces
def _einsum(equation: str, *operands: Any) -> Array:
    return emit("einsum", *promote(operands), equation=equation)


def _with_shape(name: str, operands: Sequence[Any], shape: Any) -> Array:
    extents = _as_tuple(shape)
    dynamic = [extent for extent in extents if isinstance(extent, Array)]
    return emit(name, *operands, *dynamic, shape=[None if isinstance(n, Array) else int(n) for n in extents])


@traces
def _reshape(a: Any, shape: Any) -> Array:
    return _with_shape("reshape", [a], shape)


@traces
def _broadcast_to(array: Any, shape: Any) -> Array:
    return _with_shape("broadcast_to", [array], shape)


def arange(count: Any) -> Array:
    """0, 1, ... up to a count that may be traced, which `numpy.arange` does not pass on."""
    return _with_shape("arange", [], count)


@traces
def _full_like(a: Array, fill_value: Any, dtype: Any = None) -> Array:
    filled = as_array(fill_value, dtype or a.dtype)
    # Broadcasting against `a` keeps the names of its dimensions, which an explicit shape would lose.
    return emit("where", as_array(a, bool), filled, filled)


NUMPY_FUNCTIONS["zeros_like"] = lambda a, dtype=None: _full_like(a, 0, dtype)
NUMPY_FUNCTIONS["ones_like"] = lambda a, dtype=None: _full_like(a, 1, dtype)


@traces
def _ravel(a: Any) -> Array:
    return _reshape(a, -1)


@traces
def _transpose(a: Array, axes: Any = None) -> Array:
    return emit("transpose", a, axes=tuple(reversed(range(a.ndim))) if axes is None else _as_tuple(axes))


@traces
def _swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return _transpose(a, order)


@traces
def _moveaxis(a: Array, source: Any, destination: Any) -> Array:
    # An empty array of the same rank, with each axis as long as its number, shows NumPy's own order.
    return _transpose(a, np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)  # type: ignore[call-overload]


@traces
def _expand_dims(a: Any, axis: Any) -> Array:
    return emit("expand_dims", a, axes=_as_tuple(axis))


@traces
def _squeeze(a: Array, axis: Any = None) -> Array:
    fixed = [position for position, extent in enumerate(a.dimensions) if extent == 1]
    return emit("squeeze", a, axes=fixed if axis is None else _as_tuple(axis))


@traces
def _concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Array:
    return emit("concatenate", *promote(list(map(_ravel, arrays)) if axis is None else arrays), axis=axis or 0)


@traces
def _stack(arrays: Sequence[Any], axis: int = 0) -> Array:
    return _concatenate([_expand_dims(array, axis) for array in arrays], axis)


@traces
def _flip(m: Array, axis: Any = None) -> Array:
    for position in normalize_axes(_as_tuple(axis), m.ndim):
        m = emit("slice", m, axis=position, step=-1)
    return m


@traces
def _pad(array: Array, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Array:
    before, after = np.broadcast_to(pad_width, (array.ndim, 2)).T.tolist()
    if np.ndim(constant_values):
        raise UnsupportedError("numpy.pad is traced with one constant value.")
    return emit("pad", array, as_array(constant_values, array.dtype), before=before, after=after, mode=mode)


@traces
def _take(a: Any, indices: Any, axis: int | None = None) -> Array:
    return emit("take", _ravel(a) if axis is None else a, indices, axis=axis or 0)


@traces
def _take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Array:
    array, positions = as_array(arr), as_array(indices)
    axis = normalize_axis(axis, array.ndim)
    pairs = enumerate(zip(positions.dimensions, array.dimensions, strict=True))
    if any(place != axis and (own is None or own != other) for place, (own, other) in pairs):
        positions = positions + _full_like(array.sum(axis, keepdims=True), 0, positions.dtype)
    return emit("take_along_axis", array, positions, axis=axis)


@traces
def _argsort(a: Any, axis: int | None = -1, kind: Any = None, stable: Any = None) -> Array:
    return emit("argsort", _ravel(a) if axis is None else a, axis=axis or 0)


@traces
def _sort(a: Any, axis: int | None = -1, kind: Any = None, stable: Any = None) -> Array:
    return emit("take_along_axis", _ravel(a) if axis is None else a, _argsort(a, axis), axis=axis or 0)


def _slice(a: Array, axis: int, item: slice) -> Array:
    if not isinstance(item.start, Array) and not isinstance(item.stop, Array):
        bounds = {name: None if (n := getattr(item, name)) is None else int(n) for name in ("start", "stop", "step")}
        return a if item == slice(None) else emit("slice", a, axis=axis, **bounds)
    step, extent = 1 if item.step is None else int(item.step), a.shape[axis]
    if step < 1:
        raise UnsupportedError("A slice with traced bounds needs a positive step.")
    start, stop = (
        _clip(_where(bound < 0, bound + extent, bound), 0, extent)
        for bound in (
            as_array(n, np.int64)
            for n in (0 if item.start is None else item.start, extent if item.stop is None else item.stop)
        )
    )
    return _take(a, arange(_clip((stop - start + (step - 1)) // step, 0)) * step + start, axis)


@traces
def _getitem(a: Array, key: Any) -> Array:
    items = list(key) if isinstance(key, tuple) else [key]
    used = sum(item is not None and item is not ... for item in items)
    if used > a.ndim or sum(item is ... for item in items) > 1:
        raise ProgramError(f"Too many indices for {a.type}.")
    positional = [
        place for place, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))
    ]
    arrays = [place for place in positional if np.ndim(items[place])]
    if len(arrays) > 1 or (arrays and positional[-1] - positional[0] >= len(positional)):
        raise UnsupportedError("Indexing is traced with one index array, next to any integers. Use take_along_axis.")
    axis, rank = 0, a.ndim
    for item in items:
        if item is ...:
            axis += rank - used
        elif item is None:
            a, axis = _expand_dims(a, axis), axis + 1
        elif isinstance(item, slice):
            a, axis = _slice(a, axis, item), axis + 1
        elif as_array(item).dtype == bool:
            raise UnsupportedError("Indexing with a mask gives a shape that depends on data. Use numpy.where.")
        else:
            a, axis = emit("take", a, item, axis=axis), axis + np.ndim(item)
    return a


def erf(x: Any) -> Array:
    return scalar_function("erf", x)


def sigmoid(x: Any) -> Array:
    return scalar_function("sigmoid", x)


def softmax(x: Any, axis: int = -1) -> Array:
    return emit("softmax", x, axis=axis)


def log_softmax(x: Any, axis: int = -1) -> Array:
    return emit("log_softmax", x, axis=axis)
