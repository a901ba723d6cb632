"""Arithmetic, logic, activations and casts."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.paddle.rules.common import DataType, declared_dtype, number, paddle_op
from reprokit.ir.graph import Op
from reprokit.ir.types import DType, as_dtype, boolean, float64
from reprokit.loops import Cast, Select, Tensor
from reprokit.loops.arithmetic import integer_power
from reprokit.loops.expressions import apply, arithmetic_type, unsigned_type
from reprokit.ops import activations, shapes
from reprokit.ops.elementwise import SCALAR_TRAITS, add_or_either, multiply_or_both
from reprokit.ops.lowering import Lowered
from reprokit.ops.reduction import along_axis
from reprokit.ops.rules import of_operands, only, wide
from reprokit.ops.traits import Traits, Undefined, Values
from reprokit.ops.undefined import ARITHMETIC, CAST, DIVISION, SELECTION, SHIFT


def _compared_in(x: Tensor, y: Tensor) -> DType:
    floats = [operand.dtype for operand in (x, y) if operand.dtype.is_float]
    if len(floats) == 1:
        return floats[0]
    return as_dtype(np.result_type(arithmetic_type(x.dtype).numpy, arithmetic_type(y.dtype).numpy))


def _promoted(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """Paddle promotes operands of different dtypes at run time. The declared result type shows the common dtype."""

    def rule(x: Tensor, y: Tensor) -> Tensor:
        if x.dtype is y.dtype:
            return function(x, y)
        common = _compared_in(x, y) if declared_dtype() is boolean else declared_dtype()
        return Cast(declared_dtype(), function(Cast(common, x), Cast(common, y)))

    return rule


def _on_floats(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """An integer operand is converted to the result's type."""
    return of_operands(lambda x: function(x if x.dtype.is_float else Cast(declared_dtype(), x)))


def _logical(name: str) -> Callable[..., Tensor]:
    return of_operands(lambda *operands: apply(name, *(Cast(boolean, x) for x in operands)))


def _power(x: Any, y: Any) -> Any:
    return x**y if x.dtype.is_float else loops.elementwise(integer_power, x, y)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_float:
        return x / y
    dtype = declared_dtype()
    return loops.truncate_divide(x, y) if dtype is x.dtype else Cast(dtype, x) / Cast(dtype, y)


def _copysign(x: Tensor, y: Tensor) -> Tensor:
    return loops.copysign(x, y) if x.dtype.is_float else Select(y < 0, -abs(x), abs(x))


def _whole(name: str) -> Callable[[Tensor], Tensor]:
    """The rule for the rounding function `name`, which leaves integers unchanged."""
    return lambda x: apply(name, x) if x.dtype.is_float else x


def _by_own_names(*names: str) -> dict[str, Callable[..., Any]]:
    """The scalar functions that have the same name in Paddle as in the loop language."""
    return {name: functools.partial(apply, name) for name in names}


