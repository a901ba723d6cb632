"""What the rules share."""

from collections.abc import Callable, Sequence

from reprokit.dialects.onnx.nodes import opset_of
from reprokit.loops import Tensor
from reprokit.ops.lowering import current, integers
from reprokit.ops.rules import Function, register_lowering
from reprokit.ops.traits import Traits


def opset() -> int:
    return opset_of(current().attributes)


def onnx_op(
    *names: str, rounds: bool = True, ignored: Sequence[str] = (), traits: Traits | None = None
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            register_lowering(f"onnx.{name}", rounds=rounds, ignored=ignored, traits=traits)(function)
        return function

    return register


def listed(operand: Tensor | None, attribute: Sequence[int] | None) -> tuple[int, ...] | None:
    """A list of integers that a later opset moved from an attribute to an input."""
    given = attribute if operand is None else integers(operand)
    return None if given is None else tuple(given)
