"""Double-double arithmetic: a number as the sum of two floats, for the steps that need twice the precision."""

from __future__ import annotations

from typing import Any, NamedTuple

from reprokit.ir.types import float64
from reprokit.loops.arithmetic import fma, sqrt
from reprokit.loops.expressions import Expr, Select, as_expression


class Pair(NamedTuple):
    """`high + low` in float64, where `high` is that sum rounded."""

    high: Any
    low: Any

    def __add__(self, other: Any) -> Pair:  # type: ignore[override]
        other = as_pair(other)
        total = exact_sum(self.high, other.high)
        return ordered_sum(total.high, total.low + (self.low + other.low))

    def __neg__(self) -> Pair:
        return Pair(-self.high, -self.low)

    def __sub__(self, other: Any) -> Pair:
        return self + -as_pair(other)

    def __mul__(self, other: Any) -> Pair:  # type: ignore[override]
        other = as_pair(other)
        product = exact_product(self.high, other.high)
        return ordered_sum(product.high, fma(self.high, other.low, fma(self.low, other.high, product.low)))

    def __truediv__(self, other: Any) -> Pair:
        other = as_pair(other)
        quotient = self.high / other.high
        rest = fma(-quotient, other.low, fma(-quotient, other.high, self.high) + self.low)
        return ordered_sum(quotient, rest / other.high)

    def scaled(self, power_of_two: Any) -> Pair:
        return Pair(self.high * power_of_two, self.low * power_of_two)

    def sqrt(self) -> Pair:
        root = sqrt(self.high)
        return ordered_sum(root, Select(root == 0, 0, (fma(-root, root, self.high) + self.low) / (root + root)))


def as_pair(value: Any) -> Pair:
    high, low = value if isinstance(value, tuple) else (value, 0)
    return Pair(as_expression(high, float64), as_expression(low, float64))


def select_pair(condition: Expr, if_true: Any, if_false: Any) -> Pair:
    return Pair(*(Select(condition, a, b) for a, b in zip(as_pair(if_true), as_pair(if_false), strict=True)))


def ordered_sum(larger: Any, smaller: Expr) -> Pair:
    """The exact sum, given that the first is zero or has the larger exponent."""
    total = larger + smaller
    return Pair(total, smaller - (total - larger))


def exact_sum(a: Any, b: Any) -> Pair:
    """Knuth's two-sum, of expressions or of NumPy arrays."""
    total = a + b
    part = total - a
    return Pair(total, (a - (total - part)) + (b - part))


def exact_product(a: Expr, b: Expr) -> Pair:
    product = a * b
    return Pair(product, fma(a, b, -product))
