"""Activation functions, softmax, and their gradients."""

import math
from collections.abc import Callable
from typing import Literal

from reprokit import loops
from reprokit.dialects.torch.rules.axes import as_vector, axis_of
from reprokit.dialects.torch.rules.creation import uninitialized
from reprokit.dialects.torch.rules.narrow_steps import with_narrow_steps
from reprokit.dialects.torch.rules.promotion import Scalar, cast, converted, declared_type, floating, pointwise
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.traits import Arguments, undefined_by
from reprokit.ir.types import DType, float32
from reprokit.loops import Expr, Select, Tensor
from reprokit.ops import activations, reduction, shapes
from reprokit.ops.rules import wide
from reprokit.ops.traits import PADDED, Undefined, Values
from reprokit.ops.undefined import is_nan

Approximation = Literal["none", "tanh"]
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@aten("relu{,_}")
def relu(x: Tensor) -> Tensor:
    return pointwise(activations.relu, (x,))


@aten("hardtanh{,_}")
def hardtanh(x: Tensor, min_val: Scalar = -1, max_val: Scalar = 1) -> Tensor:
    if x.dtype.is_integer and not x.dtype.is_signed:
        min_val = max(min_val, 0)
    return pointwise(loops.clip, (x, min_val, max_val), x.dtype)


@aten("relu6{,_}")
def relu6(x: Tensor) -> Tensor:
    return hardtanh(x, 0, 6)


@aten("threshold{,_}")
def threshold(x: Tensor, threshold: Scalar, value: Scalar) -> Tensor:
    return pointwise(lambda a, limit, other: Select(a <= limit, other, a), (x, threshold, value), x.dtype)


@aten("leaky_relu{,_}")
def leaky_relu(x: Tensor, negative_slope: Scalar = 0.01) -> Tensor:
    return floating(lambda a: activations.leaky_relu(a, negative_slope), x)


@aten("_prelu_kernel")
def prelu_kernel(x: Tensor, weight: Tensor) -> Tensor:
    return floating(lambda a, slope: Select(a > 0, a, a * slope), x, weight)


@aten("prelu")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    return prelu_kernel(x, shapes.reshape(weight, ()) if weight.size == 1 else reduction.along_axis(weight, 1, x))


