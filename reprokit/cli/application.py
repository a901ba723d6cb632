"""The table of commands."""

from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from reprokit.version import VERSION

COMMANDS = {
    "recording": ("record", "run"),
    "replaying": ("replay",),
    "inspection": ("convert", "diff", "show", "doctor"),
    "comparing": ("compare",),
    "debugging": ("locate", "reduce", "fuzz"),
    "exporting": ("export",),
    "archive": ("archive",),
}
"""For each module of this package, the commands that it declares."""


def application_for(arguments: Sequence[str]) -> typer.Typer:
    """Only the command that comes first is declared, if one does, since Typer builds a validator for every option."""
    # Plain help keeps brackets, as in [OUTPUT=]X, which Rich would take for markup.
    application = typer.Typer(
        rich_markup_mode=None, pretty_exceptions_enable=False, context_settings={"max_content_width": 120}
    )
    application.callback(invoke_without_command=True)(reprokit)
    for module in [module for module, names in COMMANDS.items() if arguments and arguments[0] in names] or COMMANDS:
        application.add_typer(import_module(f"{__package__}.{module}").application)
    return application


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        typer.echo(f"reprokit {VERSION}")
        raise typer.Exit()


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
