"""PyTorch's type promotion, and applying a scalar function under it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from reprokit import loops
from reprokit.dialects.torch.arguments import Symbolic
from reprokit.errors import UnsupportedError
from reprokit.ir.types import DType, TensorType, boolean, float32, float64, int16, int64, uint8
from reprokit.loops import Cast, Tensor
from reprokit.loops.expressions import arithmetic_type, constant, is_narrow, wrap
from reprokit.ops.lowering import current

Scalar = bool | int | float
Operand = Tensor | Symbolic | Scalar
"""Wherever a schema has a tensor or a scalar that takes part in arithmetic, a file may hold any of these."""


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def promote_types(first: DType, second: DType) -> DType:
    if first is second or _category(first) != _category(second):
        return max(first, second, key=_category)
    names = {first.name, second.name}
    if any(name.startswith(("float8", "float4")) or name in ("uint16", "uint32", "uint64") for name in names):
        raise UnsupportedError(f"PyTorch does not promote {first} and {second} to one dtype.")
    if first.bits == second.bits:
        return float32 if first.is_float else int16
    return max(first, second, key=lambda dtype: dtype.bits)


def declared_type(position: int = 0) -> TensorType | None:
    """What the file says of a result of the op that is being lowered."""
    results = current().op.results
    declared = results[position].type if position < len(results) else None
    return declared if isinstance(declared, TensorType) else None


def declared_float(position: int, otherwise: DType) -> DType:
    declared = declared_type(position)
    return declared.dtype if declared and isinstance(declared.dtype, DType) and declared.dtype.is_float else otherwise


def default_float() -> DType:
    """`torch.get_default_dtype()` is not saved with a program. It shows only in the types of the results."""
    return declared_float(0, float32)


def scalar_type(value: Symbolic | Scalar) -> DType:
    if isinstance(value, Symbolic):
        return default_float() if value.value.dtype.is_float else value.value.dtype
    return boolean if isinstance(value, bool) else int64 if isinstance(value, int) else default_float()


def result_type(*operands: Operand) -> DType:
    """Tensors with axes decide. Those without, and then numbers, count only if their kind is higher."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    tiers = (
        [x.dtype for x in tensors if x.ndim],
        [x.dtype for x in tensors if not x.ndim],
        [scalar_type(x) for x in operands if not isinstance(x, Tensor)],
    )
    return max((functools.reduce(promote_types, tier) for tier in tiers if tier), key=_category)


def float_type(*operands: Operand) -> DType:
    dtype = result_type(*operands)
    return dtype if dtype.is_float else default_float()


def cast(x: Any, dtype: DType) -> Any:
    """A tensor or an expression, converted as c10 does it."""
    if x.dtype is dtype:
        return x
    if dtype.is_float and is_narrow(dtype):
        x = Cast(float32, x)
    elif dtype is uint8 and x.dtype.is_float:
        x = Cast(int64, x)
    return Cast(dtype, x, saturate=dtype.name == "float8_e4m3fn")


def converted(x: Operand, dtype: DType) -> Any:
    """A tensor of `dtype`, or an expression for a number."""
    if isinstance(x, Tensor | Symbolic):
        return cast(x if isinstance(x, Tensor) else x.value, dtype)
    if dtype.is_float:
        return constant(x, dtype)
    if isinstance(x, float):
        return cast(constant(x, float64), dtype)
    return constant(bool(x) if dtype is boolean else wrap(x, dtype), dtype)


def as_tensor(x: Operand, dtype: DType) -> Tensor:
    return loops.elementwise(lambda value: value, converted(x, dtype))


def computing_type(dtype: DType) -> DType:
    """Bools are computed with as 0 and 1, so that a sum is `or` and a product is `and`."""
    return uint8 if dtype is boolean else arithmetic_type(dtype)


def factor(value: Operand, dtype: DType) -> Any:
    """A scalar argument such as `alpha`, which is not rounded to a narrow `dtype` before it is used."""
    return converted(value, computing_type(dtype))


def pointwise(
    function: Callable[..., Any], operands: Sequence[Operand], dtype: DType | None = None, result: DType | None = None
) -> Tensor:
    """`function` of the operands' elements in `dtype`, by default the promoted one. It rounds once, to `result`."""
    dtype = dtype or result_type(*operands)
    given = [Cast(computing_type(dtype), converted(x, dtype)) for x in operands]
    return cast(loops.elementwise(function, *given), result or dtype)


def floating(function: Callable[..., Any], *operands: Operand) -> Tensor:
    """For a function that gives floats also for integers."""
    return pointwise(function, operands, float_type(*operands))


def predicate(function: Callable[..., Any], *operands: Operand) -> Tensor:
    return pointwise(function, operands, result=boolean)
