"""The stand-in for a NumPy array that a traced function is called with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from reprokit.errors import ProgramError, UnsupportedError
from reprokit.ir.builder import Builder
from reprokit.ir.functions import EnvFunc, Traced
from reprokit.ir.graph import Value
from reprokit.ir.types import TensorType, as_dtype
from reprokit.loops.expressions import SIGNATURES, Operators, kind_letter

active_builder: ContextVar[Builder | None] = ContextVar("builder", default=None)
NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""By NumPy's names. `numpy_functions` fills it."""
_METHODS = {
    "sum", "prod", "max", "min", "mean", "var", "std", "all", "any", "argmax", "argmin", "cumsum", "cumprod",
    "astype", "clip", "squeeze", "ravel", "swapaxes", "take", "argsort", "dot", "round", "copy", "repeat",
}  # fmt: skip


def builder() -> Builder:
    current = active_builder.get()
    if current is None:
        raise ProgramError("A traced value is used after its trace has ended.")
    return current


def emit(name: str, /, *operands: Any, **attributes: Any) -> Array:
    """Append the op `core.NAME`. Attributes that are None are left out."""
    values = [as_array(operand).value for operand in operands]
    return Array(builder().call(f"core.{name}", *values, **{k: v for k, v in attributes.items() if v is not None}))


def as_array(value: Any, dtype: Any = None) -> Array:
    if isinstance(value, Array):
        return (
            value
            if dtype is None or value.dtype == as_dtype(dtype).numpy
            else emit("cast", value, dtype=as_dtype(dtype))
        )
    try:
        array = np.asarray(value, None if dtype is None else as_dtype(dtype).numpy)
    except (ValueError, TypeError, OverflowError) as error:
        raise ProgramError(f"{value!r} cannot be a constant of the program: {error}") from None
    return Array(builder().call("core.constant", value=array))


def is_number(value: Any) -> bool:
    """Whether NumPy would see a Python number here, which takes the dtype of the array that it meets."""
    return value.is_number if isinstance(value, Array) else type(value) in (bool, int, float)


def number_like(value: Any) -> Any:
    return value.dtype.type(0).item() if isinstance(value, Array) else value


def promote(operands: Sequence[Any], kinds: str = "bif") -> list[Array]:
    """The operands in one dtype, by NumPy's rules. If that is not among `kinds`, the next kind up is taken."""
    weak = [number_like(operand) for operand in operands if is_number(operand)]
    strong = [np.result_type(getattr(x, "dtype", None) or np.asarray(x)) for x in operands if not is_number(x)]
    # NumPy does not know that bfloat16 and its kin are floats, and would widen them for a Python float.
    is_one_float = len(set(strong)) == 1 and as_dtype(strong[0]).is_float
    try:
        dtype = as_dtype(strong[0] if is_one_float else np.result_type(*strong, *weak))
    except TypeError:
        raise ProgramError(f"{' and '.join(map(str, strong))} have no common dtype. Use astype.") from None
    if kind_letter(dtype) not in kinds and not dtype.is_float:
        dtype = as_dtype(np.result_type(dtype.numpy, np.int8 if "i" in kinds else np.float16))
    return [as_array(operand, dtype) for operand in operands]


def scalar_function(name: str, *operands: Any) -> Array:
    if name == "divide" and not any(as_dtype(np.result_type(getattr(x, "dtype", x))).is_float for x in operands):
        operands = tuple(as_array(operand, np.float64) for operand in operands)
    promoted = promote(operands)
    if promoted[0].dtype == bool and name in ("add", "multiply"):
        name = "bitwise_or" if name == "add" else "bitwise_and"
    if name in ("floor", "ceil", "trunc") and not as_dtype(promoted[0].dtype).is_float:
        return promoted[0]
    return emit(name, *promote(promoted, SIGNATURES[name].kinds))


def numpy_function(name: str) -> Callable[..., Any]:
    if name in NUMPY_FUNCTIONS:
        return NUMPY_FUNCTIONS[name]
    if name in SIGNATURES:
        return lambda *operands: scalar_function(name, *operands)
    raise UnsupportedError(f"numpy.{name} cannot be traced. Write it with other functions, or as a loop op.")


def call_numpy(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    function = numpy_function(name)
    try:
        return function(*arguments, **keywords)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise UnsupportedError(f"numpy.{name} cannot be traced with these arguments: {error}") from None


class Array(Operators, Traced):
    """A tensor whose elements are not known yet. NumPy's functions and operators on it are recorded."""

    def __init__(self, value: Value, is_number: bool = False) -> None:
        if not isinstance(value.type, TensorType) or value.type.shape is None:
            raise ProgramError(f"Only tensors of known rank can be traced, not {value.type}.")
        self.value, self.type, self.dimensions = value, value.type, value.type.shape
        self.is_number = is_number

    @property
    def dtype(self) -> np.dtype[Any]:
        return as_dtype(self.type.dtype).numpy

    @property
    def ndim(self) -> int:
        return len(self.dimensions)

    @property
    def shape(self) -> tuple[Any, ...]:
        """Fixed extents are ints, and dynamic ones are traced scalars that promote as ints do."""
        return tuple(
            n if isinstance(n, int) else Array(emit("dimension", self, axis=a).value, is_number=True)
            for a, n in enumerate(self.dimensions)
        )

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def T(self) -> Array:
        return self.transpose()

    @property
    def mT(self) -> Array:
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: Any) -> Array:
        return call_numpy("transpose", (self, axes[0] if len(axes) == 1 and np.ndim(axes[0]) else axes or None), {})

    def reshape(self, *shape: Any) -> Array:
        return call_numpy("reshape", (self, shape[0] if len(shape) == 1 else shape), {})

    def flatten(self) -> Array:
        return self.reshape(-1)

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"a traced array has no {name!r}")
        return lambda *arguments, **keywords: call_numpy(name, (self, *arguments), keywords)

    def _operate(self, name: str, *operands: Any) -> Array:
        return Array(scalar_function(name, *operands).value, all(map(is_number, operands)))

    def __eq__(self, other: object) -> Any:
        return scalar_function("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return scalar_function("not_equal", self, other)

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __pos__(self) -> Array:
        return self

    def __matmul__(self, other: Any) -> Array:
        return call_numpy("matmul", (self, other), {})

    def __rmatmul__(self, other: Any) -> Array:
        return call_numpy("matmul", (other, self), {})

    def __getitem__(self, key: Any) -> Array:
        return call_numpy("getitem", (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        raise ProgramError("A traced array cannot be changed in place. Use numpy.where or numpy.concatenate.")

    def __len__(self) -> int:
        if not self.ndim or not isinstance(self.dimensions[0], int):
            raise ProgramError(f"{self.type} has no fixed length. Use its shape, or reprokit.while_loop.")
        return self.dimensions[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[position] for position in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        return call_numpy(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", operands, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return call_numpy(function.__name__, arguments, keywords)

    def _refuse_value(self, *arguments: Any, **keywords: Any) -> Any:
        raise ProgramError(
            f"A traced {self.type} has no value while the function is traced. "
            "Use reprokit.while_loop and reprokit.cond for while and if, and & | ~ for and, or, not."
        )

    __bool__ = __int__ = __float__ = __index__ = __array__ = _refuse_value

    def call_env_function(self, function: EnvFunc, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        from reprokit.tracing.tracer import call_env_function

        return call_env_function(function, arguments, keywords)

    def __repr__(self) -> str:
        return f"<traced {self.type}>"
