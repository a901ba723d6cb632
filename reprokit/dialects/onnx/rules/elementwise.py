"""Arithmetic, logic, activations, casts and random numbers."""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.onnx.nodes import element_type
from reprokit.dialects.onnx.rules import strings
from reprokit.dialects.onnx.rules.common import onnx_op, opset
from reprokit.ir.graph import Op
from reprokit.ir.types import DType, ShapeError, boolean, float32, float64, int64, string, uint64
from reprokit.loops import Cast, Select, Tensor
from reprokit.loops.arithmetic import integer_power
from reprokit.loops.conversions import EXPONENT_ONLY
from reprokit.loops.expressions import apply, arithmetic_type
from reprokit.ops import activations
from reprokit.ops.elementwise import SCALAR_TRAITS, random_normal, random_uniform
from reprokit.ops.lowering import current, value_of
from reprokit.ops.ordering import count_leading, cumsum
from reprokit.ops.reduction import softmax
from reprokit.ops.rules import Ints, normalize_axis, of_operands, only, wide
from reprokit.ops.shapes import full, reshape
from reprokit.ops.traits import RANDOM, Traits, Undefined, Values
from reprokit.ops.undefined import ARITHMETIC, CAST, DIVISION, SELECTION, shift_out_of_range, undefined_if

_SCALAR_FUNCTIONS = {
    "Add": "add", "Sub": "subtract", "Mul": "multiply", "Neg": "negative", "Abs": "absolute", "Round": "rint",
    "Less": "less", "LessOrEqual": "less_equal", "IsNaN": "isnan",
    "Not": "invert", "BitwiseNot": "invert",
    **{name: name.lower() for name in ("Sign", "Sqrt", "Floor", "Ceil", "Exp", "Expm1", "Log", "Log1p", "Sigmoid")},
    **{name.title(): name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"A{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{prefix + name: f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor") for prefix in ("", "Bitwise")},
}  # fmt: skip


_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(apply, function) for name, function in _SCALAR_FUNCTIONS.items()},
    "Equal": lambda a, b: strings.strings_equal(a, b) if a.dtype is string else loops.equal(a, b),
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Div": lambda a, b: a / b if a.dtype.is_float else loops.truncate_divide(a, b),
    "Reciprocal": lambda x: 1 / x,
    "Erf": lambda x: loops.erf(x) if x.dtype.is_float else Cast(x.dtype, loops.erf(Cast(float64, x))),
    "Max": lambda *operands: functools.reduce(loops.maximum, operands),
    "Min": lambda *operands: functools.reduce(loops.minimum, operands),
    "Sum": lambda *operands: sum(operands[1:], operands[0]),
    "Mean": lambda *operands: sum(operands[1:], operands[0]) / len(operands),
    "Where": Select,
    "Relu": lambda x: activations.relu(wide(x)),
    "Softplus": lambda x: activations.softplus(wide(x)),
    "Softsign": activations.softsign,
    "Mish": lambda x: activations.mish(wide(x)),
    "HardSwish": activations.hard_swish,
}
_TRAITS = {
    **{name: SCALAR_TRAITS.get(function) for name, function in _SCALAR_FUNCTIONS.items()},
    "Div": DIVISION,
    "Max": SELECTION,
    "Min": SELECTION,
    "Sum": ARITHMETIC,
}


def _from_axis(y: Tensor, axis: int, x: Tensor) -> Tensor:
    """`y` such that its first axis broadcasts against that axis of `x`."""
    start = normalize_axis(axis, x.ndim)
    if start + y.ndim > x.ndim:
        raise ShapeError(f"{y!r} does not fit into {x!r} from axis {axis} on.")
    return reshape(y, (*y.shape, *[1] * (x.ndim - start - y.ndim)))


