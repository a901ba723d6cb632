"""Reading and writing `model.json`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from reprokit.dialects.paddle.module import (
    INPUTS,
    OUTPUTS,
    TAGS,
    ModuleBuilder,
    kernel_type,
    overwritten_operand,
    usual_tags,
)
from reprokit.dialects.paddle.records import (
    SAVED,
    as_note,
    attribute_notes,
    attribute_records,
    from_note,
    read_attribute,
    read_type,
    result_types,
    type_notes,
    write_type,
)
from reprokit.dialects.paddle.versions import in_current_form
from reprokit.dialects.paddle.weights import PARAMETER, write_parameters
from reprokit.errors import FormatError, UnsupportedError
from reprokit.files import PathLike, replacing
from reprokit.ir.graph import EMPTY, Op, Region, Value
from reprokit.ir.program import Program
from reprokit.ir.types import TensorType, TupleType

_DIALECTS = {"0": "builtin", "1": "pd_op", "2": "cf", "3": "custom_op", "4": "dist_op"}
_PREFIXES = {dialect: prefix for prefix, dialect in _DIALECTS.items()}
_VERSION = 4
_USUAL_PARAMETER = [0, 1, 1], {"DA": [], "OA": [1, 1, 0], "QA": []}
_EMPTY_BLOCK: dict[str, Any] = {"args": [], "ops": []}
_FAULTS = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
"""The errors that Python raises when a JSON document does not have the structure of a model."""


class _Reader:
    def __init__(self, is_old: bool) -> None:
        self.module, self.values = ModuleBuilder(), dict[int, Value | None]({0: None})
        self.boundary: dict[str, dict[str, Any]] = {"inputs": {}, "outputs": {}}
        """The notes on the ops that become the program's inputs and outputs, by name."""
        self._is_old = is_old

    def block(self, block: Mapping[str, Any]) -> None:
        position = 0
        for record in block["ops"]:
            if record["#"] == "p":
                self._parameter(record)
            elif not self._op(record, position):
                continue
            position += 1

    def _parameter(self, record: Mapping[str, Any]) -> None:
        declared, (*flags, name) = read_type(record["O"]["TT"]), record["A"][:4]
        other = {key: value for key, value in record.items() if key not in ("#", "A", "O")}
        saved = {"parameter": as_note([flags, other]), **type_notes([record["O"]["TT"]], [declared])}
        attributes = {"parameter_name": name}
        (self.values[record["O"]["%"]],) = self.module.add(PARAMETER, (), [declared], attributes, (), {SAVED: saved})

    def _region(self, block: Mapping[str, Any]) -> Region:
        arguments = {argument["#"]: Value(read_type(argument["TT"])) for argument in block["args"]}
        self.values.update(arguments)
        self.module.begin_block(list(arguments.values()))
        self.block(block)
        return self.module.end_block()

    def _op(self, record: Mapping[str, Any], position: int) -> bool:
        """Returns whether the program has it as an op. `position` counts those before it in its block."""
        blocks = [inner for region in record.get("regions", ()) for inner in region["blocks"] or [_EMPTY_BLOCK]]
        regions = list(map(self._region, blocks))
        prefix, _, name = record["#"].partition(".")
        kind = f"{_DIALECTS.get(prefix, prefix)}.{name}"
        read = {entry["N"]: read_attribute(entry["AT"]) for entry in (*record.get("A", ()), *record.get("OA", ()))}
        operands = [self.values[entry["%"]] for entry in record["I"]]
        type_records = [entry["TT"] for entry in record["O"]]
        types = [kernel_type(kind, read_type(own)) for own in type_records]
        attributes, tags = ({key: pair[part] for key, pair in read.items()} for part in range(2))
        saved = attribute_notes(record, read) | type_notes(type_records, types)
        if stale := [place for place, operand in enumerate(operands) if self.module.is_overwritten(operand)]:
            saved["overwritten_operands"] = stale
        if self._is_old:
            # The widths of some attributes have changed, and a model is always written in today's version.
            tags |= {key: tag for key, tag in usual_tags().get(kind.rstrip("_"), {}).items() if key in tags and tag}
            saved = {}
        notes = {TAGS: tags, SAVED: saved}
        results = self.module.add(kind, operands, types, attributes, regions, notes)
        pairs = zip(record["O"], results, strict=False)
        self.values.update((entry["%"], result) for entry, result in pairs if entry["%"])
        if kind not in INPUTS and kind not in OUTPUTS:
            return True
        if kind in ("pd_op.data", "pd_op.fetch"):
            # Paddle declares some outputs with the wrong type, as it does the results that they fetch.
            meant = tuple(operand.type for operand in operands if operand) or tuple(types)
            notes[SAVED] = saved | type_notes(type_records, meant) if len(meant) == len(types) else saved
            described = {"attributes": attributes, "notes": notes, "types": meant, "after": position}
            self.boundary["outputs" if operands else "inputs"][attributes["name"]] = described
        return False


