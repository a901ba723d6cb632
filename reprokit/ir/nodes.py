"""Nodes: immutable records that save, load, compare and hash from one description of their fields."""

from __future__ import annotations

import inspect
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Self

from reprokit.errors import ProgramError, RegistryError, suggestion
from reprokit.ir.plugins import load_plugins

REQUIRED: Any = inspect.Parameter.empty
KEY_PATTERN = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)
_classes: dict[str, type[Node]] = {}


@dataclass(frozen=True, slots=True)
class Field:
    """One field of a node class, or one attribute of an op."""

    default: Any = REQUIRED
    doc: str = ""
    minimum: float | None = None
    maximum: float | None = None
    structural: bool = True
    """False for what is saved but does not bear on meaning, such as a doc string."""
    binding: bool = False
    """True where the field introduces variables, whose names then do not matter."""
    kind: Any = Any

    @property
    def mark(self) -> str:
        """The prefix of the field's name in a file, which records `binding` and `structural`."""
        return "^" if self.binding else "" if self.structural else "~"

    @classmethod
    def from_mark(cls, mark: str) -> Self:
        return cls(structural=mark != "~", binding=mark == "^")

    def check(self, value: Any, place: str) -> None:
        if not conforms(value, self.kind):
            raise ProgramError(f"{place} must be {describe_kind(self.kind)}, not {brief(value)}.")
        if value is None or (self.minimum is None and self.maximum is None):
            return
        for number in value if isinstance(value, tuple) else (value,):
            if self.minimum is not None and not number >= self.minimum:
                raise ProgramError(f"{place} must be at least {self.minimum}, not {number}.")
            if self.maximum is not None and not number <= self.maximum:
                raise ProgramError(f"{place} must be at most {self.maximum}, not {number}.")


def field(default: Any = REQUIRED, **options: Any) -> Any:
    """Declare a field's default, `doc`, `minimum` and `maximum`, or `structural=False`."""
    return Field(default, **options)


def brief(value: object, limit: int = 80) -> str:
    try:
        text = hex(value) if type(value) is int and value.bit_length() > 256 else repr(value)
    except ValueError:
        # Python refuses to write an integer of thousands of digits in decimal.
        text = f"a {type(value).__name__} that holds a huge integer"
    return text if len(text) <= limit else text[: limit - 3] + "..."


def describe_kind(kind: Any) -> str:
    if isinstance(kind, type):
        return kind.__name__
    if typing.get_origin(kind) is typing.Literal:
        return " or ".join(map(repr, typing.get_args(kind)))
    return re.sub(r"(\w+\.)+(?=\w)", "", str(kind))


def conforms(value: Any, kind: Any) -> bool:
    """Whether a frozen value fits an annotation. A bool is not an int here, and any real number is a float."""
    if kind is Any or type(value) is kind:
        return True
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return any(conforms(value, option) for option in arguments)
    if origin is typing.Literal:
        return any(type(value) is type(option) and value == option for option in arguments)
    container = origin or kind
    if issubclass(container, Mapping):
        if not isinstance(value, Mapping):
            return False
        return not arguments or all(conforms(item, arguments[1]) for item in value.values())
    if container in (tuple, list) or origin is typing.get_origin(typing.Sequence):
        if not isinstance(value, tuple):
            return False
        if container is tuple and arguments and arguments[-1] is not ...:
            return len(value) == len(arguments) and all(map(conforms, value, arguments))
        if arguments and arguments[0] in (int, float, str):
            # Such a list can have millions of items, and one of each type stands for the rest.
            value = dict(zip(map(type, value), value, strict=True)).values()
        return not arguments or all(conforms(item, arguments[0]) for item in value)
    if kind is float:
        return type(value) is int or (hasattr(value, "__float__") and "float" in type(value).__name__)
    return kind is not int and isinstance(value, container)


def bind_fields(owner: str, noun: str, fields: Mapping[str, Field], given: Mapping[str, Any]) -> dict[str, Any]:
    """Check `given` against declared fields, and fill in their defaults."""
    for name in given:
        if name not in fields:
            valid = f"The valid ones are: {', '.join(fields)}." if fields else "It takes none."
            raise ProgramError(f"{owner} has no {noun} {name!r}.{suggestion(name, fields)} {valid}")
    bound = {}
    for name, declared in fields.items():
        if name in given:
            declared.check(given[name], f"{noun} {name!r} of {owner}")
        elif declared.default is REQUIRED:
            raise ProgramError(
                f"{owner} needs the {noun} {name!r} ({describe_kind(declared.kind)}). {declared.doc}".strip()
            )
        bound[name] = given.get(name, declared.default)
    return bound


