"""Guarding the accesses of a user's op, and turning its failures into flags, since a kernel cannot raise."""

import operator
from collections.abc import Iterator, Sequence
from functools import reduce

from reprokit.ir.types import boolean
from reprokit.loops import reducers
from reprokit.loops.dependence import independent_nest
from reprokit.loops.expressions import BINDERS, Expr, Select, Var, constant, postorder
from reprokit.loops.ranges import Ranges
from reprokit.loops.simplify import rewrite, substitute
from reprokit.loops.statements import (
    Fail,
    For,
    If,
    Label,
    Labeled,
    Leave,
    Locals,
    Statement,
    Store,
    map_statement,
    sequence,
)
from reprokit.loops.tensors import Buffer, Computed, Tensor

_FALSE = constant(False, boolean)


class Guard(If):
    """The test that a statement's accesses are in range. Its own loads need not be."""


class _OutOfRange(Fail):
    """A failure that has no message of its own."""


class FailureLabel(Label):
    """Where a failure goes on. No result is read after that."""


def _any_of(conditions: Sequence[Expr]) -> Expr:
    possible = [condition for condition in dict.fromkeys(conditions) if condition is not _FALSE]
    return reduce(operator.or_, possible) if possible else _FALSE


def out_of_range(expressions: Sequence[Expr], ranges: Ranges) -> Expr | None:
    """A condition that holds where evaluating the expressions would read outside a tensor, if they ever may."""
    failures: dict[Expr, Expr] = {}
    simplified: dict[Expr, Expr] = {}
    for node in postorder(expressions):
        below = [failures[argument] for argument in node.args]
        if node.op == "load":
            below += [(i < 0) | (i >= extent) for i, extent in zip(node.args, node.value.shape, strict=True)]
        if node.op == "select":
            below = [below[0], Select(node.args[0], below[1], below[2])]
        failure = rewrite(_any_of(below), simplified, ranges.fold)
        if node.op in BINDERS and failure is not _FALSE:
            axis = node.args[0]
            assert isinstance(axis, Var)
            fresh = Var(axis.name, axis.extent)
            failure = reducers.any(substitute(failure, {axis: fresh}), fresh)
        failures[node] = failure
    found = _any_of([failures[expression] for expression in expressions])
    return None if found is _FALSE else found


def guarded(statement: Statement, failure: Expr | None) -> Statement:
    return statement if failure is None else sequence([Guard(failure, _OutOfRange("")), statement])


class Failures:
    """Makes each `Fail` of a statement a store to a flag, and a jump.

    A failure ends the whole statement, except that it lets the other rounds of an independent loop finish. Those
    may run in parallel, and which flags end up set must not depend on that.
    """

    def __init__(self, body: Statement) -> None:
        self._whole, self._has_failed = body, Buffer(boolean, ())
        self._is_one_nest = bool(independent_nest(body))
        failures = [part for part in body.walk() if isinstance(part, Fail)]
        self._messages = list(dict.fromkeys(own.message for own in failures if not isinstance(own, _OutOfRange)))
        self._round = [body.variable] if isinstance(body, For) and isinstance(body.variable.extent, int) else []
        self._by_message = Buffer(boolean, [len(self._messages)])
        self._by_round = Buffer(boolean, [axis.size for axis in self._round])
        result = self._until_failure(body, may_nest=True)
        self.body = Locals([self._has_failed], result) if self._has_failed in result.touched else result
        self.flags = [buffer for buffer in (self._by_message, self._by_round) if buffer in result.touched]

    def checks(self, flags: Sequence[Tensor]) -> Iterator[tuple[Tensor, str]]:
        """From what the statement leaves in `self.flags`: each condition that is an error, with its message."""
        for buffer, tensor in zip(self.flags, flags, strict=True):
            if buffer is self._by_round:
                where = "in round {position} of its outermost loop" if self._round else "in its loops"
                yield tensor, f"an index is out of range {where}."
            else:
                yield from ((Computed((), tensor[number]), text) for number, text in enumerate(self._messages))

    def _until_failure(self, body: Statement, may_nest: bool) -> Statement:
        end = FailureLabel()
        result = self._statement(body, end, may_nest)
        return Labeled(lambda _: result, end) if end in result.exits else result

    def _note(self, failure: Fail) -> Statement:
        if isinstance(failure, _OutOfRange):
            return Store(self._by_round, self._round, True)
        return Store(self._by_message, self._messages.index(failure.message), True)

    def _statement(self, statement: Statement, end: Label, may_nest: bool) -> Statement:
        if not any(isinstance(part, Fail) for part in statement.walk()):
            return statement
        if isinstance(statement, Fail):
            is_read_later = not may_nest and not self._is_one_nest
            return sequence([self._note(statement), *[Store(self._has_failed, (), True)] * is_read_later, Leave(end)])
        if not may_nest or not (nest := independent_nest(statement)):
            return map_statement(statement, lambda part: part, lambda inner: self._statement(inner, end, may_nest))
        result = self._until_failure(nest[-1].body, may_nest=False)
        for loop in reversed(nest):
            result = For.restore({"variable": loop.variable, "extent": loop.extent, "body": result})
        return result if statement is self._whole else sequence([result, If(self._has_failed[()], Leave(end))])
