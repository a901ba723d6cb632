"""The parts of ONNX's messages that have no effect on our results, kept in notes so that export can restore them.

A runtime may still depend on them, or fail on them, so it must get them as the user's file had them. Notes come from
files and survive edits of the program, so the writer applies each only where it still fits.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from reprokit.dialects.onnx.protos import DecodeError, UnknownFieldSet, onnx, read_text, write_text, write_type
from reprokit.errors import ProgramError
from reprokit.formats.varints import varint
from reprokit.ir.graph import EMPTY
from reprokit.ir.types import AnyType

Notes = Mapping[str, Any]
DATA_FIELDS = tuple(f"{kind}_data" for kind in ("raw", "float", "int32", "string", "int64", "double", "uint64"))
_STRUCTURE = {
    "ModelProto": {"graph", "opset_import", "functions"},
    "GraphProto": {"node", "initializer", "sparse_initializer", "input", "output", "value_info"},
    "FunctionProto": {
        "name", "input", "output", "attribute", "attribute_proto", "node", "opset_import", "domain", "overload",
        "value_info",
    },
    "NodeProto": {"input", "output", "name", "op_type", "domain", "overload", "attribute"},
    "AttributeProto": {
        "name", "ref_attr_name", "type", "t", "g", "sparse_tensor", "tensors", "graphs", "sparse_tensors",
    },
    "TensorProto": {"dims", "data_type", "external_data", "data_location", *DATA_FIELDS},
    "ValueInfoProto": {"name"},
}  # fmt: skip
"""The fields of each message that a program holds itself, and its notes never do."""
_OPTIONAL = {
    "NodeProto": ("name", "domain", "overload"),
    "FunctionProto": ("domain", "overload"),
    "AttributeProto": ("ref_attr_name",),
    "TensorProto": ("data_location",),
}
"""Those of them that the writer leaves out when they are empty or zero, and that a file may set all the same."""
_LONG_DOMAIN = "ai.onnx"
_VARINT, _FIXED_64, _BYTES, _GROUP_START, _GROUP_END = range(5)


def _unknown_fields(fields: Any) -> bytes:
    """Fields from a newer ONNX than the installed one, encoded as they were."""
    pieces = []
    for field in fields:
        pieces.append(varint(field.field_number << 3 | field.wire_type))
        if field.wire_type == _VARINT:
            pieces.append(varint(field.data % 2**64))
        elif field.wire_type == _BYTES:
            pieces += [varint(len(field.data)), field.data]
        elif field.wire_type == _GROUP_START:
            pieces += [_unknown_fields(field.data), varint(field.field_number << 3 | _GROUP_END)]
        else:
            pieces.append(struct.pack("<Q" if field.wire_type == _FIXED_64 else "<I", field.data))
    return b"".join(pieces)


def read_notes(message: Any, *modelled: str) -> dict[str, Any]:
    """All that a message holds besides its structure and the fields in `modelled`.

    Text stays text, so that a bundle can take private parts out of it. The rest is kept encoded, as `other`.
    """
    notes: dict[str, Any] = {}
    kind, other = message.DESCRIPTOR.name, b""
    for field in message.DESCRIPTOR.fields:
        if field.name in modelled or field.name in _STRUCTURE[kind]:
            continue
        if not (message.HasField(field.name) if field.has_presence else len(getattr(message, field.name))):
            continue
        value = getattr(message, field.name)
        if field.name == "doc_string":
            notes["doc"] = read_text(value)
        elif field.name == "metadata_props":
            notes["metadata"] = [(_text_if_set(entry, "key"), _text_if_set(entry, "value")) for entry in value]
        elif field.type == field.TYPE_STRING:
            notes.setdefault("fields", {})[field.name] = read_text(value)
        elif isinstance(value, int):
            notes.setdefault("fields", {})[field.name] = value
        else:
            other += type(message)(**{field.name: value}).SerializeToString()
    if other := other + _unknown_fields(UnknownFieldSet(message)):
        notes["other"] = other
    if empty := [name for name in _OPTIONAL.get(kind, ()) if message.HasField(name) and not getattr(message, name)]:
        notes["empty"] = empty
    if "domain" in _OPTIONAL.get(kind, ()) and message.domain == _LONG_DOMAIN:
        notes["has_long_domain"] = True
    return notes


def _text_if_set(message: Any, field: str) -> str | None:
    return read_text(getattr(message, field)) if message.HasField(field) else None


def _write_if_set(message: Any, **fields: str | int | None) -> None:
    for field, value in fields.items():
        if isinstance(value, str) and isinstance(getattr(message, field), str | bytes):
            write_text(message, field, value)
        elif value is not None:
            setattr(message, field, value)


def write_notes(message: Any, notes: Notes) -> None:
    """Call it after the message's names are written."""
    if not notes:
        return
    kind = message.DESCRIPTOR.name
    try:
        other = type(message).FromString(notes.get("other", b""))
        _write_if_set(other, **notes.get("fields", EMPTY))
        # A note must not add a node to a model, or point a runtime at external data.
        for field, _ in other.ListFields():
            if field.name in _STRUCTURE[kind] or (field.has_presence and message.HasField(field.name)):
                raise ValueError(f"they may not set its {field.name}.")
        message.MergeFrom(other)
        _write_if_set(message, doc_string=notes.get("doc"))
        for key, value in notes.get("metadata", ()):
            _write_if_set(message.metadata_props.add(), key=key, value=value)
        for name in _OPTIONAL.get(kind, ()):
            if name in notes.get("empty", ()) and not message.HasField(name):
                setattr(message, name, getattr(message, name))
        if notes.get("has_long_domain") and not message.domain:
            message.domain = _LONG_DOMAIN
    except (DecodeError, ValueError, TypeError, AttributeError, KeyError) as error:
        raise ProgramError(f"The notes on a {kind} of this program are malformed: {error}") from None


