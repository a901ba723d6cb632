"""The stand-in for a NumPy array that a traced function is called with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from reprokit.errors import ProgramError
from reprokit.ir.builder import Builder
from reprokit.ir.functions import Traced
from reprokit.ir.graph import Value
from reprokit.ir.types import DTYPES, TensorType, as_dtype
from reprokit.loops.expressions import Operators
from reprokit.tracing.aliasing import Memories, Memory, memory_of_constant, viewed_argument, write_to
from reprokit.tracing.dispatch import call_numpy

_builder: ContextVar[Builder | None] = ContextVar("builder", default=None)
_METHODS = {
    "sum", "prod", "max", "min", "mean", "var", "std", "all", "any", "argmax", "argmin", "cumsum", "cumprod",
    "astype", "clip", "squeeze", "ravel", "swapaxes", "take", "argsort", "dot", "round", "copy", "repeat",
}  # fmt: skip
_LOGICAL_OPERATORS = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
_STALE = (
    "is read after an in-place operator such as += has changed its memory through another name or a view. "
    "Tracing cannot follow such a change. Write x = x + y in place of x += y, or work on a copy."
)


@contextmanager
def tracing_into(target: Builder | None) -> Iterator[None]:
    """With None, code runs as it would outside any trace."""
    token = _builder.set(target)
    try:
        yield
    finally:
        _builder.reset(token)


def is_tracing() -> bool:
    return _builder.get() is not None


def builder() -> Builder:
    current = _builder.get()
    if current is None:
        raise ProgramError("Traced values, and the functions that make them, can only be used in a traced function.")
    return current


def emit(name: str, /, *operands: Any, **attributes: Any) -> Array:
    """Append the op `core.NAME`. Attributes that are None are left out."""
    values = [as_array(operand).value for operand in operands]
    given = {key: attribute for key, attribute in attributes.items() if attribute is not None}
    return Array(builder().call(f"core.{name}", *values, **given))


def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """Takes our names, such as `bfloat16`, as well as NumPy's spellings, such as `f4`."""
    return as_dtype(np.dtype(dtype) if isinstance(dtype, str) and dtype not in DTYPES else dtype).numpy


def as_array(value: Any, dtype: Any = None) -> Array:
    """As `numpy.asarray`: the result has a dtype of its own, even if `value` is a number."""
    wanted = None if dtype is None else _numpy_dtype(dtype)
    if isinstance(value, Array):
        is_kept = wanted is None or wanted == value.dtype
        return Array(value.value) if is_kept else emit("cast", value, dtype=as_dtype(wanted))
    if isinstance(value, np.ndarray) and memory_of_constant(value).writes:
        raise ProgramError(f"A NumPy array {_STALE}")
    try:
        array = np.asarray(value, wanted)
    except (ValueError, TypeError, OverflowError) as error:
        raise ProgramError(f"{value!r} cannot be a constant of the program: {error}") from None
    return Array(builder().call("core.constant", value=array))


def is_number(value: Any) -> bool:
    """Whether NumPy would see a Python number here, which takes the dtype of the array that it meets."""
    return value.is_number if isinstance(value, Array) else type(value) in (bool, int, float)


def memories_of(value: Any) -> Memories:
    if isinstance(value, np.ndarray):
        return frozenset([memory_of_constant(value)])
    return value.memories if isinstance(value, Array) else frozenset()


