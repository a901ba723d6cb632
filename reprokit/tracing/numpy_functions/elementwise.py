"""Ufuncs, and the other functions that work on each element."""

from functools import partial
from typing import Any

import numpy as np

from reprokit.errors import UnsupportedError
from reprokit.ir.types import as_dtype, int64
from reprokit.loops.expressions import SIGNATURES
from reprokit.tracing.array import Array, as_array, as_number, emit, is_number
from reprokit.tracing.dispatch import traces
from reprokit.tracing.promotion import as_float, is_float, numpy_dtype_of, promote, promote_for, python_type_of

_ON_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and"}


def _ufunc(name: str, *operands: Any) -> Array:
    promoted = promote_for(getattr(np, name), operands)
    first = promoted[0]
    if (name in ("floor", "ceil", "trunc") and not is_float(first)) or (name == "absolute" and first.dtype == bool):
        return first
    return emit(_ON_BOOLS.get(name, name) if first.dtype == bool else name, *promoted)


def _is_integer_number(value: Any) -> bool:
    return is_number(value) and python_type_of(value) is int


def _comparable(value: Any, other: Any) -> Any:
    """An integer number may lie outside the range of the array that it is compared with. It then keeps its width."""
    dtype = as_dtype(numpy_dtype_of(other)) if _is_integer_number(value) else None
    if dtype is None or not dtype.is_integer:
        return value
    low, high = dtype.limits
    return value if isinstance(value, int) and low <= value <= high else as_array(value)


def _compare(name: str, left: Any, right: Any) -> Array:
    """NumPy compares any two integers exactly, even where they have no common integer dtype."""
    operands = [_comparable(left, right), _comparable(right, left)]
    dtypes = [numpy_dtype_of(operand) for operand in operands]
    if any(map(is_number, operands)) or {dtype.kind for dtype in dtypes} != {"i", "u"} or np.uint64 not in dtypes:
        return emit(name, *promote(operands))
    is_negative = as_array(operands[dtypes[0].kind == "u"]) < 0
    outcome_if_negative = getattr(np, name)(*(-1 if dtype.kind == "i" else 0 for dtype in dtypes))
    as_unsigned = emit(name, *(as_array(as_array(operand), np.uint64) for operand in operands))
    return is_negative | as_unsigned if outcome_if_negative else ~is_negative & as_unsigned


def _logical(name: str, *operands: Any) -> Array:
    return emit(name, *(as_array(operand, bool) for operand in operands))


for _name, _signature in SIGNATURES.items():
    if _signature.is_predicate and _signature.arity == 2:
        traces(_name)(partial(_compare, _name))
    elif hasattr(np, _name) and _name != "isinf":
        traces(_name)(partial(_ufunc, _name))
for _name in ("and", "or", "xor"):
    traces(f"logical_{_name}")(partial(_logical, f"bitwise_{_name}"))
traces("logical_not")(partial(_logical, "invert"))
traces("greater")(lambda left, right: _compare("less", right, left))
traces("greater_equal")(lambda left, right: _compare("less_equal", right, left))
traces("divmod")(lambda left, right: (_ufunc("floor_divide", left, right), _ufunc("remainder", left, right)))
traces("positive", "copy")(lambda x: as_array(x))
traces("fabs")(lambda x: abs(*promote_for(np.fabs, [x])))
traces("exp2")(lambda x: 2 ** promote_for(np.exp2, [x])[0])
traces("isinf")(lambda x: emit("isinf", as_float(x)))
# Not a comparison with infinity, which some 8-bit floats lack.
traces("isfinite")(lambda x: ~(np.isnan(x) | np.isinf(x)))


@traces("erf")
def erf(x: Any) -> Array:
    """`scipy.special.erf` of a traced array dispatches here too."""
    return emit("erf", *promote_for(np.tanh, [x]))


def sigmoid(x: Any) -> Array:
    return emit("sigmoid", *promote_for(np.tanh, [x]))


@traces("astype")
def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Array:
    return as_array(x, dtype)


@traces("square")
def _square(x: Any) -> Array:
    (promoted,) = promote_for(np.square, [x])
    return promoted * promoted


@traces("reciprocal")
def _reciprocal(x: Any) -> Array:
    (promoted,) = promote_for(np.reciprocal, [x])
    return 1 / promoted if is_float(promoted) else emit("truncate_divide", as_array(1, promoted.dtype), promoted)


@traces("logaddexp")
def _logaddexp(left: Any, right: Any) -> Array:
    x, y = promote_for(np.logaddexp, [left, right])
    # The difference of equal infinities would be NaN.
    distance = where(x == y, 0, abs(x - y))
    return _ufunc("maximum", x, y) + _ufunc("log1p", _ufunc("exp", -distance))


@traces("where")
def where(condition: Any, x: Any, y: Any) -> Array:
    return emit("where", as_array(condition, bool), *promote([x, y]))


def _limited(array: Array, name: str, limit: Any) -> Array:
    """Apply one bound of `clip`. A Python int outside the dtype's range is clamped to it, so that it does not wrap."""
    dtype = as_dtype(array.dtype)
    if _is_integer_number(limit) and dtype.is_integer and dtype is not int64:
        low, high = dtype.limits
        if not isinstance(limit, Array):
            limit = max(limit, low) if name == "maximum" else min(limit, high)
        elif name == "maximum":
            limit = as_number(_ufunc("maximum", limit, low))
        else:
            limit = as_number(_ufunc("minimum", limit, min(high, int64.limits[1])))
    return _ufunc(name, array, limit)


@traces("clip")
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Array:
    result = as_array(a)
    for name, limit in (("maximum", a_min), ("maximum", min), ("minimum", a_max), ("minimum", max)):
        if limit is not None:
            result = _limited(result, name, limit)
    return result


@traces("round", "around")
def _round(a: Any, decimals: int = 0) -> Array:
    array = as_array(a)
    if as_dtype(array.dtype).is_integer:
        if decimals < 0:
            raise UnsupportedError("numpy.round of integers is traced without negative decimals.")
        return array
    if not decimals:
        return _ufunc("rint", array)
    scale = 10.0 ** abs(decimals)
    return _ufunc("rint", array / scale) * scale if decimals < 0 else _ufunc("rint", array * scale) / scale


@traces("nan_to_num")
def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    array = as_array(x)
    if not is_float(array):
        return array
    largest = float(np.finfo(array.dtype).max)
    result = where(array != array, nan, array)
    for sign, given in ((1, posinf), (-1, neginf)):
        result = where(array == sign * np.inf, sign * largest if given is None else given, result)
    return result


@traces("full_like")
def full_like(a: Array, fill_value: Any, dtype: Any = None) -> Array:
    filled = as_array(fill_value, a.dtype if dtype is None else dtype)
    # Broadcasting against `a` keeps the names of its dimensions, which an explicit shape would lose.
    return where(a, filled, filled)


traces("zeros_like")(lambda a, dtype=None: full_like(a, 0, dtype))
traces("ones_like")(lambda a, dtype=None: full_like(a, 1, dtype))
