"""Which module to import for a dialect, so that each is loaded only when it is first needed.

A file can only choose among modules that the user installed or that reprokit ships. It never names a module itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from reprokit.errors import SetupError

ENTRY_POINT_GROUP = "reprokit.dialects"


class _BuiltIn(NamedTuple):
    names: tuple[str, ...]
    """The dialect's name, and the prefixes of its ops and types."""
    dialect: str
    """The module that defines its `Dialect`. It is quick to import."""
    rules: str
    """The module that registers its ops and types. A replay with a cached plan does not need it."""


_BUILT_IN = (
    _BuiltIn(("core",), "reprokit.dialects.core", "reprokit.ops"),
    _BuiltIn(("loops",), "reprokit.dialects.core", "reprokit.loops"),
    _BuiltIn(("onnx",), "reprokit.dialects.onnx.dialect", "reprokit.dialects.onnx.rules"),
    _BuiltIn(("python",), "reprokit.dialects.python.dialect", "reprokit.dialects.python"),
    _BuiltIn(
        ("paddle", "pd_op", "cinn_op", "builtin", "cf"),
        "reprokit.dialects.paddle.dialect",
        "reprokit.dialects.paddle.rules",
    ),
    _BuiltIn(("torch", "aten", "prims"), "reprokit.dialects.torch.dialect", "reprokit.dialects.torch.rules"),
)
_BY_NAME = {name: entry for entry in _BUILT_IN for name in entry.names}


def prefix_of(name: str) -> str:
    """The part of an op kind or a type key that names its dialect."""
    return name.partition(".")[0]


@cache
def _entry_points() -> Any:
    from importlib.metadata import entry_points

    return entry_points(group=ENTRY_POINT_GROUP)


@contextmanager
def _loading(entry_point: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SetupError(
            f"The installed dialect {entry_point.name!r} ({entry_point.value}) fails to load: {error}"
        ) from error


def load_plugins(name: str) -> None:
    """Import the modules that register the ops and types which share a prefix with `name`."""
    prefix = prefix_of(name)
    if prefix in _BY_NAME:
        import_module(_BY_NAME[prefix].rules)
        return
    for entry_point in _entry_points().select(name=prefix):
        with _loading(entry_point):
            import_module(entry_point.module)


def load_built_in_dialect(name: str) -> None:
    if name in _BY_NAME:
        import_module(_BY_NAME[name].dialect)


def load_dialect_modules(name: str | None = None) -> Iterator[Any]:
    """Import what defines the dialect of this name or prefix, or every dialect with the built-in ones first.

    Yields each module, or the object that an entry point names in it, and imports the next only when asked for it.
    """
    for entry in _BUILT_IN:
        if name is None or name in entry.names:
            yield import_module(entry.dialect)
    if name in _BY_NAME:
        return
    for entry_point in _entry_points():
        if name in (None, entry_point.name):
            with _loading(entry_point):
                loaded = entry_point.load()
            yield loaded
