"""Host memory for temporaries and outputs. Both are reused: a fresh page costs more than filling it."""

import math
import threading
import weakref
from typing import Any

import numpy as np

_CACHE_LINE = 64
_LEAST_RECYCLED_BYTES = 1 << 17


def aligned(size: int) -> np.ndarray:
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size]


class Arena(threading.local):
    """Temporaries do not outlive a run, so all plans of one thread share their memory."""

    memory = aligned(0)
    address = 0

    def reserve(self, size: int) -> int:
        if size > len(self.memory):
            self.memory = aligned(size)
            self.address = self.memory.ctypes.data
        return self.address


arena = Arena()


class OutputMemory:
    """Arrays for one output of a plan. The memory of the last one that the caller has let go of is used again."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._shape, self._dtype, self._size = shape, dtype, math.prod(shape) * dtype.itemsize
        self._spare: dict[None, np.ndarray] = {}

    def take(self) -> np.ndarray:
        if self._size < _LEAST_RECYCLED_BYTES:
            return np.empty(self._shape, self._dtype)
        memory = self._spare.pop(None, None)
        memory = aligned(self._size) if memory is None else memory
        # Every view of the output refers to this array, since its own base is not one, so it is the last to go.
        owner = np.frombuffer(memory.data, self._dtype)
        weakref.finalize(owner, self._spare.__setitem__, None, memory).atexit = False
        return owner.reshape(self._shape)
