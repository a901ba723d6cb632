"""Keeping apart the modules that lie beside a user's runtimes.

Two checkouts of one runtime, as in `-b old/mine.py:run -b new/mine.py:run`, have helper modules of the same names.
Python keeps one module for each name, so the second runtime would silently run the first one's code.
"""

import os
import sys
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType

_names_in: dict[str, frozenset[str]] = {}
"""The top-level modules of each folder from which a user's code may be imported."""
_set_aside: dict[str, dict[str, ModuleType]] = {}
_NEVER_SWAPPED = frozenset({"__main__", "reprokit"})
_preferred = ""


def add_folder(folder: str) -> None:
    """At the end of the search path, so that a user's `json.py` hides nothing."""
    if folder not in _names_in:
        _names_in[folder] = frozenset(module.name for module in iter_modules([folder])) - _NEVER_SWAPPED
    if folder not in sys.path:
        sys.path.append(folder)


def prefer_folder(folder: str) -> None:
    """From now on, a name that several of the folders have means the module in this one."""
    global _preferred
    if folder == _preferred or folder not in _names_in:
        return
    _preferred = folder
    for other, names in _names_in.items():
        if other != folder and (shared := names & _names_in[folder]):
            _unload(shared, other)
            _search_before(folder, other)
    sys.modules.update(_set_aside.pop(folder, {}))


def _unload(names: frozenset[str], folder: str) -> None:
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names}
    loaded = {name for name, file in files.items() if file and _folder_of(file) == folder}
    for name in [name for name in sys.modules if name.partition(".")[0] in loaded]:
        _set_aside.setdefault(folder, {})[name] = sys.modules.pop(name)


def _folder_of(file: str) -> str:
    path = Path(file)
    return os.path.realpath(path.parents[1] if path.stem == "__init__" else path.parent)


def _search_before(folder: str, other: str) -> None:
    entries = list(map(os.path.realpath, sys.path))
    if other in entries and folder in entries and entries.index(other) < entries.index(folder):
        sys.path.insert(entries.index(other), sys.path.pop(entries.index(folder)))
