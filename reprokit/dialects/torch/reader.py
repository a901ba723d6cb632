"""From a `.pt2` file to a program. Its weights become constants, and each tensor that it changes an output."""

import io
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, BinaryIO

from reprokit.dialects.torch import schema
from reprokit.dialects.torch.archive import CONSTANTS, WEIGHTS, Package, parsing
from reprokit.dialects.torch.arguments import Symbolic, make_op
from reprokit.dialects.torch.call_structure import leaf_names, tree_from
from reprokit.dialects.torch.graph_reader import GraphReader, with_strides
from reprokit.dialects.torch.layouts import Layout
from reprokit.dialects.torch.memory import Cell, Memory, entangle
from reprokit.dialects.torch.origin import MUTATED, with_origin
from reprokit.dialects.torch.schema import only_entry
from reprokit.dialects.torch.sizes import is_plain
from reprokit.dialects.torch.tensor_files import leaves, read_tree
from reprokit.errors import FormatError
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.program import Program
from reprokit.ir.types import type_of_array

_WHAT = ".pt2 file"
_ROLES = ("parameter", "buffer", "tensor_constant")


class _ProgramReader:
    def __init__(self, package: Package) -> None:
        self._package, self._module = package, package.document["graph_module"]
        self._memory = Memory()
        self._graph = GraphReader(self._module["graph"], {}, self._memory)
        self._arguments: list[Value] = []
        self._roots: dict[tuple[bool, str], Cell] = {}
        """By whether it is a weight, and its name."""
        self._files: dict[str, list[Cell]] = defaultdict(list)
        self._constant_inputs: list[Any] = []
        self._constant_outputs: list[Any] = []
        self._is_symbolic = False

    def _add_root(self, is_weight: bool, name: str, cell: Cell, layout: Layout | None) -> None:
        cell.value = with_strides(self._memory, cell.value, layout)
        if layout is not None and layout.may_overlap:
            cell.storage.refusal = f"it writes to {name!r}, some of whose elements share memory."
        self._roots[is_weight, name] = cell

    def _read_input(self, reference: Any, role: str, spec: Any) -> None:
        if role in _ROLES:
            self._read_weight(reference, role, spec)
        elif role == "constant_input":
            position = len(self._arguments) + len(self._constant_inputs)
            self._constant_inputs.append((position, spec["name"], self._graph.argument(reference)))
        elif role == "user_input":
            cell = self._graph.declared(reference)
            sizes = getattr(cell.value.type, "shape", ())
            self._is_symbolic |= "as_tensor" not in reference or not all(isinstance(size, int) for size in sizes)
            self._arguments.append(cell.value)
            self._add_root(False, cell.value.name, cell, cell.layout)
        else:
            raise FormatError(f"it has an input of the kind {role!r}, and only tensors and numbers can be read.")

    def _read_weight(self, reference: Any, role: str, spec: Any) -> None:
        name, is_in_state = str(spec[f"{role}_name"]), role == "parameter" or spec.get("persistent")
        weight = self._package.weight(WEIGHTS if is_in_state else CONSTANTS, name)
        cell = self._graph.declared(reference)
        cell.value = Value(type_of_array(weight.array), cell.value.name)
        kind = "transient_buffer" if role == "buffer" and not is_in_state else role
        notes = {"role": kind, "storage": weight.file.rpartition("/")[2]}
        self._memory.ops.append(Op(schema.PARAMETER, (), (cell.value,), {"value": weight.array}, (), name, notes))
        self._files[weight.file].append(cell)
        self._add_root(True, name, cell, weight.layout)

    def _read_outputs(self, names: Iterable[str]) -> list[tuple[str, Cell]]:
        """A functional graph returns the new value of what it changes. Its module copies that in at the end."""
        outputs, updates, remaining = list[tuple[str, Cell]](), [], iter(names)
        for reference, union in zip(
            self._module["graph"]["outputs"], self._module["signature"]["output_specs"], strict=True
        ):
            (role, spec), found = only_entry(union), self._graph.argument(reference)
            cell = found.value if isinstance(found, Symbolic) else found
            if role.endswith("_mutation"):
                name = spec[role.replace("_mutation", "_name")]
                updates.append((self._roots[role != "user_input_mutation", name], cell))
            elif not isinstance(cell, Cell):
                self._constant_outputs.append((len(outputs) + len(self._constant_outputs), "", cell))
                next(remaining, "")
            elif role.startswith("gradient_to_"):
                outputs.append((f"{spec[role.removeprefix('gradient_to_') + '_name']}.grad", cell))
            else:
                (given,) = only_entry(reference)[1].values()
                outputs.append((next(remaining, "") or given, cell))
        for root, cell in updates:
            arguments = {"self": self._memory.read(root), "src": self._memory.read(cell)}
            self._memory.ops.append(op := make_op("aten.copy_.default", arguments, [root.value.type]))
            self._memory.write(root, op.results[0], len(self._memory.ops) - 1)
        return outputs

    def read(self) -> Program:
        specs = self._module["signature"]["input_specs"]
        for reference, union in zip(self._module["graph"]["inputs"], specs, strict=True):
            self._read_input(reference, *only_entry(union))
        for cells in self._files.values():
            entangle(cells)
        self._graph.read_nodes()
        call = next((entry["signature"] for entry in self._module["module_call_graph"] if not entry["fqn"]), None)
        trees = [tree_from(call[part]) for part in ("in_spec", "out_spec")] if call else [None, None]
        outputs = self._read_outputs(leaf_names(trees[1]))
        returned = len(outputs)
        outputs += [(name + MUTATED, cell) for (_, name), cell in self._roots.items() if cell.storage.version]
        results = tuple(self._memory.read(cell) for _, cell in outputs)
        # The caller can see these after the run, so a write that may have reached one is reported too.
        for cell in self._roots.values():
            self._memory.read(cell)
        names = _distinct([name for name, _ in outputs], [value.name for value in self._arguments])
        ranges = self._package.document["range_constraints"].items()
        note = {
            "torch_version": str(self._package.document.get("torch_version", "")),
            "hints": self._graph.hints,
            "ranges": {name: (own["min_val"], own["max_val"]) for name, own in ranges if is_plain(name)},
            "call": {
                "inputs": trees[0],
                "outputs": trees[1],
                "names": call and call.get("forward_arg_names"),
                "returned": names[:returned],
                "constant_inputs": self._constant_inputs,
                "constant_outputs": self._constant_outputs,
            },
        }
        body = Region(tuple(self._arguments), tuple(self._memory.ops), results)
        return with_origin(body, names, {schema.SYMBOLIC_SIZES: True} if self._is_symbolic else {}, note)


