"""Filling an archive, searching it, and taking bundles out."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from reprokit.api.outputs import bundle_output
from reprokit.bundles.archive import Archive, Entry
from reprokit.bundles.storage import read_bundle, write_bundle
from reprokit.files import PathLike
from reprokit.replaying.searching import find_bundles


def add_bundles(folder: PathLike, paths: Iterable[PathLike]) -> Iterator[tuple[str, Path, bool]]:
    """For each bundle as it is added: its path, its entry, and whether that is new."""
    bundles = find_bundles(paths)
    archive = Archive(folder, create=True)
    for path in bundles:
        yield path, *archive.add(read_bundle(path), Path(path).name)


def find_entries(folder: PathLike, op: str, tag: str, status: str | None, signature: str) -> list[Entry]:
    """The entries that meet every condition that is not empty."""
    return [
        entry
        for entry in Archive(folder).entries()
        if (not op or any(op in (kind, kind.rpartition(".")[2]) for kind in entry.ops))
        and (not tag or tag in entry.tags)
        and status in (None, entry.status)
        and signature in "\n".join(entry.signatures)
    ]


def extract_entry(folder: PathLike, entry: str, path: PathLike) -> None:
    with bundle_output(path):
        write_bundle(read_bundle(Archive(folder).find(entry)), path)
