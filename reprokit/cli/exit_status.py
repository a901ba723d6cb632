"""Running a command, and turning each way in which it can end into an exit status."""

import io
import os
import sys
import traceback
import warnings

import typer

from reprokit.cli.application import application_for
from reprokit.cli.terminal import say_error
from reprokit.errors import ExecutionError, ReprokitError
from reprokit.reports.text import message_lines
from reprokit.runtimes.failures import RuntimeFailure

_FAILS, _NO_VERDICT = 1, 2


def run_command_line() -> int:
    warnings.formatwarning = lambda message, *_, **__: "\n".join([*message_lines(f"warning: {message}"), ""])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        return _run_command()
    except BrokenPipeError:
        # Python flushes the streams once more as it exits, which must not fail again.
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        return _NO_VERDICT


def _run_command() -> int:
    """Returns the exit status. 1 means that the program differs or fails, so nothing else may end with it."""
    try:
        return application_for(sys.argv[1:])(prog_name="reprokit", standalone_mode=False) or 0
    except SystemExit as ending:
        # Typer exits with 1 on a closed pipe, and a user's code may do so too. Our commands raise `typer.Exit`.
        if isinstance(ending.code, str):
            say_error(ending.code)
        return _NO_VERDICT if ending.code == _FAILS or isinstance(ending.code, str) else ending.code or 0
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        say_error(error.format_message(), hint=f"Try '{context.command_path} --help'." if context else "")
    except (ExecutionError, RuntimeFailure) as error:
        say_error(str(error))
        return _FAILS
    except ReprokitError as error:
        say_error(str(error))
    except RecursionError:
        say_error("The program is nested too deeply for this command.")
    except Exception:
        say_error(f"This is a fault in reprokit, and no verdict on the program.\n{traceback.format_exc().rstrip()}")
    return _NO_VERDICT
