"""A block for each tile of a matrix product, with its operands in shared memory and its sums in registers."""

from __future__ import annotations

from collections.abc import Sequence

from reprokit.backends.cuda.coalescing import distance, index_distance
from reprokit.backends.cuda.renderer import BLOCK_THREADS, BUSY_BLOCKS, CudaRenderer, Grid
from reprokit.backends.llvm_writer import Operand, Variable, memory_type, number
from reprokit.loops import Expr, Var
from reprokit.loops.reductions import CONTRACTION_BLOCK
from reprokit.loops.simplify import rewrite
from reprokit.plan.kernels import Kernel

_SIDE = 16
"""The block is a square of threads this wide."""
_LOADS = 4
"""How many elements of each operand a thread loads for one step."""
LEAST_SPAN = 2 * _SIDE


def _register_side(kernel: Kernel, bits: int) -> int:
    """The side of one thread's square of sums. A larger one reuses more loads, but leaves fewer blocks."""
    batches, rows, columns = (axis.size for axis in kernel.axes)
    for side in (8, 4) if bits <= 32 else (4,):
        span = side * _SIDE
        if min(rows, columns) >= span and batches * (rows // span) * (columns // span) >= BUSY_BLOCKS // 2:
            return side
    return 2


class Tiles(CudaRenderer):
    """While the threads multiply one step's operands, they load the next step's into a second pair of tiles.

    A thread's rows, and its columns, lie 16 apart, so that a warp's stores coalesce. In shared memory they lie side by
    side, so that the thread reads several with one instruction.
    """

    least_resident_blocks = 2

    def __init__(self, kernel: Kernel, contraction: Expr) -> None:
        super().__init__(kernel)
        self._contraction, self._depth = contraction, contraction.axis  # type: ignore[attr-defined]
        self._side = _register_side(kernel, contraction.dtype.bits)
        self._span = self._side * _SIDE
        self._step = _LOADS * BLOCK_THREADS // self._span
        self._vector = min(self._side, 16 // contraction.dtype.itemsize, 4)
        # Padding the lines avoids bank conflicts in shared memory.
        self._pitch = self._span + self._vector
        batch, *sides = kernel.axes
        self._tiles = (batch.size, *(-(-axis.size // self._span) for axis in sides))
        self.grid = Grid(self._tiles[0] * self._tiles[1] * self._tiles[2], BLOCK_THREADS)

    def schedule(self) -> None:
        contraction, depth, (batch, row, column) = self._contraction, self._depth, self.kernel.axes
        index, size = self.counter_type(max(row.size, column.size, depth.size)), self._step * self._pitch
        tiles = [self.shared(memory_type(contraction.dtype), 2 * size) for _ in range(2)]
        block = self.unravel(self.resize(self.block, index), self._tiles)
        corner = [self.binary("mul", position, self._span) for position in block[1:]]
        own = self.unravel(self.thread, (_SIDE, _SIDE))
        if index_distance(self.kernel.store.indices[0], row) < index_distance(self.kernel.store.indices[0], column):
            own.reverse()

        def half(step: Operand) -> list[Operand]:
            parity = self.resize(self.binary("and", self.binary("udiv", step, self._step), 1), "i32")
            return [self.offset(tile, self.binary("mul", parity, size)) for tile in tiles]

        def put(step: Operand, loaded: list[list[tuple[Operand, Operand]]]) -> None:
            for tile, pairs in zip(half(step), loaded, strict=True):
                for place, value in pairs:
                    self.write(self.offset(tile, place), value)
            self.barrier()

        totals = [Variable(self, self.zero(contraction, negative=True)) for _ in range(self._side**2)]
        with self.binding({batch: block[0]}):
            put(number(0, index), self._load(corner, number(0, index)))
            with self.loop(0, depth.size, CONTRACTION_BLOCK, index) as start:
                sums = [Variable(self, self.zero(contraction)) for _ in totals]
                end = self.smaller(self.binary("add", start, CONTRACTION_BLOCK), depth.size)
                with self.loop(start, end, self._step) as step:
                    following = self.binary("add", step, self._step)
                    # After the last step there is nothing to load, so it is loaded again and never used.
                    loaded = self._load(corner, self.smaller(following, (depth.size - 1) // self._step * self._step))
                    self._multiply(half(step), own, sums)
                    put(following, loaded)
                for total, block_sum in zip(totals, sums, strict=True):
                    total.set(self.add(total.get(), block_sum.get()))
            self._finish(
                totals, [self.binary("add", a, self.resize(b, index)) for a, b in zip(corner, own, strict=True)]
            )

    def _load(self, corner: Sequence[Operand], step: Operand) -> list[list[tuple[Operand, Operand]]]:
        """This thread's share of both operands for one step: each element's place in its tile, and its value."""
        depth, (_, row, column), loaded = self._depth, self.kernel.axes, []
        for operand, axis, first in zip(self._contraction.args[1:], (row, column), corner, strict=True):
            # Adjacent threads read adjacent addresses, whichever of the two axes is contiguous.
            is_along_depth = distance(operand, depth) < distance(operand, axis)
            # Past the end of the contraction, -0.0 times +0.0 leaves every sum as it is, even a sum of -0.0.
            padding, pairs = self.zero(operand, negative=axis is row), []
            for part in range(_LOADS):
                position = self.binary("add", self.thread, part * BLOCK_THREADS)
                if is_along_depth:
                    place, line = self.unravel(position, (self._span, self._step))
                else:
                    line, place = self.unravel(position, (self._step, self._span))
                group, owner, lane = self.unravel(place, (self._side // self._vector, _SIDE, self._vector))
                across = self.scaled(self.scaled(group, self._vector, lane), _SIDE, owner)
                at, k = (self.binary("add", a, self.resize(b, a.element)) for a, b in ((first, across), (step, line)))
                inside = {
                    axis: self.smaller(at, axis.size - 1) if axis.size % self._span else at,
                    depth: self.smaller(k, depth.size - 1) if depth.size % self._step else k,
                }
                with self.binding(inside):
                    value = self.operand(self.expanded(operand))
                if depth.size % self._step:
                    value = self.select(self.binary("icmp slt", k, depth.size), value, padding)
                pairs.append((self.scaled(line, self._pitch, place), value))
            loaded.append(pairs)
        return loaded

    def _multiply(self, tiles: Sequence[Operand], own: Sequence[Operand], sums: Sequence[Variable]) -> None:
        starts = [self.offset(tile, self.binary("mul", at, self._vector)) for tile, at in zip(tiles, own, strict=True)]
        values = [total.get() for total in sums]
        for k in range(self._step):
            places = range(k * self._pitch, k * self._pitch + self._span, _SIDE * self._vector)
            lefts, rights = ([x for place in places for x in self._read_vector(start, place)] for start in starts)
            values = [
                self.multiply_add(lefts[position // self._side], rights[position % self._side], value)
                for position, value in enumerate(values)
            ]
        for total, value in zip(sums, values, strict=True):
            total.set(value)

    def _read_vector(self, tile: Operand, place: int) -> list[Operand]:
        dtype = self._contraction.dtype
        element = memory_type(dtype)
        vector = f"<{self._vector} x {element}>"
        pointer = self.convert("bitcast", self.offset(tile, place), f"{vector} addrspace(3)*")
        whole = self.let(f"load {vector}, {pointer}, align {self._vector * dtype.itemsize}", element, self._vector)
        return [self.let(f"extractelement {whole}, i32 {lane}", element) for lane in range(self._vector)]

    def _finish(self, totals: Sequence[Variable], first: Sequence[Operand]) -> None:
        """The epilogue is a loop over an array of the sums, so that its code is written once."""
        store, axes, contraction = self.kernel.store, self.kernel.axes[1:], self._contraction
        results, result = (
            self.allocate(memory_type(contraction.dtype), len(totals)),
            Var("sum", None, contraction.dtype),
        )
        for place, total in enumerate(totals):
            self.write(self.offset(results, place), total.get())
        index, value = (self.expanded(rewrite(part, {contraction: result})) for part in store.parts(Expr))
        with self.loop(0, len(totals), element=first[0].element) as position:
            inside = self.unravel(position, (self._side, self._side))
            at = [self.scaled(offset, _SIDE, start) for offset, start in zip(inside, first, strict=True)]
            is_inside = self.binary(
                "and", *(self.binary("icmp slt", a, axis.size) for a, axis in zip(at, axes, strict=True))
            )
            with (
                self.when(is_inside),
                self.binding({**dict(zip(axes, at, strict=True)), result: self.read(self.offset(results, position))}),
            ):
                self.store(self.pointers[store.buffer], index, store.buffer.size, value)
