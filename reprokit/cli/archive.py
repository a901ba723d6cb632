"""The archive commands."""

from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

from reprokit.bundles.archive import Archive
from reprokit.bundles.storage import read_bundle, require_bundle_name, write_bundle
from reprokit.bundles.suite import find_bundles
from reprokit.cli import options
from reprokit.cli.terminal import say, say_json

app = Typer(no_args_is_help=True, help="Keep many bundles in a folder that suits git.")
Folder = Annotated[Path, Argument(metavar="ARCHIVE")]


def _count(entries: int) -> str:
    return f"{entries} {'entry' if entries == 1 else 'entries'}"


@app.command()
def add(
    folder: Folder, paths: Annotated[list[str], Argument(metavar="PATH", help="Bundles, folders or globs.")]
) -> None:
    """Add bundles, making the archive if need be. Duplicates are dropped, and shared tensors stored once.

    Example: reprokit archive add failures/ bug.repro.zip
    """
    bundles = find_bundles(paths)
    archive = Archive(folder, create=True)
    for path in bundles:
        entry, is_new = archive.add(read_bundle(path), Path(path).name)
        say(f"{'Added' if is_new else 'Already there:'} {path} as {entry}")


@app.command("list")
def list_entries(
    folder: Folder,
    op: Annotated[str, Option(metavar="KIND", help="Only entries with this op, such as onnx.Conv or Conv.")] = "",
    tag: Annotated[str, Option(metavar="WORD", help="Only entries with this tag.")] = "",
    status: Annotated[Literal["passing", "failing", "known-failure"] | None, Option(help="As recorded.")] = None,
    signature: Annotated[
        str, Option(metavar="TEXT", help="Only entries with this text in a failure's signature.")
    ] = "",
    as_json: options.AsJson = False,
) -> None:
    """List entries, grouped by the way in which they fail.

    Example: reprokit archive list failures/ --op Conv --status failing
    """
    entries = [
        entry
        for entry in Archive(folder).entries()
        if (not op or any(op in (kind, kind.rpartition(".")[2]) for kind in entry.ops))
        and (not tag or tag in entry.tags)
        and status in (None, entry.status)
        and signature in "\n".join(entry.signatures)
    ]
    if as_json:
        return say_json(list(map(asdict, entries)))
    groups = defaultdict(list)
    for entry in entries:
        groups["; ".join(entry.signatures) or "no failure recorded"].append(entry)
    for heading, members in sorted(groups.items(), key=lambda group: -len(group[1])):
        say(f"{heading} ({len(members)})", "cyan")
        for entry in members:
            tags = [f"#{name}" for name in entry.tags]
            cells = [entry.identity[:12], Path(entry.path).name, entry.status, entry.title, *tags]
            say("  " + "  ".join(filter(None, cells)))
    return say(f"{_count(len(entries))}.")


@app.command()
def verify(folder: Folder) -> None:
    """Check every digest of every entry.

    Example: reprokit archive verify failures/
    """
    archive = Archive(folder)
    faults = list(archive.faults())
    for fault in faults:
        say(fault, "red")
    say(f"{_count(len(archive.paths()))}, {len(faults)} damaged.")
    raise Exit(bool(faults))


@app.command()
def extract(
    folder: Folder,
    entry: Annotated[str, Argument(metavar="ENTRY", help="Its name, or the start of its identity.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The bundle to write.")],
) -> None:
    """Take an entry out as a bundle that stands alone.

    Example: reprokit archive extract failures/ bug -o bug.repro.zip
    """
    require_bundle_name(output)
    write_bundle(read_bundle(Archive(folder).find(entry)), output)
    say(f"Wrote {output}.")