@cache
def _declared_fields(node_class: type[Node]) -> dict[str, Field]:
    # Resolved on first use, so that an annotation may name a class that is defined further down.
    hints = typing.get_type_hints(node_class)
    return {name: replace(declared, kind=hints[name]) for name, declared in node_class._fields.items()}


class Node:
    """A saveable record. Subclass it with `key="dialect.Name"` and annotate its fields."""

    type_key: ClassVar[str] = ""
    has_identity: ClassVar[bool] = False
    """True for variables, which are compared by identity: two with equal fields are still distinct."""
    _fields: ClassVar[dict[str, Field]] = {}

    def __init_subclass__(cls, key: str = "", override: bool = False) -> None:
        cls._fields = dict(cls._fields)
        for name, annotation in inspect.get_annotations(cls).items():
            if "ClassVar" not in str(annotation):
                declared = cls.__dict__.get(name, REQUIRED)
                cls._fields[name] = declared if isinstance(declared, Field) else Field(declared)
        cls.type_key = key
        if not key:
            return
        if not KEY_PATTERN.fullmatch(key):
            raise RegistryError(f"{key!r} cannot be a type key. Use letters, digits, dots and underscores.")
        if key in _classes and not override:
            raise RegistryError(f"The type key {key!r} is already registered. Pass override=True to replace it.")
        _classes[key] = cls

    def __init__(self, *values: Any, **named: Any) -> None:
        self.__dict__.update(self._bind(values, named))
        self.check()

    @classmethod
    def declared_fields(cls) -> Mapping[str, Field]:
        return _declared_fields(cls)  # type: ignore[arg-type]

    @classmethod
    def _bind(cls, values: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        owner = cls.type_key or cls.__name__
        positional = dict(zip(cls._fields, values, strict=False))
        if len(positional) < len(values) or positional.keys() & named.keys():
            raise ProgramError(f"{owner} takes each of these fields once: {', '.join(cls._fields)}.")
        return bind_fields(owner, "field", cls.declared_fields(), positional | named)

    @classmethod
    def restore(cls, fields: dict[str, Any]) -> Self:
        """Rebuild a node that was read from a file."""
        return cls(**fields)

    def check(self) -> None:
        """Raise `ProgramError` if the fields do not fit together. Subclasses override this."""

    def signature(self) -> tuple[str, Mapping[str, Field]]:
        """The type key and the fields under which this node is saved."""
        if not self.type_key:
            name = type(self).__name__
            raise ProgramError(f'{name} cannot be saved without a name. Declare it as {name}(..., key="my.{name}").')
        return self.type_key, self._fields

    def field_value(self, name: str) -> Any:
        return getattr(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).restore, ({name: _picklable(getattr(self, name)) for name in self._fields},)

    def __repr__(self) -> str:
        key, fields = self.signature() if self.type_key else (type(self).__name__, self._fields)
        shown = (f"{name}={self.field_value(name)!r}" for name, declared in fields.items() if declared.structural)
        return f"{key}({', '.join(shown)})"


def _picklable(value: Any) -> Any:
    """Read-only dictionaries cannot be pickled, so they become plain ones. Restoring the node freezes them again."""
    if type(value) is types.MappingProxyType:
        return {key: _picklable(item) for key, item in value.items()}
    return tuple(map(_picklable, value)) if type(value) is tuple else value


def loaded_node_class(type_key: str) -> type[Node] | None:
    """As `find_node_class`, but without loading any dialect."""
    return _classes.get(type_key)


def find_node_class(type_key: str) -> type[Node] | None:
    if type_key not in _classes:
        load_plugins(type_key)
    return _classes.get(type_key)


def make_node(type_key: str, /, **fields: Any) -> Any:
    """Make an instance of the class registered under `type_key`."""
    node_class = find_node_class(type_key)
    if node_class is None:
        raise RegistryError(f"No class is registered as {type_key!r}.{suggestion(type_key, _classes)}")
    return node_class(**fields)
