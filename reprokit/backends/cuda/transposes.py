"""A block for each square of a kernel that reads across the direction in which it writes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from reprokit.backends.cuda.coalescing import FAR, runs_along
from reprokit.backends.cuda.renderer import BLOCK_THREADS, WARP, CudaRenderer, Grid
from reprokit.backends.llvm_writer import Operand, memory_type, scalar_type
from reprokit.loops import Expr, Var
from reprokit.loops.expressions import postorder
from reprokit.plan.kernels import Kernel

_MOST_TURNED = 4
"""Squares of float64 for this many loads fit in shared memory."""


def transposed_loads(kernel: Kernel) -> tuple[Var, list[Expr]] | None:
    """An axis other than the last, and the loads that are contiguous along it."""
    if kernel.is_sequential or not kernel.axes or kernel.axes[-1].size < FAR:
        return None
    loads = [node for node in postorder([kernel.store.value], enter_binders=False) if node.op == "load"]
    for axis in reversed(kernel.axes[:-1]):
        if axis.size >= FAR and (found := [load for load in loads if runs_along(load, axis, kernel.axes[-1])]):
            return axis, found[:_MOST_TURNED]
    return None


class Transposes(CudaRenderer):
    """The block reads a square of each such load along one side, into shared memory, and uses it along the other."""

    def __init__(self, kernel: Kernel, across: Var, loads: list[Expr]) -> None:
        super().__init__(kernel)
        self._sides, self._loads = (across, kernel.axes[-1]), loads
        self._extents = [-(-axis.size // WARP) if axis in set(self._sides) else axis.size for axis in kernel.axes]
        self.grid = Grid(math.prod(self._extents), BLOCK_THREADS)

    def schedule(self) -> None:
        loads = [self.expanded(load) for load in self._loads]
        # A row of 33 puts a column's elements in different banks.
        squares = [self.shared(memory_type(load.dtype), WARP * (WARP + 1)) for load in loads]
        with self._each_point(is_reading=True) as place:
            for load, square in zip(loads, squares, strict=True):
                self.write(self.offset(square, place), self.stored_form(load, 0))
        self.barrier()
        with self._each_point(is_reading=False) as place:
            for load, square in zip(loads, squares, strict=True):
                self.known[load] = self.resize(self.read(self.offset(square, place)), scalar_type(load.dtype))
            self.statement(self.kernel.body)

    @contextmanager
    def _each_point(self, is_reading: bool) -> Iterator[Operand]:
        """Binds the axes to each of this thread's points of the square, and gives its place in shared memory."""
        counter, warps = self.counter_type(max(axis.size for axis in self.kernel.axes)), BLOCK_THREADS // WARP
        coordinates = (self.resize(part, counter) for part in self.unravel(self.block, self._extents))
        at = dict(zip(self.kernel.axes, coordinates, strict=True))
        warp, lane = self.unravel(self.thread, (warps, WARP))
        with self.loop(0, WARP, warps, "i32") as first:
            line = self.binary("add", first, warp)
            inside = (lane, line) if is_reading else (line, lane)
            for axis, offset in zip(self._sides, inside, strict=True):
                at[axis] = self.scaled(at[axis], WARP, self.resize(offset, counter))
            is_inside = self.binary("and", *(self.binary("icmp slt", at[axis], axis.size) for axis in self._sides))
            with self.when(is_inside), self.binding(at):
                yield self.scaled(inside[0], WARP + 1, inside[1])
