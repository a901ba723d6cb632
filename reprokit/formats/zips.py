"""Opening a zip file so that it cannot unpack to more than it declares."""

import os
import zipfile
import zlib
from typing import BinaryIO

from reprokit.errors import FormatError
from reprokit.files import require_size

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError, OSError)
# Python unpacks bzip2 and LZMA without a bound, whatever size is declared: a kilobyte can become a gigabyte.
_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_BEST_DEFLATE_RATIO = 1032


def open_zip(stream: BinaryIO, what: str) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(stream)
    except ZIP_ERRORS as error:
        raise FormatError(f"it is truncated, or is not {what}: {error}.") from None
    for entry in archive.infolist():
        if entry.compress_type not in _BOUNDED_METHODS:
            raise FormatError(
                f"its member {entry.filename!r} is damaged, or is compressed by another method than deflate. "
                "Unzip it, and zip it again in the default way."
            )
    declared = sum(entry.file_size for entry in archive.infolist())
    if declared > _BEST_DEFLATE_RATIO * stream.seek(0, os.SEEK_END):
        raise FormatError("it is damaged: it declares more content than it could hold.")
    require_size(declared, "it unpacks to")
    return archive


def is_content(entry: zipfile.ZipInfo) -> bool:
    """Whether the entry is a file, other than the metadata files that macOS adds to a zip."""
    parts = entry.filename.split("/")
    return parts[-1] not in ("", ".DS_Store") and parts[0] != "__MACOSX"
