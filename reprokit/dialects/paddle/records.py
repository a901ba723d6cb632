"""Types, attributes and the rest of an op's record in `model.json`, in both directions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from reprokit.dialects.paddle.module import (
    BOOKKEEPING,
    ELEMENTS,
    TAGS,
    ForeignType,
    dense_type,
    dtype_named,
    element_named,
    number_as,
    usual_tags,
)
from reprokit.errors import UnsupportedError
from reprokit.ir.equality import structural_equal
from reprokit.ir.graph import EMPTY, Op
from reprokit.ir.types import AnyType, DType, TensorType, TupleType, UnknownType

_SPECIAL_FLOATS = {"INF": math.inf, "-INF": -math.inf, "NaN": math.nan}
_PADDLE_TAGS = ("intarray", "dtype", "place", "scalar", "layout")
SAVED = "saved"
"""In an op's notes: what its record held besides its meaning, so that Paddle can be given the same record again."""
_CPU_PLACE, _PLACES_ON_THE_CPU = (1, 0, ""), (0, 1)
_MODELLED_KEYS = ("#", "A", "OA", "I", "O", "regions")


def read_type(record: Mapping[str, Any]) -> AnyType:
    tag = record["#"].partition(".t_")[2]
    if tag == "dtensor":
        return dense_type(read_type(record["D"][0]), record["D"][1])
    if tag == "vec":
        return TupleType(tuple(map(read_type, record["D"])))
    if record["#"] == "NULL":
        return UnknownType()
    return element_named(tag) if tag in ELEMENTS else ForeignType(orjson.dumps(record).decode())


def read_attribute(record: Mapping[str, Any]) -> tuple[Any, str]:
    """The value, and its tag. That of a list is its elements' in brackets."""
    tag = record["#"].partition(".a_")[2]
    data: Any = _SPECIAL_FLOATS[record["VD"]] if "VD" in record else record.get("D", "")
    if tag == "array":
        items = list(map(read_attribute, data))
        return tuple(value for value, _ in items), f"[{items[0][1] if items else ''}]"
    if tag == "scalar":
        return number_as({"float32": "f32", "float64": "f64"}.get(data[0], ""), data[1]), tag
    return dtype_named(data) if tag == "dtype" else number_as(tag, tuple(data) if isinstance(data, list) else data), tag


def write_type(declared: AnyType) -> dict[str, Any]:
    if isinstance(declared, TensorType) and declared.shape is not None:
        dimensions = [extent if isinstance(extent, int) else -1 for extent in declared.shape]
        return {"#": "0.t_dtensor", "D": [write_type(declared.dtype), dimensions, "NCHW", [], 0]}
    if isinstance(declared, TupleType):
        return {"#": "0.t_vec", "D": list(map(write_type, declared.elements))}
    if isinstance(declared, DType) and declared.name in ELEMENTS.values():
        return {"#": "0.t_" + next(tag for tag, name in ELEMENTS.items() if name == declared.name)}
    if isinstance(declared, ForeignType) and declared.text.startswith("{"):
        return orjson.loads(declared.text)
    if isinstance(declared, UnknownType):
        return {"#": "NULL"}
    raise UnsupportedError(f"A Paddle model cannot hold the type {declared}.")


def _write_attribute(value: Any, tag: str) -> dict[str, Any]:
    if isinstance(value, tuple) and tag not in ("intarray", "place"):
        return {"#": "0.a_array", "D": [_write_attribute(item, tag.strip("[]")) for item in value]}
    tag = tag or {bool: "bool", int: "i32", str: "str", DType: "dtype"}.get(type(value), "f32")
    record: dict[str, Any] = {"#": f"{int(tag in _PADDLE_TAGS)}.a_{tag}"}
    if tag in ("f32", "f64") and not math.isfinite(value):
        return record | {"VD": "NaN" if value != value else "INF" if value > 0 else "-INF"}
    if tag == "scalar":
        return record | {"D": ["int64", value] if type(value) is int else ["float64", float(value)]}
    if tag == "dtype":
        return record | {"D": str(value).replace("Undefined", "Undefined(ALL_DTYPE)")}
    return record | {"D": float(value) if tag in ("f32", "f64") else value}


def as_note(record: Any) -> str:
    return orjson.dumps(record).decode()


def from_note(note: str | None, default: Any = None) -> Any:
    """`default` if there is no note, or if a bundle has replaced it because it held a path."""
    return orjson.loads(note) if note and note[0] in "[{" else default


def _is_written_as(record: Any, write: Any, *arguments: Any) -> bool:
    try:
        return bool(write(*arguments) == record)
    except (UnsupportedError, TypeError, ValueError):
        return False


def type_notes(records: Sequence[Any], types: Sequence[AnyType]) -> dict[str, Any]:
    """The records of the result types, if those are not how we would write them: with a layout, say."""
    if all(_is_written_as(record, write_type, declared) for record, declared in zip(records, types, strict=True)):
        return {}
    return {"types": as_note(records), "read_as": tuple(types)}


def result_types(op: Op) -> list[dict[str, Any]]:
    saved, types = op.notes.get(SAVED, EMPTY), tuple(result.type for result in op.results)
    records = from_note(saved.get("types")) if saved.get("read_as") == types else None
    return records or list(map(write_type, types))


def attribute_notes(record: Mapping[str, Any], read: Mapping[str, tuple[Any, str]]) -> dict[str, Any]:
    """The order of an op's attributes, those that we would write differently, and any further keys of its record."""
    notes: dict[str, Any] = {key: [entry["N"] for entry in record[key]] for key in ("A", "OA") if key in record}
    entries = {entry["N"]: entry["AT"] for entry in (*record.get("A", ()), *record.get("OA", ()))}
    if unusual := {n: as_note(x) for n, x in entries.items() if not _is_written_as(x, _write_attribute, *read[n])}:
        notes["records"] = unusual
    if other := {key: value for key, value in record.items() if key not in _MODELLED_KEYS}:
        notes["other"] = as_note(other)
    return notes


def attribute_records(op: Op) -> dict[str, Any]:
    """The keys of an op's record that hold attributes: `A` for the op's own, and `OA` for those of its results."""
    saved, tags = op.notes.get(SAVED, EMPTY), usual_tags().get(op.kind.rstrip("_"), {}) | op.notes.get(TAGS, EMPTY)
    listed = (*saved.get("A", ()), *saved.get("OA", ()))
    values = {name: op.notes[name] for name in listed if name in BOOKKEEPING and name in op.notes} | dict(op.attributes)
    # The program is run on the CPU, wherever it was saved.
    if "place" in tags and values.get("place", (None,))[0] not in _PLACES_ON_THE_CPU:
        values["place"] = _CPU_PLACE
    of_results = [name for name in saved.get("OA", ()) if name in values]
    own = [name for name in dict.fromkeys((*listed, *values)) if name in values and name not in of_results]
    if "A" not in saved or any(isinstance(values[n], tuple) and len(values[n]) != len(op.results) for n in of_results):
        values["stop_gradient"], of_results = (True,) * len(op.results), ["stop_gradient"] * bool(op.results)

    def entry(name: str) -> dict[str, Any]:
        record = from_note(saved.get("records", EMPTY).get(name))
        is_current = record is not None and structural_equal(read_attribute(record)[0], values[name])
        return {"AT": record if is_current else _write_attribute(values[name], tags.get(name, "")), "N": name}

    other = {key: value for key, value in from_note(saved.get("other"), {}).items() if key not in _MODELLED_KEYS}
    return other | {"A": list(map(entry, own)), "OA": list(map(entry, of_results))}
