"""A user's own op: a loop form over symbolic shapes that is saved with the program, and checked when it is applied."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from reprokit.errors import ProgramError
from reprokit.ir.nodes import Node, brief, field
from reprokit.ir.types import ShapeError, boolean, int64
from reprokit.loops import reducers
from reprokit.loops.expressions import BINDERS, Expr, Select, Var, constant, make, postorder
from reprokit.loops.simplify import rewrite, substitute
from reprokit.loops.statements import Block, For, If, Local, Procedure, Statement, Store, watching_statements
from reprokit.loops.tensors import Buffer, Computed, Constant, Placeholder, Produced, Step, Tensor, ancestors

_FALSE = constant(False, boolean)
_UNKNOWN_TENSOR = "It reads a tensor that is neither an operand nor computed from one."
Check = Callable[[Tensor, str], None]
"""Takes a bool tensor that is true where something is wrong, and a message with `{position}` in it."""


class LoopOp(Node, key="loops.LoopOp"):
    dimensions: tuple[Var, ...] = field(binding=True)
    parameters: tuple[Placeholder, ...] = field(binding=True)
    results: tuple[Tensor, ...]

    def instantiate(self, operands: Sequence[Tensor], check: Check) -> list[Tensor]:
        """The results for operands with concrete shapes. Each access that may be out of range is checked."""
        misfit = f"It is defined for {list(self.parameters)}, not for {list(operands)}."
        if [(x.dtype, x.ndim) for x in operands] != [(x.dtype, x.ndim) for x in self.parameters]:
            raise ProgramError(misfit)
        instance = _Instance(dict(zip(self.parameters, operands, strict=True)), check)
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

    def __init__(self, steps: dict[Any, Any], check: Check) -> None:
        self.steps, self._check = steps, check
        self.dimensions: dict[Expr, Expr] = {}
        self._is_checked = False

    def extent(self, extent: Any) -> int:
        value = extent if isinstance(extent, int) else self._expression(extent, {})
        if isinstance(value, Expr):
            if value.op != "const":
                raise ProgramError(f"The extent {extent!r} must follow from the operands' shapes alone.")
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
        return self._tensor(node.value)[args] if node.op == "load" else None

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
            if (failure := out_of_range([body])) is not _FALSE:
                self._check(Computed(axes, failure), "an index is out of range in computing the element at {position}.")
            self.steps[step] = Computed(axes, body)
        elif isinstance(step, Procedure):
            self._add_procedure(step)
        else:
            raise ProgramError(_UNKNOWN_TENSOR)

    def _add_procedure(self, procedure: Procedure) -> None:
        buffers = [self._buffer(buffer) for buffer in procedure.buffers]
        # One failure flag for each iteration of the outermost loop keeps the iterations independent, and locates a
        # failure.
        rounds = self._expression(procedure.body.extent, {}) if isinstance(procedure.body, For) else None
        failed = Buffer(boolean, [max(rounds.value, 0)] if rounds is not None and rounds.op == "const" else [])
        self._is_checked = False
        body = self._statement(procedure.body, {}, failed, ())
        initial = [None if tensor is None else self._tensor(tensor) for tensor in procedure.initial]
        for buffer, tensor in zip(buffers, initial, strict=True):
            if tensor is not None and (tensor.dtype, tensor.shape) != (buffer.dtype, buffer.shape):
                raise ProgramError(f"A buffer {buffer!r} cannot start as {tensor!r}.")
        if self._is_checked:
            buffers.append(failed)
            initial.append(None)
        result = self.steps[procedure] = Procedure(buffers, body, initial)
        for buffer in procedure.buffers:
            del self.steps[buffer]
        if self._is_checked:
            where = "in round {position} of its outermost loop" if failed.ndim else "in its loops"
            self._check(Produced(result, len(procedure.buffers)), f"an index is out of range {where}.")

    def _statement(
        self, statement: Statement, variables: dict[Expr, Expr], failed: Buffer, counters: tuple[Var, ...]
    ) -> Statement:
        """`counters` are the variables of the loops around the copy, from the outermost."""

        def inner(body: Statement) -> Statement:
            return self._statement(body, variables, failed, counters)

        if isinstance(statement, Block):
            return Block(*map(inner, statement.statements))
        if isinstance(statement, Local):
            local = self._buffer(statement.buffer)
            return Local.restore({"buffer": local, "body": inner(statement.body)})
        used = [self._expression(expression, variables) for expression in statement.parts(Expr)]
        result: Statement
        if isinstance(statement, Store):
            target = self._tensor(statement.buffer)
            result = Store(target, used[:-1], used[-1])
            used.append(target[used[:-1]])
        elif isinstance(statement, If):
            result = If(used[0], inner(statement.then), inner(statement.otherwise))
        else:
            assert isinstance(statement, For)
            loop = statement
            extent = max(used[0].value, 0) if used[0].op == "const" else used[0]
            result = For(
                extent, lambda i: self._statement(loop.body, variables | {loop.variable: i}, failed, (*counters, i))
            )
        if (failure := out_of_range(used)) is _FALSE:
            return result
        # The failing statement is skipped, so that no value read out of bounds can affect what follows.
        self._is_checked = True
        return If(failure, Store(failed, counters[: failed.ndim], True), result)


def _any_of(conditions: Sequence[Expr]) -> Expr:
    possible = [condition for condition in dict.fromkeys(conditions) if condition is not _FALSE]
    return reduce(operator.or_, possible) if possible else _FALSE


def out_of_range(expressions: Sequence[Expr]) -> Expr:
    """A condition that holds where evaluating the expressions would read outside a tensor."""
    failures: dict[Expr, Expr] = {}
    simplified: dict[Expr, Expr] = {}
    for node in postorder(expressions):
        below = [failures[argument] for argument in node.args]
        if node.op == "load":
            below += [(i < 0) | (i >= extent) for i, extent in zip(node.args, node.value.shape, strict=True)]
        if node.op == "select":
            below = [below[0], Select(node.args[0], below[1], below[2])]
        failure = rewrite(_any_of(below), simplified)
        if node.op in BINDERS and failure is not _FALSE:
            axis = node.args[0]
            assert isinstance(axis, Var)
            fresh = Var(axis.name, axis.extent)
            failure = reducers.any(substitute(failure, {axis: fresh}), fresh)
        failures[node] = failure
    return _any_of([failures[expression] for expression in expressions])
