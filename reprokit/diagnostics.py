"""Debug output of the compiler. It goes to the `reprokit` logger, which `REPROKIT_DEBUG` sends to standard error."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache

from reprokit.limits import integer_setting


class Debug(IntEnum):
    """The values of `REPROKIT_DEBUG`. Each includes those below it."""

    TIMINGS = 1
    PLAN = 2
    LOOPS = 3
    SOURCE = 4
    ASSEMBLY = 5


def _logging_level(detail: int) -> int:
    """Timings are logged at `logging.DEBUG`, and each further detail one level lower."""
    return max(logging.DEBUG + Debug.TIMINGS - detail, 1)


@cache
def _logger() -> logging.Logger:
    logger = logging.getLogger("reprokit")
    if detail := integer_setting("REPROKIT_DEBUG", 0):
        logger.setLevel(_logging_level(detail))
        logger.addHandler(logging.StreamHandler())
    return logger


def is_logged(detail: Debug) -> bool:
    return _logger().isEnabledFor(_logging_level(detail))


def debug(detail: Debug, text: Callable[[], str]) -> None:
    """`text` is called only if it will be logged, since plans and assembly are slow to print."""
    if is_logged(detail):
        _logger().log(_logging_level(detail), "%s", text())


@contextmanager
def timed(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    debug(Debug.TIMINGS, lambda: f"[time] {what}: {(time.perf_counter() - start) * 1e3:.2f} ms")
