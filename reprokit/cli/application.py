"""The table of commands."""

import typer

from reprokit.cli import archive, debugging, inspection, running
from reprokit.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"reprokit {VERSION}")
        raise typer.Exit


@app.callback()
def _root(version: bool = typer.Option(False, "--version", callback=_show_version, help="Print the version.")) -> None:
    """Record tensor programs, and replay them bit for bit on CPU and CUDA.

    Exit status: 0 it holds; 1 it differs or fails; 2 the input or the set-up is wrong,
    or something could not be checked.
    """


for _command in (
    running.record, running.replay, running.run, inspection.convert, inspection.diff, inspection.show,
    debugging.locate, debugging.reduce, debugging.fuzz, inspection.doctor,
):  # fmt: skip
    app.command()(_command)
app.add_typer(archive.app, name="archive")
