"""Bounds on files and runs, and the environment variables that change them."""

import os
from typing import NamedTuple

from reprokit.errors import FormatError, SetupError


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
REPEATS_VARIABLE, _MOST_REPEATS = "REPROKIT_MAX_REPEATS", 4_000_000


def require_memory(size: int) -> None:
    if size > 1 << 20 and size > MEMORY_LIMIT.bytes:
        raise SetupError(f"Running this needs {MEMORY_LIMIT.excess(size)}")


def require_few_repeats(count: float) -> None:
    """A part that is stored once and used twice, sixty levels deep, makes a small file that nothing can walk."""
    limit = integer_setting(REPEATS_VARIABLE, _MOST_REPEATS)
    if count > limit:
        raise FormatError(
            f"its shared parts unfold to more than {limit:,} repeats. To raise that limit, set {REPEATS_VARIABLE}."
        )
