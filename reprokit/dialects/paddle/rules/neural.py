"""Convolution, pooling, normalisation and interpolation."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.paddle.rules.common import Integers, integer_list, paddle_op
from reprokit.errors import ProgramError
from reprokit.ir.graph import Op
from reprokit.ir.types import ShapeError
from reprokit.loops import Cast, Tensor
from reprokit.ops import contraction, pooling, reduction, resampling, shapes, windows
from reprokit.ops.lowering import current, value_of
from reprokit.ops.pooling import Window
from reprokit.ops.reduction import along_axis
from reprokit.ops.rules import Floats, Ints, wide
from reprokit.ops.traits import Traits, Undefined, Values
from reprokit.ops.undefined import SELECTION, nan_selected

Algorithm = Literal["EXPLICIT", "SAME", "VALID"]
_RANKS = {"2d": 4, "3d": 5, ".linear_": 3, ".bilinear_": 4, ".bicubic_": 4, ".trilinear_": 5}


def _channel_axis(data_format: str) -> int:
    return -1 if data_format.endswith("C") and len(data_format) > 2 else 1


def _channels_first(x: Tensor, channel_axis: int) -> Tensor:
    """One rule serves ops of several ranks, but Paddle holds each op to the rank in its name."""
    kind = current().op.kind
    rank = next((rank for part, rank in _RANKS.items() if part in kind), x.ndim)
    if x.ndim != rank:
        raise ShapeError(f"It needs an operand of rank {rank}, not {x!r}.")
    return shapes.move_axis(x, channel_axis, 1)


def _padding(space: Ints, kernel: Sequence[int], strides: Ints, paddings: Ints, algorithm: str) -> tuple[Ints, Ints]:
    """`paddings` has one amount for each axis, or one for each side of each."""
    if algorithm == "SAME":
        before, after = pooling.same_padding(space, kernel, strides, ())
        return tuple(before), tuple(after)
    amounts = (0,) * len(space) if algorithm == "VALID" else paddings
    return (amounts, amounts) if len(amounts) == len(space) else (amounts[::2], amounts[1::2])


@paddle_op("conv2d", "conv3d", "depthwise_conv2d")
def conv(
    x: Tensor,
    weights: Tensor,
    *,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    groups: int = 1,
    padding_algorithm: Algorithm = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    x = _channels_first(wide(x), _channel_axis(data_format))
    before, after = _padding(x.shape[2:], weights.shape[2:], strides, paddings, padding_algorithm)
    dilations = () if padding_algorithm == "SAME" else dilations
    y = contraction.conv(
        x, wide(weights), strides=strides, before=before, after=after, dilations=dilations, groups=groups
    )
    return shapes.move_axis(y, 1, _channel_axis(data_format))


@paddle_op("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    size: Integers = None,
    *,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    groups: int = 1,
    output_padding: Ints = (),
    output_size: Ints = (),
    padding_algorithm: Algorithm = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    x = _channels_first(wide(x), _channel_axis(data_format))
    space, kernel = x.shape[2:], weights.shape[2:]
    before, after = _padding(space, kernel, strides, paddings, padding_algorithm)
    dilations = (1,) * len(space) if padding_algorithm == "SAME" else dilations
    whole = contraction.transposed_extents(space, kernel, strides, dilations, output_padding)
    output = integer_list(size, output_size) or [
        full - low - high for full, low, high in zip(whole, before, after, strict=True)
    ]
    y = contraction.conv_transpose(x, wide(weights), strides, before, output, dilations, groups)
    return shapes.move_axis(y, 1, _channel_axis(data_format))


def _nan_in_max_pool(op: Op, operands: Values, results: Values) -> Undefined | None:
    return nan_selected(op, operands, results) if op.attributes.get("pooling_type") == "max" else None


@paddle_op("pool2d", "pool3d", traits=Traits(undefined=_nan_in_max_pool))
def pool(
    x: Tensor,
    size: Integers = None,
    *,
    pooling_type: Literal["max", "avg"],
    strides: Ints,
    paddings: Ints,
    kernel_size: Ints = (),
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: Algorithm = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    x = _channels_first(wide(x), _channel_axis(data_format))
    space, kernel = x.shape[2:], integer_list(size, kernel_size)
    if adaptive or global_pooling:
        adaptive_pool = windows.adaptive_max_pool if pooling_type == "max" else windows.adaptive_average_pool
        y = adaptive_pool(x, (1,) * len(space) if global_pooling else kernel)
    else:
        before, after = _padding(space, kernel, strides, paddings, padding_algorithm)
        # Unlike ONNX, Paddle keeps a last window that starts in the padding.
        reach = [high + (stride - 1) * ceil_mode for high, stride in zip(after, strides, strict=True)]
        window = Window.of(space, kernel, strides, before, reach)
        if pooling_type == "max":
            y = pooling.pool(x, window, loops.max, float(np.finfo(np.float32).min))
        else:
            # When it counts padding, Paddle assumes as much padding after the data as before it.
            y = pooling.average_pool(x, dataclasses.replace(window, after=before), not exclusive)
    return shapes.move_axis(y, 1, _channel_axis(data_format))


@paddle_op("max_pool2d_with_index", "max_pool3d_with_index", traits=SELECTION)
def max_pool_with_index(
    x: Tensor,
    *,
    kernel_size: Ints,
    strides: Ints,
    paddings: Ints,
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
) -> Tensor:
    """Paddle uses this op for all adaptive max pooling. The indices, its second result, are not computed."""
    return pool(
        x, pooling_type="max", strides=strides, paddings=paddings, kernel_size=kernel_size,
        ceil_mode=ceil_mode, global_pooling=global_pooling, adaptive=adaptive,
    )  # fmt: skip


def _scaled(x: Tensor, scale: Tensor | None, bias: Tensor | None, shaped: Callable[[Tensor], Tensor]) -> Tensor:
    x = x if scale is None else x * Cast(x.dtype, shaped(scale))
    return x if bias is None else x + Cast(x.dtype, shaped(bias))


@paddle_op("batch_norm", ignored=["momentum"])
def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float,
    is_test: bool = False,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    data_format: str = "NCHW",
    data_layout: str = "NCHW",
) -> Tensor:
    data, axis = wide(x), min(_channel_axis(data_format), _channel_axis(data_layout))

    def shaped(parameter: Tensor) -> Tensor:
        return along_axis(Cast(data.dtype, parameter), axis, x)

    if use_global_stats or (is_test and not trainable_statistics):
        factor, shift = 1 if scale is None else shaped(scale), 0 if bias is None else shaped(bias)
        return reduction.normalize(data, shaped(mean), shaped(variance), epsilon, factor, shift)
    others = [other for other in range(x.ndim) if other != axis % x.ndim]
    return _scaled(reduction.standardize(data, others, epsilon)[0], scale, bias, shaped)


@paddle_op("layer_norm")
def layer_norm(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float, begin_norm_axis: int
) -> Tensor:
    standard = reduction.standardize(x, range(begin_norm_axis, x.ndim), epsilon)[0]
    return _scaled(standard, scale, bias, lambda parameter: shapes.reshape(parameter, x.shape[begin_norm_axis:]))


@paddle_op("group_norm")
def group_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float,
    groups: int,
    data_format: str = "NCHW",
) -> Tensor:
    axis = _channel_axis(data_format)
    standard = shapes.move_axis(reduction.standardize_groups(shapes.move_axis(x, axis, 1), groups, epsilon), 1, axis)
    return _scaled(standard, scale, bias, lambda parameter: along_axis(parameter, axis, x))


@paddle_op("instance_norm")
def instance_norm(x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float) -> Tensor:
    standard = reduction.standardize(x, range(2, x.ndim), epsilon)[0]
    return _scaled(standard, scale, bias, lambda parameter: along_axis(parameter, 1, x))


def _source_positions(
    method: str, extent: int, count: int, factor: float, align_corners: bool, align_mode: int
) -> np.ndarray:
    """In float32, as Paddle's kernels work them out: near a whole number, rounding decides which element is taken."""
    steps = np.arange(count, dtype=np.float32)
    # An output of extent 1 reads position 0, except in the linear and trilinear kernels.
    if count == 1 and (align_corners or method not in ("linear", "trilinear")):
        ratio = np.float32(0)
    elif align_corners:
        ratio = np.float32((extent - 1) / (count - 1))
    else:
        ratio = np.float32(1 / factor if factor > 0 else extent / count)
    if method == "nearest":
        return np.floor((ratio * steps).astype(np.float64) + 0.5 * align_corners)
    is_centred = not align_corners and (method == "bicubic" or align_mode == 0)
    return (ratio * (steps + np.float32(0.5)) - np.float32(0.5) if is_centred else ratio * steps).astype(np.float64)


