"""Compiled code and plans on disk. A stale entry would give a wrong verdict, so a key covers all that it depends on."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from reprokit import source_files
from reprokit.errors import SetupError
from reprokit.files import replacing
from reprokit.ir.digests import Digest
from reprokit.ir.functions import EnvFunc
from reprokit.ir.nodes import loaded_node_class
from reprokit.ir.program import Program
from reprokit.ir.registry import is_built_in
from reprokit.limits import CACHE_LIMIT
from reprokit.version import NUMERICS, VERSION

_CHECKSUM_BYTES = 32
_PRUNE_EVERY = 1000
KERNEL_LAYERS = ("ir/", "loops/", "plan/", "backends/", "numba_internals.py")
"""The code that turns a kernel's text into machine code. A change elsewhere leaves compiled kernels valid."""
_stored = 0


@cache
def _folder(given: str | None, *home: str | None) -> Path:
    """`home` holds the variables that the default depends on, so that a change in them is not hidden by `cache`."""
    if not given:
        import platformdirs

        given = platformdirs.user_cache_dir("reprokit")
    return Path(given) / "kernels"


def cache_folder() -> Path:
    return _folder(*map(os.environ.get, ("REPROKIT_CACHE_DIR", "XDG_CACHE_HOME", "HOME")))


class _CodeDigests(NamedTuple):
    package: bytes
    kernel_layers: bytes


@cache
def _code_digests() -> _CodeDigests | None:
    """Of the running code, with its version, its numerics and the Python ABI. None if that code cannot be known."""
    if not (sources := source_files.read_sources()):
        return None
    # The suffix of an extension module names the ABI and the platform, as in `.cpython-311-x86_64-linux-gnu.so`.
    facts = [VERSION, str(NUMERICS), sys.implementation.cache_tag, *EXTENSION_SUFFIXES]
    package, kernel_layers = Digest("package").strings(facts), Digest("kernel layers").strings(facts)
    for path, content in sources.items():
        file_digest = path.encode() + blake3(content).digest()
        package.raw(file_digest)
        if path.startswith(KERNEL_LAYERS):
            kernel_layers.raw(file_digest)
    return _CodeDigests(package.finish(), kernel_layers.finish())


def _key(code: bytes, parts: Sequence[str | bytes]) -> str:
    digest = Digest("entry").raw(code)
    for part in parts:
        digest.raw(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
    return digest.finish()[:20].hex()


def cache_key(*parts: str | bytes) -> str:
    """The key of an entry that follows from `parts` and from any of our code."""
    digests = _code_digests()
    return _key(digests.package if digests else b"", parts)


def kernel_key(*parts: str | bytes) -> str:
    """The key of compiled code. `parts` must include the toolchain and the target."""
    digests = _code_digests()
    return _key(digests.kernel_layers if digests else b"", parts)


def uses_only_our_code(program: Program) -> bool:
    """Whether `cache_key` covers all the code that the program's results depend on. Ask again before storing.

    It does not cover an env function, a user's lowering rule, or a node of a user's class that lowers its own op.
    The rules of an installed dialect count only once they have been loaded, as they are after a run.
    """
    for own in program.with_inner():
        node_keys = (tag.lstrip("*").partition("(")[0] for tag in own.columns.table.tags if tag.endswith(")"))
        classes = filter(None, map(loaded_node_class, node_keys))
        if any(node is EnvFunc or (hasattr(node, "lower") and not source_files.is_ours(node)) for node in classes):
            return False
        if not all(map(is_built_in, own.columns.kinds)):
            return False
    return True


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as stream:
        return stream.read()


def _is_private(folder: Path) -> bool:
    """Entries are machine code that we run, so nobody else may be able to put one there."""
    try:
        status = os.stat(folder)
    except OSError:
        return False
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _is_code_known(*, look_again: bool = False) -> bool:
    return _code_digests() is not None and source_files.is_unchanged(look_again=look_again)


def unusable_reason() -> str:
    """Why nothing can be stored, or nothing if entries can be."""
    if not _is_code_known(look_again=True):
        return "reprokit's source files are missing, or have changed since this process started"
    folder = cache_folder()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return "" if os.path.isdir(folder) and _is_private(folder) else "it cannot be made, or others can write to it"


def find(key: str) -> bytes | None:
    """The entry for `key`, unless it is missing or damaged."""
    folder = cache_folder()
    try:
        entry = _read(f"{folder}/{key}") if _is_code_known() and _is_private(folder) else b""
    except OSError:
        return None
    content = entry[_CHECKSUM_BYTES:]
    return content if entry[:_CHECKSUM_BYTES] == _checksum(key, content) else None


def store(key: str, content: bytes) -> None:
    """Does nothing if the cache cannot be used."""
    global _stored
    if not unusable_reason():
        if _stored % _PRUNE_EVERY == 0:
            prune(CACHE_LIMIT.bytes)
        _stored += 1
        with suppress(SetupError), replacing(cache_folder() / key, sync=False) as stream:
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
