"""Activation functions that several dialects have. Each takes expressions or whole tensors."""

import math
from typing import Any

from reprokit import loops
from reprokit.loops import Select


def relu(x: Any) -> Any:
    """-0.0 becomes +0.0, and NaN stays."""
    return Select(x <= 0, 0, x)


def leaky_relu(x: Any, slope: Any) -> Any:
    return Select(x < 0, x * slope, x)


def elu(x: Any, alpha: float) -> Any:
    return Select(x < 0, alpha * loops.expm1(x), x)


def selu(x: Any, alpha: float, scale: float) -> Any:
    return scale * elu(x, alpha)


def celu(x: Any, alpha: float) -> Any:
    return Select(x < 0, alpha * loops.expm1(x / alpha), x)


def gelu(x: Any, approximate: bool) -> Any:
    if approximate:
        return 0.5 * x * (1 + loops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + loops.erf(x * math.sqrt(0.5)))


def softplus(x: Any) -> Any:
    return relu(x) + loops.log1p(loops.exp(-abs(x)))


def softsign(x: Any) -> Any:
    return x / (1 + abs(x))


def mish(x: Any) -> Any:
    return x * loops.tanh(softplus(x))


def swish(x: Any, alpha: float = 1) -> Any:
    return x * loops.sigmoid(x if alpha == 1 else alpha * x)


def hard_sigmoid(x: Any, slope: float, offset: float) -> Any:
    return loops.clip(slope * x + offset, 0, 1)


def hard_swish(x: Any) -> Any:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def thresholded_relu(x: Any, threshold: float) -> Any:
    return Select(x <= threshold, 0, x)


def shrink(x: Any, threshold: float, bias: float) -> Any:
    return Select(x < -threshold, x + bias, Select(x > threshold, x - bias, Select(loops.isnan(x), x, 0)))
