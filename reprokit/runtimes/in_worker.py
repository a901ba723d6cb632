"""The worker's side: the loop that runs tasks, the messages that it sends, and what a task may ask of it."""

import gc
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from reprokit.backends.cuda.presence import has_lasting_error, missing_driver
from reprokit.errors import ReprokitError
from reprokit.progress import progress_listener
from reprokit.runtimes import messages
from reprokit.runtimes.user_modules import import_user_modules


class Ready:
    """A worker's first message. Its death before that says nothing about any task."""


class Spoiled:
    """Sent before a result, by a worker that must not be given another task."""


class Raised(NamedTuple):
    error: Exception


class Progress(NamedTuple):
    what: str
    done: int
    total: int


class Checkpoint(NamedTuple):
    state: Any
    is_own_work: bool


_connection: Any = None
_folder: str | None = None


def checkpoint(state: Any, is_own_work: bool = False) -> None:
    """Tell the parent how far the task has come, which it gives as `Lost.checkpoint` if this worker dies.

    The time-out starts anew. `is_own_work` says that reprokit works next, and not the runtime, so that a short time-out
    does not apply. Outside a worker this does nothing.
    """
    if _connection is not None:
        messages.send(_connection, Checkpoint(state, is_own_work))


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """In a worker it lies in a folder that the parent removes, so that a crash leaves no model behind."""
    return tempfile.TemporaryDirectory(prefix="reprokit-", dir=_folder, ignore_cleanup_errors=True)


def serve(connection: Any, imports: Sequence[str], folder: str) -> None:
    global _connection, _folder
    _connection, _folder = connection, folder
    # Collecting a forked copy of the parent's garbage could wait for threads that only the parent has.
    gc.freeze()
    if hasattr(os, "setsid"):
        # Whatever the runtime starts joins this new process group, and is killed with it.
        os.setsid()
    if sys.platform == "win32":
        import msvcrt

        # A crash must end the process, and not wait for someone to close a dialog.
        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # What a runtime prints must not end up in a report on standard output.
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    if "faulthandler" in sys.modules:
        sys.modules["faulthandler"].disable()
    progress_listener.set(lambda *progress: messages.send(connection, Progress(*progress)))
    import_user_modules(imports)
    messages.send(connection, Ready())
    may_use_gpu = not missing_driver()
    while True:
        try:
            function, tasks = messages.receive(connection)
        except EOFError:
            os._exit(0)
        for task in tasks:
            try:
                try:
                    result = function(task)
                finally:
                    if may_use_gpu and has_lasting_error():
                        messages.send(connection, Spoiled())
                messages.send(connection, result)
            except ReprokitError as error:
                messages.send(connection, Raised(error))
            except Exception:
                messages.send(connection, Raised(RuntimeError(f"A worker failed:\n{traceback.format_exc()}")))