def _lined_up(*operands: Tensor) -> tuple[Tensor, ...]:
    """Until opset 7, an attribute could say where the second operand's axes lie among the first's."""
    attributes = current().op.attributes
    if not attributes.get("broadcast") or "axis" not in attributes or operands[1].size == 1:
        return operands
    return operands[0], _from_axis(operands[1], attributes["axis"], operands[0])


def _plain_rule(function: Callable[..., Any]) -> Callable[..., Tensor]:
    return of_operands(lambda *operands: function(*_lined_up(*operands)))


for _name, _function in _PLAIN.items():
    onnx_op(_name, traits=_TRAITS.get(_name))(_plain_rule(_function))


@onnx_op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    is_by_channel = opset() < 7 and x.ndim > 1 and slope.shape == x.shape[1:2]
    return activations.leaky_relu(wide(x), _from_axis(slope, 1, x) if is_by_channel else slope)


@onnx_op("Pow", traits=ARITHMETIC)
def power(x: Tensor, y: Tensor) -> Tensor:
    x, y = _lined_up(x, y)
    if x.dtype.is_integer and y.dtype.is_integer:
        return loops.elementwise(integer_power, x, y)
    common = arithmetic_type(x.dtype) if x.dtype.is_float and arithmetic_type(y.dtype) is float32 else float64
    return Cast(x.dtype, Cast(common, x) ** Cast(common, y), saturate=False)


