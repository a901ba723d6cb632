"""Kernels for the CPU, vectorized along one loop at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce

from reprokit.backends.cpu.lanes import LINE_ELEMENTS, LaneRenderer
from reprokit.backends.cpu.pieces import Piece, pieces_of
from reprokit.backends.llvm_writer import Operand, Variable, memory_type, number
from reprokit.ir.types import float32, float64
from reprokit.loops import Expr, Var
from reprokit.loops.expressions import BINDERS, postorder
from reprokit.loops.reductions import LANES, reducer_of
from reprokit.loops.simplify import rewrite
from reprokit.loops.tensors import loaded_tensors
from reprokit.plan.kernels import Kernel

_ELEMENTS_PER_TASK = 4096
_LEAST_INTERLEAVED_WORK = 100_000
_LEAST_GUARDS = 3
_LEAST_SPLIT_WORK = 50_000


def task_extents(kernel: Kernel) -> list[int]:
    """The loops that are shared out among threads."""
    extents = [axis.size for axis in kernel.axes]
    if kernel.rows is not None or not extents:
        return extents[: kernel.rows]
    return [*extents[:-1], -(-extents[-1] // _ELEMENTS_PER_TASK)]


def _fitted(width: int, axis: Var) -> int:
    """A short axis takes two vectors that overlap, since LLVM cuts an access of an odd width into several."""
    return width if width <= axis.size else 1 << axis.size.bit_length() - 1


class VectorRenderer(LaneRenderer):
    """Renders `i64 kernel(slots, slot numbers, first task, last task)`."""

    def render(self, symbol: str) -> str:
        if not self.kernel.is_sequential:
            self.hoist([self.expanded(self.kernel.store.value)])
        self.tasks(Operand("%first", "i64"), Operand("%last", "i64"))
        if self.is_streamed:
            # Non-temporal stores need a fence, or another thread could see the task as done before it sees its results.
            self.call("llvm.x86.sse.sfence", "void", 0)
        return self.function(f"i64 @{symbol}(i8** %slots, i64* %numbers, i64 %first, i64 %last)", "ret i64 0")

    def tasks(self, first: Operand, last: Operand) -> None:
        with self.loop(first, last) as task:
            self.task(task)

    def task(self, task: Operand) -> None:
        kernel = self.kernel
        coordinates = self.unravel(task, task_extents(kernel))
        block = coordinates.pop() if kernel.rows is None and kernel.axes else None
        inner, parts = kernel.axes[len(coordinates) :], list(map(self.expanded, kernel.store.parts(Expr)))
        with self.binding(dict(zip(kernel.axes, coordinates, strict=False))):
            if block is not None and len(pieces := self._pieces()) > 1:
                self._store_pieces(pieces, block)
            elif guards := self._guards():
                all_hold = reduce(partial(self.binary, "and"), map(self.value, guards))
                for holds in (True, False):
                    with self.when(all_hold, holds), self.binding({}):
                        self.known.update(dict.fromkeys(guards if holds else (), number(1, "i1")))
                        self._store_over(inner, block, *parts)
            elif kernel.rows:
                self._peel_last(kernel.axes[kernel.rows - 1], parts, partial(self._store_over, inner, block))
            else:
                self._store_over(inner, block, *parts)
        return None

    def _pieces(self) -> list[Piece]:
        if self.is_streamed or self.kernel.work < _LEAST_SPLIT_WORK:
            return []
        return pieces_of(self.kernel.axes[-1], list(self.kernel.store.parts(Expr)))

    def _store_pieces(self, pieces: Sequence[Piece], block: Operand) -> None:
        target, has_blocks = self.kernel.store.buffer, self.kernel.axes[-1].size > _ELEMENTS_PER_TASK
        for offset, axis, parts in pieces:
            position, value = map(self.expanded, parts)
            self.hoist([position, value])
            width = _fitted(self._chains(axis, [value]) * self.target.lanes(float32), axis)
            start, end = number(0), number(axis.size)
            if has_blocks:
                start = self.scaled(block, _ELEMENTS_PER_TASK, -offset)
                start, end = self.larger(start, 0), self.smaller(self.binary("add", start, _ELEMENTS_PER_TASK), end)
            with self.loop(start, end, width) as first, self.lanes(axis, self.smaller(first, axis.size - width), width):
                self.store(self.pointers[target], position, target.size, value)

    def _peel_last(self, axis: Var, parts: Sequence[Expr], render: Callable[..., None]) -> None:
        """Loop peeling: only the last chunk of a long reduction needs a mask, so the others get code without one."""

        def selects(expressions: Sequence[Expr]) -> int:
            return sum(node.op == "select" for node in postorder(expressions, self.known))

        earlier, position = Var("chunk", axis.size - 1), self.value(axis)
        if axis.size < 2 or self.kernel.work < _LEAST_INTERLEAVED_WORK:
            return render(*parts)
        done = {node: node for node in self.known if axis not in node.free} | {axis: earlier}
        unmasked = [self.expanded(rewrite(part, done)) for part in parts]
        if selects(unmasked) == selects(parts):
            return render(*parts)
        is_earlier = self.binary("icmp slt", position, earlier.size)
        for holds, own in ((True, unmasked), (False, parts)):
            with self.when(is_earlier, holds), self.binding({earlier: position}):
                render(*own)
        return None

    def _guards(self) -> list[Expr]:
        """The padding tests of a sliding window, to unswitch on.

        Most tasks touch no padding, and run code without them.
        """
        tests = [node.args[0] for node in postorder([self.kernel.store.value]) if node.op == "select"]
        guards = [
            self.expanded(test)
            for test in dict.fromkeys(tests)
            if test.free and test.free <= self.bound and not loaded_tensors([test])
        ]
        return guards if len(guards) >= _LEAST_GUARDS and self.kernel.work >= _LEAST_INTERLEAVED_WORK else []

    def _store_over(self, inner: Sequence[Var], block: Operand | None, position: Expr, value: Expr) -> None:
        target = self.kernel.store.buffer
        with ExitStack() as scopes:
            for axis in inner:
                self.hoist([position, value])
                if axis is inner[-1]:
                    width = self._vectors_at_once(axis, value) * self.target.lanes(float32)
                    width = max(width, LINE_ELEMENTS) if self.is_streamed else width
                    scopes.enter_context(self.vector_loop(axis, width, block, position=position))
                else:
                    scopes.enter_context(self.binding({axis: scopes.enter_context(self.loop(0, axis.size))}))
            self.store(self.pointers[target], position, target.size, value)

    def _vectors_at_once(self, axis: Var, value: Expr) -> int:
        """How many vectors to process at once. A reduction down columns should use several cache lines of each row."""
        has_inner_loop = any(node.op in BINDERS for node in postorder([value], self.known))
        return 4 if has_inner_loop and axis.size >= 8 * self.target.lanes(float32) else self._chains(axis, [value])

    def _chains(self, axis: Var, values: Sequence[Expr]) -> int:
        """How many vectors to interleave.

        A polynomial or a filter's window is one dependency chain, so several hide each other's latency.
        """
        nodes = [node for node in postorder(values, self.known) if axis in node.free]
        steps = sum(node.op == "fma" for node in nodes)
        is_window = 2 * sum(node.op == "load" for node in nodes) > steps
        if not 4 <= steps <= (64 if is_window else 32) or self.kernel.work < _LEAST_INTERLEAVED_WORK:
            return 1
        if any(node.op in BINDERS or node.dtype is float64 for node in nodes):
            return 1
        most, lanes = 4 if steps <= 12 and self.target.registers > 16 else 2, self.target.lanes(float32)
        if is_window:
            # The vectors share each weight, and a longer chain hides behind fewer of its neighbours.
            counts = range(1, max(min(6 if steps > 12 else 3, axis.size // lanes), 1) + 1)
            return min(counts, key=lambda n: -(-axis.size // (n * lanes)) * (n + steps / 16))
        # The last vector overlaps the one before, and that must not repeat too much work.
        fitting = (n for n in (most, 2) if n * lanes <= axis.size and -axis.size % (n * lanes) <= axis.size // 8)
        return next(fitting, 1)

    @contextmanager
    def vector_loop(
        self,
        axis: Var,
        width: int,
        block: Operand | None = None,
        block_size: int = _ELEMENTS_PER_TASK,
        position: Expr | None = None,
    ) -> Iterator[None]:
        """A loop over the axis, or over one block of it. The last vector overlaps the one before, so none needs a mask.

        Given the `position` that is stored to, the blocks of a streamed output are shifted to start at cache lines.
        """
        width = _fitted(width, axis)
        shift = None if position is None else self.shift_to_line(axis, position, width)
        start, end = number(0), number(axis.size)
        if block is not None and axis.size > block_size:
            start = self.binary("mul", block, block_size)
            end = self.smaller(self.binary("add", self.binary("add", start, block_size), shift or 0), axis.size)
        if shift is not None:
            has_head = self.binary("and", self.binary("icmp eq", start, 0), self.binary("icmp ne", shift, 0))
            start = self.binary("add", self.select(has_head, number(-width), start), shift)
        with self.loop(start, end, width) as first:
            first = first if shift is None else self.larger(first, 0)
            may_overrun = axis.size % width or shift is not None
            with self.lanes(axis, self.smaller(first, axis.size - width) if may_overrun else first, width):
                yield

    def stage(self, node: Expr) -> Operand:
        axis, body = node.args
        assert isinstance(axis, Var) and not self.width_of(node)
        self.hoist([body])
        row = self.allocate(memory_type(node.dtype), axis.size)
        if any(inner.op in BINDERS for inner in postorder([body], self.known)):
            with self.loop(0, axis.size) as position, self.binding({axis: position}):
                self._peel_last(axis, [body], partial(self.store, row, axis, axis.size))
        else:
            with self.vector_loop(axis, self._chains(axis, [body]) * self.target.lanes(float32)):
                self.store(row, axis, axis.size, body)
                self.prefetch_rows(axis, body)
        return row

    def reduce(self, node: Expr) -> list[Operand]:
        if width := self.width_of(node):
            return (
                super().reduce(node)
                if node.dtype.is_float or not isinstance(node.value, str)
                else self._in_any_order(node, width)
            )
        axis, *bodies = node.args
        assert isinstance(axis, Var)
        self.hoist(bodies)
        totals, width = LaneTotals(self, node), max(self._chains(axis, bodies) * self.target.lanes(float32), LANES)
        vectorized = axis.size - axis.size % width
        if vectorized:
            with self.loop(0, vectorized, width) as first:
                totals.accumulate(first, width)
        if vectorized < axis.size:
            totals.accumulate(number(vectorized), axis.size - vectorized)
        return totals.results()

    def _in_any_order(self, node: Expr, width: int) -> list[Operand]:
        """A built-in reducer of integers gives one result in every order, so one accumulator does."""
        axis, *bodies = node.args
        assert isinstance(axis, Var)
        self.hoist(bodies)
        totals = [Variable(self, value) for value in self.neutral(node, width)]
        with self.loop(0, axis.size) as k, self.binding({axis: k}):
            values = [self.operand(body, width) for body in bodies]
            for total, value in zip(
                totals, self.combine(reducer_of(node), [x.get() for x in totals], values), strict=True
            ):
                total.set(value)
        return [total.get() for total in totals]


class LaneTotals:
    """The accumulators of a reduction to one result. The 32 lanes of the numerics contract are those of a vector."""

    def __init__(self, renderer: VectorRenderer, node: Expr) -> None:
        self._renderer, self._node, self._reducer = renderer, node, reducer_of(node)
        self._totals = [Variable(renderer, value) for value in renderer.neutral(node, LANES)]

    def accumulate(self, first: Operand, width: int) -> None:
        """Accumulate `width` elements from `first`, which is a multiple of 32."""
        renderer, (axis, *bodies) = self._renderer, self._node.args
        assert isinstance(axis, Var)
        with renderer.lanes(axis, first, width):
            taken, absent = [renderer.operand(body, width) for body in bodies], renderer.neutral(self._node, width)
        for start in range(0, width, LANES):
            lanes = [min(lane, width) for lane in range(start, start + LANES)]
            values = [renderer.shuffle(x, neutral, lanes) for x, neutral in zip(taken, absent, strict=True)]
            combined = renderer.combine(self._reducer, [total.get() for total in self._totals], values)
            for total, value in zip(self._totals, combined, strict=True):
                total.set(value)

    def results(self) -> list[Operand]:
        renderer, values = self._renderer, [total.get() for total in self._totals]
        for distance in (16, 8, 4, 2, 1):
            low, high = (
                [renderer.shuffle(x, x, range(start, start + distance)) for x in values] for start in (0, distance)
            )
            values = renderer.combine(self._reducer, low, high)
        return [renderer.let(f"extractelement {value}, i32 0", value.element) for value in values]
