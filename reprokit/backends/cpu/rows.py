"""Kernels that pass over each row several times, as softmax and the norms do.

One pass waits for memory and the next for arithmetic, and each waits for the result of the one before. So the passes
run in one loop, each on another row: while the first reads a row, the last writes the one that was read a few steps ago.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

from reprokit.backends.cpu.target import Target
from reprokit.backends.cpu.vectors import LaneTotals, VectorRenderer
from reprokit.backends.llvm_writer import Operand, Variable, memory_type, number
from reprokit.ir.types import float32
from reprokit.loops import Expr, Var
from reprokit.loops.expressions import BINDERS, postorder
from reprokit.loops.reductions import LANES
from reprokit.plan.kernels import Kernel

_ROWS_PER_TASK = 32
"""Filling and draining the pipeline costs a few rows."""
_LEAST_WORK = 200_000
_MOST_PASSES, _MOST_STAGED_BYTES = 20, 1 << 16


def _binders(roots: Sequence[Expr]) -> list[Expr]:
    return [node for node in postorder(roots) if node.op in BINDERS and node.free]


def row_tasks(kernel: Kernel) -> int | None:
    """The number of tasks, if the kernel is one to pipeline."""
    if not kernel.rows or len(kernel.axes) != kernel.rows + 1 or kernel.work < _LEAST_WORK:
        return None
    row_axes, binders = set(kernel.axes[:-1]), _binders([kernel.store.value])
    rows = math.prod(axis.size for axis in row_axes)
    staged = sum(_axis(node).size * node.dtype.itemsize for node in binders if node.op == "stage")
    fits = 0 < len(binders) <= _MOST_PASSES and staged <= _MOST_STAGED_BYTES and rows >= 2 * _ROWS_PER_TASK
    is_plain = all(node.op != "contract" and node.free <= row_axes for node in binders)
    return -(-rows // _ROWS_PER_TASK) if fits and is_plain and kernel.store.buffer not in kernel.read else None


def _axis(binder: Expr) -> Var:
    axis = binder.args[0]
    assert isinstance(axis, Var)
    return axis


class _Pass(NamedTuple):
    binder: Expr | None
    """A reduction or a stage. None for the kernel's store."""
    axis: Var
    bodies: Sequence[Expr]
    lag: int
    """How many rows it is behind the first pass."""


class RowRenderer(VectorRenderer):
    """Until the pipeline is full, the later passes work on rubbish, and write it to the first row. That row is then
    written again. While it drains, the earlier passes repeat the last row."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        position, value = map(self.expanded, kernel.store.parts(Expr))
        lags: dict[Expr, int] = {}

        def lag(bodies: Sequence[Expr]) -> int:
            return max((lags[inner] + 1 for inner in _binders(bodies)), default=0)

        for binder in _binders([value]):
            lags[binder] = lag(binder.args[1:])
        self._depth = lag([value])
        self._passes = [_Pass(binder, _axis(binder), binder.args[1:], own) for binder, own in lags.items()]
        self._passes.append(_Pass(None, kernel.axes[-1], (position, value), self._depth))
        self._width = int(__import__("os").environ.get("W", LANES))
        self._history: dict[Expr, list[list[Variable]]] = {}
        """For each reduction, its results of one step ago, of two steps ago, and so on."""
        self._rings: dict[Expr, Operand] = {}
        self._scopes: list[tuple[Any, Any]] = []

    def tasks(self, first: Operand, last: Operand) -> None:
        extents = [axis.size for axis in self.kernel.axes[:-1]]
        start = self.binary("mul", first, _ROWS_PER_TASK)
        end = self.smaller(self.binary("mul", last, _ROWS_PER_TASK), math.prod(extents))
        for binder, axis, _, lag in self._passes:
            ages = range(self._depth - lag)
            if binder is not None and binder.op == "stage":
                self._rings[binder] = self.allocate(memory_type(binder.dtype), (len(ages) + 1) * _padded(axis.size))
            elif binder is not None:
                self._history[binder] = [[Variable(self, x) for x in self.neutral(binder, 0)] for _ in ages]
        with self.loop(start, self.binary("add", end, self._depth)) as step:
            self._scopes = []
            for lag in range(self._depth + 1):
                row = self.smaller(self.binary("sub", step, lag), self.binary("sub", end, 1))
                with self.at_point(self.select(self.binary("icmp slt", row, start), start, row), self.kernel.axes[:-1]):
                    self._open_scope(step, lag)
            self._step()

    def _open_scope(self, step: Operand, lag: int) -> None:
        """What the passes with this lag know of their row."""
        for binder, axis, _, own in self._passes:
            if binder in self._rings and own <= lag:
                slot = self.binary("urem", self.binary("add", step, self._depth - lag), self._depth - own + 1)
                self.known[binder] = self.offset(self._rings[binder], self.binary("mul", slot, _padded(axis.size)))
            elif binder in self._history and own < lag:
                self.known[binder] = [variable.get() for variable in self._history[binder][lag - own - 1]]
        self.hoist([body for own in self._passes if own.lag == lag for body in own.bodies])
        self._scopes.append((self.known, self.bound))

    @contextmanager
    def _scope_of(self, own: _Pass) -> Iterator[None]:
        outer = self.known, self.bound
        self.known, self.bound = self._scopes[own.lag]
        with self.binding({}):
            yield
        self.known, self.bound = outer

    def _step(self) -> None:
        width, totals = self._width, {binder: LaneTotals(self, binder) for binder in self._history}

        def advance(own: _Pass, first: Operand, lanes: int) -> None:
            with self._scope_of(own):
                if own.binder in totals:
                    return totals[own.binder].take_in(first, lanes)
                with self.lanes(own.axis, first, lanes):
                    if own.binder is not None:
                        return self.store(self.known[own.binder], own.axis, own.axis.size, own.bodies[0])
                    output = self.kernel.store.buffer
                    return self.store(self.pointers[output], own.bodies[0], output.size, own.bodies[1])

        spans = self._spans()
        for start, end in pairwise(sorted({edge for span in spans for edge in (span.start, span.stop)})):
            with self.loop(start, end, width) as position:
                for own, span in zip(self._passes, spans, strict=True):
                    if start in span:
                        advance(own, self.binary("sub", position, span.start), width)
        for own in self._passes:
            if rest := own.axis.size % width:
                # What is stored may step back to fill whole vectors. What is summed may not.
                lanes = self.target.lanes(float32)
                rest = rest if own.binder in totals else min(-(-rest // lanes) * lanes, own.axis.size)
                advance(own, number(own.axis.size - rest), rest)
        for binder, history in self._history.items():
            newer = totals[binder].results()
            for variables in history:
                older = [variable.get() for variable in variables]
                for variable, value in zip(variables, newer, strict=True):
                    variable.set(value)
                newer = older

    def _spans(self) -> list[range]:
        """Where in the common loop each pass runs. The chunks of a long reduction follow each other."""
        longest, ends, spans = max(own.axis.size for own in self._passes), [0] * (self._depth + 1), []
        for own in self._passes:
            whole = own.axis.size - own.axis.size % self._width
            start = ends[own.lag] if ends[own.lag] + whole <= longest else 0
            spans.append(range(start, start + whole))
            ends[own.lag] = start + whole
        return spans


def _padded(size: int) -> int:
    return -(-size // LANES) * LANES
