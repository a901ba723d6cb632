"""Worker processes, so that an abort, a segfault or an endless loop costs one case and not the run."""

from __future__ import annotations

import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Self

from reprokit.errors import ReprokitError, SetupError
from reprokit.progress import progress_listener, report_progress
from reprokit.runtimes.user_modules import import_user_modules

_PENDING = object()
_BATCH_SECONDS, _LARGEST_BATCH = 0.02, 16
_LEAST_SECONDS_TO_START = 60
_starting = threading.Lock()


class Lost(NamedTuple):
    """The result of a task whose worker did not live to give one."""

    status: str
    """`crash` or `timeout`."""
    message: str


class _Ready:
    """A worker's first message. Its death before that says nothing about any task."""


class _Raised(NamedTuple):
    error: Exception


class _Progress(NamedTuple):
    what: str
    done: int
    total: int


def _end_with(parent: BaseProcess) -> None:
    parent.join()
    os._exit(1)


def _serve(connection: Any, imports: Sequence[str]) -> None:
    global _starting
    # A forked worker has a copy of the lock that its parent held.
    _starting = threading.Lock()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # What a runtime prints must not end up in a report on standard output.
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    if "faulthandler" in sys.modules:
        sys.modules["faulthandler"].disable()
    parent = multiprocessing.parent_process()
    assert parent is not None
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    progress_listener.set(lambda *progress: connection.send(_Progress(*progress)))
    import_user_modules(imports)
    connection.send(_Ready())
    while True:
        try:
            function, tasks = connection.recv()
        except EOFError:
            os._exit(0)
        for task in tasks:
            try:
                connection.send(function(task))
            except ReprokitError as error:
                connection.send(_Raised(error))
            except Exception:
                connection.send(_Raised(RuntimeError(f"A worker failed:\n{traceback.format_exc()}")))


def _context(may_fork: bool) -> Any:
    """A forked worker starts at once and knows what the user registered. But CUDA does not survive a fork."""
    gpu = sys.modules.get("reprokit.backends.cuda.gpu")
    has_cuda = gpu is not None and gpu.find_gpu.cache_info().currsize and not isinstance(gpu.find_gpu(), str)
    return multiprocessing.get_context("fork" if may_fork and sys.platform == "linux" and not has_cuda else "spawn")


class _Worker:
    def __init__(self, imports: Sequence[str], may_fork: bool) -> None:
        context = _context(may_fork)
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, imports))
        # A scheduler's own workers are daemons, which multiprocessing forbids to have children for fear of orphans.
        own = multiprocessing.current_process()
        with _starting, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            is_daemon, own.daemon = own.daemon, False
            self.process.start()
            own.daemon = is_daemon
        theirs.close()
        self.tasks: deque[Any] = deque()
        """Those that it has been sent and has not answered. It is at work on the first."""
        self.started, self.is_ready = 0.0, False
        self.pace = math.inf
        """The seconds that its last tasks took, each."""

    def send(self, function: Callable[[Any], Any], tasks: list[Any]) -> None:
        if not self.tasks:
            self.started = time.monotonic()
        self.tasks += tasks
        # If it has just died, waiting for its answer finds that out.
        with suppress(ConnectionError):
            self.connection.send((function, tasks))

    def deadline(self, timeout: float) -> float:
        return self.started + (timeout if self.is_ready else max(timeout, _LEAST_SECONDS_TO_START))

    def finish(self) -> Any:
        now = time.monotonic()
        seconds, self.started = now - self.started, now
        self.pace = seconds if self.pace == math.inf else (3 * self.pace + seconds) / 4
        return self.tasks.popleft()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()

    def cause_of_death(self) -> str:
        self.process.join(5)
        code = self.process.exitcode or 0
        return (
            f"the process was killed by {signal.Signals(-code).name}"
            if code < 0
            else f"the process exited with status {code}"
        )


class Workers:
    """Up to `count` processes, started when needed and reused until one dies."""

    def __init__(
        self, count: int = 1, timeout: float | None = None, imports: Sequence[str] = (), may_fork: bool = True
    ) -> None:
        self.count, self.timeout, self._imports, self._may_fork = count, timeout, imports, may_fork
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._abandon()
        while self._idle:
            self._idle.pop().stop()

    def _abandon(self) -> None:
        while self._busy:
            self._busy.pop().stop()

    def call(self, function: Callable[[Any], Any], task: Any) -> Any:
        return next(self.map(function, [task]))[1]

    def map(
        self,
        function: Callable[[Any], Any],
        tasks: Iterable[Any],
        timeout: float | None = None,
        may_batch: bool = False,
    ) -> Iterator[tuple[Any, Any]]:
        """Each task with its result or `Lost`, as they finish. Tasks are taken only as workers come free.

        `may_batch` is for tasks that pickle to little. While they are quick, a worker is sent several ahead.
        """
        self._abandon()
        remaining, timeout = iter(tasks), timeout or self.timeout or math.inf
        while True:
            while len(self._busy) < self.count and (first := list(islice(remaining, 1))):
                self._free_worker().send(function, first)
            for worker in self._busy if may_batch else ():
                batch = min(int(_BATCH_SECONDS / max(worker.pace, 1e-6)), _LARGEST_BATCH)
                if len(worker.tasks) <= batch and (ahead := list(islice(remaining, batch))):
                    worker.send(function, ahead)
            if not self._busy:
                return
            soonest = min(worker.deadline(timeout) for worker in self._busy) - time.monotonic()
            handles = [handle for worker in self._busy for handle in (worker.connection, worker.process.sentinel)]
            ready = wait(handles, max(soonest, 0) if timeout < math.inf else None)
            for worker in list(self._busy):
                result = self._collect(worker, ready, timeout)
                if result is _PENDING:
                    continue
                task = worker.finish()
                if isinstance(result, Lost):
                    self._busy.remove(worker)
                    worker.stop()
                    remaining = chain(worker.tasks, remaining)
                elif not worker.tasks:
                    self._busy.remove(worker)
                    self._idle.append(worker)
                if isinstance(result, _Raised):
                    raise result.error
                yield task, result

    def _free_worker(self) -> _Worker:
        while self._idle and not self._idle[-1].process.is_alive():
            self._idle.pop().stop()
        self._busy.append(self._idle.pop() if self._idle else _Worker(self._imports, self._may_fork))
        return self._busy[-1]

    def _collect(self, worker: _Worker, ready: Sequence[Any], timeout: float) -> Any:
        """The result of the worker's first task, if that has ended."""
        has_died = worker.process.sentinel in ready
        is_late = time.monotonic() >= worker.deadline(timeout)
        try:
            # Whatever it has said comes first, even if it said so after the wait.
            has_message = worker.connection in ready
            while has_message or ((has_died or is_late) and worker.connection.poll()):
                message = worker.connection.recv()
                if isinstance(message, _Ready):
                    worker.started, worker.is_ready, is_late = time.monotonic(), True, False
                elif isinstance(message, _Progress):
                    report_progress(*message)
                else:
                    return message
                has_message = False
        except (EOFError, ConnectionError):
            has_died = True
        if not worker.is_ready and (has_died or is_late):
            raise SetupError(
                f"A worker process did not start: {worker.cause_of_death() if has_died else 'it took too long'}. "
                'A script that calls reprokit must do so under `if __name__ == "__main__":`.'
            )
        if has_died:
            return Lost("crash", worker.cause_of_death())
        return Lost("timeout", f"it did not finish in {timeout:g} s") if is_late else _PENDING
