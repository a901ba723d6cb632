"""Special functions of one element. Each is worked out in float64, from a series that needs no fitted coefficients."""

import math

from reprokit import loops
from reprokit.loops import Expr, Select
from reprokit.loops.exponential import in_float64, polynomial

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""B(2), B(4) and so on."""
# From this argument on, the asymptotic series with the terms above are right to the last bit.
_SHIFT = 12
_FRACTION_TERMS = 48
_ROOT_OF_PI, _LOG_OF_PI, _HALF_LOG_OF_TWO_PI = 1.772453850905516, 1.1447298858494002, 0.9189385332046728


@in_float64
def erfc(x: Expr) -> Expr:
    """From 2 on, where `1 - erf` has lost two digits, by Laplace's continued fraction."""
    fraction = x
    for term in range(_FRACTION_TERMS, 0, -1):
        fraction = x + (term / 2) / fraction
    return Select(x < 2, 1 - loops.erf(x), loops.exp(-(x * x)) / (_ROOT_OF_PI * fraction))


@in_float64
def erfinv(y: Expr) -> Expr:
    """Winitzki's estimate, which has three digits, and then two of Halley's steps."""
    logarithm = loops.log1p(-abs(y)) + loops.log1p(abs(y))
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    estimate = loops.sqrt(abs(loops.sqrt(middle * middle - logarithm / 0.147) - middle))
    x = Select(abs(y) < 1e-3, y * (_ROOT_OF_PI / 2), loops.copysign(estimate, y))
    for _ in range(2):
        step = (loops.erf(x) - y) * loops.exp(x * x) * (_ROOT_OF_PI / 2)
        x -= step / (1 + x * step)
    return Select(abs(y) == 1, y * math.inf, x)


def _is_pole(x: Expr) -> Expr:
    return (x <= 0) & (loops.floor(x) == x)


def _angle(x: Expr) -> Expr:
    """Pi times the distance to the nearest integer, which is exact also for a large `x`."""
    return math.pi * (x - loops.rint(x))


@in_float64
def lgamma(x: Expr) -> Expr:
    """Stirling's series, with the reflection formula for negative arguments."""
    size = abs(x)
    is_small = size < _SHIFT
    z = Select(is_small, size + _SHIFT, size)
    terms = [number / (2 * n * (2 * n - 1)) for n, number in enumerate(_BERNOULLI, start=1)]
    series = (z - 0.5) * loops.log(z) - z + _HALF_LOG_OF_TWO_PI + polynomial(1 / (z * z), terms) / z
    skipped = math.prod((size + step for step in range(1, _SHIFT)), start=size)
    positive = Select(is_small, series - loops.log(skipped), series)
    reflected = _LOG_OF_PI - loops.log(abs(loops.sin(_angle(x)))) - loops.log(size) - positive
    result = Select((x == 1) | (x == 2), 0, Select(x < 0, reflected, positive))
    return Select(_is_pole(x) | loops.isinf(x), math.inf, result)


@in_float64
def digamma(x: Expr) -> Expr:
    """The derivative of `lgamma`. It is infinite at the zeros, and NaN at the negative integers."""
    start = Select(x < 0, 1 - x, x)
    z = start + _SHIFT
    terms = [0, *(number / (2 * n) for n, number in enumerate(_BERNOULLI, start=1))]
    positive = loops.log(z) - 0.5 / z - polynomial(1 / (z * z), terms)
    for step in reversed(range(_SHIFT)):
        positive -= 1 / (start + step)
    result = Select(x < 0, positive - math.pi / loops.tan(_angle(x)), positive)
    return Select(x == 0, -1 / x, Select(_is_pole(x), math.nan, result))
