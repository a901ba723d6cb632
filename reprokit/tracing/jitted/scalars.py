"""Python's operators and the functions of `math` and NumPy on scalars, with the results that Numba gives them."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numba import types

from reprokit import loops
from reprokit.ir.types import boolean, float64, int64, uint64
from reprokit.loops import Expr, Select, constant
from reprokit.loops.arithmetic import floored_quotient, floored_remainder, signbit
from reprokit.loops.expressions import SIGNATURES, apply
from reprokit.numba_internals import ufunc_signature
from reprokit.tracing.jitted import routines, special
from reprokit.tracing.jitted.calls import Call
from reprokit.tracing.jitted.values import Complex, Untranslatable, cast, converted, dtype_of, numba_type, simple

Scalar = Expr | Complex
_LARGEST_UNROLLED_POWER = 1 << 16
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def greater_of(first: Expr, second: Expr) -> Expr:
    """As Python's `max`, which keeps the first unless the second is greater."""
    return Select(second > first, second, first) if first.dtype.is_float else loops.maximum(first, second)


def lesser_of(first: Expr, second: Expr) -> Expr:
    return Select(second < first, second, first) if first.dtype.is_float else loops.minimum(first, second)


def _floor_divide(x: Expr, y: Expr) -> Expr:
    """Of integers."""
    return Select((y == -1) & (x == x.dtype.limits[0]), 0, x // y) if x.dtype.is_signed else x // y


def _divmod(call: Call, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    if not x.dtype.is_float:
        return _floor_divide(x, y), x % y
    x, y = call.emit.kept((x, y))
    truncated = special.fmod(call.emit, x, y)
    return floored_quotient(x, y, truncated), floored_remainder(y, truncated)


def _logaddexp(x: Expr, y: Expr) -> Expr:
    return Select(x == y, x + math.log(2), Select(x > y, x, y) + loops.log1p(loops.exp(-abs(x - y))))


def _or_else(on_bools: Callable[..., Expr], otherwise: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: (on_bools if operands[0].dtype is boolean else otherwise)(*operands)


def _on_floats(function: Callable[..., Expr], otherwise: Callable[..., Any]) -> Callable[..., Expr]:
    return lambda *operands: (function if operands[0].dtype.is_float else otherwise)(*operands)


def _logical(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: function(*(cast(boolean, operand) for operand in operands))


UFUNCS: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, name) for name in SIGNATURES},
    **{name: _on_floats(partial(apply, name), lambda x: x) for name in ("floor", "ceil", "trunc", "rint")},
    "add": _or_else(operator.or_, operator.add),
    "multiply": _or_else(operator.and_, operator.mul),
    "absolute": _or_else(lambda x: x, abs),
    "negative": _or_else(operator.invert, operator.neg),
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "fabs": abs,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "floor_divide": _on_floats(lambda x, y: loops.floor(x / y), _floor_divide),
    "float_power": special.power,
    "power": special.power,
    "maximum": _on_floats(lambda x, y: Select((x >= y) | loops.isnan(x), x, y), loops.maximum),
    "minimum": _on_floats(lambda x, y: Select((x <= y) | loops.isnan(x), x, y), loops.minimum),
    "fmax": _on_floats(lambda x, y: Select((x >= y) | loops.isnan(y), x, y), loops.maximum),
    "fmin": _on_floats(lambda x, y: Select((x <= y) | loops.isnan(y), x, y), loops.minimum),
    "sign": lambda x: Select(x == 0, x, loops.sign(x)),
    "square": lambda x: x * x,
    "reciprocal": _on_floats(lambda x: 1 / x, lambda x: cast(x.dtype, 1 / cast(float64, x))),
    "exp2": lambda x: loops.power(2, x),
    "cbrt": special.cube_root,
    "erfc": special.erfc,
    "gamma": special.gamma,
    "lgamma": special.log_gamma,
    "hypot": special.hypot,
    "logaddexp": _logaddexp,
    "isinf": _on_floats(loops.isinf, lambda _: constant(False, boolean)),
    "isfinite": _on_floats(lambda x: abs(x) < math.inf, lambda _: constant(True, boolean)),
    "signbit": signbit,
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": _logical(operator.invert),
}
_MATH_NAMES = {
    **{name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
    "pow": "power",
}


def ufunc(call: Call, function: np.ufunc, operands: Sequence[Any], output: Any = None) -> Any:
    """`output` is the type of the array that the result is stored to, if one is given."""
    name = function.__name__
    if any(isinstance(operand, Complex) for operand in operands):
        if name == "exp":
            size, angle = loops.exp(operands[0].real), operands[0].imag
            return Complex(size * loops.cos(angle), Select(angle == 0, angle, size * loops.sin(angle)))
        if name not in ("absolute", "conjugate"):
            raise Untranslatable(f"numpy.{name} of a complex number", "Write it on the real and imaginary parts.")
        return _complex_operator(call, abs, operands) if name == "absolute" else conjugate(operands[0])
    loop = ufunc_signature(function, list(map(numba_type, operands)), output)
    operands = list(map(converted, operands, loop.arguments))
    if name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
        return _compare(UFUNCS[name], *operands)
    if name in ("divmod", "remainder"):
        return _divmod(call, *operands) if name == "divmod" else _divmod(call, *operands)[1]
    if name == "fmod" and operands[0].dtype.is_float:
        return special.fmod(call.emit, *operands)
    if name == "gcd":
        return call.inline(routines.greatest_common_divisor, *operands)
    if name == "power" and not operands[0].dtype.is_float:
        return _power(call._replace(raises=False), *operands)
    if name not in UFUNCS:
        raise Untranslatable(f"numpy.{name}")
    return UFUNCS[name](*operands)


def math_function(call: Call, function: Callable[..., Any], operands: Sequence[Expr]) -> Expr:
    name = _MATH_NAMES.get(function.__name__, function.__name__)
    if name == "gcd":
        return call.inline(routines.greatest_common_divisor, *operands)
    if name not in UFUNCS or (name == "log" and len(operands) > 1):
        raise Untranslatable(f"math.{function.__name__}")
    if isinstance(call.result, types.Float):
        operands = [converted(operand, call.result) for operand in operands]
    return special.fmod(call.emit, *operands) if name == "fmod" else UFUNCS[name](*operands)


def _compare(function: Callable[..., Expr], left: Expr, right: Expr) -> Expr:
    if left.dtype is right.dtype:
        return function(left, right)
    if {left.dtype, right.dtype} != {int64, uint64}:
        return function(cast(float64, left), cast(float64, right))
    is_negative = (left if left.dtype is int64 else right) < 0
    if_negative = function(*(constant(int(own.dtype is uint64), int64) for own in (left, right)))
    return Select(is_negative, if_negative, function(cast(uint64, left), cast(uint64, right)))


def _divisor(call: Call, value: Expr) -> Expr:
    if not call.raises:
        return value
    kept = call.emit.kept(value)
    call.emit.fail_if(kept == 0, "division by zero")
    return kept


def _power(call: Call, base: Expr, exponent: Expr) -> Expr:
    """An integer exponent gives repeated squaring, in the base's own type."""
    if exponent.dtype.is_float:
        return special.power(base, exponent)
    if exponent.op == "const" and 0 <= exponent.value <= _LARGEST_UNROLLED_POWER:
        squares = [base]
        for _ in range(exponent.value.bit_length()):
            squares.append(squares[-1] * squares[-1])
        factors = [square for bit, square in enumerate(squares) if exponent.value >> bit & 1]
        return reduce(operator.mul, factors) if factors else constant(1, base.dtype)
    base, exponent = call.emit.kept((base, cast(int64, exponent)))
    size = simple(abs(exponent))
    if size.op == "const" and 0 <= size.value <= _LARGEST_UNROLLED_POWER:
        result = _power(call, base, size)
    else:
        routine = routines.float_power if base.dtype.is_float else routines.power
        result = cast(base.dtype, call.inline(routine, constant(1, base.dtype), base, size))
    result = call.emit.kept(result)
    if call.raises:
        call.emit.fail_if((exponent < 0) & ((result if base.dtype.is_float else base) == 0), "division by zero")
    if base.dtype.is_float:
        return Select(exponent < 0, 1 / result, result)
    beyond = Select(base == 0, constant(base.dtype.limits[0], base.dtype), 0)
    return Select((exponent < 0) & (abs(base) != 1), beyond, result)


def conjugate(value: Scalar) -> Scalar:
    return Complex(value.real, -value.imag) if isinstance(value, Complex) else value


def _complex_product(left: Complex, right: Complex) -> Complex:
    real = left.real * right.real - left.imag * right.imag
    return Complex(real, left.real * right.imag + left.imag * right.real)


def _complex_quotient(call: Call, left: Complex, right: Complex) -> Complex:
    """Smith's method, which Numba refuses for a zero divisor under either error model."""
    left, right = call.emit.kept((left, right))
    call.emit.fail_if((right.real == 0) & (right.imag == 0), "division by zero")
    is_wide = abs(right.real) >= abs(right.imag)
    ratio = Select(is_wide, right.imag, right.real) / Select(is_wide, right.real, right.imag)
    divisor = Select(is_wide, right.real + right.imag * ratio, right.real * ratio + right.imag)
    real = Select(is_wide, left.real + left.imag * ratio, left.real * ratio + left.imag)
    return Complex(
        real / divisor, Select(is_wide, left.imag - left.real * ratio, left.imag * ratio - left.real) / divisor
    )


def _complex_operator(call: Call, function: Any, operands: Sequence[Any]) -> Any:
    left, right = operands[0], operands[-1]
    if function in (operator.add, operator.sub, operator.neg):
        return Complex(function(*(own.real for own in operands)), function(*(own.imag for own in operands)))
    if function in (operator.eq, operator.ne):
        is_equal = (left.real == right.real) & (left.imag == right.imag)
        return is_equal if function is operator.eq else ~is_equal
    if function is abs:
        return special.hypot(left.real, left.imag)
    if function in (operator.mul, operator.truediv):
        return _complex_product(left, right) if function is operator.mul else _complex_quotient(call, left, right)
    if (
        function in (operator.pow, pow)
        and right.real is constant(2, right.real.dtype)
        and not simple(right.imag != 0).value
    ):
        return _complex_product(left, left)
    raise Untranslatable(
        f"{function.__name__} of complex numbers", "Write it with *, or on the real and imaginary parts."
    )


def python_operator(call: Call, function: Any, operands: Sequence[Any]) -> Any:
    """The operands have the types of Numba's signature already."""
    if any(isinstance(operand, Complex) for operand in operands):
        return _complex_operator(call, function, operands)
    if function in _COMPARISONS:
        return _compare(function, *operands)
    if function in (operator.not_, operator.truth):
        return cast(boolean, operands[0]) ^ (function is operator.not_)
    if function in (operator.neg, operator.invert, operator.pos, abs):
        # These work in the operand's own type, before the result is widened.
        (value,) = operands
        value = converted(value, call.result) if value.dtype is boolean else value
        return value if function is operator.pos or (function is abs and value.dtype is boolean) else function(value)
    dtype = dtype_of(call.result[0] if function is divmod else call.result)
    if function in (operator.pow, pow):
        return _power(call, cast(dtype, operands[0]), operands[1])
    left, right = (cast(dtype, operand) for operand in operands)
    if function in (operator.truediv, operator.floordiv, operator.mod, divmod):
        right = _divisor(call, right)
    if function in (operator.floordiv, operator.mod, divmod):
        both = _divmod(call, left, right)
        return both if function is divmod else both[function is operator.mod]
    return function(left, right)


def rounded(value: Expr, digits: Expr) -> Expr:
    """As `round(value, digits)`."""
    if not value.dtype.is_float:
        if digits.op != "const" or digits.value < 0:
            raise Untranslatable("Rounding an integer to tens", "Write it with // and *.")
        return value
    wide, scale = cast(float64, value), loops.rint(loops.power(10.0, cast(float64, abs(digits))))
    if digits.op == "const":
        scale = constant(10.0 ** min(abs(digits.value), 308), float64)
    scaled = Select(digits < 0, wide / scale, wide * scale)
    whole = cast(float64, loops.rint(cast(value.dtype, scaled)))
    return Select(abs(scaled) < math.inf, cast(value.dtype, Select(digits < 0, whole * scale, whole / scale)), value)
