"""From a program to a `.pt2` file that `torch.export.load` takes."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, BinaryIO

import numpy as np
import orjson

from reprokit.dialects.torch import schema, sizes
from reprokit.dialects.torch.archive import CONSTANTS, WEIGHTS, write_package
from reprokit.dialects.torch.arguments import MODULES, items_of
from reprokit.dialects.torch.call_structure import flat_call, flat_tuple, is_plain_tree, spec_text
from reprokit.dialects.torch.layouts import Layout, dense_layout
from reprokit.dialects.torch.naming import Names, is_module_path, stem_for
from reprokit.dialects.torch.origin import MUTATED, noted
from reprokit.dialects.torch.placement import as_module
from reprokit.dialects.torch.statements import Graph, Module, Statement, Variable, Weight
from reprokit.errors import UnsupportedError
from reprokit.ir.graph import EMPTY
from reprokit.ir.program import Program
from reprokit.ir.tensors import tensor_bytes, tensor_digest
from reprokit.ir.types import TensorType

CONVENTION = "reprokit"
"""The key in the graph's metadata under which our adapter finds the calling convention."""
_MODULE_STACK = re.compile(r"[\w.@\[\]']*,[\w.]*,[\w.<>]+(?:;[\w.@\[\]']*,[\w.]*,[\w.<>]+)*", re.ASCII)
_FIRST_FRESH_SYMBOL = 1_000_000
_DEFAULT_HINT = 2
"""Torch takes sizes of 0 and 1 to be fixed."""


class _Sizes:
    """Spells extents. Those whose symbols a cut has made meaningless get new ones."""

    def __init__(self, program: Program, is_trusted: bool) -> None:
        self._hints, self._ranges, self._is_trusted = noted(program, "hints"), noted(program, "ranges"), is_trusted
        self._renamed: dict[str | None, str] = {}
        self._numbers = count(_FIRST_FRESH_SYMBOL)
        self._used: set[str] = set()

    def name(self, extent: Any, is_free: bool) -> int | str:
        """With `is_free`, an extent with no name may differ from all others."""
        if type(extent) is int:
            return extent
        if not sizes.is_plain(extent) or (sizes.is_data_dependent(extent) and not self._is_trusted):
            key = extent if isinstance(extent, str) else None
            if key not in self._renamed or (key is None and is_free):
                self._renamed[key] = f"s{next(self._numbers)}"
            extent = self._renamed[key]
        self._used.add(extent)
        return extent

    def hint(self, name: int | str) -> int | None:
        hint = name if isinstance(name, int) else self._hints.get(name)
        return hint if type(hint) is int else None if sizes.is_data_dependent(str(name)) else _DEFAULT_HINT

    def product(self, factors: Sequence[int | str]) -> dict[str, Any]:
        hints = list(map(self.hint, factors))
        hint = None if None in hints else math.prod(hints)  # type: ignore[arg-type]
        if all(isinstance(factor, int) for factor in factors):
            return {"as_int": hint}
        return sizes.expression(f"Mul({', '.join(map(str, factors))})" if factors[1:] else str(factors[0]), hint)

    def ranges(self) -> dict[str, Any]:
        found = {}
        for name in sorted(own for own in self._used if own.isalnum()):
            match self._ranges.get(name) if self._is_trusted else None:
                case (int() | None as least, int() | None as most):
                    found[name] = {"min_val": least, "max_val": most}
                case _:
                    found[name] = {"min_val": 0, "max_val": None}
        return found


