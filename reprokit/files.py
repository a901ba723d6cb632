"""Reading and writing files so that a failure has one clear message and loses nothing."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, NamedTuple

from reprokit.errors import FormatError, InputError, SetupError
from reprokit.limits import FILE_LIMIT, Limit

PathLike = str | os.PathLike[str]
_LFS_POINTER = b"version https://git-lfs"


class _Guard(NamedTuple):
    inputs: list[PathLike]
    outputs: list[PathLike]


_guard: ContextVar[_Guard | None] = ContextVar("guard", default=None)


def is_same_file(left: PathLike, right: PathLike) -> bool:
    """Whether both exist and are one file, under any spelling and through any link."""
    try:
        return os.path.samefile(left, right)
    except (OSError, ValueError):
        return False


def _require_distinct(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    for output in filter(os.path.exists, outputs):
        for path in inputs:
            if is_same_file(output, path):
                alias = "" if os.fspath(output) == os.fspath(path) else f" ({path})"
                raise InputError(
                    f"{output}: it is an input of this command{alias}, and would be lost. Name another file."
                )


@contextmanager
def protecting_inputs(outputs: Iterable[PathLike], inputs: Iterable[PathLike] = ()) -> Iterator[None]:
    """Refuse to write over `inputs`, or over any file that is read inside this block.

    The files that are read include those that nobody named, such as a model's external weights. Reading one of
    `outputs` fails at once, so that the mistake shows before a long run and not after it.
    """
    guard = _Guard(list(inputs), list(outputs))
    _require_distinct(guard.outputs, guard.inputs)
    token = _guard.set(guard)
    try:
        yield
    finally:
        _guard.reset(token)


def require_size(size: int, verb: str, limit: Limit = FILE_LIMIT) -> None:
    if size > limit.bytes:
        raise FormatError(f"{verb} {limit.excess(size)}")


def is_inside(path: PathLike, folder: PathLike) -> bool:
    """Whether `path` lies in `folder` once links are followed. It need not exist."""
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
    """The folder that `owner` links to also counts: a Hugging Face cache links a model and its data into one."""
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
    if guard := _guard.get():
        _require_distinct(guard.outputs, [path])
        guard.inputs.append(path)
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
def replacing(path: PathLike, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Write a file that appears under its name whole, or not at all.

    Without `sync` a power failure may leave it empty, which suits only files that can be made again.
    """
    if guard := _guard.get():
        _require_distinct([path], guard.inputs)
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        if target.exists() and not target.is_file():
            raise SetupError(f"{path}: cannot be written: it exists and is not a regular file.")
        with open(temporary, "xb") as stream:
            yield stream
            if sync:
                stream.flush()
                os.fsync(stream.fileno())
        with suppress(FileNotFoundError):
            os.chmod(temporary, target.stat().st_mode)
        os.replace(temporary, target)
    except OSError as error:
        raise SetupError(f"{path}: cannot be written: {error.strerror or error}.") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_file(path: PathLike, content: bytes) -> None:
    with replacing(path) as stream:
        stream.write(content)
