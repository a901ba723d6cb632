"""32 threads for each row. They are the 32 lanes of the numerics contract's reductions."""

from __future__ import annotations

import math

from reprokit.backends.cuda.coalescing import runs_along
from reprokit.backends.cuda.renderer import BLOCK_THREADS, BUSY_BLOCKS, CudaRenderer, Grid, warps_per_block
from reprokit.backends.llvm_writer import Operand, memory_type, number
from reprokit.loops import Expr, Var
from reprokit.loops.expressions import postorder
from reprokit.loops.reductions import CHUNK, LANES, reducer_of
from reprokit.plan.kernels import Kernel

MOST_STAGED_BYTES = 16 << 10
"""For one row. A block keeps the stages of all its rows in shared memory."""
_SHARED_BYTES = 32 << 10
_COLUMNS = BLOCK_THREADS // LANES
_LEAST_SHARED_REDUCTION = 128


def _row_loops(kernel: Kernel, depth: int) -> list[Expr]:
    """The reductions and stages that are computed once for each point of the leading axes."""
    outer = set(kernel.axes[:depth])
    return [node for node in postorder([kernel.store.value]) if node.op in ("reduce", "stage") and node.free <= outer]


def _length(node: Expr) -> int:
    return node.args[0].size  # type: ignore[attr-defined]


def row_depth(kernel: Kernel) -> int | None:
    """How many leading axes select a row, or None if a thread for each point is parallel enough."""
    if kernel.is_sequential or kernel.rows is not None:
        return kernel.rows
    is_few = math.prod(axis.size for axis in kernel.axes) < BUSY_BLOCKS * BLOCK_THREADS
    is_long = any(_length(node) >= _LEAST_SHARED_REDUCTION for node in _row_loops(kernel, len(kernel.axes)))
    return len(kernel.axes) if is_few and is_long else None


class Rows(CudaRenderer):
    """A row's threads are one warp, which combines its lanes by shuffles.

    Where neighbouring rows lie side by side in memory, as for column sums, a warp takes 4 lanes of 8 rows instead, and
    the lanes are combined in shared memory.
    """

    def __init__(self, kernel: Kernel, depth: int) -> None:
        super().__init__(kernel)
        self._outer, self._inner = kernel.axes[:depth], kernel.axes[depth:]
        self._rows, self._length = (math.prod(axis.size for axis in axes) for axes in (self._outer, self._inner))
        loops = _row_loops(kernel, depth)
        staged = sum(_length(node) * node.dtype.itemsize for node in loops if node.op == "stage")
        most = min(_COLUMNS, _SHARED_BYTES // max(staged, 1))
        adjacent = [
            axis
            for axis in self._outer
            if any(runs_along(body, axis, node.args[0]) for node in loops for body in node.args[1:])
        ]
        self._is_across = bool(adjacent) and most == _COLUMNS
        if self._is_across:
            self._outer = (*(axis for axis in self._outer if axis is not adjacent[-1]), adjacent[-1])
        # A long row with little to reduce is cut into pieces, and each piece repeats the reductions.
        is_cheap = sum(map(_length, loops)) <= CHUNK and not self._is_across
        self._pieces = -(-self._length // CHUNK) if is_cheap else 1
        self._width = _COLUMNS if self._is_across else warps_per_block(self._rows * self._pieces, most)
        self._blocks = -(-self._rows // self._width)
        self.grid = Grid(self._blocks * self._pieces, self._width * LANES)
        if self._is_across:
            self._lane, self._row = self.unravel(self.thread, (LANES, self._width))
        else:
            self._row, self._lane = self.unravel(self.thread, (self._width, LANES))
        self._exchanges: dict[str, Operand] = {}
        self._is_together = False

    def schedule(self) -> None:
        counter = self.counter_type(max(self._rows, self._length))
        piece, block = (self.resize(part, counter) for part in self.unravel(self.block, (self._pieces, self._blocks)))
        row = self.scaled(block, self._width, self.resize(self._row, counter))
        # Rows past the end repeat the last one, because all threads must reach the barriers.
        with self.at_point(self.smaller(row, self._rows - 1), self._outer):
            self._is_together = True
            self.hoist([self.expanded(self.kernel.store.value)])
            self._is_together = False
            start, end = self.resize(self._lane, counter), number(self._length, counter)
            if self._pieces > 1:
                start, end = self.scaled(piece, CHUNK, start), self.smaller(self.scaled(piece, CHUNK, CHUNK), end)
            with (
                self.when(self.binary("icmp slt", row, self._rows)),
                self.loop(start, end, LANES) as position,
                self.at_point(position, self._inner),
            ):
                self.statement(self.kernel.body)

    def stage(self, node: Expr) -> Operand:
        axis, body = node.args
        assert self._is_together and isinstance(axis, Var)
        self.hoist([body])
        rows = self.shared(memory_type(node.dtype), self._width * axis.size)
        own = self.offset(rows, self.binary("mul", self._row, axis.size))
        self._is_together = False
        self.each_of_lane(
            axis, self._lane, [body], lambda k: self.write(self.offset(own, k), self.stored_form(body, 0))
        )
        self._is_together = True
        self.barrier()
        return own

    def reduce(self, node: Expr) -> list[Operand]:
        if not self._is_together:
            return super().reduce(node)
        self.hoist(node.args[1:])
        self._is_together = False
        values, reducer = self.reduce_lane(node, self._lane), reducer_of(node)
        self._is_together = True
        if not self._is_across:
            for distance in (16, 8, 4, 2, 1):
                values = self.combine(reducer, values, [self.exchange("down", value, distance) for value in values])
            return [self.exchange("idx", value, 0) for value in values]
        lanes = [list(lane) for lane in zip(*map(self._of_every_lane, values), strict=True)]
        while len(lanes) > 1:
            half = len(lanes) // 2
            lanes = [self.combine(reducer, *pair) for pair in zip(lanes[:half], lanes[half:], strict=True)]
        return lanes[0]

    def _of_every_lane(self, value: Operand) -> list[Operand]:
        if value.element not in self._exchanges:
            self._exchanges[value.element] = self.shared(value.element, self.grid.threads)
        posts = self._exchanges[value.element]
        self.write(self.offset(posts, self.thread), value)
        self.barrier()
        own = self.offset(posts, self._row)
        values = [self.read(self.offset(own, lane * self._width)) for lane in range(LANES)]
        self.barrier()
        return values
