"""Calling the compiled driver."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

from reprokit.backends.cpu import protocol
from reprokit.backends.cpu.building import load_function
from reprokit.float_mode import float_mode_addresses


def words(values: Sequence[int]) -> tuple[array[int], int]:
    """64-bit words for compiled code, and their address, which holds for as long as they are kept."""
    kept = array("Q", values)
    return kept, kept.buffer_info()[0]


class Frame:
    """What the driver knows of one thread's run of one plan. See `protocol`."""

    def __init__(self, code: int = 0, slots: Sequence[int] = (), thread: int = 0) -> None:
        unset = [0] * (protocol.FIRST_SLOT - protocol.POSITION)
        self.words, self._address = words([*float_mode_addresses(), thread, code, *unset, *slots])
        self._drive = load_function("reprokit.backends.cpu.driver", "drive", 2)

    def run(self, arrays: tuple[Any, ...] = ()) -> None:
        """`arrays`, which must be NumPy's, take the first slots."""
        is_unfinished = self._drive(self._address, id(arrays))
        while is_unfinished:
            is_unfinished = self._drive(self._address, 0)