def read_type_notes(message: Any, declared: AnyType | None) -> dict[str, Any]:
    """The notes of a ValueInfoProto. They include its type if that is not exactly how we would write `declared`."""
    plain = onnx.ValueInfoProto()
    if declared is not None:
        write_type(plain.type, declared)
    if declared is not None and plain.HasField("type") == message.HasField("type") and plain.type == message.type:
        return read_notes(message, "type")
    return read_notes(message) | {"has_type": True} | ({} if declared is None else {"read_as": declared})


def write_type_notes(message: Any, declared: AnyType | None, notes: Notes) -> None:
    """The type and the notes of a ValueInfoProto."""
    write_notes(message, notes)
    # The type in the notes is out of date once the value has another, and a bundle erases one that holds a path.
    is_stale = notes.get("read_as", declared) != declared or notes.get("other") == b""
    if declared is not None and (is_stale or not notes.get("has_type")):
        message.ClearField("type")
        write_type(message.type, declared)


def read_opsets(message: Any) -> dict[str, int]:
    return _versions((read_text(entry.domain), entry.version) for entry in message.opset_import)


def _versions(entries: Iterable[Sequence[Any]]) -> dict[str, int]:
    return {"" if domain in (None, _LONG_DOMAIN) else domain: version or 0 for domain, version in entries}


def opset_notes(message: Any, opsets: Mapping[str, int]) -> dict[str, Any]:
    """For a model or a function that is read with `opsets`: its imports, if they are not just those in sorted order."""
    listed = [(_text_if_set(x, "domain"), x.version if x.HasField("version") else None) for x in message.opset_import]
    return {} if listed == sorted(opsets.items()) else {"opsets": {"listed": listed, "read_as": dict(opsets)}}


def write_opsets(message: Any, opsets: Mapping[str, int], notes: Notes) -> None:
    note = notes.get("opsets", EMPTY)
    listed = note.get("listed", ())
    is_current = note.get("read_as") == opsets and (not listed or _versions(listed) == opsets)
    for domain, version in listed if is_current else sorted(opsets.items()):
        _write_if_set(message.opset_import.add(), domain=domain, version=version)
