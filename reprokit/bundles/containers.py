"""Where a bundle's files are: in a zip, in a folder that it was unzipped to, or in an archive."""

from __future__ import annotations

import os
import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Protocol

import numpy as np

from reprokit.errors import FormatError
from reprokit.files import PathLike, reading, require_size
from reprokit.formats.arrays import ZIP_ERRORS

MANIFEST, TENSORS, ARCHIVE_MARKER = "manifest.json", "tensors", "reprokit-archive.json"
_ALIGNMENT, _PADDING_FIELD, _PIECE = 64, 0xD935, 1 << 24
_LOCAL_HEADER_BYTES, _ZIP64_FIELD_BYTES = 30, 20


class Container(Protocol):
    def read(self, name: str) -> np.ndarray:
        """The bytes of a member."""


def write_zip(stream: BinaryIO, members: Mapping[str, Any]) -> None:
    """Sorted, with fixed times and no compression, so that the same members always give the same bytes."""
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in sorted(members.items()):
            entry, is_large = zipfile.ZipInfo(name), len(data) >= 1 << 30
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            header = _LOCAL_HEADER_BYTES + len(name) + 6 + _ZIP64_FIELD_BYTES * is_large
            padding = -(stream.tell() + header) % _ALIGNMENT
            entry.extra = struct.pack("<3H", _PADDING_FIELD, 2 + padding, _ALIGNMENT) + bytes(padding)
            with archive.open(entry, "w", force_zip64=is_large) as member:
                member.write(data)


class _Zip:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        require_size(sum(entry.file_size for entry in archive.infolist()), "it unpacks to")
        # Whoever unzips a bundle and zips it again often adds a top folder, and macOS adds one of its own.
        paths = {PurePosixPath(entry.filename.replace("\\", "/")): entry for entry in archive.infolist()}
        roots = [path.parent for path in paths if path.name == MANIFEST and "__MACOSX" not in path.parts]
        if len(roots) != 1:
            raise FormatError(f"it is a zip file, but not a bundle: it has {len(roots)} files named {MANIFEST}.")
        self._members = {
            str(path.relative_to(roots[0])): entry for path, entry in paths.items() if path.is_relative_to(roots[0])
        }

    def read(self, name: str) -> np.ndarray:
        if name not in self._members:
            raise FormatError(f"it lacks {name}.")
        data, filled = np.empty(self._members[name].file_size, np.uint8), 0
        try:
            with self._archive.open(self._members[name]) as member:
                while piece := member.read(_PIECE):
                    data[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
                    filled += len(piece)
        except ZIP_ERRORS as error:
            raise FormatError(f"it is damaged: {error}") from None
        return data[:filled]


def archive_of(folder: Path) -> Path | None:
    """The archive that a folder is an entry of."""
    root = Path(os.path.abspath(folder)).parent.parent.parent
    return root if (root / ARCHIVE_MARKER).is_file() else None


class _Folder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._shared = folder, archive_of(folder) or folder

    def read(self, name: str) -> np.ndarray:
        root = self._shared if name.startswith(f"{TENSORS}/") else self._folder
        path = root / name
        if not path.is_file() or not path.resolve().is_relative_to(root.resolve()):
            raise FormatError(f"it lacks {name}.")
        with reading(path) as stream:
            return np.fromfile(stream, np.uint8)


@contextmanager
def open_container(path: PathLike) -> Iterator[Container]:
    location = Path(path).parent if Path(path).name == MANIFEST else Path(path)
    if location.is_dir():
        try:
            yield _Folder(location)
        except FormatError as error:
            raise FormatError(f"{location}: {error}") from None
        return
    with reading(path) as stream:
        try:
            archive = zipfile.ZipFile(stream)
        except ZIP_ERRORS as error:
            raise FormatError(f"it is truncated, or is not a bundle: {error}.") from None
        yield _Zip(archive)
