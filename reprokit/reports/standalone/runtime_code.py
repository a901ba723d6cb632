"""The part of a script that talks to the runtime. It defines `version`, and a function like an adapter's `prepare`."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from reprokit.reports.standalone.excerpts import excerpt
from reprokit.runtimes import interface
from reprokit.runtimes.catalog import BUILT_IN, UserFunction, find_runtime
from reprokit.runtimes.options import default_of
from reprokit.runtimes.user_modules import folder_of

_MOST_COPIED_LINES = 90
_COPIES = "runtime"


class UserRuntime(NamedTuple):
    """A runtime that the script imports."""

    module: str
    attribute: str
    is_function: bool | None
    """With None, the script finds that out."""
    places: list[str]
    """Further folders to look for the module in, relative to the script."""


@dataclass
class RuntimeCode:
    source: str = ""
    entry: str = "prepare"
    imports: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    """Those of `classify` and `SetupFault` that it defines, among others."""
    files: dict[str, Path] = field(default_factory=dict)
    """What to copy beside the script, by its path there."""
    user: UserRuntime | None = None


def takes_objects(name: str) -> bool:
    return name in BUILT_IN and hasattr(find_runtime(name).module, "prepare_object")


def adapter_code(
    name: str, options: dict[str, Any], *, is_object: bool, is_plain: bool, is_inline: bool, classifies: bool
) -> RuntimeCode:
    """Of a runtime that ships with reprokit. `is_plain` says that all values are arrays of NumPy's own numbers."""
    found = find_runtime(name)
    module, declared = found.module, found.runtime.options
    guarded = declared.keys() & getattr(module, "guarded_options", ())
    is_usual = all(options[key] == default_of(declared[key]) for key in guarded)
    entry = "prepare_object" if is_object else "prepare"
    entry += "_plainly" * (is_plain and is_usual and hasattr(module, f"{entry}_plainly"))
    wanted = ["version", entry, *["classify"] * (classifies and hasattr(module, "classify"))]
    part = excerpt(module, wanted)
    if is_inline or part.source.count("\n") <= _MOST_COPIED_LINES:
        return RuntimeCode(part.source, entry, part.imports, part.names)
    wanted += part.names & {"SetupFault"}
    source = f"from adapter import {', '.join(sorted(wanted))}"
    return RuntimeCode(source, entry, [], part.names, {"adapter.py": Path(str(module.__file__))})


def unloaded_user_code(recorded_name: str) -> RuntimeCode:
    """For a `MODULE:OBJECT` that only a bundle names, and that therefore must not be imported."""
    module, _, attribute = recorded_name.rpartition(":")
    return RuntimeCode(user=UserRuntime(module, attribute, None, []))


def user_code(name: str, folder: Path) -> RuntimeCode:
    """One file of the user's goes along as a copy. The script prefers the original, so that it sees a fix."""
    found, given = find_runtime(name), name.rpartition(":")[0]
    module = Path(given).stem if given.endswith(".py") else found.module.__name__
    file, files, places = Path(found.module.__file__ or "").resolve(), {}, []
    if given and file.suffix == ".py" and file.parent == Path(folder_of(given)).resolve():
        files[f"{_COPIES}/{module}.py"] = file
        # Any other way to the original would give away names of the user's folders.
        if file.parent in folder.resolve().parents:
            places.append(Path(os.path.relpath(file.parent, folder.resolve())).as_posix())
    if any(value is sys.modules["reprokit"] or value is interface.Runtime for value in vars(found.module).values()):
        files[f"{_COPIES}/reprokit.py"] = Path(interface.__file__)
    is_function = isinstance(found.runtime, UserFunction)
    user = UserRuntime(module, found.attribute, is_function, places + [_COPIES] * bool(files))
    return RuntimeCode(user=user, files=files)
