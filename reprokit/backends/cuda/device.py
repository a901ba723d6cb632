"""What the backend needs of a GPU, and of the emulator that stands in for one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from reprokit.backends.cuda.renderer import Grid


class Allocation(Protocol):
    """The memory is freed with this object."""

    address: int


class Launch(NamedTuple):
    ptx: str
    grid: Grid
    buffers: Sequence[tuple[int, int, bool]]
    """For each parameter: its address, its size, and whether it is written."""


class Device(Protocol):
    def activate(self) -> None: ...

    def has_room(self, size: int) -> bool:
        """Whether this many bytes can be allocated with a reserve left over for other users of the device."""

    def allocate(self, size: int) -> Allocation: ...

    def upload(self, address: int, array: np.ndarray) -> None: ...

    def download(self, address: int, array: np.ndarray) -> None: ...

    def bind(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that starts the launches in order, and need not wait for them."""
