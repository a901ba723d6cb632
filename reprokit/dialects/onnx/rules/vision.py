"""Ops of detection models."""

import math
from typing import Any, Literal

from reprokit import loops
from reprokit.dialects.onnx.rules.common import onnx_op, opset
from reprokit.dialects.onnx.rules.neural import convolution_traits, window_of
from reprokit.ir.types import ShapeError, boolean, int64
from reprokit.loops import Cast, Select, Tensor, compute
from reprokit.loops.reductions import coordinates
from reprokit.ops import contraction, indexing, reduction, resampling, shapes, windows
from reprokit.ops.greedy import select_greedily
from reprokit.ops.lowering import integers
from reprokit.ops.pooling import Window
from reprokit.ops.rules import Ints, only, wide


@onnx_op("Col2Im")
def col2im(
    x: Tensor, image_shape: Tensor, block_shape: Tensor, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Tensor:
    space, block = tuple(integers(image_shape)), tuple(integers(block_shape))
    window = Window.of(space, block, strides, pads[: len(space)], pads[len(space) :], dilations)
    columns = shapes.reshape(x, (x.shape[0], x.shape[1] // math.prod(block), *block, *window.output))
    return windows.overlap_add(columns, window)


@onnx_op("DeformConv", traits=convolution_traits(1))
def deform_conv(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = window_of(x, kernel_shape or weights.shape[2:], "NOTSET", pads, strides, dilations)
    (batch, channels), taps, data = x.shape[:2], math.prod(window.kernel), wide(x)
    moves = shapes.reshape(wide(offsets), (batch, offset_group, taps, len(window.space), *window.output))
    gains = None if mask is None else shapes.reshape(mask, (batch, offset_group, taps, *window.output))

    def column(n: Any, c: Any, tap: Any, *at: Any) -> Any:
        tap_index = [n, c // (channels // offset_group), tap]
        usual = window.index(at, coordinates(tap, window.kernel))
        position = [Cast(data.dtype, p) + moves[[*tap_index, axis, *at]] for axis, p in enumerate(usual)]
        value = resampling.sample(
            lambda index: Select(shapes.is_inside(index, window.space), data[[n, c, *index]], 0), position
        )
        return value if gains is None else value * gains[[*tap_index, *at]]

    columns = shapes.reshape(
        compute((batch, channels, taps, *window.output), column), (batch, channels * taps, *window.output)
    )
    y = contraction.conv(
        columns, shapes.reshape(wide(weights), (weights.shape[0], -1, *[1] * len(window.space))), groups=group
    )
    return y if bias is None else y + reduction.along_axis(bias, 1, y)


@onnx_op("RoiAlign")
def roi_align(
    x: Tensor,
    regions: Tensor,
    batches: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    data, space, bins = wide(x), x.shape[2:], (output_height, output_width)
    if regions.shape != (batches.size, 4):
        raise ShapeError(f"Its regions {regions!r} do not fit its batch indices {batches!r}.")
    is_centred = coordinate_transformation_mode == "half_pixel" and opset() >= 16
    image = indexing.checked_indices(batches, x.shape[:1], negative=False)
    corners = regions * spatial_scale - 0.5 * is_centred
    starts = [compute(batches.shape, lambda r, a=axis: corners[r, 1 - a]) for axis in range(2)]
    sizes = [compute(batches.shape, lambda r, a=axis: corners[r, 3 - a] - corners[r, 1 - a]) for axis in range(2)]
    steps = [(size if is_centred else loops.maximum(size, 1)) / count for size, count in zip(sizes, bins, strict=True)]
    counts = [
        shapes.full(batches.shape, sampling_ratio, data.dtype) if sampling_ratio > 0 else loops.ceil(step)
        for step in steps
    ]
    most = [
        sampling_ratio if sampling_ratio > 0 else max(integers(Cast(int64, reduction.max_(count)))[0], 1)
        for count in counts
    ]

    def element(r: Any, c: Any, *at: Any) -> Any:
        taps = [loops.reduce_axis(count) for count in most]
        is_used, position = loops.constant(True, boolean), []
        is_near = is_used
        for start, step, count, place, tap, extent in zip(starts, steps, counts, at, taps, space, strict=True):
            coordinate = (
                start[r] + Cast(data.dtype, place) * step[r] + (Cast(data.dtype, tap) + 0.5) * step[r] / count[r]
            )
            is_used &= Cast(data.dtype, tap) < count[r]
            is_near &= (coordinate >= -1) & (coordinate <= extent)
            position.append(loops.clip(coordinate, 0, extent - 1))
        # The standard's maximum is over the four weighted neighbours, not over interpolated values.
        terms = resampling.sample_terms(
            lambda index: data[[image[r], c, *map(loops.clip, index, (0, 0), (n - 1 for n in space))]], position
        )
        samples = counts[0][r] * counts[1][r]
        if mode == "avg":
            return loops.sum(Select(is_used & is_near, sum(terms[1:], terms[0]), 0), taps) / loops.maximum(samples, 1)
        best = loops.maximum(loops.maximum(*terms[:2]), loops.maximum(*terms[2:]))
        return Select(samples > 0, loops.max(Select(is_used, Select(is_near, best, 0), -math.inf), taps), 0)

    return compute((batches.size, x.shape[1], *bins), element)


@onnx_op("NonMaxSuppression", rounds=False)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    overlap: Tensor | None = None,
    least: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    batches, classes, count = scores.shape
    if boxes.shape != (batches, count, 4):
        raise ShapeError(f"Its boxes {boxes!r} do not fit its scores {scores!r}.")

    def edges(b: Any, box: Any, axis: int) -> tuple[Any, Any]:
        first, second = boxes[b, box, axis], boxes[b, box, axis + 2]
        if center_point_box:
            return first - second / 2, first + second / 2
        return loops.minimum(first, second), loops.maximum(first, second)

    def is_suppressed(b: Any, one: Any, other: Any) -> Any:
        sides = [(edges(b, one, axis), edges(b, other, axis)) for axis in range(2)]
        shared = math.prod(loops.maximum(loops.minimum(p[1], q[1]) - loops.maximum(p[0], q[0]), 0) for p, q in sides)
        union = sum(math.prod(pair[which][1] - pair[which][0] for pair in sides) for which in range(2)) - shared
        return (shared > 0) & (shared / union > (0 if overlap is None else only(overlap)))

    rows = shapes.reshape(scores, (batches * classes, count))
    owners, chosen = select_greedily(
        rows,
        lambda row, box: True if least is None else rows[row, box] > only(least),
        0 if limit is None else only(limit),
        lambda row, one, other: is_suppressed(row // classes, one, other),
    )
    return shapes.stack([owners // classes, owners % classes, chosen], 1)
