"""Tensors in loop form: a graph whose nodes say how each element is computed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cached_property, reduce
from typing import Any, ClassVar

import numpy as np

from reprokit.errors import ProgramError, UnsupportedError
from reprokit.ir.nodes import Node, field
from reprokit.ir.tensors import plain_array
from reprokit.ir.types import DType, ShapeError, as_dtype, format_shape
from reprokit.loops.expressions import (
    Cast,
    Expr,
    Extent,
    Liftable,
    Select,
    Var,
    as_expression,
    as_extent,
    as_index,
    is_movable,
    make,
    postorder,
)
from reprokit.loops.reductions import product_of

Shape = tuple[Any, ...]
"""Extents: all ints when a program is planned, and partly expressions when it is traced."""
MAXIMUM_RANK, MAXIMUM_ELEMENTS = 32, 1 << 40
serials = itertools.count()


class Step(Node):
    """A node of the tensor graph. Its inputs were made before it, so serial numbers give a topological order."""

    serial: ClassVar[int]
    inputs: ClassVar[tuple[Step, ...]]
    is_constant: ClassVar[bool]

    def _link(self, inputs: Iterable[Step], is_constant: bool = True, **fields: Any) -> None:
        distinct = tuple(dict.fromkeys(inputs))
        is_constant = is_constant and all(step.is_constant for step in distinct)
        self.__dict__.update(fields, serial=next(serials), inputs=distinct, is_constant=is_constant)

    @classmethod
    def restore(cls, fields: dict[str, Any]) -> Any:
        return cls(**cls._bind((), fields))


class Tensor(Liftable, Step):
    """Index it to get an expression for one element. Arithmetic on whole tensors broadcasts, as in NumPy."""

    dtype: ClassVar[DType]
    shape: ClassVar[Shape]

    def _describe(self, dtype: Any, shape: Iterable[Any]) -> None:
        dtype, extents = as_dtype(dtype), tuple(map(as_extent, shape))
        if not is_movable(dtype):
            raise UnsupportedError(f"Tensors of {dtype} can be stored, but not computed with.")
        if len(extents) > MAXIMUM_RANK:
            raise UnsupportedError(
                f"A tensor has {len(extents)} axes, and at most {MAXIMUM_RANK} can be computed with."
            )
        # This bound lets a failed check encode any flat index, also one into a view, in its status value.
        if math.prod(extent for extent in extents if isinstance(extent, int) and extent) > MAXIMUM_ELEMENTS:
            raise UnsupportedError(f"A tensor of the shape {format_shape(extents)} has more than 2^40 elements.")
        self.__dict__.update(dtype=dtype, shape=extents)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Any:
        return product_of(self.shape)

    def indices(self, key: Any) -> tuple[Expr, ...]:
        given = key if isinstance(key, tuple | list) else (key,)
        if len(given) != self.ndim:
            raise ProgramError(f"A tensor {self!r} takes {self.ndim} indices, not {len(given)}.")
        return tuple(map(as_index, given))

    def __getitem__(self, key: Any) -> Expr:
        return make("load", self.dtype, self.indices(key), self)

    __iter__: ClassVar[Any] = None

    def __bool__(self) -> bool:
        raise ProgramError("A tensor has no truth value until it runs.")

    def lift(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Tensor:
        return elementwise(function, *operands)

    def __repr__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"


class Placeholder(Tensor, key="loops.Placeholder"):
    """A tensor that is given from outside."""

    has_identity = True
    name: str
    dtype: DType  # type: ignore[misc]
    shape: Shape  # type: ignore[misc]

    def __init__(self, dtype: Any, shape: Iterable[Any], name: str = "x") -> None:
        self._describe(dtype, shape)
        self._link((), is_constant=False, name=name)


class Buffer(Placeholder, key="loops.Buffer"):
    """Memory that statements store to."""


class Constant(Tensor, key="loops.Constant"):
    array: np.ndarray

    def __init__(self, array: Any) -> None:
        plain = plain_array(array)
        self._describe(plain.dtype, plain.shape)
        self._link((), array=plain)


class Computed(Tensor, key="loops.Computed"):
    axes: tuple[Var, ...] = field(binding=True)
    body: Expr

    def __init__(self, axes: Sequence[Var], body: Expr) -> None:
        self._describe(body.dtype, [axis.extent for axis in axes])
        self._link(loaded_tensors([body]), axes=tuple(axes), body=body)


class Producer(Step):
    """A step with several results: explicit loops, or control flow."""

    def result_types(self) -> list[tuple[DType, Shape]]:
        raise NotImplementedError

    def results(self) -> list[Tensor]:
        return [Produced(self, position) for position in range(len(self.result_types()))]


class Produced(Tensor, key="loops.Produced"):
    producer: Producer
    position: int

    def __init__(self, producer: Producer, position: int) -> None:
        types = producer.result_types()
        if not 0 <= position < len(types):
            raise ProgramError(f"There is no result {position} among {len(types)}.")
        self._describe(*types[position])
        self._link([producer], producer=producer, position=position)


def loaded_tensors(expressions: Iterable[Expr]) -> list[Tensor]:
    return [node.value for node in postorder(expressions) if node.op == "load"]


def ancestors(outputs: Iterable[Step], given: Container[Step] = ()) -> list[Step]:
    """The steps that `outputs` depend on, in topological order. The search stops at those in `given`."""
    found: set[Step] = set()
    pending = list(outputs)
    while pending:
        step = pending.pop()
        if step not in found and step not in given:
            found.add(step)
            pending += step.inputs
    return sorted(found, key=lambda step: step.serial)


def compute(shape: Extent | Sequence[Extent], element: Callable[..., Any], dtype: Any = None) -> Tensor:
    """The tensor whose element at each index is `element(*index)`."""
    extents = shape if isinstance(shape, Sequence) else [shape]
    axes = [Var(f"i{position}", as_extent(extent)) for position, extent in enumerate(extents)]
    body = element(*axes)
    if isinstance(body, tuple | list):
        raise ProgramError("compute takes one value for each element. Pick one from the tuple, as in reducer(...)[1].")
    return Computed(axes, as_expression(body) if dtype is None else Cast(dtype, body))


def is_one(extent: Extent) -> bool:
    return isinstance(extent, int) and extent == 1


def same_extent(first: Extent, second: Extent) -> bool:
    """Whether two extents are known to be equal."""
    return first is second or (isinstance(first, int) and isinstance(second, int) and first == second)


def may_equal(first: Extent, second: Extent) -> bool:
    return not (isinstance(first, int) and isinstance(second, int)) or first == second


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        fixed = {extent for extent in extents if isinstance(extent, int)} - {1}
        if len(fixed) > 1:
            raise ShapeError(f"The shapes {' and '.join(map(format_shape, shapes))} do not broadcast.")
        result.append(fixed.pop() if fixed else _first_other_than_one(extents))
    return tuple(reversed(result))


def _first_other_than_one(extents: Iterable[Extent]) -> Extent:
    """For extents that are each 1 or symbolic."""
    symbolic = list(dict.fromkeys(extent for extent in extents if isinstance(extent, Expr)))
    return reduce(lambda first, other: Select(first == 1, other, first), symbolic) if symbolic else 1


def broadcast_index(shape: Shape, index: Sequence[Var]) -> list[Any]:
    """The index into a tensor of `shape` that stands for `index` into its broadcast."""

    def position(extent: Extent, variable: Var) -> Any:
        if is_one(extent):
            return 0
        return variable if isinstance(extent, int) or extent is variable.extent else Select(extent == 1, 0, variable)

    return [position(*pair) for pair in zip(shape, index[len(index) - len(shape) :], strict=True)]


def elementwise(function: Callable[..., Any], *operands: Any) -> Tensor:
    """`function` of the operands' elements, broadcast against each other. Other operands are passed as they are."""
    shape = broadcast_shapes(*(operand.shape for operand in operands if isinstance(operand, Tensor)))

    def element(*index: Var) -> Any:
        return function(*(x[broadcast_index(x.shape, index)] if isinstance(x, Tensor) else x for x in operands))

    return compute(shape, element)
