"""Printing. Text from a file never reaches the terminal with its control characters."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from reprokit.formats.text import printable
from reprokit.progress import progress_listener

_QUIET_SECONDS, _LOGGED_EVERY_SECONDS = 0.3, 2.0


def _erase_progress() -> None:
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def say(text: str, colour: str | None = None, *, label: str = "", to_errors: bool = False) -> None:
    """With a label, only that is coloured."""
    _erase_progress()
    coloured, rest = (label, printable(text)) if label else (printable(text), "")
    wanted = False if os.environ.get("NO_COLOR") else True if os.environ.get("FORCE_COLOR") else None
    click.echo((click.style(coloured, fg=colour) if colour else coloured) + rest, err=to_errors, color=wanted)


def say_json(document: Any) -> None:
    """In ASCII, so that every name arrives as it is, and none can drive the terminal."""
    _erase_progress()
    print(json.dumps(document, indent=2))


def fail(message: str, status: int) -> NoReturn:
    say(message, "red", label="error: ", to_errors=True)
    sys.exit(status)


@contextmanager
def showing_progress() -> Iterator[None]:
    """On a terminal, one line that changes. In a log, a line now and then. Nothing for quick work."""
    due = time.monotonic() + _QUIET_SECONDS
    counts: dict[str, int] = {}
    quiet_until: dict[str, float] = {}

    def show(what: str, done: int, total: int) -> None:
        nonlocal due
        now = time.monotonic()
        # A step that starts again and again must not crowd out the count of what it is a part of.
        if done <= counts.get(what, -1):
            quiet_until[what] = now + _QUIET_SECONDS
        counts[what] = done
        if now >= max(due, quiet_until.get(what, 0)):
            line = printable(f"{what}: {done}/{total}" if total else f"{what}: {done}")
            is_terminal = sys.stderr.isatty()
            due = now + (0.05 if is_terminal else _LOGGED_EVERY_SECONDS)
            _erase_progress()
            print(
                line[: shutil.get_terminal_size().columns - 1] if is_terminal else line,
                end="" if is_terminal else "\n",
                file=sys.stderr,
                flush=True,
            )

    token = progress_listener.set(show)
    try:
        yield
    finally:
        progress_listener.reset(token)
        _erase_progress()
