"""The thread pool. Python wakes the workers once for a run, and the driver hands them each launch in shared memory."""

import ctypes
import os
import sys
import threading
from functools import cache

from reprokit.backends.cpu import protocol
from reprokit.backends.cpu.frames import Frame, words


class Pool:
    def __init__(self, threads: int) -> None:
        self._in_use = threading.Lock()
        self._state, self._address = words([0] * (protocol.TICKETS + threads * protocol.LINE))
        yield_thread = (
            ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
        )
        self._state[protocol.THREADS] = threads
        self._state[protocol.YIELD] = ctypes.cast(yield_thread, ctypes.c_void_p).value or 0
        self._wakeups = [threading.Lock() for _ in range(1, threads)]
        for number, wakeup in enumerate(self._wakeups, start=1):
            frame = Frame(thread=number)
            frame.words[protocol.POOL] = self._address
            threading.Thread(target=self._serve, args=(frame, wakeup), name="reprokit worker", daemon=True).start()

    def _serve(self, frame: Frame, wakeup: threading.Lock) -> None:
        while wakeup.acquire():
            frame.run()

    def run(self, frame: Frame) -> None:
        # While a caller on another thread uses the pool, this run is single-threaded.
        if not self._in_use.acquire(False):
            frame.words[protocol.POOL] = 0
            return frame.run()
        try:
            frame.words[protocol.POOL], self._state[protocol.IS_ACTIVE] = self._address, 1
            for wakeup in self._wakeups:
                if wakeup.locked():
                    wakeup.release()
            return frame.run()
        finally:
            self._state[protocol.IS_ACTIVE] = 0
            self._in_use.release()


shared_pool = cache(Pool)
if hasattr(os, "register_at_fork"):
    # A child process has none of its parent's threads.
    os.register_at_fork(after_in_child=shared_pool.cache_clear)
