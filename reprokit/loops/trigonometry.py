"""The circular functions and their inverses, in float64, rounded for float32."""

import math

from reprokit.ir.types import DType, float32, float64, int32, int64, uint32, uint64
from reprokit.loops import coefficients
from reprokit.loops.arithmetic import (
    convert,
    fma,
    isinf,
    isnan,
    maximum,
    reinterpret,
    signbit,
    split_float,
    with_sign_of,
)
from reprokit.loops.exponential import TINY, in_float64, polynomial
from reprokit.loops.expressions import Cast, Expr, Select, constant, function
from reprokit.loops.pairs import Pair, as_pair, exact_product, ordered_sum, select_pair

_WORD = 0xFFFFFFFF
_LEADING_ZERO_WORDS = 2


def _digits_of_two_over_pi(first_bit: Expr, count: int, source: DType) -> list[Expr]:
    """`count` words of 2 / pi from a given bit on. Selecting by each bit of the word's number needs no table."""
    digits = (0,) * _LEADING_ZERO_WORDS + coefficients.TWO_OVER_PI
    words = [constant(word, uint32) for word in digits + (0,) * 32]
    number, shift = convert(uint32, first_bit >> 5), convert(uint64, first_bit & 31)
    for bit in reversed(range(3 if source is float32 else 6)):
        step = 1 << bit
        last = len(words) - 1
        words = [Select(number & step != 0, words[min(i + step, last)], words[i]) for i in range(count + step)]
    wide = [convert(uint64, word) for word in words]
    return [(wide[i] << 32 | wide[i + 1]) << shift >> 32 for i in range(count)]


def _reduce(x: Expr) -> tuple[Pair, Expr]:
    """r and q with |x| = r + q * pi / 2 modulo 2 pi and |r| <= pi / 4, by Payne and Hanek's method."""
    size = Cast(float64, abs(x))
    mantissa, exponent = split_float(size)
    if x.dtype is float32:
        count, factors, exponent = 4, [convert(uint64, mantissa >> 29)], exponent + 29
    else:
        count, factors = 6, [convert(uint64, mantissa & _WORD), convert(uint64, mantissa >> 32)]
    # Earlier digits only add whole turns. The product's top two bits are then the quadrant.
    digits = _digits_of_two_over_pi(maximum(exponent - 2 + 32 * _LEADING_ZERO_WORDS, 0), count, x.dtype)[::-1]
    limbs, carry = [], constant(0, uint64)
    for place in range(count):
        products = [factor * digits[place - i] for i, factor in enumerate(factors) if i <= place]
        total = sum((product & _WORD for product in products), carry)
        limbs.append(total & _WORD)
        carry = sum((product >> 32 for product in products), total >> 32)
    top = convert(uint32, limbs.pop())
    fraction = as_pair(convert(float64, reinterpret(int32, top << 2)) * 2.0**-32)
    for place, limb in enumerate(reversed(limbs[1:]), start=1):
        fraction += convert(float64, convert(int64, limb)) * 2.0 ** (-30 - 32 * place)
    is_small = size <= math.pi / 4
    return select_pair(is_small, size, fraction * coefficients.HALF_PI), Select(is_small, 0, (top + (1 << 29)) >> 30)


def _sine_and_cosine(x: Expr) -> tuple[Pair, Pair, Expr]:
    """Both functions of the reduced argument, and the quadrant."""
    (rest, low), quadrant = _reduce(x)
    square = exact_product(rest, rest)
    sine_tail = fma(rest * square.high, polynomial(square.high, coefficients.SIN_64), fma(-0.5 * square.high, low, low))
    start = ordered_sum(1, -0.5 * square.high)
    small_terms = start.low - fma(rest, low, 0.5 * square.low)
    cosine_tail = fma(square.high * square.high, polynomial(square.high, coefficients.COS_64), small_terms)
    return ordered_sum(rest, sine_tail), ordered_sum(start.high, cosine_tail), quadrant


def _finish(x: Expr, value: Expr, is_negated: Expr) -> Expr:
    return Select(abs(x) < math.inf, Cast(x.dtype, Select(is_negated, -value, value)), math.nan)


def _sine_of_magnitude(x: Expr, quarter_turns: int) -> Expr:
    sine, cosine, quadrant = _sine_and_cosine(x)
    quadrant += quarter_turns
    return _finish(x, Select(quadrant & 1 != 0, cosine.high, sine.high), quadrant & 2 != 0)


@function("f")
def sin(x: Expr) -> Expr:
    return with_sign_of(_sine_of_magnitude(x, 0), x)


@function("f")
def cos(x: Expr) -> Expr:
    return _sine_of_magnitude(x, 1)


@function("f")
def tan(x: Expr) -> Expr:
    sine, cosine, quadrant = _sine_and_cosine(x)
    is_odd = quadrant & 1 != 0
    ratio = select_pair(is_odd, cosine, sine) / select_pair(is_odd, sine, cosine)
    return with_sign_of(_finish(x, ratio.high, is_odd), x)


def _angle(rise: Pair, run: Pair, is_backwards: Expr | None = None) -> Expr:
    """The angle of (run, rise), or of (-run, rise) where `is_backwards`. Both are finite, not negative, not both 0."""
    half_pi = as_pair(coefficients.HALF_PI)
    is_steep = rise.high > run.high
    slope = select_pair(is_steep, run, rise) / select_pair(is_steep, rise, run)
    is_diagonal = slope.high > 0.414
    rest, low = select_pair(is_diagonal, (slope - 1) / (slope + 1), slope)
    square = rest * rest
    series = ordered_sum(rest, fma(rest * square, polynomial(square, coefficients.ATAN_64), fma(-square, low, low)))
    angle = select_pair(is_diagonal, half_pi.scaled(0.5), 0) + series
    angle = select_pair(is_steep, half_pi - angle, angle)
    return angle.high if is_backwards is None else Select(is_backwards, (half_pi.scaled(2) - angle).high, angle.high)


@function("f")
@in_float64
def arctan(x: Expr) -> Expr:
    return with_sign_of(_angle(as_pair(Select(abs(x) > 2.0**70, 2.0**70, abs(x))), as_pair(1)), x)


def _other_side(x: Expr) -> Pair:
    """sqrt(1 - x^2), which is NaN past 1."""
    return (as_pair(1) - exact_product(x, x)).sqrt()


@function("f")
@in_float64
def arcsin(x: Expr) -> Expr:
    return Select(abs(x) < TINY, x, with_sign_of(_angle(as_pair(abs(x)), _other_side(x)), x))


@function("f")
@in_float64
def arccos(x: Expr) -> Expr:
    return _angle(_other_side(x), as_pair(abs(x)), x < 0)


@function("f")
def arctan2(y: Expr, x: Expr) -> Expr:
    rise, run = (Cast(float64, abs(side)) for side in (y, x))
    has_infinity = isinf(rise) | isinf(run)
    # The remainder of a division is exact only away from the subnormals.
    scale = Select((rise < 2.0**700) & (run < 2.0**700), 2.0**200, constant(1, float64))
    rise, run = (Select(has_infinity, Cast(float64, isinf(side)), side * scale) for side in (rise, run))
    angle = _angle(as_pair(rise), as_pair(Select(rise == 0, 1, run)), signbit(x))
    return Select(isnan(x) | isnan(y), math.nan, with_sign_of(Cast(x.dtype, angle), y))
