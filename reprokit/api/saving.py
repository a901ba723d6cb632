"""Writing a file in the format that its suffix names."""

from __future__ import annotations

from typing import Any

from reprokit.api.arguments import as_path
from reprokit.errors import InputError
from reprokit.files import PathLike, replacing
from reprokit.formats.json_format import json_pieces
from reprokit.formats.msgpack_format import write_msgpack
from reprokit.ir.program import Program


def save(value: Any, path: PathLike) -> None:
    """Write any saveable object as `.json` or `.msgpack`, or a program also as `.onnx` or `.py`."""
    suffix = as_path(path).suffix.lower()
    if suffix in (".json", ".msgpack"):
        with replacing(path) as stream:
            if suffix == ".json":
                stream.writelines(json_pieces(value))
            else:
                write_msgpack(value, stream)
    elif suffix not in (".onnx", ".py"):
        hint = " A bundle is made by record." if suffix == ".zip" else ""
        raise InputError(f"{path}: the suffix must be .json, .msgpack, .onnx or .py.{hint}")
    elif not isinstance(value, Program):
        raise InputError(f"Only a program can be saved as {suffix}, not a {type(value).__name__}.")
    elif suffix == ".onnx":
        from reprokit.dialects.onnx.writer import write_model

        write_model(value, path)
    else:
        from reprokit.dialects.python.writer import write_code

        write_code(value, path)
