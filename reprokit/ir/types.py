"""The built-in types."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from reprokit.errors import ProgramError, suggestion
from reprokit.ir.context import Interned, Opaque, convert_foreign
from reprokit.ir.nodes import brief

Dimension = int | str | None
"""A fixed extent, the name of a dynamic one, or None for a dynamic one without a name."""


class ShapeError(ProgramError):
    """The shapes of an op's operands do not fit each other or its attributes.

    While a program is built, this makes it malformed. While it runs, it is a failure on the given inputs, which an
    `Executable` reports as an `ExecutionError`.
    """


class Type(Interned):
    """Base of all types. Subclass it with `key="dialect.Name"` and annotate the parameters, if any."""


AnyType = Type | Opaque
DTYPES: dict[str, DType] = {}


class DType(Type, key="ir.DType"):
    """A scalar type. There is one instance of each, shared by all contexts."""

    name: str
    # `_define` gives each instance its own. As class variables they are not fields, and so are not saved.
    bits: ClassVar[int]
    is_float: ClassVar[bool]
    is_integer: ClassVar[bool]
    is_signed: ClassVar[bool]

    @classmethod
    def _intern(cls, fields: dict[str, Any]) -> DType:
        name = fields["name"]
        if name not in DTYPES:
            raise ProgramError(f"{name!r} is not a dtype.{suggestion(name, DTYPES)}")
        return DTYPES[name]

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name in ("string", "index"):
            return np.dtype(object if self.name == "string" else np.int64)
        if hasattr(np, self.name):
            return np.dtype(self.name)
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.name))

    @property
    def itemsize(self) -> int:
        """Bytes in memory. A value narrower than a byte takes a whole one."""
        return (self.bits + 7) // 8

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of bool or of an integer type."""
        return (-(1 << self.bits - 1), (1 << self.bits - 1) - 1) if self.is_signed else (0, (1 << self.bits) - 1)

    def __repr__(self) -> str:
        return self.name


def _define(name: str, bits: int) -> DType:
    dtype = DTYPES[name] = object.__new__(DType)
    is_integer = name.startswith(("int", "uint"))
    is_signed = is_integer and name[0] != "u"
    dtype.__dict__.update(name=name, bits=bits, is_float="float" in name, is_integer=is_integer, is_signed=is_signed)
    return dtype


boolean = _define("bool", 1)
int2, int4, int8, int16, int32, int64 = (_define(f"int{bits}", bits) for bits in (2, 4, 8, 16, 32, 64))
uint2, uint4, uint8, uint16, uint32, uint64 = (_define(f"uint{bits}", bits) for bits in (2, 4, 8, 16, 32, 64))
float16, float32, float64 = (_define(f"float{bits}", bits) for bits in (16, 32, 64))
bfloat16 = _define("bfloat16", 16)
for _layout in ("8_e4m3fn", "8_e4m3fnuz", "8_e5m2", "8_e5m2fnuz", "8_e8m0fnu", "6_e2m3fn", "6_e3m2fn", "4_e2m1fn"):
    _define(f"float{_layout}", int(_layout[0]))
complex64, complex128 = _define("complex64", 64), _define("complex128", 128)
string = _define("string", 0)
index = _define("index", 64)
_by_numpy: dict[Any, DType] = {}


def as_dtype(value: Any) -> DType:
    """The dtype for a name, a NumPy dtype or a NumPy scalar type."""
    if isinstance(value, DType):
        return value
    if isinstance(value, str):
        return DTYPES.get(value) or DType(value)
    # NumPy would take None for float64.
    if value is None:
        raise ProgramError("None is not a dtype.")
    try:
        numpy = np.dtype(value)
    except (TypeError, ValueError):
        raise ProgramError(f"{brief(value)} is not a dtype.") from None
    if numpy not in _by_numpy:
        _by_numpy[numpy] = string if numpy.kind in "OSUT" else DType(numpy.name)
    return _by_numpy[numpy]


convert_foreign.register(np.dtype, as_dtype)


def format_shape(shape: Sequence[Any]) -> str:
    return "[" + ", ".join("?" if extent is None else str(extent) for extent in shape) + "]"


class TensorType(Type, key="ir.TensorType"):
    """A tensor. `shape` is None when even the rank is unknown."""

    dtype: AnyType
    shape: tuple[Dimension, ...] | None = None

    def check(self) -> None:
        if any(isinstance(extent, int) and extent < 0 for extent in self.shape or ()):
            raise ProgramError(f"The shape {self.shape} has a negative extent. Write None or a name for a dynamic one.")

    def admits(self, shape: Sequence[int]) -> bool:
        """Whether a concrete shape has this type's rank and fixed extents."""
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            extent == declared for extent, declared in zip(shape, self.shape, strict=True) if isinstance(declared, int)
        )

    def __repr__(self) -> str:
        return f"{self.dtype}{'[...]' if self.shape is None else format_shape(self.shape)}"


def tensor_type(dtype: Any, shape: Sequence[Dimension] | None = None) -> TensorType:
    """`tensor_type("float32", [1, "S", 768])`"""
    if isinstance(shape, str | int):
        raise ProgramError(f"A shape is a list of dimensions, such as [{shape!r}], not {shape!r}.")
    return TensorType(as_dtype(dtype), None if shape is None else tuple(shape))


def type_of_array(array: np.ndarray) -> TensorType:
    return tensor_type(array.dtype, array.shape)


class SequenceType(Type, key="ir.SequenceType"):
    element: AnyType

    def __repr__(self) -> str:
        return f"sequence<{self.element}>"


class OptionalType(Type, key="ir.OptionalType"):
    element: AnyType

    def __repr__(self) -> str:
        return f"optional<{self.element}>"


class MapType(Type, key="onnx.MapType"):
    """Only ONNX has maps, which is why files know this type under its name."""

    key: AnyType
    value: AnyType

    def __repr__(self) -> str:
        return f"map<{self.key}, {getattr(self.value, 'dtype', self.value)}>"


class TupleType(Type, key="ir.TupleType"):
    elements: tuple[AnyType, ...]

    def __repr__(self) -> str:
        return f"tuple<{', '.join(map(repr, self.elements))}>"


class UnknownType(Type, key="ir.UnknownType"):
    """The type of a value that its source file does not declare."""

    def __repr__(self) -> str:
        return "?"
