"""The registry of op kinds. A program may hold kinds that are not here; it just cannot run them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reprokit.errors import RegistryError
from reprokit.ir.nodes import Field, bind_fields
from reprokit.ir.plugins import load_plugins
from reprokit.ir.types import AnyType


@dataclass(frozen=True, slots=True)
class OpDefinition:
    kind: str
    attributes: Mapping[str, Field] | None = None
    """The declared attributes. None allows any."""
    infer: Callable[..., Sequence[AnyType]] | None = None
    """`infer(op)` gives the result types of an op that has none yet."""
    lower: Callable[..., Sequence[Any]] | None = None
    """`lower(op, operands)` gives the results in terms of core ops."""

    def bind_attributes(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """`given`, checked and with defaults filled in."""
        return given if self.attributes is None else bind_fields(self.kind, "attribute", self.attributes, given)


_definitions: dict[str, OpDefinition] = {}
_users_lowerings: set[str] = set()


def has_users_lowering(kind: str) -> bool:
    return kind in _users_lowerings


def register_op(
    kind: str,
    attributes: Mapping[str, Any] | None = None,
    *,
    infer: Callable[..., Sequence[AnyType]] | None = None,
    lower: Callable[..., Sequence[Any]] | None = None,
    override: bool = False,
) -> OpDefinition:
    """Declare an op kind. Each attribute is a Python type (then it is required) or `field(default, kind=...)`."""
    if kind in _definitions and not override:
        raise RegistryError(f"The op {kind!r} is already registered. Pass override=True to replace it.")
    if isinstance(attributes, dict):
        attributes = {name: spec if isinstance(spec, Field) else Field(kind=spec) for name, spec in attributes.items()}
    if lower is not None:
        _users_lowerings.add(kind)
    _definitions[kind] = OpDefinition(kind, attributes, infer, lower)
    return _definitions[kind]


def register_built_in(definition: OpDefinition) -> None:
    """Declare an op that we ship. A plan can be cached only if all its ops are such: its key covers our source."""
    assert definition.kind not in _definitions, definition.kind
    _definitions[definition.kind] = definition


def find_op(kind: str) -> OpDefinition | None:
    if kind not in _definitions:
        load_plugins(kind)
    return _definitions.get(kind)


def registered_ops(dialect: str) -> Iterator[OpDefinition]:
    load_plugins(dialect)
    return (definition for kind, definition in sorted(_definitions.items()) if kind.startswith(f"{dialect}."))
