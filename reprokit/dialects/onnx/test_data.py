"""ONNX's `test_data_set_N` folders: `input_0.pb`, `output_0.pb` and so on."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from reprokit.dialects.onnx.encodings import TensorWriter
from reprokit.dialects.onnx.listings import listed_outputs
from reprokit.dialects.onnx.nodes import ELEMENT_TYPES
from reprokit.dialects.onnx.protos import onnx, parse, read_tensor, read_text, write_text
from reprokit.errors import FormatError, counted
from reprokit.files import is_inside, reading, write_file
from reprokit.ir.graph import EMPTY
from reprokit.ir.program import Program
from reprokit.ir.types import AnyType, OptionalType, SequenceType
from reprokit.ir.values import is_map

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


def _message_class(declared: AnyType | None) -> Any:
    return _MESSAGES.get(type(declared), onnx.TensorProto)


def _read_file(path: Path, declared: AnyType | None) -> tuple[str, Any]:
    """The name that the file holds, and its value."""
    with reading(path) as stream:
        message = parse(_message_class(declared)(), stream)
        if isinstance(message, onnx.TensorProto) and message.data_type not in ELEMENT_TYPES:
            raise FormatError("it is not an ONNX tensor: it has no known element type.")
        return read_text(message.name), _value(message, path)


def _read_set(folder: Path, role: str, declared: Mapping[str, AnyType]) -> dict[str, Any]:
    files, values = _numbered(folder, f"{role}_", ".pb"), {}
    if len(files) > len(declared) or (declared and not files):
        found, wanted = counted(len(files), "file"), counted(len(declared), role)
        raise FormatError(f"{folder}: it has {found} named {role}_N.pb, and the program has {wanted}.")
    for path, (name, kind) in zip(files, declared.items(), strict=False):
        own_name, value = _read_file(path, kind)
        values[own_name if own_name in declared else name] = value
    return values


def read_value_file(path: Path, role: str, declared: Mapping[str, AnyType]) -> dict[str, Any]:
    """One `.pb` file. Its value goes to the name that it holds, or else to the position in the file's name."""
    numbered = re.fullmatch(rf"{role}_(\d{{1,9}})", path.stem, re.I)
    position = int(numbered[1]) if numbered else 0
    name = list(declared)[position] if position < len(declared) else f"arr_{position}"
    # The three kinds of message cannot be told apart by their bytes, so each reading is tried for the name it gives.
    for message_class in dict.fromkeys(map(_message_class, declared.values())):
        with suppress(FormatError), reading(path) as stream:
            own_name = read_text(parse(message_class(), stream).name)
            if own_name in declared and _message_class(declared[own_name]) is message_class:
                name = own_name
    return {name: _read_file(path, declared.get(name))[1]}


def read_test_data(folder: Path, role: str, declared: Mapping[str, AnyType]) -> list[dict[str, Any]]:
    """One set, or all sets in a folder."""
    return [_read_set(own, role, declared) for own in _numbered(folder, "test_data_set_") or [folder]]


def _message(value: Any, declared: AnyType | None) -> Any:
    element = getattr(declared, "element", None)
    if isinstance(declared, OptionalType) or value is None:
        message = onnx.OptionalProto()
        is_sequence = isinstance(value, list) or isinstance(element, SequenceType)
        message.elem_type = message.SEQUENCE if is_sequence else message.TENSOR
        if value is not None:
            (message.sequence_value if is_sequence else message.tensor_value).CopyFrom(_message(value, element))
    elif isinstance(value, list):
        message, is_nested = onnx.SequenceProto(), any(isinstance(item, list) for item in value)
        message.elem_type = message.SEQUENCE if is_nested else message.TENSOR
        (message.sequence_values if is_nested else message.tensor_values).extend(_message(x, element) for x in value)
    else:
        TensorWriter().write(message := onnx.TensorProto(), value, EMPTY)
    return message


def write_test_data(
    program: Program, folder: Path, feeds: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]]
) -> None:
    """Other tools pair the files with the model by position, so a list with a gap, or with a map, is not written."""
    required = [name for name in program.inputs if name not in program.defaults]
    for number, (inputs, outputs) in enumerate(feeds):
        (own := folder / f"test_data_set_{number}").mkdir()
        optionals = {name: None for name, kind in program.inputs.items() if isinstance(kind, OptionalType)}
        roles = (
            ("input", dict.fromkeys([*required, *inputs]), {**optionals, **inputs}, program.inputs),
            ("output", listed_outputs(program), outputs, program.outputs),
        )
        for role, names, values, declared in roles:
            if all(name in values and not is_map(values[name], declared[name]) for name in names):
                for position, name in enumerate(names):
                    write_text(message := _message(values[name], declared[name]), "name", name)
                    write_file(own / f"{role}_{position}.pb", message.SerializeToString())
