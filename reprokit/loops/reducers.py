"""The built-in reducers. They shadow Python's `sum`, `max` and others, so they have a module of their own."""

import math
from typing import Any

from reprokit.ir.types import boolean, int64
from reprokit.loops.expressions import Cast, Expr, Select, arithmetic_type, as_expression, bitcast, signed_type
from reprokit.loops.reductions import Axes, one_axis, reduce_by_name, reduction, widened


def sum(value: Any, axes: Axes) -> Expr:
    return reduce_by_name("sum", widened(value), axes)


def product(value: Any, axes: Axes) -> Expr:
    return reduce_by_name("product", widened(value), axes)


def _flip_negatives(bits: Expr) -> Expr:
    """Turns a float's bits into an integer of the same order, with -0.0 below +0.0, and back."""
    return bits ^ (bits >> bits.dtype.bits - 1 & bits.dtype.limits[1])


def order_key(value: Any) -> Any:
    """An integer that sorts as `value` does, with the two zeros equal and NaN highest."""
    if not value.dtype.is_float:
        return Cast("uint8" if value.dtype is boolean else arithmetic_type(value.dtype), value)
    wide = Cast(arithmetic_type(value.dtype), value)
    # Adding +0.0 turns -0.0 into +0.0.
    return _flip_negatives(bitcast(signed_type(wide.dtype), wide + 0.0))


def max(value: Any, axes: Axes) -> Expr:
    """NaN if any element is NaN, and -inf if there are none."""
    wide = widened(value)
    if not wide.dtype.is_float:
        return reduce_by_name("max", wide, axes)
    # Comparing the ordered bits takes one instruction, and IEEE's maximum several. A canonical NaN sorts above inf.
    integer = signed_type(wide.dtype)
    highest = reduce_by_name("max", _flip_negatives(bitcast(integer, wide)), axes)
    return Select(highest == integer.limits[0], -math.inf, bitcast(wide.dtype, _flip_negatives(highest)))


def min(value: Any, axes: Axes) -> Expr:
    """NaN if any element is NaN, and inf if there are none."""
    wide = widened(value)
    return -max(-wide, axes) if wide.dtype.is_float else reduce_by_name("min", wide, axes)


def all(value: Any, axes: Axes) -> Expr:
    return reduce_by_name("min", Cast(boolean, value), axes)


def any(value: Any, axes: Axes) -> Expr:
    return reduce_by_name("max", Cast(boolean, value), axes)


def argmax(value: Any, axes: Axes) -> Expr:
    """The position of the first greatest element, where NaN counts as greatest; -1 if there are none."""
    axis, (key,) = one_axis(axes, [order_key(as_expression(value))])
    position = reduction("argmax", axis, [key, axis])[1]
    return Select(position == int64.limits[1], -1, position)


def argmin(value: Any, axes: Axes) -> Expr:
    """The position of the first least element, where NaN counts as least; -1 if there are none."""
    wide = widened(value)
    return argmax(-wide if wide.dtype.is_float else ~wide, axes)
