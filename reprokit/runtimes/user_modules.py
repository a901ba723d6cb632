"""Importing the modules that a user names, with `--import` or as `MODULE:OBJECT`."""

import os
import sys
from collections.abc import Iterable
from hashlib import sha256
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from reprokit.errors import SetupError
from reprokit.runtimes.neighbours import add_folder, prefer_folder


def import_user_module(name: str) -> ModuleType:
    """A module by name, looked for in the current folder too, or a `.py` file by path."""
    try:
        add_folder(os.getcwd())
        add_folder(folder_of(name))
        prefer_folder(folder_of(name))
        return _import_file(Path(name).resolve()) if name.endswith(".py") else import_module(name)
    except (Exception, SystemExit) as error:
        raise SetupError(f"The module {name!r} cannot be imported: {type(error).__name__}: {error}") from error


def import_user_modules(names: Iterable[str]) -> list[str]:
    """Returns the names, for the workers that must import them too."""
    listed = list(names)
    for name in listed:
        import_user_module(name)
    return listed


def folder_of(name: str) -> str:
    """Where the module's own imports are looked for."""
    return str(Path(name).resolve().parent) if name.endswith(".py") else os.getcwd()


def _import_file(path: Path) -> ModuleType:
    """Under its stem if `import STEM` finds this very file, so that it runs once. Otherwise under a unique name."""
    if not path.is_file():
        raise FileNotFoundError("there is no such file")
    if path.stem.isidentifier() and _file_of(path.stem) == path:
        return import_module(path.stem)
    name = f"_reprokit_user_{sha256(os.fsencode(path)).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _file_of(name: str) -> Path | None:
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = getattr(find_spec(name), "origin", None)
    return Path(origin).resolve() if origin else None
