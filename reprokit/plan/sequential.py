"""Explicit loops as one kernel, over flat buffers. Independent loops around them become the kernel's axes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from reprokit.loops import Block, Buffer, Expr, For, If, Store, Var, for_each
from reprokit.loops.checks import FailureLabel, Guard
from reprokit.loops.expressions import BINDERS, postorder, zero_bits
from reprokit.loops.simplify import inside, rewrite, within
from reprokit.loops.statements import Labeled, Locals, Scope, Statement, map_statement, sequence
from reprokit.loops.tensors import loaded_tensors
from reprokit.plan.chunking import chunk_reductions
from reprokit.plan.kernels import Kernel, Options, byte_size
from reprokit.plan.schedule import Placement
from reprokit.plan.strips import Speculative, with_functions_ahead


def is_overwritten(buffer: Buffer, statement: Statement, axes: frozenset[Expr] = frozenset()) -> bool:
    """Whether the statement stores every element before it loads that element, so that none needs a first value.

    `axes` are the variables of the loops that lie around it, and inside the buffer's scope.
    """
    if isinstance(statement, Block):
        for inner in statement.statements:
            if buffer in inner.touched:
                return is_overwritten(buffer, inner, axes)
            if not all(isinstance(label, FailureLabel) for label in inner.exits):
                break
        return False
    if buffer in loaded_tensors(statement.parts(Expr)):
        return False
    if isinstance(statement, Store):
        pairs = list(zip(statement.indices, buffer.shape, strict=False))
        wide = [(index, extent) for index, extent in pairs if extent != 1 or not within(index, 1)]
        is_whole = all(index in axes and getattr(index, "extent", None) == extent for index, extent in wide)
        return statement.buffer is buffer and is_whole and len({index for index, _ in wide}) == len(wide)
    if isinstance(statement, For):
        is_left = not all(isinstance(label, FailureLabel) for label in statement.exits)
        if is_left or not isinstance(statement.variable.extent, int) or not statement.variable.size:
            return False
        if not _keeps_to_its_round(buffer, statement):
            return False
        axes |= {statement.variable}
    is_plain = isinstance(statement, For | If | Scope | Labeled)
    return is_plain and all(is_overwritten(buffer, inner, axes) for inner in statement.parts(Statement))


def _keeps_to_its_round(buffer: Buffer, loop: For) -> bool:
    accesses = [node.args for node in postorder(loop.expressions()) if node.op == "load" and node.value is buffer]
    accesses += [part.indices for part in loop.walk() if isinstance(part, Store) and part.buffer is buffer]
    return any(all(index[axis] is loop.variable for index in accesses) for axis in range(buffer.ndim))


def zeroing(scope: Scope) -> list[Statement]:
    return [
        for_each(buffer.shape, lambda *index, buffer=buffer: Store(buffer, index, zero_bits(buffer.dtype)))
        for buffer in scope.buffers
        if buffer.size and (not buffer.ndim or not is_overwritten(buffer, scope.body))
    ]


def off_the_stack(body: Statement, stack_bytes: int) -> list[Buffer]:
    """The local buffers for which a thread's stack has no room. Scalars always fit, as they become registers."""
    arrays = [buffer for part in body.walk() if isinstance(part, Scope) for buffer in part.buffers if buffer.size != 1]
    large = []
    for buffer in sorted(arrays, key=byte_size):
        stack_bytes -= byte_size(buffer)
        if stack_bytes < 0 or not buffer.size:
            large.append(buffer)
    return large


def _always_evaluated(expressions: Sequence[Expr]) -> Iterator[Expr]:
    seen, pending = set[Expr](), list(expressions)
    while pending:
        if (node := pending.pop()) not in seen and node.op not in BINDERS:
            seen.add(node)
            pending += node.args[:1] if node.op == "select" else node.args
            yield node


class Flattener:
    """Rewrites statements on tensors as statements on flat buffers."""

    def __init__(self, placement_of: Callable[[Any], Placement], is_checked: bool, options: Options) -> None:
        self._placement_of, self._is_checked, self._options = placement_of, is_checked, options
        self.replacements: Mapping[Expr, Expr] = {}
        """What stands for the variables of loops that are outside the kernel."""
        self._own: dict[Any, tuple[Placement, Sequence[Var]]] = {}

    def kernel(self, axes: Sequence[Var], body: Statement) -> Kernel:
        points = math.prod(axis.size for axis in axes)
        body = with_functions_ahead(body) if self._options.has_vectors else body
        # Each point of the axes has its own copy of a local buffer.
        self._own = {
            buffer: (
                Placement.dense(Buffer(buffer.dtype, [points * buffer.size]), [*(a.size for a in axes), *buffer.shape]),
                axes,
            )
            for buffer in off_the_stack(body, self._options.stack_bytes)
        }
        return Kernel(tuple(axes), self._statement(body), is_sequential=True)

    def _position(self, tensor: Any, index: Sequence[Expr], is_in_range: bool) -> tuple[Buffer, Expr]:
        placement, axes = self._own.get(tensor) or (self._placement_of(tensor), ())
        position = placement.position([*axes, *index])
        return placement.buffer, inside(position, placement.buffer.size) if is_in_range else position

    def _expressions(self, expressions: Sequence[Expr], is_in_range: bool) -> list[Expr]:
        """A load that a check has passed needs no clamp, which would keep its loop from being vectorized."""
        chunked = list(map(chunk_reductions, expressions))
        passed = set(_always_evaluated(chunked)) if is_in_range else set()

        def load(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
            if node.op != "load":
                return None
            buffer, position = self._position(node.value, args, node in passed)
            return buffer[position] if buffer.size else zero_bits(buffer.dtype)

        done = dict(self.replacements)
        return [rewrite(expression, done, load) for expression in chunked]

    def store(self, store: Store, is_in_range: bool) -> Statement:
        *index, value = self._expressions([*store.indices, store.value], is_in_range)
        buffer, position = self._position(store.buffer, index, is_in_range)
        return Store(buffer, position, value) if buffer.size else Block()

    def _statement(self, statement: Statement) -> Statement:
        if isinstance(statement, Store):
            return self.store(statement, self._is_checked and not isinstance(statement, Speculative))
        if isinstance(statement, Scope):
            on_stack = {b: Buffer(b.dtype, [b.size]) for b in statement.buffers if b not in self._own}
            self._own |= {buffer: (Placement.dense(flat, buffer.shape), ()) for buffer, flat in on_stack.items()}
            body = self._statement(sequence([*zeroing(statement), statement.body]))
            for buffer in on_stack:
                del self._own[buffer]
            return Locals(on_stack.values(), body) if on_stack else body
        if isinstance(statement, For) and isinstance(statement.variable.extent, int) and statement.variable.size == 0:
            return Block()
        is_in_range = self._is_checked and not isinstance(statement, Guard)

        def flat(part: Any) -> Any:
            is_value = isinstance(part, Expr) and part is not getattr(statement, "variable", None)
            return self._expressions([part], is_in_range)[0] if is_value else part

        return map_statement(statement, flat, self._statement)
