"""Reading and writing files so that a failure has one clear message and loses nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from reprokit.errors import FormatError, SetupError
from reprokit.limits import FILE_LIMIT, Limit

PathLike = str | os.PathLike[str]
_LFS_POINTER = b"version https://git-lfs"


def require_size(size: int, verb: str, limit: Limit = FILE_LIMIT) -> None:
    if size > limit.bytes:
        raise FormatError(f"{verb} {limit.excess(size)}")


def is_inside(path: PathLike, folder: PathLike) -> bool:
    """Wherever links lead. The path need not exist."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def file_beside(owner: Path, location: str) -> Path:
    """The file that `owner` refers to as `location`, which must not lead out of its folder."""
    spelled, path = PureWindowsPath(location), owner.parent / location
    if not location or "\0" in location or spelled.anchor or ".." in spelled.parts or not _is_near(path, owner):
        raise FormatError(f"it refers to the file {location!r}, which leads out of its folder.")
    if not os.path.isfile(path):
        raise FormatError(f"it refers to the file {location!r}, which is missing. Keep the two together.")
    return path


def _is_near(path: Path, owner: Path) -> bool:
    """A Hugging Face cache links both a model and its data into one folder of blobs, which is why that one counts."""
    return is_inside(path, owner.parent) or Path(os.path.realpath(path)).parent == Path(os.path.realpath(owner)).parent


@contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Put the name of `path` in front of any complaint about its content."""
    try:
        yield
    except OSError as error:
        raise FormatError(f"{path}: cannot be read: {error.strerror or error}.") from None
    except RecursionError:
        raise FormatError(f"{path}: it is nested too deeply.") from None
    except MemoryError:
        raise SetupError(f"{path}: there is not enough memory to read it.") from None
    except FormatError as error:
        if str(error).startswith(f"{path}: "):
            raise
        raise FormatError(f"{path}: {error}") from None


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    with naming(path):
        if not os.path.isfile(path) and os.path.exists(path) and not os.path.isdir(path):
            raise FormatError("it is not a regular file.")
        with open(path, "rb") as stream:
            require_size(os.fstat(stream.fileno()).st_size, "it has")
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise FormatError("it is a Git LFS pointer, not the file itself. Fetch it with: git lfs pull")
            stream.seek(0)
            yield stream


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