def _call(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The traced form of a NumPy function, whose results share memory with an argument wherever NumPy's may."""

    def with_memory(result: Any) -> Any:
        if not isinstance(result, Array):
            return result
        viewed = viewed_argument(name, arguments, keywords, result.ndim)
        return Array(result.value, result.is_number, memories_of(viewed))

    returned = call_numpy(name, arguments, keywords)
    return type(returned)(map(with_memory, returned)) if isinstance(returned, tuple | list) else with_memory(returned)


def as_number(value: Array) -> Array:
    return Array(value.value, is_number=True)


def _operate_on_numbers(name: str, operands: tuple[Any, ...]) -> Array:
    """Traced extents stand for Python numbers, so Python's rules apply to them where those differ from NumPy's."""
    if name == "power" and type(operands[1]) is int and operands[1] < 0:
        operands = (operands[0], float(operands[1]))
    if name not in _LOGICAL_OPERATORS:
        operands = tuple(map(_bool_as_integer, operands))
    return as_number(call_numpy(name, operands, {}))


def _bool_as_integer(number: Any) -> Any:
    return as_number(number.astype(np.int64)) if isinstance(number, Array) and number.dtype == bool else number


def _augmented(name: str) -> Callable[[Array, Any], Array]:
    """`x += y` keeps the dtype of an array `x`. Its result is the only array on that memory that is not stale."""

    def operate(self: Array, other: Any) -> Array:
        result = self._operate(name, self, other)
        if not self.memories:
            return result
        extents = zip(self.dimensions, result.dimensions, strict=True)
        if result.ndim != self.ndim or any(type(old) is type(new) is int and old != new for old, new in extents):
            raise ProgramError(f"The {result.type} result of {name} cannot be assigned to {self.type}.")
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise ProgramError(f"The {result.dtype} result of {name} cannot be assigned to {self.type}. Use astype.")
        value = as_array(result, self.dtype).value
        write_to(self.memories)
        return Array(value, memories=self.memories)

    return operate


class Array(Operators, Traced):
    """A tensor whose elements are not known yet. NumPy's functions and operators on it are recorded."""

    def __init__(self, value: Value, is_number: bool = False, memories: Memories = frozenset()) -> None:
        """Without `memories`, an array gets new memory, and one of rank 0 is an immutable scalar."""
        if not isinstance(value.type, TensorType) or value.type.shape is None:
            raise ProgramError(f"Only tensors of known rank can be traced, not {value.type}.")
        self._value, self.type, self.dimensions = value, value.type, value.type.shape
        self.is_number = is_number
        self.memories = memories or frozenset([Memory()] if self.dimensions else [])
        self._writes_seen = self._writes()

    def overwrite(self, value: Value) -> None:
        """As a function does that writes to its argument. All other arrays on this memory become stale."""
        write_to(self.memories)
        self._value, self._writes_seen = value, self._writes()

    def _writes(self) -> int:
        return sum(memory.writes for memory in self.memories)

    @property
    def value(self) -> Value:
        if self._writes() != self._writes_seen:
            raise ProgramError(f"A traced {self.type} {_STALE}")
        return self._value

    @property
    def dtype(self) -> np.dtype[Any]:
        return as_dtype(self.type.dtype).numpy

    @property
    def ndim(self) -> int:
        return len(self.dimensions)

    def extent(self, axis: int) -> Any:
        """An int if it is fixed, and else a traced scalar that promotes as an int does."""
        dimension = self.dimensions[axis]
        return dimension if isinstance(dimension, int) else as_number(emit("dimension", Array(self._value), axis=axis))

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(self.extent, range(self.ndim)))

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
        return _call("transpose", (self, axes[0] if len(axes) == 1 else axes or None), {})

    def reshape(self, *shape: Any) -> Array:
        return _call("reshape", (self, shape[0] if len(shape) == 1 else shape), {})

    def flatten(self) -> Array:
        return self.ravel().copy()

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"a traced array has no {name!r}")
        return lambda *arguments, **keywords: _call(name, (self, *arguments), keywords)

    def _operate(self, name: str, *operands: Any) -> Array:
        return _operate_on_numbers(name, operands) if all(map(is_number, operands)) else _call(name, operands, {})

    __iadd__, __isub__, __imul__ = _augmented("add"), _augmented("subtract"), _augmented("multiply")
    __itruediv__, __ifloordiv__, __imod__ = _augmented("divide"), _augmented("floor_divide"), _augmented("remainder")
    __iand__, __ior__, __ixor__ = _augmented("bitwise_and"), _augmented("bitwise_or"), _augmented("bitwise_xor")
    __ipow__, __ilshift__, __irshift__ = _augmented("power"), _augmented("left_shift"), _augmented("right_shift")
    __imatmul__ = _augmented("matmul")

    def __eq__(self, other: object) -> Any:
        return self._operate("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return self._operate("not_equal", self, other)

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Array, Array]:
        return other // self, other % self

    def __pos__(self) -> Array:
        return Array(self.value, self.is_number)

    def __matmul__(self, other: Any) -> Array:
        return self._operate("matmul", self, other)

    def __rmatmul__(self, other: Any) -> Array:
        return self._operate("matmul", other, self)

    def __getitem__(self, key: Any) -> Array:
        return _call("ndarray.__getitem__", (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        raise ProgramError("A traced array cannot be changed in place. Use numpy.where or numpy.concatenate.")

    def __len__(self) -> int:
        if not self.ndim or not isinstance(self.dimensions[0], int):
            raise ProgramError(f"{self.type} has no fixed length. Use its shape, or reprokit.while_loop.")
        return self.dimensions[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[position] for position in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        return _call(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", operands, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        # With the module, because `numpy.emath.sqrt` is another function than `numpy.sqrt`.
        return _call(f"{function.__module__}.{function.__name__}".removeprefix("numpy."), arguments, keywords)

    def _refuse_value(self, *arguments: Any, **keywords: Any) -> Any:
        raise ProgramError(
            f"A traced {self.type} has no value while the function is traced. "
            "Use reprokit.while_loop and reprokit.cond for while and if, and & | ~ for and, or, not."
        )

    __bool__ = __int__ = __float__ = __index__ = __round__ = __array__ = _refuse_value

    def __repr__(self) -> str:
        return f"<traced {self.type}>"
