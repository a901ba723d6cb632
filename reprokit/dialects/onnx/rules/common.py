"""What the rules share."""

from collections.abc import Callable, Sequence

import numpy as np

from reprokit.dialects.onnx.nodes import opset_of
from reprokit.dialects.onnx.old_opsets import removed_attributes
from reprokit.ir.tensors import plain_array
from reprokit.loops import Tensor
from reprokit.ops.lowering import current, integers
from reprokit.ops.rules import Function, register_lowering
from reprokit.ops.traits import Traits

Text = str | bytes
"""A string attribute is bytes if it is not UTF-8."""
Texts = tuple[Text, ...]


def opset() -> int:
    return opset_of(current().attributes)


def onnx_op(
    *names: str, rounds: bool = True, ignored: Sequence[str] = (), traits: Traits | None = None
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            unread = [*ignored, *removed_attributes(name)]
            register_lowering(f"onnx.{name}", rounds=rounds, ignored=unread, traits=traits)(function)
        return function

    return register


def strings_of(texts: Sequence[Text]) -> np.ndarray:
    return plain_array(np.array(list(texts), object))


def listed(operand: Tensor | None, attribute: Sequence[int] | None) -> tuple[int, ...] | None:
    """A list of integers that a later opset moved from an attribute to an input."""
    given = attribute if operand is None else integers(operand)
    return None if given is None else tuple(given)
