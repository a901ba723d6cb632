"""Calling the compiled driver."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from reprokit.backends.cpu import protocol
from reprokit.backends.cpu.building import load_function
from reprokit.float_mode import float_mode_addresses


def words(values: Sequence[int]) -> tuple[array[int], int]:
    """An array of 64-bit words for compiled code, and its address, which is valid while the array lives."""
    kept = array("Q", values)
    return kept, kept.buffer_info()[0]


class Frame:
    """The driver's state for one thread and one plan. `protocol` gives its layout."""

    def __init__(self, code: int = 0, slots: Sequence[int] = (), thread: int = 0) -> None:
        unset = [0] * (protocol.FIRST_SLOT - protocol.POSITION)
        self.words, self._address = words([*float_mode_addresses(), thread, code, *unset, *slots])
        self._drive = load_function("reprokit.backends.cpu.driver", "drive", 1)

    def run(self) -> None:
        self.words[protocol.POSITION] = 0
        # The driver returns now and then, so that Python can handle Ctrl-C. The next call resumes the plan.
        while self._drive(self._address):
            pass
