"""The command line. Each command parses, calls the API, and prints."""

import io
import os
import sys
import warnings

from reprokit.errors import ExecutionError, ReprokitError

_INTERRUPTED = 130


def main() -> None:
    import click

    from reprokit.cli.application import application
    from reprokit.cli.terminal import fail
    from reprokit.formats.text import printable

    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Status 1 says that the program differs. Click's own `main` also gives it for Ctrl-C and a closed pipe,
    # and Python for any exception.
    try:
        with application.make_context("reprokit", sys.argv[1:]) as context:
            application.invoke(context)
    except click.exceptions.Exit as ending:
        sys.exit(ending.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except ReprokitError as error:
        from reprokit.runtimes.outside import RuntimeFailure

        fail(str(error), 1 if isinstance(error, ExecutionError | RuntimeFailure) else 2)
    except RecursionError:
        fail("The program is nested too deeply for this command.", 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(2)
    except Exception:
        sys.excepthook(*sys.exc_info())
        fail("This is a fault in reprokit, and no verdict on the program.", 2)
