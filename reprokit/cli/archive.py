"""The archive commands."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from reprokit.bundles.archive import Archive
from reprokit.bundles.storage import read_bundle, require_bundle_name, write_bundle
from reprokit.cli import options
from reprokit.cli.terminal import say, say_json
from reprokit.replaying.suite import find_bundles

_folder = options.path("folder", "ARCHIVE")


@click.group()
def archive() -> None:
    """Keep many bundles in a folder that suits git.

    Example: reprokit archive add regressions/ bug.repro.zip
    """


def _count(entries: int) -> str:
    return f"{entries} {'entry' if entries == 1 else 'entries'}"


@archive.command()
@_folder
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
def add(folder: Path, paths: Sequence[str]) -> None:
    """Add bundles, making the archive if need be. Duplicates are dropped, and shared tensors stored once.

    A PATH is a bundle, a folder or a glob.

    Example: reprokit archive add failures/ bug.repro.zip
    """
    bundles = find_bundles(paths)
    target = Archive(folder, create=True)
    for path in bundles:
        entry, is_new = target.add(read_bundle(path), Path(path).name)
        say(f"{'Added' if is_new else 'Already there:'} {path} as {entry}")


@archive.command("list")
@_folder
@click.option("--op", default="", metavar="KIND", help="Only entries with this op, such as onnx.Conv or Conv.")
@click.option("--tag", default="", metavar="WORD", help="Only entries with this tag.")
@click.option("--status", type=click.Choice(["passing", "failing", "known-failure"]), help="As recorded.")
@click.option("--signature", default="", help="Only entries with this text in a failure's signature.")
@options.as_json
def list_entries(folder: Path, op: str, tag: str, status: str | None, signature: str, as_json: bool) -> None:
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


@archive.command()
@_folder
def verify(folder: Path) -> None:
    """Check every digest of every entry.

    Example: reprokit archive verify failures/
    """
    checked = Archive(folder)
    faults = list(checked.faults())
    for fault in faults:
        say(fault, "red")
    say(f"{_count(len(checked.paths()))}, {len(faults)} damaged.")
    sys.exit(bool(faults))


@archive.command()
@_folder
@click.argument("entry")
@options.output("The bundle to write.")
def extract(folder: Path, entry: str, output: Path) -> None:
    """Take an entry out as a bundle that stands alone.

    ENTRY is its name, or the start of its identity.

    Example: reprokit archive extract failures/ bug -o bug.repro.zip
    """
    require_bundle_name(output)
    write_bundle(read_bundle(Archive(folder).find(entry)), output)
    say(f"Wrote {output}.")
