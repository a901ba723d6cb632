"""From a program to an ONNX model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from reprokit.dialects.onnx import nodes
from reprokit.dialects.onnx.from_core import as_onnx_program
from reprokit.dialects.onnx.protos import onnx, stored_bytes, write_notes, write_tensor, write_text, write_type
from reprokit.dialects.onnx.reader import ATTRIBUTE_FIELDS, LIST_FIELDS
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
_LEAST_EXTERNAL_BYTES, _EXTERNAL_ALIGNMENT = 1024, 4096
_KINDS = {"bool": "int", "float64": "float32", "bytes": "string"}
StoreTensor = Callable[[Any, np.ndarray], None]


def tensor_bytes_in(program: Program) -> int:
    return sum(array.nbytes for array in program.columns.table.tensors)


def write_model(program: Program, path: PathLike, largest_inline: int = LARGEST_INLINE_BYTES) -> None:
    """Weights too large for the model go in `NAME.onnx.data`, straight from the program's own arrays."""
    with replacing(path) as stream:
        if tensor_bytes_in(program) <= largest_inline:
            stream.write(to_model(program).SerializeToString())
            return
        location = f"{Path(path).name}.data"
        with replacing(Path(path).with_name(location)) as data:
            stream.write(to_model(program, partial(_store_externally, data, location)).SerializeToString())


def _store_externally(data: BinaryIO, location: str, message: Any, array: np.ndarray) -> None:
    is_external = array.nbytes >= _LEAST_EXTERNAL_BYTES and array.dtype != object
    write_tensor(message, array, with_data=not is_external)
    if is_external:
        offset = data.seek(-data.tell() % _EXTERNAL_ALIGNMENT, os.SEEK_CUR)
        length = data.write(stored_bytes(array))
        message.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": location, "offset": offset, "length": length}.items():
            message.external_data.add(key=key, value=str(value))


def to_model(program: Program, store: StoreTensor = write_tensor) -> Any:
    try:
        return _model_of(program, store)
    except ReprokitError:
        raise
    except RecursionError:
        raise UnsupportedError("ONNX cannot hold regions that are nested this deeply.") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        # A file may hold any attributes and notes, and loading it checks only those of the ops that we define.
        raise ProgramError(f"The program is not well formed, so it cannot be written as ONNX: {error!r}") from error


def _model_of(program: Program, store: StoreTensor) -> Any:
    program = as_onnx_program(program)
    for name, result in zip(program.output_names, program.body.results, strict=True):
        if any(argument.name == name and argument is not result for argument in program.body.arguments):
            raise UnsupportedError(
                f"ONNX cannot have an input and another value both named {name!r}. Rename the output."
            )
    model, writer = onnx.ModelProto(), _Writer(store)
    _write_opsets(model, program)
    write_notes(model, program.body.notes.get("model", EMPTY))
    if not model.ir_version:
        model.ir_version = max(onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True), 8)
        model.producer_name = "reprokit"
    writer.graph(model.graph, program.body, program.output_names)
    for name, array in program.defaults.items():
        writer.initializer(model.graph, name, array, program.body.notes.get(nodes.TENSOR_NOTES, EMPTY).get(name, EMPTY))
    for function in program.attributes.get(nodes.FUNCTIONS, ()):
        _Writer(store).function(model.functions.add(), function)
    return model


def _write_opsets(message: Any, program: Program) -> None:
    for domain, version in program.attributes[nodes.OPSETS].items():
        write_text(message.opset_import.add(version=version), "domain", domain)


def _write_texts(message: Any, **texts: str | None) -> None:
    for field, text in texts.items():
        if text:
            write_text(message, field, text)


def _kind_of(item: Any) -> str:
    return "graph" if isinstance(item, nodes.Subgraph) else _KINDS.get(kind_of(item), kind_of(item))


def _attribute_field(name: str, value: Any) -> tuple[str, str, str]:
    """ONNX's name for the attribute's type, the field that holds it, and our kind for its items."""
    is_list = isinstance(value, tuple)
    items = value if is_list else (value,)
    kinds = set(map(_kind_of, items))
    if not items:
        kinds = {_KINDS.get(value.element_kind, value.element_kind) if isinstance(value, EmptyList) else "int"}
    for code, (field, kind) in (LIST_FIELDS if is_list else ATTRIBUTE_FIELDS).items():
        if kinds == {kind} and (kind != "node" or all(isinstance(item, nodes.SparseTensor) for item in items)):
            return code, field, kind
    raise UnsupportedError(f"ONNX has no attributes of the kind of {name!r}, which is {kind_of(value)}.")


