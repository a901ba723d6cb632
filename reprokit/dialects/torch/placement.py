"""From pure ops to statements that run in place.

An op in place stays one. Where a value that it would overwrite is still needed, as after a cut, that value is copied
first. A write-back that torch does by itself, since the view shares its memory, needs no statement.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from reprokit.dialects.torch import aliasing, schema
from reprokit.dialects.torch.arguments import (
    COPIES,
    LAYOUTS,
    OBSTACLE,
    POSITIONAL,
    RETURNS,
    SCALARS,
    SIZES,
    WRITES,
    Symbolic,
    items_of,
    named_arguments,
    texts_of,
)
from reprokit.dialects.torch.layouts import checked_layout
from reprokit.dialects.torch.origin import is_as_exported
from reprokit.dialects.torch.schema import op_name
from reprokit.dialects.torch.statements import Graph, Module, Statement, Storage, Variable, Weight
from reprokit.errors import ProgramError, UnsupportedError, refusing_deep_nesting
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.program import Program
from reprokit.ir.types import DType, TensorType, boolean, int64, tensor_type
from reprokit.rewriting import surgery

CONSTANT_KINDS = (schema.PARAMETER, "core.constant")
_VIEW = "aten.view.default"


def _dtype_of(value: Value | Variable) -> DType:
    if not isinstance(value.type, TensorType) or not isinstance(value.type.dtype, DType):
        raise UnsupportedError(f"The value {value.name!r} is a {value.type}, and PyTorch's files need tensors.")
    return value.type.dtype


def _ordered_arguments(op: Op) -> tuple[dict[str, Any], int]:
    """With those that go by position first, and their count. Without a note, all but the tensor go by name."""
    arguments, leading = named_arguments(op, op.operands), op.notes.get(POSITIONAL)
    if not isinstance(leading, tuple) or not all(isinstance(name, str) and name in arguments for name in leading):
        leading = tuple(name for name in ("self", "input") if name in arguments)[:1]
        if schema.SCALAR_FUNCTION.fullmatch(op.kind):
            leading = ("b", "t", "f") if arguments.keys() == {"b", "t", "f"} else tuple(sorted(arguments))
        elif arguments.keys() >= {"self", "from"}:
            leading = ("self", "from")
    return {name: arguments[name] for name in (*leading, *arguments)}, len(set(leading))


def _returns_of(op: Op, hidden: int = 0) -> list[tuple[str, tuple[Value, ...]]]:
    """Each return of the schema, with its results. The last `hidden` results are those of arguments."""
    results = op.results[: len(op.results) - hidden]
    tags = texts_of(op, RETURNS) or ("tensor",) * len(results)
    listed, remaining = len(results) - sum(tag not in ("none", "tensors") for tag in tags), iter(results)
    if listed < 0 or tags.count("tensors") > 1 or (listed and "tensors" not in tags):
        raise UnsupportedError("Its results cannot be told apart in the lists that it returns.")
    return [(tag, tuple(islice(remaining, {"none": 0, "tensors": listed}.get(tag, 1)))) for tag in tags]


class _Placer:
    def __init__(self, region: Region, is_trusted: bool, literals: Mapping[Value, np.ndarray]) -> None:
        """`is_trusted` says that the ops are as they were exported. `literals` has the constants of one element."""
        self._region, self._is_trusted, self._literals = region, is_trusted, literals
        self._variables: dict[Value, Variable] = {}
        self._held: dict[Storage, dict[Value, None]] = defaultdict(dict)
        self._saved: dict[Value, Variable] = {}
        """Copies of outputs that a later op overwrites."""
        self._uses: dict[Value, list[int]] = defaultdict(list)
        self._outputs, self._roots = set(region.results), set[Variable]()
        self._absorbed: set[int] = set()
        self._position = 0
        self._statements: list[Statement] = []
        for position, op in enumerate(region.ops):
            for value in surgery.used_by(op):
                self._uses[value].append(position)

    def bind(self, value: Value, variable: Variable) -> Variable:
        if value in self._variables:
            self._held[self._variables[value].storage].pop(value, None)
        self._variables[value], self._held[variable.storage][value] = variable, None
        return variable

    def graph(self, inputs: list[Variable]) -> Graph:
        self._roots = set(self._variables.values())
        for position, op in enumerate(self._region.ops):
            self._position = position
            try:
                self._place(op)
            except (ProgramError, UnsupportedError) as error:
                raise type(error)(f"{op.describe()}: {error}") from None
        outputs = [self._saved.get(value) or self._variables[value] for value in self._region.results]
        return Graph(inputs, self._statements, outputs)

    def _place(self, op: Op) -> None:
        if OBSTACLE in op.attributes and not self._is_trusted:
            raise UnsupportedError(f"It cannot be written after a cut, since {op.attributes[OBSTACLE]}")
        if op.kind == schema.WITH_STRIDES:
            self.bind(op.results[0], self._variables[surgery.used_by(op)[0]])
        elif op.kind == schema.WRITE_BACK:
            if self._position not in self._absorbed:
                self._copy_back(op)
        elif op.kind in schema.CONTROL_FLOW:
            self._control_flow(op)
        else:
            self._operator(op)

    def _is_used_later(self, value: Value) -> bool:
        return any(use > self._position and use not in self._absorbed for use in self._uses[value])

    def _helper(self, kind: str, result: Variable, /, **arguments: Any) -> Variable:
        self._statements.append(Statement(kind, arguments, 1, [result]))
        return result

    def _clone(self, variable: Variable, is_contiguous: bool = False) -> Variable:
        """A plain clone keeps the order of the strides, on which a later view may depend."""
        order = {"memory_format": "contiguous_format"} if is_contiguous else {}
        copy = Variable(variable.type, is_contiguous=is_contiguous or variable.is_contiguous)
        return self._helper("aten.clone.default", copy, self=variable, **order)

    def _argument(self, argument: Any) -> Any:
        """A cut may put a tensor where a number was, or a number where a tensor was."""
        if isinstance(argument, list):
            return list(map(self._argument, argument))
        if isinstance(argument, Symbolic) and isinstance(argument.value, Value):
            if argument.value in self._literals:
                return self._literals[argument.value].item()
            variable, dtype = self._variables[argument.value], _dtype_of(argument.value)
            scalar = "bool" if dtype is boolean else "float" if dtype.is_float else "int"
            number = Variable(tensor_type(SCALARS[scalar], []), scalar=scalar)
            return variable if variable.scalar else self._helper("aten.item.default", number, self=variable)
        if not isinstance(argument, Value):
            return argument
        if (variable := self._variables[argument]).scalar:
            tensor = Variable(variable.type, is_contiguous=True)
            return self._helper("aten.scalar_tensor.default", tensor, s=variable, dtype=_dtype_of(variable))
        return variable

    def _noted(self, op: Op, name: str) -> tuple[Any, ...]:
        noted = op.notes.get(name)
        return noted if self._is_trusted and isinstance(noted, tuple) else ()

    def _new_returns(self, op: Op, hidden: int = 0) -> list[Any]:
        sizes, returns = iter(self._noted(op, SIZES)), list[Any]()
        layouts = (
            checked_layout(*x) if isinstance(x, tuple) and len(x) == 3 else None for x in self._noted(op, LAYOUTS)
        )
        for tag, values in _returns_of(op, hidden):
            scalar, size = (tag, next(sizes, None)) if tag in SCALARS else ("", None)
            own = [self.bind(value, Variable(value.type, value.name, scalar, size)) for value in values]
            for variable in own:
                variable.layout = next(layouts, None)
            returns.append(own if tag == "tensors" else own[0] if own else None)
        return returns

    def _operator(self, op: Op) -> None:
        given, positional = _ordered_arguments(op)
        names = texts_of(op, WRITES)
        hidden = [value for name in names for value in items_of(Value, given.get(name))]
        returned = aliasing.written_arguments(op.kind, given, len(op.results) - len(hidden))[0]
        arguments = {name: self._argument(argument) for name, argument in given.items()}
        for name, argument in given.items():
            if isinstance(argument, Mapping) and argument.get("as_graph") in range(len(op.regions)):
                arguments[name] = self._subgraph(op.regions[argument["as_graph"]], [])
        if returned or hidden:
            targets = [value for name in returned for value in items_of(Value, given[name])]
            new_values = [*op.results[: len(targets)], *op.results[len(op.results) - len(hidden) :]]
            written = self._make_room(arguments, [*returned, *names], new_values)
            self._statements.append(Statement(op.kind, arguments, positional, self._new_returns(op, len(hidden)), op))
            for value, variable in written.items():
                self.bind(value, variable)
            return
        kind, arguments = self._safe_form(op, arguments)
        self._statements.append(Statement(kind, arguments, positional, returns := self._new_returns(op), op))
        self._note_views(op, kind, arguments, items_of(Variable, returns))

    def _safe_form(self, op: Op, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The op, or one with the same values that does not count on its operand's strides or change them."""
        key, base = next(iter(arguments.items()), ("", None))
        if not isinstance(base, Variable):
            return op.kind, arguments
        is_unknown = not self._is_trusted and not base.is_contiguous
        if is_unknown and op_name(op.kind) in aliasing.STRIDED_READS | aliasing.LAYOUT_QUERIES:
            arguments[key] = base = self._clone(base, is_contiguous=True)
        if aliasing.is_view_in_place(op.kind):
            holders = [value for value in self._held[base.storage] if self._variables[value] is base]
            is_needed = any(self._is_used_later(value) or value in self._outputs for value in holders)
            if is_needed or base.parent is not None or base in self._roots:
                return aliasing.out_of_place(op.kind), arguments
        later = (self._region.ops[use] for use in self._uses[op.operands[0]]) if op.kind == _VIEW else ()  # type: ignore[index]
        is_written = any(own.attributes.get(aliasing.VIEW) == _VIEW for own in later)
        if op.kind in (_VIEW, "aten._unsafe_view.default") and is_unknown and not is_written:
            return "aten.reshape.default", {"shape" if name == "size" else name: own for name, own in arguments.items()}
        if op.kind == "aten.view_as.default" and is_unknown:
            return "aten.reshape_as.default", arguments
        return op.kind, arguments

    def _note_views(self, op: Op, kind: str, arguments: dict[str, Any], results: list[Variable]) -> None:
        """Whatever might share memory is taken to. A copy too many changes no value."""
        operands = [own for own in items_of(Variable, list(arguments.values())) if not own.scalar]
        is_view = aliasing.is_view(kind) and kind != "aten.view.dtype"
        is_either = op_name(kind) in aliasing.VIEWS_OR_COPIES and not (self._is_trusted and COPIES in op.notes)
        is_unfollowed = aliasing.is_unfollowed_view(kind, arguments) or kind == "aten.view.dtype"
        if not operands or not (is_view or is_either or is_unfollowed):
            return
        base = operands[0]
        for other in operands[1:] if is_unfollowed else ():
            self._merge(other.storage, base.storage)
        for part, (value, variable) in enumerate(zip(op.results, results, strict=True)):
            variable.parent, variable.storage = base, base.storage
            variable.view = (op, part) if is_view or (is_either and self._is_trusted) else None
            variable.is_doubtful = base.is_doubtful or not is_view or op_name(kind) in aliasing.OVERLAPPING_VIEWS
            variable.is_contiguous = base.is_contiguous and op_name(kind) in ("view", "reshape", "flatten")
            self.bind(value, variable)

    def _merge(self, old: Storage, kept: Storage) -> None:
        """The values in `old` are also in danger from a write to `kept`, and the other way round."""
        if self._held[old] is not self._held[kept]:
            merged, parts = self._held[old] | self._held[kept], (self._held[old], self._held[kept])
            for storage, held in self._held.items():
                if any(held is part for part in parts):
                    self._held[storage] = merged

    def _make_room(
        self, arguments: dict[str, Any], names: Sequence[str], values: Sequence[Value]
    ) -> dict[Value, Variable]:
        """Copies what the op's writes must not reach. Returns the variable that holds each new value afterwards."""
        written: dict[Value, Variable] = {}
        targets: list[Variable] = []

        def writable(target: Any) -> Any:
            if isinstance(target, list):
                return list(map(writable, target))
            if isinstance(target, Variable):
                is_taken = any(target.storage is other.storage for other in targets)
                if not self._is_trusted and (target.is_doubtful or target.storage.is_borrowed or is_taken):
                    target = self._clone(target)
                targets.append(target)
            return target

        arguments.update({name: writable(arguments[name]) for name in names if name in arguments})
        if len(targets) != len(values):
            raise ProgramError("It needs a result for each tensor that it writes to.")
        endangered = {value: None for target in targets for value in self._held[target.storage]}
        for target, value in zip(targets, values, strict=True):
            target.storage.is_written = True
            self._absorb_write_backs(value, target, written)
        if not self._is_trusted:
            shared = {self._variables[value] for value in endangered}
            for name in arguments.keys() - set(names):
                arguments[name] = self._apart(arguments[name], shared)
        for value in endangered:
            self._preserve(value)
        return written

    def _apart(self, argument: Any, shared: set[Variable]) -> Any:
        if isinstance(argument, list):
            return [self._apart(item, shared) for item in argument]
        return self._clone(argument) if isinstance(argument, Variable) and argument in shared else argument

    def _preserve(self, value: Value) -> None:
        """In a program as it was exported, an op that reads an old value needs only its shape, or reads a copy."""
        variable = self._variables[value]
        if not self._is_trusted and (self._is_used_later(value) or value in self._outputs):
            self.bind(value, self._clone(variable))
        elif value in self._outputs and value not in self._saved:
            self._saved[value] = self._clone(variable)
        elif not self._is_used_later(value):
            self._held[variable.storage].pop(value, None)

    def _absorb_write_backs(self, value: Value, variable: Variable, written: dict[Value, Variable]) -> None:
        written[value] = variable
        for use in self._uses[value] if variable.view and variable.parent else ():
            op = self._region.ops[use]
            if op.kind == schema.WRITE_BACK and op.operands[-1] is value and self._undoes(op, variable):
                self._absorbed.add(use)
                return self._absorb_write_backs(op.results[0], self._variables[op.operands[0]], written)  # type: ignore[index]

    def _undoes(self, op: Op, variable: Variable) -> bool:
        assert variable.view is not None
        (undone, part), (made, made_part) = aliasing.view_in(op), variable.view
        is_same_view = (undone.kind, part) == (aliasing.out_of_place(made.kind), made_part)
        if not is_same_view or self._variables.get(op.operands[0]) is not variable.parent:  # type: ignore[arg-type]
            return False
        return named_arguments(undone, [None, *undone.operands[1:]]) == named_arguments(
            made, [None, *made.operands[1:]]
        )

    def _copy_back(self, op: Op) -> None:
        """A write-back whose view no longer shares the tensor's memory."""
        view, part = aliasing.view_in(op)
        base, updated = self._argument(op.operands[0]), self._argument(op.operands[-1])
        if op_name(view.kind) in aliasing.VIEWS_OR_COPIES:
            shaped = self._helper("aten.reshape_as.default", Variable(base.type), self=updated, other=base)
            self.bind(op.results[0], self._clone(shaped))
            return
        given, positional = _ordered_arguments(view)
        arguments = {name: self._argument(argument) for name, argument in given.items()}
        arguments[next(iter(given))] = self.bind(op.results[0], self._clone(base, is_contiguous=True))
        parts = [Variable(updated.type) for _ in view.results]
        self._statements.append(
            Statement(view.kind, arguments, positional, [parts if RETURNS in view.attributes else parts[0]])
        )
        self._helper("aten.copy_.default", Variable(updated.type), self=parts[part], src=updated)

    def _subgraph(self, region: Region, captured: Sequence[Value]) -> Graph:
        if set(surgery.free_values(region)) - set(captured):
            raise UnsupportedError("Its subgraph uses values from outside, which it cannot be given.")
        inner, borrowed = _Placer(region, self._is_trusted, self._literals), Storage(is_borrowed=True)
        scalars = {value: self._variables[value].scalar for value in captured}
        own = [Variable(x.type, x.name, scalars.get(x, ""), storage=borrowed) for x in (*region.arguments, *captured)]
        graph = inner.graph(list(map(inner.bind, (*region.arguments, *captured), own)))
        # Torch refuses a result that shares memory with an input or with another result.
        seen = {borrowed}
        for position, output in enumerate(() if self._is_trusted else graph.outputs):
            if output.storage in seen and not output.scalar:
                graph.outputs[position] = inner._clone(output)
            seen.add(output.storage)
        return graph

    def _control_flow(self, op: Op) -> None:
        given, captured = named_arguments(op, op.operands), op.captures()
        names = schema.CONTROL_FLOW[op.kind]
        if set(given) != set(names) or len(op.regions) != 1 + (op.kind in (schema.COND, schema.WHILE_LOOP)):
            raise ProgramError(f"It needs its regions, and the arguments {', '.join(names)}.")
        graphs = [self._subgraph(region, captured) for region in op.regions]
        operands = [self._argument(list(given[name]) if given[name] == () else given[name]) for name in names]
        listed = [*operands, *graphs] if op.kind == schema.COND else [*graphs, *operands]
        arguments = dict(enumerate([*listed, [self._variables[value] for value in captured]]))
        returns = self._new_returns(op)
        self._statements.append(
            Statement(op.kind, {str(n): x for n, x in arguments.items()}, len(arguments), returns, op)
        )
        # A loop that runs no round gives back the tensors that it was given.
        for result, first in zip(returns, operands[0] if op.kind == schema.WHILE_LOOP else (), strict=False):
            self._merge(result.storage, first.storage)


