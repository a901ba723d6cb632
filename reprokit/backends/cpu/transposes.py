"""Kernels whose loads are contiguous along another axis than their store: square tiles are transposed in registers."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import NamedTuple

from reprokit.backends.cpu.lanes import LINE_ELEMENTS
from reprokit.backends.cpu.target import Target
from reprokit.backends.cpu.vectors import VectorRenderer
from reprokit.backends.llvm_writer import Operand, memory_type
from reprokit.loops import Buffer, Expr, Var
from reprokit.loops.expressions import BINDERS, postorder
from reprokit.loops.simplify import affine, rewrite, within
from reprokit.plan.kernels import Kernel, byte_size
from reprokit.plan.schedule import MOST_TRANSPOSED, stride_in

_TASK_SIDE = 64
"""A task is a square, so that both the lines it reads and those it writes stay in the cache."""
_LEAST_FETCHED_BYTES = 1 << 20


class Transposition(NamedTuple):
    """The loads that are contiguous along the axis `across`, while the store is contiguous along the last axis."""

    across: Var
    loads: list[Expr]
    side: int

    @classmethod
    def of(cls, kernel: Kernel, target: Target) -> Transposition | None:
        if kernel.kind != "map" or len(kernel.axes) < 2 or stride_in(kernel.store.indices[0], kernel.axes[-1]) != 1:
            return None
        nodes, last = list(postorder([kernel.store.value])), kernel.axes[-1]
        strided = [
            n
            for n in nodes
            if n.op == "load" and abs(stride_in(n.args[0], last) or 0) > 4 and within(n.args[0], n.value.size)
        ]
        for across in kernel.axes[:-1] if not any(node.op in BINDERS for node in nodes) else ():
            loads = [load for load in strided if stride_in(load.args[0], across) == 1][:MOST_TRANSPOSED]
            side = min(target.vector_bytes // 4, 1 << min(across.size, last.size).bit_length() - 1)
            if loads and side >= 4:
                return cls(across, loads, side)
        return None

    def task_extents(self, kernel: Kernel) -> list[int]:
        others = [axis.size for axis in kernel.axes[:-1] if axis is not self.across]
        return [*others, *(-(-axis.size // _TASK_SIDE) for axis in (self.across, kernel.axes[-1]))]


class TransposeRenderer(VectorRenderer):
    """Transposes the strided loads into a block on the stack, and computes the output's rows from that block.

    A block is one tile. For a streamed output it is a whole task, because each row's cache lines then start at a
    different column.
    """

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        transposition = Transposition.of(kernel, target)
        assert transposition is not None
        self._transposition, self._last = transposition, kernel.axes[-1]
        self.is_streamed &= transposition.across.size >= _TASK_SIDE
        self._rows, self._pitch = (
            (_TASK_SIDE, _TASK_SIDE + LINE_ELEMENTS) if self.is_streamed else (transposition.side,) * 2
        )
        self._blocks = [Buffer(load.dtype, [self._rows * self._pitch]) for load in transposition.loads]
        self.pointers.update({own: self.allocate(memory_type(own.dtype), own.size) for own in self._blocks})

    def task(self, task: Operand) -> None:
        across, last, side = self._transposition.across, self._last, self._transposition.side
        *others, row_tasks, column_tasks = self._transposition.task_extents(self.kernel)
        if self.is_streamed:
            # Non-temporal stores need no locality, so consecutive tasks follow the order of the input.
            *outer, column_task, row_task = self.unravel(task, [*others, column_tasks, row_tasks])
        else:
            *outer, row_task, column_task = self.unravel(task, [*others, row_tasks, column_tasks])

        def blocks(own: Operand, axis: Var, step: int) -> AbstractContextManager[Operand]:
            start = self.binary("mul", own, _TASK_SIDE)
            return self.loop(start, self.smaller(self.binary("add", start, _TASK_SIDE), axis.size), step)

        with (
            self.binding(dict(zip((axis for axis in self.kernel.axes[:-1] if axis is not across), outer, strict=True))),
            blocks(row_task, across, self._rows) as row,
            blocks(column_task, last, _TASK_SIDE if self.is_streamed else side) as column,
        ):
            # The last block along an axis overlaps the one before, so that it is never partial.
            top, left = self.smaller(row, across.size - self._rows), self.smaller(column, last.size - self._pitch)
            self._block(top, left, column_task)

    def _block(self, top: Operand, left: Operand, column_task: Operand) -> None:
        (across, loads, side), last, store = self._transposition, self._last, self.kernel.store
        row, corner = Var("row", self._rows), Var("left", last.size)
        place = affine([(row, self._pitch), (last, 1), (corner, -1)])
        transposed: dict[Expr, Expr] = {load: own[place] for load, own in zip(loads, self._blocks, strict=True)}
        position, value = (self.expanded(rewrite(part, transposed)) for part in store.parts(Expr))
        with (
            self.loop(0, self._pitch, side) as column,
            self.loop(0, self._rows, side) as down,
            self.binding({across: self.binary("add", top, down), last: self.binary("add", left, column)}),
        ):
            for load, own in zip(loads, self._blocks, strict=True):
                self._transpose_tile(load, self.offset(self.pointers[own], self.scaled(down, self._pitch, column)))
        with (
            self.loop(0, self._rows) as down,
            self.binding({row: down, across: self.binary("add", top, down), corner: left}),
            self.vector_loop(last, LINE_ELEMENTS, column_task, _TASK_SIDE, position)
            if self.is_streamed
            else self.lanes(last, left, side),
        ):
            self.store(self.pointers[store.buffer], position, store.buffer.size, value)
            if not self.is_streamed and byte_size(store.buffer) >= 5 * _LEAST_FETCHED_BYTES:
                with self.binding({last: self.binary("add", left, 2 * LINE_ELEMENTS)}):
                    self.prefetch(self.offset(self.pointers[store.buffer], self.operand(position)), 3)

    def load(self, pointer: Operand, index: Expr, size: int) -> Operand:
        """A block is always read within its bounds, though the ranges of the variables do not show it."""
        if all(pointer != self.pointers[own] for own in self._blocks):
            return super().load(pointer, index, size)
        progression = self.progression(index)
        assert progression is not None
        return self.read(self.offset(pointer, progression[0]), self.value(index).width)

    def _transpose_tile(self, load: Expr, target: Operand) -> None:
        side = self._transposition.side
        start = self.offset(self.pointers[load.value], self.operand(self.expanded(load.args[0])))
        stride = stride_in(load.args[0], self._last) or 0
        lines = [self.read(self.offset(start, number * stride), side) for number in range(side)]
        if byte_size(load.value) >= _LEAST_FETCHED_BYTES:
            # The hardware prefetcher cannot track this many streams, so each tile prefetches the same tile of the next
            # task.
            ahead = _TASK_SIDE if self.is_streamed else _TASK_SIDE * stride
            for number in range(side):
                self.prefetch(self.offset(start, number * stride + ahead), 2)
        # Shuffles within four lanes are the cheap ones. So blocks of 4 x 4 are transposed first, and then moved whole.
        blocks = [self._interleaved(lines[start : start + 4], 1) for start in range(0, side, 4)]
        for column in range(4):
            for number, line in enumerate(self._interleaved([block[column] for block in blocks], 4)):
                self.write(self.offset(target, (4 * number + column) * self._pitch), line)

    def _interleaved(self, lines: list[Operand], unit: int) -> list[Operand]:
        """Transpose each square of as many units of lanes as there are lines.

        Interleaving the first half of the lines with the second, once for each bit of their number, does that.
        """
        width, span, half = lines[0].width, len(lines) * unit, len(lines) // 2
        low = [n - n % span + n % span // (2 * unit) * unit + n % unit + n // unit % 2 * width for n in range(width)]
        for _ in range(len(lines).bit_length() - 1):
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines = [self.shuffle(a, b, [n + shift for n in low]) for a, b in pairs for shift in (0, span // 2)]
        return lines
