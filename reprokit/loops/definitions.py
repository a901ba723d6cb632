"""A user's own op: a loop form over symbolic shapes that is saved with the program, and checked when it is applied."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from reprokit.errors import ProgramError
from reprokit.ir.nodes import Node, brief, field
from reprokit.ir.types import ShapeError, int64
from reprokit.loops.checks import Failures, guarded, out_of_range
from reprokit.loops.evaluator import folded
from reprokit.loops.expressions import BINDERS, Expr, Var, constant, make, postorder
from reprokit.loops.ranges import Ranges
from reprokit.loops.simplify import rewrite
from reprokit.loops.statements import (
    Block,
    Fail,
    For,
    Forever,
    If,
    Label,
    Labeled,
    Leave,
    Locals,
    Procedure,
    Scope,
    Statement,
    Store,
    map_statement,
    sequence,
    watching_statements,
)
from reprokit.loops.tensors import Buffer, Computed, Constant, Placeholder, Produced, Step, Tensor, ancestors

_UNKNOWN_TENSOR = "It reads a tensor that is neither an operand nor computed from one."
Check = Callable[[Tensor, str], None]
"""Takes a bool tensor that is true where something is wrong, and a message with `{position}` in it."""
ValueOf = Callable[[Tensor, bool], Any]
"""Gives the value of a scalar operand. It may give None instead, unless the flag says that the value is required."""


class LoopOp(Node, key="loops.LoopOp"):
    dimensions: tuple[Var, ...] = field(binding=True)
    parameters: tuple[Placeholder, ...] = field(binding=True)
    results: tuple[Tensor, ...]

    def instantiate(
        self, operands: Sequence[Tensor], check: Check, value_of: ValueOf = lambda *_: None
    ) -> list[Tensor]:
        """The results for operands with concrete shapes. Each access that may be out of range is checked."""
        misfit = f"It is defined for {list(self.parameters)}, not for {list(operands)}."
        if [(x.dtype, x.ndim) for x in operands] != [(x.dtype, x.ndim) for x in self.parameters]:
            raise ProgramError(misfit)
        instance = _Instance(dict(zip(self.parameters, operands, strict=True)), check, value_of)
        declared_extents = [extent for parameter in self.parameters for extent in parameter.shape]
        extents = [extent for operand in operands for extent in operand.shape]
        for declared, extent in zip(declared_extents, extents, strict=True):
            if isinstance(declared, Var):
                instance.dimensions.setdefault(declared, constant(extent, int64))
        if list(map(instance.extent, declared_extents)) != extents:
            raise ShapeError(misfit)
        for step in ancestors(self.results, instance.steps):
            instance.add(step)
        return [instance.steps[result] for result in self.results]

    def __repr__(self) -> str:
        return f"LoopOp({list(self.parameters)} -> {list(self.results)})"


def define(function: Callable[..., Any], *parameters: Placeholder) -> LoopOp:
    """Call `function` on placeholders, and keep the loop form of the tensors that it returns."""
    with watching_statements() as require_attached:
        returned = function(*parameters)
    results = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    if not all(isinstance(result, Tensor) and not isinstance(result, Buffer) for result in results):
        raise ProgramError(f"An op must return tensors from compute(...) or execute(...), not {brief(returned)}.")
    require_attached(step.body for step in ancestors(results) if isinstance(step, Procedure))
    dimensions = dict.fromkeys(extent for x in parameters for extent in x.shape if isinstance(extent, Var))
    return LoopOp(tuple(dimensions), parameters, results)


class _Instance:
    """Copies a loop form with concrete extents.

    Variables are made anew, so a file cannot declare a false range for one.
    """

    def __init__(self, steps: dict[Any, Any], check: Check, value_of: ValueOf) -> None:
        self.steps, self._check, self._value_of = steps, check, value_of
        self.dimensions: dict[Expr, Expr] = {}
        """The constants that stand for dimensions, and for loads of the scalar operands whose values are known."""
        self._scalar_operands = {parameter for parameter in steps if not parameter.ndim}
        self._labels: dict[Label, Label] = {}
        self._ranges = Ranges()

    def _fold_operands(self, extents: Sequence[Expr], required: bool) -> None:
        for node in postorder(extents, self.dimensions):
            if node.op == "load" and node.value in self._scalar_operands and (required or node.dtype.is_integer):
                value = self._value_of(self.steps[node.value], required)
                if value is not None:
                    self.dimensions[node] = constant(value, node.dtype)

    def extent(self, extent: Any) -> int:
        self._fold_operands([] if isinstance(extent, int) else [extent], required=True)
        value = extent if isinstance(extent, int) else folded(self._expression(extent, {}))
        if isinstance(value, Expr):
            if value.op != "const":
                raise ProgramError(
                    f"The extent {extent!r} must follow from the operands' shapes and from scalar operands alone."
                )
            value = value.value
        if value < 0:
            raise ShapeError(f"The extent {extent!r} comes to {value} for these shapes.")
        return value

    def _expression(self, expression: Expr, variables: dict[Expr, Expr]) -> Expr:
        done = self.dimensions | variables
        if stray := expression.free - done.keys():
            name = next(iter(stray)).name
            raise ProgramError(f"The variable {name!r} is used outside the loop or reduction over it.")
        for node in postorder([expression], done, enter_binders=False):
            if node.op in BINDERS:
                axis = node.args[0]
                assert isinstance(axis, Var)
                fresh = Var(axis.name, self.extent(axis.extent))
                bodies = [self._expression(body, variables | {axis: fresh}) for body in node.args[1:]]
                done[node] = make(node.op, node.dtype, (fresh, *bodies), node.value)
        return rewrite(expression, done, self._load_from_copy)

    def _load_from_copy(self, node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        return self._tensor(node.value)[args] if node.op == "load" else self._ranges.fold(node, args)

    def _tensor(self, tensor: Tensor) -> Any:
        if tensor not in self.steps:
            raise ProgramError(_UNKNOWN_TENSOR)
        return self.steps[tensor]

    def _buffer(self, buffer: Buffer) -> Buffer:
        fresh = self.steps[buffer] = Buffer(buffer.dtype, [self.extent(extent) for extent in buffer.shape])
        return fresh

    def add(self, step: Step) -> None:
        if isinstance(step, Constant):
            self.steps[step] = Constant(step.array)
        elif isinstance(step, Produced):
            self.steps[step] = Produced(self.steps[step.producer], step.position)
        elif isinstance(step, Computed):
            axes = [Var(axis.name, self.extent(axis.extent)) for axis in step.axes]
            body = self._expression(step.body, dict(zip(step.axes, axes, strict=True)))
            if (failure := out_of_range([body], self._ranges)) is not None:
                self._check(Computed(axes, failure), "an index is out of range in computing the element at {position}.")
            self.steps[step] = Computed(axes, body)
        elif isinstance(step, Procedure):
            self._add_procedure(step)
        else:
            raise ProgramError(_UNKNOWN_TENSOR)

    def _add_procedure(self, procedure: Procedure) -> None:
        # A loop whose extent is known can be shared among threads.
        self._fold_operands([loop.extent for loop in procedure.body.walk() if isinstance(loop, For)], required=False)
        buffers = [self._buffer(buffer) for buffer in procedure.buffers]
        failures = Failures(self._statement(procedure.body, {}))
        initial = [None if tensor is None else self._tensor(tensor) for tensor in procedure.initial]
        for buffer, tensor in zip(buffers, initial, strict=True):
            if tensor is not None and (tensor.dtype, tensor.shape) != (buffer.dtype, buffer.shape):
                raise ProgramError(f"A buffer {buffer!r} cannot start as {tensor!r}.")
        initial += [None] * len(failures.flags)
        result = Procedure([*buffers, *failures.flags], failures.body, initial, is_checked=True)
        self.steps[procedure] = result
        for buffer in procedure.buffers:
            del self.steps[buffer]
        for wrong, message in failures.checks(result.results()[len(buffers) :]):
            self._check(wrong, message)

    def _statement(self, statement: Statement, variables: dict[Expr, Expr]) -> Statement:
        def inner(body: Statement) -> Statement:
            return self._statement(body, variables)

        if isinstance(statement, Block):
            return sequence(map(inner, statement.statements))
        if isinstance(statement, Scope):
            buffers = list(map(self._buffer, statement.buffers))
            return Locals(buffers, inner(statement.body))
        if isinstance(statement, Labeled):
            label = self._labels[statement.label] = Label()
            body = inner(statement.body)
            return Labeled(lambda _: body, label) if label in body.exits else body
        if isinstance(statement, Leave):
            return Leave(self._labels[statement.label])
        if isinstance(statement, Forever | Fail):
            return map_statement(statement, lambda message: message, inner)
        used = [self._expression(expression, variables) for expression in statement.parts(Expr)]
        result: Statement
        if isinstance(statement, Store):
            target = self._tensor(statement.buffer)
            result = Store(target, used[:-1], used[-1])
            used.append(target[used[:-1]])
        elif isinstance(statement, If):
            if used[0].op == "const":
                return inner(statement.then if used[0].value else statement.otherwise)
            result = If(used[0], inner(statement.then), inner(statement.otherwise))
        else:
            assert isinstance(statement, For)
            loop, extent = statement, folded(used[0])
            result = For(
                max(extent.value, 0) if extent.op == "const" else extent,
                lambda i: self._statement(loop.body, variables | {loop.variable: self._ranges.declare(i, extent)}),
            )
        return guarded(result, out_of_range(used, self._ranges))
