"""Reading and writing `model.json`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from reprokit.dialects.paddle.module import (
    ELEMENTS,
    TAGS,
    ForeignType,
    ModuleBuilder,
    dense_type,
    dtype_named,
    element_named,
    number_as,
    usual_tags,
)
from reprokit.dialects.paddle.versions import in_current_form
from reprokit.dialects.paddle.weights import PARAMETER, write_parameters
from reprokit.errors import FormatError, UnsupportedError
from reprokit.files import PathLike, replacing
from reprokit.ir.graph import EMPTY, Op, Value
from reprokit.ir.program import Program
from reprokit.ir.types import AnyType, DType, TensorType, TupleType, UnknownType

_DIALECTS = {"0": "builtin", "1": "pd_op", "2": "cf", "3": "custom_op", "4": "dist_op"}
_PREFIXES = {dialect: prefix for prefix, dialect in _DIALECTS.items()}
_SPECIAL_FLOATS = {"INF": math.inf, "-INF": -math.inf, "NaN": math.nan}
_PADDLE_TAGS = ("intarray", "dtype", "place", "scalar", "layout")
_VERSION = 4
_CPU = (1, 0, "")
_EMPTY_BLOCK: dict[str, Any] = {"args": [], "ops": []}
_FAULTS = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
"""What comes of taking data of another form for a model's."""


def _read_type(record: Mapping[str, Any]) -> AnyType:
    tag = record["#"].partition(".t_")[2]
    if tag == "dtensor":
        return dense_type(_read_type(record["D"][0]), record["D"][1])
    if tag == "vec":
        return TupleType(tuple(map(_read_type, record["D"])))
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


def _read_block(block: Mapping[str, Any], module: ModuleBuilder, values: dict[int, Value | None], is_old: bool) -> None:
    for record in block["ops"]:
        if record["#"] == "p":
            (values[record["O"]["%"]],) = module.add(
                PARAMETER, (), [_read_type(record["O"]["TT"])], {"parameter_name": record["A"][3]}
            )
            continue
        regions = []
        blocks = [inner for region in record.get("regions", ()) for inner in region["blocks"] or [_EMPTY_BLOCK]]
        for inner in blocks:
            arguments = {argument["#"]: Value(_read_type(argument["TT"])) for argument in inner["args"]}
            values.update(arguments)
            module.begin_block(list(arguments.values()))
            _read_block(inner, module, values, is_old)
            regions.append(module.end_block())
        prefix, _, name = record["#"].partition(".")
        read = {entry["N"]: read_attribute(entry["AT"]) for entry in (*record.get("A", ()), *record.get("OA", ()))}
        operands = [values[entry["%"]] for entry in record["I"]]
        types = [_read_type(entry["TT"]) for entry in record["O"]]
        attributes, tags = ({key: pair[part] for key, pair in read.items()} for part in range(2))
        kind = f"{_DIALECTS.get(prefix, prefix)}.{name}"
        if is_old:
            # The widths of some attributes have changed, and a model is always written in today's version.
            tags |= {key: tag for key, tag in usual_tags().get(kind.rstrip("_"), {}).items() if key in tags and tag}
        results = module.add(kind, operands, types, attributes, regions, {TAGS: tags})
        values.update((entry["%"], result) for entry, result in zip(record["O"], results, strict=False) if entry["%"])


def from_saved_model(document: Mapping[str, Any]) -> Program:
    module, values = ModuleBuilder(), dict[int, Value | None]({0: None})
    try:
        version = document["base_code"]["version"]
        if version > _VERSION:
            raise FormatError(f"it is a Paddle model of version {version}, and up to {_VERSION} can be read.")
        (region,) = document["program"]["regions"]
        (block,) = region["blocks"]
        for argument in block.get("kwargs", ()):
            module.inputs.append(Value(_read_type(argument["TT"]), argument["key"]))
            values[argument["#"]] = module.inputs[-1]
        _read_block(block, module, values, is_old=version < _VERSION)
        return module.finish()
    except FormatError:
        raise
    except _FAULTS as error:
        raise FormatError(f"it is not a well-formed Paddle model: {type(error).__name__}: {error}") from None


def _write_type(declared: AnyType) -> dict[str, Any]:
    if isinstance(declared, TensorType) and declared.shape is not None:
        dimensions = [extent if isinstance(extent, int) else -1 for extent in declared.shape]
        return {"#": "0.t_dtensor", "D": [_write_type(declared.dtype), dimensions, "NCHW", [], 0]}
    if isinstance(declared, TupleType):
        return {"#": "0.t_vec", "D": list(map(_write_type, declared.elements))}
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


