"""Finding the bundles that paths stand for. What may be a bundle but cannot be read is listed, so that it fails."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from reprokit.bundles.names import (
    ARCHIVE_MARKER,
    ENTRIES,
    MANIFEST,
    PROGRAM,
    README,
    SUFFIX,
    TENSORS,
    archive_entries,
    archive_of,
    is_bundle_file,
    is_bundle_folder,
    is_hidden,
)
from reprokit.bundles.policy import Policy
from reprokit.bundles.storage import read_program
from reprokit.errors import FormatError, InputError, ReprokitError, suggestion
from reprokit.files import PathLike


def _bundles_under(top: str) -> Iterator[str]:
    """Links to folders are followed, and each folder is searched once, so that a cycle of links ends."""
    pending, visited = [top], set[str]()
    while pending:
        folder = pending.pop()
        if (real := os.path.realpath(folder)) in visited:
            continue
        visited.add(real)
        try:
            items = {item.name: item for item in sorted(os.scandir(folder), key=lambda item: item.name)}
        except OSError:
            yield folder
            continue
        if ARCHIVE_MARKER in items:
            yield from (os.path.join(folder, entry.relative_to(folder)) for entry in archive_entries(folder))
            items = {name: item for name, item in items.items() if name not in (ENTRIES, TENSORS)}
        elif archive_of(folder) or (items.keys() & {MANIFEST, PROGRAM, README} and is_bundle_folder(folder)):
            # The search goes on, since a bundle may have been unzipped among others.
            yield folder
            items.pop(TENSORS, None)
        # Unlike the method of an item, this does not raise for a link that leads to itself.
        folders = {item.path for item in items.values() if os.path.isdir(item)}
        for item in items.values():
            if item.path not in folders and (is_bundle_file(item.path) or _is_lost_folder(item)):
                yield item.path
        pending += sorted((path for path in folders if not is_hidden(os.path.basename(path))), reverse=True)


def _is_lost_folder(item: os.DirEntry[str]) -> bool:
    """Whether it is a link to nothing that is named like a folder, such as one to a disk that is not mounted."""
    may_be_bundles = not is_hidden(item.name) and Path(item.name).suffix.lower() in ("", ".zip")
    return may_be_bundles and item.is_symlink() and not os.path.exists(item)


def find_bundles(paths: Iterable[PathLike], keyword: str = "") -> list[str]:
    """Files, folders, archives and globs. A path that yields no bundle is an error: a typo must not pass as success."""
    found: dict[str, str] = {}
    for given in (os.fspath(path) for path in paths):
        matches = [given] if os.path.lexists(given) else sorted(glob.glob(given, recursive=True))
        bundles = [
            bundle for match in matches for bundle in (_bundles_under(match) if os.path.isdir(match) else [match])
        ]
        if not bundles:
            raise FormatError(
                f"{given}: there is no bundle (*{SUFFIX}) in it."
                if matches
                else f"{given}: there is no such file or folder."
            )
        for bundle in bundles:
            found.setdefault(os.path.realpath(bundle), bundle)
    chosen = [bundle for bundle in found.values() if keyword.lower() in Path(bundle).as_posix().lower()]
    if not chosen:
        raise InputError(f"No bundle has {keyword!r} in its path." if found else "No bundle is given.")
    return chosen


def take_shard(bundles: list[str], shard: str | None) -> list[str]:
    if not shard:
        return bundles
    index, _, count = shard.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise InputError(f"A shard is written I/N, with I from 1 to N, not {shard!r}.")
    return sorted(bundles)[int(index) - 1 :: int(count)]


def require_named_outputs(policy: Policy, bundles: Sequence[str]) -> None:
    """A tolerance for a misspelt output would be ignored, and the check would be looser than the user thinks."""
    outputs: set[str] = set()
    for path in bundles:
        if outputs >= policy.outputs.keys():
            return
        # A damaged bundle gets its own verdict later.
        with suppress(ReprokitError):
            outputs.update(read_program(path).output_names)
    if outputs and (stray := [name for name in policy.outputs if name not in outputs]):
        raise InputError(
            f"A tolerance is given for {stray[0]!r}, which is not an output of any bundle."
            f"{suggestion(stray[0], outputs)}"
        )
