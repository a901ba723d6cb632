"""Resize, Upsample and GridSample."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.onnx.rules.common import onnx_op, opset
from reprokit.errors import ProgramError
from reprokit.loops import Cast, Constant, Select, Tensor
from reprokit.ops import resampling
from reprokit.ops.lowering import integers, value_of
from reprokit.ops.reduction import along_axis
from reprokit.ops.rules import Floats, Ints, normalize_axis, wide

Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _positions(mode: str, extent: int, count: int, scale: float, region: tuple[float, float]) -> np.ndarray:
    """Where in the input each output element lies."""
    steps, length = np.arange(count, dtype=np.float64), scale * extent
    match mode:
        case "asymmetric":
            return steps / scale
        case "tf_half_pixel_for_nn":
            return (steps + 0.5) / scale
        case "align_corners":
            return steps * (extent - 1) / (count - 1) if count > 1 else steps
        case "tf_crop_and_resize":
            start, end = region
            if count > 1:
                along = steps * (end - start) * (extent - 1) / (count - 1)
            else:
                along = steps + (end - start) * (extent - 1) / 2
            return along + start * (extent - 1)
        case "pytorch_half_pixel" if count == 1:
            return steps
    offset = extent / 2 * (1 - count / length) if mode == "half_pixel_symmetric" and length else 0
    return offset + (steps + 0.5) / scale - 0.5


def _given(operand: Tensor | None) -> list[float]:
    return [] if operand is None or not operand.size else value_of(operand).astype(np.float64).tolist()


def _counts_and_factors(
    extents: list[int], regions: list[tuple[float, float]], scales: list[float], sizes: list[int], policy: str
) -> tuple[list[int], list[float]]:
    """Each axis's new extent and its scale, from whichever of the two is given."""
    if bool(scales) == bool(sizes) or min(scales, default=1) <= 0:
        raise ProgramError("It needs either positive scales or sizes.")
    if scales:
        spans = [extent * (end - start) for extent, (start, end) in zip(extents, regions, strict=True)]
        return [int(np.float32(span * scale)) for span, scale in zip(spans, scales, strict=True)], scales
    factors = [size / extent if extent else 1.0 for size, extent in zip(sizes, extents, strict=True)]
    if policy == "stretch":
        return sizes, factors
    common = min(factors) if policy == "not_larger" else max(factors)
    return [math.floor(common * extent + 0.5) for extent in extents], [common] * len(extents)


@onnx_op("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Tensor:
    transformation: str = coordinate_transformation_mode
    if opset() < 11:
        roi, scales, transformation, nearest_mode = None, roi, "asymmetric", "floor"
    resized = [normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    extents = [x.shape[axis] for axis in resized]
    is_cropped = transformation == "tf_crop_and_resize"
    corners = (is_cropped and _given(roi)) or [0.0] * len(resized) + [1.0] * len(resized)
    regions = list(zip(corners[: len(resized)], corners[len(resized) :], strict=True))
    wanted = [] if sizes is None else integers(sizes)
    counts, factors = _counts_and_factors(extents, regions, _given(scales), wanted, keep_aspect_ratio_policy)
    result, outside = x, []
    for axis, extent, count, factor, region in zip(resized, extents, counts, factors, regions, strict=True):
        positions = _positions(transformation, extent, count, factor, region)
        # Even where the transformation would shift it, an axis that keeps its scale and region is left alone.
        if count == extent and ((factor == 1 and region == (0, 1)) or np.array_equal(positions, np.arange(extent))):
            continue
        if mode == "nearest":
            # Scales are float32, so positions that should be whole or halfway are only that accurate.
            shift = 0.5 if transformation in _CENTRED else 0
            rounded = (positions + shift).astype(np.float32).astype(np.float64) - shift
            # Opset 10 names no rounding. Its own test case, and ONNX Runtime, round up when shrinking.
            rounding = "ceil" if opset() == 10 and factor < 1 else nearest_mode
            result = resampling.pick(result, axis, _NEAREST[rounding](rounded))
        else:
            stretch = 1 / factor if antialias and 0 < factor < 1 else 1
            result = resampling.interpolate(
                result, axis, positions, cubic_coeff_a if mode == "cubic" else None, stretch, bool(exclude_outside)
            )
        outside.append((axis, Constant((positions < 0) | (positions > extent - 1))))
    for axis, mask in outside if is_cropped else ():
        result = Select(along_axis(mask, axis, result), Cast(result.dtype, extrapolation_value), result)
    return result if x.dtype.is_float or result.dtype is x.dtype else Cast(x.dtype, loops.rint(result))


@onnx_op("Upsample")
def upsample(
    x: Tensor, given: Tensor | None = None, *, mode: Literal["nearest", "linear"] = "nearest", scales: Floats = ()
) -> Tensor:
    factors = Constant(np.array(scales, np.float32)) if given is None else given
    return resize(x, factors, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@onnx_op("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    data: Any = wide(x) if x.dtype.is_float else Cast(wide(grid).dtype, x)
    sampled = resampling.grid_sample(
        data, Cast(data.dtype, grid), mode.removeprefix("bi"), padding_mode, bool(align_corners)
    )
    return Cast(x.dtype, sampled)
