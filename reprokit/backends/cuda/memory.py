"""A device's memory: constants are kept once for all plans, and idle plans give way when it runs short."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from reprokit.backends.cuda.device import Allocation, Device


class Resident(Protocol):
    def evict(self) -> None:
        """Let go of all device memory. The next run loads it again."""


class Memory:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.lock = threading.Lock()
        """Held for a whole load or run, so that a plan is never evicted while it is in use."""
        self._constants: weakref.WeakValueDictionary[bytes, Allocation] = weakref.WeakValueDictionary()
        self._idle: weakref.WeakKeyDictionary[Resident, None] = weakref.WeakKeyDictionary()
        """In the order of their last use."""

    def note_use(self, plan: Resident) -> None:
        self._idle.pop(plan, None)
        self._idle[plan] = None

    def allocate(self, size: int) -> Allocation:
        for plan in list(self._idle):
            if self.device.has_room(size):
                break
            del self._idle[plan]
            plan.evict()
        return self.device.allocate(size)

    def constant(self, digest: bytes, size: int, fill: Callable[[int], None]) -> Allocation:
        """The memory with these contents. If no plan holds it yet, `fill` is called with its address."""
        if (allocation := self._constants.get(digest)) is None:
            allocation = self.allocate(size)
            fill(allocation.address)
            self._constants[digest] = allocation
        return allocation
