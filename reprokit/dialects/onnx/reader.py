"""From an ONNX model to a program. Every node is kept, whether or not it can run."""

from __future__ import annotations

import graphlib
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from reprokit.dialects.onnx import nodes
from reprokit.dialects.onnx.calls import FunctionKey, function_key, require_bounded_calls
from reprokit.dialects.onnx.protos import onnx, parse, read_notes, read_tensor, read_text, read_type, write_type
from reprokit.dialects.onnx.standard import (
    Types,
    body_for_call,
    function_types,
    has_standard_body,
    inferred_types,
    standard_body,
    subgraphs,
)
from reprokit.errors import FormatError, ProgramError
from reprokit.files import require_size
from reprokit.ir.context import EmptyList, freeze
from reprokit.ir.graph import ATTRIBUTE_DOCS, EMPTY, Op, Region, Value
from reprokit.ir.program import DEFAULTS, Program
from reprokit.ir.registry import find_op
from reprokit.ir.types import UnknownType, type_of_array
from reprokit.limits import require_few_repeats
from reprokit.ops.lowering import DEFINITION

ATTRIBUTE_FIELDS = {
    "FLOAT": ("f", "float32"), "INT": ("i", "int"), "STRING": ("s", "string"), "TENSOR": ("t", "tensor"),
    "GRAPH": ("g", "graph"), "SPARSE_TENSOR": ("sparse_tensor", "node"), "TYPE_PROTO": ("tp", "type"),
}  # fmt: skip
LIST_FIELDS = {f"{name}S": (f"{name.lower()}s", kind) for name, (_, kind) in ATTRIBUTE_FIELDS.items()}
Scope = ChainMap[Any, Value]


def read_model(stream: BinaryIO, path: Path) -> Program:
    return from_model(parse(onnx.ModelProto(), stream), path)


def from_model(model: Any, path: Path | None = None) -> Program:
    if not model.HasField("graph") or not (model.opset_import or 0 < model.ir_version < 3):
        raise FormatError("it is truncated, or is not an ONNX model: it has no graph, or no opset.")
    try:
        return _Reader(model, path).program()
    except ProgramError as error:
        raise FormatError(str(error)) from None
    except RecursionError:
        raise FormatError("its functions are nested too deeply.") from None


def _opsets(message: Any) -> dict[str, int]:
    return {
        "" if entry.domain == "ai.onnx" else read_text(entry.domain): entry.version for entry in message.opset_import
    }


def _used_names(node: Any) -> Iterator[Any]:
    yield from node.input
    for graph in subgraphs(node):
        own = {x.name for x in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in _used_names(inner)] + [x.name for x in graph.output]
        yield from (name for name in used if name not in own)


