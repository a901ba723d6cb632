"""The command line. Each command parses, calls the API, and prints."""

import os
import sys
import traceback
import warnings

import typer

from reprokit.cli import archive, debugging, inspection, running
from reprokit.cli.terminal import fail
from reprokit.errors import ExecutionError, ReprokitError
from reprokit.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"reprokit {VERSION}")
        raise typer.Exit


@app.callback()
def _root(version: bool = typer.Option(False, "--version", callback=_show_version, help="Print the version.")) -> None:
    """Record tensor programs, and replay them bit for bit on CPU and CUDA.

    Exit status: 0 it holds; 1 it differs or fails; 2 the input or the set-up is wrong, or something could not be checked.
    """


for _command in (
    running.record, running.replay, running.run, inspection.convert, inspection.diff, inspection.show,
    debugging.locate, debugging.reduce, debugging.fuzz, inspection.doctor,
):  # fmt: skip
    app.command()(_command)
app.add_typer(archive.app, name="archive")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="reprokit")
    except ReprokitError as error:
        from reprokit.backends.outside import RuntimeFailure

        fail(str(error), 1 if isinstance(error, ExecutionError | RuntimeFailure) else 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(2)
    except Exception:
        # Python would exit with 1, which here says that the program differs.
        traceback.print_exc()
        fail("This is a fault in reprokit, and no verdict on the program.", 2)
