"""Telling whoever listens how far a long task has come."""

from collections.abc import Callable
from contextvars import ContextVar

progress_listener: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("progress", default=None)


def report_progress(what: str, done: int, total: int) -> None:
    if listener := progress_listener.get():
        listener(what, done, total)
