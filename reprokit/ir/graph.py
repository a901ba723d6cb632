"""Values, ops and regions: the objects through which a program is built and walked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from reprokit.errors import ProgramError, suggestion
from reprokit.ir.attributes import Attribute, attribute_value, check_attribute
from reprokit.ir.context import freeze
from reprokit.ir.nodes import REQUIRED
from reprokit.ir.registry import find_op
from reprokit.ir.types import AnyType

EMPTY: Mapping[str, Any] = MappingProxyType({})
ATTRIBUTE_DOCS = "attribute_docs"


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An SSA value: an input, a region's argument or an op's result. Structural equality ignores its name."""

    type: AnyType
    name: str = ""


class Region(NamedTuple):
    """A list of ops with arguments and results. Its ops may use any value of the regions around it."""

    arguments: tuple[Value, ...]
    ops: tuple[Op, ...]
    results: tuple[Value, ...]
    notes: Mapping[str, Any] = EMPTY

    def walk(self) -> Iterator[Op]:
        """Every op at any depth, each before the ops inside it."""
        pending = list(reversed(self.ops))
        while pending:
            op = pending.pop()
            yield op
            for region in reversed(op.regions):
                pending += reversed(region.ops)


class Op(NamedTuple):
    kind: str
    operands: tuple[Value | None, ...]
    """None stands for an optional operand that is left out."""
    results: tuple[Value, ...]
    attributes: Mapping[str, Any] = EMPTY
    regions: tuple[Region, ...] = ()
    label: str = ""
    notes: Mapping[str, Any] = EMPTY
    """Doc strings, metadata and source locations. They are saved, but structural equality ignores them."""

    def describe(self) -> str:
        """The op in the user's own names, for messages."""
        if self.label:
            return f"{self.kind} {self.label!r}"
        named = next((result.name for result in self.results if result.name), "")
        return f"{self.kind} (giving {named!r})" if named else self.kind

    def captures(self) -> list[Value]:
        """The outer values that this op's regions use."""
        defined: set[Value | None] = {None}
        used: dict[Any, None] = {}
        for op in [self, *(inner for region in self.regions for inner in region.walk())]:
            for region in op.regions:
                defined.update(region.arguments)
                used.update(dict.fromkeys(region.results))
            if op is not self:
                defined.update(op.results)
                used.update(dict.fromkeys(op.operands))
        return [value for value in used if value not in defined]

    def get_attribute(self, name: str) -> Attribute:
        """The attribute as it is set, or else its declared default."""
        if name in self.attributes:
            return Attribute(name, self.attributes[name], self.notes.get(ATTRIBUTE_DOCS, EMPTY).get(name, ""))
        definition = find_op(self.kind)
        declared = (definition and definition.attributes) or {}
        if name in declared and declared[name].default is not REQUIRED and declared[name].default is not None:
            return Attribute(name, declared[name].default, declared[name].doc)
        hint = "" if name in declared else suggestion(name, [*self.attributes, *declared])
        raise ProgramError(f"{self.describe()} has no attribute {name!r}.{hint}")

    def set_attribute(self, attribute: Attribute | str, value: Any = None) -> Op:
        """A new op with one attribute set, given as an `Attribute` or as a name and a value. See `Program.replace`."""
        if isinstance(attribute, str):
            untyped_empty = type(value) in (list, tuple) and not value
            attribute = Attribute(attribute, () if untyped_empty else attribute_value(attribute, value))
        else:
            check_attribute(attribute)
        changed = self._with_attributes({**self.attributes, attribute.name: attribute.value})
        return changed._with_doc(attribute.name, attribute.doc_string)

    def remove_attribute(self, name: str) -> Op:
        """A new op without the attribute, which then takes its default."""
        self.get_attribute(name)
        others = {key: value for key, value in self.attributes.items() if key != name}
        return self._with_attributes(others)._with_doc(name, "")

    def _with_doc(self, name: str, doc_string: str) -> Op:
        docs = {**self.notes.get(ATTRIBUTE_DOCS, EMPTY), name: doc_string}
        notes = {**self.notes, ATTRIBUTE_DOCS: {key: doc for key, doc in docs.items() if doc}}
        if not notes[ATTRIBUTE_DOCS]:
            del notes[ATTRIBUTE_DOCS]
        return self._replace(notes=freeze(notes))

    def _with_attributes(self, attributes: dict[str, Any]) -> Op:
        if definition := find_op(self.kind):
            definition.bind_attributes(attributes)
        return self._replace(attributes=freeze(attributes))
