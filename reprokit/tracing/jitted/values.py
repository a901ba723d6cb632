"""What a variable holds while a function is translated: a scalar expression, a view, or a tuple of those."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numba
import numpy as np
from numba import types

from reprokit.ir.types import DType, as_dtype, int64
from reprokit.loops import Buffer, Cast, Expr, Tensor, Var, constant
from reprokit.loops.evaluator import folded
from reprokit.loops.expressions import as_expression
from reprokit.loops.simplify import bounds, rewrite, substitute
from reprokit.loops.tensors import loaded_tensors

Shape = tuple[Expr, ...]
HOST_REMEDY = "Write it with loops over arrays, or register the function with host=True to run it in Python."


class Untranslatable(Exception):
    """The translator adds the file and the line."""

    def __init__(self, what: str, remedy: str = HOST_REMEDY) -> None:
        super().__init__(f"{what} cannot be translated. {remedy}")


def simple(value: Any) -> Expr:
    return folded(rewrite(as_expression(value), {}))


def fixed(value: Any, what: str) -> int:
    number = simple(value)
    if number.op != "const":
        raise Untranslatable(f"{what} that is not a constant", "Write it as a number.")
    return number.value


def cast(dtype: DType, value: Expr) -> Expr:
    """A counter that Numba types as int32 comes back from that type unchanged, which keeps indices affine."""
    if value.op == "cast" and value.dtype.is_integer and (source := value.args[0]).dtype is dtype is int64:
        low, high = bounds(source)
        if value.dtype.limits[0] <= low and high <= value.dtype.limits[1]:
            return source
    return simple(Cast(dtype, value))


def as_int(value: Any) -> Expr:
    return cast(int64, as_expression(value))


@dataclass(frozen=True, eq=False)
class Complex:
    real: Expr
    imag: Expr


@dataclass(frozen=True, eq=False)
class View:
    """An array, as the expression of its element at `axes`."""

    axes: tuple[Var, ...]
    shape: Shape
    element: Expr
    is_lazy: bool
    """Whether it is a new array that is not stored yet. Otherwise the element is a load, and can be stored to."""

    @classmethod
    def of(cls, shape: Sequence[Any], element: Callable[..., Any], is_lazy: bool = True) -> View:
        axes = tuple(Var("axis") for _ in shape)
        return cls(axes, tuple(map(as_int, shape)), simple(element(*axes)), is_lazy)

    @classmethod
    def whole(cls, tensor: Tensor) -> View:
        return cls.of(tensor.shape, lambda *index: tensor[index], is_lazy=False)

    @property
    def dtype(self) -> DType:
        return self.element.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Expr:
        return simple(math.prod(self.shape, start=constant(1, int64)))

    @property
    def is_whole(self) -> bool:
        """Whether it is all of a buffer, in the buffer's own order."""
        if self.is_lazy or not self.ndim or len(self.element.args) != self.ndim:
            return False
        own = [*self.axes, *map(as_int, self.element.value.shape)]
        return all(ours is theirs for ours, theirs in zip(own, [*self.element.args, *self.shape], strict=True))

    def at(self, *index: Any) -> Expr:
        return substitute(self.element, dict(zip(self.axes, map(as_int, index), strict=True)))

    def viewed(self, shape: Sequence[Any], source_index: Callable[..., Sequence[Any]]) -> View:
        """Another view of the same memory."""
        return View.of(shape, lambda *index: self.at(*source_index(*index)), self.is_lazy)

    def mapped(self, function: Callable[[Expr], Any]) -> View:
        return replace(self, element=simple(function(self.element)), is_lazy=True)


@dataclass(frozen=True, eq=False)
class Method:
    receiver: Any
    name: str


@dataclass(frozen=True, eq=False)
class Items:
    """What a `for` runs over."""

    length: Expr
    item: Callable[[Expr], Any]
    is_prange: bool = False


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to each scalar expression and each view in it."""
    if isinstance(value, Expr | View):
        return change(value)
    if isinstance(value, Complex):
        return Complex(change(value.real), change(value.imag))
    if isinstance(value, Method):
        return Method(mapped(value.receiver, change), value.name)
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), change))
    return tuple(mapped(item, change) for item in value) if type(value) is tuple else value


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(value, lambda leaf: found.append(leaf) or leaf)  # type: ignore[func-returns-value]
    return found


def rebuilt(template: Any, parts: Sequence[Any]) -> Any:
    """The inverse of `leaves`."""
    remaining = iter(parts)
    return mapped(template, lambda _: next(remaining))


def storages(value: Any) -> set[Buffer]:
    """The arrays in memory that a value reads."""
    tensors = loaded_tensors([leaf.element if isinstance(leaf, View) else leaf for leaf in leaves(value)])
    return {tensor for tensor in tensors if isinstance(tensor, Buffer) and tensor.ndim}


def dtype_of(kind: Any) -> DType:
    """Of a scalar type of Numba's, or of an array type's elements."""
    scalar = types.unliteral(kind.dtype if isinstance(kind, types.Array) else kind)
    if not isinstance(scalar, types.Boolean | types.Integer | types.Float):
        remedy = "Use arrays of bools, integers or floats, such as one of real and one of imaginary parts."
        raise Untranslatable(f"An array of {scalar}" if isinstance(kind, types.Array) else f"A {scalar}", remedy)
    return as_dtype(np.dtype(str(scalar)))


def numba_type(value: Any) -> Any:
    if isinstance(value, View):
        return types.Array(numba_type(value.element), value.ndim, "C" if value.is_whole else "A")
    if isinstance(value, Complex):
        return types.complex64 if value.real.dtype.bits == 32 else types.complex128
    return numba.from_dtype(value.dtype.numpy) if isinstance(value, Expr) else numba.typeof(value)


def converted(value: Any, kind: Any) -> Any:
    """As Numba converts a value to the type of a variable. A Python number becomes a constant."""
    if isinstance(kind, types.Optional):
        return None if value is None else converted(value, kind.type)
    if isinstance(kind, types.Omitted):
        return converted(value, numba.typeof(kind.value))
    if isinstance(kind, types.IntEnumMember):
        return converted(value if isinstance(value, Expr) else int(value), kind.dtype)
    if isinstance(kind, types.Complex):
        parts = (value, 0.0) if isinstance(value, Expr) else (value.real, value.imag)
        return Complex(*(converted(part, kind.underlying_float) for part in parts))
    if isinstance(kind, types.Boolean | types.Integer | types.Float):
        if isinstance(value, Complex):
            raise Untranslatable("A complex number in the place of a real one", "Take its .real or its abs().")
        scalar = value.at() if isinstance(value, View) else value
        return cast(dtype_of(kind), scalar if isinstance(scalar, Expr) else as_expression(np.asarray(scalar)[()]))
    if isinstance(kind, types.Array) and isinstance(value, View) and value.dtype is not dtype_of(kind):
        return value.mapped(lambda element: Cast(dtype_of(kind), element))
    if isinstance(kind, types.BaseTuple | types.List) and isinstance(value, tuple):
        kinds = [kind.dtype] * len(value) if isinstance(kind, types.List) else kind.types
        return tuple(map(converted, value, kinds))
    return value


def any_value(kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return tuple(map(any_value, kind.types))
    if isinstance(kind, types.Array):
        return View.of([0] * kind.ndim, lambda *_: any_value(kind.dtype))
    return converted(0, kind) if isinstance(kind, types.Number | types.Boolean) else None