@onnx_op("Mod", traits=DIVISION)
def mod(a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    return loops.fmod(a, b) if fmod else a % b


def _undefined_shift(op: Op, operands: Values, results: Values) -> Undefined | None:
    """Since opset 28 the standard defines every shift count."""
    return shift_out_of_range(op, operands, results) if opset() < 28 else None


@onnx_op("BitShift", traits=Traits(undefined=_undefined_shift))
def bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << y if direction == "LEFT" else x >> y


@onnx_op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return loops.isinf(x) & Select(x < 0, bool(detect_negative), bool(detect_positive))


@onnx_op("Clip", traits=SELECTION)
def clip(
    x: Tensor,
    low: Tensor | None = None,
    high: Tensor | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Tensor:
    if x.dtype.is_float:
        # An absent bound is the largest finite value, so infinities do not pass.
        infinity = np.array([math.inf], x.dtype.numpy).view(f"u{x.dtype.itemsize}")
        largest = float((infinity - 1).view(x.dtype.numpy)[0])
        min, max = -largest if min is None else min, largest if max is None else max
    for function, operand, attribute in ((loops.maximum, low, min), (loops.minimum, high, max)):
        if operand is not None or attribute is not None:
            x = function(x, attribute if operand is None else only(operand))
    return x


@onnx_op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.009999999776482582) -> Tensor:
    return activations.leaky_relu(wide(x), alpha)


@onnx_op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.elu(wide(x), alpha)


@onnx_op("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return activations.selu(wide(x), alpha, gamma)


@onnx_op("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.celu(wide(x), alpha)


@onnx_op("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return loops.elementwise(activations.gelu, x, approximate == "tanh")


@onnx_op("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.swish(x, alpha)


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.20000000298023224, beta: float = 0.5) -> Tensor:
    return activations.hard_sigmoid(x, alpha, beta)


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.thresholded_relu(x, alpha)


@onnx_op("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return Cast(x.dtype, activations.shrink(wide(x) if x.dtype.is_float else Cast(float64, x), lambd, bias))


RoundMode = Literal["up", "down", "nearest"]


def convert(x: Tensor, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if x.dtype is dtype:
        return x
    if dtype is string:
        return strings.spelled(x)
    if x.dtype is string:
        x = strings.parsed(x, dtype)
    if dtype.name == EXPONENT_ONLY and round_mode != "nearest":
        mantissa = (1 << 52) - 1
        bits = loops.bitcast(uint64, abs(Cast(float64, x)))
        rounded = loops.bitcast(float64, (bits + mantissa * (round_mode == "up")) >> 52 << 52)
        x = Select(loops.isnan(Cast(float64, x)), math.nan, rounded)
    elif dtype.name.endswith("fnuz") and x.dtype.is_float and opset() < 24:
        # Before opset 24, an infinity became NaN in these types even when saturating.
        x = Select(loops.isinf(x), math.nan, wide(x))
    return Cast(dtype, x, bool(saturate))


_CAST = undefined_if(CAST.undefined, strings.open_spelling)


@onnx_op("Cast", rounds=False, traits=_CAST)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: RoundMode = "up") -> Tensor:
    return convert(x, element_type(to), saturate, round_mode)


@onnx_op("CastLike", rounds=False, traits=_CAST)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: RoundMode = "up") -> Tensor:
    return convert(x, like.dtype, saturate, round_mode)


@onnx_op("BitCast", rounds=False)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return loops.bitcast(element_type(to), x)


def _random_type(code: int, like: Tensor | None) -> DType:
    if code:
        return element_type(code)
    return float32 if like is None else like.dtype


def _stream(seed: float | None) -> int:
    # The lowest bit is set so that a seed of 0.0 gives another stream than no seed.
    return 0 if seed is None else int.from_bytes(struct.pack("<d", seed), "little") | 1


def _uniform(shape: Ints, dtype: DType, seed: float | None) -> Tensor:
    return random_uniform(shape, dtype, _stream(seed))


@onnx_op("RandomUniform", "RandomUniformLike", rounds=False, traits=RANDOM)
def uniform(
    like: Tensor | None = None,
    *,
    shape: Ints = (),
    dtype: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    result = _random_type(dtype, like)
    return Cast(result, low + _uniform(shape if like is None else like.shape, result, seed) * (high - low))


@onnx_op("RandomNormal", "RandomNormalLike", rounds=False, traits=RANDOM)
def normal(
    like: Tensor | None = None,
    *,
    shape: Ints = (),
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    standard = random_normal(shape if like is None else like.shape, _stream(seed))
    return Cast(_random_type(dtype, like), mean + scale * standard)


@onnx_op("Bernoulli", rounds=False, traits=RANDOM)
def bernoulli(chance: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    return Cast(_random_type(dtype, chance), _uniform(chance.shape, float64, seed) < Cast(float64, chance))


@onnx_op("Multinomial", rounds=False, traits=RANDOM)
def multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Tensor:
    batch, classes = logits.shape
    running, draws = cumsum(softmax(Cast(float64, logits)), axis=1), _uniform((batch, sample_size), float64, seed)
    chosen = loops.compute(
        draws.shape, lambda b, s: count_leading(lambda i: (i < classes - 1) & (running[b, i] <= draws[b, s]), classes)
    )
    return Cast(element_type(dtype), Cast(int64, chosen))


def _is_training(op: Op, operands: Values | None) -> bool:
    if len(op.operands) < 3 or op.operands[2] is None:
        return False
    if operands is None:
        return True
    rate, training = operands[1:3]
    return (training is None or bool(training.any())) and (rate is None or bool(rate.any()))


def _undefined_mask(op: Op, operands: Values, results: Values) -> Undefined | None:
    """Only from opset 12 does the standard say that the mask is all true outside training."""
    return Undefined("the mask of a Dropout before opset 12", [False, True]) if opset() < 12 else None


@onnx_op("Dropout", traits=Traits(is_random=_is_training, undefined=_undefined_mask))
def dropout(
    x: Tensor,
    rate: Tensor | None = None,
    training: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    if training is None or not value_of(training).any():
        return x, full(x.shape, 1, boolean if opset() >= 10 else x.dtype)
    dropped = loops.constant(ratio, float64) if rate is None else Cast(float64, only(rate))
    kept = _uniform(x.shape, float64, seed) >= dropped
    return Select(kept, wide(x) / Cast(arithmetic_type(x.dtype), 1 - dropped), 0), kept
