"""The command line. Each command parses, calls the API, and prints."""

import gc
import io
import os
import sys
import traceback
import warnings

from reprokit.errors import ExecutionError, ReprokitError
from reprokit.runtime import paused_collector


def main() -> None:
    # Imports are most of a short command's time, and what they make is never garbage.
    with paused_collector():
        from reprokit.backends.outside import RuntimeFailure
        from reprokit.cli.application import app
        from reprokit.cli.terminal import fail

        gc.freeze()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="reprokit")
    except ReprokitError as error:
        fail(str(error), 1 if isinstance(error, ExecutionError | RuntimeFailure) else 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(2)
    except Exception:
        # Python would exit with 1, which here says that the program differs.
        traceback.print_exc()
        fail("This is a fault in reprokit, and no verdict on the program.", 2)
