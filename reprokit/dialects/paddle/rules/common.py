"""What the rules share."""

from collections.abc import Callable, Sequence
from typing import Any

from reprokit.dialects.paddle.module import HINTS
from reprokit.errors import ProgramError
from reprokit.ir.types import DType, TensorType, float64, int64
from reprokit.loops import Cast, Tensor, compute, constant
from reprokit.ops import shapes
from reprokit.ops.lowering import current, integers
from reprokit.ops.rules import Function, register_lowering
from reprokit.ops.traits import Traits

DataType = DType | str
"""An attribute that names a dtype, or is `Undefined`."""
Integers = Tensor | list[Tensor] | None


def paddle_op(
    *names: str, rounds: bool = True, ignored: Sequence[str] = (), traits: Traits | None = None
) -> Callable[[Function], Function]:
    """A name without a dialect is a `pd_op`, which also stands for its in-place form."""

    def register(function: Function) -> Function:
        for name in names:
            for kind in [name] if "." in name else [f"pd_op.{name}", f"pd_op.{name}_"]:
                register_lowering(kind, rounds=rounds, ignored=(*ignored, *HINTS), traits=traits)(function)
        return function

    return register


def integer_list(operand: Integers, attribute: Sequence[int] | int | None = None) -> tuple[int, ...]:
    """A list that is an operand in one version or op and an attribute in another. A vec has a tensor for each entry."""
    if operand is not None:
        parts = operand if isinstance(operand, list) else [operand]
        return tuple(entry for part in parts for entry in integers(part))
    return (attribute,) if isinstance(attribute, int) else tuple(attribute or ())


def with_an_axis(x: Tensor) -> Tensor:
    """Paddle lets an op that works along an axis take a scalar, as if it were a vector of one element."""
    return x if x.ndim else shapes.reshape(x, (1,))


def declared_dtype(position: int = 0) -> DType:
    declared = current().op.results[position].type
    if not isinstance(declared, TensorType) or not isinstance(declared.dtype, DType):
        raise ProgramError(f"Its result should be a tensor, not {declared}.")
    return declared.dtype


def number(value: Any, dtype: DType) -> Any:
    """An attribute's number as an expression, converted as C++ would."""
    return Cast(dtype, constant(value, int64 if isinstance(value, int) else float64))


def number_tensor(value: Any, dtype: DType) -> Tensor:
    return compute((), lambda: number(value, dtype))
