"""Reading and writing files so that a failure has one clear message and loses nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from reprokit.errors import FormatError, SetupError
from reprokit.runtime import FILE_LIMIT

PathLike = str | os.PathLike[str]
_LFS_POINTER = b"version https://git-lfs"


def require_size(size: int, verb: str) -> None:
    if size > FILE_LIMIT.bytes:
        raise FormatError(f"{verb} {FILE_LIMIT.excess(size)}")


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    """Open `path`, and put its name in front of any complaint about its content."""
    try:
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            raise FormatError("it is not a regular file.")
        with open(path, "rb") as stream:
            require_size(os.fstat(stream.fileno()).st_size, "it has")
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise FormatError("it is a Git LFS pointer, not the file itself. Fetch it with: git lfs pull")
            stream.seek(0)
            yield stream
    except OSError as error:
        raise FormatError(f"{path}: cannot be read: {error.strerror or error}.") from None
    except FormatError as error:
        if str(error).startswith(f"{path}: "):
            raise
        raise FormatError(f"{path}: {error}") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Write a file that appears under its name whole, or not at all."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        if target.exists() and not target.is_file():
            raise SetupError(f"{path}: cannot be written: it exists and is not a regular file.")
        with open(temporary, "xb") as stream:
            yield stream
        with suppress(FileNotFoundError):
            os.chmod(temporary, target.stat().st_mode)
        os.replace(temporary, target)
    except OSError as error:
        raise SetupError(f"{path}: cannot be written: {error.strerror or error}.") from None
    finally:
        with suppress(OSError):
            temporary.unlink()
