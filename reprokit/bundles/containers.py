"""Where a bundle's files are: in a zip, in a folder that it was unzipped to, or in an archive."""

from __future__ import annotations

import os
import posixpath
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np

from reprokit.bundles.names import MANIFEST, TENSORS, archive_of, innermost
from reprokit.errors import FormatError
from reprokit.files import PathLike, is_inside, naming, reading, require_size
from reprokit.formats.zips import ZIP_ERRORS, open_zip
from reprokit.ir.mapped_files import map_file
from reprokit.limits import JSON_LIMIT

_ALIGNMENT, _UNPACKED_AT_ONCE = 64, 1 << 24
_PADDING_FIELD = 0xD935
"""The extra field that Android's zipalign defines for padding, which other readers skip."""
_LOCAL_HEADER, _ZIP64_FIELD_BYTES = struct.Struct("<26x2H"), 20
"""A member's own header ends with the lengths of its name and of its extra field."""
_LEAST_MAPPED_BYTES, _ENCRYPTED_FLAG = 1 << 17, 1


class Container(Protocol):
    def read(self, name: str, may_map: bool = False) -> np.ndarray:
        """The bytes of a member. With `may_map` they may be a view of the file, and the caller must verify them."""


def _require_json_size(name: str, size: int) -> None:
    """JSON has a lower limit than tensors, since it takes many times its size once it is parsed."""
    if name.endswith(".json"):
        require_size(size, f"its {name} has", JSON_LIMIT)


def write_zip(stream: BinaryIO, members: Mapping[str, Any]) -> None:
    """Sorted, with fixed times and no compression, so that the same members always give the same bytes."""
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in sorted(members.items()):
            entry, is_large = zipfile.ZipInfo(name), len(data) >= 1 << 30
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            header = _LOCAL_HEADER.size + len(name) + 6 + _ZIP64_FIELD_BYTES * is_large
            padding = -(stream.tell() + header) % _ALIGNMENT
            entry.extra = struct.pack("<3H", _PADDING_FIELD, 2 + padding, _ALIGNMENT) + bytes(padding)
            with archive.open(entry, "w", force_zip64=is_large) as member:
                member.write(data)


class ZipContainer:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._archive = stream, open_zip(stream, "a bundle")
        entries = self._archive.infolist()
        # Whoever unzips a bundle and zips it again often adds a top folder, and macOS adds one of its own.
        self._members = {posixpath.normpath(entry.filename.replace("\\", "/")): entry for entry in entries}
        roots = [
            path.removesuffix(MANIFEST)
            for path in self._members
            if f"/{path}".endswith(f"/{MANIFEST}") and "__MACOSX" not in path.split("/")
        ]
        if len(roots) != 1:
            raise FormatError(f"it is a zip file, but not a bundle: it has {len(roots)} files named {MANIFEST}.")
        self._root = roots[0]

    @cached_property
    def _mapped(self) -> np.ndarray:
        return map_file(self._stream)

    def read(self, name: str, may_map: bool = False) -> np.ndarray:
        if (entry := self._members.get(self._root + name)) is None:
            raise FormatError(f"it lacks {name}.")
        _require_json_size(name, entry.file_size)
        try:
            if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & _ENCRYPTED_FLAG:
                return self._unpack(entry)
            self._stream.seek(entry.header_offset)
            skipped = sum(_LOCAL_HEADER.unpack(self._stream.read(_LOCAL_HEADER.size)))
            start = self._stream.seek(skipped, os.SEEK_CUR)
        except (*ZIP_ERRORS, struct.error) as error:
            raise FormatError(f"it is damaged: {error}") from None
        if may_map and entry.file_size >= _LEAST_MAPPED_BYTES:
            return self._mapped[start : start + entry.file_size]
        data = np.empty(entry.file_size, np.uint8)
        if self._stream.readinto(data) != len(data) or zlib.crc32(data.data) != entry.CRC:  # type: ignore[attr-defined]
            raise FormatError(f"it is damaged: {name} does not match its checksum.")
        return data

    def _unpack(self, entry: zipfile.ZipInfo) -> np.ndarray:
        data, filled = np.empty(entry.file_size, np.uint8), 0
        with self._archive.open(entry) as member:
            while piece := member.read(_UNPACKED_AT_ONCE):
                data[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
                filled += len(piece)
        return data[:filled]


class _FolderContainer:
    def __init__(self, folder: Path) -> None:
        # Listing it raises the right error for a folder that is missing or may not be read.
        os.listdir(folder)
        self._folder, self._tensor_root = folder, archive_of(folder) or folder
        if not is_inside(folder, self._tensor_root):
            raise FormatError("it is a link that leads out of its archive.")

    def read(self, name: str, may_map: bool = False) -> np.ndarray:
        """Nothing is mapped, because each mapping keeps a file open, and a model may have thousands."""
        root = self._tensor_root if name.startswith(f"{TENSORS}/") else self._folder
        path = root / name
        if not path.is_file() or not is_inside(path, root):
            raise FormatError(f"it lacks {name}.")
        _require_json_size(name, path.stat().st_size)
        with reading(path) as stream:
            return np.fromfile(stream, np.uint8)


@contextmanager
def open_container(path: PathLike) -> Iterator[Container]:
    is_manifest = os.path.basename(path) == MANIFEST
    if is_manifest or os.path.isdir(path):
        folder = Path(path).parent if is_manifest else Path(path)
        with naming(folder):
            yield _FolderContainer(innermost(folder))
    else:
        with reading(path) as stream:
            yield ZipContainer(stream)
