"""How an ATen node's arguments and results are held in an op.

Arguments go by their names in the op's schema. A literal is an attribute. A tensor, an explicit None or a symbolic
scalar is an operand, and the attribute `@operands` has an entry for each: `self`, `tensors[]` for an item of a list,
and `other:scalar` or `size[]:scalar` for a symbolic scalar. A list that also has literals is an attribute too, with
None where an operand stands. Attributes that start with `@` describe the op, and are no arguments.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reprokit.errors import ProgramError, UnsupportedError, counted
from reprokit.ir.context import freeze
from reprokit.ir.graph import Op, Value
from reprokit.ir.types import AnyType

OPERANDS = "@operands"
RETURNS = "@returns"
"""What each return of the schema is: `tensor`, `tensors`, `none` or one of `SCALARS`. Left out if all are tensors."""
WRITES = "@writes"
"""The arguments that the op changes and does not return. Their new values are further results, in this order."""
OBSTACLE = "@obstacle"
"""Why the op's meaning depends on memory in a way that the program does not show."""
POSITIONAL = "positional"
"""The note that lists, in order, the arguments which were given by position."""
MODULES, SIZES = "modules", "sizes"
"""The notes for the stack of modules around an op, in torch's spelling, and for its scalar results' symbolic values."""
LAYOUTS = "layouts"
"""The note with the layout that each result had at export, unless all were contiguous."""
COPIES = "copies"
"""The note on an op that gives a view or a copy, if it gave a copy at export."""
SCALARS = {"int": "int64", "float": "float64", "bool": "bool"}
"""The dtype of the 0-d tensor that stands for each of Python's numbers."""
_ITEM, _SCALAR = "[]", ":scalar"


class Symbolic(NamedTuple):
    """A Python number that is computed at run time, such as a size. It is held as a 0-d tensor."""

    value: Any


def texts_of(op: Op, attribute: str) -> tuple[str, ...]:
    texts = op.attributes.get(attribute, ())
    if not isinstance(texts, tuple) or not all(isinstance(text, str) for text in texts):
        raise ProgramError(f"Its attribute {attribute!r} must be a list of strings.")
    return texts


def named_arguments(op: Op, operands: Sequence[Any]) -> dict[str, Any]:
    """The op's arguments by name. `operands` has anything that stands for the operands: values, tensors or arrays."""
    entries = texts_of(op, OPERANDS)
    if len(entries) != len(operands):
        raise ProgramError(f"It has {counted(len(operands), 'operand')}, and {OPERANDS!r} names {len(entries)}.")
    found: dict[str, Any] = {}
    lists: dict[str, list[Any]] = {}
    for entry, operand in zip(entries, operands, strict=True):
        name = entry.removesuffix(_SCALAR)
        given = operand if name == entry else Symbolic(operand)
        if name.endswith(_ITEM):
            lists.setdefault(name.removesuffix(_ITEM), []).append(given)
        else:
            found[name] = given
    for name, literal in op.attributes.items():
        if name in lists:
            lists[name] = _filled(name, literal, lists[name])
        elif not name.startswith("@"):
            found[name] = complex(literal) if isinstance(literal, np.complexfloating) else literal
    return found | lists


def _filled(name: str, literals: Any, operands: list[Any]) -> list[Any]:
    if not isinstance(literals, tuple) or sum(item is None for item in literals) != len(operands):
        raise ProgramError(f"Its attribute {name!r} must be a list with a gap for each of its operands.")
    remaining = iter(operands)
    return [next(remaining) if item is None else item for item in literals]


def items_of[T](kind: type[T], argument: Any) -> list[T]:
    """Those of this class in an argument, also inside its lists and behind a `Symbolic`."""
    if isinstance(argument, list):
        return [item for part in argument for item in items_of(kind, part)]
    own = argument.value if isinstance(argument, Symbolic) else argument
    return [own] if isinstance(own, kind) else []


def _is_operand(argument: Any) -> bool:
    return argument is None or isinstance(argument, Value | Symbolic)


def _encoded(arguments: Mapping[str, Any]) -> tuple[tuple[Value | None, ...], dict[str, Any]]:
    named: list[tuple[str, Any]] = []
    attributes: dict[str, Any] = {}
    for name, argument in arguments.items():
        if _is_operand(argument):
            named.append((name, argument))
        elif isinstance(argument, list | tuple):
            named += [(name + _ITEM, item) for item in argument if _is_operand(item)]
            if not argument or not all(map(_is_operand, argument)):
                attributes[name] = [None if _is_operand(item) else item for item in argument]
        else:
            attributes[name] = np.complex128(argument) if isinstance(argument, complex) else argument
    if named:
        attributes[OPERANDS] = [name + _SCALAR * isinstance(given, Symbolic) for name, given in named]
    return tuple(given.value if isinstance(given, Symbolic) else given for _, given in named), attributes


def make_op(
    kind: str,
    arguments: Mapping[str, Any],
    result_types: Sequence[AnyType],
    returns: Sequence[str] = (),
    label: str = "",
) -> Op:
    """Each argument is a value, None, a `Symbolic` of a value, a literal, or a list of these."""
    operands, attributes = _encoded(arguments)
    if set(returns) - {"tensor"}:
        attributes[RETURNS] = returns
    return Op(kind, operands, tuple(map(Value, result_types)), freeze(attributes), label=label)


def with_arguments(op: Op, /, **changed: Any) -> Op:
    """The op with other arguments in the place of some of its own."""
    operands, attributes = _encoded(named_arguments(op, op.operands) | changed)
    kept = {name: value for name, value in op.attributes.items() if name.startswith("@") and name != OPERANDS}
    return op._replace(operands=operands, attributes=freeze(kept | attributes))


def with_attribute(op: Op, name: str, value: Any) -> Op:
    return op._replace(attributes=freeze({**op.attributes, name: value}))


def flat_results(op: Op, returned: Any) -> list[Any]:
    """One entry for each result of the op, from what its schema returns and then the arguments that it writes."""
    parts = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
    returns, flat = texts_of(op, RETURNS), list[Any]()
    for position, part in enumerate(parts):
        if returns[position : position + 1] != ("none",):
            flat += part if isinstance(part, list) else [part]
    # With other shapes than the file's, a split may give more parts, and the rest would be dropped unseen.
    if len(flat) != len(op.results) and "tensors" in returns:
        raise ProgramError(f"It gives {counted(len(flat), 'tensor')}, and is declared to give {len(op.results)}.")
    if len(flat) < len(op.results) and WRITES in op.attributes:
        raise UnsupportedError(f"Its rule does not give the new values of {', '.join(texts_of(op, WRITES))}.")
    return flat
