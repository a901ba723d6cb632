"""The optimizer steps of the training preview."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from reprokit import loops
from reprokit.dialects.onnx.rules.common import onnx_op
from reprokit.loops import Cast, Select, Tensor
from reprokit.ops.rules import only

_DOMAIN = "ai.onnx.preview.training"
_EPSILON = 9.999999974752427e-07


def _each_tensor(
    step: Callable[..., Sequence[Tensor]], groups: int, rate: Tensor, count: Tensor, tensors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """The inputs list all weights, then all gradients, then each kind of state. The outputs are grouped likewise."""
    total = len(tensors) // groups
    results = [
        step(Cast(tensors[i].dtype, only(rate)), Cast(tensors[i].dtype, only(count)), *tensors[i::total])
        for i in range(total)
    ]
    return tuple(tensor for kind in zip(*results, strict=True) for tensor in kind)


@onnx_op(f"{_DOMAIN}.Momentum")
def momentum(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> tuple[Tensor, ...]:
    def step(rate: Any, count: Any, x: Tensor, gradient: Tensor, velocity: Tensor) -> Sequence[Tensor]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + Select(count > 0, beta * gradient, gradient)
        return x - rate * (gradient + alpha * velocity if mode == "nesterov" else velocity), velocity

    return _each_tensor(step, 3, rate, count, tensors)


@onnx_op(f"{_DOMAIN}.Adagrad")
def adagrad(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = _EPSILON,
    norm_coefficient: float = 0.0,
) -> tuple[Tensor, ...]:
    def step(rate: Any, count: Any, x: Tensor, gradient: Tensor, squares: Tensor) -> Sequence[Tensor]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        return x - rate / (1 + count * decay_factor) * gradient / (loops.sqrt(squares) + epsilon), squares

    return _each_tensor(step, 3, rate, count, tensors)


@onnx_op(f"{_DOMAIN}.Adam")
def adam(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    alpha: float = 0.8999999761581421,
    beta: float = 0.9990000128746033,
    epsilon: float = _EPSILON,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Tensor, ...]:
    def step(rate: Any, count: Any, x: Tensor, gradient: Tensor, velocity: Tensor, squares: Tensor) -> Sequence[Tensor]:
        gradient = norm_coefficient * x + gradient
        velocity, squares = alpha * velocity + (1 - alpha) * gradient, beta * squares + (1 - beta) * gradient * gradient
        corrected = Select(count > 0, rate * loops.sqrt(1 - beta**count) / (1 - alpha**count), rate)
        return (
            (1 - norm_coefficient_post) * (x - corrected * velocity / (loops.sqrt(squares) + epsilon)),
            velocity,
            squares,
        )

    return _each_tensor(step, 4, rate, count, tensors)