def from_saved_model(document: Mapping[str, Any]) -> Program:
    try:
        version = document["base_code"]["version"]
        if version > _VERSION:
            raise FormatError(f"it is a Paddle model of version {version}, and up to {_VERSION} can be read.")
        (region,) = document["program"]["regions"]
        (block,) = region["blocks"]
        reader = _Reader(is_old=version < _VERSION)
        for argument in block.get("kwargs", ()):
            reader.module.inputs.append(Value(read_type(argument["TT"]), argument["key"]))
            reader.values[argument["#"]] = reader.module.inputs[-1]
        reader.block(block)
        header = {"is_trainable": bool(document["base_code"].get("trainable", True))}
        return reader.module.finish(notes={"model": header, **reader.boundary})
    except FormatError:
        raise
    except _FAULTS as error:
        raise FormatError(f"it is not a well-formed Paddle model: {type(error).__name__}: {error}") from None


class _Writer:
    def __init__(self) -> None:
        self._numbers: dict[Value | None, int] = {None: 0}
        self._counter, self._arguments, self._blocks = itertools.count(1), itertools.count(-1, -1), itertools.count()
        self._originals: dict[Value | None, Value | None] = {}
        self.parameters: dict[str, np.ndarray] = {}

    def _results(self, op: Op) -> list[dict[str, Any]]:
        pairs = zip(op.results, result_types(op), strict=True)
        return [{"%": self._numbers.setdefault(value, next(self._counter)), "TT": record} for value, record in pairs]

    def _parameter(self, op: Op) -> dict[str, Any]:
        name = str(op.attributes.get("parameter_name", f"constant_{len(self.parameters)}"))
        if "value" in op.attributes:
            self.parameters[name] = op.attributes["value"]
        flags, other = from_note(op.notes.get(SAVED, EMPTY).get("parameter"), _USUAL_PARAMETER)
        return other | {"#": "p", "A": [*flags, name], "O": self._results(op)[0]}

    def _operands(self, op: Op) -> list[dict[str, Any]]:
        """The reader redirects uses of an overwritten value to the in-place op's result. They are restored here."""
        if any(operand not in self._numbers for operand in op.operands):
            raise UnsupportedError(f"{op.describe()} uses a result that Paddle 3.3 no longer gives.")
        stale = op.notes.get(SAVED, EMPTY).get("overwritten_operands", ())
        operands = [self._originals.get(x, x) if place in stale else x for place, x in enumerate(op.operands)]
        if (overwritten := overwritten_operand(op.kind, op.operands)) and op.results:
            self._originals[op.results[0]] = self._originals.get(overwritten, overwritten)
        return [{"%": self._numbers[operand]} for operand in operands]

    def op(self, op: Op) -> dict[str, Any]:
        dialect, _, name = op.kind.partition(".")
        if op.kind in (PARAMETER, "core.constant") and len(op.results) == 1:
            return self._parameter(op)
        if dialect not in _PREFIXES:
            raise UnsupportedError(f"A saved Paddle model cannot hold {op.describe()}.")
        record = {"#": f"{_PREFIXES[dialect]}.{name}", **attribute_records(op)}
        record |= {"I": self._operands(op), "O": self._results(op)}
        if op.regions:
            record["regions"] = [self.region(r.arguments, [*r.ops, Op("cf.yield", r.results, ())]) for r in op.regions]
        return record

    def region(self, arguments: tuple[Value, ...], ops: list[Op]) -> dict[str, Any]:
        number = next(self._blocks)
        listed = [
            {"#": self._numbers.setdefault(value, next(self._arguments)), "TT": write_type(value.type)}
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


def fetched_names(program: Program) -> list[str]:
    named = zip(program.output_names, program.body.results, strict=True)
    return [part for name, value in named for part in _parts(name, value)]


def _tensor_type(name: str, value: Value) -> TensorType:
    if not isinstance(value.type, TensorType):
        raise UnsupportedError(f"The inputs and outputs of a Paddle model are tensors, but {name!r} is {value.type}.")
    return value.type


def _described(body: Region, role: str, name: str, value: Value) -> Mapping[str, Any] | None:
    """What the file said in the op for an input or an output, if that op is still right for `value`."""
    described = body.notes.get(role, EMPTY).get(name)
    return described if described and described["types"] == (value.type,) else None


def _as_saved(op: Op, described: Mapping[str, Any]) -> Op:
    return op._replace(attributes={**described["attributes"], **op.attributes}, notes=described["notes"])


def _module_ops(program: Program) -> list[Op]:
    """The program's ops, with one `pd_op.data` for each input and one `pd_op.fetch` for each output."""
    body, columns = program.body, itertools.count()
    first_uses: dict[Value | None, int] = {}
    for position, op in enumerate(body.ops):
        for value in (*op.operands, *(op.captures() if op.regions else ())):
            first_uses.setdefault(value, position)
    before: list[list[Op]] = [[] for _ in range(len(body.ops) + 1)]
    for value in body.arguments:
        parts, position = _parts(value.name, value), 0
        for name, part in parts.items():
            declared = _tensor_type(name, part)
            attributes = {"name": name, "shape": tuple(write_type(declared)["D"][1]), "dtype": declared.dtype}
            op = Op("pd_op.data", (), (part,), attributes)
            if described := _described(body, "inputs", name, part):
                op = _as_saved(op, described)
                position = min(described["after"], first_uses.get(value, len(body.ops)))
            before[position].append(op)
        if isinstance(value.type, TupleType):
            before[position].append(Op("builtin.combine", tuple(parts.values()), (value,)))
    ops = [op for position, inputs in enumerate(before) for op in (*inputs, *body.ops[position : position + 1])]
    for output, value in zip(program.output_names, body.results, strict=True):
        parts = _parts(output, value)
        if isinstance(value.type, TupleType):
            ops.append(Op("builtin.split", (value,), tuple(parts.values())))
        for name, part in parts.items():
            op = Op("pd_op.fetch", (part,), (Value(_tensor_type(name, part)),), {"name": name, "col": next(columns)})
            ops.append(_as_saved(op, described) if (described := _described(body, "outputs", name, part)) else op)
    return ops


def save_paddle_model(program: Program, path: PathLike) -> None:
    """Write `NAME.json`, and `NAME.pdiparams` beside it if there are weights, as Paddle 3.3 loads them."""
    writer = _Writer()
    try:
        is_trainable = program.body.notes.get("model", EMPTY).get("is_trainable", True)
        header = {"magic": "pir", "trainable": is_trainable, "version": _VERSION}
        text = orjson.dumps({"base_code": header, "program": {"regions": [writer.region((), _module_ops(program))]}})
    except _FAULTS as error:
        raise UnsupportedError(
            f"A saved Paddle model cannot hold this program's attributes or regions: {error}"
        ) from None
    with replacing(path) as stream:
        stream.write(text)
        if writer.parameters:
            write_parameters(writer.parameters, Path(path).with_suffix(".pdiparams"))
