"""What the rules share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from reprokit.dialects.onnx.nodes import NEWEST_OPSET, OPSETS
from reprokit.errors import UnsupportedError
from reprokit.loops import Tensor
from reprokit.ops.lowering import current, integers
from reprokit.ops.rules import Function, register_lowering

OLDEST_OPSET = 7


def opset() -> int:
    """A program that was built by hand, and names none, follows the newest."""
    return current().attributes.get(OPSETS, {}).get("", NEWEST_OPSET)


def onnx_op(*names: str, rounds: bool = True, ignored: Sequence[str] = ()) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        @functools.wraps(function)
        def rule(*operands: Any, **attributes: Any) -> Any:
            if not OLDEST_OPSET <= opset() <= NEWEST_OPSET and not (opset() < OLDEST_OPSET and _is_unchanged()):
                raise UnsupportedError(f"Opset {opset()} cannot run. Opsets {OLDEST_OPSET} to {NEWEST_OPSET} can.")
            return function(*operands, **attributes)

        for name in names:
            register_lowering(f"onnx.{name}", rounds=rounds, ignored=ignored)(rule)
        return function

    return register


def _is_unchanged() -> bool:
    """Ops that mean today what they did in the first opset. Tools still give models of just these that opset."""
    return current().op.kind in (
        "onnx.Constant",
        "onnx.Identity",
        "onnx.Not",
        "onnx.GlobalAveragePool",
        "onnx.GlobalMaxPool",
    )


def listed(operand: Tensor | None, attribute: Sequence[int] | None) -> tuple[int, ...] | None:
    """A list of integers that a later opset moved from an attribute to an input."""
    return tuple(integers(operand)) if operand is not None else None if attribute is None else tuple(attribute)