class _Writer:
    def __init__(self) -> None:
        self._numbers: dict[Value | None, int] = {None: 0}
        self._results, self._arguments, self._blocks = itertools.count(1), itertools.count(-1, -1), itertools.count()
        self.parameters: dict[str, np.ndarray] = {}

    def _result(self, value: Value) -> dict[str, Any]:
        return {"%": self._numbers.setdefault(value, next(self._results)), "TT": _write_type(value.type)}

    def _parameter(self, op: Op) -> dict[str, Any]:
        name = str(op.attributes.get("parameter_name", f"constant_{len(self.parameters)}"))
        if "value" in op.attributes:
            self.parameters[name] = op.attributes["value"]
        return {"#": "p", "A": [0, 1, 1, name], "DA": [], "QA": [], "O": self._result(op.results[0]), "OA": [1, 1, 0]}

    def op(self, op: Op) -> dict[str, Any]:
        dialect, _, name = op.kind.partition(".")
        if op.kind in (PARAMETER, "core.constant") and len(op.results) == 1:
            return self._parameter(op)
        if dialect not in _PREFIXES:
            raise UnsupportedError(f"A saved Paddle model cannot hold {op.describe()}.")
        usual = usual_tags().get(op.kind.rstrip("_"), {})
        tags = usual | op.notes.get(TAGS, EMPTY)
        if any(operand not in self._numbers for operand in op.operands):
            raise UnsupportedError(f"{op.describe()} uses a result that Paddle 3.3 no longer gives.")
        attributes = {**op.attributes, **({"place": _CPU} if "place" in tags else {})}
        record = {
            "#": f"{_PREFIXES[dialect]}.{name}",
            "A": [{"AT": _write_attribute(value, tags.get(key, "")), "N": key} for key, value in attributes.items()],
            "I": [{"%": self._numbers[operand]} for operand in op.operands],
            "O": list(map(self._result, op.results)),
            "OA": [{"AT": _write_attribute((True,) * len(op.results), ""), "N": "stop_gradient"}] * bool(op.results),
        }
        if op.regions:
            record["regions"] = [self.region(r.arguments, [*r.ops, Op("cf.yield", r.results, ())]) for r in op.regions]
        return record

    def region(self, arguments: tuple[Value, ...], ops: list[Op]) -> dict[str, Any]:
        number = next(self._blocks)
        listed = [
            {"#": self._numbers.setdefault(value, next(self._arguments)), "TT": _write_type(value.type)}
            for value in arguments
        ]
        records = [self.op(part) for op in ops for part in in_current_form(op)]
        return {"#": f"region_{number}", "blocks": [{"#": f"block_{number}", "args": listed, "ops": records}]}


def part_name(name: str, position: int) -> str:
    """Paddle can feed and fetch only tensors, so each tensor of a vec gets a name of its own."""
    return f"{name}[{position}]"


def flatten_inputs(program: Program, feed: Mapping[str, Any]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for name, value in feed.items():
        if isinstance(program.inputs.get(name), TupleType):
            tensors |= {part_name(name, position): np.array(part) for position, part in enumerate(value)}
        else:
            tensors[name] = value
    return tensors


def group_outputs(program: Program, tensors: Sequence[Any]) -> list[Any]:
    """The fetched tensors, with those of each vec in a list again."""
    sizes = [len(output.elements) if isinstance(output, TupleType) else None for output in program.outputs.values()]
    if len(tensors) != sum(1 if size is None else size for size in sizes):
        return list(tensors)
    remaining = iter(tensors)
    return [next(remaining) if size is None else list(itertools.islice(remaining, size)) for size in sizes]


def _parts(name: str, value: Value) -> dict[str, Value]:
    if isinstance(value.type, TupleType):
        return {part_name(name, position): Value(element) for position, element in enumerate(value.type.elements)}
    return {name: value}


def _tensor_type(name: str, value: Value) -> TensorType:
    if not isinstance(value.type, TensorType):
        raise UnsupportedError(f"The inputs and outputs of a Paddle model are tensors, but {name!r} is {value.type}.")
    return value.type


def _module_ops(program: Program) -> list[Op]:
    """The program's ops between one `pd_op.data` for each input and one `pd_op.fetch` for each output."""
    body, ops, columns = program.body, [], itertools.count()
    for value in body.arguments:
        parts = _parts(value.name, value)
        for name, part in parts.items():
            declared = _tensor_type(name, part)
            attributes = {"name": name, "shape": tuple(_write_type(declared)["D"][1]), "dtype": declared.dtype}
            ops.append(Op("pd_op.data", (), (part,), attributes))
        if isinstance(value.type, TupleType):
            ops.append(Op("builtin.combine", tuple(parts.values()), (value,)))
    ops += body.ops
    for output, value in zip(program.output_names, body.results, strict=True):
        parts = _parts(output, value)
        if isinstance(value.type, TupleType):
            ops.append(Op("builtin.split", (value,), tuple(parts.values())))
        for name, part in parts.items():
            result = Value(_tensor_type(name, part))
            ops.append(Op("pd_op.fetch", (part,), (result,), {"name": name, "col": next(columns)}))
    return ops


def save_paddle_model(program: Program, path: PathLike) -> None:
    """Write `NAME.json`, and `NAME.pdiparams` beside it if there are weights, as Paddle 3.3 loads them."""
    writer = _Writer()
    header = {"magic": "pir", "trainable": True, "version": _VERSION}
    try:
        text = orjson.dumps({"base_code": header, "program": {"regions": [writer.region((), _module_ops(program))]}})
    except _FAULTS as error:
        raise UnsupportedError(
            f"A saved Paddle model cannot hold this program's attributes or regions: {error}"
        ) from None
    with replacing(path) as stream:
        stream.write(text)
        if writer.parameters:
            write_parameters(writer.parameters, Path(path).with_suffix(".pdiparams"))
