"""Encoding one value as a table entry (a tag and a payload), and decoding it again."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any

import numpy as np

from reprokit.errors import FormatError, ProgramError, counted
from reprokit.ir.context import Digestible, EmptyList, Opaque, convert_foreign, freeze, sorted_items
from reprokit.ir.nodes import KEY_PATTERN, Field, Node, brief, find_node_class
from reprokit.ir.tensors import borrow_array, freeze_array, tensor_bytes, tensor_digest, tensor_from_bytes
from reprokit.ir.types import as_dtype, float64

Entry = tuple[str, int, Any]
"""A tag, a payload and the content."""
# The payloads: the column from which an entry takes its content.
PAYLOAD_NAMES = ("nothing", "integers", "floats", "strings", "tensors", "programs", "children")
NOTHING, INTEGERS, FLOATS, STRINGS, TENSORS, PROGRAMS, CHILDREN = range(len(PAYLOAD_NAMES))
_CONSTANTS = {"none": None, "false": False, "true": True}
_PAYLOADS = {
    **dict.fromkeys(_CONSTANTS, NOTHING),
    **dict.fromkeys(("string", "bytes", "bigint", "empty"), STRINGS),
    **dict.fromkeys(("tuple", "list", "dict"), CHILDREN),
    "int": INTEGERS,
    "float": FLOATS,
    "float32": FLOATS,
    "tensor": TENSORS,
    "program": PROGRAMS,
}
ALWAYS_VALID = frozenset({*_CONSTANTS, "int", "float", "float32", "string", "empty", "tuple", "tensor", "program"})
# Any JSON tool keeps integers up to here, so reformatting a file cannot change one.
_SAFE_INTEGER = 2**53
LONG = 64
"""A list this long may well hold one object many times."""
_NODE_TAG = re.compile(rf"\*?({KEY_PATTERN.pattern})\(((?:[~^]?\w+,)*[~^]?\w+)?\)", re.ASCII)


def payload_of(tag: str) -> int:
    if tag in _PAYLOADS:
        return _PAYLOADS[tag]
    if tag.startswith("bits."):
        return STRINGS
    _parse_node_tag(tag)
    return CHILDREN


def plain_numbers(integers: np.ndarray, floats: np.ndarray) -> bool:
    """Whether all numbers are canonical: none of them needs the `bigint` tag, or to be stored by its bits."""
    is_big = (integers < -_SAFE_INTEGER) | (integers > _SAFE_INTEGER)
    is_special = ~np.isfinite(floats) | ((floats == 0) & np.signbit(floats))
    return not (is_big.any() or is_special.any())


def _is_plain(number: float) -> bool:
    return math.isfinite(number) and (number != 0 or math.copysign(1, number) > 0)


def saved_fields(node: Node, structural: bool) -> tuple[str, list[tuple[str, Field]]]:
    key, fields = node.signature()
    return key, sorted((name, declared) for name, declared in fields.items() if declared.structural or not structural)


def describe(value: Any, structural: bool) -> Entry:
    """The tag, payload column and content of `value`. The content of a composite is the list of its children."""
    kind = type(value)
    if kind is int:
        return ("int", INTEGERS, value) if abs(value) <= _SAFE_INTEGER else ("bigint", STRINGS, format(value, "x"))
    if kind is str:
        return "string", STRINGS, value
    if kind is float or kind is np.float64:
        if _is_plain(value):
            return "float", FLOATS, float(value)
        return "bits.float64", STRINGS, struct.pack(">d", value).hex()
    if kind is EmptyList:
        return "empty", STRINGS, value.element_kind
    if isinstance(value, tuple | list):
        return "list" if isinstance(value, list) else "tuple", CHILDREN, value
    if isinstance(value, Node):
        key, fields = saved_fields(value, structural)
        names = ",".join([declared.mark + name for name, declared in fields])
        return f"{'*' * value.has_identity}{key}({names})", CHILDREN, [value.field_value(name) for name, _ in fields]
    if value is None or kind is bool:
        return str(value).lower(), NOTHING, None
    if kind is bytes:
        return "bytes", STRINGS, value.hex()
    if isinstance(value, Mapping):
        ordered = sorted_items(value)
        return "dict", CHILDREN, [part for item in (ordered if structural else value.items()) for part in item]
    if isinstance(value, np.ndarray):
        return "tensor", TENSORS, borrow_array(value)
    if isinstance(value, Digestible):
        return "program", PROGRAMS, value
    if isinstance(value, np.str_ | np.bytes_):
        return describe(value.item(), structural)
    if isinstance(value, np.generic):
        if kind is np.float32 and _is_plain(float(value)):
            return "float32", FLOATS, float(value)
        return f"bits.{as_dtype(value.dtype)}", STRINGS, bytes(tensor_bytes(np.asarray(value)))[::-1].hex()
    return describe(convert_foreign(value), structural)


def bound_variables(values: Iterable[Any]) -> set[int]:
    """The ids of all variables that some node under `values` introduces."""
    bound: set[int] = set()
    seen: dict[int, Any] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        if id(value) in seen or not isinstance(value, Node | tuple | list | Mapping):
            continue
        seen[id(value)] = value
        pending += describe(value, structural=True)[2]
        if isinstance(value, Node):
            for name, declared in value.signature()[1].items():
                if declared.binding:
                    introduced = value.field_value(name)
                    bound.update(map(id, introduced if isinstance(introduced, tuple) else [introduced]))
    return bound


class StructuralView:
    """Describes values for structural comparison, with variable names blanked where they do not affect meaning."""

    def __init__(self, values: Sequence[Any], map_free_vars: bool) -> None:
        self._values, self._map_free_vars = values, map_free_vars
        self._bound: set[int] | None = None

    def describe(self, value: Any) -> Entry:
        tag, payload, content = describe(value, structural=True)
        if tag[0] == "*":
            if self._bound is None:
                self._bound = bound_variables(self._values)
            if self._map_free_vars or id(value) in self._bound:
                names = [name for name, _ in saved_fields(value, structural=True)[1]]
                content = ["" if name == "name" else item for name, item in zip(names, content, strict=True)]
        return tag, payload, content


def collect(
    values: Sequence[Any], structural: bool, map_free_vars: bool, frozen: bool
) -> tuple[list[Entry], list[int]]:
    """The distinct entries under `values`, with children as positions in that list, and the position of each value.

    With `frozen`, the entries outlive this call, so they must not share memory with an array that can still change.
    """
    view = StructuralView(values, map_free_vars)
    records: list[Entry] = []
    by_content: dict[Hashable, int] = {}
    by_id: dict[int, int] = {}
    # Holding each described value keeps its id from being reused.
    opened: dict[int, tuple[Any, Entry]] = {}
    pending = [(value, False) for value in reversed(values)]
    while pending:
        value, children_done = pending.pop()
        identity = id(value)
        if identity in by_id:
            continue
        if not children_done:
            if identity in opened:
                raise ProgramError(f"A {type(value).__name__} that contains itself cannot be saved or compared.")
            kept = freeze_array(value) if frozen and isinstance(value, np.ndarray) else value
            entry = view.describe(kept) if structural else describe(kept, structural=False)
            opened[identity] = value, entry
            if entry[1] == CHILDREN:
                pending.append((value, True))
                children = (
                    entry[2] if len(entry[2]) < LONG else dict(zip(map(id, entry[2]), entry[2], strict=True)).values()
                )
                pending += [(child, False) for child in children if id(child) not in by_id]
                continue
        entry = tag, payload, content = opened[identity][1]
        key: Hashable = entry
        if payload == CHILDREN:
            key = entry = tag, payload, tuple(map(by_id.__getitem__, map(id, content)))
            # Equal lists are not deduplicated: after loading, mutating one would also change the other.
            if tag[0] == "*" or (isinstance(value, list | dict) and not structural):
                key = identity
        elif payload == TENSORS:
            key = tag, tensor_digest(content)
        elif payload == PROGRAMS:
            key = tag, content.digest(structural=structural, map_free_vars=map_free_vars)
        position = by_id[identity] = by_content.setdefault(key, len(records))
        if position == len(records):
            records.append(entry)
    return records, [by_id[id(value)] for value in values]


@lru_cache(maxsize=1024)
def _parse_node_tag(tag: str) -> tuple[str, dict[str, str]]:
    match = _NODE_TAG.fullmatch(tag)
    if match is None:
        raise FormatError(f"{brief(tag)} is not a known tag.")
    names = match[2].split(",") if match[2] else []
    return match[1], {name.lstrip("~^"): name[0] if name[0] in "~^" else "" for name in names}


def _rebuild_node(tag: str, content: list[Any]) -> Node:
    key, marks = _parse_node_tag(tag)
    if len(marks) != len(content):
        raise FormatError(f"an entry of {key} has {counted(len(content), 'value')} for {counted(len(marks), 'field')}.")
    fields = dict(zip(marks, content, strict=True))
    node_class = find_node_class(key)
    if node_class is not None:
        return node_class.restore(fields)
    if tag[0] != "*":
        return Opaque(key, marks, fields)
    variable = object.__new__(Opaque)
    variable.__dict__.update(key=key, marks=freeze(marks), values=freeze(fields), has_identity=True)
    return variable


def rebuild(tag: str, content: Any, frozen: bool) -> Any:
    """The inverse of `describe`."""
    if tag in ("int", "float", "string", "tensor", "program"):
        return content
    if tag in _CONSTANTS:
        return _CONSTANTS[tag]
    if tag in ("tuple", "list"):
        return tuple(content) if frozen or tag == "tuple" else content
    if tag == "float32":
        return np.float32(content)
    if tag == "empty":
        return EmptyList(content)
    if tag.endswith(")"):
        return _rebuild_node(tag, content)
    try:
        if tag == "dict":
            mapping = dict(zip(content[::2], content[1::2], strict=True))
            ordered = sorted_items(mapping)
            return MappingProxyType(dict(ordered)) if frozen else mapping
        if tag == "bigint":
            return int(content, 16)
        data = bytes.fromhex(content)
        if tag == "bytes":
            return data
        dtype = as_dtype(tag.removeprefix("bits."))
        return struct.unpack(">d", data)[0] if dtype is float64 else tensor_from_bytes(dtype, (), data[::-1])[()]
    except (ValueError, TypeError, struct.error) as error:
        raise FormatError(f"a {tag} entry is malformed: {error}") from None
