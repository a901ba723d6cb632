"""Where a runtime under test runs: in this process, or in another Python environment."""

import atexit
import os
import pickle
import shutil
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from reprokit.errors import InputError, SetupError
from reprokit.runtimes import serving
from reprokit.runtimes.catalog import NEEDS_REPROKIT, UserFunction, find_runtime, require_packages
from reprokit.runtimes.failures import RuntimeFailure, as_exception
from reprokit.runtimes.forking import forbid_forking
from reprokit.runtimes.interface import SETUP, SortedError, sort_error
from reprokit.runtimes.neighbours import prefer_folder
from reprokit.runtimes.user_modules import folder_of
from reprokit.runtimes.watchdog import kill_tree
from reprokit.runtimes.workers import Lost, Workers, cause_of_death

Session = Callable[[dict[str, Any]], Any]
"""Runs one feed. It raises `RuntimeFailure` for a finding, and `SetupError` for a fault of the set-up."""
_SECONDS_TO_LOAD = 120


class LocalHost:
    """The runtime that is installed beside reprokit."""

    def __init__(self, name: str) -> None:
        self.name, self.runtime = name, find_runtime(name).runtime
        self._folder = folder_of(name.rpartition(":")[0]) if ":" in name else ""

    @property
    def is_loaded(self) -> bool:
        return "version" in vars(self)

    def _survives_fork(self) -> bool:
        declared = self.runtime.survives_fork
        return declared() if callable(declared) else declared

    def require_installed(self) -> None:
        require_packages(self.name)
        if not self._survives_fork() and any(package in sys.modules for package in self.runtime.packages[:1]):
            # The caller's own code may have run it.
            forbid_forking()

    @cached_property
    def version(self) -> str:
        """Asking for it loads the runtime."""
        require_packages(self.name)
        if not self._survives_fork():
            forbid_forking()
        try:
            return str(self.runtime.version())
        except Exception as error:
            raise as_exception(self.name, SortedError(SETUP, f"{type(error).__name__}: {error}", "")) from error

    @contextmanager
    def sorting_errors(self) -> Iterator[None]:
        """Around the runtime's own work, and nothing else."""
        prefer_folder(self._folder)
        _ = self.version
        try:
            yield
        except (SetupError, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise as_exception(self.name, sort_error(self.runtime, error)) from error

    def session(self, model: Path, options: Mapping[str, Any]) -> Session:
        prepared = cache(lambda: self.runtime.prepare(model, dict(options)))

        def run(feed: dict[str, Any]) -> Any:
            with self.sorting_errors():
                return prepared()(feed)

        return run


class OtherEnvironment:
    """The runtime of another Python, in one process that serves every model until it dies."""

    def __init__(self, name: str, python: str) -> None:
        found, interpreter = find_runtime(name), shutil.which(os.path.expanduser(python))
        if isinstance(found.runtime, UserFunction):
            raise InputError(f"{name} is a function, which takes no options. For python=, give it a method `prepare`.")
        if name in NEEDS_REPROKIT:
            raise InputError(
                f"{name} runs your functions inside reprokit, so it takes no python=. Install reprokit there."
            )
        if interpreter is None:
            raise SetupError(f"python={python}: there is no such program.")
        self.name, self.runtime = f"{name},python={python}", found.runtime
        # -E, because our PYTHONPATH could make it import our own copy of the runtime. The interpreter's links are not
        # followed, because a virtual environment is found by the link's place.
        files = [serving.__file__, str(found.module.__file__)]
        self._command = [os.path.abspath(interpreter), "-E", *map(os.path.abspath, files), found.attribute]
        self._process: subprocess.Popen[bytes] | None = None
        self._version: str | None = None
        self._finished: list[str] = []
        self._lock = threading.Lock()
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_to_parent)

    def require_installed(self) -> None:
        _ = self.version

    @property
    def version(self) -> str:
        with self._lock:
            if self._version is None:
                self._start()
                self._stop()
        return str(self._version)

    def session(self, model: Path, options: Mapping[str, Any]) -> Session:
        def run(feed: dict[str, Any]) -> Any:
            with self._lock:
                if self._process is None:
                    self._start()
                finished = [self._finished.pop() for _ in range(len(self._finished))]
                return serving.decode(self._exchange((str(model), dict(options), serving.encode(feed), finished)))

        weakref.finalize(run, self._finished.append, str(model))
        return run

    def _start(self) -> None:
        try:
            self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._version = self._exchange(None)
        except (OSError, RuntimeFailure) as error:
            raise SetupError(
                f"{self.name} did not start: {error}. It needs Python 3.8 or later, with the runtime and NumPy."
            ) from None
        except SetupError:
            self._stop()
            raise

    def _exchange(self, request: Any) -> Any:
        process = self._process
        assert process is not None and process.stdin is not None and process.stdout is not None
        try:
            if request is not None:
                serving.send(process.stdin, request)
            status, answer = serving.receive(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            self._stop()
            raise RuntimeFailure(cause_of_death(process.returncode), status="crash") from None
        except BaseException:
            # Its answer to this request must not be taken for that to the next.
            self._stop()
            raise
        if status != "ok":
            raise as_exception(self.name, SortedError(*answer))
        return answer

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            if process.poll() is None:
                kill_tree(process.pid)
            with suppress(OSError), process:
                pass

    def _leave_to_parent(self) -> None:
        if self._process is not None:
            for pipe in filter(None, (self._process.stdin, self._process.stdout)):
                pipe.close()
        self._process, self._lock = None, threading.Lock()


Host = LocalHost | OtherEnvironment


def host_of(name: str, python: str | None) -> Host:
    found = find_runtime(name)
    if isinstance(found.runtime, UserFunction) and python is None:
        return LocalHost(name)
    # A relative name may mean another file after a change of folder, so what it resolves to is part of the key.
    return _host(name, python, found, python and os.path.abspath(python))


@cache
def _host(name: str, python: str | None, *resolved: Any) -> Host:
    return LocalHost(name) if python is None else OtherEnvironment(name, python)


def runtime_version(host: Host) -> str:
    """A runtime that this process has not loaded is asked in a worker, since it may have just crashed in another."""
    if isinstance(host, OtherEnvironment) or isinstance(host.runtime, UserFunction) or host.is_loaded:
        return host.version
    return _version_in_worker(host)


@cache
def _version_in_worker(host: LocalHost) -> str:
    with Workers(1, _SECONDS_TO_LOAD) as workers:
        version = workers.call(_local_version, host.name)
    if isinstance(version, Lost):
        raise SetupError(f"{host.name} cannot even be loaded: {version.message}.")
    return version


def _local_version(name: str) -> str:
    return host_of(name, None).version
