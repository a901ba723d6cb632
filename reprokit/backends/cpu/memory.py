"""Host memory for temporaries and outputs. Both are reused: a fresh page costs more than filling it."""

import ctypes
import functools
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from reprokit.backends.cpu import protocol

CACHE_LINE = 64
_LEAST_RECYCLED_BYTES = 1 << 14
_read_pointer = ctypes.c_void_p.from_address


def address_of(array: np.ndarray) -> int:
    """Several times as fast as `ctypes.data`."""
    return _read_pointer(id(array) + 8 * protocol.AFTER_HEAD).value or 0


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


class _Recycled:
    """Arrays for one output in one thread. Memory that the caller has let go of is used again."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._shape, self._dtype = shape, dtype
        self._kept: list[tuple[np.ndarray, int]] = []

    def take(self) -> np.ndarray:
        # Every view of an array refers to the owner of its memory, so the owner's count says whether one is left.
        for array, unused in self._kept:
            if sys.getrefcount(array.base) == unused:
                return array.view()
        array = aligned(math.prod(self._shape) * self._dtype.itemsize).view(self._dtype).reshape(self._shape)
        # A loop that assigns its result to one name holds the last output while it asks for the next.
        self._kept = [(array, sys.getrefcount(array.base)), *self._kept[:1]]
        return array.view()


def output_maker(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], np.ndarray]:
    if math.prod(shape) * dtype.itemsize < _LEAST_RECYCLED_BYTES:
        return functools.partial(np.empty, shape, dtype)
    return _Recycled(shape, dtype).take
