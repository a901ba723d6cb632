"""From a program to an ONNX model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from reprokit.dialects.onnx import nodes
from reprokit.dialects.onnx.encodings import TensorWriter
from reprokit.dialects.onnx.from_core import as_onnx_program
from reprokit.dialects.onnx.listings import (
    ATTRIBUTE_NOTES,
    ATTRIBUTE_ORDER,
    FILE_POSITION,
    LISTED,
    REUSED_NAMES,
    in_listed_order,
    listed_outputs,
    lists_initializers_as_inputs,
    names_in,
)
from reprokit.dialects.onnx.notes import Notes, write_notes, write_opsets, write_type_notes
from reprokit.dialects.onnx.protos import ATTRIBUTE_FIELDS, LIST_FIELDS, onnx, write_text
from reprokit.errors import ProgramError, ReprokitError, UnsupportedError
from reprokit.files import PathLike, replacing
from reprokit.ir.attributes import kind_of
from reprokit.ir.context import EmptyList
from reprokit.ir.graph import ATTRIBUTE_DOCS, EMPTY, Op, Region, Value
from reprokit.ir.program import Program
from reprokit.ir.types import UnknownType
from reprokit.ops.lowering import DEFINITION

LARGEST_INLINE_BYTES = 2**31 - 2**27
"""A protobuf message ends at 2 GiB."""
_PLAIN_KINDS = ("float32", "int", "string")
_KINDS = {"bool": "int", "float64": "float32", "bytes": "string"}


def tensor_bytes_in(program: Program) -> int:
    return sum(array.nbytes for array in program.columns.table.tensors)


def write_model(program: Program, path: PathLike, largest_inline: int = LARGEST_INLINE_BYTES) -> None:
    """Weights that were external, or that are too large for the model, go into `NAME.onnx.data`."""
    tensors = TensorWriter(allows_external=True, is_large=tensor_bytes_in(program) > largest_inline)
    with _refusing_malformed_programs(), replacing(path) as stream:
        model = _model_of(program, tensors)
        tensors.write_data_files(Path(f"{path}.data"))
        stream.write(model.SerializeToString())


def to_model(program: Program) -> Any:
    """A model with all its tensors inside it, as `onnx.load` would give for the file of `write_model`."""
    with _refusing_malformed_programs():
        return _model_of(program, TensorWriter())


@contextmanager
def _refusing_malformed_programs() -> Iterator[None]:
    try:
        yield
    except ReprokitError:
        raise
    except RecursionError:
        raise UnsupportedError("ONNX cannot hold regions that are nested this deeply.") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        # A file may hold any attributes and notes, and loading it checks only those of the ops that we define.
        raise ProgramError(f"The program is not well formed, so it cannot be written as ONNX: {error!r}") from error


def _model_of(program: Program, tensors: TensorWriter) -> Any:
    program = as_onnx_program(program)
    for name, result in zip(program.output_names, program.body.results, strict=True):
        if any(argument.name == name and argument is not result for argument in program.body.arguments):
            raise UnsupportedError(
                f"ONNX cannot have an input and another value both named {name!r}. Rename the output."
            )
    model, notes = onnx.ModelProto(), program.body.notes.get("model", EMPTY)
    write_opsets(model, program.attributes[nodes.OPSETS], notes)
    write_notes(model, notes)
    if not model.ir_version and not notes.get("lacks_ir_version"):
        model.ir_version = max(onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True), 8)
        model.producer_name = "reprokit"
    _Writer(tensors, lists_initializers_as_inputs(model)).graph(model.graph, program.body, program)
    functions = {nodes.function_name(f.kind, f.overload): f for f in program.attributes.get(nodes.FUNCTIONS, ())}
    for _, function, hidden in in_listed_order(functions, notes.get("functions", ())):
        _Writer(tensors).function(model.functions.add(), hidden or function)
    return model


def _write_texts(message: Any, **texts: str | None) -> None:
    for field, text in texts.items():
        if text:
            write_text(message, field, text)


def _kind_of(item: Any) -> str:
    return "graph" if isinstance(item, nodes.Subgraph) else _KINDS.get(kind_of(item), kind_of(item))


def _plain_items(kind: str, items: Sequence[Any]) -> Sequence[Any]:
    """As protobuf takes them."""
    if kind == "string":
        return [item.encode() if isinstance(item, str) else item for item in items]
    return list(map(int, items)) if kind == "int" else items


def _attribute_field(name: str, value: Any) -> tuple[str, str, str]:
    """ONNX's name for the attribute's type, the field that holds it, and our kind for its items."""
    is_list = isinstance(value, tuple)
    items = value if is_list else (value,)
    # A forest's lists have millions of items, so one item of each class is looked at.
    kinds = set(map(_kind_of, dict(zip(map(type, items), items, strict=True)).values()))
    if not items:
        kinds = {_KINDS.get(value.element_kind, value.element_kind) if isinstance(value, EmptyList) else "int"}
    for code, (field, kind) in (LIST_FIELDS if is_list else ATTRIBUTE_FIELDS).items():
        if kinds == {kind} and (kind != "node" or all(isinstance(item, nodes.SparseTensor) for item in items)):
            return code, field, kind
    raise UnsupportedError(f"ONNX has no attributes of the kind of {name!r}, which is {kind_of(value)}.")


def _is_initializer(op: Op) -> bool:
    return op.kind == "core.constant" or bool(op.notes.get("initializer"))


def _node_slots(message: Any, ops: Sequence[Op]) -> Iterator[Any]:
    """An empty node for each op. Those from a file with unsorted nodes get their old order among themselves."""
    slots = [message.node.add() for _ in ops]
    placed = [position for position, op in enumerate(ops) if FILE_POSITION in op.notes]
    moved = dict(zip(sorted(placed, key=lambda position: ops[position].notes[FILE_POSITION]), placed, strict=True))
    return (slots[moved.get(position, position)] for position in range(len(ops)))


def _listing(region: Region, field: str) -> Any:
    return region.notes.get(LISTED, EMPTY).get(field, ())


class _Writer:
    """Writes one graph with its subgraphs, or one function."""

    def __init__(self, tensors: TensorWriter, lists_initializers: bool = False) -> None:
        self._tensors, self._lists_initializers = tensors, lists_initializers
        self._names: dict[Value | None, str] = {None: ""}
        self._taken: set[str] = set()
        self._reserved: set[str] = set()
        """Names that only the graph's outputs may have. A subgraph may use one until that output is defined."""

    def _define(self, value: Value, wanted: str = "") -> str:
        if isinstance(value.type, nodes.OmittedType):
            return ""
        name = wanted or value.name
        while not wanted and (not name or name in self._taken or name in self._reserved):
            name = f"{name or 'value'}_{len(self._names)}"
        self._taken.add(name)
        return self._names.setdefault(value, name)

    def _nodes(self, message: Any, region: Region, output_names: Sequence[str], is_graph: bool) -> list[str]:
        """Name the region's values, write its nodes, and return the names of its results."""
        for argument in region.arguments:
            self._define(argument)
        wanted: dict[Value, str] = {}
        for result, name in zip(region.results, output_names, strict=False):
            wanted.setdefault(result, name)
        self._reserved = set(output_names)
        slots = _node_slots(message, [op for op in region.ops if not (is_graph and _is_initializer(op))])
        for op in region.ops:
            # A name in a subgraph is free again after it, so the op's own results are named last.
            node = None if is_graph and _is_initializer(op) else self._node(next(slots), op)
            for result in op.results:
                name = self._define(result, wanted.get(result, ""))
                if node is not None:
                    write_text(node, "output", name)
        names = [self._names[result] for result in region.results]
        for position, name in enumerate(output_names):
            if names[position] != name:
                node = message.node.add(op_type="Identity")
                write_text(node, "input", names[position])
                write_text(node, "output", name)
                names[position] = name
        return names

    def _info(
        self, message: Any, region: Region, role: str, name: str, value: Value | None, hidden: Any = None
    ) -> None:
        info = getattr(message, role).add()
        write_text(info, "name", name)
        notes = region.notes.get(role, EMPTY).get(name, EMPTY) if hidden is None else hidden
        write_type_notes(info, None if value is None else value.type, notes)

    def _value_infos(self, message: Any, region: Region, typed: Sequence[Value]) -> None:
        """One for each of `typed` that has a type, and those others that the file had."""
        own = (*region.arguments, *(result for op in region.ops for result in op.results))
        by_name = {self._names.get(value): value for value in own}
        infos: dict[str, Value | None] = {
            self._names[value]: value
            for value in typed
            if value in self._names and not isinstance(value.type, UnknownType)
        }
        described, listing = region.notes.get("value_info", EMPTY), _listing(region, "value_info")
        for name in (*names_in(listing), *described):
            if name in by_name or described.get(name, EMPTY).get("has_type"):
                infos.setdefault(name, by_name.get(name))
        for name, value, hidden in in_listed_order(infos, listing):
            self._info(message, region, "value_info", name, value, hidden)

    def _initializers(self, message: Any, region: Region, defaults: Mapping[str, np.ndarray]) -> None:
        dense: dict[str, tuple[Any, Notes]] = {}
        sparse: dict[str, tuple[Any, Notes]] = {}
        for op in filter(_is_initializer, region.ops):
            stored, attribute = (dense, "value") if op.kind == "core.constant" else (sparse, "sparse_value")
            stored[self._names[op.results[0]]] = op.attributes[attribute], op.notes
        for name, array in sorted(defaults.items()):
            notes = region.notes.get(nodes.TENSOR_NOTES, EMPTY).get(name, EMPTY)
            if "sparse_at" in notes and (tensor := nodes.sparse_at(array, notes["sparse_at"])):
                sparse[name] = tensor, notes
            else:
                dense[name] = array, notes
        for name, entry, hidden in in_listed_order(dense, _listing(region, "initializer")):
            write_text(initializer := message.initializer.add(), "name", name)
            self._tensors.write(initializer, *(hidden or entry))
        for name, entry, hidden in in_listed_order(sparse, _listing(region, "sparse_initializer")):
            self._sparse(initializer := message.sparse_initializer.add(), *(hidden or entry))
            write_text(initializer.values, "name", name)

    def _inputs(self, message: Any, region: Region) -> None:
        arguments = {self._names[value]: value for value in region.arguments}
        constants = {self._names[op.results[0]]: op for op in region.ops if _is_initializer(op)}
        names = region.notes.get(LISTED, EMPTY).get("input")
        if names is None or [name for name in names_in(names) if name not in constants] != list(arguments):
            dense = [name for name, op in constants.items() if op.kind == "core.constant"]
            names = [*arguments, *(dense if self._lists_initializers else ())]
        for name in names_in(names):
            self._info(message, region, "input", name, arguments.get(name) or constants[name].results[0])

    def _outputs(self, message: Any, region: Region, values: Mapping[str, Value], names: Sequence[str]) -> None:
        listing = _listing(region, "output")
        for entry in listing if names_in(listing) == names else names:
            name, hidden = (entry, None) if isinstance(entry, str) else entry
            self._info(message, region, "output", name, values[name], hidden)

    def graph(self, message: Any, region: Region, program: Program | None = None) -> None:
        """`program` is given for the main graph."""
        outer = self._taken, self._reserved
        self._taken, self._reserved = self._taken - self._reusable_names(region), set()
        write_notes(message, region.notes)
        if not message.name and not region.notes.get("lacks_name"):
            message.name = "graph"
        names = self._nodes(message, region, program.output_names if program else (), is_graph=True)
        outputs = set(region.results)
        made = [value for op in region.ops if not _is_initializer(op) for value in op.results if value not in outputs]
        self._value_infos(message, region, made)
        self._initializers(message, region, program.defaults if program else EMPTY)
        self._inputs(message, region)
        values = dict(zip(names, region.results, strict=True))
        self._outputs(message, region, values, listed_outputs(program) if program else names)
        self._taken, self._reserved = outer

    def _reusable_names(self, region: Region) -> set[str]:
        """The outer names that the file used again in this subgraph, unless it now needs the outer value."""
        if REUSED_NAMES not in region.notes:
            return set()
        captured = Op("", (), (), regions=(region,)).captures()
        return set(region.notes[REUSED_NAMES]) - {self._names[value] for value in captured}

    def function(self, message: Any, function: nodes.Function) -> None:
        body = function.body.body
        domain, op_type = nodes.split_kind(function.kind)
        _write_texts(message, domain=domain, name=op_type, overload=function.overload)
        write_notes(message, body.notes)
        write_opsets(message, function.body.attributes[nodes.OPSETS], body.notes)
        self._attributes(message.attribute_proto, function.defaults, body.notes, ())
        outputs = self._nodes(message, body, function.body.output_names, is_graph=False)
        inputs = [self._names[argument] for argument in body.arguments]
        for field, names in (("attribute", function.attribute_names), ("input", inputs), ("output", outputs)):
            for name in names:
                write_text(message, field, name)
        self._value_infos(message, body, [*body.arguments, *(result for op in body.ops for result in op.results)])

    def _node(self, message: Any, op: Op) -> Any:
        is_constant = op.kind == "core.constant"
        domain, op_type = nodes.split_kind("onnx.Constant" if is_constant else op.kind)
        _write_texts(message, op_type=op_type, domain=domain, name=op.label, overload=op.attributes.get(nodes.OVERLOAD))
        for operand in op.operands:
            write_text(message, "input", self._names[operand])
        # The notes of a core constant are those of its tensor.
        notes = {ATTRIBUTE_NOTES: {"value": {"items": [op.notes]}}} if is_constant else op.notes
        write_notes(message, notes)
        attributes = {name: value for name, value in op.attributes.items() if name not in (DEFINITION, nodes.OVERLOAD)}
        self._attributes(message.attribute, attributes, notes, op.regions)
        return message

    def _attributes(self, listed: Any, attributes: Mapping[str, Any], owner: Notes, regions: Sequence[Region]) -> None:
        """`owner` has the notes of the node or the function."""
        for name, value, hidden in in_listed_order(attributes, owner.get(ATTRIBUTE_ORDER, ())):
            notes = dict(owner.get(ATTRIBUTE_NOTES, EMPTY).get(name, EMPTY))
            if doc := owner.get(ATTRIBUTE_DOCS, EMPTY).get(name):
                notes["doc"] = doc
            if name in owner.get(nodes.TENSOR_NOTES, EMPTY):
                notes["items"] = [owner[nodes.TENSOR_NOTES][name]]
            write_text(message := listed.add(), "name", name)
            value, notes = hidden or (value, notes)
            self._attribute(message, name, value, notes, regions)

    def _sparse(self, message: Any, tensor: nodes.SparseTensor, notes: Notes) -> None:
        self._tensors.write(message.values, tensor.values, notes.get("values", EMPTY))
        self._tensors.write(message.indices, tensor.indices, notes.get("indices", EMPTY))
        message.dims.extend(tensor.shape)

    def _attribute(self, message: Any, name: str, value: Any, notes: Notes, regions: Sequence[Region]) -> None:
        write_notes(message, notes)
        if isinstance(value, nodes.AttributeReference):
            write_text(message, "ref_attr_name", value.name)
            message.type = value.type
        else:
            code, field, kind = _attribute_field(name, value)
            message.type = getattr(onnx.AttributeProto, code)
            message.ClearField(field)
            is_list, item_notes = isinstance(value, tuple), dict(enumerate(notes.get("items", ())))
            if kind not in _PLAIN_KINDS:
                for position, item in enumerate(value if is_list else (value,)):
                    self._item(message, field, kind, item, item_notes.get(position, EMPTY), regions)
            elif is_list:
                getattr(message, field).extend(_plain_items(kind, value))
            else:
                setattr(message, field, *_plain_items(kind, (value,)))
            # Writers that use proto3 leave a zero out.
            if field in notes.get("absent", ()) and not is_list and not getattr(message, field):
                message.ClearField(field)
        if "type" in notes.get("absent", ()):
            message.ClearField("type")

    def _item(self, message: Any, field: str, kind: str, item: Any, notes: Notes, regions: Sequence[Region]) -> None:
        is_list = not message.DESCRIPTOR.fields_by_name[field].has_presence
        target = getattr(message, field).add() if is_list else getattr(message, field)
        target.SetInParent()
        if kind == "tensor":
            self._tensors.write(target, item, notes)
        elif kind == "graph":
            self.graph(target, regions[item.region])
        elif kind == "node":
            self._sparse(target, item, notes)
        else:
            write_type_notes(info := onnx.ValueInfoProto(), item, notes)
            target.CopyFrom(info.type)
