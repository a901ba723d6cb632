"""exp, log and the functions made of them. None branches, so each runs on whole vectors.

The functions that models spend time in have a float32 form. The others round their float64 result.
"""

import functools
import math
from collections.abc import Callable, Sequence

from reprokit.ir.types import float32, float64
from reprokit.loops import coefficients
from reprokit.loops.arithmetic import (
    bits_of,
    convert,
    exponent_bias,
    floor,
    fma,
    integer_power,
    isinf,
    isnan,
    mantissa_bits,
    power_of_two,
    reinterpret,
    sign_bit,
    sqrt,
    with_sign_of,
)
from reprokit.loops.expressions import Cast, Expr, Select, constant, function, make, signed_type
from reprokit.loops.pairs import Pair, as_pair, exact_product, exact_sum, ordered_sum, select_pair

# Below this, an odd function that starts as x + O(x^3) rounds to x.
TINY = 2.0**-28
_HUGE = 2.0**28


def polynomial(x: Expr, terms: Sequence[float]) -> Expr:
    result = constant(terms[-1], x.dtype)
    for term in reversed(terms[:-1]):
        result = fma(result, x, term)
    return result


def in_float64(definition: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    @functools.wraps(definition)
    def rounded(x: Expr) -> Expr:
        return Cast(x.dtype, definition(Cast(float64, x)))

    return rounded


def _limited(x: Expr, low: float, high: float) -> Expr:
    """Clamps `x` with fewer instructions than `clip`. A NaN stays NaN."""
    above = Select(x < low, low, x)
    return Select(above > high, high, above)


def _nearest_multiple(x: Expr) -> tuple[Expr, Expr]:
    """x / ln 2 rounded to a whole number, as a float and as an integer."""
    # Adding this leaves the rounded quotient in the lowest bits.
    aligner = constant(1.5 * 2.0 ** mantissa_bits(x.dtype), x.dtype)
    aligned = fma(x, coefficients.LOG2_E[0], aligner)
    return aligned - aligner, reinterpret(signed_type(x.dtype), bits_of(aligned) - aligner.value)


def scale(x: Expr, exponent: Expr) -> Expr:
    """x * 2^exponent in two steps, of which only the second can round, overflow or underflow."""
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def _exp_parts_32(x: Expr) -> tuple[Expr, Expr, Expr]:
    """m and k with exp(x) = m * 2^k, and k again as a float."""
    multiple, exponent = _nearest_multiple(x)
    rest = fma(multiple, -coefficients.LN2_32[1], fma(multiple, -coefficients.LN2_32[0], x))
    return polynomial(rest, (1, 1, *coefficients.EXP_32)), exponent, multiple


def _exp_parts_64(x: Pair) -> tuple[Pair, Expr]:
    """e and k with exp(x) = (1 + e) * 2^k."""
    limited = _limited(x.high, -750, 720)
    multiple, exponent = _nearest_multiple(limited)
    rest = exact_sum(fma(multiple, -coefficients.LN2[0], limited), fma(multiple, -coefficients.LN2[1], x.low))
    tail = fma(rest.high * rest.high, polynomial(rest.high, coefficients.EXP_64), fma(rest.low, rest.high, rest.low))
    return ordered_sum(rest.high, tail), exponent


def _exp_64(x: Pair, halvings: int = 0) -> Expr:
    excess, exponent = _exp_parts_64(x)
    total = ordered_sum(1, excess.high)
    return scale(total.high + (total.low + excess.low), exponent - halvings)


def _expm1_pair(x: Expr) -> Pair:
    """For |x| up to 80."""
    excess, exponent = _exp_parts_64(as_pair(x))
    factor = power_of_two(exponent, float64)
    return exact_sum(factor, -1) + excess.scaled(factor)


@function("f")
def exp(x: Expr) -> Expr:
    if x.dtype is not float32:
        return _exp_64(as_pair(x))
    # `scale` stays one node, because some CPUs compute it in one instruction with the same bits.
    return make("scale", float32, _exp_parts_32(_limited(x, -105, 89)))


@function("f")
@in_float64
def expm1(x: Expr) -> Expr:
    return Select(x == 0, x, Select(x > 60, exp(x), _expm1_pair(_limited(x, -60, 60)).high))


@function("f")
def sigmoid(x: Expr) -> Expr:
    """1 / (1 + exp(-x))"""
    small = exp(-abs(x))
    numerator, denominator = Select(x < 0, small, 1), ordered_sum(1, small)
    reciprocal = 1 / denominator.high
    estimate = numerator * reciprocal
    return fma(fma(-estimate, denominator.low, fma(-estimate, denominator.high, numerator)), reciprocal, estimate)


@function("f")
@in_float64
def sinh(x: Expr) -> Expr:
    size = abs(x)
    excess = _expm1_pair(_limited(size, 0, 40))
    moderate = (excess + excess / (excess + 1)).high * 0.5
    return with_sign_of(Select(size < TINY, size, Select(size > 40, _exp_64(as_pair(size), halvings=1), moderate)), x)


@function("f")
@in_float64
def cosh(x: Expr) -> Expr:
    half = _exp_64(as_pair(abs(x)), halvings=1)
    return half + 0.25 / half


@function("f")
def tanh(x: Expr) -> Expr:
    size = abs(x)
    if x.dtype is float64:
        excess = _expm1_pair(2 * Select(size > 20, 20, size))
        return with_sign_of(Select(size < TINY, size, (excess / (excess + 2)).high), x)
    square = x * x
    near = fma(polynomial(square, coefficients.TANH_32) * square, size, size)
    mantissa, exponent, _ = _exp_parts_32(2 * Select(size > 10, 10, size))
    return with_sign_of(Select(size < 0.625, near, 1 - 2 / fma(mantissa, power_of_two(exponent, float32), 1)), x)


@function("f")
def erf(x: Expr) -> Expr:
    size = abs(x)
    if x.dtype is float32:
        near = polynomial(x * x, coefficients.ERF_NEAR_32)
        mantissa, exponent, _ = _exp_parts_32(polynomial(Select(size > 4, 4, size) - 1, coefficients.ERF_FAR_32))
        far = fma(-mantissa, power_of_two(exponent, float32), 1)
    else:
        near, limited = polynomial(x * x, coefficients.ERF_NEAR_64), Select(size > 6, 6, size)
        scaled = polynomial(1 / (limited + 2) - 7 / 32, coefficients.ERF_FAR_64)
        far = fma(-_exp_64(-exact_product(limited, limited)), scaled, 1)
    return with_sign_of(Select(size < 1, fma(near, size, size), far), x)


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """m and k with x = m * 2^k and sqrt(1/2) <= m < sqrt(2), for a positive finite x."""
    width, integer = mantissa_bits(x.dtype), signed_type(x.dtype)
    is_subnormal = x < 2.0 ** (1 - exponent_bias(x.dtype))
    bits = reinterpret(integer, Select(is_subnormal, x * 2.0**width, x))
    exponent = (bits - constant(math.sqrt(0.5), x.dtype).value) >> width
    scaling = Select(is_subnormal, width, constant(0, integer))
    return reinterpret(x.dtype, bits - (exponent << width)), exponent - scaling


def _log_pair(x: Pair, extra_precise: bool = False) -> Pair:
    """For a positive finite x. Good to 2^-58, or to 2^-68 if `extra_precise`."""
    mantissa, exponent = _log_parts(x.high)
    excess = exact_sum(mantissa - 1, scale(x.low, -exponent))
    ratio = excess / (excess + 2)
    if extra_precise:
        square = ratio * ratio
        inner = as_pair(coefficients.TWO_FIFTHS) + square.high * polynomial(square.high, coefficients.LOG_64)
        series = ratio.scaled(2) + ratio * square * (as_pair(coefficients.TWO_THIRDS) + square * inner)
    else:
        squared = ratio.high * ratio.high
        terms = (coefficients.TWO_THIRDS[0], coefficients.TWO_FIFTHS[0], *coefficients.LOG_64)
        series = ordered_sum(2 * ratio.high, fma(ratio.high * squared, polynomial(squared, terms), 2 * ratio.low))
    return as_pair(coefficients.LN2) * convert(float64, exponent) + series


def _log_with_special_values(x: Expr, ordinary: Expr) -> Expr:
    return Select(x > 0, Select(x == math.inf, x, ordinary), Select(x == 0, -math.inf, constant(math.nan, x.dtype)))


@function("f")
def log(x: Expr) -> Expr:
    if x.dtype is float64:
        return _log_with_special_values(x, _log_pair(as_pair(x)).high)
    mantissa, exponent = _log_parts(x)
    excess, count = mantissa - 1, convert(float32, exponent)
    tail = fma(polynomial(excess, coefficients.LOG_32) * excess, excess, count * coefficients.LN2_32[1])
    return _log_with_special_values(x, fma(count, coefficients.LN2_32[0], excess + tail))


@function("f")
@in_float64
def log2(x: Expr) -> Expr:
    return _log_with_special_values(x, (_log_pair(as_pair(x)) * coefficients.LOG2_E).high)


@function("f")
@in_float64
def log10(x: Expr) -> Expr:
    return _log_with_special_values(x, (_log_pair(as_pair(x)) * coefficients.LOG10_E).high)


@function("f")
@in_float64
def log1p(x: Expr) -> Expr:
    return Select(abs(x) < 2.0**-54, x, _log_with_special_values(x + 1, _log_pair(exact_sum(x, 1)).high))


def _log_of_sum_with_root(x: Expr, offset: int) -> Expr:
    """log(x + sqrt(x^2 + offset)), which for a huge x is log(x) + ln 2."""
    is_huge = x > _HUGE
    logarithm = _log_pair(select_pair(is_huge, x, (exact_product(x, x) + offset).sqrt() + x))
    return Select(x < math.inf, (logarithm + select_pair(is_huge, coefficients.LN2, 0)).high, x)


@function("f")
@in_float64
def arcsinh(x: Expr) -> Expr:
    return Select(abs(x) < TINY, x, with_sign_of(_log_of_sum_with_root(abs(x), 1), x))


@function("f")
@in_float64
def arccosh(x: Expr) -> Expr:
    return Select(x < 1, math.nan, _log_of_sum_with_root(x, -1))


@function("f")
@in_float64
def arctanh(x: Expr) -> Expr:
    size = abs(x)
    ordinary = _log_pair(exact_sum(size, 1) / exact_sum(-size, 1)).high * 0.5
    edge = Select(size == 1, math.inf, constant(math.nan, float64))
    return with_sign_of(Select(size < TINY, size, Select(size < 1, ordinary, edge)), x)


@function("if")
def power(x: Expr, y: Expr) -> Expr:
    if not x.dtype.is_float:
        return integer_power(x, y)
    size, wide_y = abs(x), Cast(float64, y)
    # `y` is clamped so that the product stays finite. Beyond that bound the result is 0, 1 or infinite anyway.
    exponent = _log_pair(as_pair(Cast(float64, size)), x.dtype is float64) * _limited(wide_y, -(2.0**70), 2.0**70)
    magnitude = Cast(x.dtype, _exp_64(Pair(exponent.high, _limited(exponent.low, -1e-9, 1e-9))))
    extreme = Select((size == 0) == (y < 0), math.inf, constant(0, x.dtype))
    magnitude = Select((size == 0) | isinf(x), extreme, magnitude)
    is_integer = floor(y) == y
    is_odd = is_integer & (floor(y * 0.5) != y * 0.5)
    result = Select(is_odd & (bits_of(x) >= sign_bit(x.dtype)), -magnitude, magnitude)
    result = Select(isnan(x) | isnan(y) | ((x < 0) & ~isinf(x) & ~is_integer), math.nan, result)
    result = Select(x == 1, 1, result)
    # For a constant exponent these special cases fold to one, with the same bits as for a variable exponent.
    root = Select(x == -math.inf, math.inf, abs(sqrt(x)))
    for exponent_value, shortcut in ((0, 1), (1, x), (2, x * x), (3, x * x * x), (-1, 1 / x), (0.5, root)):
        result = Select(y == exponent_value, shortcut, result)
    return result
