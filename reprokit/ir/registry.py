"""The registry of op kinds. A program may hold kinds that are not here; it just cannot run them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reprokit.errors import RegistryError
from reprokit.ir.nodes import Field, bind_fields
from reprokit.ir.plugins import load_plugins, prefix_of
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
    traits: Any = None
    """A `Traits` of `ops/traits.py`, or None for the defaults."""

    def bind_attributes(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """`given`, checked and with defaults filled in."""
        return given if self.attributes is None else bind_fields(self.kind, "attribute", self.attributes, given)


_definitions: dict[str, OpDefinition] = {}
_users_kinds: set[str] = set()
_defaults: set[str] = set()
_replacements = 0


def register_op(
    kind: str,
    attributes: Mapping[str, Any] | None = None,
    *,
    infer: Callable[..., Sequence[AnyType]] | None = None,
    lower: Callable[..., Sequence[Any]] | None = None,
    traits: Any = None,
    override: bool = False,
) -> OpDefinition:
    """Declare an op kind. Each attribute is a Python type (then it is required) or `field(default, kind=...)`.

    An override keeps the traits of the op that it replaces, unless it gives its own.
    """
    global _replacements
    # This loads the kind's dialect first, so that the outcome does not depend on what has been imported so far.
    if (replaced := find_op(kind)) is not None:
        if not override and not (kind in _defaults and is_built_in(kind)):
            raise RegistryError(f"The op {kind!r} is already registered. Pass override=True to replace it.")
        traits = traits or replaced.traits
    if isinstance(attributes, dict):
        attributes = {name: spec if isinstance(spec, Field) else Field(kind=spec) for name, spec in attributes.items()}
    _users_kinds.add(kind)
    _definitions[kind] = OpDefinition(kind, attributes, infer, lower, traits)
    _replacements += replaced is not None
    return _definitions[kind]


def mark_as_built_in(*prefixes: str) -> None:
    """Called at the end of each package of rules that we ship, before any user's registration can follow."""
    _users_kinds.difference_update([kind for kind in _users_kinds if prefix_of(kind) in prefixes])


def mark_as_default(kind: str) -> None:
    """Let a user's rule for `kind` replace ours without `override`. This is for ops outside a dialect's standard."""
    _defaults.add(kind)


def is_built_in(kind: str) -> bool:
    """False once a user or a plugin has registered `kind`: no cache key covers their code. It loads no dialect."""
    return kind not in _users_kinds


def registry_version() -> int:
    """Changes whenever a registered op is replaced. Whatever was lowered under another version is out of date."""
    return _replacements


def find_op(kind: str) -> OpDefinition | None:
    if kind not in _definitions:
        load_plugins(kind)
    return _definitions.get(kind)


def registered_ops(dialect: str) -> Iterator[OpDefinition]:
    load_plugins(dialect)
    return (definition for kind, definition in sorted(_definitions.items()) if kind.startswith(f"{dialect}."))
