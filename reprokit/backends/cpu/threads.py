"""Worker threads. Python wakes them once for a run; each launch within it reaches them through shared words."""

import ctypes
import os
import sys
import threading
from functools import cache
from typing import Any

import numpy as np

from reprokit.backends.cpu import protocol
from reprokit.backends.cpu.loader import load_function
from reprokit.runtime import ieee_mode


def driver() -> Any:
    return load_function("reprokit.backends.cpu.driver", "run", 5)


def available_threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    def __init__(self, threads: int) -> None:
        self.in_use = threading.Lock()
        self.state = np.zeros(protocol.TICKETS + threads * protocol.LINE, np.int64)
        self.address = self.state.ctypes.data
        give_way = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
        self.state[[protocol.THREADS, protocol.YIELD]] = threads, ctypes.cast(give_way, ctypes.c_void_p).value or 0
        self._alarms = [threading.Lock() for _ in range(1, threads)]
        for number, alarm in enumerate(self._alarms, start=1):
            threading.Thread(
                target=self._serve, args=(number, alarm, driver()), name="reprokit worker", daemon=True
            ).start()

    def _serve(self, number: int, alarm: threading.Lock, run: Any) -> None:
        with ieee_mode():
            while alarm.acquire():
                run(0, 0, 0, self.address, number)

    def start(self) -> None:
        self.state[protocol.IS_ACTIVE] = 1
        for alarm in self._alarms:
            if alarm.locked():
                alarm.release()

    def stop(self) -> None:
        self.state[protocol.IS_ACTIVE] = 0


shared_pool = cache(Pool)
if hasattr(os, "register_at_fork"):
    # A child process has none of its parent's threads.
    os.register_at_fork(after_in_child=shared_pool.cache_clear)
