"""Ending a process together with everything that it started.

A watchdog runs this file as a script once its standard input closes, which happens however reprokit ends. It has to
be a process of its own, because no thread can run in a worker whose runtime is stuck while holding the GIL.
"""

import os
import shutil
import signal
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

_WAIT_THEN_RUN = "import sys; sys.stdin.read(); import runpy; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
"""Nearly every watchdog is dismissed, so it imports nothing until it is needed."""
_pipes: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _descendants(pid: int) -> Iterator[int]:
    """Linux lists them, also those that have left the process group."""
    children: list[str] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += (thread / "children").read_text().split()
    for child in map(int, children):
        yield child
        yield from _descendants(child)


def kill_tree(pid: int) -> None:
    """The process, its descendants, and the process group that it leads."""
    if sys.platform == "win32":
        # Only taskkill finds the descendants. Where it fails or is missing, the caller must still not wait for ever.
        with suppress(OSError):
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True)
        with suppress(OSError):
            os.kill(pid, signal.SIGTERM)
        return
    for member in [pid, *_descendants(pid)]:
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError, PermissionError):
                kill(member, signal.SIGKILL)


class Watchdog:
    """Kills the tree of `pid` and removes `folder` if this process ends before it has called `dismiss`."""

    def __init__(self, pid: int, folder: str) -> None:
        command = [sys.executable, "-I", "-S", "-c", _WAIT_THEN_RUN, __file__, str(pid), folder]
        # In a session of its own, or on Windows a group, so that Ctrl-C or a signal to our group does not end it too.
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin is not None
        self._pipe = self._process.stdin
        _pipes.add(self._pipe)

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def _close_inherited_pipes() -> None:
    """A forked child's copies would keep them open after its parent has died."""
    for pipe in list(_pipes):
        pipe.close()


if __name__ == "__main__":
    kill_tree(int(sys.argv[1]))
    shutil.rmtree(sys.argv[2], ignore_errors=True)
elif hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_pipes)
