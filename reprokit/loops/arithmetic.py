"""The primitives, and the exact scalar functions written in them.

A backend implements the primitives below, the raw ones of `raw`, `select`, loads and loops. Nothing else.
"""

import math
from typing import Any

from reprokit.ir.types import DType, boolean, float32, float64, int64
from reprokit.loops.expressions import (
    Cast,
    Expr,
    Select,
    as_expression,
    bitcast,
    constant,
    function,
    make,
    primitive,
    unsigned_type,
)
from reprokit.loops.simplify import bounds, within

add, subtract, multiply = (primitive(name, 2, "if") for name in ("add", "subtract", "multiply"))
divide = primitive("divide", 2, "f")
sqrt, floor, rint = (primitive(name, 1, "f") for name in ("sqrt", "floor", "rint"))
fma = primitive("fma", 3, "f")
bitwise_and, bitwise_or, bitwise_xor = (primitive(f"bitwise_{name}", 2, "bi") for name in ("and", "or", "xor"))
equal, not_equal, less, less_equal = (
    primitive(name, 2, "bif", is_predicate=True) for name in ("equal", "not_equal", "less", "less_equal")
)


def raw(op: str, left: Expr, right: Any) -> Expr:
    """A primitive that is undefined for some operands, so that no file may hold it.

    `quotient` and `residue` truncate, and need a divisor that neither is 0 nor overflows.
    `shift_up` and `shift_down` need a count below the width.
    """
    return make(op, left.dtype, (left, as_expression(right, left.dtype)))


def convert(dtype: DType, value: Expr) -> Expr:
    """The hardware's conversion between machine types. A float must fit the integer type that it goes to."""
    return value if value.dtype is dtype else make("convert", dtype, (value,))


def reinterpret(dtype: DType, value: Expr) -> Expr:
    """The same bits. Those of a NaN differ between devices, so they must not reach a result."""
    return value if value.dtype is dtype else make("reinterpret", dtype, (value,))


def bits_of(value: Expr) -> Expr:
    return reinterpret(unsigned_type(value.dtype), value)


def mantissa_bits(dtype: DType) -> int:
    return 23 if dtype is float32 else 52


def exponent_bias(dtype: DType) -> int:
    return 127 if dtype is float32 else 1023


def sign_bit(dtype: DType) -> int:
    return 1 << dtype.bits - 1


def with_sign_of(magnitude: Expr, x: Expr) -> Expr:
    """`magnitude`, negated where `x` has its sign bit set. It must be NaN wherever `x` is."""
    return reinterpret(x.dtype, bits_of(magnitude) ^ (bits_of(x) & sign_bit(x.dtype)))


def signbit(x: Expr) -> Expr:
    return bitcast(unsigned_type(x.dtype), x) >= sign_bit(x.dtype)


@function("bi")
def invert(x: Expr) -> Expr:
    return x ^ (-1 if x.dtype.is_signed else x.dtype.limits[1])


@function("if")
def negative(x: Expr) -> Expr:
    return reinterpret(x.dtype, bits_of(x) ^ sign_bit(x.dtype)) if x.dtype.is_float else 0 - x


@function("if")
def absolute(x: Expr) -> Expr:
    return reinterpret(x.dtype, bits_of(x) & (sign_bit(x.dtype) - 1)) if x.dtype.is_float else Select(x < 0, -x, x)


@function("if")
def sign(x: Expr) -> Expr:
    """-1, +0 or 1; NaN for NaN."""
    one = constant(1, x.dtype)
    return Select(x > 0, one, Select(x < 0, -one, Select(x == 0, 0, x)))


@function("f")
def copysign(x: Expr, y: Expr) -> Expr:
    return Select(signbit(y), -abs(x), abs(x))


@function("bif", is_predicate=True)
def isnan(x: Expr) -> Expr:
    return x != x


@function("f", is_predicate=True)
def isinf(x: Expr) -> Expr:
    return abs(x) == math.inf


@function("f")
def ceil(x: Expr) -> Expr:
    return -floor(-x)


@function("f")
def trunc(x: Expr) -> Expr:
    return with_sign_of(floor(abs(x)), x)


def _is_known_number(x: Expr) -> bool:
    """Against such a bound, as in Relu and Clip, a maximum or minimum needs only one comparison."""
    return x.op == "const" and x.value & sign_bit(x.dtype) - 1 <= constant(math.inf, x.dtype).value


@function("bif")
def maximum(x: Expr, y: Expr) -> Expr | None:
    """NaN if either is NaN, and +0.0 above -0.0."""
    if not x.dtype.is_float:
        return x | y if x.dtype is boolean else None
    if _is_known_number(y):
        return Select(x <= y if y is constant(0.0, y.dtype) else x < y, y, x)
    return Select(x == y, reinterpret(x.dtype, bits_of(x) & bits_of(y)), Select((x > y) | isnan(x), x, y))


@function("bif")
def minimum(x: Expr, y: Expr) -> Expr | None:
    """NaN if either is NaN, and -0.0 below +0.0."""
    if not x.dtype.is_float:
        return x & y if x.dtype is boolean else None
    if _is_known_number(y):
        return Select(x >= y if y is constant(-0.0, y.dtype) else x > y, y, x)
    return Select(x == y, reinterpret(x.dtype, bits_of(x) | bits_of(y)), Select((x < y) | isnan(x), x, y))


def clip(x: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(x, low), high)


def _safe_divisor(y: Expr) -> Expr:
    # Dividing by 0, or MIN by -1, traps on x86.
    return Select((y == 0) | (y == -1) if y.dtype.is_signed else y == 0, 1, y)


