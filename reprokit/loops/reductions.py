"""Reductions and contractions. `docs/numerics.md` fixes the order in which each combines its elements."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from reprokit.errors import ProgramError, counted
from reprokit.ir.nodes import Node, field
from reprokit.ir.types import DType, int64
from reprokit.loops import arithmetic
from reprokit.loops.expressions import (
    Cast,
    Expr,
    Extent,
    Select,
    Var,
    arithmetic_type,
    as_expression,
    as_extent,
    constant,
    make,
    postorder,
    require_numbers,
)

LANES, CHUNK, CONTRACTION_BLOCK = 32, 1024, 256
Axes = Var | Sequence[Var]


class Reducer(Node, key="loops.Reducer"):
    """How two tuples of values combine, and what an empty reduction gives."""

    left: tuple[Var, ...] = field(binding=True)
    right: tuple[Var, ...] = field(binding=True)
    results: tuple[Expr, ...]
    identity: tuple[Expr, ...]

    def check(self) -> None:
        parameters = {*self.left, *self.right}
        signatures = [[part.dtype for part in parts] for parts in (self.left, self.right, self.results, self.identity)]
        if not self.left or any(signature != signatures[0] for signature in signatures):
            raise ProgramError(
                f"A reducer of {signatures[0]} gives {signatures[2]}, with an identity of {signatures[3]}."
            )
        is_plain = len(parameters) == 2 * len(self.left) and all(variable.extent is None for variable in parameters)
        is_closed = all(result.free <= parameters for result in self.results)
        is_closed &= not any(value.free for value in self.identity)
        ops = {node.op for node in postorder([*self.results, *self.identity])}
        if not (is_plain and is_closed) or ops & {"load", "reduce", "contract"}:
            raise ProgramError(
                "A reducer may use only its two arguments and constants. Pass other values in the tuple."
            )


def make_reducer(combine: Callable[..., Any], identity: Sequence[Any], dtypes: Sequence[DType]) -> Reducer:
    def parameters(side: str) -> tuple[Var, ...]:
        return tuple(Var(f"{side}{number}", None, dtype) for number, dtype in enumerate(dtypes))

    left, right = parameters("a"), parameters("b")
    results = combine(left, right)
    if not len(results) == len(identity) == len(dtypes):
        values = counted(len(dtypes), "value")
        raise ProgramError(f"A reducer of {values} gives {len(results)}, with an identity of {len(identity)}.")
    return Reducer(left, right, tuple(map(as_expression, results, dtypes)), tuple(map(as_expression, identity, dtypes)))


def _reducer_of_one(combine: Callable[..., Any], identity: Any, dtype: DType) -> Reducer:
    return make_reducer(lambda left, right: (combine(left[0], right[0]),), (identity,), (dtype,))


def _first_best(left: Any, right: Any) -> tuple[Expr, Expr]:
    keep = (left[0] > right[0]) | ((left[0] == right[0]) & (left[1] < right[1]))
    return Select(keep, left[0], right[0]), Select(keep, left[1], right[1])


BUILT_IN = {"sum": "if", "product": "if", "max": "bi", "min": "bi", "argmax": "i"}
"""For each built-in reducer, the kinds of dtype that it takes."""


@cache
def built_in_reducer(name: str, dtype: DType) -> tuple[Reducer, tuple[Expr, ...]]:
    """A reducer, and its neutral values: they leave any operand's bits unchanged, so they can be used as padding."""
    if name == "argmax":
        reducer = make_reducer(_first_best, (dtype.limits[0], int64.limits[1]), (dtype, int64))
        return reducer, reducer.identity
    combine, identity = {
        "sum": (arithmetic.add, 0),
        "product": (arithmetic.multiply, 1),
        "max": (arithmetic.maximum, lowest(dtype)),
        "min": (arithmetic.minimum, highest(dtype)),
        # Backends may differ in which zero or NaN this gives, so it is refused in a saved program.
        "loose_max": (lambda left, right: Select(right > left, right, left), lowest(dtype)),
    }[name]
    reducer = _reducer_of_one(combine, identity, dtype)
    return reducer, (constant(-0.0, dtype),) if name == "sum" and dtype.is_float else reducer.identity


