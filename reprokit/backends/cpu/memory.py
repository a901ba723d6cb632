"""Host memory for temporaries and outputs. Both are reused, because a page fault costs more than filling the page."""

import ctypes
import math
import threading
from collections import deque
from typing import Any

import numpy as np

CACHE_LINE = 64
_LEAST_RECYCLED_BYTES = 1 << 12
_view_of = (ctypes.c_char * 0).from_buffer


def address_of(array: np.ndarray) -> int:
    # The buffer protocol is several times quicker, but ctypes asks it for write access, and it has no custom dtypes.
    is_plain = array.flags.carray and array.dtype.isbuiltin == 1
    return ctypes.addressof(_view_of(array)) if is_plain else array.ctypes.data


def aligned(size: int) -> np.ndarray:
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -address_of(memory) % CACHE_LINE
    return memory[start : start + size]


class Arena(threading.local):
    """Temporaries do not outlive a run, so all plans of one thread share their memory."""

    memory = aligned(0)
    address = 0

    def reserve(self, size: int) -> int:
        if size > len(self.memory):
            self.memory = aligned(size)
            self.address = address_of(self.memory)
        return self.address


arena = Arena()


_Block = tuple[np.ndarray, int]
"""Memory, and its address."""


class _Lease:
    """Lends memory to NumPy. Every array on that memory keeps the lease alive, however it was derived."""

    __slots__ = ("_block", "_free")

    def __init__(self, block: _Block, free: deque[_Block]) -> None:
        self._block, self._free = block, free

    def __buffer__(self, flags: int) -> memoryview:
        return self._block[0].data

    def __del__(self) -> None:
        self._free.append(self._block)


class OutputAllocator:
    """Makes the arrays for one output of a plan. The memory of a large one is reused once no array refers to it."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], is_reused: bool = True) -> None:
        self._shape, self._dtype, self._size = shape, dtype, math.prod(shape) * dtype.itemsize
        self._free: deque[_Block] = deque(maxlen=2 if is_reused else 0)

    def allocate(self) -> tuple[np.ndarray, int]:
        """An array, and its address."""
        if self._size < _LEAST_RECYCLED_BYTES:
            return (array := np.empty(self._shape, self._dtype)), address_of(array)
        try:
            block = self._free.pop()
        except IndexError:
            block = (memory := aligned(self._size)), address_of(memory)
        return np.ndarray(self._shape, self._dtype, _Lease(block, self._free)), block[1]
