"""The table of commands."""

from typing import Annotated

import typer

from reprokit.cli import archive, comparing, debugging, exporting, inspection, recording, replaying
from reprokit.version import VERSION

# Plain help keeps brackets, as in [OUTPUT=]X, which Rich would take for markup.
application = typer.Typer(
    rich_markup_mode=None, pretty_exceptions_enable=False, context_settings={"max_content_width": 120}
)
for commands in (recording, replaying, inspection, comparing, debugging, exporting):
    application.add_typer(commands.application)
application.add_typer(archive.application, name="archive")


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        typer.echo(f"reprokit {VERSION}")
        raise typer.Exit()


@application.callback(invoke_without_command=True)
def reprokit(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Record tensor programs, and replay them bit for bit on CPU and CUDA.

    Exit status: 0 it holds; 1 it differs or fails; 2 the input or the set-up is wrong,
    or something could not be checked.
    """
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(2)
