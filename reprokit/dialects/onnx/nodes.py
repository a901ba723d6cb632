"""The types and attribute values that ONNX has and the IR does not."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from reprokit.errors import ProgramError
from reprokit.ir.context import Interned
from reprokit.ir.equality import structural_equal
from reprokit.ir.graph import Op
from reprokit.ir.program import Program
from reprokit.ir.types import DTYPES, DType, TensorType, Type
from reprokit.limits import require_memory
from reprokit.ops.lowering import DEFINITION, Lowered, current

OLDEST_OPSET, NEWEST_OPSET = 1, 29
OPSETS, FUNCTIONS, OVERLOAD = "opsets", "functions", "@overload"
TENSOR_NOTES = "tensors"
"""The note on each default of a program. Format version 1 also has it on ops, for their tensor attributes."""
ELEMENT_TYPES = dict(
    enumerate(
        (
            "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16", "float64",
            "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz",
            "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2",
            "float6_e2m3fn", "float6_e3m2fn",
        ),
        start=1,
    )
)  # fmt: skip
ELEMENT_CODES = {DTYPES[name]: code for code, name in ELEMENT_TYPES.items()}


def element_type(code: int) -> DType:
    if code not in ELEMENT_TYPES:
        raise ProgramError(f"{code} is not an element type of ONNX.")
    return DTYPES[ELEMENT_TYPES[code]]


def opset_of(attributes: Mapping[str, Any]) -> int:
    """From a program's attributes. A program that was built by hand, and names none, follows the newest."""
    opsets = attributes.get(OPSETS, {})
    version = opsets.get("", NEWEST_OPSET) if isinstance(opsets, Mapping) else None
    if not isinstance(version, int):
        raise ProgramError(f"The program's attribute {OPSETS!r} must be a dictionary of whole numbers.")
    return version


def op_kind(domain: str, op_type: str) -> str:
    """Such as `onnx.Conv` or `onnx.com.microsoft.Gelu`. The last dot ends the domain, so dots after it are escaped."""
    name = op_type.replace("%", "%25").replace(".", "%2E")
    return f"onnx.{name}" if domain in ("", "ai.onnx") else f"onnx.{domain}.{name}"


def function_name(kind: str, overload: str) -> str:
    return f"{kind}:{overload}"


def split_kind(kind: str) -> tuple[str, str]:
    domain, _, name = kind.removeprefix("onnx.").rpartition(".")
    return domain, name.replace("%2E", ".").replace("%25", "%")


class OmittedType(Type, key="onnx.OmittedType"):
    """The type of an optional output that a node leaves out."""

    def __repr__(self) -> str:
        return "omitted"


class UnknownElementType(Type, key="onnx.UnknownElementType"):
    code: int


class SparseTensorType(Type, key="onnx.SparseTensorType"):
    dense: TensorType


class OpaqueType(Type, key="onnx.OpaqueType"):
    domain: str
    name: str


class Subgraph(Interned, key="onnx.Subgraph"):
    """The value of a graph attribute: one of the op's regions."""

    region: int


class SparseTensor(Interned, key="onnx.SparseTensor"):
    values: np.ndarray
    indices: np.ndarray
    shape: tuple[int, ...]

    def dense(self) -> np.ndarray:
        require_memory(math.prod(self.shape) * self.values.itemsize)
        try:
            result = np.zeros(self.shape, self.values.dtype)
            result.reshape(-1)[_positions(self.indices, self.shape)] = self.values
        except (IndexError, ValueError, TypeError) as error:
            raise ProgramError(f"A sparse tensor is malformed: {error}") from None
        return result


def _positions(indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)


def sparse_at(array: np.ndarray, indices: np.ndarray) -> SparseTensor | None:
    """`array` as a sparse tensor with these indices, or None if they do not cover its content."""
    try:
        tensor = SparseTensor(array.reshape(-1)[_positions(indices, array.shape)], indices, array.shape)
    except (IndexError, ValueError):
        return None
    return tensor if tensor.dense().tobytes() == array.tobytes() else None


class AttributeReference(Interned, key="onnx.AttributeReference"):
    """In a function's body, the value of one of the calling node's attributes."""

    name: str
    type: int


class Function(Interned, key="onnx.Function"):
    """A model's own function, or the body by which the standard defines an op."""

    kind: str
    overload: str
    attribute_names: tuple[str, ...]
    defaults: Mapping[str, Any]
    body: Program
    made_for: Mapping[str, Any] | None = None
    """For a body that is made for one node: that node's attributes."""

    def lower(self, op: Op, operands: Sequence[Lowered]) -> list[Lowered]:
        given = {name: value for name, value in op.attributes.items() if name not in (DEFINITION, OVERLOAD)}
        if self.made_for is not None and not structural_equal(given, self.made_for):
            raise ProgramError("Its attributes have changed since it was imported. Convert it to .onnx and load that.")
        body = _specialized(self, _Arguments({**self.defaults, **given}))
        omitted = [None] * (len(body.input_names) - len(operands))
        return current().call_program(body, [*operands, *omitted])


class _Arguments(Interned):
    values: Mapping[str, Any]


@lru_cache(maxsize=256)
def _specialized(function: Function, arguments: _Arguments) -> Program:
    def resolve(op: Op, _: Op) -> Op:
        resolved = {
            name: arguments.values.get(value.name) if isinstance(value, AttributeReference) else value
            for name, value in op.attributes.items()
        }
        return op._replace(attributes={name: value for name, value in resolved.items() if value is not None})

    return function.body.map_ops(resolve)
