"""Types, tensors and text, between ONNX's messages and ours, in both directions."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from reprokit.dialects.onnx import nodes
from reprokit.errors import FormatError, UnsupportedError, missing_extra
from reprokit.files import file_beside, reading
from reprokit.formats.varints import varint
from reprokit.ir.tensors import adopt_array, tensor_bytes, tensor_from_bytes
from reprokit.ir.types import (
    DTYPES,
    AnyType,
    DType,
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    UnknownType,
    as_dtype,
    boolean,
    string,
)

try:
    import onnx
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet as UnknownFieldSet
    from onnx import numpy_helper
except ImportError:
    raise missing_extra("Reading or writing ONNX", "onnx") from None

# A byte that is not UTF-8 is held as a character from a private-use plane, since names must be valid text.
_ESCAPES = 0x10FF00
ATTRIBUTE_FIELDS = {
    "FLOAT": ("f", "float32"), "INT": ("i", "int"), "STRING": ("s", "string"), "TENSOR": ("t", "tensor"),
    "GRAPH": ("g", "graph"), "SPARSE_TENSOR": ("sparse_tensor", "node"), "TYPE_PROTO": ("tp", "type"),
}  # fmt: skip
"""For each type of attribute, the field that holds its value, and our kind for that value."""
LIST_FIELDS = {f"{name}S": (f"{name.lower()}s", kind) for name, (_, kind) in ATTRIBUTE_FIELDS.items()}


def parse(message: Any, stream: BinaryIO) -> Any:
    try:
        message.ParseFromString(stream.read())
    except DecodeError as error:
        raise FormatError(f"it is truncated, or is not an ONNX file: {error}") from None
    return message


def read_text(value: str | bytes) -> str:
    if isinstance(value, str):
        return value
    return re.sub(
        "[\udc80-\udcff]", lambda m: chr(ord(m[0]) - 0xDC00 + _ESCAPES), value.decode(errors="surrogateescape")
    )


def write_text(message: Any, field: str, text: str) -> None:
    """Set a string field, or append to a repeated one. It merges encoded bytes, since setters refuse invalid UTF-8."""
    data = re.sub("[\U0010ff80-\U0010ffff]", lambda m: chr(ord(m[0]) - _ESCAPES + 0xDC00), text).encode(
        errors="surrogateescape"
    )
    message.MergeFromString(varint(message.DESCRIPTOR.fields_by_name[field].number << 3 | 2) + varint(len(data)) + data)


def value_info(name: str | bytes, declared: Any) -> Any:
    message = onnx.ValueInfoProto(type=declared)
    write_text(message, "name", read_text(name))
    return message


def _read_element(code: int) -> AnyType:
    return DTYPES[nodes.ELEMENT_TYPES[code]] if code in nodes.ELEMENT_TYPES else nodes.UnknownElementType(code)


def write_element(element: AnyType) -> int:
    if isinstance(element, nodes.UnknownElementType):
        return element.code
    if not isinstance(element, DType) or element not in nodes.ELEMENT_CODES:
        raise UnsupportedError(f"ONNX has no element type {element}.")
    return nodes.ELEMENT_CODES[element]


def _read_tensor_type(message: Any) -> TensorType:
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else read_text(dim.dim_param) or None
        for dim in message.shape.dim
    )
    return TensorType(_read_element(message.elem_type), shape if message.HasField("shape") else None)


def read_type(message: Any) -> AnyType:
    match message.WhichOneof("value"):
        case "tensor_type":
            return _read_tensor_type(message.tensor_type)
        case "sparse_tensor_type":
            return nodes.SparseTensorType(_read_tensor_type(message.sparse_tensor_type))
        case "sequence_type":
            return SequenceType(read_type(message.sequence_type.elem_type))
        case "optional_type":
            return OptionalType(read_type(message.optional_type.elem_type))
        case "map_type":
            return MapType(_read_element(message.map_type.key_type), read_type(message.map_type.value_type))
        case "opaque_type":
            return nodes.OpaqueType(read_text(message.opaque_type.domain), read_text(message.opaque_type.name))
    return UnknownType()


def write_type(message: Any, declared: AnyType) -> None:
    if isinstance(declared, TensorType | nodes.SparseTensorType):
        target, dense = (
            (message.tensor_type, declared)
            if isinstance(declared, TensorType)
            else (message.sparse_tensor_type, declared.dense)
        )
        target.elem_type = write_element(dense.dtype)
        if dense.shape is not None:
            target.shape.SetInParent()
        for extent in dense.shape or ():
            dim = target.shape.dim.add()
            if isinstance(extent, int):
                dim.dim_value = extent
            elif extent is not None:
                write_text(dim, "dim_param", extent)
    elif isinstance(declared, SequenceType | OptionalType):
        container = message.sequence_type if isinstance(declared, SequenceType) else message.optional_type
        container.SetInParent()
        write_type(container.elem_type, declared.element)
    elif isinstance(declared, MapType):
        message.map_type.key_type = write_element(declared.key)
        write_type(message.map_type.value_type, declared.value)
    elif isinstance(declared, nodes.OpaqueType):
        write_text(message.opaque_type, "domain", declared.domain)
        write_text(message.opaque_type, "name", declared.name)
    elif not isinstance(declared, UnknownType):
        raise UnsupportedError(f"ONNX has no type {declared}.")


def _is_packed(dtype: DType) -> bool:
    return bool(0 < dtype.bits < 8) and dtype is not boolean


def _read_external(message: Any, dtype: DType, model: Path | None) -> np.ndarray:
    if model is None:
        raise FormatError("it has external data, so it must be loaded from its file.")
    entries = {entry.key: read_text(entry.value) for entry in message.external_data}
    length = -(-math.prod(message.dims) * (dtype.bits if _is_packed(dtype) else 8 * dtype.itemsize) // 8)
    with reading(file_beside(model, entries.get("location", ""))) as stream:
        offset, declared = int(entries.get("offset") or 0), int(entries.get("length") or length)
        if not 0 <= offset <= os.fstat(stream.fileno()).st_size - length or declared < length:
            raise FormatError(f"it is too short for the tensor {message.name!r}.")
        return np.fromfile(stream, np.uint8, length, offset=offset)


def read_tensor(message: Any, model: Path | None = None) -> np.ndarray:
    dtype, shape = _read_element(message.data_type), list(message.dims)
    if not isinstance(dtype, DType) or min(shape, default=0) < 0:
        raise FormatError(
            f"the tensor {message.name!r} has the element type {message.data_type} and the shape {shape}."
        )
    try:
        if dtype is string:
            return adopt_array(np.array(list(message.string_data), object).reshape(shape))
        if message.data_location == onnx.TensorProto.EXTERNAL:
            data = _read_external(message, dtype, model)
            if not _is_packed(dtype):
                return tensor_from_bytes(dtype, shape, data)
            message = onnx.TensorProto(dims=shape, data_type=message.data_type, raw_data=data.tobytes())
        return adopt_array(numpy_helper.to_array(message))
    except FormatError:
        raise
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise FormatError(f"the tensor {message.name!r} is malformed: {error}") from None


def stored_bytes(array: np.ndarray) -> Any:
    return numpy_helper.from_array(array).raw_data if _is_packed(as_dtype(array.dtype)) else tensor_bytes(array)
