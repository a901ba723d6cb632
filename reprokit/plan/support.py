"""Finding, before anything runs, every part of a program that cannot."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from reprokit.errors import ReprokitError, UnsupportedError
from reprokit.ir.dialect import Obstacle, dialect_of_kind
from reprokit.ir.graph import Op
from reprokit.ir.program import Program
from reprokit.ir.registry import find_op
from reprokit.ir.types import DType, OptionalType, SequenceType, TensorType, as_dtype
from reprokit.loops.expressions import is_movable
from reprokit.ops.lowering import DEFINITION, rule_for
from reprokit.plan.feeds import unread_inputs

_MOST_NAMED, _EXAMPLES = 8, 3
"""A few ops of one kind, such as missing weights, are all named. Of more, only some examples are."""
_REMEDY = "It can still be converted, shown and compared."


def dtype_obstacle(type_or_value: Any) -> str | None:
    """Why we cannot compute with a type, or with the value of an attribute."""
    found = type_or_value
    while isinstance(found, SequenceType | OptionalType):
        found = found.element
    if isinstance(found, np.ndarray):
        found = as_dtype(found.dtype)
    dtype = found.dtype if isinstance(found, TensorType) else found
    if isinstance(dtype, DType) and not is_movable(dtype):
        return f"tensors of {dtype} can be stored, but not computed with."
    return None


def _op_obstacle(op: Op, program: Program, is_in_function: bool) -> Obstacle | None:
    if found := dialect_of_kind(op.kind).obstacle(op, program):
        return found
    try:
        rule_for(op)
        # In a function's body an attribute may refer to one of the caller's, so it cannot be checked yet.
        if DEFINITION not in op.attributes and not is_in_function and (declared := find_op(op.kind)):
            declared.bind_attributes(op.attributes)
    except ReprokitError as error:
        return Obstacle(str(error))
    typed = [*(result.type for result in op.results), op.attributes.get("value")]
    return next(map(Obstacle, filter(None, map(dtype_obstacle, typed))), None)


def obstacles(program: Program, callers: frozenset[Program] = frozenset()) -> Iterator[tuple[Op, Obstacle]]:
    """Each op that cannot run, at any depth, with the reason. `callers` are the function bodies around `program`."""
    for op in program.walk():
        if found := _op_obstacle(op, program, is_in_function=bool(callers)):
            yield op, found
        body = getattr(op.attributes.get(DEFINITION), "body", None)
        if isinstance(body, Program) and body not in callers:
            for inner, found in obstacles(body, callers | {body}):
                yield op, Obstacle(f"it needs {inner.kind}: {found.reason}")


def _listing(ops: list[Op]) -> str:
    labels = list(dict.fromkeys(repr(op.label) for op in ops if op.label))
    named = ", ".join(labels if len(labels) <= _MOST_NAMED else [*labels[:_EXAMPLES], "..."])
    if len(ops) > 1:
        named = f"{len(ops)} times: {named}" if named else f"{len(ops)} times"
    return f" ({named})" if named else ""


def require_support(program: Program) -> None:
    ops: dict[str, dict[int, Op]] = defaultdict(dict)
    reasons: dict[str, dict[str, None]] = defaultdict(dict)
    for op, obstacle in obstacles(program):
        if obstacle.is_program_wide:
            raise UnsupportedError(f"{obstacle.reason} {_REMEDY}")
        ops[op.kind][id(op)], reasons[op.kind][obstacle.reason] = op, None
    lines = [f"  {kind}{_listing(list(own.values()))}: {' Also, '.join(reasons[kind])}" for kind, own in ops.items()]
    for name, declared in program.inputs.items():
        if (reason := dtype_obstacle(declared)) and name not in unread_inputs(program):
            lines.append(f"  the input {name!r}: {reason}")
    if lines:
        raise UnsupportedError(
            "\n".join([f"The program has {'ops' if ops else 'inputs'} that cannot run:", *lines, _REMEDY])
        )
