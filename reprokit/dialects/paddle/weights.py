"""A Paddle program's parameters, from `.pdiparams` or from a file of named arrays."""

import math
import os
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from reprokit.errors import FormatError, InputError, ProgramError, UnsupportedError, counted
from reprokit.files import PathLike, reading, replacing
from reprokit.formats.arrays import read_arrays
from reprokit.formats.varints import read_varints, varint
from reprokit.ir.graph import Op
from reprokit.ir.program import Program
from reprokit.ir.tensors import adopt_array, tensor_bytes, tensor_from_bytes
from reprokit.ir.types import DTYPES, AnyType, TensorType, as_dtype, bfloat16, type_of_array

PARAMETER = "builtin.parameter"
_DTYPES = {
    0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64", 20: "uint8", 21: "int8",
    22: "bfloat16", 23: "complex64", 24: "complex128",
}  # fmt: skip
_HEADER = struct.Struct("<IQIi")
"""A version, the number of LoD levels, another version, and the length of the descriptor."""
_DTYPE_FIELD, _DIMENSION_FIELD = 0x08, 0x10
_LONGEST_DESCRIPTOR = 1024


def _records(stream: BinaryIO) -> Iterator[np.ndarray]:
    size = os.fstat(stream.fileno()).st_size
    while header := stream.read(_HEADER.size):
        start = stream.tell() - len(header)
        *versions, length = _HEADER.unpack(header.ljust(_HEADER.size, b"\xff"))
        fields = read_varints(stream.read(length)) if not any(versions) and 0 < length < _LONGEST_DESCRIPTOR else []
        keys, values = fields[::2], fields[1::2]
        if keys != [_DTYPE_FIELD] + [_DIMENSION_FIELD] * (len(values) - 1) or not values or values[0] not in _DTYPES:
            raise FormatError(f"it is truncated, or is not a .pdiparams file: there is no tensor at byte {start}.")
        dtype, shape = DTYPES[_DTYPES[values[0]]], values[1:]
        if math.prod(shape) * dtype.itemsize > size - stream.tell():
            raise FormatError(f"it is truncated in the tensor at byte {start}.")
        yield tensor_from_bytes(dtype, shape, np.fromfile(stream, np.uint8, math.prod(shape) * dtype.itemsize))


def write_parameters(parameters: Mapping[str, np.ndarray], path: PathLike) -> None:
    codes = {name: code for code, name in _DTYPES.items()}
    with replacing(path) as stream:
        for name, array in sorted(parameters.items()):
            if not isinstance(array, np.ndarray) or as_dtype(array.dtype).name not in codes:
                raise UnsupportedError(f"The parameter {name!r} is not a tensor of a dtype that Paddle saves.")
            fields = [_DTYPE_FIELD, codes[as_dtype(array.dtype).name]]
            for extent in array.shape:
                fields += [_DIMENSION_FIELD, extent]
            descriptor = b"".join(map(varint, fields))
            stream.writelines([_HEADER.pack(0, 0, 0, len(descriptor)), descriptor, tensor_bytes(array)])


def _saved_name(name: str) -> str:
    """`jit.load` appends a counter to each name, so `linear_0.w_0` may be printed as `linear_0.w_0_0`."""
    return re.sub(r"(_\d+)_\d+$", r"\1", name)


def _read(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    if path.suffix.lower() != ".pdiparams":
        arrays = read_arrays(path)[0]
        found = {
            name: next((key for key in (name, _saved_name(name), name.rpartition("_")[0]) if key in arrays), None)
            for name in names
        }
        return {name: adopt_array(arrays[key]) for name, key in found.items() if key is not None}
    with reading(path) as stream:
        records = list(_records(stream))
    if len(records) != len(names):
        raise InputError(
            f"{path}: it holds {counted(len(records), 'tensor')} without names, "
            f"but the program has {counted(len(names), 'parameter')}: {', '.join(names)}."
        )
    is_renamed = all(_saved_name(name) != name for name in names)
    return dict(zip(sorted(names, key=_saved_name if is_renamed else str), records, strict=True))


def _parameter_name(op: Op) -> str:
    name = op.attributes.get("parameter_name")
    if not isinstance(name, str) or len(op.results) != 1:
        raise ProgramError(f"{op.describe()} needs a string as its 'parameter_name', and one result.")
    return name


def _fitted(array: np.ndarray, declared: AnyType) -> np.ndarray | None:
    if not isinstance(declared, TensorType):
        return None
    # Paddle hands bfloat16 to NumPy as uint16.
    if declared.dtype is bfloat16 and array.dtype == np.uint16:
        array = array.view(bfloat16.numpy)
    return array if declared.dtype is as_dtype(array.dtype) and declared.admits(array.shape) else None


def missing_weights(program: Program) -> list[str]:
    """The names of the parameters that have no value."""
    return [op.label for op in program.walk() if op.kind == PARAMETER and "value" not in op.attributes]


def attach_weights(program: Program, weights: PathLike) -> Program:
    """The program with a `value` on each parameter."""
    names = list(dict.fromkeys(_parameter_name(op) for op in program.walk() if op.kind == PARAMETER))
    arrays = _read(Path(weights), names)
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"{weights}: it lacks these parameters: {', '.join(missing)}.")

    def attach(op: Op, _: Op) -> Op:
        if op.kind != PARAMETER:
            return op
        name, declared = _parameter_name(op), op.results[0].type
        if (value := _fitted(arrays[name], declared)) is None:
            found = type_of_array(arrays[name])
            raise InputError(f"{weights}: the parameter {name!r} is {found} there, but {declared} in the program.")
        return op._replace(attributes={**op.attributes, "value": value})

    return program.map_ops(attach)
