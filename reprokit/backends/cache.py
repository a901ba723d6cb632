"""Compiled code and plans on disk. A stale entry would give a wrong verdict, so a key covers all that it depends on."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from blake3 import blake3

from reprokit.errors import SetupError
from reprokit.files import replacing
from reprokit.ir.digests import Digest
from reprokit.limits import CACHE_LIMIT

_CHECKSUM_BYTES = 32
_PRUNE_EVERY = 1000
KERNEL_LAYERS = ("loops", "plan", "backends")
PLANNING_LAYERS = ("ir", "ops", "dialects", *KERNEL_LAYERS)
_stored = 0


@cache
def _folder(given: str | None, *home: str | None) -> Path:
    """`home` is what the default depends on."""
    if not given:
        import platformdirs

        given = platformdirs.user_cache_dir("reprokit")
    return Path(given) / "kernels"


def cache_folder() -> Path:
    return _folder(*map(os.environ.get, ("REPROKIT_CACHE_DIR", "XDG_CACHE_HOME", "HOME")))


@cache
def _source_digest(layer: str) -> bytes:
    digest = Digest("source")
    for folder, _, names in sorted(os.walk(Path(__file__).parent.parent / layer)):
        for name in sorted(names):
            if name.endswith(".py"):
                digest.raw(_read(os.path.join(folder, name)))
    return digest.finish()


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as stream:
        return stream.read()


def cache_key(*parts: str | bytes, layers: Sequence[str] = KERNEL_LAYERS) -> str:
    """`layers` are those whose code has a say in the entry."""
    digest = Digest("entry").raw(b"".join(map(_source_digest, layers)))
    for part in parts:
        digest.raw(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
    return digest.finish()[:20].hex()


def _is_private(folder: Path) -> bool:
    """Entries are machine code that we run, so nobody else may be able to put one there."""
    try:
        status = os.stat(folder)
    except OSError:
        return False
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def is_usable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.path.isdir(folder) and _is_private(folder)


def find(key: str) -> bytes | None:
    """The entry for `key`, unless it is missing or damaged."""
    folder = cache_folder()
    try:
        entry = _read(f"{folder}/{key}") if _is_private(folder) else b""
    except OSError:
        return None
    content = entry[_CHECKSUM_BYTES:]
    return content if entry[:_CHECKSUM_BYTES] == _checksum(key, content) else None


def store(key: str, content: bytes) -> None:
    """Where nothing can be written, nothing is kept."""
    global _stored
    folder = cache_folder()
    if is_usable(folder):
        if _stored % _PRUNE_EVERY == 0:
            prune(CACHE_LIMIT.bytes)
        _stored += 1
        with suppress(SetupError), replacing(folder / key) as stream:
            stream.write(_checksum(key, content) + content)


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    if (content := find(key)) is None:
        store(key, content := build())
    return content


def _checksum(key: str, content: bytes) -> bytes:
    return blake3(key.encode() + content).digest()


def entries() -> Sequence[tuple[Path, os.stat_result]]:
    found = []
    for path in cache_folder().glob("[0-9a-f]" * 40):
        with suppress(OSError):
            found.append((path, path.stat()))
    return found


def prune(limit_bytes: int) -> None:
    """Remove the entries that were used least recently, until the rest fit."""
    total = 0
    for path, status in sorted(entries(), key=lambda entry: -entry[1].st_atime):
        total += status.st_size
        if total > limit_bytes:
            with suppress(OSError):
                path.unlink()
