"""Checking the values that a program is given."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reprokit.errors import InputError, ProgramError, counted, suggestion
from reprokit.ir.program import Program
from reprokit.ir.tensors import plain_array
from reprokit.ir.types import AnyType, DType, OptionalType, SequenceType, TensorType, TupleType, as_dtype, type_of_array


def bind_inputs(program: Program, inputs: Mapping[str, Any]) -> list[Any]:
    """The program's arguments in order, as plain arrays, with defaults filled in."""
    declared, defaults = program.inputs, program.defaults
    if not isinstance(inputs, Mapping):
        raise InputError(f"Inputs are a dictionary by name. The program takes: {_listing(declared)}.")
    for name in inputs:
        if name not in declared:
            raise InputError(
                f"The program has no input {name!r}.{suggestion(str(name), declared)} It takes: {_listing(declared)}."
            )
    optional = {name for name, kind in declared.items() if isinstance(kind, OptionalType)}
    if missing := {name: kind for name, kind in declared.items() if name not in {*inputs, *defaults, *optional}}:
        raise InputError(f"No value is given for: {_listing(missing)}.")
    dimensions: dict[str, tuple[int, str]] = {}
    return [_bind(name, inputs.get(name, defaults.get(name)), kind, dimensions) for name, kind in declared.items()]


def _listing(inputs: Mapping[str, AnyType]) -> str:
    return ", ".join(f"{name!r} ({kind})" for name, kind in inputs.items()) or "nothing"


def _bind(name: str, value: Any, declared: AnyType, dimensions: dict[str, tuple[int, str]]) -> Any:
    if isinstance(declared, OptionalType):
        return None if value is None else _bind(name, value, declared.element, dimensions)
    if isinstance(declared, SequenceType):
        if not isinstance(value, list | tuple):
            raise InputError(f"The input {name!r} must be a list of arrays.")
        return [_bind(f"{name}[{position}]", item, declared.element, {}) for position, item in enumerate(value)]
    if isinstance(declared, TupleType):
        if not isinstance(value, list | tuple) or len(value) != len(declared.elements):
            raise InputError(f"The input {name!r} must be a list of {counted(len(declared.elements), 'array')}.")
        return [_bind(f"{name}[{n}]", value[n], kind, dimensions) for n, kind in enumerate(declared.elements)]
    try:
        array = plain_array(_from_python(value, declared))
    except (ProgramError, ValueError, OverflowError) as error:
        raise InputError(f"The input {name!r} is not a tensor: {error}") from None
    if not isinstance(declared, TensorType):
        return array
    if as_dtype(array.dtype) is not declared.dtype or not declared.admits(array.shape):
        hint = "" if as_dtype(array.dtype) is declared.dtype else f" Convert it with astype('{declared.dtype}')."
        raise InputError(f"The input {name!r} is {type_of_array(array)}, but the program takes {declared}.{hint}")
    for label, extent in zip(declared.shape or (), array.shape, strict=False):
        # Exporters also write "?", "-1" and "None", for dimensions that have nothing to do with each other.
        if isinstance(label, str) and label.isidentifier() and label != "None":
            first, owner = dimensions.setdefault(label, (extent, name))
            if first != extent:
                raise InputError(
                    f"The dimension {label!r} is {first} in the input {owner!r}, but {extent} in {name!r}."
                )
    return array


def _from_python(value: Any, declared: AnyType) -> Any:
    """Python's numbers have no width, so they take the declared one."""
    dtype = getattr(declared, "dtype", None)
    if (
        isinstance(value, bool | int | float | list | tuple)
        and not isinstance(value, np.generic)
        and isinstance(dtype, DType)
    ):
        kind = np.asarray(value).dtype.kind
        if (dtype.is_float and kind in "iuf") or (dtype.is_integer and kind in "iu"):
            return np.array(value, dtype.numpy)
    return value
