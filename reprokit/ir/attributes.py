"""Named, typed attributes, and classes that group them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from reprokit.errors import ProgramError, suggestion
from reprokit.ir.context import Digestible, EmptyList, Interned, freeze
from reprokit.ir.functions import EnvFunc
from reprokit.ir.nodes import Node, brief, field
from reprokit.ir.types import DTYPES, Type, as_dtype

_KINDS: dict[type, str] = {
    bool: "bool",
    int: "int",
    float: "float64",
    str: "string",
    bytes: "bytes",
    np.ndarray: "tensor",
    Type: "type",
    Digestible: "program",
    EnvFunc: "function",
    Mapping: "dictionary",
    Node: "node",
}
_FLOAT_KINDS = [name for name, dtype in DTYPES.items() if dtype.is_float]
_SCALAR_KINDS = list(dict.fromkeys([*_KINDS.values(), *_FLOAT_KINDS, "complex64", "complex128"]))


def kind_of(value: Any) -> str:
    """The kind of a frozen attribute value: `int`, `float32`, `list[string]` and so on."""
    if isinstance(value, EmptyList):
        return f"list[{value.element_kind}]"
    if isinstance(value, tuple):
        kinds = set(map(kind_of, value))
        return f"list[{kinds.pop()}]" if len(kinds) == 1 else "list"
    if isinstance(value, np.generic):
        return as_dtype(value.dtype).name
    return next((kind for base, kind in _KINDS.items() if isinstance(value, base)), "none")


def _kind_name(kind: Any) -> str:
    if isinstance(kind, str):
        inner = kind.removeprefix("list[").removesuffix("]")
        if kind.startswith("list[") and kind.endswith("]"):
            return f"list[{_kind_name(inner)}]"
        if kind not in (*_SCALAR_KINDS, "float"):
            known = ", ".join(_SCALAR_KINDS)
            raise ProgramError(f"{kind!r} is not an attribute kind.{suggestion(kind, _SCALAR_KINDS)} Kinds: {known}.")
        return "float64" if kind == "float" else kind
    if isinstance(kind, type) and not issubclass(kind, np.generic):
        return _kind_name(next((name for base, name in _KINDS.items() if issubclass(kind, base)), kind.__name__))
    dtype = as_dtype(kind)
    return "int" if dtype.is_integer else _kind_name(dtype.name)


def _converted(value: Any, kind: str, exact: bool) -> Any:
    """`value` as an element of `kind`, or None if that would change it."""
    have = kind_of(value)
    if have == kind:
        return value
    if isinstance(value, tuple) and kind.startswith("list["):
        items = [_converted(item, kind[5:-1], exact) for item in value]
        return None if any(item is None for item in items) else tuple(items) or EmptyList(kind[5:-1])
    if (have, kind) == ("string", "bytes"):
        return value.encode()
    if kind not in _FLOAT_KINDS or (have != "int" and have not in _FLOAT_KINDS):
        return None
    try:
        with np.errstate(all="ignore"):
            result = DTYPES[kind].numpy.type(float(value))
    except OverflowError:
        return None
    same = float(result) == (value if have == "int" else float(value)) or (result != result and value != value)
    return freeze(result) if same or not exact else None


def _unify(value: Any, place: str) -> Any:
    """Give all elements of a list one kind, where no element changes by it."""
    if not isinstance(value, tuple) or not value:
        return value
    items = [_unify(item, place) for item in value]
    kinds = [kind for kind in dict.fromkeys(map(kind_of, items)) if kind not in ("list", "none")]
    for kind in kinds:
        converted = _converted(tuple(items), f"list[{kind}]", exact=True)
        if converted is not None:
            return converted
    raise ProgramError(
        f"{place} is a list that mixes {' and '.join(dict.fromkeys(map(kind_of, items)))}, and no one of these kinds "
        f"holds every element exactly: {brief(value)}. Convert the elements, or use a dictionary."
    )


def attribute_value(name: str, value: Any, element_type: Any = None) -> Any:
    """Freeze `value`, and give a list one element kind."""
    place = f"The attribute {name!r}"
    frozen = freeze(value)
    if frozen is None:
        raise ProgramError(f"{place} is None. Leave the attribute out instead.")
    if element_type is None:
        if type(frozen) is tuple and not frozen:
            raise ProgramError(f"{place} is an empty list, so its kind cannot be inferred. Pass element_type.")
        return _unify(frozen, place)
    kind = _kind_name(element_type)
    converted = _converted(frozen, f"list[{kind}]" if isinstance(frozen, tuple) else kind, exact=False)
    if converted is None:
        raise ProgramError(f"{place} should hold {kind}, but it is {brief(value)}.")
    return converted


class Attribute(Interned, key="ir.Attribute"):
    name: str
    value: Any
    doc_string: str = field("", structural=False)

    @property
    def kind(self) -> str:
        return kind_of(self.value)


def make_attribute(name: str, value: Any, doc_string: str = "", *, element_type: Any = None) -> Attribute:
    """An interned attribute whose kind is inferred from `value`.

    A Python float is a float64; pass `np.float32(x)`, or `element_type="float32"`, for another width.
    An empty list needs `element_type`, such as `int` or `"float32"`.
    """
    attribute = Attribute(name, attribute_value(name, value, element_type), doc_string)
    check_attribute(attribute)
    return attribute


def check_attribute(attribute: Attribute) -> None:
    """Raise `ProgramError` unless `attribute` has a name, and a value of exactly one kind."""
    if not isinstance(attribute, Attribute):
        raise ProgramError(f"{brief(attribute)} is not an attribute. Make one with make_attribute.")
    if not attribute.name:
        raise ProgramError("An attribute needs a name.")
    innermost = attribute.kind.replace("list[", "").rstrip("]")
    if innermost not in _SCALAR_KINDS:
        raise ProgramError(f"The attribute {attribute.name!r} has no single kind: {brief(attribute.value)}.")


class Attrs(Interned):
    """A named group of attributes. Subclass it with `key="attrs.Name"` and annotate the fields."""

    def __getitem__(self, name: str) -> Any:
        if name not in self._fields:
            raise KeyError(name)
        return getattr(self, name)

    def keys(self) -> list[str]:
        return list(self._fields)


class DictAttrs(Attrs, key="ir.DictAttrs"):
    """Attributes with any names and no declaration."""

    entries: Mapping[str, Any]

    @classmethod
    def _bind(cls, values: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        return super()._bind(values, {}) if values and not named else super()._bind((*values, named), {})

    @classmethod
    def restore(cls, fields: dict[str, Any]) -> DictAttrs:
        return cls(fields.get("entries"))  # type: ignore[arg-type]

    def __getitem__(self, name: str) -> Any:
        return self.entries[name]

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("entries", ()):
            raise AttributeError(name)
        return self.entries[name]

    def keys(self) -> list[str]:
        return list(self.entries)
