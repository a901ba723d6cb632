"""What the rules for ONNX Runtime's own ops share."""

from collections.abc import Callable, Sequence
from typing import Literal

from reprokit.dialects.onnx.nodes import op_kind
from reprokit.errors import UnsupportedError
from reprokit.ir.registry import mark_as_default
from reprokit.ir.types import ShapeError, format_shape
from reprokit.loops import Tensor
from reprokit.ops.rules import Function, register_lowering
from reprokit.ops.traits import Traits

Flag = Literal[0, 1]


def contrib_op(
    *names: str,
    domain: str = "com.microsoft",
    rounds: bool = True,
    ignored: Sequence[str] = (),
    traits: Traits | None = None,
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for kind in (op_kind(domain, name) for name in names):
            register_lowering(kind, rounds=rounds, ignored=ignored, traits=traits)(function)
            mark_as_default(kind)
        return function

    return register


def refuse_inputs(**operands: Tensor | None) -> None:
    for name, operand in operands.items():
        if operand is not None:
            raise UnsupportedError(f"Its input {name} is not implemented.")


def required(name: str, operand: Tensor | None) -> Tensor:
    """An input that is optional in general, but not with the op's other inputs and attributes."""
    if operand is None:
        raise ShapeError(f"It needs the input {name}.")
    return operand


def require_shape(name: str, operand: Tensor, *allowed: Sequence[int]) -> Tensor:
    if operand.shape not in map(tuple, allowed):
        shapes = " or ".join(dict.fromkeys(map(format_shape, allowed)))
        raise ShapeError(f"Its input {name} is {operand!r}, not {shapes}.")
    return operand


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """The bias goes along the last axis."""
    return x if bias is None else x + require_shape("bias", bias, x.shape[-1:])
