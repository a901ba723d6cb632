"""The table of commands."""

import click

from reprokit.cli import archive, debugging, inspection, running
from reprokit.version import VERSION


@click.group(
    commands=[
        running.record, running.replay, running.run, inspection.convert, inspection.diff, inspection.show,
        debugging.locate, debugging.reduce, debugging.fuzz, inspection.doctor, archive.archive,
    ],
    context_settings={"max_content_width": 120},
)  # fmt: skip
@click.version_option(VERSION, message="reprokit %(version)s", help="Print the version.")
def application() -> None:
    """Record tensor programs, and replay them bit for bit on CPU and CUDA.

    Exit status: 0 it holds; 1 it differs or fails; 2 the input or the set-up is wrong,
    or something could not be checked.
    """