def _distinct(names: Iterable[str], reserved: Iterable[str]) -> list[str]:
    taken, found = set(reserved), []
    for name in names:
        while name in taken:
            name += "_"
        taken.add(name)
        found.append(name)
    return found


def read_program(stream: BinaryIO, part: str = "") -> Program:
    with parsing(_WHAT):
        package = Package(stream, part)
        version = package.document["schema_version"]
        if version["major"] != schema.VERSION["major"]:
            raise FormatError(
                f"its schema has the major version {version['major']}, and only {schema.VERSION['major']} can be read."
            )
        return _ProgramReader(package).read()


def read_sample_inputs(stream: BinaryIO, part: str = "") -> dict[str, Any] | None:
    """The inputs that the program was exported with, or None if the file has none."""
    with parsing(_WHAT):
        package = Package(stream, part)
        if not (data := package.sample_inputs()) or (tree := read_tree(io.BytesIO(data))) is None:
            return None
        specs = map(only_entry, package.document["graph_module"]["signature"]["input_specs"])
        given = [(role, spec) for role, spec in specs if role not in _ROLES]
        return {
            only_entry(only_entry(spec["arg"])[1])[1]: leaf
            for (role, spec), (_, leaf) in zip(given, leaves(tree), strict=True)
            if role == "user_input"
        }
