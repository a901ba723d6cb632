"""A thread for each point of a kernel."""

from __future__ import annotations

import math

from reprokit.backends.cuda.coalescing import runs_along
from reprokit.backends.cuda.renderer import WARP, CudaRenderer, Grid, warps_per_block
from reprokit.backends.llvm_writer import Operand, Variable, memory_type, number
from reprokit.loops import Expr, Var
from reprokit.loops.expressions import postorder
from reprokit.loops.reductions import CONTRACTION_BLOCK
from reprokit.plan.kernels import Kernel


class Points(CudaRenderer):
    most_warps = 8

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.count = math.prod(axis.size for axis in kernel.axes)
        threads = WARP * warps_per_block(-(-self.count // WARP), self.most_warps)
        self.grid = Grid(-(-self.count // threads), threads)
        counter = self.counter_type(self.grid.blocks * threads)
        self.point = self.scaled(self.resize(self.block, counter), threads, self.resize(self.thread, counter))

    def schedule(self) -> None:
        with self.when(self.binary("icmp ult", self.point, self.count)), self.at_point(self.point, self.kernel.axes):
            self.statement(self.kernel.body)


def strided_contraction(kernel: Kernel) -> Expr | None:
    """A contraction for which neighbouring threads would read far apart, as for the rows of a matrix times a vector."""
    if kernel.is_sequential or not kernel.axes:
        return None
    for node in postorder([kernel.store.value], enter_binders=False):
        if node.op == "contract" and any(runs_along(x, node.args[0], kernel.axes[-1]) for x in node.args[1:]):
            return node
    return None


class Chains(Points):
    """Each thread has one chain of multiply-adds, whose order is fixed. Its warp loads the factors for it.

    The warp reads 32 consecutive steps of each thread's chain in turn, and passes them through shared memory.
    """

    # Two warps with two factors of float64 nearly fill the 48 KiB of shared memory that a block may declare.
    most_warps = 2

    def __init__(self, kernel: Kernel, contraction: Expr) -> None:
        super().__init__(kernel)
        self._contraction = contraction

    def schedule(self) -> None:
        contraction = self.expanded(self._contraction)
        # Threads past the end repeat the last point, because all of them must reach the barriers.
        with self.at_point(self.smaller(self.point, self.count - 1), self.kernel.axes):
            self.known[contraction] = self._chain(contraction)
            with self.when(self.binary("icmp ult", self.point, self.count)):
                self.statement(self.kernel.body)

    def _chain(self, node: Expr) -> Operand:
        depth, *factors = node.args
        assert isinstance(depth, Var)
        # A row of 33 puts the 32 threads' reads in different banks.
        pitch, counter = WARP + 1, self.counter_type(depth.size)
        tiles = {
            factor: self.shared(memory_type(factor.dtype), self.grid.threads * pitch)
            for factor, given in zip(factors, self._contraction.args[1:], strict=True)
            if runs_along(given, depth, self.kernel.axes[-1])
        }
        lane = self.binary("and", self.thread, WARP - 1)
        total = Variable(self, self.zero(node, negative=True))
        with self.loop(0, depth.size, CONTRACTION_BLOCK, counter) as start:
            block = Variable(self, self.zero(node))
            end = self.smaller(self.binary("add", start, CONTRACTION_BLOCK), depth.size)
            with self.loop(start, end, WARP) as step:
                k = self.smaller(self.binary("add", step, self.resize(lane, counter)), depth.size - 1)
                with self.loop(0, WARP, element="i32") as other:
                    shift = self.binary("sub", other, lane)
                    point = self.binary("add", self.point, self.resize(shift, self.point.element))
                    place = self.scaled(self.binary("add", self.thread, shift), pitch, lane)
                    with self.at_point(self.smaller(point, self.count - 1), self.kernel.axes), self.binding({depth: k}):
                        for factor, tile in tiles.items():
                            self.write(self.offset(tile, place), self.operand(factor))
                self.barrier()
                steps = WARP if depth.size % WARP == 0 else self.smaller(self.binary("sub", end, step), WARP)
                with self.loop(number(0, counter), steps, element=counter) as offset:
                    place = self.scaled(self.thread, pitch, self.resize(offset, "i32"))
                    with self.binding({depth: self.binary("add", step, offset)}):
                        left, right = (
                            self.read(self.offset(tiles[x], place)) if x in tiles else self.operand(x) for x in factors
                        )
                    block.set(self.multiply_add(left, right, block.get()))
                self.barrier()
            total.set(self.add(total.get(), block.get()))
        return total.get()
