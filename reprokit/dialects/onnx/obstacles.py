"""What keeps an ONNX op from running, beyond what holds for any op."""

from reprokit.dialects.onnx.nodes import ELEMENT_TYPES, NEWEST_OPSET, OLDEST_OPSET, opset_of, split_kind
from reprokit.ir.graph import Op
from reprokit.ir.program import Program
from reprokit.ir.types import DTYPES, DType, UnknownType

# They mean today what they did in the first opset. Tools still give models of just these that opset.
_UNCHANGED = {f"onnx.{name}" for name in ("Constant", "Identity", "Not", "GlobalAveragePool", "GlobalMaxPool")}


def opset_obstacle(op: Op, program: Program) -> str | None:
    """For an op that would run by a rule of ours."""
    opset = opset_of(program.attributes)
    if OLDEST_OPSET <= opset <= NEWEST_OPSET or (opset < OLDEST_OPSET and op.kind in _UNCHANGED):
        return None
    remedy = "Convert the model with onnx.version_converter."
    return f"Opset {opset} cannot run. Opsets {OLDEST_OPSET} to {NEWEST_OPSET} can. {remedy}"


def untyped_operand_hint(op: Op, program: Program) -> str:
    """For an op with no rule. Import finds the standard's body for it only if it can infer the operands' types."""
    domains = {split_kind(kind)[0] for kind in program.columns.kinds if kind.startswith("onnx.")}
    is_standard = op.kind.startswith("onnx.") and not split_kind(op.kind)[0]
    if is_standard and domains - {""} and any(x and isinstance(x.type, UnknownType) for x in op.operands):
        return " If the standard defines it by a function, give its inputs a type in the model's value_info."
    return ""


def cast_target(op: Op) -> DType | None:
    """A file need not declare the type of a Cast's result."""
    code = op.attributes.get("to") if op.kind == "onnx.Cast" else None
    return DTYPES[ELEMENT_TYPES[code]] if isinstance(code, int) and code in ELEMENT_TYPES else None
