"""Worker processes, so that an abort, a segfault or an endless loop costs one case and not the run."""

from __future__ import annotations

import math
import multiprocessing
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from multiprocessing.connection import wait
from typing import Any, NamedTuple, Self

from reprokit.errors import SetupError
from reprokit.progress import report_progress
from reprokit.runtimes import messages
from reprokit.runtimes.forking import can_fork, functions_of_parent, pickled_jitted_functions
from reprokit.runtimes.in_worker import Checkpoint, Progress, Raised, Ready, Spoiled, scratch_folder, serve
from reprokit.runtimes.watchdog import Watchdog, kill_tree

_PENDING = object()
_BATCH_SECONDS, _LARGEST_BATCH = 0.02, 16
_LEAST_SECONDS_TO_START, _LEAST_SECONDS_FOR_OWN_WORK = 60, 600
_POLL_SECONDS = 0.5
"""How soon a death is noticed when a child of the dead worker keeps its pipe open."""
_LEAST_WINDOWS_FAULT = 0x80000000
"""Windows has no signals. A process that crashes exits with the NTSTATUS code of its exception."""
_WINDOWS_FAULTS = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000094: "an integer division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000409: "an abort",
}
_starting = threading.Lock()


class Lost(NamedTuple):
    """The result of a task whose worker did not live to give one."""

    status: str
    """`crash` or `timeout`."""
    message: str
    checkpoint: Any = None
    """The last state that the task gave to `in_worker.checkpoint`."""


def cause_of_death(exit_code: int) -> str:
    if exit_code >= _LEAST_WINDOWS_FAULT:
        return f"the process was ended by {_WINDOWS_FAULTS.get(exit_code, f'the exception 0x{exit_code:X}')}"
    if exit_code >= 0:
        return f"the process exited with status {exit_code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"the process was killed by {names.get(-exit_code, f'signal {-exit_code}')}"


def _start_serving(connection: Any, imports: Sequence[str], folder: str, jitted: dict[str, bytes]) -> None:
    global _starting
    # A forked worker has a copy of the lock that its parent held.
    _starting = threading.Lock()
    functions_of_parent.update(jitted)
    serve(connection, imports, folder)


class _Worker:
    def __init__(self, imports: Sequence[str], may_fork: bool) -> None:
        is_forked = may_fork and can_fork()
        context: Any = multiprocessing.get_context("fork" if is_forked else "spawn")
        jitted = {} if is_forked else pickled_jitted_functions()
        self._folder = scratch_folder()
        # A scheduler's own workers are daemons, which multiprocessing forbids to have children for fear of orphans.
        own = multiprocessing.current_process()
        with _starting, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_start_serving, args=(theirs, imports, self._folder.name, jitted))
            is_daemon, own.daemon = own.daemon, False
            self.process.start()
            own.daemon = is_daemon
            theirs.close()
            self._watchdog = Watchdog(self.process.pid, self._folder.name)
        self.tasks: deque[Any] = deque()
        """Those that it has been sent and has not answered. It is at work on the first."""
        self.started, self.is_ready = 0.0, False
        """When it began its task, or reached its last checkpoint."""
        self.checkpoint: Checkpoint | None = None
        self.is_spoiled = False
        self.pace = math.inf
        """The seconds that its last tasks took, each."""
        self._task_started = 0.0

    def send(self, function: Callable[[Any], Any], tasks: list[Any]) -> None:
        if not self.tasks:
            self.started = self._task_started = time.monotonic()
        self.tasks += tasks
        # If it has just died, waiting for its answer finds that out.
        with suppress(ConnectionError):
            messages.send(self.connection, (function, tasks))

    def time_limit(self, timeout: float) -> float:
        if not self.is_ready:
            return max(timeout, _LEAST_SECONDS_TO_START)
        return max(timeout, _LEAST_SECONDS_FOR_OWN_WORK) if self.checkpoint and self.checkpoint.is_own_work else timeout

    def deadline(self, timeout: float) -> float:
        return self.started + self.time_limit(timeout)

    def finish(self) -> Any:
        now = time.monotonic()
        seconds = now - self._task_started
        self.started, self._task_started, self.checkpoint = now, now, None
        self.pace = seconds if self.pace == math.inf else (3 * self.pace + seconds) / 4
        return self.tasks.popleft()

    def stop(self) -> None:
        kill_tree(self.process.pid)
        self._watchdog.dismiss()
        self.process.join()
        self.connection.close()
        self._folder.cleanup()

    def cause_of_death(self) -> str:
        self.process.join(5)
        return cause_of_death(self.process.exitcode or 0)


class Workers:
    """Up to `count` processes, started when needed and reused until one dies or its GPU has failed."""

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
            ready = wait([worker.connection for worker in self._busy], min(max(soonest, 0), _POLL_SECONDS))
            for worker in list(self._busy):
                result = self._collect(worker, ready, timeout)
                if result is _PENDING:
                    continue
                task = worker.finish()
                if isinstance(result, Lost) or worker.is_spoiled:
                    self._busy.remove(worker)
                    worker.stop()
                    remaining = chain(worker.tasks, remaining)
                elif not worker.tasks:
                    self._busy.remove(worker)
                    self._idle.append(worker)
                if isinstance(result, Raised):
                    raise result.error
                yield task, result

    def _free_worker(self) -> _Worker:
        while self._idle and not self._idle[-1].process.is_alive():
            self._idle.pop().stop()
        self._busy.append(self._idle.pop() if self._idle else _Worker(self._imports, self._may_fork))
        return self._busy[-1]

    def _collect(self, worker: _Worker, ready: Sequence[Any], timeout: float) -> Any:
        """The result of the worker's first task, if that has ended."""
        has_died = not worker.process.is_alive()
        is_late = time.monotonic() >= worker.deadline(timeout)
        try:
            # A result that is already in the pipe counts, even if the worker has died or run out of time since.
            has_message = worker.connection in ready
            while has_message or ((has_died or is_late) and worker.connection.poll()):
                message = messages.receive(worker.connection)
                if isinstance(message, Ready):
                    worker.started, worker.is_ready, is_late = time.monotonic(), True, False
                elif isinstance(message, Checkpoint):
                    worker.started, worker.checkpoint, is_late = time.monotonic(), message, False
                elif isinstance(message, Spoiled):
                    worker.is_spoiled = True
                elif isinstance(message, Progress):
                    report_progress(*message)
                else:
                    return message
                has_message = False
        except (EOFError, OSError):
            has_died = True
        if not worker.is_ready and (has_died or is_late):
            raise SetupError(
                f"A worker process did not start: {worker.cause_of_death() if has_died else 'it took too long'}. "
                'A script that calls reprokit must do so under `if __name__ == "__main__":`.'
            )
        state = worker.checkpoint.state if worker.checkpoint else None
        if has_died:
            return Lost("crash", worker.cause_of_death(), state)
        return Lost("timeout", f"it did not finish in {worker.time_limit(timeout):g} s", state) if is_late else _PENDING
