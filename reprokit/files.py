"""Reading and writing files so that a failure has one clear message and loses nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from reprokit.errors import FormatError, SetupError

PathLike = str | os.PathLike[str]


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    """Open `path`, and put its name in front of any complaint about its content."""
    try:
        with open(path, "rb") as stream:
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
