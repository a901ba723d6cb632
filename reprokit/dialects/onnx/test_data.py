"""ONNX's `test_data_set_N` folders: `input_0.pb`, `output_0.pb` and so on."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reprokit.dialects.onnx.protos import onnx, parse, read_tensor, read_text
from reprokit.errors import FormatError, counted
from reprokit.files import is_inside, reading
from reprokit.ir.types import AnyType, OptionalType, SequenceType

_MESSAGES: dict[type, Any] = {SequenceType: onnx.SequenceProto, OptionalType: onnx.OptionalProto}


def _numbered(folder: Path, prefix: str, suffix: str = "") -> list[Path]:
    names = {path: re.fullmatch(rf"{prefix}(\d+){re.escape(suffix)}", path.name, re.I) for path in folder.glob("*")}
    paths = [path for _, path in sorted((int(name[1]), path) for path, name in names.items() if name)]
    for path in paths:
        if not is_inside(path, folder):
            raise FormatError(f"{path}: it is a link that leads out of its folder.")
    return paths


def _value(message: Any, path: Path) -> Any:
    if isinstance(message, onnx.TensorProto):
        return read_tensor(message, path)
    if isinstance(message, onnx.SequenceProto):
        return [_value(item, path) for item in (*message.tensor_values, *message.sequence_values)]
    present = [field for field in ("tensor_value", "sequence_value") if message.HasField(field)]
    return _value(getattr(message, present[0]), path) if present else None


def _read_set(folder: Path, role: str, declared: Mapping[str, AnyType]) -> dict[str, Any]:
    files, values = _numbered(folder, f"{role}_", ".pb"), {}
    if len(files) > len(declared) or (declared and not files):
        found, wanted = counted(len(files), "file"), counted(len(declared), role)
        raise FormatError(f"{folder}: it has {found} named {role}_N.pb, and the program has {wanted}.")
    for path, (name, kind) in zip(files, declared.items(), strict=False):
        message = _MESSAGES.get(type(kind), onnx.TensorProto)()
        with reading(path) as stream:
            parse(message, stream)
            values[read_text(message.name) if read_text(message.name) in declared else name] = _value(message, path)
    return values


def read_test_data(folder: Path, role: str, declared: Mapping[str, AnyType]) -> list[dict[str, Any]]:
    """One set, or all sets in a folder."""
    return [_read_set(own, role, declared) for own in _numbered(folder, "test_data_set_") or [folder]]
