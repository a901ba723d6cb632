"""Sliding windows, and pooling over them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from reprokit import loops
from reprokit.ir.types import ShapeError, format_shape, int64
from reprokit.loops import Cast, Expr, Select, Tensor, Var, compute
from reprokit.loops.tensors import Shape
from reprokit.ops.rules import wide
from reprokit.ops.shapes import is_inside


@dataclass(frozen=True)
class Window:
    """A kernel that slides over the spatial axes of a tensor."""

    space: Shape
    kernel: Shape
    strides: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    dilations: Sequence[int]
    output: Shape

    @classmethod
    def of(
        cls,
        space: Shape,
        kernel: Sequence[Any],
        strides: Sequence[int] = (),
        before: Sequence[int] = (),
        after: Sequence[int] = (),
        dilations: Sequence[int] = (),
        ceil: bool = False,
    ) -> Window:
        """With `ceil`, a last window that sticks out counts too, unless it starts in the padding."""
        rank = len(space)
        strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
        before, after = before or (0,) * rank, after or (0,) * rank
        parts = (kernel, strides, before, after, dilations)
        if any(len(part) != rank for part in parts) or min((*strides, *dilations), default=1) < 1:
            raise ShapeError(f"The kernel, strides, padding and dilations do not fit {rank} spatial axes.")
        output = []
        for extent, size, stride, low, high, dilation in zip(space, *parts, strict=True):
            count = (extent + low + high - (size - 1) * dilation - 1 + (stride - 1) * ceil) // stride + 1
            output.append(count - 1 if ceil and (count - 1) * stride >= extent + low else count)
        if any(isinstance(count, int) and count < 0 for count in output):
            raise ShapeError(
                f"The kernel {format_shape(kernel)} is larger than the padded input {format_shape(space)}."
            )
        return cls(space, tuple(kernel), strides, before, after, dilations, tuple(output))

    def axes(self) -> list[Var]:
        return [loops.reduce_axis(size) for size in self.kernel]

    def padded_index(self, position: Sequence[Any], offset: Sequence[Any]) -> list[Expr]:
        parts = zip(position, self.strides, offset, self.dilations, strict=True)
        return [place * stride + tap * dilation for place, stride, tap, dilation in parts]

    def index(self, position: Sequence[Any], offset: Sequence[Any]) -> list[Expr]:
        return [i - low for i, low in zip(self.padded_index(position, offset), self.before, strict=True)]


def same_padding(
    space: Shape, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], extra_before: bool = False
) -> tuple[list[int], list[int]]:
    """The padding that makes each output extent the input's divided by the stride, rounded up."""
    ones = (1,) * len(space)
    totals = [
        max((-(-extent // stride) - 1) * stride + (size - 1) * dilation + 1 - extent, 0)
        for extent, size, stride, dilation in zip(space, kernel, strides or ones, dilations or ones, strict=True)
    ]
    before = [(total + extra_before) // 2 for total in totals]
    return before, [total - low for total, low in zip(totals, before, strict=True)]


def pool(x: Tensor, window: Window, reducer: Callable[[Expr, Any], Expr], padding: Any) -> Tensor:
    """`x` is [batch, channels, *space]."""

    def element(batch: Var, channel: Var, *position: Var) -> Expr:
        offset = window.axes()
        index = window.index(position, offset)
        return reducer(Select(is_inside(index, window.space), x[[batch, channel, *index]], padding), offset)

    return compute((*x.shape[:2], *window.output), element)


def max_pool(x: Tensor, window: Window) -> Tensor:
    source = wide(x)
    return pool(source, window, loops.max, loops.lowest(source.dtype))


def window_counts(window: Window, count_padding: bool) -> Tensor:
    """How many elements each window averages. What it covers beyond the declared padding is never counted."""

    def count(*position: Var) -> Expr:
        offset = window.axes()
        if count_padding:
            padded = tuple(map(sum, zip(window.space, window.before, window.after, strict=True)))
            is_counted = is_inside(window.padded_index(position, offset), padded)
        else:
            is_counted = is_inside(window.index(position, offset), window.space)
        return loops.sum(Cast(int64, is_counted), offset)

    return compute(window.output, count)


def average_pool(x: Tensor, window: Window, count_padding: bool) -> Tensor:
    totals = pool(x, window, loops.sum, 0)
    return totals / Cast(totals.dtype, window_counts(window, count_padding))
