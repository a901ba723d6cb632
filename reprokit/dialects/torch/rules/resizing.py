"""Interpolation and sampling on a grid."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.torch.rules import views
from reprokit.dialects.torch.rules.creation import Size, eye, linspace
from reprokit.dialects.torch.rules.narrow_steps import added_up, with_narrow_steps
from reprokit.dialects.torch.rules.promotion import cast
from reprokit.dialects.torch.rules.rearranging import stack
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.traits import Arguments, undefined_by
from reprokit.errors import UnsupportedError
from reprokit.ir.types import ShapeError, float64
from reprokit.loops import Select, Tensor, compute
from reprokit.loops.approximations import approximate
from reprokit.ops import contraction, resampling, shapes
from reprokit.ops.rules import normalize_axis, replaced, wide
from reprokit.ops.traits import Undefined, Values

_LARGEST_SMALL_IMAGE, _FEWEST_VECTOR_CHANNELS = 128, 4
Scales = Sequence[float | None]
Resize = Callable[..., Tensor]
"""Takes a tensor, an `axis`, its new extent as `count`, the user's `scale` for it, and `align_corners`."""


def _step(extent: int, count: int, scale: float | None, kind: type[np.floating]) -> np.floating:
    """The distance in the input between two outputs. It is rounded as in the kernels, where that decides an index."""
    return kind(1 / scale) if scale else kind(extent) / kind(count)


def _nearest(x: Tensor, axis: int, count: int, scale: float | None, align_corners: bool) -> Tensor:
    steps = np.arange(count, dtype=np.float32)
    return resampling.pick(x, axis, np.floor(steps * _step(x.shape[axis], count, scale, np.float32)))


def _without_near_misses(space: Size, size: Size, scales: Scales) -> Scales:
    """Some kernels for `nearest` ignore the scale of an axis that keeps its extent or doubles it."""
    parts = zip(space, size, scales, strict=True)
    return [None if count in (extent, 2 * extent) else scale for extent, count, scale in parts]


def _is_small_image(size: Size) -> bool:
    """For these the CPU always takes such a kernel. For other results, it does if their channels lie innermost."""
    return len(size) == 2 and sum(size) <= _LARGEST_SMALL_IMAGE


def _depends_on_layout(arguments: Arguments, results: Values) -> str | None:
    x, size = arguments["x"], results[0].shape[2:]
    scales = arguments.get("scale_factors") or [arguments.get(f"scales_{axis}") for axis in "dhw"[-len(size) :]]
    if len(size) == 1 or _is_small_image(size) or x.shape[1] < _FEWEST_VECTOR_CHANNELS:
        return None
    parts = zip(x.shape[2:], size, scales, strict=True)
    is_near_miss = any(
        scale and count in (extent, 2 * extent) and count != extent * scale for extent, count, scale in parts
    )
    return "a scale that only some kernels apply" if is_near_miss else None


def _nearest_exact(x: Tensor, axis: int, count: int, scale: float | None, align_corners: bool) -> Tensor:
    centres = (np.arange(count) + 0.5) * float(_step(x.shape[axis], count, scale, np.float32))
    return resampling.pick(x, axis, np.floor(centres.astype(np.float32)))


def _smooth(cubic: float | None, antialias: bool = False) -> Resize:
    def resize(x: Tensor, axis: int, count: int, scale: float | None, align_corners: bool) -> Tensor:
        extent = x.shape[axis]
        kind: Any = np.float64 if x.dtype is float64 else np.float32
        if not x.dtype.is_float:
            raise UnsupportedError(f"Interpolating {x.dtype}, which is done in fixed point, is not supported.")
        if count == extent and (cubic is None or antialias):
            return x
        steps = np.arange(count, dtype=kind)
        step = (
            kind(extent - 1) / kind(max(count - 1, 1)) * (count > 1)
            if align_corners
            else _step(extent, count, scale, kind)
        )
        positions = steps * step if align_corners and not antialias else (steps + kind(0.5)) * step - kind(0.5)
        stretch = max(float(step), 1) if antialias else 1
        y = resampling.interpolate(x, axis, positions.astype(np.float64), cubic, stretch, antialias)
        # A position is itself rounded, so another order of the same steps shifts the weights by that much.
        near = resampling.interpolate(abs(x), axis, positions.astype(np.float64), None, 2 * stretch, True)
        return approximate(y, near * (4 * extent * float(np.finfo(kind).eps)))

    return resize


def transposed_map(grad: Tensor, axis: int, extent: int, forward: Callable[[Tensor], Tensor]) -> Tensor:
    """The gradient of a linear map along one axis, whose weights show when it is applied to the identity matrix.

    `forward` maps the last axis of [1, rows, extent].
    """
    axis = normalize_axis(axis, grad.ndim)
    weights = forward(views.unsqueeze(eye(extent, extent, grad.dtype), 0))

    def element(*index: Any) -> Any:
        k = loops.reduce_axis(grad.shape[axis])
        weight = weights[0, index[axis], k]
        return loops.sum(Select(weight == 0, 0, grad[replaced(index, axis, k)] * weight), k)

    return compute(replaced(grad.shape, axis, extent), element)