def _is_only_a_number(value: Value, body: Region) -> bool:
    """An input that a runtime gets as a Python int."""
    if value.type != tensor_type(int64, []):
        return False
    users = [op for op in body.walk() if value in op.operands and op.kind != schema.WITH_STRIDES]
    given = [own for op in users for own in named_arguments(op, op.operands).values()]
    return bool(users) and not any(value in (own if isinstance(own, list) else [own]) for own in given)


def as_module(program: Program) -> Module:
    with refusing_deep_nesting("written for PyTorch"):
        constants = [op for op in program.walk() if op.kind in CONSTANT_KINDS]
        body = surgery.substituted(program.body, lambda x: x, lambda op: None if op.kind in CONSTANT_KINDS else op)
        arrays = {op.results[0]: op.attributes.get("value") for op in constants if len(op.results) == 1}
        if len(arrays) < len(constants) or not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ProgramError("A constant needs a tensor as its value, and one result.")
        is_trusted = is_as_exported(program)
        placer = _Placer(body, is_trusted, {x: array for x, array in arrays.items() if not array.ndim})  # type: ignore[union-attr, misc]
        strided = {op.operands[0]: op.attributes for op in body.ops if op.kind == schema.WITH_STRIDES and op.operands}

        def root(value: Value, scalar: str = "") -> Variable:
            facts = strided.get(value, {})
            layout = checked_layout(facts.get("shape"), facts.get("strides"), facts.get("offset", 0))
            may_overlap = layout is not None and layout.may_overlap
            variable = Variable(value.type, value.name, scalar, layout=layout, is_doubtful=may_overlap)
            variable.is_contiguous = layout is None
            return placer.bind(value, variable)

        weights = [Weight(root(op.results[0]), op.attributes["value"], op) for op in constants]
        inputs = [root(value, "int" * _is_only_a_number(value, body)) for value in body.arguments]
        return Module(weights, placer.graph(inputs), is_trusted, bool(program.attributes.get(schema.SYMBOLIC_SIZES)))
