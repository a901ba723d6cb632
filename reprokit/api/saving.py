"""Writing a file in the format that its suffix names."""

from __future__ import annotations

from typing import Any

from reprokit.api.arguments import as_path
from reprokit.errors import InputError
from reprokit.files import PathLike, replacing
from reprokit.formats.json_format import json_pieces
from reprokit.formats.msgpack_format import write_msgpack
from reprokit.ir.dialect import all_dialects
from reprokit.ir.program import Program


def save(value: Any, path: PathLike) -> None:
    """Write any saveable object as `.json` or `.msgpack`, or a program as a dialect's file, such as `.onnx`."""
    location = as_path(path)
    suffix = location.suffix.lower()
    if suffix in (".json", ".msgpack"):
        with replacing(path) as stream:
            if suffix == ".json":
                stream.writelines(json_pieces(value))
            else:
                write_msgpack(value, stream)
        return
    dialect = next((dialect for dialect in all_dialects() if suffix and dialect.suffix == suffix), None)
    if dialect is None:
        *suffixes, last = dict.fromkeys((".json", ".msgpack", *filter(None, (x.suffix for x in all_dialects()))))
        hint = " A bundle is made by record." if suffix == ".zip" else ""
        raise InputError(f"{path}: the suffix must be {', '.join(suffixes)} or {last}.{hint}")
    if not isinstance(value, Program):
        raise InputError(f"Only a program can be saved as {suffix}, not a {type(value).__name__}.")
    dialect.write(value, location)
