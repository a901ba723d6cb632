"""Convolutions and their gradients."""

import math
from typing import Any

from reprokit import loops
from reprokit.dialects.torch.rules import views
from reprokit.dialects.torch.rules.axes import PerAxis, batched, batched_like, per_axis
from reprokit.dialects.torch.rules.narrow_steps import with_narrow_steps
from reprokit.dialects.torch.rules.promotion import cast
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.traits import Arguments, fitted_by
from reprokit.errors import UnsupportedError
from reprokit.ir.graph import Op
from reprokit.ir.types import ShapeError
from reprokit.loops import Expr, Tensor, Var, compute
from reprokit.ops import contraction, pooling, reduction, shapes
from reprokit.ops.rules import wide


def _fit_groups(op: Op, arguments: Arguments) -> Arguments:
    weight = arguments.get("weight")
    return {} if weight is None else {"groups": math.gcd(op.attributes.get("groups", 1), len(weight))}


_GROUPED = fitted_by(_fit_groups)


def _spread(x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    """A transposed convolution. The kernels for the CPU add the overlapping windows in the narrow type."""

    def size() -> Tensor:
        energy = contraction.conv_transpose(x * x, weight * weight, *geometry)
        return loops.sqrt(energy * math.sqrt(math.prod(weight.shape[2:])))

    return with_narrow_steps(contraction.conv_transpose(x, wide(weight), *geometry), weight.dtype, size)


@aten("convolution _convolution", _GROUPED, ignored=["benchmark", "deterministic", "cudnn_enabled", "allow_tf32"])
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    transposed: bool,
    output_padding: PerAxis,
    groups: int,
) -> Tensor:
    rank, kernel = weight.ndim - 2, weight.shape[2:]
    data, strides, dilations = wide(batched(x, rank)), per_axis(stride, rank), per_axis(dilation, rank)
    if padding == "same":
        before, after = map(tuple, pooling.same_padding(data.shape[2:], kernel, strides, dilations))
    elif isinstance(padding, str) and padding != "valid":
        raise UnsupportedError(f"The padding {padding!r} is not supported.")
    else:
        before = after = per_axis(0 if isinstance(padding, str) else padding, rank)
    if transposed:
        whole = contraction.transposed_extents(
            data.shape[2:], kernel, strides, dilations, per_axis(output_padding, rank)
        )
        output = [extent - 2 * low for extent, low in zip(whole, before, strict=True)]
        y = _spread(data, weight, strides, before, output, dilations, groups)
    else:
        y = contraction.conv(
            data, wide(weight), strides=strides, before=before, after=after, dilations=dilations, groups=groups
        )
    if not all(y.shape[2:]) and all(data.shape[2:]):
        raise ShapeError(f"The kernel {weight!r} is larger than the padded input {x!r}.")
    if bias is not None:
        y = with_narrow_steps(y, x.dtype) + reduction.along_axis(bias, 1, y)
    return batched_like(cast(y, x.dtype), x, rank)


@aten("conv{1,2,3}d.{default,padding}", _GROUPED)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    return convolution(x, weight, bias, stride, padding, dilation, False, 0, groups)


@aten("conv_transpose1d conv_transpose{2,3}d.input", _GROUPED)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    return convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)


def _weight_gradient(x: Tensor, grad: Tensor, window: pooling.Window, groups: int) -> Tensor:
    """For a plain convolution of `x` over `window`. It contracts over the batch and the output's positions."""
    padded = shapes.pad(x, before=(0, 0, *window.before), after=(0, 0, *window.after))
    filters, channels = grad.shape[1] // groups, x.shape[1] // groups

    def element(filter_: Var, channel: Var, *tap: Var) -> Expr:
        batch, *position = (loops.reduce_axis(extent) for extent in (grad.shape[0], *grad.shape[2:]))
        value = padded[[batch, filter_ // filters * channels + channel, *window.padded_index(position, tap)]]
        return loops.contract(grad[[batch, filter_, *position]], value, [batch, *position])

    return compute((grad.shape[1], channels, *window.kernel), element)


@aten("convolution_backward", ignored=["bias_sizes", "output_padding", "output_mask"])
def convolution_backward(
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    transposed: bool,
    groups: int,
) -> tuple[Tensor, Tensor, Tensor]:
    rank, grad, data = weight.ndim - 2, wide(grad_output), wide(x)
    strides, sides, dilations = (per_axis(value, rank) for value in (stride, padding, dilation))
    if transposed:
        by_input = conv(grad, wide(weight), None, strides, sides, dilations, groups)
        for axis in range(2, x.ndim):
            by_input = views.narrow(by_input, axis, 0, x.shape[axis])
    else:
        by_input = _spread(grad, weight, strides, sides, x.shape[2:], dilations, groups)
    large, small = (grad, data) if transposed else (data, grad)
    window = pooling.Window.of(large.shape[2:], weight.shape[2:], strides, sides, sides, dilations)
    if any(count < extent for count, extent in zip(window.output, small.shape[2:], strict=True)):
        raise ShapeError(f"The gradient {grad_output!r} does not fit the input {x!r}.")
    by_bias = reduction.sum_(grad, axes=(0, *range(2, grad.ndim)))
    by_weight = _weight_gradient(large, small, window, groups)
    return cast(by_input, x.dtype), cast(by_weight, weight.dtype), cast(by_bias, weight.dtype)