_BINARY: dict[str, Callable[..., Any]] = {
    **_by_own_names("subtract", "floor_divide", "remainder", "maximum", "minimum"),
    **_by_own_names("equal", "not_equal", "less_equal", "bitwise_and", "bitwise_or", "bitwise_xor"),
    "add": add_or_either,
    "multiply": multiply_or_both,
    "divide": _divide,
    "copysign": _copysign,
    "less_than": lambda x, y: x < y,
    "greater_than": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
    "elementwise_pow": _power,
    "atan2": lambda y, x: loops.arctan2(Cast(declared_dtype(), y), Cast(declared_dtype(), x)),
    "heaviside": lambda x, y: Select(loops.equal(x, 0), wide(y), Cast(arithmetic_type(x.dtype), x > 0)),
    "fmax": lambda x, y: Select(loops.isnan(x), y, Select(loops.isnan(y), x, loops.maximum(x, y))),
    "fmin": lambda x, y: Select(loops.isnan(x), y, Select(loops.isnan(y), x, loops.minimum(x, y))),
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **_by_own_names("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "erf", "sigmoid"),
    **_by_own_names("sin", "cos", "tan", "sinh", "cosh", "tanh"),
    **{f"a{name}": getattr(loops, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "rsqrt": lambda x: 1 / loops.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "silu": activations.swish,
    "swish": activations.swish,
    "softsign": activations.softsign,
    "hardswish": activations.hard_swish,
    "logsigmoid": lambda x: -activations.softplus(-wide(x)),
    "tanh_shrink": lambda x: x - loops.tanh(x),
}
_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: _whole(name) for name in ("floor", "ceil", "trunc")},
    "abs": abs,
    "sign": loops.sign,
    "square": lambda x: x * x,
    "bitwise_not": lambda x: ~x,
    "isnan": loops.isnan,
    "isinf": lambda x: loops.isinf(Cast(float64, x)),
    "isfinite": lambda x: abs(Cast(float64, x)) < math.inf,
    "relu": lambda x: activations.relu(wide(x)),
    "relu6": lambda x: loops.minimum(activations.relu(wide(x)), 6),
    "where": Select,
    "add_n": lambda parts: sum(parts[1:], parts[0]),
    "assign_out": lambda x, _: x,
}
_TRAITS = {
    **SCALAR_TRAITS,
    **dict.fromkeys(("abs", "square", "elementwise_pow", "add_n"), ARITHMETIC),
    "divide": DIVISION,
}
for _table, _wrap in ((_BINARY, _promoted), (_ON_FLOATS, _on_floats), (_PLAIN, of_operands)):
    for _name, _function in _table.items():
        paddle_op(_name, traits=_TRAITS.get(_name))(_wrap(_function))
for _name in ("and", "or", "xor", "not"):
    paddle_op(f"logical_{_name}")(_logical("invert" if _name == "not" else f"bitwise_{_name}"))


@paddle_op(
    "assign",
    "share_data",
    "shadow_feed",
    "memcpy",
    "memcpy_h2d",
    "memcpy_d2h",
    "cinn_op.yield_store",
    ignored=["dst_place_type"],
)
def identity(x: Lowered) -> tuple[Lowered]:
    return (x,)


@paddle_op("cast", rounds=False, traits=CAST)
def cast(x: Tensor, *, dtype: DataType) -> Tensor:
    return Cast(dtype, x)


def _scalar_argument(operand: Tensor | None, attribute: float, dtype: DType) -> Any:
    """A number that is an operand in one version or op and an attribute in another."""
    return number(attribute, dtype) if operand is None else Cast(dtype, only(operand))


def _overflowing_scale(op: Op, operands: Values, results: Values) -> Undefined | str | None:
    """The check runs the rule on floats, for which it would not cut the factor and the bias to integers."""
    cut = {name: float(np.trunc(op.attributes[name])) for name in ("scale", "bias") if name in op.attributes}
    factors = [factor if factor is None else np.trunc(factor) for factor in operands[1:]]
    return ARITHMETIC.undefined(op._replace(attributes={**op.attributes, **cut}), [operands[0], *factors], results)


@paddle_op("scale", "cinn_op.scale", traits=Traits(undefined=_overflowing_scale))
def scale(
    x: Tensor, factor: Tensor | None = None, *, scale: float = 1, bias: float = 0, bias_after_scale: bool = True
) -> Tensor:
    """For an integer `x`, the factor and the bias are first cut to integers."""
    dtype = arithmetic_type(x.dtype)
    times, plus = _scalar_argument(factor, scale, dtype), number(bias, dtype)
    return x * times + plus if bias_after_scale else (x + plus) * times


@paddle_op("increment", traits=ARITHMETIC)
def increment(x: Tensor, *, value: float = 1) -> Tensor:
    return x + number(value, arithmetic_type(x.dtype))


@paddle_op("pow", traits=ARITHMETIC)
def power(x: Tensor, *, y: float) -> Tensor:
    return _power(wide(x), number(y, arithmetic_type(x.dtype)))


@paddle_op("bitwise_left_shift", ignored=["is_arithmetic"], traits=SHIFT)
def left_shift(x: Tensor, y: Tensor) -> Tensor:
    return x << y


@paddle_op("bitwise_right_shift", traits=SHIFT)
def right_shift(x: Tensor, y: Tensor, *, is_arithmetic: bool = True) -> Tensor:
    if is_arithmetic:
        return x >> y
    unsigned = unsigned_type(x.dtype)
    return Cast(x.dtype, Cast(unsigned, x) >> Cast(unsigned, y))


@paddle_op("isclose", rounds=False)
def is_close(x: Tensor, y: Tensor, rtol: Tensor, atol: Tensor, *, equal_nan: bool = False) -> Tensor:
    a, b = Cast(float64, x), Cast(float64, y)
    is_near = (abs(a - b) <= Cast(float64, only(atol)) + Cast(float64, only(rtol)) * abs(b)) & ~loops.isinf(b)
    is_same = loops.equal(a, b) | is_near
    return is_same | (loops.isnan(a) & loops.isnan(b)) if equal_nan else is_same


@paddle_op("swiglu")
def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    gate, value = shapes.split(x, -1, [x.shape[-1] // 2] * 2) if y is None else (x, y)
    return activations.swish(wide(gate)) * value


@paddle_op("clip", traits=SELECTION)
def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return loops.clip(x, *(Cast(arithmetic_type(x.dtype), only(bound)) for bound in (low, high)))


@paddle_op("round")
def round_(x: Tensor, *, decimals: int = 0) -> Tensor:
    if not x.dtype.is_float:
        return x
    factor = 10 ** abs(decimals)
    if decimals < 0:
        return loops.rint(x / factor) * factor
    return loops.rint(x * factor) / factor if decimals else loops.rint(x)


@paddle_op("leaky_relu")
def leaky_relu(x: Tensor, *, negative_slope: float = 0.02) -> Tensor:
    return activations.leaky_relu(wide(x), negative_slope)


@paddle_op("prelu")
def prelu(
    x: Tensor, slope: Tensor, *, data_format: str = "NCHW", mode: Literal["all", "channel", "element"] = "all"
) -> Tensor:
    if mode == "channel":
        slope = along_axis(shapes.reshape(slope, (-1,)), 1 if data_format.startswith("NC") else -1, x)
    return activations.leaky_relu(wide(x), only(slope) if mode == "all" else slope)


@paddle_op("gelu")
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    return loops.elementwise(activations.gelu, x, approximate)


@paddle_op("elu")
def elu(x: Tensor, *, alpha: float = 1) -> Tensor:
    return activations.elu(wide(x), alpha)


@paddle_op("celu")
def celu(x: Tensor, *, alpha: float = 1) -> Tensor:
    return activations.celu(wide(x), alpha)


@paddle_op("selu")
def selu(x: Tensor, *, alpha: float, scale: float) -> Tensor:
    return activations.selu(wide(x), alpha, scale)


@paddle_op("softplus")
def softplus(x: Tensor, *, beta: float = 1, threshold: float = 20) -> Tensor:
    return Select(x * beta > threshold, wide(x), activations.softplus(x * beta) / beta)


@paddle_op("mish")
def mish(x: Tensor, *, lambda_: float = 20) -> Tensor:
    return x * loops.tanh(softplus(x, threshold=lambda_))


@paddle_op("hardsigmoid")
def hard_sigmoid(x: Tensor, *, slope: float, offset: float) -> Tensor:
    return activations.hard_sigmoid(x, slope, offset)


@paddle_op("hardtanh")
def hard_tanh(x: Tensor, *, t_min: float, t_max: float) -> Tensor:
    return loops.clip(x, t_min, t_max)


@paddle_op("hardshrink")
def hard_shrink(x: Tensor, *, threshold: float) -> Tensor:
    return activations.shrink(wide(x), threshold, 0)


@paddle_op("softshrink")
def soft_shrink(x: Tensor, *, threshold: float) -> Tensor:
    return activations.shrink(wide(x), threshold, threshold)


@paddle_op("thresholded_relu")
def thresholded_relu(x: Tensor, *, threshold: float, value: float = 0) -> Tensor:
    return Select(x <= threshold, value, wide(x))


@paddle_op("stanh")
def scaled_tanh(x: Tensor, *, scale_a: float, scale_b: float) -> Tensor:
    return scale_b * loops.tanh(scale_a * x)


@paddle_op("lerp")
def lerp(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    return x + weight * (y - x)


@paddle_op("dropout", ignored=["seed", "fix_seed"])
def dropout(
    x: Tensor,
    _seed: Tensor | None = None,
    rate: Tensor | None = None,
    *,
    is_test: Literal[True],
    mode: Literal["upscale_in_train", "downgrade_in_infer"],
    p: float = 0.5,
) -> Tensor:
    return x if mode == "upscale_in_train" else x * (1 - _scalar_argument(rate, p, arithmetic_type(x.dtype)))
