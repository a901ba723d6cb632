"""Building a program op by op, and checking one against the ops' declarations."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from reprokit.errors import ProgramError, ReprokitError, counted
from reprokit.ir.attributes import Attribute
from reprokit.ir.context import freeze
from reprokit.ir.graph import ATTRIBUTE_DOCS, EMPTY, Op, Region, Value
from reprokit.ir.nodes import brief
from reprokit.ir.program import Program
from reprokit.ir.registry import find_op
from reprokit.ir.types import AnyType, TensorType, UnknownType


class Builder:
    """Collects inputs and ops. Ops go into the innermost region that is open."""

    def __init__(self) -> None:
        self._open: list[tuple[list[Value], list[Op]]] = [([], [])]

    def input(self, name: str, type: AnyType) -> Value:
        value = Value(type, name)
        self._open[0][0].append(value)
        return value

    def op(
        self,
        kind: str,
        operands: Iterable[Value | None] = (),
        attributes: Mapping[str, Any] | Iterable[Attribute] = EMPTY,
        result_types: Sequence[AnyType] | None = None,
        *,
        regions: Iterable[Region] = (),
        label: str = "",
        result_names: Sequence[str] = (),
        notes: Mapping[str, Any] = EMPTY,
    ) -> Op:
        """Append an op. Without `result_types`, the type rule of a registered op gives them."""
        if not isinstance(attributes, Mapping):
            given = list(attributes)
            attributes = {attribute.name: attribute.value for attribute in given}
            if docs := {attribute.name: attribute.doc_string for attribute in given if attribute.doc_string}:
                notes = {**notes, ATTRIBUTE_DOCS: docs}
        frozen = freeze(attributes) if attributes else EMPTY
        op = Op(kind, tuple(operands), (), frozen, tuple(regions), label, freeze(notes) if notes else EMPTY)
        for operand in op.operands:
            if operand is not None and not isinstance(operand, Value):
                raise ProgramError(f"{op.describe()}: an operand must be a value or None, not {brief(operand)}.")
        if result_types is None:
            result_types = _infer(op)
            if result_types is None:
                raise ProgramError(f"{op.describe()} has no type rule, so give its result types.")
        op = op._replace(results=_values(result_types, result_names))
        self._open[-1][1].append(op)
        return op

    def call(self, kind: str, /, *operands: Value | None, **attributes: Any) -> Any:
        """Append a registered op, and return its result, or the tuple of its results if it has several."""
        results = self.op(kind, operands, attributes).results
        return results[0] if len(results) == 1 else results

    def begin_region(self, types: Sequence[AnyType] = (), names: Sequence[str] = ()) -> tuple[Value, ...]:
        """Open a region, and return its arguments."""
        arguments = _values(types, names)
        self._open.append((list(arguments), []))
        return arguments

    def end_region(self, results: Iterable[Value], notes: Mapping[str, Any] = EMPTY) -> Region:
        """Close the innermost region. Pass what this returns to `op` in `regions`."""
        if len(self._open) == 1:
            raise ProgramError("No region is open.")
        arguments, ops = self._open.pop()
        return Region(tuple(arguments), tuple(ops), tuple(results), notes)

    def finish(
        self, outputs: Mapping[str, Value], attributes: Mapping[str, Any] = EMPTY, notes: Mapping[str, Any] = EMPTY
    ) -> Program:
        if len(self._open) > 1:
            raise ProgramError("A region is still open. Close it with end_region.")
        arguments, ops = self._open[0]
        return Program(Region(tuple(arguments), tuple(ops), tuple(outputs.values()), notes), list(outputs), attributes)


def _values(types: Sequence[AnyType], names: Sequence[str]) -> tuple[Value, ...]:
    if not names:
        return tuple(map(Value, types))
    if len(names) != len(types):
        raise ProgramError(f"The names {brief(names)} are given for {counted(len(types), 'value')}.")
    return tuple(map(Value, types, names))


def _infer(op: Op) -> Sequence[AnyType] | None:
    definition = find_op(op.kind)
    if definition is None:
        return None
    try:
        definition.bind_attributes(op.attributes)
        return definition.infer(op) if definition.infer else None
    except ReprokitError as error:
        raise type(error)(f"{op.describe()}: {error}") from None


def compatible(first: AnyType, second: AnyType) -> bool:
    """Whether some value could have both types."""
    if isinstance(first, UnknownType) or isinstance(second, UnknownType):
        return True
    if not isinstance(first, TensorType) or not isinstance(second, TensorType):
        return first == second
    if first.shape is None or second.shape is None:
        return first.dtype == second.dtype
    pairs = zip(first.shape, second.shape, strict=False)
    fixed_agree = all(extent == other for extent, other in pairs if isinstance(extent, int) and isinstance(other, int))
    return first.dtype == second.dtype and len(first.shape) == len(second.shape) and fixed_agree


def verify(program: Program) -> None:
    """Check each registered op's attributes, and its result types against its type rule.

    That values are defined before use and that regions nest is checked whenever a program is made or loaded.
    """
    for op in program.walk():
        inferred = _infer(op)
        declared = [result.type for result in op.results]
        if inferred is not None and (len(inferred) != len(declared) or not all(map(compatible, inferred, declared))):
            raise ProgramError(f"{op.describe()} is declared to give {declared}, but it gives {list(inferred)}.")
