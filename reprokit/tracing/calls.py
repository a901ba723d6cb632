"""Calls of env functions in a traced function."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reprokit.errors import ProgramError, ReprokitError
from reprokit.ir.functions import EnvFunc, call_traced, get_registration
from reprokit.ir.jitted import is_jitted
from reprokit.ir.program import Program
from reprokit.ir.types import AnyType, tensor_type
from reprokit.ops.lowering import activated
from reprokit.tracing.aliasing import Memories, write_to
from reprokit.tracing.array import Array, as_array, builder, is_number, memories_of, tracing_into
from reprokit.tracing.promotion import common_dtype
from reprokit.tracing.tracer import as_list, packed_like, trace_function


def _jitted() -> Any:
    # This import loads Numba, which only a program with a jitted function needs.
    from reprokit.tracing.jitted import calling

    return calling


def trace_env_function(
    function: EnvFunc, types: Sequence[AnyType], keywords: Mapping[str, Any], memories: Sequence[Memories] = ()
) -> tuple[Program, Any]:
    """The function's body for operands of these types, and what it returned. `memories` are the operands'."""
    registered = get_registration(function.name).function
    inputs = {f"x{number}": declared for number, declared in enumerate(types)}
    try:
        with activated(None):
            if is_jitted(registered):
                return _jitted().trace_body(registered, inputs, keywords), None
            return trace_function(lambda *arrays: registered(*arrays, **keywords), inputs, memories)
    except ReprokitError:
        raise
    except Exception as error:
        raise ProgramError(
            f"The env function {function.name!r} cannot be traced: {type(error).__name__}: {error}. "
            "If it needs real arrays, register it with host=True."
        ) from error


def _probe_host_function(
    function: EnvFunc, operands: Sequence[Array], keywords: Mapping[str, Any], memories: Sequence[Memories]
) -> tuple[list[AnyType], Any, list[Memories]]:
    """The types of the results, what was returned, and the operands' memories that each result is a view of.

    Nothing declares these, so the function is called once, on arrays of ones.
    """
    samples = [
        np.ones([extent if isinstance(extent, int) else 2 for extent in operand.dimensions], operand.dtype)
        for operand in operands
    ]
    with tracing_into(None):
        returned = function(*samples, **keywords)
    results, pairs = list(map(np.asarray, as_list(returned))), list(zip(samples, memories, strict=True))
    for sample, own in pairs:
        if (sample != np.ones_like(sample)).any():
            write_to(own)
    viewed = [
        frozenset(memory for sample, own in pairs if np.may_share_memory(result, sample) for memory in own)
        for result in results
    ]
    return [tensor_type(result.dtype, [None] * result.ndim) for result in results], returned, viewed


@call_traced.register
def _call_env_function(_: Array, function: EnvFunc, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Positional arguments become operands. Keyword arguments are constants, and are saved as an attribute."""
    registration = get_registration(function.name)
    if is_jitted(registration.function) and not registration.host:
        return _jitted().record_call(function, registration.function, arguments, keywords)
    if any(isinstance(value, Array) for value in keywords.values()):
        raise ProgramError(f"Pass traced arrays to the env function {function.name!r} by position.")
    # An operand needs a dtype, so a Python number is promoted as in arithmetic with the first array.
    arrays = [argument for argument in arguments if isinstance(argument, Array) and not argument.is_number]
    operands = [
        as_array(argument, common_dtype([*arrays[:1], argument]) if is_number(argument) else None)
        for argument in arguments
    ]
    memories = list(map(memories_of, arguments))
    if registration.host:
        types, returned, viewed = _probe_host_function(function, operands, keywords, memories)
    else:
        body, returned = trace_env_function(function, [operand.type for operand in operands], keywords, memories)
        types, viewed = list(body.outputs.values()), list(map(memories_of, as_list(returned)))
    attributes = {"function": function, **({"keywords": keywords} if keywords else {})}
    op = builder().op("core.call", [operand.value for operand in operands], attributes, types)
    return packed_like(returned, [Array(result, memories=own) for result, own in zip(op.results, viewed, strict=True)])
