"""Finding, before anything runs, every part of a program that cannot."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from reprokit.dialects.onnx.obstacles import cast_target, opset_obstacle, untyped_operand_hint
from reprokit.errors import ReprokitError, UnsupportedError
from reprokit.ir.graph import Op
from reprokit.ir.program import Program
from reprokit.ir.registry import find_op, has_users_lowering
from reprokit.ir.types import DType, OptionalType, SequenceType, TensorType, as_dtype
from reprokit.loops.expressions import is_computable
from reprokit.ops.lowering import DEFINITION, rule_for

_MOST_LISTED = 100
_REMEDY = "It can still be converted, shown and compared."


def _dtype_obstacle(held: Any) -> str | None:
    """`held` is a type or an attribute's value."""
    while isinstance(held, SequenceType | OptionalType):
        held = held.element
    if isinstance(held, np.ndarray):
        held = as_dtype(held.dtype)
    dtype = held.dtype if isinstance(held, TensorType) else held
    if isinstance(dtype, DType) and not is_computable(dtype):
        return f"tensors of {dtype} can be stored, but not computed with."
    return None


def _op_obstacle(op: Op, program: Program, is_in_function: bool) -> str | None:
    has_rule = DEFINITION not in op.attributes
    try:
        rule_for(op)
    except ReprokitError as error:
        return f"{error}{untyped_operand_hint(op, program)}"
    is_ours = has_rule and op.kind.startswith("onnx.") and not has_users_lowering(op.kind)
    if is_ours and (reason := opset_obstacle(op, program)):
        return reason
    try:
        # In a function, an attribute may stand for one of the caller's.
        if has_rule and not is_in_function and (declared := find_op(op.kind)):
            declared.bind_attributes(op.attributes)
    except ReprokitError as error:
        return str(error)
    held = [*(result.type for result in op.results), op.attributes.get("value"), cast_target(op)]
    return next(filter(None, map(_dtype_obstacle, held)), None)


def _obstacles(program: Program, callers: frozenset[Program] = frozenset()) -> Iterator[tuple[Op, str]]:
    for op in program.walk():
        if reason := _op_obstacle(op, program, is_in_function=bool(callers)):
            yield op, reason
        body = getattr(op.attributes.get(DEFINITION), "body", None)
        if isinstance(body, Program) and body not in callers:
            for inner, reason in _obstacles(body, callers | {body}):
                yield op, f"it needs {inner.kind}: {reason}"


def _listing(ops: list[Op]) -> str:
    labels = list(dict.fromkeys(repr(op.label) for op in ops if op.label))
    if len(labels) > _MOST_LISTED:
        labels[_MOST_LISTED:] = [f"and {len(labels) - _MOST_LISTED} more"]
    if labels:
        return f" ({', '.join(labels)})"
    return f" ({len(ops)} times)" if len(ops) > 1 else ""


def require_support(program: Program) -> None:
    found: dict[tuple[str, str], list[Op]] = defaultdict(list)
    for op, reason in _obstacles(program):
        # It holds for the whole program, so a list of ops would only bury it.
        if op.kind.startswith("onnx.") and reason == opset_obstacle(op, program):
            raise UnsupportedError(f"{reason} {_REMEDY}")
        found[op.kind, reason].append(op)
    lines = [f"  {kind}{_listing(ops)}: {reason}" for (kind, reason), ops in found.items()]
    for name, declared in program.inputs.items():
        if obstacle := _dtype_obstacle(declared):
            lines.append(f"  the input {name!r}: {obstacle}")
    if lines:
        raise UnsupportedError(
            "\n".join([f"The program has {'ops' if found else 'inputs'} that cannot run:", *lines, _REMEDY])
        )
