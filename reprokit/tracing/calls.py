"""Calls of env functions in a traced function."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reprokit.errors import ProgramError
from reprokit.ir.functions import EnvFunc, get_registration
from reprokit.ir.types import AnyType, tensor_type
from reprokit.tracing.array import Array, as_array, builder, is_number, tracing_into
from reprokit.tracing.promotion import common_dtype
from reprokit.tracing.tracer import as_list, packed_like, trace_env_function


def _probe_host_function(
    function: EnvFunc, operands: Sequence[Array], keywords: Mapping[str, Any]
) -> tuple[list[AnyType], Any]:
    """Nothing says what a host function returns, so it is called once, on ones, for the dtypes and ranks."""
    samples = [
        np.ones([extent if isinstance(extent, int) else 2 for extent in operand.dimensions], operand.dtype)
        for operand in operands
    ]
    with tracing_into(None):
        returned = function(*samples, **keywords)
    results = map(np.asarray, as_list(returned))
    return [tensor_type(result.dtype, [None] * result.ndim) for result in results], returned


def call_env_function(function: EnvFunc, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Positional arguments become operands. Keyword arguments are constants, and are saved as an attribute."""
    if any(isinstance(value, Array) for value in keywords.values()):
        raise ProgramError(f"Pass traced arrays to the env function {function.name!r} by position.")
    # An operand needs a dtype, so a number gets the one that it would have beside the first array.
    arrays = [argument for argument in arguments if isinstance(argument, Array) and not argument.is_number]
    operands = [
        as_array(argument, common_dtype([*arrays[:1], argument]) if is_number(argument) else None)
        for argument in arguments
    ]
    if get_registration(function.name).host:
        types, returned = _probe_host_function(function, operands, keywords)
    else:
        body, returned = trace_env_function(function, [operand.type for operand in operands], keywords)
        types = list(body.outputs.values())
    attributes = {"function": function, **({"keywords": keywords} if keywords else {})}
    op = builder().op("core.call", [operand.value for operand in operands], attributes, types)
    return packed_like(returned, list(map(Array, op.results)))
