"""Record tensor programs, and replay them bit for bit on CPU and CUDA.

The names are listed in `reprokit.public`. That is imported on first use, as pytest imports this one in every suite.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

# Importing this notes which source files the process starts with, so that cache keys can cover the running code.
from reprokit import source_files  # noqa: F401
from reprokit.version import VERSION

if TYPE_CHECKING:
    from reprokit.public import *  # noqa: F403

__version__ = VERSION


def _public_names() -> dict[str, Any]:
    names = vars(import_module("reprokit.public"))
    # pytest rewrites the modules of a package that has a plugin, and adds names such as `@pytest_ar` to them.
    return {name: value for name, value in names.items() if name.isidentifier() and not name.startswith("_")}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return sorted(_public_names())
    if not name.startswith("__"):
        # `from reprokit import loops` comes here too, even while `reprokit.public` is being imported.
        if name.isidentifier() and find_spec(f"reprokit.{name}"):
            return import_module(f"reprokit.{name}")
        globals().update(_public_names())
    if name not in globals():
        raise AttributeError(f"module 'reprokit' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return ["__version__", *_public_names()]
