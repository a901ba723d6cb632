"""Elementwise arithmetic, comparisons and logic."""

import math
import operator
from collections.abc import Callable
from typing import Any, Literal

from reprokit import loops
from reprokit.dialects.torch.rules.promotion import (
    Operand,
    Scalar,
    as_tensor,
    cast,
    converted,
    factor,
    float_type,
    floating,
    pointwise,
    predicate,
    result_type,
)
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.traits import ARITHMETIC, DIVISION
from reprokit.errors import ProgramError
from reprokit.ir.types import DType, boolean, float64
from reprokit.loops import Cast, Expr, Select, Tensor

_SHORT_POWERS: dict[float, Callable[[Any], Any]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: loops.sqrt,
    -0.5: lambda x: 1 / loops.sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
"""PyTorch has kernels of their own for these exponents, whose results for -inf and -0.0 are not those of `pow`."""


def _scaled_sum(combine: Callable[[Any, Any], Any], x: Operand, other: Operand, alpha: Scalar) -> Tensor:
    dtype = result_type(x, other)
    return pointwise(lambda a, b: combine(a, b if alpha == 1 else b * factor(alpha, dtype)), (x, other))


@aten("add{,_}.{Tensor,Scalar} add.out", ARITHMETIC)
def add(x: Operand, other: Operand, alpha: Scalar = 1) -> Tensor:
    return _scaled_sum(operator.add, x, other, alpha)


@aten("{sub,subtract}{,_}.{Tensor,Scalar} sub.out", ARITHMETIC)
def subtract(x: Operand, other: Operand, alpha: Scalar = 1) -> Tensor:
    return _scaled_sum(operator.sub, x, other, alpha)


@aten("rsub.{Tensor,Scalar}", ARITHMETIC)
def subtract_from(x: Operand, other: Operand, alpha: Scalar = 1) -> Tensor:
    return subtract(other, x, alpha)


def _scaling(function: Callable[[Any, Any], Any], x: Operand, other: Operand, dtype: DType) -> Tensor:
    """A number as a factor or a divisor is not rounded to a narrow type first."""
    if dtype.is_float and not (isinstance(other, Tensor) and other.ndim):
        return cast(loops.elementwise(function, converted(x, dtype), factor(other, dtype)), dtype)
    return pointwise(function, (x, other), dtype)


@aten("{mul,multiply}{,_}.{Tensor,Scalar} mul.out", ARITHMETIC)
def multiply(x: Operand, other: Operand) -> Tensor:
    return _scaling(operator.mul, x, other, result_type(x, other))


@aten(
    "{div,divide}{,_}.{Tensor,Scalar,Tensor_mode,Scalar_mode} true_divide{,_}.{Tensor,Scalar} div.out",
    DIVISION,
)
def divide(x: Operand, other: Operand, rounding_mode: Literal[None, "floor", "trunc"] = None) -> Tensor:
    if rounding_mode is None:
        return _scaling(operator.truediv, x, other, float_type(x, other))
    dtype = result_type(x, other)
    if rounding_mode == "floor":
        return _scaling(loops.floor_divide, x, other, dtype)
    if dtype.is_float:
        return _scaling(lambda a, b: loops.trunc(cast(a / b, dtype)), x, other, dtype)
    return pointwise(loops.truncate_divide, (x, other))


@aten("floor_divide floor_divide.Scalar floor_divide_.{Tensor,Scalar}", DIVISION)
def floor_divide(x: Operand, other: Operand) -> Tensor:
    return divide(x, other, "floor")


@aten("remainder{,_}.{Tensor,Scalar} remainder.Scalar_Tensor", DIVISION)
def remainder(x: Operand, other: Operand) -> Tensor:
    return pointwise(loops.remainder, (x, other))


@aten("fmod{,_}.{Tensor,Scalar}", DIVISION)
def fmod(x: Operand, other: Operand) -> Tensor:
    return pointwise(loops.fmod, (x, other))


def raised(x: Any, exponent: Scalar) -> Any:
    """For floats."""
    return x if exponent == 1 else _SHORT_POWERS[exponent](x) if exponent in _SHORT_POWERS else x**exponent


@aten("pow.{Tensor_Tensor,Tensor_Scalar,Scalar} pow_.{Tensor,Scalar}", ARITHMETIC)
def power(x: Operand, exponent: Tensor | Scalar) -> Tensor:
    if not isinstance(exponent, Tensor) and exponent in _SHORT_POWERS and result_type(x, exponent).is_float:
        return pointwise(_SHORT_POWERS[exponent], (x,), result_type(x, exponent))
    return pointwise(loops.power, (x, exponent))


@aten("float_power.{Tensor_Tensor,Tensor_Scalar,Scalar}")
def float_power(x: Operand, exponent: Tensor | Scalar) -> Tensor:
    return power(as_tensor(x, float64), cast(exponent, float64) if isinstance(exponent, Tensor) else exponent)


@aten("square{,_}", ARITHMETIC)
def square(x: Tensor) -> Tensor:
    return power(x, 2)


@aten("{neg,negative}{,_}", ARITHMETIC)
def negative(x: Tensor) -> Tensor:
    return pointwise(operator.neg, (x,))


@aten("{abs,absolute}{,_}", ARITHMETIC)
def absolute(x: Tensor) -> Tensor:
    return pointwise(abs, (x,))


@aten("{sign,sgn}{,_}")
def sign(x: Tensor) -> Tensor:
    """0 for NaN."""
    return pointwise(lambda a: Cast(a.dtype, a > 0) - Cast(a.dtype, a < 0), (x,))


@aten("addcmul{,_}", ARITHMETIC)
def addcmul(x: Tensor, tensor1: Tensor, tensor2: Tensor, value: Scalar = 1) -> Tensor:
    return pointwise(lambda a, b, c: a + factor(value, a.dtype) * b * c, (x, tensor1, tensor2))


@aten("addcdiv{,_}")
def addcdiv(x: Tensor, tensor1: Tensor, tensor2: Tensor, value: Scalar = 1) -> Tensor:
    return floating(lambda a, b, c: a + value * b / c, x, tensor1, tensor2)


@aten("lerp{,_}.{Scalar,Tensor}")
def lerp(x: Tensor, end: Tensor, weight: Operand) -> Tensor:
    def element(a: Expr, b: Expr, share: Expr) -> Expr:
        return Select(abs(share) < 0.5, a + share * (b - a), b - (b - a) * (1 - share))

    dtype = float_type(x, end)
    return cast(loops.elementwise(element, cast(x, dtype), cast(end, dtype), factor(weight, dtype)), dtype)


@aten("clamp{,_}.{default,Tensor} clip{,_}.{default,Tensor} clamp_{min,max}{,_}.{default,Tensor}")
def clamp(x: Tensor, min_: Tensor | Scalar | None = None, max_: Tensor | Scalar | None = None) -> Tensor:
    if min_ is not None and max_ is not None:
        return pointwise(loops.clip, (x, min_, max_))
    if min_ is not None:
        return pointwise(loops.maximum, (x, min_))
    if max_ is None:
        raise ProgramError("It needs a lower or an upper bound.")
    return pointwise(loops.minimum, (x, max_))


@aten("where.{self,Scalar,ScalarSelf,ScalarOther}")
def where(condition: Tensor, x: Operand, other: Operand) -> Tensor:
    dtype = result_type(x, other)
    return Select(Cast(boolean, condition), converted(x, dtype), converted(other, dtype))


@aten("isclose")
def is_close(x: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    dtype = float_type(x, other)
    error = absolute(subtract(cast(x, dtype), cast(other, dtype)))
    is_near = (error < math.inf) & (error <= add(absolute(multiply(cast(other, dtype), rtol)), atol))
    return predicate(lambda a, b: (a == b) | (equal_nan & loops.isnan(a) & loops.isnan(b)), x, other) | is_near


@aten("gcd{,_}")
def greatest_common_divisor(x: Tensor, other: Tensor) -> Tensor:
    def element(a: Expr, b: Expr) -> Expr:
        a, b = abs(a), abs(b)
        # Euclid's algorithm is slowest on Fibonacci numbers, which gain a bit in fewer than 1.5 steps.
        for _ in range(a.dtype.bits * 3 // 2):
            a, b = Select(b == 0, a, b), loops.fmod(a, b)
        return a

    return pointwise(element, (x, other))


@aten("lcm{,_}")
def least_common_multiple(x: Tensor, other: Tensor) -> Tensor:
    divisor = greatest_common_divisor(x, other)
    return pointwise(lambda a, b, c: abs(loops.truncate_divide(a, c) * b), (x, other, divisor), divisor.dtype)


@aten("bitwise_not{,_}")
def bitwise_not(x: Tensor) -> Tensor:
    return ~x


@aten("logical_not{,_}")
def logical_not(x: Tensor) -> Tensor:
    return ~Cast(boolean, x)


def _ignoring_nan(choose: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: Select(loops.isnan(a), b, Select(loops.isnan(b), a, choose(a, b)))


def _promoting(function: Callable[[Expr, Expr], Expr]) -> Callable[..., Tensor]:
    def rule(x: Operand, other: Operand) -> Tensor:
        return pointwise(function, (x, other))

    return rule


def _comparing(function: Callable[[Expr, Expr], Expr]) -> Callable[..., Tensor]:
    def rule(x: Operand, other: Operand) -> Tensor:
        return predicate(function, x, other)

    return rule


def _logical(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, other: function(Cast(boolean, x), Cast(boolean, other))


_PROMOTING = {
    "maximum max.other": loops.maximum,
    "minimum min.other": loops.minimum,
    "fmax": _ignoring_nan(loops.maximum),
    "fmin": _ignoring_nan(loops.minimum),
    "bitwise_left_shift{,_}.{Tensor,Tensor_Scalar} __{,i}lshift__.{Tensor,Scalar}": operator.lshift,
    "bitwise_right_shift{,_}.{Tensor,Tensor_Scalar} __{,i}rshift__.{Tensor,Scalar}": operator.rshift,
}
_COMPARISONS = {
    "eq": operator.eq,
    "{ne,not_equal}": operator.ne,
    "{lt,less}": operator.lt,
    "{le,less_equal}": operator.le,
    "{gt,greater}": operator.gt,
    "{ge,greater_equal}": operator.ge,
}
for _names, _function in _PROMOTING.items():
    aten(_names)(_promoting(_function))
for _names, _function in _COMPARISONS.items():
    aten(_names + "{,_}.{Tensor,Scalar}")(_comparing(_function))
for _name, _function in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
    aten(f"{{bitwise_{_name},bitwise_{_name}_,__{_name}__,__i{_name}__}}.{{Tensor,Scalar}}")(_promoting(_function))
    aten(f"bitwise_{_name}.Scalar_Tensor")(_promoting(_function))
    aten(f"logical_{_name} logical_{_name}_")(_logical(_function))
