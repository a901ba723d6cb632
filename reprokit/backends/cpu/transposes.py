"""Kernels that read across the direction in which they write: square tiles are turned in registers."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import NamedTuple

from reprokit.backends.cpu.target import Target
from reprokit.backends.cpu.vectors import VectorRenderer
from reprokit.backends.llvm_writer import Operand, memory_type
from reprokit.loops import Buffer, Expr, Var
from reprokit.loops.expressions import BINDERS, postorder
from reprokit.loops.simplify import affine, rewrite, within
from reprokit.plan.kernels import Kernel
from reprokit.plan.schedule import stride_in

_TILES_PER_SIDE = 4
"""A task is a square of tiles, so that both the lines it reads and those it writes stay in the cache."""
_MOST_TURNED = 4


class Turn(NamedTuple):
    """The axis along which some loads run, where the store runs along the last one."""

    across: Var
    loads: list[Expr]
    side: int

    @classmethod
    def of(cls, kernel: Kernel, target: Target) -> Turn | None:
        if kernel.kind != "map" or len(kernel.axes) < 2 or stride_in(kernel.store.indices[0], kernel.axes[-1]) != 1:
            return None
        nodes, last = list(postorder([kernel.store.value])), kernel.axes[-1]
        strided = [
            n
            for n in nodes
            if n.op == "load" and abs(stride_in(n.args[0], last) or 0) > 4 and within(n.args[0], n.value.size)
        ]
        for across in kernel.axes[:-1] if not any(node.op in BINDERS for node in nodes) else ():
            loads = [load for load in strided if stride_in(load.args[0], across) == 1][:_MOST_TURNED]
            side = min(target.vector_bytes // 4, 1 << min(across.size, last.size).bit_length() - 1)
            if loads and side >= 4:
                return cls(across, loads, side)
        return None

    def task_extents(self, kernel: Kernel) -> list[int]:
        span = self.side * _TILES_PER_SIDE
        others = [axis.size for axis in kernel.axes[:-1] if axis is not self.across]
        return [*others, -(-self.across.size // span), -(-kernel.axes[-1].size // span)]


class TransposeRenderer(VectorRenderer):
    def task(self, task: Operand) -> None:
        kernel, turn = self.kernel, Turn.of(self.kernel, self.target)
        assert turn is not None
        last, side, span = kernel.axes[-1], turn.side, turn.side * _TILES_PER_SIDE
        *outer, row_block, column_block = self.unravel(task, turn.task_extents(kernel))

        def tiles(block: Operand, axis: Var) -> AbstractContextManager[Operand]:
            start = self.binary("mul", block, span)
            return self.loop(start, self.smaller(self.binary("add", start, span), axis.size), side)

        # The last tile of a side steps back to fit.
        corner = top, left = Var("top", turn.across.size - side + 1), Var("left", last.size - side + 1)
        row, lane = Var("row", side), Var("lane", side)
        moved: dict[Expr, Expr] = {turn.across: affine([(top, 1), (row, 1)]), last: affine([(left, 1), (lane, 1)])}
        sources = [self.expanded(rewrite(load.args[0], dict(moved))) for load in turn.loads]
        turned = [Buffer(load.dtype, [side * side]) for load in turn.loads]
        self.pointers.update({tile: self.allocate(memory_type(tile.dtype), tile.size) for tile in turned})
        moved |= {load: tile[affine([(row, side), (lane, 1)])] for load, tile in zip(turn.loads, turned, strict=True)}
        position, value = (self.expanded(rewrite(part, moved)) for part in kernel.store.parts(Expr))
        others = [axis for axis in kernel.axes[:-1] if axis is not turn.across]
        with (
            self.binding(dict(zip(others, outer, strict=True))),
            tiles(row_block, turn.across) as first_row,
            tiles(column_block, last) as first_column,
        ):
            starts = [
                self.smaller(first, axis.size - 1)
                for first, axis in zip((first_row, first_column), corner, strict=True)
            ]
            with self.binding(dict(zip(corner, starts, strict=True))):
                for load, source, tile in zip(turn.loads, sources, turned, strict=True):
                    self._turn(self.pointers[load.value], source, row, lane, self.pointers[tile])
                with self.loop(0, side) as number, self.binding({row: number}), self.vector_loop(lane):
                    self.store(self.pointers[kernel.store.buffer], position, kernel.store.buffer.size, value)

    def _turn(self, pointer: Operand, source: Expr, row: Var, lane: Var, tile: Operand) -> None:
        side, half = row.size, row.size // 2
        with self.binding({row: Operand("0", "i64"), lane: Operand("0", "i64")}):
            start = self.offset(pointer, self.operand(source))
        lines = [self.read(self.offset(start, number * (stride_in(source, lane) or 0)), side) for number in range(side)]
        # Interleaving the first half of the lines with the second, once for each bit of the side, transposes them.
        orders = [[offset + place // 2 + place % 2 * side for place in range(side)] for offset in (0, half)]
        for _ in range(side.bit_length() - 1):
            lines = [
                self.shuffle(a, b, order) for a, b in zip(lines[:half], lines[half:], strict=True) for order in orders
            ]
        for number, line in enumerate(lines):
            self.write(self.offset(tile, number * side), line)
