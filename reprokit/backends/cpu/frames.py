"""Calling the compiled driver."""

import ctypes
from collections.abc import Sequence
from typing import Any

from reprokit.backends.cpu import protocol
from reprokit.backends.cpu.building import load_function
from reprokit.runtime import float_mode_addresses


def words(values: Sequence[int]) -> Any:
    array = (ctypes.c_int64 * len(values))()
    array[:] = list(values)
    return array


class Frame:
    """What the driver knows of one thread's run of one plan. See `protocol`."""

    def __init__(self, code: int = 0, slots: Sequence[int] = (), thread: int = 0) -> None:
        self.words = words([*float_mode_addresses(), thread, code, *[0] * (protocol.FIRST_SLOT - 5), *slots])
        self._address = ctypes.addressof(self.words)
        self._drive = load_function("reprokit.backends.cpu.driver", "drive", 2)

    def run(self, arrays: tuple[Any, ...] = ()) -> None:
        """`arrays`, which must be NumPy's, take the first slots."""
        is_unfinished = self._drive(self._address, id(arrays))
        while is_unfinished:
            is_unfinished = self._drive(self._address, 0)
