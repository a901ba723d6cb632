"""Software pipelining for kernels that pass over each row several times, as softmax and the norms do.

Some passes are memory-bound and others compute-bound, and each depends on the one before. So all passes share one loop,
each on a different row: while the first reads a row, the last writes one that was read earlier.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

from reprokit.backends.cpu.lanes import LINE_ELEMENTS
from reprokit.backends.cpu.target import Target
from reprokit.backends.cpu.vectors import LaneTotals, VectorRenderer
from reprokit.backends.llvm_writer import Operand, Variable, memory_type, number
from reprokit.ir.types import float32
from reprokit.loops import Expr, Var
from reprokit.loops.expressions import BINDERS, postorder
from reprokit.loops.reductions import LANES
from reprokit.loops.simplify import terms_of, within
from reprokit.plan.kernels import Kernel

_ROWS_PER_TASK = 16
"""Filling and draining the pipeline costs a few rows."""
_LEAST_WORK = 200_000
_LEAST_ROW_TO_SHARE_A_STEP = 512
"""The least row length at which a reduction reads a stage in the same step that writes it.

That makes the stage's ring buffer smaller, but stalls on store forwarding, which only pays off for long rows.
"""
_MOST_PASSES, _MOST_STAGED_BYTES = 20, 1 << 14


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
    span: range
    """Its range in the shared loop. A remainder of less than one vector is handled after that loop."""


def _schedule(last_axis: Var, position: Expr, value: Expr) -> list[_Pass]:
    passes: dict[Expr | None, _Pass] = {}
    longest, ends = max(axis.size for axis in (last_axis, *map(_axis, _binders([value])))), Counter[int]()

    def add(binder: Expr | None, axis: Var, bodies: Sequence[Expr]) -> None:
        sources, vectorized = [passes[inner] for inner in _binders(bodies)], axis.size - axis.size % LANES
        lag, start = max((source.lag + 1 for source in sources), default=0), 0
        if binder is not None and binder.op == "reduce":
            offset = _offset_into({source.binder for source in sources if source.lag + 1 == lag}, axis, bodies)
            if offset is not None and offset % LANES == 0 and longest >= _LEAST_ROW_TO_SHARE_A_STEP:
                lag, start = lag - 1, offset
            # The chunks of a long reduction are placed end to end, to spread their work evenly over the loop.
            elif ends[lag] + vectorized <= longest:
                start, ends[lag] = ends[lag], ends[lag] + vectorized
        passes[binder] = _Pass(binder, axis, bodies, lag, range(start, start + vectorized))

    for binder in _binders([value]):
        add(binder, _axis(binder), binder.args[1:])
    add(None, last_axis, (position, value))
    return list(passes.values())


def _offset_into(sources: set[Expr | None], axis: Var, bodies: Sequence[Expr]) -> int | None:
    """The offset at which a reduction reads its stages, if it reads them in order and so can run in the same step."""
    places = {node.args[1] for node in postorder(bodies) if node.op == "element" and node.args[0] in sources}
    if len(places) != 1 or any(source is None or source.op != "stage" for source in sources):
        return None
    (place,) = places
    terms, offset = terms_of(place)
    is_inside = all(source is not None and within(place, _axis(source).size) for source in sources)
    return offset if terms == {axis: 1} and is_inside else None


class RowRenderer(VectorRenderer):
    """The pipeline has no prologue or epilogue.

    While it fills, the later passes compute on undefined values and write them to the first row, which is overwritten
    afterwards. While it drains, the earlier passes repeat the last row.
    """

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        position, value = map(self.expanded, kernel.store.parts(Expr))
        self._passes = _schedule(kernel.axes[-1], position, value)
        self._depth = self._passes[-1].lag
        self._history: dict[Expr, list[list[Variable]]] = {}
        """For each reduction, its results of one step ago, of two steps ago, and so on."""
        self._rings: dict[Expr, Operand] = {}
        self._scopes: list[tuple[Any, Any]] = []

    def tasks(self, first: Operand, last: Operand) -> None:
        extents = [axis.size for axis in self.kernel.axes[:-1]]
        start = self.binary("mul", first, _ROWS_PER_TASK)
        end = self.smaller(self.binary("mul", last, _ROWS_PER_TASK), math.prod(extents))
        for binder, axis, _, lag, _ in self._passes:
            ages = range(self._depth - lag)
            if binder is not None and binder.op == "stage":
                self._rings[binder] = self.allocate(memory_type(binder.dtype), (len(ages) + 1) * _padded(axis.size))
            elif binder is not None:
                self._history[binder] = [[Variable(self, x) for x in self.neutral(binder, 0)] for _ in ages]
        with self.loop(start, self.binary("add", end, self._depth)) as step:
            self._scopes = []
            for lag in range(self._depth + 1):
                row = self.larger(self.smaller(self.binary("sub", step, lag), self.binary("sub", end, 1)), start)
                with self.at_point(row, self.kernel.axes[:-1]):
                    self._open_scope(step, lag)
            self._step()

    def _open_scope(self, step: Operand, lag: int) -> None:
        """Bind the stages and reduction results of the row that the passes with this lag work on."""
        for binder, axis, _, own, _ in self._passes:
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
        totals = {binder: LaneTotals(self, binder) for binder in self._history}

        def advance(own: _Pass, first: Operand, lanes: int) -> None:
            with self._scope_of(own):
                if own.binder in totals:
                    return totals[own.binder].accumulate(first, lanes)
                with self.lanes(own.axis, first, lanes):
                    if own.binder is not None:
                        return self.store(self.known[own.binder], own.axis, own.axis.size, own.bodies[0])
                    output = self.kernel.store.buffer
                    return self.store(self.pointers[output], own.bodies[0], output.size, own.bodies[1])

        store = self._passes[-1]
        with self._scope_of(store):
            shift = self.shift_to_line(store.axis, store.bodies[0], LANES)
        edges = sorted({edge for own in self._passes for edge in (own.span.start, own.span.stop)})
        if shift is not None:
            with self.when(self.binary("icmp ne", shift, 0)):
                advance(store, number(0), LINE_ELEMENTS)
        for start, end in pairwise(edges):
            with self.loop(start, end, LANES) as position:
                for own in (own for own in self._passes if start in own.span):
                    first = self.binary("sub", position, own.span.start)
                    if own is store and shift is not None:
                        first = self.smaller(self.binary("add", first, shift), own.axis.size - LANES)
                    advance(own, first, LANES)
        for own in self._passes:
            if rest := own.axis.size % LANES:
                # A store's last vector may overlap the one before. A reduction's may not, or it would count elements
                # twice.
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


def _padded(size: int) -> int:
    return -(-size // LANES) * LANES
