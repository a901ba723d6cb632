"""State of the process that results or speed depend on: settings, the float mode, the collector."""

import ctypes
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from reprokit.errors import FormatError, SetupError


class Debug(IntEnum):
    """What `REPROKIT_DEBUG` prints. Each level includes those below it."""

    TIMINGS = 1
    PLAN = 2
    LOOPS = 3
    SOURCE = 4
    ASSEMBLY = 5


def integer_setting(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise SetupError(f"{name} is {text!r}, but it must be a whole number.")
    return int(text)


class Limit(NamedTuple):
    """A bound in mebibytes, which an environment variable can change."""

    variable: str
    default: int

    @property
    def bytes(self) -> int:
        return integer_setting(self.variable, self.default) << 20

    def excess(self, size: int) -> str:
        return f"{-(-size >> 20):,} MiB, and the limit is {self.bytes >> 20:,}. To raise it, set {self.variable}."


FILE_LIMIT = Limit("REPROKIT_MAX_FILE_MB", 32768)
JSON_LIMIT = Limit("REPROKIT_MAX_JSON_MB", 256)
MEMORY_LIMIT = Limit("REPROKIT_MAX_MEMORY_MB", 32768)
CACHE_LIMIT = Limit("REPROKIT_CACHE_MB", 1024)
_REPEATS_VARIABLE, _MOST_REPEATS = "REPROKIT_MAX_REPEATS", 4_000_000


def require_memory(size: int) -> None:
    if size > 1 << 20 and size > MEMORY_LIMIT.bytes:
        raise SetupError(f"Running this needs {MEMORY_LIMIT.excess(size)}")


def require_few_repeats(count: float) -> None:
    """A part that is stored once and used twice, sixty levels deep, makes a small file that nothing can walk."""
    limit = integer_setting(_REPEATS_VARIABLE, _MOST_REPEATS)
    if count > limit:
        raise FormatError(
            f"its shared parts unfold to more than {limit:,} repeats. To raise that limit, set {_REPEATS_VARIABLE}."
        )


@cache
def debug_level() -> int:
    return integer_setting("REPROKIT_DEBUG", 0)


def debug(level: Debug, text: Callable[[], str]) -> None:
    if debug_level() >= level:
        print(text(), file=sys.stderr)


@contextmanager
def timed(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    debug(Debug.TIMINGS, lambda: f"[time] {what}: {(time.perf_counter() - start) * 1e3:.2f} ms")


progress_listener: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("progress", default=None)


def report_progress(what: str, done: int, total: int) -> None:
    if listener := progress_listener.get():
        listener(what, done, total)


@contextmanager
def paused_collector() -> Iterator[None]:
    """Making many objects in a row triggers collections that can free nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@cache
def _float_environment() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """The C library, and its FE_DFL_ENV."""
    if sys.platform == "win32":
        library = ctypes.PyDLL("ucrtbase")
        return library, ctypes.cast(_WINDOWS_DEFAULT, ctypes.c_void_p)
    library = ctypes.PyDLL(None)
    if sys.platform == "darwin":
        return library, ctypes.c_void_p(ctypes.addressof(ctypes.c_char.in_dll(library, "_FE_DFL_ENV")))
    return library, ctypes.c_void_p(-1)


@cache
def float_mode_addresses() -> list[int]:
    """Of `fegetenv`, `fesetenv` and the default environment, for compiled code that does as `ieee_mode` does."""
    library, default = _float_environment()
    pointers = (ctypes.cast(pointer, ctypes.c_void_p) for pointer in (library.fegetenv, library.fesetenv, default))
    return [pointer.value or 0 for pointer in pointers]


# The Universal C Runtime defines its default environment in a header, not in the library.
_WINDOWS_DEFAULT = (ctypes.c_uint32 * 2)(0x3F00003F, 0)


_Environment = ctypes.c_uint64 * 8


class ieee_mode:
    """Round to nearest and keep subnormals in this thread, whatever another library has set."""

    def __enter__(self) -> None:
        library, default = _float_environment()
        self._saved = _Environment()
        library.fegetenv(self._saved)
        library.fesetenv(default)

    def __exit__(self, *error: object) -> None:
        _float_environment()[0].fesetenv(self._saved)
