"""Convolution, pooling and normalisation."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from reprokit import loops
from reprokit.dialects.onnx.nodes import element_type
from reprokit.dialects.onnx.rules.common import listed, onnx_op, opset
from reprokit.ir.graph import Op
from reprokit.ir.types import ShapeError
from reprokit.loops import Cast, Select, Tensor, compute
from reprokit.ops import contraction, indexing, pooling, reduction, shapes, windows
from reprokit.ops.lowering import current
from reprokit.ops.pooling import Window
from reprokit.ops.reduction import along_axis
from reprokit.ops.rules import Ints, normalize_axis, wide
from reprokit.ops.traits import Traits, Undefined, Values
from reprokit.ops.undefined import SELECTION, undefined_scatter

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
EPSILON = 9.999999747378752e-06


def window_of(
    x: Tensor, kernel: Sequence[int], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints, ceil_mode: int = 0
) -> Window:
    space = x.shape[2:]
    if auto_pad.startswith("SAME"):
        before, after = pooling.same_padding(space, kernel, strides, dilations, extra_before=auto_pad == "SAME_LOWER")
        return Window.of(space, kernel, strides, before, after, dilations)
    pads = () if auto_pad == "VALID" else pads
    return Window.of(space, kernel, strides, pads[: len(space)], pads[len(space) :], dilations, bool(ceil_mode))


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + along_axis(bias, 1, y)


def _kernel_of(weights: Tensor, declared: Ints) -> Ints:
    if declared and declared != weights.shape[2:]:
        raise ShapeError(f"Its kernel_shape {list(declared)} is not that of its weights {weights!r}.")
    return weights.shape[2:]


def convolution_traits(weights_position: int) -> Traits:
    def fitted(op: Op, operands: Values) -> Op:
        if (weights := operands[weights_position]) is None:
            return op
        attributes = dict(op.attributes)
        if "kernel_shape" in attributes:
            attributes["kernel_shape"] = weights.shape[2:]
        if attributes.get("group", 1) > 1:
            attributes["group"] = math.gcd(attributes["group"], len(weights))
        return op._replace(attributes=attributes)

    return Traits(fitted_to_operands=fitted)


@onnx_op("Conv", traits=convolution_traits(1))
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = window_of(x, _kernel_of(weights, kernel_shape), auto_pad, pads, strides, dilations)
    sides = {"before": tuple(window.before), "after": tuple(window.after)}
    return _with_bias(
        contraction.conv(wide(x), wide(weights), strides=strides, dilations=dilations, groups=group, **sides), bias
    )


@onnx_op("ConvTranspose", traits=convolution_traits(1))
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    space = x.shape[2:]
    rank = len(space)
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    whole = contraction.transposed_extents(space, _kernel_of(weights, kernel_shape), strides, dilations, output_padding)
    if output_shape or auto_pad.startswith("SAME"):
        output = list(output_shape[-rank:]) or [extent * stride for extent, stride in zip(space, strides, strict=True)]
        before = [
            (max(full - wanted, 0) + (auto_pad != "SAME_UPPER")) // 2
            for full, wanted in zip(whole, output, strict=True)
        ]
    else:
        pads = pads if pads and auto_pad != "VALID" else (0,) * 2 * rank
        before = list(pads[:rank])
        output = [full - low - high for full, low, high in zip(whole, before, pads[rank:], strict=True)]
    return _with_bias(
        contraction.conv_transpose(wide(x), wide(weights), strides, before, output, dilations, group), bias
    )


@onnx_op("MaxPool", traits=SELECTION)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> tuple[Tensor, ...]:
    window = window_of(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    values = pooling.max_pool(x, window)
    if len(current().op.results) < 2:
        return (values,)
    order = slice(None, None, -1 if storage_order else 1)

    def position(n: Any, c: Any, *at: Any) -> Any:
        found = windows.position_of_maximum(x, values, window, (n, c), at)
        return (n * x.shape[1] + c) * math.prod(window.space) + shapes.linear_index(found[order], window.space[order])

    return values, compute(values.shape, position)


@onnx_op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = window_of(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return pooling.average_pool(x, window, bool(count_include_pad))


@onnx_op("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = window_of(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return pooling.pool(abs(x) ** p, window, loops.sum, 0) ** (1 / p)


def _space(x: Tensor) -> Ints:
    return tuple(range(2, x.ndim))


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return reduction.mean(x, axes=_space(x), keepdims=True)


@onnx_op("GlobalMaxPool", traits=SELECTION)
def global_max_pool(x: Tensor) -> Tensor:
    return reduction.max_(x, axes=_space(x), keepdims=True)


@onnx_op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return reduction.sum_(abs(x) ** p, axes=_space(x), keepdims=True) ** (1 / p)


def _repeated_indices(op: Op, operands: Values, results: Values) -> Undefined:
    flat, (values, indices) = results[0].reshape(-1), (x.reshape(-1) for x in operands[:2])
    found = undefined_scatter(
        [flat, indices, values], [flat], "none", lambda x, at, new, how: indexing.scatter_along_axis(x, at, new, 0, how)
    )
    assert found is not None and found.masks is not None
    return found._replace(masks=[found.masks[0].reshape(results[0].shape)])


@onnx_op("MaxUnpool", traits=Traits(undefined=_repeated_indices))
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank = x.ndim - 2
    whole = contraction.transposed_extents(x.shape[2:], kernel_shape, strides or (1,) * rank, (1,) * rank, ())
    pads = pads or (0,) * 2 * rank
    shape = listed(output_shape, None) or (
        *x.shape[:2],
        *(full - pads[axis] - pads[rank + axis] for axis, full in enumerate(whole)),
    )
    zeros = shapes.full((math.prod(shape),), 0, x.dtype)
    return shapes.reshape(
        indexing.scatter_along_axis(zeros, shapes.reshape(indices, (-1,)), shapes.reshape(x, (-1,)), 0, "none"), shape
    )


@onnx_op("BatchNormalization", rounds=False)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = EPSILON,
    momentum: float = 0.8999999761581421,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    data = wide(x)
    parameters = [Cast(data.dtype, p) for p in (scale, bias, mean, variance)]
    statistics = []
    if training_mode or (opset() < 14 and len(current().op.results) > 1):
        axes = (0, *_space(x)) if spatial else (0,)
        centred = data - reduction.mean(data, axes=axes, keepdims=True)
        measured = [reduction.mean(data, axes=axes), reduction.mean(centred * centred, axes=axes)]
        statistics = [
            Cast(mean.dtype, old * momentum + new * (1 - momentum))
            for old, new in zip(parameters[2:], measured, strict=True)
        ]
        parameters[2:] = measured
    factor, shift, centre, spread = (along_axis(p, 1, data) if spatial else p for p in parameters)
    return Cast(x.dtype, reduction.normalize(data, centre, spread, epsilon, factor, shift)), *statistics


@onnx_op("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = EPSILON) -> Tensor:
    return reduction.standardize(x, _space(x), epsilon)[0] * along_axis(scale, 1, x) + along_axis(bias, 1, x)


@onnx_op("GroupNormalization", ignored=["stash_type"])
def group_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = EPSILON) -> Tensor:
    # Until opset 21 there was one scale for each group, not for each channel.
    repeats = x.shape[1] // num_groups if opset() < 21 else 1

    def by_channel(parameter: Tensor) -> Tensor:
        return along_axis(compute((parameter.size * repeats,), lambda channel: parameter[channel // repeats]), 1, x)

    return reduction.standardize_groups(x, num_groups, epsilon) * by_channel(scale) + by_channel(bias)


@onnx_op("LayerNormalization", rounds=False)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    standard, centre, reciprocal = reduction.standardize(x, range(normalize_axis(axis, x.ndim), x.ndim), epsilon)
    y = standard * scale if bias is None else standard * scale + bias
    return Cast(x.dtype, y), Cast(element_type(stash_type), centre), Cast(element_type(stash_type), reciprocal)


@onnx_op("RMSNormalization", rounds=False, ignored=["stash_type"])
def rms_normalization(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = EPSILON) -> Tensor:
    square = reduction.mean(x * x, axes=tuple(range(normalize_axis(axis, x.ndim), x.ndim)), keepdims=True)
    return Cast(scale.dtype, x * (1 / loops.sqrt(square + epsilon)) * Cast(square.dtype, scale))


@onnx_op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = reduction.sum_(abs(x) ** p, axes=(axis,), keepdims=True) ** (1 / p)
    return Select(loops.equal(norm, 0), 0, x / norm)


@onnx_op("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 9.999999747378752e-05, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    def energy(n: Any, c: Any, *at: Any) -> Any:
        k = loops.reduce_axis(size)
        channel = c + k - (size - 1) // 2
        return loops.sum(Select(shapes.is_inside([channel], x.shape[1:2]), x[[n, channel, *at]] ** 2, 0), k)

    return x / (bias + alpha / size * compute(x.shape, energy)) ** beta
