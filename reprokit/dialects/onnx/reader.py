"""From an ONNX model to a program. Every node is kept, whether or not it can run."""

from __future__ import annotations

import graphlib
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from reprokit.dialects.onnx import nodes
from reprokit.dialects.onnx.calls import FunctionKey, function_key, require_bounded_calls
from reprokit.dialects.onnx.encodings import tensor_notes
from reprokit.dialects.onnx.listings import (
    ATTRIBUTE_NOTES,
    ATTRIBUTE_ORDER,
    FILE_POSITION,
    LISTED,
    REUSED_NAMES,
    listing_of,
    lists_initializers_as_inputs,
)
from reprokit.dialects.onnx.notes import opset_notes, read_notes, read_opsets, read_type_notes
from reprokit.dialects.onnx.protos import ATTRIBUTE_FIELDS, LIST_FIELDS, onnx, parse, read_tensor, read_text, read_type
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
from reprokit.ir.types import AnyType, UnknownType, type_of_array
from reprokit.limits import require_few_repeats
from reprokit.ops.lowering import DEFINITION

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


def _used_names(node: Any) -> Iterator[Any]:
    yield from node.input
    for graph in subgraphs(node):
        own = {x.name for x in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in _used_names(inner)] + [x.name for x in graph.output]
        yield from (name for name in used if name not in own)


class _Node(NamedTuple):
    message: Any
    used_names: list[Any]
    position: int | None = None
    """In the file, if the file's nodes are not sorted."""


