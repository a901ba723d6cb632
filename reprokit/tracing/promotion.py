"""NumPy's rules of type promotion."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reprokit.errors import ProgramError
from reprokit.ir.types import DType, as_dtype, int64
from reprokit.tracing.array import Array, as_array, is_number


def numpy_dtype_of(value: Any) -> np.dtype[Any]:
    return value.dtype if isinstance(value, Array) else np.asarray(value).dtype


def python_type_of(number: Any) -> type:
    return type(number.dtype.type(0).item() if isinstance(number, Array) else number)


def common_dtype(operands: Sequence[Any]) -> DType:
    dtypes = [numpy_dtype_of(operand) for operand in operands if not is_number(operand)]
    # NumPy does not know that bfloat16 and its kin are floats, and would widen them for a Python float.
    if len(set(dtypes)) == 1 and as_dtype(dtypes[0]).is_float:
        return as_dtype(dtypes[0])
    try:
        return as_dtype(np.result_type(*dtypes, *(python_type_of(number)() for number in filter(is_number, operands))))
    except TypeError:
        raise ProgramError(f"{' and '.join(map(str, dtypes))} have no common dtype. Use astype.") from None


def promote(operands: Sequence[Any]) -> list[Array]:
    dtype = common_dtype(operands)
    return [as_array(operand, dtype) for operand in operands]


def promote_for(ufunc: np.ufunc, operands: Sequence[Any]) -> list[Array]:
    """The operands in the dtypes of the loop that NumPy would choose, such as float64 for a division of integers."""
    if common_dtype(operands).is_float:
        return promote(operands)
    given = [python_type_of(operand) if is_number(operand) else numpy_dtype_of(operand) for operand in operands]
    # `resolve_dtypes` takes int and float for Python numbers, but not bool, which promotes like its dtype anyway.
    chosen = ufunc.resolve_dtypes((*(np.dtype(bool) if kind is bool else kind for kind in given), None))
    return list(map(as_array, operands, chosen))


def is_float(array: Array) -> bool:
    return as_dtype(array.dtype).is_float


def as_float(value: Any) -> Array:
    array = as_array(value)
    return array if is_float(array) else as_array(array, np.float64)


def as_position(value: Any) -> Array:
    """A position or a count as int64. A uint64 beyond that range stays beyond the end of every axis.

    Floats are taken too, because an env function gets an int as a float if its first array holds floats.
    """
    array = as_array(value)
    return as_array(array.clip(max=int64.limits[1]) if array.dtype == np.uint64 else array, int64)