@aten("elu{,_}")
def elu(x: Tensor, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Tensor:
    return floating(lambda a: Select(a < 0, loops.expm1(a * input_scale) * (alpha * scale), a * scale), x)


@aten("selu{,_}")
def selu(x: Tensor) -> Tensor:
    return elu(x, _SELU_ALPHA, _SELU_SCALE)


@aten("celu{,_}")
def celu(x: Tensor, alpha: Scalar = 1.0) -> Tensor:
    return floating(lambda a: activations.celu(a, alpha), x)


@aten("gelu{,_}")
def gelu(x: Tensor, approximate: Approximation = "none") -> Tensor:
    return floating(lambda a: activations.gelu(a, approximate == "tanh"), x)


@aten("silu{,_}")
def silu(x: Tensor) -> Tensor:
    return floating(activations.swish, x)


@aten("mish{,_}")
def mish(x: Tensor) -> Tensor:
    return floating(activations.mish, x)


@aten("hardsigmoid{,_}")
def hardsigmoid(x: Tensor) -> Tensor:
    return floating(lambda a: activations.hard_sigmoid(a, 1 / 6, 0.5), x)


@aten("hardswish{,_}")
def hardswish(x: Tensor) -> Tensor:
    return floating(activations.hard_swish, x)


@aten("softplus")
def softplus(x: Tensor, beta: Scalar = 1, threshold: Scalar = 20) -> Tensor:
    return floating(lambda a: Select(a * beta > threshold, a, activations.softplus(a * beta) / beta), x)


@aten("log_sigmoid")
def log_sigmoid(x: Tensor) -> Tensor:
    return floating(lambda a: -activations.softplus(-a), x)


@aten("log_sigmoid_forward", PADDED)
def log_sigmoid_forward(x: Tensor) -> tuple[Tensor, Tensor]:
    """The second result is the kernel's own: like `x` on the CPU, and empty on a GPU."""
    is_empty = getattr(declared_type(1), "shape", None) == (0,)
    return log_sigmoid(x), uninitialized((0,) if is_empty else x.shape, x.dtype)


@aten("hardshrink")
def hardshrink(x: Tensor, lambd: Scalar = 0.5) -> Tensor:
    return pointwise(lambda a, limit: Select(abs(a) <= limit, 0, a), (x, lambd), x.dtype)


@aten("softshrink")
def softshrink(x: Tensor, lambd: Scalar = 0.5) -> Tensor:
    return floating(lambda a: activations.shrink(a, lambd, lambd), x)


def _halves(x: Tensor, dim: int) -> list[Tensor]:
    return shapes.split(x, dim, [x.shape[dim] // 2] * 2)


@aten("glu")
def glu(x: Tensor, dim: int = -1) -> Tensor:
    return floating(lambda a, gate: a * loops.sigmoid(gate), *_halves(x, dim))


def softmax_or_zeros(x: Tensor, axis: int) -> Tensor:
    """A row that is masked out entirely gives zeros, not NaN."""
    is_masked = reduction.all_(loops.equal(x, -math.inf), axes=(axis,), keepdims=True)
    return Select(is_masked, 0, reduction.softmax(x, axis=axis))


def _softmax_rule(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, dim: int, dtype: DType | None = None, half_to_float: bool = False) -> Tensor:
        dtype = dtype or (float32 if half_to_float else x.dtype)
        y = function(wide(as_vector(cast(x, dtype))), axis=axis_of(x, dim))
        if function is reduction.log_softmax:
            # The kernel for the CPU rounds the sum before it takes the logarithm.
            y = with_narrow_steps(y, dtype, lambda: 1.0)
        return cast(shapes.reshape(y, x.shape), dtype)

    return rule


aten("softmax.int _softmax special_softmax")(_softmax_rule(reduction.softmax))
aten("_safe_softmax")(_softmax_rule(softmax_or_zeros))
log_softmax = aten("log_softmax.int _log_softmax special_log_softmax")(_softmax_rule(reduction.log_softmax))


def _total(x: Tensor, dim: int) -> Tensor:
    return reduction.sum_(x, axes=(axis_of(x, dim),), keepdims=True) if x.ndim else x


@aten("_softmax_backward_data")
def softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: DType) -> Tensor:
    return cast(output * (grad_output - _total(grad_output * output, dim)), input_dtype)


@aten("_log_softmax_backward_data")
def log_softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: DType) -> Tensor:
    return cast(grad_output - loops.exp(output) * _total(grad_output, dim), input_dtype)


def _gradient_at_nan(arguments: Arguments, results: Values) -> Undefined:
    """A kernel's vector code and its scalar code put NaN on different sides of a comparison."""
    return Undefined("the gradient at NaN", [is_nan(arguments.get("x", arguments.get("self_or_result")))])


_AT_NAN = undefined_by(_gradient_at_nan)


@aten("threshold_backward")
def threshold_backward(grad_output: Tensor, x: Tensor, threshold: Scalar) -> Tensor:
    return pointwise(lambda grad, a: Select(a <= converted(threshold, a.dtype), 0, grad), (grad_output, x))


@aten("hardtanh_backward", _AT_NAN)
def hardtanh_backward(grad_output: Tensor, x: Tensor, min_val: Scalar, max_val: Scalar) -> Tensor:
    return floating(lambda grad, a: Select((a <= min_val) | (a >= max_val), 0, grad), grad_output, x)


@aten("leaky_relu_backward", ignored=["self_is_result"])
def leaky_relu_backward(grad_output: Tensor, x: Tensor, negative_slope: Scalar) -> Tensor:
    return floating(lambda grad, a: Select(a > 0, grad, grad * negative_slope), grad_output, x)


@aten("_prelu_kernel_backward")
def prelu_backward(grad_output: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return (
        floating(lambda grad, a, slope: Select(a > 0, grad, grad * slope), grad_output, x, weight),
        floating(lambda grad, a, _: Select(a > 0, 0, grad * a), grad_output, x, weight),
    )


@aten("elu_backward", _AT_NAN)
def elu_backward(
    grad_output: Tensor, alpha: Scalar, scale: Scalar, input_scale: Scalar, is_result: bool, self_or_result: Tensor
) -> Tensor:
    def element(grad: Expr, a: Expr) -> Expr:
        below = a + alpha * scale if is_result else alpha * scale * loops.exp(a * input_scale)
        return Select(a <= 0, grad * input_scale * below, grad * scale)

    return floating(element, grad_output, self_or_result)


@aten("gelu_backward")
def gelu_backward(grad_output: Tensor, x: Tensor, approximate: Approximation = "none") -> Tensor:
    def slope(a: Expr) -> Expr:
        if approximate == "none":
            return 0.5 * (1 + loops.erf(a * math.sqrt(0.5))) + a * (loops.exp(-0.5 * a * a) / math.sqrt(2 * math.pi))
        scale = math.sqrt(2 / math.pi)
        tanh = loops.tanh(scale * (a + 0.044715 * (a * a * a)))
        return 0.5 * (1 + tanh) + 0.5 * a * (1 - tanh * tanh) * (scale * (1 + 3 * 0.044715 * (a * a)))

    return floating(lambda grad, a: grad * slope(a), grad_output, x)


@aten("silu_backward")
def silu_backward(grad_output: Tensor, x: Tensor) -> Tensor:
    return floating(lambda grad, a: grad * loops.sigmoid(a) * (1 + a * (1 - loops.sigmoid(a))), grad_output, x)


@aten("mish_backward")
def mish_backward(grad_output: Tensor, x: Tensor) -> Tensor:
    def element(grad: Expr, a: Expr) -> Expr:
        tanh = loops.tanh(activations.softplus(a))
        return grad * (tanh + a * loops.sigmoid(a) * (1 - tanh * tanh))

    return floating(element, grad_output, x)


@aten("hardsigmoid_backward", _AT_NAN)
def hardsigmoid_backward(grad_output: Tensor, x: Tensor) -> Tensor:
    return floating(lambda grad, a: Select(abs(a) < 3, grad / 6, 0), grad_output, x)


@aten("hardswish_backward", _AT_NAN)
def hardswish_backward(grad_output: Tensor, x: Tensor) -> Tensor:
    return floating(lambda grad, a: Select(a <= -3, 0, Select(a < 3, grad * (a / 3 + 0.5), grad)), grad_output, x)


@aten("softplus_backward")
def softplus_backward(grad_output: Tensor, x: Tensor, beta: Scalar, threshold: Scalar) -> Tensor:
    return floating(lambda grad, a: Select(a * beta > threshold, grad, grad * loops.sigmoid(a * beta)), grad_output, x)


@aten("log_sigmoid_backward", ignored=["buffer"])
def log_sigmoid_backward(grad_output: Tensor, x: Tensor) -> Tensor:
    return floating(lambda grad, a: grad * loops.sigmoid(-a), grad_output, x)


@aten("hardshrink_backward", _AT_NAN)
def hardshrink_backward(grad_out: Tensor, x: Tensor, lambd: Scalar) -> Tensor:
    return floating(lambda grad, a, limit: Select(abs(a) <= limit, 0, grad), grad_out, x, lambd)


@aten("softshrink_backward", _AT_NAN)
def softshrink_backward(grad_output: Tensor, x: Tensor, lambd: Scalar) -> Tensor:
    return hardshrink_backward(grad_output, x, lambd)


@aten("sigmoid_backward")
def sigmoid_backward(grad_output: Tensor, output: Tensor) -> Tensor:
    return floating(lambda grad, y: grad * (1 - y) * y, grad_output, output)


@aten("tanh_backward")
def tanh_backward(grad_output: Tensor, output: Tensor) -> Tensor:
    return floating(lambda grad, y: grad * (1 - y * y), grad_output, output)


@aten("logit_backward")
def logit_backward(grad_output: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    low, outside = (0.0, math.nan) if eps is None or eps < 0 else (eps, 0.0)
    return floating(lambda grad, a: Select((a < low) | (a > 1 - low), outside, grad / (a * (1 - a))), grad_output, x)


@aten("glu_backward")
def glu_backward(grad_output: Tensor, x: Tensor, dim: int) -> Tensor:
    value, gate = _halves(x, dim)
    share = loops.sigmoid(gate)
    parts = (grad_output * share, grad_output * value * share * (1 - share))
    return cast(shapes.concatenate(*parts, axis=dim), x.dtype)
