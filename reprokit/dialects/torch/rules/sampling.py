"""Random numbers and dropout. The distributions are PyTorch's, but the numbers come from our own generator."""

import math
from collections.abc import Callable

from reprokit import loops
from reprokit.dialects.torch.rules.activations import leaky_relu
from reprokit.dialects.torch.rules.creation import Size, full
from reprokit.dialects.torch.rules.promotion import (
    Operand,
    Scalar,
    as_tensor,
    cast,
    default_float,
    float_type,
    pointwise,
)
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.traits import Arguments, random_if
from reprokit.ir.types import DType, float64, int64
from reprokit.loops import Cast, Select, Tensor
from reprokit.loops.tensors import broadcast_shapes
from reprokit.ops import ordering, reduction, shapes
from reprokit.ops.elementwise import random_normal, random_uniform
from reprokit.ops.rules import Function, wide
from reprokit.ops.traits import RANDOM

_SELU_SATURATION = 1.7580993408473766


def _random(patterns: str) -> Callable[[Function], Function]:
    return aten(patterns, RANDOM, ignored=["generator"])


def _uniform(size: Size) -> Tensor:
    return random_uniform(tuple(size), float64)


@_random("rand rand.generator")
def rand(size: Size, dtype: DType | None = None) -> Tensor:
    dtype = dtype or default_float()
    return cast(random_uniform(tuple(size), dtype), dtype)


@_random("randn randn.generator")
def randn(size: Size, dtype: DType | None = None) -> Tensor:
    return cast(random_normal(tuple(size)), dtype or default_float())


@_random("randint randint.low")
def randint(high: int, size: Size, low: int = 0, dtype: DType | None = int64) -> Tensor:
    return cast(low + Cast(int64, _uniform(size) * float(high - low)), dtype or int64)


@_random("rand_like")
def rand_like(x: Tensor, dtype: DType | None = None) -> Tensor:
    return rand(x.shape, dtype or x.dtype)


@_random("randn_like")
def randn_like(x: Tensor, dtype: DType | None = None) -> Tensor:
    return randn(x.shape, dtype or x.dtype)


@_random("randint_like randint_like.low_dtype")
def randint_like(x: Tensor, high: int, low: int = 0, dtype: DType | None = None) -> Tensor:
    return randint(high, x.shape, low, dtype or x.dtype)


@_random("randperm")
def randperm(n: int, dtype: DType | None = int64) -> Tensor:
    return cast(ordering.argsort(_uniform((n,))), dtype or int64)


@_random("uniform{,_}")
def uniform(x: Tensor, from_: float = 0, to: float = 1) -> Tensor:
    return cast(from_ + random_uniform(x.shape, x.dtype) * (to - from_), x.dtype)


@_random("normal.{Tensor_Tensor,Tensor_float,float_Tensor,float_float}")
def normal(mean: Operand, std: Operand = 1, size: Size = (), dtype: DType | None = None) -> Tensor:
    centre, spread = as_tensor(mean, float64), as_tensor(std, float64)
    drawn = random_normal(broadcast_shapes(centre.shape, spread.shape, tuple(size)))
    return cast(centre + spread * drawn, dtype or float_type(mean, std))


@_random("normal_ normal_functional")
def normal_like(x: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    return normal(mean, std, x.shape, x.dtype)


@_random("log_normal{,_}")
def log_normal(x: Tensor, mean: float = 1, std: float = 2) -> Tensor:
    return cast(loops.exp(normal(mean, std, x.shape, float64)), x.dtype)


@_random("exponential{,_}")
def exponential(x: Tensor, lambd: float = 1) -> Tensor:
    return cast(-loops.log1p(-_uniform(x.shape)) / lambd, x.dtype)


@_random("multinomial")
def multinomial(x: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """The class whose exponential clock rings first, or without replacement the first few."""
    weights = Cast(float64, x)
    if not replacement:
        return ordering.top_k(exponential(weights) / weights, num_samples, -1, largest=False)[1]
    each = shapes.broadcast_to(shapes.expand_dims(weights, axes=(-2,)), (*x.shape[:-1], num_samples, x.shape[-1]))
    return reduction.argmin(exponential(each) / each, axes=(-1,))


@_random("bernoulli")
def bernoulli(x: Tensor) -> Tensor:
    return bernoulli_like(x, x)


@_random("bernoulli.{p,Tensor} bernoulli_.{float,Tensor}")
def bernoulli_like(x: Tensor, p: Operand = 0.5) -> Tensor:
    return Cast(x.dtype, _uniform(x.shape) < as_tensor(p, float64))


def _drops(arguments: Arguments) -> bool:
    return arguments.get("train") is not False and arguments.get("p") not in (0, 1)


def _kept(shape: Size, p: float) -> Tensor:
    return full(shape, p == 0) if p in (0, 1) else _uniform(shape) >= p


def dropped(x: Tensor, p: float, kept: Tensor | None = None) -> Tensor:
    if p == 0:
        return x
    kept = _kept(x.shape, p) if kept is None else kept
    return dropout_backward(x, kept, 0 if p == 1 else 1 / (1 - p))


@aten("native_dropout_backward")
def dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    return pointwise(lambda grad, kept: grad * kept * scale, (grad_output, mask), float_type(grad_output))


@aten("native_dropout", random_if(_drops))
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    p = 0 if train is False else p
    kept = _kept(x.shape, p)
    return dropped(x, p, kept), kept


def _dropout_rule(by_channel: bool, keeps_moments: bool) -> Callable[..., Tensor]:
    def rule(x: Tensor, p: float, train: bool) -> Tensor:
        if not train or p == 0:
            return x
        kept = _kept((*x.shape[:2], *[1] * (x.ndim - 2)) if by_channel else x.shape, p)
        if not keeps_moments or p == 1:
            return dropped(x, p, kept)
        scale = 1 / math.sqrt((_SELU_SATURATION * _SELU_SATURATION * p + 1) * (1 - p))
        return cast((Select(kept, wide(x), -_SELU_SATURATION) + _SELU_SATURATION * p) * scale, x.dtype)

    return rule


aten("dropout{,_}", random_if(_drops))(_dropout_rule(False, False))
aten("feature_dropout{,_}", random_if(_drops))(_dropout_rule(True, False))
aten("alpha_dropout{,_}", random_if(_drops))(_dropout_rule(False, True))
aten("feature_alpha_dropout{,_}", random_if(_drops))(_dropout_rule(True, True))


@aten("rrelu{,_}", random_if(lambda arguments: arguments.get("training")), ignored=["generator"])
def random_relu(x: Tensor, lower: Scalar = 1 / 8, upper: Scalar = 1 / 3, training: bool = False) -> Tensor:
    if not training:
        return leaky_relu(x, (lower + upper) / 2)
    return cast(Select(x < 0, x * uniform(x, lower, upper), x), x.dtype)
