"""From one graph of a `.pt2` file to pure ops."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reprokit.dialects.torch import aliasing, schema
from reprokit.dialects.torch.arguments import (
    COPIES,
    LAYOUTS,
    MODULES,
    POSITIONAL,
    SCALARS,
    SIZES,
    WRITES,
    Symbolic,
    items_of,
    make_op,
    with_attribute,
)
from reprokit.dialects.torch.layouts import Layout, layout_from
from reprokit.dialects.torch.memory import Cell, Memory, Storage, entangle
from reprokit.dialects.torch.schema import only_entry, op_name
from reprokit.dialects.torch.sizes import name_and_hint
from reprokit.errors import FormatError, counted
from reprokit.ir.context import freeze
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.types import DType, TensorType, float64, tensor_type

_GRAD_MODE, _AUTOCAST = (f"{schema.HIGHER_ORDER}wrap_with_{name}" for name in ("set_grad_enabled", "autocast"))
_SOURCE_LINE = re.compile(r'File "(?:[^"\n]*[\\/])?([^"\n]*)", line (\d+)')
_OUTER_WRITE = "it writes to a tensor from outside its branch or loop."
# These take operands of several float types as they are, also under autocast.
_NOT_AUTOCAST = re.compile(r"|to|_to_copy|type_as|\w+_(?:like|as)|new_\w+|_assert\w+|\w+_")


def _dtype_of(value: Value) -> DType:
    assert isinstance(value.type, TensorType) and isinstance(value.type.dtype, DType)
    return value.type.dtype


class GraphReader:
    """A graph that only sets the grad mode or autocast is read into the `Memory` of the graph around it."""

    def __init__(self, graph: Any, hints: dict[str, int], memory: Memory, autocast: DType | None = None) -> None:
        """`hints` collects the value that each symbolic size had at export."""
        self.graph, self.hints, self.memory, self._autocast = graph, hints, memory, autocast
        self.cells: dict[str, Cell] = {}

    def declared(self, reference: Mapping[str, Any]) -> Cell:
        """A new cell for the input or result that `reference` names."""
        tag, content = only_entry(reference)
        if tag == "tensor":
            name, meta = content["name"], self.graph["tensor_values"][content["name"]]
            if meta["layout"] != schema.STRIDED:
                raise FormatError(f"the tensor {name!r} is sparse, and only dense tensors can be read.")
            declared = tensor_type(schema.dtype_from(meta["dtype"]), list(map(self._size, meta["sizes"])))
            cell = Cell(Value(declared, name), layout_from(meta), schema.device_from(meta["device"]))
        elif tag.removeprefix("sym_") in SCALARS:
            name = content["as_name"]
            cell = Cell(Value(tensor_type(SCALARS[tag.removeprefix("sym_")], []), name))
        else:
            raise FormatError(f"it has a value of the kind {tag!r}, and only tensors and numbers can be read.")
        if not isinstance(name, str):
            raise FormatError(f"it has a value whose name is {name!r}.")
        self.cells[name] = cell
        return cell

    def _size(self, size: Any) -> Any:
        name, hint = name_and_hint(size)
        if isinstance(name, str) and type(hint) is int:
            self.hints[name] = hint
        return name

    def scalar_size(self, reference: Mapping[str, Any]) -> Any:
        tag, content = only_entry(reference)
        return self._size(self.graph[f"{tag}_values"][content["as_name"]])

    def _cell(self, name: str) -> Cell:
        if name not in self.cells:
            raise FormatError(f"it uses the value {name!r} before anything defines it.")
        return self.cells[name].latest()

    def argument(self, union: Mapping[str, Any], name: str = "") -> Any:
        """A cell, a `Symbolic` of one, None, a literal, or a list of these."""
        tag, content = only_entry(union)
        match tag:
            case "none":
                return None
            case "tensor":
                return self._cell(content["name"])
            case "tensors":
                return [self._cell(item["name"]) for item in content]
            case "name":
                return Symbolic(self._cell(content))
            case "optional_tensor" | "sym_int" | "sym_float" | "sym_bool":
                return self.argument(content)
            case "optional_tensors" | "sym_ints" | "sym_floats" | "sym_bools":
                return list(map(self.argument, content))
            case "nested_tensors" | "string_to_argument" | "custom_obj":
                raise FormatError(f"it has an argument of the kind {tag!r}, which cannot be read.")
        return schema.literal_from(name, tag, content)

    def _current(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(self._current, argument))
        if isinstance(argument, Symbolic):
            return Symbolic(self._current(argument.value))
        return self.memory.read(argument) if isinstance(argument, Cell) else argument

    def read_nodes(self) -> None:
        for node in self.graph["nodes"]:
            kind = schema.kind_of_target(node["target"])
            if kind in (_GRAD_MODE, _AUTOCAST):
                self._inline(node, kind)
            elif kind in schema.CONTROL_FLOW:
                self._control_flow(node, kind)
            else:
                self._operator(node, kind)

    def _references(self, node: Any) -> Iterator[Any]:
        for output in node["outputs"]:
            tag, content = only_entry(output)
            yield from [{"as_tensor": item} for item in content] if tag == "tensors" else [output] * (tag != "none")

    def _append(self, node: Any, kind: str, arguments: dict[str, Any], regions: Sequence[Region] = ()) -> list[Cell]:
        """Appends the op, and returns a new cell for each of its results."""
        returns = [only_entry(output)[0].removeprefix("sym_") for output in node["outputs"]]
        references, metadata = list(self._references(node)), node.get("metadata") or {}
        cells = list(map(self.declared, references))
        notes: dict[str, Any] = {}
        if scalars := [reference for reference in references if "as_tensor" not in reference]:
            notes[SIZES] = list(map(self.scalar_size, scalars))
        if any(cell.layout and (cell.layout.offset or not cell.layout.is_contiguous) for cell in cells):
            notes[LAYOUTS] = [cell.layout for cell in cells]
        if lines := _SOURCE_LINE.findall(metadata.get("stack_trace", "")):
            notes["source"] = ":".join(lines[-1])
        if modules := metadata.get("nn_module_stack", ""):
            notes[MODULES] = modules
        given = [own["name"] for own in node["inputs"] if own.get("kind") == schema.POSITIONAL_KIND]
        if kind not in schema.CONTROL_FLOW:
            notes[POSITIONAL] = [name or str(position) for position, name in enumerate(given)]
        module = "".join(modules.rpartition(";")[2].split(",")[1:2])
        name = node.get("name") or next((cell.value.name for cell in cells), "")
        op = make_op(kind, arguments, (), returns, f"{module}/{name}" if module else str(name))
        results = tuple(cell.value for cell in cells)
        self.memory.ops.append(op._replace(results=results, regions=tuple(regions), notes=freeze(notes)))
        return cells

    def _operator(self, node: Any, kind: str) -> None:
        given, regions = dict[str, Any](), list[Region]()
        for position, entry in enumerate(node["inputs"]):
            name = entry["name"] or str(position)
            if not re.fullmatch(r"\w+", name) or name in given:
                raise FormatError(f"{kind} has an argument with the name {name!r}.")
            if "as_graph" in entry["arg"]:
                given[name] = {"as_graph": len(regions)}
                regions.append(self._region(entry["arg"]["as_graph"]["graph"], []))
            else:
                given[name] = self.argument(entry["arg"], name)
        arguments = {name: self._current(argument) for name, argument in given.items()}
        base = first if isinstance(first := next(iter(given.values()), None), Cell) else None
        returned, hidden = aliasing.written_arguments(kind, given, len(node["outputs"]))
        obstacle = self._adapt(node, kind, arguments, base, is_writing=bool(returned or hidden))
        cells = self._append(node, kind, arguments, regions)
        position = len(self.memory.ops) - 1
        if obstacle:
            self.memory.obstruct(position, obstacle)
        if returned or hidden:
            self._write(position, [given[name] for name in returned], cells, {name: given[name] for name in hidden})
        elif aliasing.is_unfollowed_view(kind, given) or kind == "aten.view.dtype":
            entangle([*cells, *(cell for argument in given.values() for cell in items_of(Cell, argument))])
        elif base is not None:
            self._note_views(position, base, cells)

    def _adapt(self, node: Any, kind: str, arguments: dict[str, Any], base: Cell | None, is_writing: bool) -> str:
        """Spells out in `arguments` what the op takes from its surroundings. Returns what cannot be, as an obstacle."""
        name = op_name(kind)
        metas = [
            self.graph["tensor_values"][x["as_tensor"]["name"]] for x in self._references(node) if "as_tensor" in x
        ]
        if self._autocast is not None and metas and not is_writing and not _NOT_AUTOCAST.fullmatch(name):
            self._cast_operands(name, arguments, schema.dtype_from(metas[0]["dtype"]))
        if name in aliasing.STORAGE_CHANGES:
            return "it changes which memory a tensor has."
        if base is None:
            return ""
        # A runtime puts everything on one device, where the op would no longer copy.
        if name == "to" and metas and schema.device_from(metas[0]["device"]) != base.device:
            arguments["copy"] = True
        if name in aliasing.STRIDED_READS or name in aliasing.LAYOUT_QUERIES:
            return self._in_storage_order(name, arguments, base)
        return ""

    def _helper(self, kind: str, arguments: dict[str, Any], result: TensorType) -> Value:
        self.memory.ops.append(make_op(kind, arguments, [result]))
        return self.memory.ops[-1].results[0]

    def _cast_operands(self, name: str, arguments: dict[str, Any], result: DType) -> None:
        """Autocast leaves no casts in a graph. The type of an op's result shows which one its operands got."""
        if not result.is_float or result is float64 or arguments.get("dtype") is not None:
            return
        # On the CPU, a norm takes narrow data with wide weights.
        if result is self._autocast and name.endswith("_norm"):
            return

        def cast(item: Any) -> Any:
            if not isinstance(item, Value) or not isinstance(item.type, TensorType) or not item.type.shape:
                return item
            if not _dtype_of(item).is_float or _dtype_of(item) in (result, float64):
                return item
            return self._helper("aten.to.dtype", {"self": item, "dtype": result}, TensorType(result, item.type.shape))

        for key, argument in arguments.items():
            arguments[key] = list(map(cast, argument)) if isinstance(argument, list) else cast(argument)

    def _in_storage_order(self, name: str, arguments: dict[str, Any], base: Cell) -> str:
        layout, key = base.layout, next(iter(arguments))
        is_offset_used = "offset" in name or arguments.get("storage_offset") is not None
        if layout is not None and not (layout.offset and is_offset_used):
            if layout.is_contiguous:
                return ""
            if layout.is_dense and name in ("as_strided", "as_strided_copy"):
                declared = arguments[key].type
                permuted = TensorType(declared.dtype, tuple(declared.shape[axis] for axis in layout.order))
                arguments[key] = self._helper(
                    "aten.permute.default", {"self": arguments[key], "dims": layout.order}, permuted
                )
                return ""
        return "its result depends on the memory around its operand, which is not contiguous from the start."

    def _note_views(self, position: int, base: Cell, cells: Sequence[Cell]) -> None:
        op = self.memory.ops[position]
        is_shared: bool | None = aliasing.is_view(op.kind)
        if op_name(op.kind) in aliasing.VIEWS_OR_COPIES:
            is_shared = cells[0].device == base.device and aliasing.shares_memory(op, base.layout, cells[0].layout)
            if is_shared is False:
                self.memory.ops[position] = op._replace(notes=freeze({**op.notes, COPIES: True}))
        # The operand is another value than the base's if it was put in storage order, or cast.
        if is_shared is None or (is_shared and op.operands[0] is not base.value):
            entangle([base, *cells])
        elif is_shared:
            for part, cell in enumerate(cells):
                cell.become_view(base, op, part)
        if aliasing.is_view_in_place(op.kind):
            base.successor = cells[0]

    def _write(self, position: int, returned: list[Any], results: list[Cell], hidden: dict[str, Any]) -> None:
        targets = [cell for argument in returned for cell in items_of(Cell, argument)]
        written = [(target, result.value) for target, result in zip(targets, results, strict=False)]
        for target, value in written:
            self.cells[value.name] = target
        if hidden:
            others = [cell for argument in hidden.values() for cell in items_of(Cell, argument)]
            values = [Value(cell.value.type, f"{cell.value.name}_updated") for cell in others]
            op = with_attribute(self.memory.ops[position], WRITES, list(hidden))
            self.memory.ops[position] = op._replace(results=(*op.results, *values))
            written += zip(others, values, strict=True)
        for target, value in written:
            self.memory.write(target, value, position)

    def _bind(self, graph: Any, given: Sequence[Any], memory: Memory, autocast: DType | None) -> GraphReader:
        """A reader of `graph` whose last inputs are `given`."""
        inner, inputs = GraphReader(graph, self.hints, memory, autocast), graph["inputs"]
        if len(given) > len(inputs):
            raise FormatError(f"a subgraph of {counted(len(inputs), 'input')} is given {len(given)}.")
        for reference, argument in zip(inputs[len(inputs) - len(given) :], given, strict=True):
            if isinstance(only_entry(reference)[1], dict):
                (inner.cells[inner.declared(reference).value.name],) = items_of(Cell, argument)
        return inner

    def _inline(self, node: Any, kind: str) -> None:
        entries = [entry["arg"] for entry in node["inputs"]]
        place = next(position for position, entry in enumerate([*entries, {"as_graph": 0}]) if "as_graph" in entry)
        autocast = self._autocast
        if kind == _AUTOCAST:
            device, dtype, is_enabled = map(self.argument, entries[:3])
            default = schema.dtype_from(13 if device == "cpu" else 6)
            autocast = (dtype or default) if is_enabled else None
        given = list(map(self.argument, entries[place + 1 :]))
        inner = self._bind(entries[place]["as_graph"]["graph"], given, self.memory, autocast)
        inner.read_nodes()
        results = [cell for output in inner.graph["outputs"] for cell in items_of(Cell, inner.argument(output))]
        for reference, cell in zip(self._references(node), results, strict=True):
            self.cells[self.declared(reference).value.name] = cell

    def _region(self, graph: Any, captured: Sequence[Any]) -> Region:
        """Torch passes what a subgraph uses from outside as its last inputs. A region uses those values directly."""
        outer = [next(iter(items_of(Cell, argument)), None) for argument in captured]
        borrowed = [cell and Cell(self.memory.read(cell), cell.layout, cell.device) for cell in outer]
        inner = self._bind(graph, borrowed, Memory(), self._autocast)
        own = list(map(inner.declared, graph["inputs"][: len(graph["inputs"]) - len(captured)]))
        arguments = tuple(cell.value for cell in own)
        for cell in filter(None, [*own, *borrowed]):
            cell.storage = Storage(_OUTER_WRITE)
        inner.read_nodes()
        results = [
            inner.memory.read(cell) for output in graph["outputs"] for cell in items_of(Cell, inner.argument(output))
        ]
        return Region(arguments, tuple(inner.memory.ops), tuple(results))

    def _control_flow(self, node: Any, kind: str) -> None:
        unions = [entry["arg"] for entry in node["inputs"]]
        graphs = [union["as_graph"]["graph"] for union in unions if "as_graph" in union]
        *given, captured = (self.argument(union) for union in unions if "as_graph" not in union)
        arguments = dict(zip(schema.CONTROL_FLOW[kind], map(self._current, given), strict=True))
        regions = [self._region(graph, captured) for graph in graphs]
        cells = self._append(node, kind, arguments, regions)
        # A loop that runs no round gives back the tensors that it was given.
        for cell, first in zip(cells, items_of(Cell, given[0]) if kind == schema.WHILE_LOOP else (), strict=False):
            entangle([cell, first])


def with_strides(memory: Memory, value: Value, layout: Layout | None) -> Value:
    """`value`, behind an op that records its layout if that is not the contiguous one."""
    if layout is None or layout.is_contiguous:
        return value
    result = Value(value.type, f"{value.name}_strided")
    memory.ops.append(Op(schema.WITH_STRIDES, (value,), (result,), layout._asdict(), label=value.name))
    return result