class _GraphWriter:
    def __init__(self, extents: _Sizes, keeps_names: bool) -> None:
        self._sizes, self._keeps_names = extents, keeps_names
        self._names, self.names_of = Names(), dict[Variable, str]()
        self._tables: dict[str, dict[str, Any]] = {
            f"{table}_values": {} for table in ("tensor", "sym_int", "sym_bool", "sym_float", "custom_obj")
        }

    def new_name(self, wanted: str, stem: str) -> str:
        return self._names.new(wanted if self._keeps_names else "", stem)

    def meta(self, variable: Variable, is_input: bool = False) -> dict[str, Any]:
        """After a cut, inner values are declared contiguous. Torch works out their strides when it runs the graph."""
        if not isinstance(variable.type, TensorType):
            raise UnsupportedError(f"The value {variable.name!r} is a {variable.type}, and PyTorch needs a tensor.")
        shape, layout = [self._sizes.name(x, is_input) for x in variable.type.shape or ()], variable.layout
        order = layout.order if layout is not None and len(layout.shape) == len(shape) else list(range(len(shape)))
        inner = [[shape[axis] or 1 for axis in order[order.index(own) + 1 :]] for own in range(len(shape))]
        fitting = shape if layout is None or layout.is_dense else list(map(self._sizes.hint, shape))
        is_exact = layout is not None and list(layout.shape) == fitting
        return {
            "dtype": schema.code_of(variable.type.dtype),
            "sizes": [self._sizes.product([extent]) for extent in shape],
            "requires_grad": False,
            "device": schema.CPU,
            "strides": list(map(self._sizes.product, [[x] for x in layout.strides] if layout and is_exact else inner)),
            "storage_offset": {"as_int": layout.offset if layout else 0},
            "layout": schema.STRIDED,
        }

    def declare(self, variable: Variable, stem: str, is_input: bool = False) -> None:
        name = self.names_of[variable] = self.names_of.get(variable) or self.new_name(variable.name, stem)
        size = variable.size
        if not variable.scalar:
            self._tables["tensor_values"][name] = self.meta(variable, is_input)
        elif variable.scalar == "int":
            self._tables["sym_int_values"][name] = self._sizes.product([self._sizes.name(size, is_input)])
        elif sizes.is_plain(size):
            self._tables[f"sym_{variable.scalar}_values"][name] = sizes.expression(
                str(self._sizes.name(size, False)), None
            )
        else:
            self._tables[f"sym_{variable.scalar}_values"][name] = schema.literal_to(
                "", variable.scalar == "bool" or 1.0
            )

    def reference(self, variable: Variable) -> dict[str, Any]:
        name = self.names_of[variable]
        return {f"as_sym_{variable.scalar}": {"as_name": name}} if variable.scalar else {"as_tensor": {"name": name}}

    def _argument(self, name: str, argument: Any, is_tensor_list: bool = False) -> dict[str, Any]:
        if isinstance(argument, Variable):
            return self.reference(argument)
        if not isinstance(argument, list) or not (is_tensor_list or None in argument or items_of(Variable, argument)):
            return schema.literal_to(name, argument)
        items = [schema.only_entry(self._argument("", item)) for item in argument]
        tags = {tag.removeprefix("sym_") for tag, _ in items}
        if tags <= {"tensor"}:
            return {"as_tensors": [content for _, content in items]}
        if tags <= {"tensor", "none"}:
            return {"as_optional_tensors": [{f"as_{tag}": content} for tag, content in items]}
        if len(tags) > 1:
            raise UnsupportedError(f"A .pt2 file cannot hold a list that mixes {' and '.join(sorted(tags))} values.")
        return {f"as_sym_{tags.pop()}s": [x if tag.startswith("sym_") else {f"as_{tag}": x} for tag, x in items]}

    def _input(self, statement: Statement, position: int, name: str) -> dict[str, Any]:
        argument, is_higher_order = statement.arguments[name], statement.kind.startswith(schema.HIGHER_ORDER)
        if isinstance(argument, Graph):
            inner = _GraphWriter(self._sizes, self._keeps_names)
            for variable in argument.inputs:
                inner.declare(variable, "argument")
            graph = inner.graph(argument, list(map(inner.reference, argument.inputs)))
            graph["is_single_tensor_return"] = statement.kind == schema.WHILE_LOOP and not position
            union = {"as_graph": {"name": self.new_name("", "subgraph"), "graph": graph}}
        else:
            union = self._argument(name, argument, statement.kind in schema.CONTROL_FLOW)
        if not (name.isascii() and name.isidentifier()) and not (is_higher_order and name.isdecimal()):
            raise UnsupportedError(f"{statement.kind} has an argument with the name {name!r}.")
        kind = schema.POSITIONAL_KIND if position < statement.positional else None
        return {"name": "" if name.isdecimal() else name, "arg": union, "kind": kind}

    def _node(self, statement: Statement) -> dict[str, Any]:
        target, stem, results = schema.target_of(statement.kind), stem_for(statement.kind), statement.returns
        inputs = [self._input(statement, *entry) for entry in enumerate(statement.arguments)]
        for variable in items_of(Variable, results):
            self.declare(variable, stem)
        is_higher_order = target.startswith(schema.HIGHER_ORDER)
        is_single = len(results) == 1 and isinstance(results[0], Variable) and statement.kind not in schema.CONTROL_FLOW
        label, notes = (statement.origin.label, statement.origin.notes) if statement.origin else ("", EMPTY)
        modules = notes.get(MODULES) if self._keeps_names else None
        return {
            "target": target,
            "inputs": inputs,
            "outputs": [self._argument("", result, True) for result in results],
            "metadata": {"nn_module_stack": modules} if _MODULE_STACK.fullmatch(str(modules)) else {},
            "is_hop_single_tensor_return": is_single if is_higher_order else None,
            "name": self.names_of[results[0]] if is_single else self.new_name(label.rpartition("/")[2], stem),  # type: ignore[index]
        }

    def graph(self, graph: Graph, inputs: list[Any]) -> dict[str, Any]:
        nodes = list(map(self._node, graph.statements))
        outputs = list(map(self.reference, graph.outputs))
        return {"inputs": inputs, "outputs": outputs, "nodes": nodes, "is_single_tensor_return": False, **self._tables}


