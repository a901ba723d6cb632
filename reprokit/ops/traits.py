"""What judging and reducing need to know about an op besides its values. Traits are declared beside the op's rule."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from reprokit.ir.graph import Op
from reprokit.ir.program import Program
from reprokit.ir.registry import find_op
from reprokit.ops.lowering import DEFINITION

Values = Sequence[Any]
"""One entry for each operand or result: an array, a list of arrays for a sequence, or None if it is left out."""


class Undefined(NamedTuple):
    """Result elements to which the op's source gives no meaning for these operands."""

    cause: str
    """A noun phrase, such as `integer division by zero`."""
    masks: Sequence[Any] | None = None
    """For each result, booleans that broadcast to it, true where it is undefined. None stands for every element."""


UndefinedCheck = Callable[[Op, Values, Values], Undefined | str | None]
"""From an op, its operands and our results. A bare string is a cause that holds for every element."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The defaults describe an op that is a fully defined function of its operands."""

    is_constant: bool = False
    """It has no operands, and gives the same value in every run."""
    constant_value: Callable[[Op], np.ndarray | None] = lambda op: None
    """The array that a constant holds, if `with_constant_value` can replace it."""
    with_constant_value: Callable[[Op, np.ndarray], Op] = lambda op, array: op
    is_random: Callable[[Op, Values | None], bool] = lambda op, operands: False
    """Whether it draws random numbers on these operands. Where they are not known (None), whether it may."""
    undefined: UndefinedCheck = lambda op, operands, results: None
    unordered_axis: Callable[[Op], int | None] = lambda op: None
    """The axis along which its results may come in any order, as long as it is the same order for all of them."""
    has_padding: bool = False
    """Its rule uses `with_padding`, for elements that only fill a result's shape and may hold anything."""
    fitted_to_operands: Callable[[Op, Values], Op] = lambda op, operands: op
    """The op with the attributes that repeat an operand's shape updated. An operand that is not known is None."""
    member_count: Callable[[Op], int] = lambda op: 0
    """For an ensemble, such as a forest of trees: how many members it has. Any of them can be left out."""
    with_members: Callable[[Op, Sequence[int]], Op] = lambda op, kept: op
    """The ensemble of just the members at these positions."""
    is_branch: bool = False
    """It runs only one of its regions."""
    makes_optional: bool = False
    """Its result is an optional, which a value alone does not show: a full optional looks like its content."""


_DEFAULT = Traits()
RANDOM = Traits(is_random=lambda op, operands: True)
BRANCH = Traits(is_branch=True)
PADDED = Traits(has_padding=True)


def _value_attribute(op: Op) -> np.ndarray | None:
    value = op.attributes.get("value")
    return value if isinstance(value, np.ndarray) else None


STORED_CONSTANT = Traits(
    is_constant=True,
    constant_value=_value_attribute,
    with_constant_value=lambda op, array: op._replace(attributes={**op.attributes, "value": array}),
)
"""For a constant whose array is its attribute `value`."""


def traits_of(op: Op) -> Traits:
    """An op that carries its own definition has the default traits, whatever its kind is called."""
    definition = None if DEFINITION in op.attributes else find_op(op.kind)
    return (definition and definition.traits) or _DEFAULT


def _inner_ops(op: Op) -> Iterator[Op]:
    for region in op.regions:
        yield from region.ops
    if isinstance(body := getattr(op.attributes.get(DEFINITION), "body", None), Program):
        yield from body.ops


def _nested_ops(op: Op) -> Iterator[Op]:
    pending = list(_inner_ops(op))
    while pending:
        yield (inner := pending.pop())
        pending += _inner_ops(inner)


def draws_random_numbers(op: Op, operands: Values | None = None) -> bool:
    """Whether `op` does on these operands, or an op in its regions or its function body may."""
    is_inside = any(traits_of(inner).is_random(inner, None) for inner in _nested_ops(op))
    return is_inside or traits_of(op).is_random(op, operands)


def has_padding(program: Program) -> bool:
    return any(traits_of(each).has_padding for op in program.ops for each in (op, *_nested_ops(op)))
