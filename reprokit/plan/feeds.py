"""Checking the values that a program is given."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reprokit.errors import InputError, ProgramError, counted, suggestion
from reprokit.ir.program import Program
from reprokit.ir.tensors import plain_array
from reprokit.ir.types import AnyType, DType, OptionalType, SequenceType, TensorType, TupleType, as_dtype, type_of_array
from reprokit.ir.values import as_python, declared_map, is_map, with_maps_as_tensors


def unread_inputs(program: Program) -> set[str]:
    """The inputs that no op reads and that are not outputs."""
    names, operands = program.input_names, program.columns.operands
    # The inputs are the first values of a program.
    read = set(operands[operands < len(names)].tolist())
    return {name for number, name in enumerate(names) if number not in read}


def bind_inputs(program: Program, inputs: Mapping[str, Any]) -> list[Any]:
    """The program's arguments in order, as plain arrays, with defaults filled in.

    The checks are those that other runtimes make, so that a feed from a bug report is not refused here. Two
    dimensions of one name may differ, and an input that nothing reads may be absent, in which case it is None.
    """
    declared = program.inputs
    if not isinstance(inputs, Mapping):
        raise InputError(f"Inputs are a dictionary by name. The program takes: {_listing(declared)}.")
    for name in inputs:
        if name not in declared:
            raise InputError(
                f"The program has no input {name!r}.{suggestion(str(name), declared)} It takes: {_listing(declared)}."
            )
    values = {**program.defaults, **inputs}
    absent = [name for name in declared if values.get(name) is None]
    unread = unread_inputs(program) if absent else set()
    needed = [name for name in absent if name not in unread and not isinstance(declared[name], OptionalType)]
    if needed:
        raise InputError(f"No value is given for: {_listing({name: declared[name] for name in needed})}.")
    given = {name: _bind(name, value, declared[name]) for name, value in inputs.items() if value is not None}
    return [given.get(name, values.get(name)) for name in declared]


def _listing(inputs: Mapping[str, AnyType]) -> str:
    return ", ".join(f"{name!r} ({kind})" for name, kind in inputs.items()) or "nothing"


def _bind(name: str, value: Any, declared: AnyType, checks_shape: bool = True) -> Any:
    if isinstance(declared, OptionalType):
        return None if value is None else _bind(name, value, declared.element, checks_shape)
    if declared_map(declared):
        return _bind_map(name, value, declared)
    if isinstance(declared, SequenceType):
        if not isinstance(value, list | tuple):
            raise InputError(f"The input {name!r} must be a list of arrays.")
        # Exporters declare the shape of an example's first element, and runtimes do not hold the others to it.
        return [_bind(f"{name}[{n}]", item, declared.element, checks_shape=False) for n, item in enumerate(value)]
    if isinstance(declared, TupleType):
        if not isinstance(value, list | tuple) or len(value) != len(declared.elements):
            raise InputError(f"The input {name!r} must be a list of {counted(len(declared.elements), 'array')}.")
        return [_bind(f"{name}[{n}]", value[n], kind) for n, kind in enumerate(declared.elements)]
    try:
        array = plain_array(_from_python(value, declared))
    except (ProgramError, ValueError, OverflowError) as error:
        raise InputError(f"The input {name!r} is not a tensor: {error}") from None
    if not isinstance(declared, TensorType):
        return array
    has_dtype = as_dtype(array.dtype) is declared.dtype
    # A scalar may come with axes of extent 1. It keeps them, as it does in other runtimes.
    has_shape = declared.admits(array.shape) or (declared.admits(()) and array.size == 1)
    if not has_dtype or (checks_shape and not has_shape):
        hint = "" if has_dtype else f" Convert it with astype('{declared.dtype}')."
        raise InputError(f"The input {name!r} is {type_of_array(array)}, but the program takes {declared}.{hint}")
    return array


def _bind_map(name: str, value: Any, declared: AnyType) -> Any:
    try:
        # A bundle gives it in our own form. Going through a dictionary checks the types and orders the keys.
        held = with_maps_as_tensors(as_python(value, declared) if is_map(value, declared) else value, declared)
    except ProgramError as error:
        raise InputError(f"The input {name!r} is not a {declared}: {error}") from None
    is_sequence = isinstance(declared, SequenceType)
    if is_sequence and isinstance(held, list) and all(is_map(item, declared) for item in held):
        return held
    if not is_map(held, declared) or held[1].ndim != 1 + is_sequence:
        raise InputError(f"The input {name!r} must be {'a list of dictionaries' if is_sequence else 'a dictionary'}.")
    return held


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
