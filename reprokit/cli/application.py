"""The table of commands."""

from importlib import import_module

import click

from reprokit.version import VERSION

_MODULES = {
    "record": "recording",
    "replay": "replaying",
    "run": "recording",
    **dict.fromkeys(("convert", "diff", "show", "doctor"), "inspection"),
    **dict.fromkeys(("locate", "reduce", "fuzz"), "debugging"),
    "archive": "archive",
}


class _Commands(click.Group):
    """Imports only the command that is asked for."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        # For a name that is wrong, click suggests one of those that it has seen.
        for wanted in [name] if name in _MODULES else _MODULES:
            self.add_command(getattr(import_module(f"reprokit.cli.{_MODULES[wanted]}"), wanted))
        return super().get_command(context, name)


@click.group(cls=_Commands, context_settings={"max_content_width": 120})
@click.version_option(VERSION, message="reprokit %(version)s", help="Print the version.")
def application() -> None:
    """Record tensor programs, and replay them bit for bit on CPU and CUDA.

    Exit status: 0 it holds; 1 it differs or fails; 2 the input or the set-up is wrong,
    or something could not be checked.
    """
