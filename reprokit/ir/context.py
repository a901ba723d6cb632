"""Interning: within one context, equal types and attributes are the same object."""

from __future__ import annotations

import struct
import threading
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from functools import singledispatch
from types import MappingProxyType
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from reprokit.errors import ProgramError
from reprokit.ir.nodes import Field, Node, brief


class Context:
    """A table of interned nodes, which forgets a node when nothing else holds it.

    Inside `with Context():` new types and attributes are interned there, apart from the default context.
    """

    def __init__(self) -> None:
        self._nodes: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._lock = threading.RLock()

    @staticmethod
    def current() -> Context:
        return _entered.get()[-1]

    @staticmethod
    def default() -> Context:
        return _entered.get()[0]

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __len__(self) -> int:
        return len(self._nodes)

    def intern[T](self, value: T) -> T:
        """This context's own instance of a type or attribute from any context."""
        with self:
            return freeze(value)  # type: ignore[no-any-return]


_entered: ContextVar[tuple[Context, ...]] = ContextVar("contexts", default=(Context(),))


class _Interning(type):
    def __call__(cls: Any, *values: Any, **named: Any) -> Any:
        frozen = {name: freeze(value) for name, value in named.items()}
        fields = cls._bind(tuple(map(freeze, values)), frozen)
        # A default that does not fit its field would be saved, and then refused on loading.
        for name in list(fields)[len(values) :]:
            if name not in named:
                cls.declared_fields()[name].check(freeze(fields[name]), f"The default of {cls.__name__}.{name}")
        return cls._intern(fields)


class Interned(Node, metaclass=_Interning):
    """A node that its context makes unique. `==` compares structure, so it also holds across contexts."""

    @classmethod
    def _intern(cls, fields: dict[str, Any]) -> Self:
        fields = {name: freeze(value) for name, value in cls.normalize(fields).items()}
        context = Context.current()
        key = (cls, *(_key(value, exact=True) for value in fields.values()))
        with context._lock:
            node = context._nodes.get(key)
            if node is None:
                node = object.__new__(cls)
                node.__dict__.update(fields, _context=context)
                node.check()
                context._nodes[key] = node
        return node

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Give one spelling to values that mean the same, such as 2 and 2.0 in a float field."""
        declared = cls.declared_fields()
        return {
            name: float(value) if declared[name].kind is float and type(value) is int else value
            for name, value in fields.items()
        }

    def _in_current_context(self) -> Self:
        if self.__dict__.get("_context") in (None, Context.current()):
            return self
        return self._intern({name: self.__dict__[name] for name in self._fields})

    def _structure(self) -> Hashable:
        if "_structure_key" not in self.__dict__:
            key, fields = self.signature() if self.type_key else (type(self), self._fields)
            names = [name for name, declared in fields.items() if declared.structural]
            values = [(name, _key(self.field_value(name), exact=False)) for name in names]
            self.__dict__["_structure_key"] = (key, frozenset(values))
        return self.__dict__["_structure_key"]  # type: ignore[no-any-return]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Interned) and self._structure() == other._structure())

    def __hash__(self) -> int:
        return hash(self._structure())


class Opaque(Interned):
    """A node of a class that is not registered. It compares and saves exactly as the original did."""

    key: str
    marks: Mapping[str, str]
    """For each field, its `Field.mark`."""
    values: Mapping[str, Any]

    def signature(self) -> tuple[str, Mapping[str, Field]]:
        return self.key, {name: Field.from_mark(mark) for name, mark in self.marks.items()}

    def field_value(self, name: str) -> Any:
        return self.values[name]

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("values", ()):
            raise AttributeError(name)
        return self.values[name]


# `Node` refuses to save a class without a key. This one is never registered, since each instance has its own.
Opaque.type_key = "opaque"


class EmptyList(tuple[()]):
    """A list with no elements that still knows what kind they would be."""

    element_kind: str

    def __new__(cls, element_kind: str) -> Self:
        empty = super().__new__(cls)
        empty.element_kind = element_kind
        return empty

    def __getnewargs__(self) -> Any:
        return (self.element_kind,)


class Digestible:
    """A value that is compared through a digest of its own: a program."""

    def digest(self, *, structural: bool = True, map_free_vars: bool = False) -> bytes:
        raise NotImplementedError


def sorted_items[T](mapping: Mapping[Any, T]) -> list[tuple[Any, T]]:
    for key in mapping:
        if type(key) not in (str, int, bytes, bool):
            raise ProgramError(f"A dictionary key must be a string, an integer or bytes, not {brief(key)}.")
    return sorted(mapping.items(), key=lambda item: (type(item[0]).__name__, item[0]))


_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes, EmptyList, np.float32})


def freeze(value: Any) -> Any:
    """An immutable equivalent of `value`, or an error if it could not be saved."""
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, tuple | list):
        return tuple(value if _IMMUTABLE.issuperset(map(type, value)) else map(freeze, value))
    if isinstance(value, Interned):
        return value._in_current_context()
    if isinstance(value, Node | Digestible):
        return value
    if isinstance(value, np.bool_ | np.integer | np.float64 | np.str_ | np.bytes_):
        return value.item()
    if isinstance(value, np.generic):
        return value
    if isinstance(value, Mapping):
        return MappingProxyType({key: freeze(item) for key, item in sorted_items(value)})
    return convert_foreign(value)


@singledispatch
def convert_foreign(value: Any) -> Any:
    """The saveable form of an array, a NumPy dtype or a function. The module for each of these registers its case."""
    raise ProgramError(
        f"{brief(value)} is a {type(value).__name__}, which cannot be saved. "
        "Use numbers, strings, bytes, arrays, lists, dictionaries, or an Attrs class."
    )


def _key(value: Any, exact: bool) -> object:
    """Python's `==` merges 0.0, -0.0 and False, so the key holds the kind and the bits."""
    kind = type(value)
    if kind is float:
        return kind, struct.pack("<d", value)
    if kind is EmptyList:
        return kind, value.element_kind
    if kind is tuple:
        return kind, *(_key(item, exact) for item in value)
    if kind is MappingProxyType:
        return kind, *((_key(name, exact), _key(item, exact)) for name, item in value.items())
    if isinstance(value, Interned) and not exact:
        return value
    if isinstance(value, Node):
        return id(value)
    if isinstance(value, Digestible):
        return Digestible, value.digest(structural=not exact)
    if isinstance(value, np.ndarray | np.generic):
        return kind, bits_of(value)
    return kind, value


@singledispatch
def bits_of(value: Any) -> bytes:
    """What tells two NumPy values of one class apart. For arrays, `tensors` registers its cached digest."""
    return value.tobytes()