def _in_order(listed: Sequence[Any]) -> list[_Node]:
    """Each node after those that it depends on. The standard wants that order, but some runtimes accept any."""
    found = [_Node(node, list(_used_names(node))) for node in listed]
    makers = {name: position for position, node in enumerate(listed) for name in node.output if name}
    needs = {i: [makers[name] for name in node.used_names if name in makers] for i, node in enumerate(found)}
    if all(need < position for position, earlier in needs.items() for need in earlier):
        return found
    try:
        return [found[i]._replace(position=i) for i in graphlib.TopologicalSorter(needs).static_order()]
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
        self._data_files: dict[str, int] = {}
        self._opsets = read_opsets(model) or {"": 1}
        self._types = inferred_types(model.graph, model)

    def program(self) -> Program:
        graph, defaults = self._model.graph, dict[str, np.ndarray]()
        body = self._graph(graph, ChainMap(), defaults)
        attributes: dict[str, Any] = {nodes.OPSETS: self._opsets}
        if defaults:
            attributes[DEFAULTS] = defaults
        if self._local:
            attributes[nodes.FUNCTIONS] = [self._local_function(key) for key in self._local]
        notes = {**body.notes, "model": self._model_notes()}
        # Some exporters list an output twice, and runtimes accept that.
        outputs = dict(zip((read_text(output.name) for output in graph.output), body.results, strict=True))
        return Program(body._replace(results=tuple(outputs.values()), notes=notes), list(outputs), attributes)

    def _model_notes(self) -> dict[str, Any]:
        notes = read_notes(self._model) | opset_notes(self._model, self._opsets)
        if not self._model.ir_version:
            notes["lacks_ir_version"] = True
        if len(self._local) < len(self._model.functions):
            names = [nodes.function_name(*function_key(f.domain, f.name, f.overload)) for f in self._model.functions]
            notes["functions"] = listing_of(self._model.functions, names, self._function)
        return notes

    def _graph(self, graph: Any, outer: Scope, defaults: dict[str, np.ndarray] | None = None) -> Region:
        """`defaults` is given for the main graph, and gets the initializers that are also inputs."""
        stored = {tensor.name: tensor for tensor in graph.initializer}
        sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        # Only the main graph's inputs can be overridden. Old subgraphs list their constants as inputs too.
        inputs = [
            info for info in graph.input if defaults is not None or not (info.name in stored or info.name in sparse)
        ]
        scope = outer.new_child({info.name: Value(read_type(info.type), read_text(info.name)) for info in inputs})
        declared = {info.name: info for info in (*graph.value_info, *graph.output) if info.HasField("type")}
        arguments, ordered, constants = tuple(scope.maps[0].values()), _in_order(graph.node), []
        if len(arguments) < len(inputs):
            raise FormatError(f"the graph {graph.name!r} has two inputs of one name.")
        notes: dict[str, Any] = read_notes(graph) | ({} if graph.name else {"lacks_name": True})
        # Constants go in order of first use, so that models which differ only in the order of initializers are equal.
        for name in dict.fromkeys([*(name for node in ordered for name in node.used_names), *stored, *sparse]):
            if name not in stored and name not in sparse:
                continue
            if defaults is not None and name in scope.maps[0]:
                array, own = self._tensor(stored[name], "name") if name in stored else self._dense(sparse[name])
                defaults[read_text(name)] = array
                if own:
                    notes.setdefault(nodes.TENSOR_NOTES, {})[read_text(name)] = own
            else:
                constants.append(
                    self._constant(stored[name]) if name in stored else self._sparse_constant(sparse[name])
                )
                (scope[name],) = constants[-1].results
        ops = [self._node(node, scope, declared) for node in ordered]
        results = tuple(_find(scope, info.name, f"the graph {graph.name!r}") for info in graph.output)
        if reused := [read_text(name) for name in scope.maps[0] if name in outer]:
            notes[REUSED_NAMES] = reused
        dense = [op.results[0].name for op in constants if op.kind == "core.constant"]
        default_orders = {
            "input": [x.name for x in arguments] + (dense if lists_initializers_as_inputs(self._model) else []),
            "output": list(dict.fromkeys(read_text(info.name) for info in graph.output)),
            "value_info": _typed_names(ops, results),
            "initializer": [*dense, *sorted(defaults or ())],
            "sparse_initializer": [op.results[0].name for op in constants if op.kind != "core.constant"],
        }
        notes |= _value_notes(graph, scope) | self._listings(graph, scope, default_orders)
        return Region(arguments, (*constants, *ops), results, notes)

    def _listings(self, message: Any, scope: Scope, default_orders: Mapping[str, Sequence[str]]) -> dict[str, Any]:
        """The note on those repeated fields that are not in the order in which the writer would put them."""
        hidden_readers: dict[str, Callable[[Any], Any]] = {
            "initializer": lambda tensor: self._tensor(tensor, "name"),
            "sparse_initializer": self._sparse,
        }
        listed = {}
        for field, order in default_orders.items():
            entries = getattr(message, field)
            names = [read_text(x.values.name if field == "sparse_initializer" else x.name) for x in entries]
            if names != order:
                read_hidden = hidden_readers.get(field, lambda info: read_type_notes(info, _type_in(scope, info.name)))
                listed[field] = listing_of(entries, names, read_hidden)
        return {LISTED: listed} if listed else {}

    def _tensor(self, message: Any, *modelled: str) -> tuple[np.ndarray, dict[str, Any]]:
        """The array and its notes."""
        array = read_tensor(message, self._path)
        # Many tensors may refer to the same external bytes, so a file's size does not bound their total.
        self._tensor_bytes += array.nbytes
        require_size(self._tensor_bytes, "its tensors come to")
        return array, tensor_notes(message, array, self._data_files, *modelled)

    def _sparse(self, message: Any) -> tuple[nodes.SparseTensor, dict[str, Any]]:
        (values, value_notes), (indices, index_notes) = self._tensor(message.values), self._tensor(message.indices)
        return nodes.SparseTensor(values, indices, tuple(message.dims)), {"values": value_notes, "indices": index_notes}

    def _dense(self, message: Any) -> tuple[np.ndarray, dict[str, Any]]:
        """A sparse tensor as the default of an input. Its notes keep the indices, so it can be made sparse again."""
        tensor, notes = self._sparse(message)
        self._zeros += abs(math.prod(tensor.shape)) - tensor.values.size
        require_few_repeats(self._zeros)
        return tensor.dense(), notes | {"sparse_at": tensor.indices}

    def _constant(self, message: Any) -> Op:
        array, notes = self._tensor(message, "name")
        result = Value(type_of_array(array), read_text(message.name))
        return Op("core.constant", (), (result,), {"value": array}, notes=notes)

    def _sparse_constant(self, message: Any) -> Op:
        (tensor, notes), result = self._sparse(message), Value(UnknownType(), read_text(message.values.name))
        return Op("onnx.Constant", (), (result,), {"sparse_value": tensor}, notes=notes | {"initializer": True})

    def _item(self, kind: str, item: Any, scope: Scope, regions: list[Region]) -> tuple[Any, dict[str, Any]]:
        """One value of an attribute, and its notes."""
        match kind:
            case "float32":
                return np.float32(item), {}
            case "string":
                return item.decode() if item.decode(errors="ignore").encode() == item else item, {}
            case "tensor":
                return self._tensor(item)
            case "graph":
                regions.append(self._graph(item, scope))
                return nodes.Subgraph(len(regions) - 1), {}
            case "node":
                return self._sparse(item)
            case "type":
                return read_type(item), read_type_notes(onnx.ValueInfoProto(type=item), read_type(item))
        return item, {}

    def _plain_items(self, kind: str, items: list[Any], scope: Scope) -> tuple[Any, ...]:
        """A forest's lists have millions of items, but few distinct ones. Each of those is made, and stored, once."""
        keys = np.array(items, np.float32).view(np.uint32).tolist() if kind == "float32" else items
        made = {key: self._item(kind, item, scope, [])[0] for key, item in dict(zip(keys, items, strict=True)).items()}
        return tuple(map(made.__getitem__, keys))

    def _attribute(self, message: Any, scope: Scope, regions: list[Region]) -> tuple[Any, dict[str, Any]]:
        """The value and its notes."""
        absent = [] if message.HasField("type") else ["type"]
        if message.ref_attr_name:
            value: Any = nodes.AttributeReference(read_text(message.ref_attr_name), message.type)
            return value, read_notes(message) | ({"absent": absent} if absent else {})
        name = onnx.AttributeProto.AttributeType.Name(message.type)
        if name == "UNDEFINED":
            # Models of IR version 1 have no attribute types, so the field that is set decides.
            present, absent = {field.name for field, _ in message.ListFields()}, ["type"]
            fields = ATTRIBUTE_FIELDS | LIST_FIELDS
            name = next((name for name, (field, _) in fields.items() if field in present), name)
        if name in ATTRIBUTE_FIELDS:
            field, kind = ATTRIBUTE_FIELDS[name]
            items = [self._item(kind, getattr(message, field), scope, regions)]
            value, absent = items[0][0], absent if message.HasField(field) else [*absent, field]
        elif name in LIST_FIELDS:
            field, kind = LIST_FIELDS[name]
            if kind in ("int", "float32", "string"):
                items, value = [], self._plain_items(kind, getattr(message, field)[:], scope)
            else:
                items = [self._item(kind, item, scope, regions) for item in getattr(message, field)]
                value = tuple(item for item, _ in items)
            value = value or EmptyList(kind)
        else:
            raise FormatError(f"the attribute {message.name!r} has no value.")
        notes = read_notes(message, field) | ({"absent": absent} if absent else {})
        return value, notes | ({"items": [own for _, own in items]} if any(own for _, own in items) else {})

    def _attributes(
        self, listed: Sequence[Any], scope: Scope, regions: list[Region]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The attributes of a node, or the defaults of a function, and the notes on them for their owner."""
        names = [read_text(message.name) for message in listed]
        # In the order of their names, which is also the order of the op's regions.
        order = sorted(range(len(names)), key=names.__getitem__)
        read = {position: self._attribute(listed[position], scope, regions) for position in order}
        by_name = {names[position]: read[position] for position in order}
        notes: dict[str, Any] = {}
        if names != list(by_name):
            notes[ATTRIBUTE_ORDER] = listing_of(range(len(names)), names, read.get)
        if docs := {name: own.pop("doc") for name, (_, own) in by_name.items() if own.get("doc")}:
            notes[ATTRIBUTE_DOCS] = docs
        if others := {name: own for name, (_, own) in by_name.items() if own}:
            notes[ATTRIBUTE_NOTES] = others
        return {name: value for name, (value, _) in by_name.items()}, notes

    def _node(self, found: _Node, scope: Scope, declared: Mapping[Any, Any]) -> Op:
        node = found.message
        key = kind, overload = function_key(node.domain, node.op_type, node.overload)
        label = read_text(node.name)
        operands = tuple(_find(scope, name, f"the node {label!r} ({kind})") if name else None for name in node.input)
        regions: list[Region] = []
        attributes, notes = self._attributes(node.attribute, scope, regions)
        if key in self._local:
            attributes[DEFINITION] = self._called_function(node, key, attributes)
        elif find_op(kind) is None and (standard := self._standard_function(node, kind, attributes)):
            attributes[DEFINITION] = standard
        if overload:
            attributes[nodes.OVERLOAD] = overload
        results = tuple(_define(scope, name, declared) for name in node.output)
        notes |= read_notes(node) | ({} if found.position is None else {FILE_POSITION: found.position})
        return Op(kind, operands, results, attributes or EMPTY, tuple(regions), label, notes or EMPTY)

    def _function_body(self, function: Any, types: Types, notes: Mapping[str, Any] = EMPTY) -> Program:
        declared = {info.name: info for info in function.value_info}
        arguments = [_declared_value(name, declared) for name in function.input]
        scope: Scope = ChainMap(dict(zip(function.input, arguments, strict=True)))
        outer = self._opsets, self._types
        self._opsets, self._types = self._opsets | read_opsets(function), types
        try:
            ops = tuple(self._node(node, scope, declared) for node in _in_order(function.node))
        finally:
            self._opsets, self._types = outer
        results = tuple(_find(scope, name, f"the function {function.name!r}") for name in function.output)
        opsets = read_opsets(function) or self._opsets
        notes = {**notes, **read_notes(function), **opset_notes(function, opsets)}
        if function.value_info:
            notes |= _value_notes(function, scope) | self._listings(function, scope, {"value_info": []})
        body = Region(tuple(arguments), ops, results, notes)
        return Program(body, list(map(read_text, function.output)), {nodes.OPSETS: opsets})

    def _function(self, function: Any) -> nodes.Function:
        key, regions = function_key(function.domain, function.name, function.overload), list[Region]()
        defaults, notes = self._attributes(function.attribute_proto, ChainMap(), regions)
        if regions:
            raise FormatError(
                f"the function {function.name!r} has a graph as an attribute's default, which cannot be kept."
            )
        body = self._function_body(function, function_types(function, (), self._model), notes)
        return nodes.Function(*key, tuple(map(read_text, function.attribute)), defaults, body)

    def _local_function(self, key: FunctionKey) -> nodes.Function:
        if key not in self._functions:
            self._functions[key] = self._function(self._local[key])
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


def _type_in(scope: Scope, name: Any) -> AnyType | None:
    return scope[name].type if name in scope else None


def _typed_names(ops: Sequence[Op], results: Sequence[Value]) -> list[str]:
    """The values that the writer gives a value_info without being told to."""
    outputs = set(results)
    made = (value for op in ops for value in op.results if value.name and value not in outputs)
    return [value.name for value in made if not isinstance(value.type, UnknownType)]


def _value_notes(message: Any, scope: Scope) -> dict[str, Any]:
    """What each input, output and value_info of a graph or a function says beyond the type of its value."""
    found: dict[str, dict[str, Any]] = {}
    own: Scope = ChainMap(scope.maps[0])
    for role in ("input", "output", "value_info") if isinstance(message, onnx.GraphProto) else ("value_info",):
        for info in {info.name: info for info in getattr(message, role)}.values():
            if notes := read_type_notes(info, _type_in(own if role == "value_info" else scope, info.name)):
                found.setdefault(role, {})[read_text(info.name)] = notes
    return found