class _Writer:
    def __init__(self, store: StoreTensor) -> None:
        self._store = store
        self._names: dict[Value | None, str] = {None: ""}
        self._taken: set[str] = set()
        self._reserved: set[str] = set()
        """The names of outputs. Until one is defined, a subgraph may use it."""

    def _define(self, value: Value, wanted: str = "") -> str:
        if isinstance(value.type, nodes.OmittedType):
            return ""
        name = wanted or value.name
        while not wanted and (not name or name in self._taken or name in self._reserved):
            name = f"{name or 'value'}_{len(self._names)}"
        self._taken.add(name)
        return self._names.setdefault(value, name)

    def initializer(self, graph: Any, name: str, array: np.ndarray, notes: Mapping[str, Any]) -> None:
        message = graph.initializer.add()
        write_text(message, "name", name)
        write_notes(message, notes)
        self._store(message, array)

    def _info(self, infos: Any, name: str, value: Value | None, notes: Mapping[str, Any]) -> None:
        message = infos.add()
        write_text(message, "name", name)
        write_notes(message, notes)
        if value is not None and not notes.get("has_type"):
            write_type(message.type, value.type)

    def _body(self, message: Any, region: Region, output_names: Sequence[str], is_graph: bool) -> list[str]:
        """Write the nodes, and return the names of the results."""
        for argument in region.arguments:
            self._define(argument)
        made = {result for op in region.ops for result in op.results}
        wanted: dict[Value, str] = {}
        for result, name in zip(region.results, output_names, strict=False):
            wanted.setdefault(result, name)
        self._reserved = set(output_names)
        outputs, described = set(region.results), dict(region.notes.get("value_info", EMPTY))
        for op in region.ops:
            is_stored = is_graph and (op.kind == "core.constant" or op.notes.get("initializer"))
            # A name in a subgraph is free again after it, so the op's own results are named last.
            node = None if is_stored else self._node(message.node.add(), op)
            for result in op.results:
                name = self._define(result, wanted.get(result, ""))
                if node is not None:
                    write_text(node, "output", name)
                    if name and result not in outputs and not isinstance(result.type, UnknownType):
                        self._info(message.value_info, name, result, described.pop(name, EMPTY))
                elif op.kind == "core.constant":
                    self.initializer(message, name, op.attributes["value"], op.notes)
                else:
                    self._sparse(message.sparse_initializer.add(), op.attributes["sparse_value"])
                    write_text(message.sparse_initializer[-1].values, "name", name)
        by_name = {self._names.get(value): value for value in (*region.arguments, *made)}
        for name, notes in described.items():
            if name in by_name or notes.get("has_type"):
                self._info(message.value_info, name, by_name.get(name), notes)
        names = [self._names[result] for result in region.results]
        for position, name in enumerate(output_names):
            if names[position] != name:
                node = message.node.add(op_type="Identity")
                write_text(node, "input", names[position])
                write_text(node, "output", name)
                names[position] = name
        return names

    def graph(self, message: Any, region: Region, output_names: Sequence[str] = ()) -> None:
        outer = set(self._taken), self._reserved
        self._reserved = set()
        write_notes(message, region.notes)
        if not message.name:
            message.name = "graph"
        names = self._body(message, region, output_names, is_graph=True)
        input_names = [self._names[argument] for argument in region.arguments]
        for role, values, listed in (("input", region.arguments, input_names), ("output", region.results, names)):
            for value, name in zip(values, listed, strict=True):
                self._info(getattr(message, role), name, value, region.notes.get(role, EMPTY).get(name, EMPTY))
        self._taken, self._reserved = outer

    def function(self, message: Any, function: nodes.Function) -> None:
        body = function.body.body
        domain, op_type = nodes.split_kind(function.kind)
        _write_texts(message, domain=domain, name=op_type, overload=function.overload)
        write_notes(message, body.notes)
        _write_opsets(message, function.body)
        for name, value in function.defaults.items():
            self._attribute(message.attribute_proto.add(), name, value, ())
        outputs = self._body(message, body, function.body.output_names, is_graph=False)
        inputs = [self._names[argument] for argument in body.arguments]
        for field, names in (("attribute", function.attribute_names), ("input", inputs), ("output", outputs)):
            for name in names:
                write_text(message, field, name)
        for value in dict.fromkeys((*body.arguments, *body.results)):
            if not isinstance(value.type, UnknownType):
                self._info(message.value_info, self._names[value], value, EMPTY)

    def _node(self, message: Any, op: Op) -> Any:
        domain, op_type = nodes.split_kind("onnx.Constant" if op.kind == "core.constant" else op.kind)
        _write_texts(message, op_type=op_type, domain=domain, name=op.label, overload=op.attributes.get(nodes.OVERLOAD))
        for operand in op.operands:
            write_text(message, "input", self._names[operand])
        write_notes(message, op.notes)
        for name, value in op.attributes.items():
            if name not in (DEFINITION, nodes.OVERLOAD):
                self._attribute(message.attribute.add(), name, value, op.regions)
                if isinstance(value, np.ndarray):
                    write_notes(message.attribute[-1].t, op.notes.get(nodes.TENSOR_NOTES, EMPTY).get(name, EMPTY))
                if doc := op.notes.get(ATTRIBUTE_DOCS, EMPTY).get(name):
                    write_text(message.attribute[-1], "doc_string", doc)
        return message

    def _sparse(self, message: Any, tensor: nodes.SparseTensor) -> None:
        write_tensor(message.values, tensor.values)
        write_tensor(message.indices, tensor.indices)
        message.dims.extend(tensor.shape)

    def _attribute(self, message: Any, name: str, value: Any, regions: Sequence[Region]) -> None:
        write_text(message, "name", name)
        if isinstance(value, nodes.AttributeReference):
            write_text(message, "ref_attr_name", value.name)
            message.type = value.type
            return
        code, field, kind = _attribute_field(name, value)
        is_list = isinstance(value, tuple)
        message.type = getattr(onnx.AttributeProto, code)
        writers = {
            "tensor": self._store,
            "graph": lambda target, subgraph: self.graph(target, regions[subgraph.region]),
            "node": self._sparse,
            "type": write_type,
        }
        for item in value if is_list else (value,):
            if kind in writers:
                target = getattr(message, field).add() if is_list else getattr(message, field)
                target.SetInParent()
                writers[kind](target, item)
                continue
            plain = item.encode() if isinstance(item, str) else int(item) if kind == "int" else item
            if is_list:
                getattr(message, field).append(plain)
            else:
                setattr(message, field, plain)
