"""Loop fission: the elementary functions in a loop that must run in order are computed ahead, a strip at a time.

In `total += log(x[i])` the sum is a chain, but the logarithms are not. In a loop of their own they run on vectors.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from reprokit.loops import Buffer, Expr, For, If, Store, maximum, minimum
from reprokit.loops.checks import FailureLabel
from reprokit.loops.dependence import independent_nest, is_elementary_function, most_rounds
from reprokit.loops.expressions import BINDERS, postorder
from reprokit.loops.simplify import inside, rewrite
from reprokit.loops.statements import Forever, Labeled, Locals, Scope, Statement, map_statement
from reprokit.loops.tensors import loaded_tensors

_STRIP, _LEAST_ROUNDS = 128, 8


class Speculative(Store):
    """It runs before the checks of its loads."""


def with_functions_ahead(statement: Statement) -> Statement:
    if not any(map(is_elementary_function, postorder(statement.expressions()))):
        return statement
    if isinstance(statement, For) and not any(isinstance(part, For | Forever) for part in statement.body.walk()):
        return _in_strips(statement)
    return map_statement(statement, lambda part: part, with_functions_ahead)


def _in_strips(loop: For) -> Statement:
    parts = list(loop.body.walk())
    ends_early = not all(isinstance(label, FailureLabel) for label in loop.exits)
    if ends_early or most_rounds(loop) < _LEAST_ROUNDS:
        return loop
    stores = Counter(part.buffer for part in parts if isinstance(part, Store))
    own = {buffer for part in parts if isinstance(part, Scope) for buffer in part.buffers}
    ahead = _Ahead(loop, {*stores, *own}, {buffer for buffer in own if stores[buffer] == 1 and not buffer.ndim})
    candidates = dict(ahead.functions(loop.body, is_certain=True))
    found = {node: early for node, early in candidates.items() if node not in ahead.doubtful}
    if not found or not ahead.is_known_early(loop.extent) or independent_nest(loop):
        return loop
    results = {node: Buffer(node.dtype, [_STRIP]) for node in found}

    def strip(number: Expr) -> Statement:
        length = rewrite(minimum(loop.extent - number * _STRIP, _STRIP), {})

        def at(place: Expr) -> dict[Expr, Expr]:
            return {loop.variable: inside(rewrite(number * _STRIP + place, {}), most_rounds(loop))}

        def rest(place: Expr) -> Statement:
            return _rewritten(loop.body, at(place) | {node: buffer[place] for node, buffer in results.items()})

        def compute(place: Expr) -> list[Statement]:
            return [Speculative(results[node], place, rewrite(early, at(place))) for node, early in found.items()]

        return Locals(results.values(), [For(length, compute), For(length, rest)])

    count = rewrite((maximum(loop.extent, 0) - 1) // _STRIP + 1, {})
    return For(max(count.value, 0) if count.op == "const" else count, strip)


def _rewritten(statement: Statement, done: dict[Expr, Expr]) -> Statement:
    def change(part: Any) -> Any:
        return rewrite(part, done) if isinstance(part, Expr) else part

    return map_statement(statement, change, lambda inner: _rewritten(inner, done))


class _Ahead:
    def __init__(self, loop: For, changing: set[Buffer], assigned_once: set[Buffer]) -> None:
        self._loop, self._changing, self._assigned_once = loop, changing, assigned_once
        self._values: dict[Expr, Expr] = {}
        """For the load of each scalar that is certain to have been assigned, the expression of its value."""
        self.doubtful: set[Expr] = set()
        """The functions that somewhere take an operand which is not known ahead."""

    def is_known_early(self, expression: Expr) -> bool:
        return self._changing.isdisjoint(loaded_tensors([expression]))

    def functions(self, statement: Statement, is_certain: bool) -> Iterator[tuple[Expr, Expr]]:
        """Each costly function whose operands do not depend on earlier rounds, and its value in terms of those."""
        for node in filter(is_elementary_function, postorder(statement.parts(Expr), enter_binders=False)):
            early = rewrite(node, dict(self._values))
            if not self.is_known_early(early) or any(part.op in BINDERS for part in postorder([early])):
                self.doubtful.add(node)
            elif is_certain and self._loop.variable in early.free:
                yield node, early
        if isinstance(statement, Store) and statement.buffer in self._assigned_once:
            self._values[statement.buffer[()]] = rewrite(statement.value, dict(self._values))
        if isinstance(statement, If):
            # A test of data may hardly ever hold. One of positions, such as `i != j`, mostly does.
            is_certain &= not any(x.ndim for x in loaded_tensors([rewrite(statement.condition, dict(self._values))]))
        before = self._values
        for inner in statement.parts(Statement):
            # What is assigned in a part that may be skipped is not known after it.
            self._values = dict(before) if isinstance(statement, If | Labeled) else self._values
            yield from self.functions(inner, is_certain)
        self._values = before if isinstance(statement, If | Labeled) else self._values