@function("i")
def truncate_divide(x: Expr, y: Expr) -> Expr:
    """The quotient rounded towards zero. x / 0 is 0, and MIN / -1 is MIN."""
    quotient = raw("quotient", x, _safe_divisor(y))
    return Select(y == 0, 0, Select(y == -1, -x, quotient) if x.dtype.is_signed else quotient)


@function("if")
def fmod(x: Expr, y: Expr) -> Expr:
    """The exact remainder, with the sign of `x`. An integer modulo 0 is 0."""
    if not x.dtype.is_float:
        return raw("residue", x, _safe_divisor(y))
    result = with_sign_of(Cast(x.dtype, _float_modulo(Cast(float64, abs(x)), Cast(float64, abs(y)), x.dtype)), x)
    result = Select(abs(x) < abs(y), x, Select(isnan(x) | isnan(y), math.nan, result))
    return Select(isinf(x) | (y == 0), math.nan, result)


def power_of_two(exponent: Expr, dtype: DType) -> Expr:
    """2 to a power within the normal range, given as an integer as wide as `dtype`."""
    return reinterpret(dtype, (exponent + exponent_bias(dtype)) << mantissa_bits(dtype))


def split_float(x: Expr) -> tuple[Expr, Expr]:
    """A finite float64 that is not negative as an int64 mantissa and the power of two of its lowest bit."""
    bits = reinterpret(int64, x)
    field = bits >> 52
    return (bits & (1 << 52) - 1) | Select(field == 0, 0, 1 << 52), maximum(field, 1) - 1075


def _float_modulo(x: Expr, y: Expr, source: DType) -> Expr:
    """For x >= y: (a * 2^n) mod b on the mantissas, with 2^n mod b found by repeated squaring."""
    (a, x_exponent), (b, y_exponent) = split_float(x), split_float(y)
    b = maximum(b, 1)
    modulus, gap = convert(float64, b), x_exponent - y_exponent

    def product_modulo(left: Expr, right: Expr) -> Expr:
        # The estimated quotient is off by a few at most, so the wrapped difference is the true one.
        estimate = convert(int64, convert(float64, left) * convert(float64, right) / modulus)
        return (left * right - estimate * b) % b

    # One squaring for each bit of the exponents' difference, except the top five bits, which one shift handles.
    steps = 4 if source is float32 else 7
    power = (constant(1, int64) << (gap >> steps & 31)) % b
    for bit in reversed(range(steps)):
        power = (product_modulo(power, power) << (gap >> bit & 1)) % b
    half = y_exponent >> 1
    mantissa = convert(float64, product_modulo(a % b, power))
    return mantissa * power_of_two(half, float64) * power_of_two(y_exponent - half, float64)


def _is_plain_division(x: Expr, y: Expr) -> bool:
    return not x.dtype.is_float and bounds(x)[0] >= 0 and bounds(y)[0] > 0


def _needs_floor(y: Expr, truncated: Expr) -> Expr:
    return (truncated != 0) & ((truncated < 0) ^ (y < 0))


def floored_remainder(y: Expr, truncated: Expr) -> Expr:
    """`truncated` is `fmod(x, y)`."""
    result = Select(_needs_floor(y, truncated), truncated + y, truncated)
    return Select(result == 0, copysign(0, y), result) if y.dtype.is_float else result


def floored_quotient(x: Expr, y: Expr, truncated: Expr) -> Expr:
    correction = Cast(x.dtype, _needs_floor(y, truncated))
    if not x.dtype.is_float:
        return truncate_divide(x, y) - correction
    nearly = (x - truncated) / y - correction
    rounded = floor(nearly) + Cast(x.dtype, nearly - floor(nearly) > 0.5)
    return Select(y == 0, x / y, Select(nearly == 0, copysign(0, x / y), rounded))


@function("if")
def remainder(x: Expr, y: Expr) -> Expr:
    """The remainder with the sign of `y`, as in Python."""
    return raw("residue", x, y) if _is_plain_division(x, y) else floored_remainder(y, fmod(x, y))


@function("if")
def floor_divide(x: Expr, y: Expr) -> Expr:
    """The quotient rounded down, as in Python."""
    return raw("quotient", x, y) if _is_plain_division(x, y) else floored_quotient(x, y, fmod(x, y))


def _shift(op: str, x: Expr, count: Expr, beyond: Any) -> Expr:
    if within(count, x.dtype.bits):
        return raw(op, x, count)
    return Select((count >= 0) & (count < x.dtype.bits), raw(op, x, count & (x.dtype.bits - 1)), beyond)


@function("i")
def left_shift(x: Expr, count: Expr) -> Expr:
    """A negative or oversized count shifts everything out."""
    return _shift("shift_up", x, count, 0)


@function("i")
def right_shift(x: Expr, count: Expr) -> Expr:
    """A negative or oversized count shifts all bits out, which gives -1 for a negative number and 0 otherwise."""
    return _shift("shift_down", x, count, raw("shift_down", x, x.dtype.bits - 1) if x.dtype.is_signed else 0)


def integer_power(x: Expr, y: Expr) -> Expr:
    """Exact, with wraparound. A negative exponent gives the truncated reciprocal, or 0 if the base is 0."""
    result, square = constant(1, x.dtype), x
    for bit in range(y.dtype.bits - y.dtype.is_signed):
        result, square = Select(y & (1 << bit) != 0, result * square, result), square * square
    return Select((y < 0) & (abs(x) != 1), 0, result)
