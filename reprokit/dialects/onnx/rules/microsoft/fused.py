"""Activations, and products with a scale, a transpose or an activation fused into them."""

from collections.abc import Callable
from typing import Any, Literal

from reprokit import loops
from reprokit.dialects.onnx.rules import elementwise
from reprokit.dialects.onnx.rules.microsoft.common import contrib_op, refuse_inputs, require_shape, with_bias
from reprokit.dialects.onnx.rules.neural import AutoPad, conv, convolution_traits
from reprokit.dialects.onnx.rules.reductions import gemm
from reprokit.ir.types import ShapeError
from reprokit.loops import Cast, Tensor
from reprokit.ops import activations, shapes
from reprokit.ops.contraction import matmul, swap_last_axes
from reprokit.ops.rules import Floats, Ints, wide

ConvActivation = Literal["", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "Clip", "HardSigmoid", "HardSwish"]
GemmActivation = Literal[
    "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu"
]
_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "": lambda x: x,
    "Relu": activations.relu,
    "Tanh": loops.tanh,
    "Sigmoid": loops.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "HardSwish": activations.hard_swish,
    "Clip": elementwise.clip,
    "LeakyRelu": elementwise.leaky_relu,
    "HardSigmoid": elementwise.hard_sigmoid,
    "Elu": elementwise.elu,
    "Selu": elementwise.selu,
    "ThresholdedRelu": elementwise.thresholded_relu,
}
_CONV_PARAMETERS = {"LeakyRelu": ("alpha",), "Clip": ("min", "max"), "HardSigmoid": ("alpha", "beta")}


@contrib_op("Gelu")
def gelu(x: Tensor) -> Tensor:
    return elementwise.gelu(x)


@contrib_op("BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return elementwise.gelu(with_bias(x, bias))


@contrib_op("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return elementwise.gelu(with_bias(x, bias), approximate="tanh")


@contrib_op("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.7020000219345093) -> Tensor:
    return activations.swish(x, alpha)


@contrib_op("ScaledSiLU")
def scaled_silu(x: Tensor, scale: Tensor | None = None, *, alpha: float = 1.0) -> Tensor:
    """Its definition rounds each step to the type of `x`."""
    scaled = Cast(x.dtype, wide(x) * (alpha if scale is None else wide(shapes.reshape(scale, ()))))
    return scaled * Cast(x.dtype, loops.sigmoid(scaled))


@contrib_op("GatedAdd")
def gated_add(x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None) -> Tensor:
    refuse_inputs(gate_weight=gate_weight)
    return x + Cast(x.dtype, require_shape("Y", y, x.shape) * require_shape("gate", gate, (*x.shape[:-1], 1)))


def _oriented(x: Tensor, is_transposed: int, has_batch_inside: int) -> Tensor:
    """With `has_batch_inside`, the batch axes lie between the matrix's two."""
    x = shapes.move_axis(x, 0, -2) if has_batch_inside else x
    return swap_last_axes(x) if is_transposed and x.ndim > 1 else x


@contrib_op("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    a: Tensor, b: Tensor, *,
    alpha: float = 1.0, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0,
) -> Tensor:  # fmt: skip
    product = matmul(_oriented(a, transA, transBatchA), _oriented(b, transB, transBatchB))
    return product if alpha == 1 else product * alpha


@contrib_op("FusedGemm")
def fused_gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *,
    activation: GemmActivation, activation_alpha: float | None = None, activation_beta: float | None = None,
    activation_gamma: float | None = None, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    product = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _ACTIVATIONS[activation](wide(product), **{name: x for name, x in parameters.items() if x is not None})


@contrib_op("FusedConv", traits=convolution_traits(1))
def fused_conv(
    x: Tensor, weights: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, *,
    activation: ConvActivation = "", activation_params: Floats = (), auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (), group: int = 1, kernel_shape: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Tensor:  # fmt: skip
    names = _CONV_PARAMETERS.get(activation, ())
    if names and len(names) != len(activation_params):
        raise ShapeError(f"Its activation_params must hold the {' and '.join(names)} of {activation}.")
    y = conv(
        x, weights, bias,
        auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    y = y if residual is None else y + require_shape("Z", residual, y.shape)
    return _ACTIVATIONS[activation](y, **dict(zip(names, map(float, activation_params), strict=False)))
