"""Record tensor programs, and replay them bit for bit on CPU and CUDA.

Every name here is imported on first use, so that `import reprokit` costs next to nothing.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from reprokit.version import VERSION

if TYPE_CHECKING:
    from reprokit.public import *  # noqa: F403

__version__ = VERSION


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return import_module("reprokit.public").__all__
    if name.startswith("__"):
        raise AttributeError(name)
    # `from reprokit import loops` comes here too, also from the layers that `public` imports.
    if name.isidentifier() and find_spec(f"reprokit.{name}"):
        return import_module(f"reprokit.{name}")
    public = import_module("reprokit.public")
    globals().update({key: getattr(public, key) for key in public.__all__})
    if name not in public.__all__:
        raise AttributeError(f"module 'reprokit' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return ["__version__", *import_module("reprokit.public").__all__]
