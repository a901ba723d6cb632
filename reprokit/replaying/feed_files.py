"""Matching the arrays in a user's files to a program's inputs and outputs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reprokit.errors import InputError, ProgramError, suggestion
from reprokit.files import PathLike, naming
from reprokit.formats.arrays import ARRAY_SUFFIXES, Arrays, read_arrays
from reprokit.formats.json_arrays import JsonValue, value_from_json
from reprokit.ir.dialect import all_dialects
from reprokit.ir.program import Program
from reprokit.ir.tensors import map_tensors, plain_array
from reprokit.ir.types import AnyType, DType
from reprokit.ir.values import with_maps_as_tensors

Source = PathLike | Mapping[str, Any]


def _read(source: Source, declared: Mapping[str, AnyType], role: str) -> list[Arrays]:
    if isinstance(source, Mapping):
        return [dict(source)]
    path = Path(source)
    if path.is_dir() or path.suffix.lower() not in ARRAY_SUFFIXES:
        for dialect in all_dialects():
            if (found := dialect.read_arrays(path, role, declared)) is not None:
                return found
    return read_arrays(source)


def _by_position(arrays: Arrays, names: Sequence[str], prefixes: str) -> Arrays:
    """Keys such as `out0` or `arr_0` count positions, unless they are the program's own names."""
    numbers = [re.fullmatch(rf"(?:{prefixes})(0|[1-9]\d{{0,8}})", str(key)) for key in arrays]
    if arrays.keys() <= set(names) or not all(number and int(number[1]) < len(names) for number in numbers):
        return arrays
    return {names[int(number[1])]: value for number, value in zip(numbers, arrays.values(), strict=True) if number}


def _typed(arrays: Arrays, declared: Mapping[str, AnyType], source: Source) -> Arrays:
    """JSON has no dtypes, and an `.npz` file holds bfloat16 and its kin as raw bytes. The program supplies them."""

    def typed(name: str, value: Any) -> Any:
        if isinstance(value, JsonValue):
            assert not isinstance(source, Mapping)
            with naming(source):
                return value_from_json(value.content, declared.get(name), name)
        dtype = getattr(declared.get(name), "dtype", None)
        is_raw = isinstance(value, np.ndarray) and value.dtype.type is np.void and not value.dtype.names
        if is_raw and isinstance(dtype, DType) and dtype.itemsize == value.itemsize:
            return value.view(dtype.numpy)
        return value

    return {name: typed(name, value) for name, value in arrays.items()}


def read_inputs(program: Program, sources: Sequence[Source]) -> list[Arrays]:
    declared, defaults = program.inputs, program.defaults
    required = {name: kind for name, kind in declared.items() if name not in defaults}
    return [
        _typed(_by_position(arrays, list(required), "arr_"), declared, source)
        for source in sources
        for arrays in _read(source, required, "input")
    ]


def read_expected(program: Program, sources: Sequence[Source]) -> list[Arrays]:
    """Each set may leave outputs out, but must have at least one."""
    declared, found = program.outputs, []
    for source in sources:
        place = "The expected outputs" if isinstance(source, Mapping) else f"{source}: it"
        for arrays in _read(source, declared, "output"):
            named = _typed(_by_position(arrays, list(declared), "out|arr_"), declared, source)
            stray = next((name for name in named if name not in declared), None)
            if stray is not None or not named:
                fact = "no array" if stray is None else f"{stray!r}, which is not an output of the program"
                raise InputError(
                    f"{place} has {fact}.{suggestion(str(stray), declared)} The outputs are: {', '.join(declared)}."
                )
            try:
                held = {name: with_maps_as_tensors(named[name], declared[name]) for name in declared if name in named}
                found.append(map_tensors(plain_array, held))
            except ProgramError as error:
                raise InputError(f"{place} has an array of no known dtype: {error}") from None
    return found