def _stored(weight: Weight) -> tuple[np.ndarray, Layout | None]:
    """The array in the order of its storage. A weight keeps the order of its strides, but no gaps or overlaps."""
    array, layout = weight.array, weight.variable.layout
    if layout is None or len(layout.shape) != array.ndim:
        return array, None
    return array.transpose(layout.order), dense_layout(array.shape, layout.order)


class _ProgramWriter:
    def __init__(self, program: Program, keeps_names: bool) -> None:
        self._program, self._keeps_names = program, keeps_names
        self._module: Module = as_module(program)
        self._sizes = _Sizes(program, self._module.is_as_exported)
        self._graph = _GraphWriter(self._sizes, keeps_names)
        self.configs: dict[str, dict[str, Any]] = {WEIGHTS: {}, CONSTANTS: {}}
        self.storages: dict[str, memoryview] = {}
        self._tied: dict[tuple[str, str, bytes, Any], str] = {}
        self._paths: list[str] = []

    def _path_for(self, weight: Weight) -> str:
        """Each becomes an attribute of a module, so none may lie inside another or be a method's name."""
        label, taken = weight.origin.label, self.configs[WEIGHTS].keys() | self.configs[CONSTANTS].keys()
        if self._keeps_names and is_module_path(label) and label not in taken:
            return label
        return next(name for number in count(len(taken)) if (name := f"weight_{number}") not in taken)

    def _weight(self, weight: Weight) -> dict[str, Any]:
        """Stores it, and returns its entry in the signature."""
        variable, path, is_changed = weight.variable, self._path_for(weight), weight.variable.storage.is_written
        role = weight.origin.notes.get("role", "buffer")
        role = role if role in ("parameter", "transient_buffer", "tensor_constant") and not is_changed else "buffer"
        group = WEIGHTS if role in ("parameter", "buffer") else CONSTANTS
        array, variable.layout = _stored(weight)
        variable.type = TensorType(getattr(variable.type, "dtype", variable.type), weight.array.shape)
        file = f"{'weight' if group == WEIGHTS else 'tensor'}_{len(self.storages)}"
        if self._keeps_names and not is_changed and (storage := weight.origin.notes.get("storage")):
            file = self._tied.setdefault((group, str(storage), tensor_digest(weight.array), variable.layout), file)
        self.storages.setdefault(f"{group}/{file}", tensor_bytes(array))
        self._graph.declare(variable, "weight")
        meta = self._graph.meta(variable)
        self.configs[group][path] = {
            "path_name": file,
            "is_param": role == "parameter",
            "use_pickle": False,
            "tensor_meta": meta,
        }
        self._paths.append(path)
        argument = {"name": self._graph.names_of[variable]}
        if role.endswith("buffer"):
            return {"buffer": {"arg": argument, "buffer_name": path, "persistent": role == "buffer"}}
        return {role: {"arg": argument, f"{role}_name": path}}

    def _call(self) -> Mapping[str, Any]:
        """How the module was called, if that still fits the program."""
        call, names = noted(self._program, "call"), self._program.output_names
        constants = [call.get(part) for part in ("constant_inputs", "constant_outputs")]
        returned = tuple(name for name in names if not name.endswith(MUTATED))
        if not (self._keeps_names and self._module.is_as_exported and call.get("returned") == returned):
            return EMPTY
        if not all(isinstance(own, tuple) and all(map(_is_constant_entry, own)) for own in constants):
            return EMPTY
        counts = (
            len(self._program.input_names) + len(call["constant_inputs"]),
            len(returned) + len(call["constant_outputs"]),
        )
        return call if all(map(is_plain_tree, (call.get("inputs"), call.get("outputs")), counts)) else EMPTY

    def document(self) -> dict[str, Any]:
        module, writer, call = self._module, self._graph, self._call()
        for variable in module.graph.inputs:
            writer.declare(variable, "argument", is_input=True)
        inputs: list[tuple[Any, Any]] = [
            (writer.reference(x), {"user_input": {"arg": writer.reference(x)}}) for x in module.graph.inputs
        ]
        for position, name, literal in call.get("constant_inputs", ()):
            union = schema.literal_to("", literal)
            inputs.insert(
                position, (union, {"constant_input": {"name": writer.new_name(name, "constant"), "value": union}})
            )
        specs = list(map(self._weight, module.weights))
        for name, variable in zip(self._program.output_names, module.graph.outputs, strict=True):
            if variable not in writer.names_of and schema.is_identifier(name):
                writer.names_of[variable] = writer.new_name(name, "output")
        references = [*(writer.reference(weight.variable) for weight in module.weights), *(x for x, _ in inputs)]
        graph = writer.graph(module.graph, references)
        if call:
            del graph["outputs"][len(call["returned"]) :]
        for position, _, literal in call.get("constant_outputs", ()):
            graph["outputs"].insert(position, schema.literal_to("", literal))
        names = call.get("names")
        signature: dict[str, Any] = {
            "inputs": [],
            "outputs": [],
            "in_spec": spec_text(call["inputs"] if call else flat_call(len(inputs))),
            "out_spec": spec_text(call["outputs"] if call else flat_tuple(len(graph["outputs"]))),
            "forward_arg_names": names if isinstance(names, tuple) and all(map(schema.is_identifier, names)) else None,
        }
        return {
            "graph_module": {
                "graph": graph,
                "signature": {
                    "input_specs": [*specs, *(spec for _, spec in inputs)],
                    "output_specs": [{"user_output": {"arg": output}} for output in graph["outputs"]],
                },
                "module_call_graph": [{"fqn": "", "signature": signature}],
                "metadata": {CONVENTION: orjson.dumps(module.calling_convention(self._paths)).decode()},
                "treespec_namedtuple_fields": {},
            },
            "opset_version": {"aten": schema.OPSET},
            "range_constraints": self._sizes.ranges(),
            "schema_version": schema.VERSION,
            "verifiers": ["TRAINING"],
            "guards_code": [],
        }


def _is_constant_entry(entry: Any) -> bool:
    return isinstance(entry, tuple) and len(entry) == 3 and type(entry[0]) is int


def write_program(program: Program, stream: BinaryIO, keeps_names: bool) -> None:
    """With `keeps_names` it is called as the exported module was. Without, it takes and gives flat tuples, with
    every output of the program, and holds none of the program's names."""
    writer = _ProgramWriter(program, keeps_names)
    try:
        write_package(stream, writer.document(), writer.configs, writer.storages)
    except orjson.JSONEncodeError as error:
        raise UnsupportedError(f"The program cannot be written as a .pt2 file: {error}.") from None
