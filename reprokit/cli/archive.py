"""The archive commands."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from reprokit.api import archiving as api
from reprokit.bundles.archive import Archive
from reprokit.cli import options
from reprokit.cli.terminal import say, say_json
from reprokit.reports.archives import counted_entries, entry_groups

application = typer.Typer(
    name="archive",
)
_Folder = Annotated[Path, options.path_argument("ARCHIVE")]


@application.callback()
def archive() -> None:
    """Keep many bundles in a folder that suits git.

    Example: reprokit archive add regressions/ bug.repro.zip
    """


@application.command()
def add(folder: _Folder, paths: options.Bundles) -> None:
    """Add bundles, making the archive if need be. Duplicates are dropped, and shared tensors stored once.

    A PATH is a bundle, a folder or a glob.

    Example: reprokit archive add failures/ bug.repro.zip
    """
    for path, entry, is_new in api.add_bundles(folder, paths):
        say(f"{'Added' if is_new else 'Already there:'} {path} as {entry}")


@application.command("list")
def list_entries(
    folder: _Folder,
    op: Annotated[
        str, typer.Option(metavar="KIND", help="Only entries with this op, with or without its prefix.")
    ] = "",
    tag: Annotated[str, typer.Option(metavar="WORD", help="Only entries with this tag.")] = "",
    status: Annotated[Literal["passing", "failing", "known-failure"] | None, typer.Option(help="As recorded.")] = None,
    signature: Annotated[
        str, typer.Option(metavar="TEXT", help="Only entries with this text in a failure's signature.")
    ] = "",
    as_json: options.Json = False,
) -> None:
    """List entries, grouped by the way in which they fail.

    Example: reprokit archive list failures/ --op Conv --status failing
    """
    entries = api.find_entries(folder, op, tag, status, signature)
    if as_json:
        say_json(list(map(asdict, entries)))
        return
    for heading, lines in entry_groups(entries):
        say(heading, colour="cyan")
        say(*lines)
    say(f"{counted_entries(len(entries))}.")


@application.command()
def verify(folder: _Folder) -> None:
    """Check every digest of every entry.

    Example: reprokit archive verify failures/
    """
    checked = Archive(folder)
    faults = list(checked.faults())
    say(*faults, colour="red")
    say(f"{counted_entries(len(checked.paths()))}, {len(faults)} damaged.")
    raise typer.Exit(int(bool(faults)))


@application.command()
def extract(
    folder: _Folder,
    entry: Annotated[str, typer.Argument(metavar="ENTRY")],
    output: Annotated[Path, options.output_option("The bundle to write.")],
) -> None:
    """Take an entry out as a bundle that stands alone.

    ENTRY is its name, or the start of its identity.

    Example: reprokit archive extract failures/ bug -o bug.repro.zip
    """
    api.extract_entry(folder, entry, output)
    say(f"Wrote {output}.")
