"""A user's own ops, written in the loop language and called in a traced function."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from reprokit import loops
from reprokit.errors import ProgramError
from reprokit.ir.graph import Value
from reprokit.ir.registry import register_op
from reprokit.ops.lowering import DEFINITION
from reprokit.ops.rules import placeholders, round_like, type_of, wide
from reprokit.tracing.array import Array, as_array, builder, is_tracing
from reprokit.tracing.tracer import as_list


def loop_op(
    kind: str, *, rounds: bool = True, override: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function on loop-language tensors as the op `kind`, for use in traced functions.

    Each call saves the op's loop form in the program, so replaying it needs none of your code. Keyword arguments
    are constants of that form. With `rounds`, a first operand narrower than float32 is seen as float32, and
    float32 results are rounded to its type.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*operands: Any, **keywords: Any) -> Any:
            if any(isinstance(operand, loops.Tensor) for operand in operands):
                return function(*operands, **keywords)
            if not is_tracing():
                raise ProgramError(f"{kind} can only be called in a traced function.")
            values = [as_array(operand).value for operand in operands]
            form = _loop_form(function, values, keywords, rounds)
            op = builder().op(kind, values, {DEFINITION: form}, list(map(type_of, form.results)))
            results = tuple(map(Array, op.results))
            return results[0] if len(results) == 1 else results

        register_op(kind, {DEFINITION: loops.LoopOp}, override=override)
        return call

    return register


def _loop_form(
    function: Callable[..., Any], operands: Sequence[Value], keywords: Mapping[str, Any], rounds: bool
) -> loops.LoopOp:
    def body(*parameters: loops.Tensor) -> list[loops.Tensor]:
        if not rounds or not parameters:
            return function(*parameters, **keywords)
        first = parameters[0]
        widened = [wide(parameter) if parameter.dtype is first.dtype else parameter for parameter in parameters]
        return [round_like(result, first) for result in as_list(function(*widened, **keywords))]

    return loops.define(body, *placeholders([operand.type for operand in operands]))
