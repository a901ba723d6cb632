"""Host memory for temporaries and outputs. Both are reused, because a page fault costs more than filling the page."""

import math
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

CACHE_LINE = 64
_LEAST_RECYCLED_BYTES = 1 << 16


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data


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


class _Lease:
    """Lends memory to NumPy. Every array on that memory keeps the lease alive, however it was derived."""

    def __init__(self, memory: np.ndarray) -> None:
        self.memory, self.__array_interface__ = memory, memory.__array_interface__


class OutputAllocator:
    """Makes the arrays for one output of a plan. The memory of a large one is reused once no array refers to it."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], is_reused: bool = True) -> None:
        self._shape, self._dtype, self._size = shape, dtype, math.prod(shape) * dtype.itemsize
        self._free: deque[np.ndarray] = deque(maxlen=2 if is_reused else 0)

    def allocate(self) -> np.ndarray:
        if self._size < _LEAST_RECYCLED_BYTES:
            return np.empty(self._shape, self._dtype)
        try:
            memory = self._free.pop()
        except IndexError:
            memory = aligned(self._size)
        lease = _Lease(memory)
        weakref.finalize(lease, self._free.append, memory).atexit = False
        return np.asarray(lease).view(self._dtype).reshape(self._shape)