def _not_finite(arguments: Arguments, results: Values) -> Undefined | None:
    """Some kernels multiply a neighbour by its weight of 0, and others skip it."""
    x = arguments["x"].astype(np.float64)
    is_affected = ~np.isfinite(x).all(axis=tuple(range(2, x.ndim)), keepdims=True)
    return Undefined("interpolating next to an infinity or NaN", [is_affected])


_WEIGHTED = undefined_by(_not_finite)


def _register(name: str, rank: int, resize: Resize) -> None:
    def scales_of(scales: float | None, depth: float | None, height: float | None, width: float | None) -> list[Any]:
        return [scales] if rank == 1 else [depth, height, width][-rank:]

    def resized(x: Tensor, size: Size, scales: Scales, align_corners: bool) -> Tensor:
        if not x.ndim - 2 == len(size) == rank or not all((*x.shape[2:], *size)):
            raise ShapeError(f"{x!r} cannot be resized to {list(size)} in {rank} axes.")
        if resize is _nearest and _is_small_image(size):
            scales = _without_near_misses(x.shape[2:], size, scales)
        y = x
        for axis in reversed(range(rank)):
            y = resize(y, axis + 2, size[axis], scales[axis], align_corners)
        return y

    def rounded(x: Tensor, size: Size, scales: Scales, align_corners: bool) -> Tensor:
        y = resized(x, size, scales, align_corners)
        if y.dtype is not x.dtype:
            # The weights are held in the narrow type.
            y = with_narrow_steps(y, x.dtype, lambda: loops.sqrt(abs(resized(x * x, size, scales, align_corners))))
        return cast(y, x.dtype)

    def by_list(
        x: Tensor, output_size: Size | None, scale_factors: Sequence[float] | None, align_corners: bool = False
    ) -> Tensor:
        size = output_size or [
            int(extent * scale) for extent, scale in zip(x.shape[2:], scale_factors or (), strict=True)
        ]
        return rounded(x, size, scale_factors or [None] * rank, align_corners)

    def forward(
        x: Tensor,
        output_size: Size,
        align_corners: bool = False,
        scales: float | None = None,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Tensor:
        return rounded(x, output_size, scales_of(scales, scales_d, scales_h, scales_w), align_corners)

    def backward(
        grad_output: Tensor,
        input_size: Size,
        align_corners: bool = False,
        scales: float | None = None,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Tensor:
        given: Scales = scales_of(scales, scales_d, scales_h, scales_w)
        if resize is _nearest:
            given = _without_near_misses(input_size[2:], grad_output.shape[2:], given)

        def spread(grad: Tensor) -> Tensor:
            for axis, scale in enumerate(given, start=2):
                along = functools.partial(
                    resize, axis=2, count=grad.shape[axis], scale=scale, align_corners=align_corners
                )
                grad = transposed_map(grad, axis, input_size[axis], along)
            return grad

        return added_up(spread, grad_output)

    traits = {_nearest: undefined_by(_depends_on_layout), _nearest_exact: None}.get(resize, _WEIGHTED)
    aten(f"{name}.vec", traits)(by_list)
    aten(name, traits)(forward)
    aten(f"{name}_backward", ignored=["output_size"])(backward)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
    _register(f"upsample_nearest{_rank}d", _rank, _nearest)
    _register(f"_upsample_nearest_exact{_rank}d", _rank, _nearest_exact)
    _register(f"upsample_{_linear}{_rank}d", _rank, _smooth(None))
_register("upsample_bicubic2d", 2, _smooth(-0.75))
_register("_upsample_bilinear2d_aa", 2, _smooth(None, antialias=True))
_register("_upsample_bicubic2d_aa", 2, _smooth(-0.5, antialias=True))


@aten("grid_sampler grid_sampler_{2,3}d", _WEIGHTED)
def grid_sample(
    x: Tensor, grid: Tensor, interpolation_mode: Literal[0, 1, 2], padding_mode: Literal[0, 1, 2], align_corners: bool
) -> Tensor:
    mode, padding = ("linear", "nearest", "cubic")[interpolation_mode], ("zeros", "border", "reflection")[padding_mode]
    points = with_narrow_steps(wide(grid), grid.dtype, lambda: abs(grid) + 1)
    return cast(resampling.grid_sample(wide(x), points, mode, padding, align_corners), x.dtype)


@aten("affine_grid_generator")
def affine_grid(theta: Tensor, size: Size, align_corners: bool) -> Tensor:
    def steps(count: int) -> Tensor:
        end = 0 if count == 1 else 1 if align_corners else (count - 1) / count
        return linspace(-end, end, count, theta.dtype)

    grids = views.meshgrid([steps(count) for count in size[2:]])
    points = stack([*reversed(grids), shapes.full(size[2:], 1, theta.dtype)], -1)
    return cast(contraction.einsum(wide(points), wide(theta), equation="...k,nck->n...c"), theta.dtype)
