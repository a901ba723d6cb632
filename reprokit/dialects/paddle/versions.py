"""Putting ops as Paddle 3.3 spells them. It would fail on any other spelling, and that failure would be our own."""

from reprokit.dialects.paddle.module import HINTS, TAGS, usual_tags
from reprokit.errors import UnsupportedError
from reprokit.ir.graph import Op, Value
from reprokit.ir.types import DType, TensorType, float32, int64

_HAD_SHAPE_RECORD = ("pd_op.reshape", "pd_op.squeeze", "pd_op.unsqueeze", "pd_op.flatten")
_NOW_OPERANDS = {"pd_op.mean": "axis", "pd_op.dropout": "p", "pd_op.pad": "pad_value"}


def _constant(value: object) -> Op:
    if isinstance(value, tuple):
        result = Value(TensorType(int64, (len(value),)))
        return Op("pd_op.full_int_array", (), (result,), {"value": value, "dtype": int64})
    result = Value(TensorType(float32, (1,)))
    return Op("pd_op.full", (), (result,), {"value": value, "shape": (1,), "dtype": float32})


def in_current_form(op: Op) -> list[Op]:
    """The op, after any constants that were its attributes in Paddle 2.6."""
    kind, constants = op.kind.rstrip("_"), []
    if kind in _HAD_SHAPE_RECORD:
        op = op._replace(results=op.results[:1])
    if kind in _NOW_OPERANDS and _NOW_OPERANDS[kind] in op.attributes:
        attributes = dict(op.attributes)
        constants.append(_constant(attributes.pop(_NOW_OPERANDS[kind])))
        op = op._replace(operands=(*op.operands, *constants[0].results), attributes=attributes)
    if kind.startswith("pd_op.") and TAGS not in op.notes:
        _require_known_attributes(op, kind)
    return [*constants, op]


def _require_known_attributes(op: Op, kind: str) -> None:
    known = usual_tags().get(kind)
    for name, value in op.attributes.items():
        is_plain = isinstance(value, bool | str | DType) if known is None else name in known or name in HINTS
        if not is_plain:
            raise UnsupportedError(
                f"{op.describe()}: it is not known how Paddle 3.3 saves its attribute {name!r}. "
                "Start from the program's model.json, which says so."
            )
