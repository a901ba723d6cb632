"""Printing results, errors and progress."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from reprokit.progress import progress_listener
from reprokit.reports.text import json_text, message_lines, one_line

_QUIET_SECONDS, _LOGGED_EVERY_SECONDS = 0.3, 2.0


def _erase_progress() -> None:
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _echo(text: str, to_errors: bool = False) -> None:
    _erase_progress()
    is_coloured = False if os.environ.get("NO_COLOR") else True if os.environ.get("FORCE_COLOR") else None
    typer.echo(text, err=to_errors, color=is_coloured)


def say(*lines: str, colour: str | None = None) -> None:
    """Each argument is printed as exactly one line, whatever characters it holds."""
    if lines:
        text = "\n".join(map(one_line, lines))
        _echo(typer.style(text, fg=colour) if colour else text)


def say_labelled(label: str, colour: str, line: str) -> None:
    _echo(typer.style(label, fg=colour) + one_line(line))


def say_error(message: str, hint: str = "") -> None:
    _echo(typer.style("error: ", fg="red") + "\n".join(message_lines(message) + [hint] * bool(hint)), to_errors=True)


def say_json(document: Any) -> None:
    _echo(json_text(document))


@contextmanager
def showing_progress() -> Iterator[None]:
    """On a terminal, one line that changes. In a log, a line now and then. Nothing for quick work."""
    due = time.monotonic() + _QUIET_SECONDS
    counts: dict[str, int] = {}
    quiet_until: dict[str, float] = {}

    def show(what: str, done: int, total: int) -> None:
        nonlocal due
        now = time.monotonic()
        # An inner task that restarts often, such as compiling, must not hide the progress of the outer one.
        if done <= counts.get(what, -1):
            quiet_until[what] = now + _QUIET_SECONDS
        counts[what] = done
        if now >= max(due, quiet_until.get(what, 0)):
            line = one_line(f"{what}: {done}/{total}" if total else f"{what}: {done}")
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
