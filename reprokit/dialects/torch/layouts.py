"""Where a tensor's elements lie in its storage."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reprokit.dialects.torch.sizes import name_and_hint
from reprokit.errors import FormatError
from reprokit.files import require_size
from reprokit.ir.tensors import adopt_array
from reprokit.ir.types import DType


class Layout(NamedTuple):
    """In elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def _is_packed_in(self, order: Sequence[int]) -> bool:
        packed = dense_layout(self.shape, order).strides
        return 0 in self.shape or all(
            n == 1 or x == y for n, x, y in zip(self.shape, self.strides, packed, strict=True)
        )

    @property
    def is_contiguous(self) -> bool:
        return self._is_packed_in(range(len(self.shape)))

    @property
    def is_dense(self) -> bool:
        """It is contiguous in some order of its axes."""
        return self._is_packed_in(self.order)

    @property
    def may_overlap(self) -> bool:
        reach = 0
        for axis in reversed(self.order):
            if self.shape[axis] > 1 and self.strides[axis] <= reach:
                return 0 not in self.shape
            reach += (self.shape[axis] - 1) * self.strides[axis]
        return False

    @property
    def end(self) -> int:
        """The position after its last element."""
        reach = sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (0 if 0 in self.shape else reach + 1)

    def can_be_viewed_as(self, shape: Sequence[int]) -> bool:
        """Torch's rule for `reshape`: no new axis may span two runs of old axes that are apart in memory."""
        axes = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1]
        borders = {math.prod(shape[:count]) for count in range(len(shape) + 1)}
        return 0 in self.shape or all(
            axes[axis - 1][1] == math.prod(axes[axis]) or math.prod(extent for extent, _ in axes[:axis]) in borders
            for axis in range(1, len(axes))
        )


def dense_layout(shape: Sequence[int], order: Sequence[int]) -> Layout:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return Layout(tuple(shape), tuple(strides))


def checked_layout(shape: Any, strides: Any, offset: Any) -> Layout | None:
    """None unless these are natural numbers, with a stride for each axis."""
    if not isinstance(shape, list | tuple) or not isinstance(strides, list | tuple) or len(shape) != len(strides):
        return None
    is_valid = all(type(number) is int and number >= 0 for number in (*shape, *strides, offset))
    return Layout(tuple(shape), tuple(strides), offset) if is_valid else None


def layout_from(meta: Mapping[str, Any]) -> Layout | None:
    """As it was at export. None if it depends on data."""
    shape, strides = ([name_and_hint(size)[1] for size in meta[part]] for part in ("sizes", "strides"))
    return checked_layout(shape, strides, name_and_hint(meta["storage_offset"])[1])


def gathered(storage: bytes, dtype: DType, layout: Layout) -> np.ndarray:
    """The tensor that lies in `storage`, in C order."""
    require_size(math.prod(layout.shape) * dtype.itemsize, "it holds a tensor of")
    if 0 in layout.shape:
        return adopt_array(np.zeros(layout.shape, dtype.numpy))
    if layout.end * dtype.itemsize > len(storage):
        raise FormatError(f"a tensor of the shape {list(layout.shape)} reaches past its {len(storage)} bytes of data.")
    strides = [stride * dtype.itemsize * (extent > 1) for extent, stride in zip(*layout[:2], strict=True)]
    return adopt_array(np.ndarray(layout.shape, dtype.numpy, storage, layout.offset * dtype.itemsize, strides))
