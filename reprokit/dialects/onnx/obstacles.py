"""What keeps an ONNX op from running, beyond what holds for an op of any dialect."""

from reprokit.dialects.onnx.nodes import ELEMENT_TYPES, NEWEST_OPSET, OLDEST_OPSET, opset_of, split_kind
from reprokit.dialects.onnx.old_opsets import misfit_with_opset
from reprokit.ir.dialect import Obstacle
from reprokit.ir.graph import Op
from reprokit.ir.program import Program
from reprokit.ir.registry import find_op, is_built_in
from reprokit.ir.types import DTYPES, UnknownType
from reprokit.ops.lowering import DEFINITION, NO_RULE
from reprokit.plan.support import dtype_obstacle


def obstacle(op: Op, program: Program) -> Obstacle | None:
    if DEFINITION in op.attributes:
        return None
    if find_op(op.kind) is None:
        return _untyped_operands(op, program)
    return (_unsupported_opset(op, program) if is_built_in(op.kind) else None) or _unsupported_cast(op)


def _unsupported_opset(op: Op, program: Program) -> Obstacle | None:
    opset = opset_of(program.attributes)
    if OLDEST_OPSET <= opset <= NEWEST_OPSET:
        reason = misfit_with_opset(op, opset)
        return Obstacle(reason) if reason else None
    remedy = "Convert the model with onnx.version_converter."
    reason = f"Opset {opset} cannot run. Opsets {OLDEST_OPSET} to {NEWEST_OPSET} can. {remedy}"
    return Obstacle(reason, is_program_wide=True)


def _untyped_operands(op: Op, program: Program) -> Obstacle | None:
    """Import finds the standard's function body for an op only if it can infer the types of the operands."""
    domains = {split_kind(kind)[0] for kind in program.columns.kinds if kind.startswith("onnx.")}
    is_standard = not split_kind(op.kind)[0]
    if is_standard and domains - {""} and any(x and isinstance(x.type, UnknownType) for x in op.operands):
        remedy = "If the standard defines it by a function, give its inputs a type in the model's value_info."
        return Obstacle(f"{NO_RULE} {remedy}")
    return None


def _unsupported_cast(op: Op) -> Obstacle | None:
    """A file need not declare the type of a Cast's result, so the attribute is checked too."""
    code = op.attributes.get("to") if op.kind == "onnx.Cast" else None
    reason = isinstance(code, int) and code in ELEMENT_TYPES and dtype_obstacle(DTYPES[ELEMENT_TYPES[code]])
    return Obstacle(reason) if reason else None
