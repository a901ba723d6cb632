"""Scalar functions that kernels use and no op does, written in the loop language's own."""

import math

from reprokit import loops
from reprokit.ir.types import float64
from reprokit.loops import Expr, Leave, Select, constant
from reprokit.loops.exponential import in_float64, polynomial
from reprokit.loops.expressions import constant_value
from reprokit.loops.statements import Label
from reprokit.tracing.jitted.emitter import Emitter
from reprokit.tracing.jitted.values import cast

_SCALED_ERFC = (
    0.3580023023627799, 0.2944648177232946, 0.1967427857013665, 0.10348908730018366,
    0.03984258709581078, 0.008942411541658693, -0.00040413887686390236, -0.0010113540026424255,
    -0.00018276988355038915, 9.225929814386436e-05, 3.585373271072178e-05, -1.013278477853831e-05,
    -5.8231066126861535e-06, 1.5832055384329538e-06, 9.206610411569631e-07, -3.330242257468847e-07,
    -1.340280817723231e-07, 7.751719511844294e-08, 1.3305978645219216e-08, -1.6101855527191143e-08,
    8.080190494077806e-10, 2.071765674876152e-09, -5.16875811857351e-10,
)  # fmt: skip
"""erfc(x) * exp(x * x) / t as a polynomial of 2 * t - 1, for t = 3 / (3 + x). It is mpmath's `chebyfit` for x to 30."""
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400)
_STIRLING_FROM = 10


def hypot(x: Expr, y: Expr) -> Expr:
    """With the correction step from Borges, "An Improved Algorithm for hypot(a,b)"."""
    a, b = (abs(cast(float64, part)) for part in (x, y))
    large, small = Select(a < b, b, a), Select(a < b, a, b)
    scale = Select(large > 2.0**500, 2.0**-600, Select(large < 2.0**-450, 2.0**600, constant(1, float64)))
    large, small = large * scale, small * scale
    root = loops.sqrt(loops.fma(large, large, small * small))
    excess = loops.fma(-small, small, root * root - large * large) + loops.fma(root, root, -(root * root))
    corrected = root - (excess - loops.fma(large, large, -(large * large))) / (root + root)
    result = Select(root == 0, root, corrected) * (1 / scale)
    return cast(x.dtype, Select(loops.isinf(a) | loops.isinf(b), math.inf, result))


def cube_root(x: Expr) -> Expr:
    size = abs(cast(float64, x))
    first = loops.power(size, 1 / 3)
    better = first - (first - size / (first * first)) / 3
    return loops.copysign(cast(x.dtype, Select((size == 0) | loops.isinf(size), size, better)), x)


def power(x: Expr, y: Expr) -> Expr:
    """The exponents of distances and forces take a square root, which is many times faster than the general case."""
    exponent = constant_value(y)
    if exponent not in (-1.5, -0.5, 1.5):
        return loops.power(x, y)
    root = loops.power(x, 0.5)
    return 1 / root if exponent == -0.5 else abs(x) * root if exponent == 1.5 else 1 / abs(x) / root


def fmod(emit: Emitter, x: Expr, y: Expr) -> Expr:
    """The bits of `loops.fmod`, by a loop that mostly ends after one round. That function must do without a branch."""
    x, y = emit.kept((x, y))
    divisor, end = abs(cast(float64, y)), Label()
    rest = emit.variable(Select(loops.isinf(x) | ~(divisor > 0), math.nan, abs(cast(float64, x))))
    with emit.labeled(end), emit.forever():
        with emit.when(~(rest[()] >= divisor)):
            emit.add(Leave(end))
        step, is_near = emit.variable(divisor), Label()
        with emit.labeled(is_near), emit.forever():
            with emit.when(rest[()] < step[()] * 2.0**50):
                emit.add(Leave(is_near))
            emit.set(step, step[()] * 2.0**48)
        # The rounded quotient is at most one too large, and what it leaves is exact.
        left = loops.fma(-loops.floor(rest[()] / step[()]), step[()], rest[()])
        emit.set(rest, Select(left < 0, left + step[()], left))
    return loops.copysign(cast(x.dtype, rest[()]), x)


@in_float64
def erfc(x: Expr) -> Expr:
    size = Select(abs(x) > 30, 30, abs(x))
    t, square = 3 / (3 + size), size * size
    # exp would magnify the rounding error of the square.
    tail = loops.exp(-square) * (
        t * polynomial(loops.fma(2, t, -1), _SCALED_ERFC) * (1 - loops.fma(size, size, -square))
    )
    return Select(size < 0.5, 1 - loops.erf(x), Select(x < 0, 2 - tail, tail))


def _stirling(x: Expr) -> tuple[Expr, Expr, Expr]:
    """A large z, the series s and a product p, with gamma(x) = sqrt(2 pi) z^(z - 1/2) exp(s - z) / p for x > 0."""
    is_small = x < _STIRLING_FROM
    z, product = Select(is_small, x + _STIRLING_FROM, x), math.prod((x + n for n in range(1, _STIRLING_FROM)), start=x)
    return z, polynomial(1 / (z * z), _STIRLING) / z, Select(is_small, product, 1)


def _reflection(x: Expr) -> Expr:
    """gamma(x) * gamma(-x)"""
    whole = loops.rint(x)
    sine = loops.sin(math.pi * (x - whole))
    return -math.pi / (x * Select(loops.floor(whole / 2) == whole / 2, sine, -sine))


@in_float64
def gamma(x: Expr) -> Expr:
    z, series, product = _stirling(Select(abs(x) > 200, 200, abs(x)))
    half = loops.power(z, z / 2 - 0.25)
    value = half * (loops.exp(-z) * loops.exp(series) * math.sqrt(2 * math.pi)) / product * half
    is_whole = loops.floor(x) == x
    for n in range(1, 24):
        value = Select(x == n, float(math.factorial(n - 1)), value)
    return Select(x > 0, value, Select(x == 0, 1 / x, Select(is_whole, math.nan, _reflection(x) / value)))


@in_float64
def log_gamma(x: Expr) -> Expr:
    z, series, product = _stirling(abs(x))
    value = (z - 0.5) * (loops.log(z) - 1) + (series + (math.log(2 * math.pi) - 1) / 2) - loops.log(product)
    value = Select(x > 0, Select((x == 1) | (x == 2), 0, value), loops.log(abs(_reflection(x))) - value)
    return Select(loops.isinf(x) | ((x <= 0) & (loops.floor(x) == x)), math.inf, value)
