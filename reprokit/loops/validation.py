"""Expressions from a file are rebuilt through the typed constructors, so a backend never sees an ill-typed one."""

from typing import Any

from reprokit.errors import ProgramError
from reprokit.ir.nodes import brief
from reprokit.loops.expressions import (
    SIGNATURES,
    Cast,
    Expr,
    Select,
    Var,
    apply,
    bitcast,
    is_computable,
    is_narrow,
    kind_letter,
    make,
)
from reprokit.loops.reductions import BUILT_IN, Reducer, contract, reducer_of
from reprokit.loops.tensors import Tensor


def restore_expression(fields: dict[str, Any]) -> Expr:
    op, dtype, args, value = (fields[name] for name in ("op", "dtype", "args", "value"))
    is_plain = isinstance(value, None | int | str | Tensor | Reducer)
    can_be_made = is_computable(dtype) and is_plain and (args or op in ("const", "load"))
    claimed = make(op, dtype, args, value) if can_be_made else None
    if claimed is None or not _is_valid(claimed) or fields.get("axis") is not getattr(claimed, "axis", None):
        raise ProgramError(f"{brief(op)} of {[argument.dtype for argument in args]} is not a valid loop expression.")
    return claimed


def _is_valid(claimed: Expr) -> bool:
    op, dtype, args, value = claimed.op, claimed.dtype, claimed.args, claimed.value
    if any(argument.op == "reduce" for argument in args) != (op == "item"):
        return False
    if op in SIGNATURES:
        return apply(op, *args) is claimed
    has_axis = bool(args) and isinstance(args[0], Var) and args[0].extent is not None
    match op, len(args):
        case "const", 0:
            low, high = (0, (1 << dtype.bits) - 1) if is_narrow(dtype) else dtype.limits
            return type(value) is int and low <= value <= high
        case "load", _:
            return isinstance(value, Tensor) and value[args] is claimed
        case "select", 3:
            return Select(*args) is claimed
        case "cast", 1:
            return Cast(dtype, args[0], bool(value)) is claimed
        case "bitcast", 1:
            return bitcast(dtype, args[0]) is claimed
        case "contract", 3:
            return has_axis and contract(args[1], args[2], args[0]) is claimed  # type: ignore[arg-type]
        case "item", 1:
            bodies = args[0].args[1:]
            return type(value) is int and 0 <= value < len(bodies) and bodies[value].dtype is dtype
        case "reduce", _:
            return has_axis and _fits_its_reducer(claimed)
    return False


def _fits_its_reducer(reduction: Expr) -> bool:
    dtype, dtypes = reduction.dtype, [body.dtype for body in reduction.args[1:]]
    is_built_in = kind_letter(dtype) in BUILT_IN.get(reduction.value, "") and not is_narrow(dtype)
    if not (is_built_in or isinstance(reduction.value, Reducer)):
        return False
    return dtypes[:1] == [dtype] and dtypes == [parameter.dtype for parameter in reducer_of(reduction).left]


Expr.from_checked_fields = restore_expression