def reducer_of(reduction: Expr) -> Reducer:
    reducer = reduction.value
    return reducer if isinstance(reducer, Reducer) else built_in_reducer(reducer, reduction.dtype)[0]


def reduce_axis(extent: Extent, name: str = "k") -> Var:
    """A variable to reduce over, from 0 up to `extent`."""
    return Var(name, as_extent(extent))


def product_of(extents: Sequence[Any]) -> Extent:
    return math.prod(extents[1:], start=extents[0]) if extents else 1


def coordinates(position: Any, extents: Sequence[Any]) -> list[Any]:
    """The row-major coordinates of a position, for extents that may be symbolic."""
    result = []
    for extent in reversed(extents[1:]):
        result.append(position % extent)
        position = position // extent
    return [position, *reversed(result)][: len(extents)]


def one_axis(axes: Axes, bodies: Sequence[Expr]) -> tuple[Var, list[Expr]]:
    """Flatten several reduction axes into one that runs through them in row-major order."""
    given = [axes] if isinstance(axes, Expr) else list(axes)
    if not all(isinstance(axis, Var) and axis.extent is not None for axis in given) or len(set(given)) < len(given):
        raise ProgramError("A reduction runs over distinct variables made by reduce_axis.")
    if len(given) == 1:
        return given[0], list(bodies)
    extents = [axis.extent for axis in given]
    joined = Var("k", product_of(extents))
    done: dict[Expr, Expr] = dict(zip(given, coordinates(joined, extents), strict=True))
    for node in postorder(bodies, done):
        args = tuple(done[argument] for argument in node.args)
        done[node] = make(node.op, node.dtype, args, node.value) if args else node
    return joined, [done[body] for body in bodies]


def reduction(reducer: str | Reducer, axis: Var, bodies: Sequence[Expr]) -> tuple[Expr, ...]:
    require_numbers(*(body.dtype for body in bodies))
    node = make("reduce", bodies[0].dtype, (axis, *bodies), reducer)
    return tuple(make("item", body.dtype, (node,), position) for position, body in enumerate(bodies))


def widened(value: Any) -> Expr:
    expression = as_expression(value)
    require_numbers(expression.dtype)
    return Cast(arithmetic_type(expression.dtype), expression)


def reduce_by_name(name: str, value: Expr, axes: Axes) -> Expr:
    # Making the reducer now refuses a dtype that it cannot take, such as bool for a sum.
    built_in_reducer(name, value.dtype)
    return reduction(name, *one_axis(axes, [value]))[0]


def reducer(combine: Callable[..., Any], identity: Any) -> Callable[[Any, Axes], Any]:
    """A commutative reducer of one value, or of a tuple, to be called like `sum`: `my_reducer(values, axis)`.

    `combine(left, right)` joins two partial results. `identity` is the result of an empty reduction,
    or a function from the dtypes to it. It is never combined with an element.
    """

    def reduce(values: Any, axes: Axes) -> Any:
        is_tuple = isinstance(values, tuple | list)
        bodies = [widened(value) for value in (values if is_tuple else [values])]
        dtypes = [body.dtype for body in bodies]
        empty = identity(*dtypes) if inspect.isroutine(identity) else identity
        if is_tuple:
            return reduction(make_reducer(combine, empty, dtypes), *one_axis(axes, bodies))
        return reduction(_reducer_of_one(combine, empty, dtypes[0]), *one_axis(axes, bodies))[0]

    return reduce


def contract(left: Any, right: Any, axes: Axes) -> Expr:
    """The sum of products, accumulated with `fma` in blocks of 256: the inner loop of matmul and convolution."""
    axis, factors = one_axis(axes, arithmetic.multiply(left, right).args)
    return make("contract", factors[0].dtype, (axis, *factors))


def multiply_add(left: Expr, right: Expr, total: Expr) -> Expr:
    return arithmetic.fma(left, right, total) if total.dtype.is_float else left * right + total


def highest(dtype: DType) -> Any:
    """The greatest value of a dtype, such as the identity of a minimum."""
    return math.inf if dtype.is_float else dtype.numpy.type(dtype.limits[1])


def lowest(dtype: DType) -> Any:
    return -math.inf if dtype.is_float else dtype.numpy.type(dtype.limits[0])
