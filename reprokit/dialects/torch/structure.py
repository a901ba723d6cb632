"""The rules of the ops that give a program its structure: weights, strides, writes to views, and control flow."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reprokit.dialects.torch import aliasing, schema
from reprokit.dialects.torch.arguments import Symbolic, named_arguments
from reprokit.errors import ProgramError, UnsupportedError, counted
from reprokit.ir.graph import Op
from reprokit.ir.registry import register_op
from reprokit.ir.types import ShapeError, boolean
from reprokit.loops import Cast, Constant, Tensor
from reprokit.ops import shapes
from reprokit.ops.control import scan_region
from reprokit.ops.indexing import scatter_rows
from reprokit.ops.lowering import Lowered, as_flag, current, require_tensors, rule_for, scalar, value_of
from reprokit.ops.rules import register_lowering
from reprokit.ops.traits import BRANCH, STORED_CONSTANT


@register_lowering(schema.PARAMETER, traits=STORED_CONSTANT)
def parameter(*, value: np.ndarray) -> Tensor:
    return Constant(value)


@register_lowering(schema.WITH_STRIDES, ignored=("shape", "strides", "offset"), rounds=False)
def with_strides(x: Tensor) -> Tensor:
    """The strides are for a runtime, whose kernels depend on them. They change no value."""
    return x


def _write_back(op: Op, operands: list[Lowered]) -> list[Lowered]:
    """The same view of a tensor of positions says where each new element goes."""
    (view, part), base, updated = aliasing.view_in(op), operands[0], operands[-1]
    require_tensors([base, updated])
    if schema.op_name(view.kind) in aliasing.VIEWS_OR_COPIES:
        return [shapes.reshape(updated, base.shape)]
    if not aliasing.is_view(view.kind) or view.kind == "aten.view.dtype":
        raise UnsupportedError(f"A write through {view.kind} cannot be followed.")
    positions = rule_for(view)(view, [shapes.reshape(shapes.arange(base.size), base.shape), *operands[1:-1]])[part]
    if positions.shape != updated.shape:
        raise ShapeError(f"{updated!r} does not fit a view of the shape {list(positions.shape)}.")
    is_doubtful = schema.op_name(view.kind) in aliasing.OVERLAPPING_VIEWS
    if is_doubtful and len(np.unique(value_of(positions))) < positions.size:
        raise UnsupportedError(f"It writes through {view.kind}, some of whose elements share memory.")
    return [scatter_rows(base, positions, updated, 1, "none") if positions.size else base]


def _parts(op: Op, operands: Sequence[Lowered], regions: int, *names: str) -> list[Any]:
    """The op's regions, and then these arguments."""
    arguments = named_arguments(op, operands)
    if len(op.regions) != regions or set(arguments) != set(names):
        raise ProgramError(f"It needs {counted(regions, 'region')}, and the arguments {', '.join(names)}.")
    return [*op.regions, *(arguments[name] for name in names)]


def _tensors(argument: Any) -> list[Tensor]:
    items = argument if isinstance(argument, list | tuple) else [argument]
    tensors = [item.value if isinstance(item, Symbolic) else item for item in items]
    require_tensors(tensors)
    return tensors


def _flag(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise ProgramError(f"A condition is one value, not {len(tensors)}.")
    return as_flag(Cast(boolean, tensors[0]))


def _cond(op: Op, operands: list[Lowered]) -> list[Lowered]:
    lowering, (then, otherwise, given) = current(), _parts(op, operands, 2, "pred")
    flag = scalar(given, boolean) if isinstance(given, bool) else _flag(_tensors(given))
    return lowering.branch(flag, lambda: lowering.call_region(then, []), lambda: lowering.call_region(otherwise, []))


def _while_loop(op: Op, operands: list[Lowered]) -> list[Lowered]:
    lowering, (condition, body, initial) = current(), _parts(op, operands, 2, "carried")

    def round_(_: Tensor, carried: list[Lowered]) -> tuple[Tensor, Sequence[Lowered], Sequence[Tensor]]:
        updated = lowering.call_region(body, carried)
        return _flag(lowering.call_region(condition, updated)), updated, ()

    return lowering.loop(_flag(lowering.call_region(condition, _tensors(initial))), _tensors(initial), round_)[0]


def _map(op: Op, operands: list[Lowered]) -> list[Lowered]:
    body, inputs = _parts(op, operands, 1, "xs")
    return scan_region(body, [], _tensors(inputs))[1]


def _scan(op: Op, operands: list[Lowered]) -> list[Lowered]:
    body, state, inputs = _parts(op, operands, 1, "init", "xs")
    carried, stacked = scan_region(body, _tensors(state), _tensors(inputs))
    return [*carried, *stacked]


register_op(schema.WRITE_BACK, lower=_write_back)
register_op(schema.COND, lower=_cond, traits=BRANCH)
register_op(schema.WHILE_LOOP, lower=_while_loop)
register_op(schema.MAP, lower=_map)
register_op(schema.SCAN, lower=_scan)
