"""The source files that this process runs, so that a cache key can cover the running code.

Modules are imported at different times, and the package can be upgraded in between. So the files are noted when the
package is first imported, and their contents stand for the running code only for as long as none of them has changed.
"""

import os
import sys
from collections.abc import Iterator
from zipimport import zipimporter

_PACKAGE_FOLDER = os.path.dirname(os.path.abspath(__file__))
_ZIP_FILE = __spec__.loader.archive if isinstance(__spec__.loader, zipimporter) else None


def is_ours(definition: object) -> bool:
    """Whether a class or function is defined in this package."""
    return getattr(definition, "__module__", "").partition(".")[0] == __package__


def _python_files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            # On Windows the listing already holds this, while `os.stat` would open each file.
            yield entry.path, entry.stat()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _python_files(entry.path)


def _stamps() -> dict[str, tuple[int, ...]]:
    """For each file, what any write or replacement changes. Empty if the files cannot be listed."""
    try:
        statuses = {_ZIP_FILE: os.stat(_ZIP_FILE)} if _ZIP_FILE else dict(_python_files(_PACKAGE_FOLDER))
    except OSError:
        return {}
    return {path: (own.st_ino, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for path, own in statuses.items()}


_stamps_at_import = _stamps()
_checked_module_count, _is_unchanged = -1, bool(_stamps_at_import)


def is_unchanged(*, look_again: bool = False) -> bool:
    """Whether the files are still those that this process has imported, and will import.

    The running code changes only with an import, so the files are looked at only after one, or on request.
    """
    global _checked_module_count, _is_unchanged
    if _is_unchanged and (look_again or _checked_module_count != len(sys.modules)):
        count = len(sys.modules)
        _is_unchanged = _stamps() == _stamps_at_import
        _checked_module_count = count
    return _is_unchanged


def _read_folder() -> Iterator[tuple[str, bytes]]:
    for path in _stamps_at_import:
        with open(path, "rb", buffering=0) as stream:
            yield path[len(_PACKAGE_FOLDER) + 1 :].replace(os.sep, "/"), stream.read()


def _read_zip(path: str) -> Iterator[tuple[str, bytes]]:
    from zipfile import ZipFile

    prefix = os.path.relpath(_PACKAGE_FOLDER, path).replace(os.sep, "/") + "/"
    with ZipFile(path) as archive:
        for name in archive.namelist():
            if name.startswith(prefix) and name.endswith(".py"):
                yield name.removeprefix(prefix), archive.read(name)


def read_sources() -> dict[str, bytes]:
    """The running code, by path within the package. Empty if it cannot be known, as in a build without sources."""
    if not is_unchanged():
        return {}
    try:
        sources = dict(sorted(_read_zip(_ZIP_FILE) if _ZIP_FILE else _read_folder()))
    except OSError:
        return {}
    return sources if is_unchanged(look_again=True) else {}
