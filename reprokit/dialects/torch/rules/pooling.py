"""Pooling, and cutting images into patches."""

import functools
import math
from typing import Any

from reprokit import loops
from reprokit.dialects.torch.rules.axes import PerAxis, batched, batched_like, per_axis
from reprokit.dialects.torch.rules.creation import full
from reprokit.dialects.torch.rules.narrow_steps import added_up, with_narrow_steps
from reprokit.dialects.torch.rules.promotion import cast, computing_type
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.resizing import transposed_map
from reprokit.dialects.torch.rules.traits import Arguments, undefined_by
from reprokit.ir.types import ShapeError
from reprokit.loops import Cast, Select, Tensor, compute
from reprokit.ops import pooling, shapes, windows
from reprokit.ops.pooling import Window
from reprokit.ops.rules import wide
from reprokit.ops.traits import Undefined, Values
from reprokit.ops.undefined import is_nan


def _window(space: Any, kernel: PerAxis, stride: PerAxis, padding: PerAxis, dilation: PerAxis, ceil: bool) -> Window:
    """Without a stride, windows lie side by side."""
    rank = len(space)
    sides = per_axis(padding, rank)
    window = Window.of(
        space, per_axis(kernel, rank), per_axis(stride or kernel, rank), sides, sides, per_axis(dilation, rank), ceil
    )
    if not all(window.output):
        raise ShapeError(f"The kernel {list(window.kernel)} is larger than the padded input {list(space)}.")
    return window


def _index_of_nan(arguments: Arguments, results: Values) -> Undefined | None:
    """The kernels take the last NaN of a window, and the docs name none."""
    return None if results[0] is None else Undefined("which NaN of a window is taken", [False, is_nan(results[0])])


_NAN_INDEX = undefined_by(_index_of_nan)


def _register_max_pools(rank: int) -> None:
    def with_indices(
        x: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis = (),
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
    ) -> tuple[Tensor, Tensor]:
        data = batched(x, rank)
        window = _window(data.shape[2:], kernel_size, stride, padding, dilation, ceil_mode)
        values = pooling.max_pool(data, window)

        def position(*index: Any) -> Any:
            found = windows.position_of_maximum(data, values, window, index[:2], index[2:])
            return shapes.linear_index(found, window.space)

        return batched_like(cast(values, x.dtype), x, rank), batched_like(compute(values.shape, position), x, rank)

    @functools.wraps(with_indices)
    def values_alone(**arguments: Any) -> Tensor:
        return with_indices(**arguments)[0]

    def adaptive(x: Tensor, output_size: PerAxis) -> tuple[Tensor, Tensor]:
        data, size = wide(batched(x, rank)), per_axis(output_size, rank)
        values, indices = windows.adaptive_max_pool(data, size), windows.adaptive_max_positions(data, size)
        return batched_like(cast(values, x.dtype), x, rank), batched_like(indices, x, rank)

    aten(f"max_pool{rank}d_with_indices", _NAN_INDEX)(with_indices)
    aten(f"max_pool{rank}d")(values_alone)
    aten(f"adaptive_max_pool{rank}d", _NAN_INDEX)(adaptive)


def _register_average_pools(rank: int) -> None:
    def forward(
        x: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis = (),
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        data = wide(batched(x, rank))
        window = _window(data.shape[2:], kernel_size, stride, padding, 1, ceil_mode)
        totals = pooling.pool(data, window, loops.sum, 0)
        counts = Cast(totals.dtype, _divisors(window, count_include_pad, divisor_override))
        return batched_like(
            cast(totals / counts if x.dtype.is_float else loops.truncate_divide(totals, counts), x.dtype), x, rank
        )

    def backward(
        grad_output: Tensor,
        x: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None,
    ) -> Tensor:
        window = _window(x.shape[-rank:], kernel_size, stride, padding, 1, ceil_mode)

        def spread(grad: Tensor) -> Tensor:
            shares = grad / Cast(grad.dtype, _divisors(window, count_include_pad, divisor_override))
            taps = shapes.expand_dims(shares, axes=tuple(range(2, 2 + rank)))
            return windows.overlap_add(
                shapes.broadcast_to(taps, (*grad.shape[:2], *window.kernel, *window.output)), window
            )

        return batched_like(added_up(spread, batched(grad_output, rank)), x, rank)

    def adaptive(x: Tensor, output_size: PerAxis) -> Tensor:
        data, size = wide(batched(x, rank)), per_axis(output_size, rank)
        y = windows.adaptive_average_pool(data, size)
        if rank == 3:
            y = with_narrow_steps(y, x.dtype, lambda: windows.adaptive_average_pool(abs(data), size))
        return batched_like(cast(y, x.dtype), x, rank)

    def adaptive_backward(grad_output: Tensor, x: Tensor) -> Tensor:
        def spread(grad: Tensor) -> Tensor:
            for axis in range(-rank, 0):
                pool = functools.partial(windows.adaptive_average_pool, output=(grad.shape[axis],))
                grad = transposed_map(grad, axis, x.shape[axis], pool)
            return grad

        return added_up(spread, grad_output)

    aten(f"avg_pool{rank}d")(forward)
    aten(f"adaptive_avg_pool{rank}d")(adaptive)
    if rank > 1:
        aten(f"avg_pool{rank}d_backward")(backward)
        aten(f"_adaptive_avg_pool{rank}d")(adaptive)
        aten(f"_adaptive_avg_pool{rank}d_backward")(adaptive_backward)


def _divisors(window: Window, count_padding: bool, override: int | None) -> Tensor:
    return full((), override) if override else pooling.window_counts(window, count_padding)


for _rank in (1, 2, 3):
    _register_max_pools(_rank)
    _register_average_pools(_rank)


@aten("im2col")
def patches(x: Tensor, kernel_size: PerAxis, dilation: PerAxis, padding: PerAxis, stride: PerAxis) -> Tensor:
    data = batched(x, 2)
    window = _window(data.shape[2:], kernel_size, stride, padding, dilation, False)

    def element(batch: Any, channel: Any, *rest: Any) -> Any:
        index = window.index(rest[2:], rest[:2])
        return Select(shapes.is_inside(index, window.space), data[[batch, channel, *index]], 0)

    columns = compute((*data.shape[:2], *window.kernel, *window.output), element)
    shape = (data.shape[0], data.shape[1] * math.prod(window.kernel), math.prod(window.output))
    return batched_like(shapes.reshape(columns, shape), x, 2)


@aten("col2im")
def from_patches(
    x: Tensor, output_size: PerAxis, kernel_size: PerAxis, dilation: PerAxis, padding: PerAxis, stride: PerAxis
) -> Tensor:
    data, window = batched(x, 1), _window(per_axis(output_size, 2), kernel_size, stride, padding, dilation, False)
    shape = (data.shape[0], data.shape[1] // math.prod(window.kernel), *window.kernel, *window.output)
    y = windows.overlap_add(shapes.reshape(Cast(computing_type(x.dtype), data), shape), window)
    return batched_like(cast(y, x.dtype), x, 1)
