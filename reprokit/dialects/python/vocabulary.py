"""The `t_` and `a_` methods with which program code spells types and attributes."""

from __future__ import annotations

import operator
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from reprokit.dialects.paddle.module import ELEMENTS, ForeignType, dense_type, dtype_named, element_named
from reprokit.errors import FormatError
from reprokit.files import file_beside, reading
from reprokit.formats.msgpack_format import read_msgpack
from reprokit.ir.context import EmptyList, Opaque
from reprokit.ir.nodes import find_node_class
from reprokit.ir.tensors import adopt_array
from reprokit.ir.types import AnyType, DType, TensorType, TupleType, UnknownType, as_dtype, float64

_FOREIGN_TYPES = ("selected_rows", "dense_tensor_array", "sparse_coo_tensor", "sparse_csr_tensor")
# These say where a kernel ran or what was known of shapes. None bears on a result.
_BOOKKEEPING = ("a_pointer", "a_symbol", "a_kernel", "a_group_info", "a_cinn_kernel_info", "UnclassifiedAttribute")


@dataclass(frozen=True, repr=False)
class OpDeclaration:
    """What `call` is given for each op."""

    name: str
    op_id: int
    input_types: Sequence[AnyType] = ()
    output_types: Sequence[AnyType] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    block_positional_arg_names: Any = None
    block_keyword_arg_names: Any = None
    block_positional_arg_types: Any = None
    block_keyword_arg_types: Any = None
    label: str = ""
    output_names: Sequence[str] = ()
    verbatim: bool = False
    """The op is read as it stands, without the changes that an op from Paddle gets."""

    def __repr__(self) -> str:
        # Only the name is shown: declarations can nest repeatedly, so the other fields may be exponentially large.
        return f"<Op {self.name if isinstance(self.name, str) else '?'}>"


def parse_number(text: Any, dtype: DType) -> Any:
    """A float is a string, so that it is exact: its shortest digits, or its bits after `0x`."""
    if isinstance(text, str) and text.startswith("0x"):
        return np.frombuffer(bytes.fromhex(text[2:])[::-1], dtype.numpy).reshape(())[()]
    with np.errstate(over="ignore"):
        return dtype.numpy.type(float(text) if dtype.is_float else text)


class Vocabulary:
    Op = OpDeclaration
    DATA = ""
    """The file beside the code that holds its large tensors and nested programs."""

    def code_file(self) -> Path:
        raise NotImplementedError

    @cached_property
    def _data(self) -> Any:
        if not self.DATA:
            raise FormatError("its class needs a DATA that names the file beside it.")
        with reading(file_beside(self.code_file(), self.DATA)) as stream:
            return read_msgpack(stream)

    @cached_property
    def _tensor_types(self) -> dict[Any, AnyType]:
        """Cached, because code repeats a few types many times and constructing one is slower than parsing it."""
        return {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("t_") and (name[2:] in ELEMENTS or name[2:] in _FOREIGN_TYPES):
            return partial(element_named, name[2:])
        if name in _BOOKKEEPING or name.startswith("s_") or (name.startswith("add_") and name.endswith("_cstr")):
            return lambda *_, **__: name
        raise AttributeError(f"program code has no {name!r}")

    def t_dtensor(self, dimensions: Sequence[Any] | None, element: AnyType) -> AnyType:
        if dimensions is None or not all(type(extent) is int for extent in dimensions):
            shape = None if dimensions is None else tuple(None if extent == -1 else extent for extent in dimensions)
            return TensorType(element, shape)
        key = element, *dimensions
        if key not in self._tensor_types:
            self._tensor_types[key] = dense_type(element, dimensions)
        return self._tensor_types[key]

    def t_vec(self, *elements: AnyType) -> AnyType:
        return TupleType(elements)

    def t_null(self) -> AnyType:
        return UnknownType()

    def t_dtype(self, name: str) -> AnyType:
        return DType(name)

    def UnclassifiedType(self, text: str = "") -> AnyType:
        return ForeignType(text)

    def a_bool(self, value: Any) -> bool:
        return bool(operator.index(value))

    def a_i64(self, value: Any) -> int:
        return operator.index(value)

    def a_str(self, value: str | bytes) -> str | bytes:
        return value

    a_i32 = a_index = a_i64
    a_tensorname = a_layout = a_type = a_str

    def a_f32(self, text: Any) -> Any:
        return parse_number(text, as_dtype("float32"))

    def a_f64(self, text: Any) -> float:
        return struct.unpack("=d", parse_number(text, float64).tobytes())[0]

    def a_c64(self, real: Any, imaginary: Any = 0) -> Any:
        return np.complex64(complex(float(real), float(imaginary)))

    def a_c128(self, real: Any, imaginary: Any = 0) -> Any:
        return np.complex128(complex(float(real), float(imaginary)))

    def a_number(self, dtype: str, text: str) -> Any:
        return parse_number(text, as_dtype(dtype))

    def a_scalar(self, text: Any, dtype: str = "float64") -> Any:
        if "bool" in dtype:
            return str(text).lower() in ("true", "1")
        return int(text) if "int" in dtype else self.a_f32(text) if dtype in ("float32", "f32") else self.a_f64(text)

    def a_array(self, *items: Any) -> tuple[Any, ...]:
        return items

    a_intarray = a_place = a_array

    def a_empty(self, element_kind: str) -> EmptyList:
        return EmptyList(element_kind)

    def a_dict(self, entries: Mapping[Any, Any]) -> Mapping[Any, Any]:
        return entries

    def a_dtype(self, name: str) -> Any:
        return dtype_named(name)

    def a_tensor(self, dtype: str, shape: Sequence[int], elements: Sequence[Any]) -> np.ndarray:
        element = as_dtype(dtype)
        values = elements if not element.bits else [parse_number(text, element) for text in elements]
        return adopt_array(np.array(values, element.numpy).reshape(shape))

    def a_node(self, key: str, fields: dict[str, Any]) -> Any:
        node_class = find_node_class(key)
        return node_class.restore(fields) if node_class else Opaque(key, dict.fromkeys(fields, ""), fields)

    def a_stored(self, key: str) -> Any:
        if not isinstance(self._data, dict) or key not in self._data:
            raise FormatError(f"{self.DATA} has no {key!r}, so it belongs to another version of this code.")
        return self._data[key]