def _in_order(listed: Sequence[Any]) -> list[tuple[Any, list[Any]]]:
    """Each node with the names it uses. The standard wants them sorted, but runtimes accept any order."""
    pairs = [(node, list(_used_names(node))) for node in listed]
    makers = {name: position for position, node in enumerate(listed) for name in node.output if name}
    needs = {position: [makers[name] for name in used if name in makers] for position, (_, used) in enumerate(pairs)}
    if all(need < position for position, earlier in needs.items() for need in earlier):
        return pairs
    try:
        return [pairs[position] for position in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise FormatError(f"the node {listed[error.args[1][0]].name!r} depends on its own output.") from None


class _Reader:
    def __init__(self, model: Any, path: Path | None) -> None:
        self._model, self._path = model, path
        self._local = {function_key(f.domain, f.name, f.overload): f for f in model.functions}
        if self._local:
            require_bounded_calls(model.graph, self._local)
        self._functions: dict[FunctionKey, nodes.Function] = {}
        self._is_lacking: dict[Program, bool] = {}
        self._tensor_bytes = self._zeros = 0
        self._opsets = _opsets(model) or {"": 1}
        self._types = inferred_types(model.graph, model)

    def program(self) -> Program:
        graph, defaults = self._model.graph, dict[str, np.ndarray]()
        body = self._graph(graph, ChainMap(), defaults)
        attributes: dict[str, Any] = {nodes.OPSETS: self._opsets}
        if defaults:
            attributes[DEFAULTS] = defaults
        if self._local:
            attributes[nodes.FUNCTIONS] = [self._local_function(key) for key in self._local]
        notes = {**body.notes, "model": read_notes(self._model)}
        described = {read_text(x.name): read_notes(x, "name") for x in graph.initializer}
        if kept := {name: described[name] for name in defaults if described.get(name)}:
            notes[nodes.TENSOR_NOTES] = kept
        # Some exporters list an output twice, and runtimes accept that.
        outputs = dict(zip((read_text(output.name) for output in graph.output), body.results, strict=True))
        return Program(body._replace(results=tuple(outputs.values()), notes=notes), list(outputs), attributes)

    def _graph(self, graph: Any, outer: Scope, defaults: dict[str, np.ndarray] | None = None) -> Region:
        stored = {tensor.name: tensor for tensor in graph.initializer}
        sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        # Only the main graph's inputs can be overridden. Old subgraphs list their constants as inputs too.
        inputs = [
            info for info in graph.input if defaults is not None or not (info.name in stored or info.name in sparse)
        ]
        scope = outer.new_child({info.name: Value(read_type(info.type), read_text(info.name)) for info in inputs})
        declared = {info.name: info for info in (*graph.value_info, *graph.output) if info.HasField("type")}
        arguments, ordered, ops = tuple(scope.maps[0].values()), _in_order(graph.node), []
        if len(arguments) < len(inputs):
            raise FormatError(f"the graph {graph.name!r} has two inputs of one name.")
        # In order of first use, so that the order in the file, which means nothing, is not structure.
        for name in dict.fromkeys([*(name for _, used in ordered for name in used), *stored, *sparse]):
            if name not in stored and name not in sparse:
                continue
            if defaults is not None and name in scope.maps[0]:
                defaults[read_text(name)] = self._tensor(stored[name]) if name in stored else self._dense(sparse[name])
            else:
                ops.append(self._constant(stored[name]) if name in stored else self._sparse_constant(sparse[name]))
                (scope[name],) = ops[-1].results
        ops += [self._node(node, scope, declared) for node, _ in ordered]
        results = tuple(_find(scope, info.name, f"the graph {graph.name!r}") for info in graph.output)
        return Region(arguments, tuple(ops), results, read_notes(graph) | _value_notes(graph, scope))

    def _tensor(self, message: Any) -> np.ndarray:
        array = read_tensor(message, self._path)
        # Any number of tensors may name the same external bytes.
        self._tensor_bytes += array.nbytes
        require_size(self._tensor_bytes, "its tensors come to")
        return array

    def _sparse(self, message: Any) -> nodes.SparseTensor:
        return nodes.SparseTensor(self._tensor(message.values), self._tensor(message.indices), tuple(message.dims))

    def _dense(self, message: Any) -> np.ndarray:
        tensor = self._sparse(message)
        self._zeros += abs(math.prod(tensor.shape)) - tensor.values.size
        require_few_repeats(self._zeros)
        return tensor.dense()

    def _constant(self, message: Any) -> Op:
        array = self._tensor(message)
        result = Value(type_of_array(array), read_text(message.name))
        return Op("core.constant", (), (result,), {"value": array}, notes=read_notes(message, "name"))

    def _sparse_constant(self, message: Any) -> Op:
        result = Value(UnknownType(), read_text(message.values.name))
        return Op("onnx.Constant", (), (result,), {"sparse_value": self._sparse(message)}, notes={"initializer": True})

    def _item(self, kind: str, item: Any, scope: Scope, regions: list[Region]) -> Any:
        match kind:
            case "float32":
                return np.float32(item)
            case "string":
                return item.decode() if item.decode(errors="ignore").encode() == item else item
            case "tensor":
                return self._tensor(item)
            case "graph":
                regions.append(self._graph(item, scope))
                return nodes.Subgraph(len(regions) - 1)
            case "node":
                return self._sparse(item)
            case "type":
                return read_type(item)
        return item

    def _attribute(self, message: Any, scope: Scope, regions: list[Region]) -> Any:
        if message.ref_attr_name:
            return nodes.AttributeReference(read_text(message.ref_attr_name), message.type)
        name = onnx.AttributeProto.AttributeType.Name(message.type)
        if name == "UNDEFINED":
            # The first models left the type out.
            present = {field.name for field, _ in message.ListFields()}
            fields = ATTRIBUTE_FIELDS | LIST_FIELDS
            name = next((name for name, (field, _) in fields.items() if field in present), name)
        if name in ATTRIBUTE_FIELDS:
            field, kind = ATTRIBUTE_FIELDS[name]
            return self._item(kind, getattr(message, field), scope, regions)
        if name not in LIST_FIELDS:
            raise FormatError(f"the attribute {message.name!r} has no value.")
        field, kind = LIST_FIELDS[name]
        return tuple(self._item(kind, item, scope, regions) for item in getattr(message, field)) or EmptyList(kind)

    def _node(self, node: Any, scope: Scope, declared: Mapping[Any, Any]) -> Op:
        key = kind, overload = function_key(node.domain, node.op_type, node.overload)
        label = read_text(node.name)
        operands = tuple(_find(scope, name, f"the node {label!r} ({kind})") if name else None for name in node.input)
        regions: list[Region] = []
        listed = sorted(node.attribute, key=lambda attribute: read_text(attribute.name))
        attributes = {read_text(attribute.name): self._attribute(attribute, scope, regions) for attribute in listed}
        if key in self._local:
            attributes[DEFINITION] = self._called_function(node, key, attributes)
        elif find_op(kind) is None and (standard := self._standard_function(node, kind, attributes)):
            attributes[DEFINITION] = standard
        if overload:
            attributes[nodes.OVERLOAD] = overload
        results = tuple(_define(scope, name, declared) for name in node.output)
        return Op(kind, operands, results, attributes or EMPTY, tuple(regions), label, _node_notes(node) or EMPTY)

    def _function_body(self, function: Any, types: Types) -> Program:
        declared = {info.name: info for info in function.value_info}
        arguments = [_declared_value(name, declared) for name in function.input]
        scope: Scope = ChainMap(dict(zip(function.input, arguments, strict=True)))
        outer = self._opsets, self._types
        self._opsets, self._types = self._opsets | _opsets(function), types
        try:
            ops = tuple(self._node(node, scope, declared) for node, _ in _in_order(function.node))
        finally:
            self._opsets, self._types = outer
        results = tuple(_find(scope, name, f"the function {function.name!r}") for name in function.output)
        body = Region(tuple(arguments), ops, results, read_notes(function))
        return Program(body, list(map(read_text, function.output)), {nodes.OPSETS: _opsets(function) or self._opsets})

    def _local_function(self, key: FunctionKey) -> nodes.Function:
        if key not in self._functions:
            function, regions = self._local[key], list[Region]()
            defaults = {read_text(a.name): self._attribute(a, ChainMap(), regions) for a in function.attribute_proto}
            if regions:
                raise FormatError(
                    f"the function {function.name!r} has a graph as an attribute's default, which cannot be kept."
                )
            body = self._function_body(function, function_types(function, (), self._model))
            self._functions[key] = nodes.Function(*key, tuple(map(read_text, function.attribute)), defaults, body)
        return self._functions[key]

    def _lacks_standard_body(self, program: Program) -> bool:
        def lacks(op: Op) -> bool:
            if isinstance(function := op.attributes.get(DEFINITION), nodes.Function):
                return self._lacks_standard_body(function.body)
            if not op.kind.startswith("onnx.") or find_op(op.kind) is not None:
                return False
            domain, op_type = nodes.split_kind(op.kind)
            return has_standard_body(op_type, domain, program.attributes[nodes.OPSETS].get(domain, 1))

        if program not in self._is_lacking:
            self._is_lacking[program] = any(map(lacks, program.walk()))
        return self._is_lacking[program]

    def _called_function(self, node: Any, key: FunctionKey, attributes: dict[str, Any]) -> nodes.Function:
        """The standard's body for an op inside a function can depend on types and attributes that only a call gives."""
        shared = self._local_function(key)
        if not self._lacks_standard_body(shared.body) or any(
            x.ref_attr_name or x.HasField("g") for x in node.attribute
        ):
            return shared
        found = body_for_call(self._local[key], node, self._types, self._model)
        if found is None:
            return shared
        return nodes.Function(*key, (), {}, self._function_body(*found), freeze(attributes))

    def _standard_function(self, node: Any, kind: str, attributes: dict[str, Any]) -> nodes.Function | None:
        """The standard's own definition of an op that has no rule, attached now so that running it needs no onnx."""
        domain = nodes.split_kind(kind)[0]
        found = standard_body(node, domain, self._opsets.get(domain, 1), self._types, self._model)
        if found is None:
            return None
        try:
            body = self._function_body(*found)
        except FormatError:
            # A graph attribute that the standard copies into the body may use values from outside it.
            return None
        return nodes.Function(kind, "", (), {}, body, freeze(attributes))


def _find(scope: Scope, name: Any, user: str) -> Value:
    if name not in scope:
        raise FormatError(f"{user} uses the value {name!r}, which nothing defines.")
    return scope[name]


def _declared_value(name: Any, declared: Mapping[Any, Any]) -> Value:
    return Value(read_type(declared[name].type) if name in declared else UnknownType(), read_text(name))


def _define(scope: Scope, name: Any, declared: Mapping[Any, Any]) -> Value:
    if not name:
        return Value(nodes.OmittedType())
    if name in scope.maps[0]:
        raise FormatError(f"the value {name!r} is defined twice.")
    scope[name] = _declared_value(name, declared)
    return scope[name]


def _node_notes(node: Any) -> dict[str, Any]:
    notes = read_notes(node)
    if docs := {read_text(x.name): read_text(x.doc_string) for x in node.attribute if x.doc_string}:
        notes[ATTRIBUTE_DOCS] = docs
    tensors = {read_text(x.name): read_notes(x.t) for x in node.attribute if x.HasField("t")}
    if any(tensors.values()):
        notes[nodes.TENSOR_NOTES] = tensors
    return notes


def _value_notes(graph: Any, scope: Scope) -> dict[str, Any]:
    """What each input, output and value_info says beyond the type of its value. That includes a differing type."""
    found: dict[str, dict[str, Any]] = {}
    # The writer gives a value_info only to what a node makes and no output names, unless a note asks for one.
    undescribed = {x.name for x in (*graph.input, *graph.output, *graph.initializer)}
    for role in ("input", "output", "value_info"):
        for info in getattr(graph, role):
            plain = onnx.TypeProto()
            if info.name in scope:
                write_type(plain, scope[info.name].type)
            is_known = info.name in (scope.maps[0] if role == "value_info" else scope)
            is_usual = is_known and plain == info.type
            notes = read_notes(info, "type") if is_usual else read_notes(info)
            if notes or (role == "value_info" and info.name in undescribed):
                found.setdefault(role, {})[read_text(info.name)] = notes | ({} if is_usual else {"has_type": True})
    return found
