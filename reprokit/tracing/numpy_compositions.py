"""NumPy's functions that need no op of their own, because other traced functions make them up."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from reprokit.errors import ProgramError, UnsupportedError
from reprokit.ir.types import as_dtype
from reprokit.ops.rules import normalize_axis
from reprokit.tracing.array import NUMPY_FUNCTIONS, Array, as_array, promote, scalar_function
from reprokit.tracing.numpy_functions import arange, floating, traces

NUMPY_FUNCTIONS.update(
    {
        f"{ufunc}.reduce": lambda a, axis=0, name=name, **options: NUMPY_FUNCTIONS[name](a, axis, **options)
        for ufunc, name in (("add", "sum"), ("multiply", "prod"), ("maximum", "max"), ("minimum", "min"))
    }
)


def _along(a: Array, axis: int, item: Any) -> Array:
    return a[(slice(None),) * normalize_axis(axis, a.ndim) + (item,)]


def _with_rank(a: Any, rank: int) -> Array:
    array = as_array(a)
    return array[(None,) * (rank - array.ndim)]


@traces
def _var(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    deviation = floating(a) - a.mean(axis, keepdims=True)
    squares = deviation * deviation
    if not ddof:
        return squares.mean(axis, keepdims=keepdims)
    count = scalar_function("maximum", NUMPY_FUNCTIONS["ones_like"](a, np.int64).sum(axis, keepdims=keepdims) - ddof, 0)
    return squares.sum(axis, keepdims=keepdims) / count.astype(squares.dtype)


@traces
def _std(a: Any, axis: Any = None, **options: Any) -> Array:
    return scalar_function("sqrt", _var(a, axis, **options))


@traces
def _norm(x: Array, *, axis: Any = None, keepdims: bool = False) -> Array:
    return scalar_function("sqrt", (floating(x) * floating(x)).sum(axis, keepdims=keepdims))


@traces
def _round(a: Array, decimals: int = 0) -> Array:
    if not as_dtype(a.dtype).is_float:
        if decimals < 0:
            raise UnsupportedError("numpy.round of integers is traced without negative decimals.")
        return a
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return scalar_function("rint", a / scale) * scale
    return scalar_function("rint", a * scale) / scale if decimals else scalar_function("rint", a)


@traces
def _logaddexp(a: Any, b: Any) -> Array:
    x, y = promote([a, b], "f")
    # Equal infinities have no difference.
    distance = NUMPY_FUNCTIONS["where"](x == y, 0, abs(x - y))
    return scalar_function("maximum", x, y) + scalar_function("log1p", scalar_function("exp", -distance))


@traces
def _nan_to_num(x: Array, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    if not as_dtype(x.dtype).is_float:
        return x
    largest, result = float(np.finfo(x.dtype).max), NUMPY_FUNCTIONS["where"](x != x, nan, x)
    for sign, given in ((1, posinf), (-1, neginf)):
        result = NUMPY_FUNCTIONS["where"](x == sign * np.inf, sign * largest if given is None else given, result)
    return result


@traces
def _count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return a.astype(bool).sum(axis, keepdims=keepdims)


@traces
def _diff(a: Array, n: int = 1, axis: int = -1) -> Array:
    for _ in range(n):
        later, earlier = _along(a, axis, slice(1, None)), _along(a, axis, slice(None, -1))
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@traces
def _hstack(arrays: Sequence[Any]) -> Array:
    parts = [_with_rank(array, 1) for array in arrays]
    return NUMPY_FUNCTIONS["concatenate"](parts, int(parts[0].ndim > 1))


@traces
def _vstack(arrays: Sequence[Any]) -> Array:
    return NUMPY_FUNCTIONS["concatenate"]([_with_rank(array, 2) for array in arrays])


@traces
def _split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    cuts, extent = indices_or_sections, ary.dimensions[axis]
    if not np.ndim(cuts):
        if not isinstance(extent, int) or cuts < 1 or extent % cuts:
            raise ProgramError(f"Axis {axis} of {ary.type} is not known to split into {cuts} equal parts.")
        cuts = [part * extent // cuts for part in range(1, cuts)]
    return [_along(ary, axis, slice(start, stop)) for start, stop in pairwise([None, *cuts, None])]


@traces
def _repeat(a: Array, repeats: int, axis: int | None = None) -> Array:
    if np.ndim(repeats):
        raise UnsupportedError("numpy.repeat is traced with one count for all elements.")
    source, axis = (a.ravel(), 0) if axis is None else (a, axis)
    return source.take(arange(source.shape[axis] * repeats) // repeats, axis)


@traces
def _tile(a: Array, reps: Any) -> Array:
    counts = np.atleast_1d(reps).tolist()
    a = _with_rank(a, len(counts))
    for axis, count in enumerate(counts, start=a.ndim - len(counts)):
        a = a if count == 1 else a.take(arange(a.shape[axis] * count) % a.shape[axis], axis)
    return a


@traces
def _roll(a: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    if np.ndim(shift) or np.ndim(axis):
        raise UnsupportedError("numpy.roll is traced along one axis at a time.")
    return a.take((arange(a.shape[axis]) - shift) % a.shape[axis], axis)


def _diagonal_number(m: Array) -> Array:
    if m.ndim < 2:
        raise UnsupportedError("numpy.tril and numpy.triu are traced for at least two axes.")
    return arange(m.shape[-1]) - arange(m.shape[-2])[:, None]


@traces
def _tril(m: Array, k: int = 0) -> Array:
    return NUMPY_FUNCTIONS["where"](_diagonal_number(m) <= k, m, np.zeros((), m.dtype))


@traces
def _triu(m: Array, k: int = 0) -> Array:
    return NUMPY_FUNCTIONS["where"](_diagonal_number(m) >= k, m, np.zeros((), m.dtype))
