"""Reductions and scans."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from reprokit.tracing.array import Array, as_array, emit
from reprokit.tracing.dispatch import call_numpy, traces
from reprokit.tracing.numpy_functions.elementwise import clip, full_like
from reprokit.tracing.numpy_functions.shapes import as_tuple, with_one_axis
from reprokit.tracing.promotion import as_float, is_float


def _reduce(name: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return emit(name, a, axes=as_tuple(axis), keepdims=bool(keepdims))


def _as_accumulator(a: Any, dtype: Any) -> Array:
    """Without a dtype, integers and bools are added up in 64 bits."""
    array = as_array(a)
    if dtype is None and not is_float(array):
        dtype = np.uint64 if array.dtype.name.startswith("uint") else np.int64
    return as_array(array, dtype)


def _accumulate(name: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return _reduce(name, _as_accumulator(a, dtype), axis, keepdims=keepdims)


def _scan(name: str, a: Any, axis: int | None = None, dtype: Any = None) -> Array:
    array, along = with_one_axis(a, axis)
    return emit(name, _as_accumulator(array, dtype), axis=along)


def _along_first_axis(name: str) -> Callable[..., Array]:
    """A ufunc's `reduce` is the function `name`, with another default for the axis."""
    return lambda array, axis=0, **options: call_numpy(name, (array, axis), options)


for _name in ("max", "min", "all", "any", "argmax", "argmin"):
    traces(_name)(partial(_reduce, _name))
for _name in ("max", "min"):
    traces(f"a{_name}")(partial(_reduce, _name))
for _name in ("sum", "prod"):
    traces(_name)(partial(_accumulate, _name))
    traces(f"cum{_name}")(partial(_scan, f"cum{_name}"))
for _ufunc, _name in (("add", "sum"), ("multiply", "prod"), ("maximum", "max"), ("minimum", "min")):
    traces(f"{_ufunc}.reduce")(_along_first_axis(_name))


def _count(array: Array, axis: Any, keepdims: bool) -> Array:
    """How many elements a reduction takes in."""
    return full_like(array, 1, np.int64).sum(axis, keepdims=keepdims)


@traces("mean")
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    array = as_float(a) if dtype is None else as_array(a, dtype)
    if is_float(array):
        return _reduce("mean", array, axis, keepdims=keepdims)
    # The sum wraps in a narrow integer dtype, but the count must not.
    return as_array(_reduce("sum", array, axis, keepdims=keepdims) / _count(array, axis, keepdims), dtype)


@traces("var")
def _variance(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    array = as_float(a)
    deviation = array - array.mean(axis, keepdims=True)
    squares = deviation * deviation
    if not ddof:
        return squares.mean(axis, keepdims=keepdims)
    # In float64 as NumPy does, because float16 cannot hold a large count.
    count = clip(_count(array, axis, keepdims) - ddof, 0)
    return as_array(as_array(squares.sum(axis, keepdims=keepdims), np.float64) / count, squares.dtype)


@traces("std")
def _standard_deviation(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    return emit("sqrt", _variance(a, axis, ddof=ddof, keepdims=keepdims))


@traces("linalg.norm")
def _norm(x: Any, *, axis: Any = None, keepdims: bool = False) -> Array:
    array = as_float(x)
    return emit("sqrt", (array * array).sum(axis, keepdims=keepdims))


@traces("count_nonzero")
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return as_array(a, bool).sum(axis, keepdims=keepdims)


def softmax(x: Any, axis: int = -1) -> Array:
    return emit("softmax", x, axis=axis)


def log_softmax(x: Any, axis: int = -1) -> Array:
    return emit("log_softmax", x, axis=axis)
