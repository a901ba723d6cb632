"""Calling a Python function on traced arrays, to get a program."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from reprokit.errors import ProgramError
from reprokit.ir import tensors
from reprokit.ir.builder import Builder
from reprokit.ir.nodes import brief
from reprokit.ir.program import Program
from reprokit.ir.types import AnyType, TensorType, type_of_array
from reprokit.tracing.aliasing import Memories, tracking_writes
from reprokit.tracing.array import Array, as_array, tracing_into


def as_list(returned: Any) -> list[Any]:
    """The values that a function returned: one, or several in a tuple, a list or a dictionary."""
    if returned is None:
        raise ProgramError("A traced function returned nothing. Is a return missing?")
    if isinstance(returned, Mapping):
        return list(returned.values())
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def packed_like(template: Any, values: Sequence[Any]) -> Any:
    """The inverse of `as_list`."""
    if isinstance(template, Mapping):
        return dict(zip(template, values, strict=True))
    return tuple(values) if isinstance(template, tuple | list) else values[0]


def trace_function(
    function: Callable[..., Any], inputs: Mapping[str, AnyType], memories: Sequence[Memories] = ()
) -> tuple[Program, Any]:
    """The program, and what `function` returned."""
    builder = Builder()
    with tracing_into(builder), tracking_writes():
        values = [builder.input(name, declared) for name, declared in inputs.items()]
        shared = memories or [frozenset()] * len(values)
        returned = function(*(Array(value, memories=own) for value, own in zip(values, shared, strict=True)))
        outputs = [as_array(output).value for output in as_list(returned)]
    names = list(returned) if isinstance(returned, Mapping) else [f"out{number}" for number in range(len(outputs))]
    if not all(isinstance(name, str) for name in names):
        raise ProgramError(f"The names of outputs must be strings, not {brief(names)}.")
    return builder.finish(dict(zip(names, outputs, strict=True))), returned


def _input_type(name: str, given: Any) -> AnyType:
    if tensors.is_tensor(given) or isinstance(given, np.generic):
        return type_of_array(tensors.as_array(given))
    if not isinstance(given, TensorType):
        raise ProgramError(
            f"The input {name!r} needs a type such as tensor_type('float32', ['N', 3]), or an example array, "
            f"not {brief(given)}."
        )
    return given


def trace(*types: Any, **named_types: Any) -> Any:
    """Decorate a NumPy-style function to get a program in its place.

    Each parameter takes its type from the decorator's arguments, by position or by name, or from its annotation.
    The outputs are `out0`, `out1`, ..., or the keys of a returned dictionary.
    """
    if types and callable(types[0]):
        return trace(*types[1:], **named_types)(types[0])

    def decorate(function: Callable[..., Any]) -> Program:
        parameters = inspect.signature(function, eval_str=not (types or named_types)).parameters
        if len(types) > len(parameters) or not named_types.keys() <= parameters.keys():
            raise ProgramError(f"The types given do not match the parameters: {', '.join(parameters)}.")
        given = dict(zip(parameters, types, strict=False)) | named_types
        for name in given:
            if parameters[name].kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD):
                raise ProgramError(f"Each input needs a parameter of its own, which {parameters[name]} is not.")
        inputs = {
            name: _input_type(name, given.get(name, parameter.annotation))
            for name, parameter in parameters.items()
            if name in given or parameter.default is parameter.empty
        }

        def call(*arrays: Array) -> Any:
            named = dict(zip(inputs, arrays, strict=True))
            positional = [
                named.pop(name) for name in inputs if parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY
            ]
            return function(*positional, **named)

        return trace_function(call, inputs)[0]

    return decorate
