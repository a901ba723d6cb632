"""More work on windows: those that adapt to an output's size, the place of a maximum, and adding windows back up."""

import math
from collections.abc import Sequence
from typing import Any

from reprokit import loops
from reprokit.loops import Cast, Expr, Select, Tensor, Var, compute
from reprokit.loops.reductions import coordinates
from reprokit.ops.pooling import Window
from reprokit.ops.rules import wide
from reprokit.ops.shapes import is_inside, linear_index


def position_of_maximum(
    x: Tensor, maxima: Tensor, window: Window, plane: Sequence[Var], at: Sequence[Var]
) -> list[Expr]:
    """The spatial coordinates of the first element of one window that equals its maximum, or is NaN."""
    offset = window.axes()
    index = window.index(at, offset)
    value = wide(x)[[*plane, *index]]
    is_best = is_inside(index, window.space) & ((value == maxima[[*plane, *at]]) | loops.isnan(value))
    return window.index(at, coordinates(loops.argmax(is_best, offset), window.kernel))


def overlap_add(columns: Tensor, window: Window) -> Tensor:
    """Each element of the windows added where it lies. `columns` is [batch, channels, *kernel, *output]."""

    def element(batch: Var, channel: Var, *at: Var) -> Expr:
        offset = window.axes()
        parts = zip(at, window.before, offset, window.dilations, strict=True)
        gaps = [place + low - tap * dilation for place, low, tap, dilation in parts]
        source = [gap // stride for gap, stride in zip(gaps, window.strides, strict=True)]
        present = is_inside(source, window.output)
        for gap, stride in zip(gaps, window.strides, strict=True):
            present &= gap % stride == 0
        return loops.sum(Select(present, columns[[batch, channel, *offset, *source]], 0), offset)

    return compute((*columns.shape[:2], *window.space), element)


def _adaptive_window(position: Any, extent: int, count: int) -> tuple[Any, Any]:
    """The start and the size of one of `count` windows that together cover `extent`."""
    start = position * extent // count
    return start, ((position + 1) * extent + count - 1) // count - start


class _AdaptiveWindow:
    """One window of `x`, which is [batch, channels, *space], for the element of the output at `index`."""

    def __init__(self, x: Tensor, output: Sequence[int], index: Sequence[Var]) -> None:
        space = x.shape[2:]
        self.widest = [
            max((_adaptive_window(position, extent, count)[1] for position in range(count)), default=0)
            for extent, count in zip(space, output, strict=True)
        ]
        self.starts, self.sizes = zip(*map(_adaptive_window, index[2:], space, output), strict=True)
        self.offsets = [loops.reduce_axis(size) for size in self.widest]
        self._value = x[[*index[:2], *self.position(self.offsets)]]

    def position(self, offsets: Sequence[Expr]) -> list[Expr]:
        return [start + offset for start, offset in zip(self.starts, offsets, strict=True)]

    def value_or(self, outside: Any) -> Expr:
        return Select(is_inside(self.offsets, self.sizes), self._value, outside)


def adaptive_average_pool(x: Tensor, output: Sequence[int]) -> Tensor:
    def element(*index: Var) -> Expr:
        window = _AdaptiveWindow(x, output, index)
        return loops.sum(window.value_or(0), window.offsets) / Cast(x.dtype, math.prod(window.sizes))

    return compute((*x.shape[:2], *output), element)


def adaptive_max_pool(x: Tensor, output: Sequence[int]) -> Tensor:
    def element(*index: Var) -> Expr:
        window = _AdaptiveWindow(x, output, index)
        return loops.max(window.value_or(-math.inf), window.offsets)

    return compute((*x.shape[:2], *output), element)


def adaptive_max_positions(x: Tensor, output: Sequence[int]) -> Tensor:
    """For each window, the row-major position of its first maximum within its channel."""

    def element(*index: Var) -> Expr:
        window = _AdaptiveWindow(x, output, index)
        found = coordinates(loops.argmax(window.value_or(-math.inf), window.offsets), window.widest)
        return linear_index(window.position(found), x.shape[2:])

    return compute((*x.shape[:2], *output), element)
