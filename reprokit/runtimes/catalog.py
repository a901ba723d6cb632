"""Finding a runtime under test by its name: one of ours, one that a package registers, or a user's object."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from reprokit.backends import OWN_BACKENDS
from reprokit.errors import SetupError, missing_extra
from reprokit.runtimes.interface import Runtime, as_runtime
from reprokit.runtimes.user_modules import import_user_module

ENTRY_POINT_GROUP = "reprokit.runtimes"
BUILT_IN = {
    "inductor": ("reprokit.runtimes.adapters.pytorch:inductor", "torch"),
    "numba": ("reprokit.runtimes.jitted", ""),
    "onnxruntime": ("reprokit.runtimes.adapters.onnx_runtime", "onnx"),
    "openvino": ("reprokit.runtimes.adapters.open_vino", "openvino"),
    "paddle": ("reprokit.runtimes.adapters.paddle_paddle", ""),
    "torch": ("reprokit.runtimes.adapters.pytorch", "torch"),
    "tvm": ("reprokit.runtimes.adapters.apache_tvm", "tvm"),
}
"""For each name, its adapter as MODULE or MODULE:OBJECT, and the extra that installs the runtime."""
NEEDS_REPROKIT = frozenset({"numba"})
"""Those that are no adapter, and so run neither in another environment nor in an exported script."""
_NEEDS_OLDER_PYTHON = {"paddle": ("paddlepaddle", "3.13")}
"""For a runtime that no extra can install, its package and the last Python that it has a build for."""
_made: dict[int, tuple[Any, Runtime]] = {}
"""A class is instantiated once. The key is the object and not its name, which a notebook may define again."""


class UserFunction(Runtime):
    """`MODULE:FUNCTION`. It has no step that prepares: each call gets a fresh model in memory, which it may edit."""

    def __init__(self, function: Callable[[Any, dict[str, Any]], Any]) -> None:
        self.function = function


@dataclass(frozen=True)
class Found:
    runtime: Runtime
    module: ModuleType
    attribute: str
    """Where in `module` it is defined, or nothing if it is the module itself."""


@cache
def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry_point.name: entry_point for entry_point in entry_points(group=ENTRY_POINT_GROUP)}


def backend_names() -> list[str]:
    """Every name that `-b` takes, apart from `MODULE:FUNCTION`."""
    return list(dict.fromkeys([*OWN_BACKENDS, *BUILT_IN, *_entry_points()]))


def is_backend_name(name: str) -> bool:
    """Listing the entry points reads every installed package's metadata, so our own names are tried first."""
    return name in OWN_BACKENDS or name in BUILT_IN or name in _entry_points()


def find_runtime(name: str) -> Found:
    if name in BUILT_IN:
        module, _, attribute = BUILT_IN[name][0].partition(":")
        return _found(import_module(module), attribute)
    if ":" in name:
        module, _, attribute = name.rpartition(":")
        return _found(import_user_module(module), attribute)
    entry_point = _entry_points()[name]
    try:
        return _found(import_module(entry_point.module), entry_point.attr or "")
    except Exception as error:
        raise SetupError(f"The installed runtime {name!r} ({entry_point.value}) fails to load: {error}") from error


@cache
def built_in_options() -> frozenset[str]:
    return frozenset(option for name in BUILT_IN for option in find_runtime(name).runtime.options)


def _found(module: ModuleType, attribute: str) -> Found:
    target = getattr(module, attribute, None) if attribute else module
    if hasattr(target, "prepare"):
        if id(target) not in _made:
            _made[id(target)] = target, _make(target, attribute)
        return Found(_made[id(target)][1], module, attribute)
    if callable(target) and not isinstance(target, type):
        return Found(UserFunction(target), module, attribute)
    raise SetupError(
        f"The module {module.__name__!r} has no function {attribute!r}, and no such object with a method `prepare`."
    )


def _make(target: Any, attribute: str) -> Runtime:
    try:
        runtime = as_runtime(target)
    except Exception as error:
        raise SetupError(f"The runtime {attribute!r} cannot be made: {type(error).__name__}: {error}") from error
    if getattr(runtime.prepare, "__func__", None) is Runtime.prepare:
        raise SetupError(f"The runtime {attribute!r} does not define the method `prepare`.")
    return runtime


def _missing_packages(runtime: Runtime) -> list[str]:
    return [package for package in runtime.packages if package not in sys.modules and find_spec(package) is None]


def require_packages(name: str) -> None:
    """Without importing them, since a runtime belongs in a worker."""
    if missing := _missing_packages(find_runtime(name).runtime):
        if name in _NEEDS_OLDER_PYTHON:
            package, python = _NEEDS_OLDER_PYTHON[name]
            raise SetupError(
                f"The {name} backend needs {package}, which has no build past Python {python}. Install it in another "
                f"environment, and name that one's Python: -b {name},python=PATH"
            )
        if name in BUILT_IN:
            raise missing_extra(f"The {name} backend", BUILT_IN[name][1])
        raise SetupError(f"The runtime {name} needs the module {missing[0]!r}, which is not installed.")


def installed_runtimes() -> dict[str, str]:
    """Each named runtime's version by its package's metadata, so that none of them is imported."""
    from importlib.metadata import packages_distributions, version

    distributions, versions = packages_distributions(), {}
    for name in BUILT_IN:
        runtime = find_runtime(name).runtime
        providers = distributions.get(runtime.packages[0], ())
        versions[name] = "not installed" if _missing_packages(runtime) else next(map(version, providers), "unknown")
    return {name: point.dist.version for name, point in _entry_points().items()} | versions