def _scale_factors(operand: Tensor | None, attribute: Floats) -> list[float]:
    return list(map(float, attribute if operand is None else value_of(operand).reshape(-1)))


@paddle_op("nearest_interp", "linear_interp", "bilinear_interp", "trilinear_interp", "bicubic_interp")
def interpolate(
    x: Tensor,
    size: Tensor | None = None,
    sizes: Integers = None,
    factors: Tensor | None = None,
    *,
    interp_method: Literal["nearest", "linear", "bilinear", "trilinear", "bicubic"],
    align_corners: bool,
    align_mode: int = 1,
    out_d: int = -1,
    out_h: int = -1,
    out_w: int = -1,
    scale: Floats = (),
    data_format: str = "NCHW",
    data_layout: str = "NCHW",
) -> Tensor:
    channels, rank = min(_channel_axis(data_format), _channel_axis(data_layout)), x.ndim - 2
    x = _channels_first(x, channels)
    given = [] if sizes is not None else _scale_factors(factors, scale)
    # A factor of 0 says that the size decides.
    given = given * rank if len(given) == 1 else given or [0.0] * rank
    scaled = [int(np.float32(extent * factor)) for extent, factor in zip(x.shape[2:], given, strict=True)]
    counts = integer_list(sizes) or integer_list(size) or (scaled if min(given) > 0 else (out_d, out_h, out_w)[-rank:])
    if min(counts) < 1:
        raise ProgramError("It needs positive sizes or scales.")
    if tuple(counts) != x.shape[2:]:
        for axis, (count, factor) in enumerate(zip(counts, given, strict=True), start=2):
            positions = _source_positions(interp_method, x.shape[axis], count, factor, align_corners, align_mode)
            if interp_method == "nearest":
                x = resampling.pick(x, axis, positions)
            else:
                x = resampling.interpolate(x, axis, positions, -0.75 if interp_method == "bicubic" else None)
    return shapes.move_axis(x, 1, channels)


@paddle_op("grid_sample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: bool = True,
    mode: Literal["bilinear", "nearest"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    return resampling.grid_sample(wide(x), wide(grid), mode.removeprefix("bi"), padding_mode, align_corners)
