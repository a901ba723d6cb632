"""Registering a Python function as an op's lowering rule. Its signature declares the op."""

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from reprokit.errors import ProgramError, RegistryError, ReprokitError, UnsupportedError
from reprokit.ir.graph import Op
from reprokit.ir.nodes import Field, bind_fields
from reprokit.ir.registry import register_op
from reprokit.ir.types import AnyType, Dimension, ShapeError, TensorType, tensor_type
from reprokit.loops import Cast, Placeholder, Tensor, Var
from reprokit.loops.expressions import Extent, arithmetic_type
from reprokit.ops.lowering import Lowered, activated
from reprokit.ops.traits import Traits

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = tuple[int, ...]
Floats = tuple[float, ...]
# Rules assume well-formed input, so these errors mean that operands or attributes do not fit together.
MISUSE = (IndexError, KeyError, ValueError, TypeError, AttributeError, ZeroDivisionError, OverflowError)
_KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY


@contextmanager
def reporting_misuse(operands: Sequence[Lowered]) -> Iterator[None]:
    try:
        yield
    except ReprokitError:
        raise
    except MISUSE as error:
        raise ProgramError(f"It cannot take the operands {list(operands)} with these attributes ({error}).") from error


class Rule(Mapping[str, Field]):
    """Positional parameters are operands, and keyword-only ones are attributes. As a mapping, it has the latter."""

    def __init__(self, function: Callable[..., Any], rounds: bool, ignored: Sequence[str] = ()) -> None:
        self.function, self._rounds, self._ignored = function, rounds, ignored

    @cached_property
    def _keywords(self) -> dict[str, inspect.Parameter]:
        """By attribute name. A trailing underscore lets a parameter stand for an attribute such as `lambda`."""
        parameters = inspect.signature(self.function).parameters.items()
        return {name.removesuffix("_"): parameter for name, parameter in parameters if parameter.kind is _KEYWORD_ONLY}

    @cached_property
    def _fields(self) -> dict[str, Field]:
        hints = typing.get_type_hints(self.function)
        fields = {name: Field(None) for name in self._ignored}
        for name, parameter in self._keywords.items():
            fields[name] = Field(parameter.default, kind=hints.get(parameter.name, Any))
        return fields

    def __getitem__(self, name: str) -> Field:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def lower(self, op: Op, operands: Sequence[Lowered]) -> list[Lowered]:
        bound = bind_fields(op.kind, "attribute", self._fields, op.attributes)
        keywords = {parameter.name: bound[name] for name, parameter in self._keywords.items()}
        # As a Python number, a float32 attribute takes the type of whatever it meets.
        keywords = {name: float(value) if type(value) is np.float32 else value for name, value in keywords.items()}
        with reporting_misuse(operands):
            returned = self.function(*operands, **keywords)
        results = list(returned) if isinstance(returned, tuple) else [returned]
        return [round_like(result, operands[0]) for result in results] if self._rounds and operands else results

    def infer(self, op: Op) -> list[AnyType]:
        """The type rule is the loop form, run on symbolic shapes."""
        with activated(None):
            results = self.lower(op, placeholders([None if value is None else value.type for value in op.operands]))
        return [type_of(result) for result in results]


def round_like(result: Lowered, operand: Lowered) -> Lowered:
    """Arithmetic on a narrow type is done in a wider one, and rounded once at the end of the op."""
    if isinstance(result, Tensor) and isinstance(operand, Tensor) and result.dtype is arithmetic_type(operand.dtype):
        return Cast(operand.dtype, result, saturate=False)
    return result


def placeholders(types: Sequence[AnyType | None]) -> list[Any]:
    named: dict[str, Var] = {}

    def extent(dimension: Dimension) -> Extent:
        if isinstance(dimension, str):
            return named.setdefault(dimension, Var(dimension))
        return Var("") if dimension is None else dimension

    def placeholder(declared: AnyType) -> Placeholder:
        if not isinstance(declared, TensorType) or declared.shape is None:
            raise UnsupportedError(f"An operand must be a tensor of known rank, not {declared}.")
        return Placeholder(declared.dtype, map(extent, declared.shape))

    return [None if declared is None else placeholder(declared) for declared in types]


def type_of(tensor: Tensor) -> TensorType:
    def dimension(extent: Extent) -> Dimension:
        if isinstance(extent, Var):
            return extent.name or None
        return extent if isinstance(extent, int) else None

    return tensor_type(tensor.dtype, list(map(dimension, tensor.shape)))


def register_lowering(
    kind: str,
    *,
    rounds: bool = True,
    ignored: Sequence[str] = (),
    traits: Traits | None = None,
    override: bool = False,
) -> Callable[[Function], Function]:
    """Make a function on loop-language tensors the meaning of the op `kind`.

    With `rounds`, float32 results are rounded to the type of the first operand if that is narrower.
    `ignored` names attributes that have no effect. Any other unknown attribute stops the op from running.
    `traits` say whether the op is constant or random, and on which operands its source leaves it undefined.
    """
    if not isinstance(traits, Traits | None):
        raise RegistryError(f"The traits of {kind!r} must be a Traits, not a {type(traits).__name__}.")

    def register(function: Function) -> Function:
        rule = Rule(function, rounds, ignored)
        register_op(kind, rule, lower=rule.lower, traits=traits, override=override)
        return function

    return register


def core_op(name: str = "", *, rounds: bool = True, traits: Traits | None = None) -> Callable[[Function], Function]:
    """Register a function as `core.NAME`, with the type rule that follows from it. Other rules call it directly."""

    def register(function: Function) -> Function:
        rule = Rule(function, rounds)
        kind = f"core.{name or function.__name__.removesuffix('_')}"
        register_op(kind, rule, infer=rule.infer, lower=rule.lower, traits=traits)
        return function

    return register


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"The axis {axis} is out of range for rank {rank}.")
    return axis % rank


def normalize_axes(axes: Sequence[int] | None, rank: int) -> list[int]:
    """The axes, made non-negative and sorted. None stands for all axes."""
    result = sorted(range(rank) if axes is None else (normalize_axis(axis, rank) for axis in axes))
    if len(set(result)) < len(result):
        raise ProgramError(f"The axes {list(axes or ())} name one axis twice.")
    return result


def wide(x: Tensor) -> Tensor:
    """`x` in the type that its arithmetic is done in."""
    return Cast(arithmetic_type(x.dtype), x)


def only(x: Tensor) -> Any:
    """The expression for the element of a tensor that has one."""
    if x.size != 1:
        raise ShapeError(f"{x!r} should have one element.")
    return x[[0] * x.ndim]


def of_operands(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """Wrap a function whose signature cannot be inspected, such as a partial, as a rule with no attributes."""

    def rule(*operands: Tensor) -> Tensor:
        return function(*operands)

    return rule


def replaced(items: Sequence[Any], position: int, *new: Any) -> list[Any]:
    """`items` with any number of new ones in the place of one."""
    return [*items[:position], *new, *items[position + 1 :]]
