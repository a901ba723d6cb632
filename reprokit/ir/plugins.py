"""Dialects that load when one of their names is first looked up.

A file can only choose among modules that the user installed or that reprokit ships; it never names one.
"""

from functools import cache
from importlib import import_module
from typing import Any

from reprokit.errors import SetupError

ENTRY_POINT_GROUP = "reprokit.dialects"
_BUILT_IN = {
    "core": "reprokit.ops",
    "loops": "reprokit.loops",
    "onnx": "reprokit.dialects.onnx.rules",
    **dict.fromkeys(("pd_op", "cinn_op", "builtin", "cf", "paddle"), "reprokit.dialects.paddle.rules"),
}


@cache
def _entry_points() -> Any:
    from importlib.metadata import entry_points

    return entry_points(group=ENTRY_POINT_GROUP)


def load_plugins(name: str) -> None:
    """Load whatever has claimed the dialect of `name`: the part before its first dot."""
    prefix = name.partition(".")[0]
    if prefix in _BUILT_IN:
        import_module(_BUILT_IN[prefix])
        return
    for entry_point in _entry_points().select(name=prefix):
        try:
            entry_point.load()
        except Exception as error:
            raise SetupError(
                f"The installed dialect {prefix!r} ({entry_point.value}) fails to load: {error}"
            ) from error
