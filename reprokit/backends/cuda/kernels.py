"""Kernels for the GPU, as NVVM IR: a thread for each element, a warp for each row, or a block for each tile."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from reprokit.backends.llvm_writer import Operand, Variable, memory_type, number
from reprokit.backends.renderer import Renderer
from reprokit.loops import Expr, Var
from reprokit.loops.expressions import postorder
from reprokit.loops.reductions import CONTRACTION_BLOCK, LANES, reducer_of
from reprokit.loops.simplify import rewrite, terms_of
from reprokit.plan.kernels import Kernel

SYMBOL = "kernel"
BLOCK_THREADS = 256
_SIDE = 16
"""A tiled kernel's block is a square of threads this wide, and loads this many steps of the contraction at a time."""
_HEADER = """target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
target triple = "nvptx64-nvidia-cuda"
"""  # noqa: E501
# In NVVM's names, `round` is to nearest even.
_NVVM_INTRINSICS = {"sqrt": "sqrt.rn", "fma": "fma.rn", "floor": "floor", "rint": "round"}


class Grid(NamedTuple):
    blocks: int
    threads: int


def _tile_side(kernel: Kernel) -> int:
    """The side of one thread's register tile.

    A larger tile reuses more loads, but leaves fewer blocks to run in parallel.
    """
    assert kernel.contraction is not None
    batches, rows, columns = (axis.size for axis in kernel.axes)
    for side in (8, 4) if kernel.contraction.dtype.bits <= 32 else (4,):
        span = side * _SIDE
        if min(rows, columns) >= span and batches * (rows // span) * (columns // span) >= 16 * side:
            return side
    return 2


def grid_of(kernel: Kernel) -> Grid:
    extents = [axis.size for axis in kernel.axes]
    if kernel.contraction is not None:
        span = _tile_side(kernel) * _SIDE
        return Grid(extents[0] * -(-extents[1] // span) * -(-extents[2] // span), BLOCK_THREADS)
    threads = math.prod(extents) if kernel.rows is None else math.prod(extents[: kernel.rows]) * LANES
    return Grid(-(-threads // BLOCK_THREADS), min(BLOCK_THREADS, -(-threads // LANES) * LANES))


class CudaRenderer(Renderer):
    narrows_scalars = True

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._kernel, self._grid = kernel, grid_of(kernel)
        self._is_whole_warp = False
        self.pointers = {b: Operand(f"%p{i}", f"{memory_type(b.dtype)}*") for i, b in enumerate(kernel.parameters)}
        self._thread, self._block = (
            self.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", "i32", 0) for name in ("tid", "ctaid")
        )

    def render(self) -> str:
        kernel = self._kernel
        if kernel.contraction is not None:
            self._tiles(kernel.contraction)
        else:
            element = self.counter_type(self._grid.blocks * self._grid.threads)
            thread = self.scaled(
                self.resize(self._block, element), self._grid.threads, self.resize(self._thread, element)
            )
            self._points(thread) if kernel.rows is None else self._rows(thread)
        types = ", ".join(pointer.type for pointer in self.pointers.values())
        parameters = ", ".join(f"{pointer.type} noalias {pointer.text}" for pointer in self.pointers.values())
        metadata = (
            "!nvvm.annotations = !{!0}\n!nvvmir.version = !{!1}\n"
            f'!0 = !{{void ({types})* @{SYMBOL}, !"kernel", i32 1, !"maxntidx", i32 {self._grid.threads}}}\n'
            "!1 = !{i32 2, i32 0}\n"
        )
        return _HEADER + self.function(f"void @{SYMBOL}({parameters})") + metadata

    def float_intrinsic(self, op: str, operands: Sequence[Operand]) -> Operand:
        element = operands[0].element
        return self.call(f"llvm.nvvm.{_NVVM_INTRINSICS[op]}.{element[0]}", element, 0, *operands)

    def barrier(self) -> None:
        self.call("llvm.nvvm.barrier0", "void", 0)

    @contextmanager
    def _within(self, position: Operand, axes: Sequence[Var]) -> Iterator[None]:
        with (
            self.when(self.binary("icmp ult", position, math.prod(axis.size for axis in axes))),
            self.at_point(position, axes),
        ):
            yield

    def _points(self, thread: Operand) -> None:
        with self._within(thread, self._kernel.axes):
            self.statement(self._kernel.body)

    def _rows(self, thread: Operand) -> None:
        kernel = self._kernel
        outer, inner = kernel.axes[: kernel.rows], kernel.axes[kernel.rows :]
        count = math.prod(axis.size for axis in inner)
        with self._within(self.binary("udiv", thread, LANES), outer):
            self._is_whole_warp = True
            self.hoist([self.expanded(kernel.store.value)])
            self._is_whole_warp = False
            lane = self.resize(self.binary("and", self._thread, LANES - 1), self.counter_type(count))
            with self.loop(lane, number(count, lane.element), LANES) as position, self.at_point(position, inner):
                self.statement(kernel.body)

    def reduce(self, node: Expr) -> list[Operand]:
        """Where a warp computes one result, its 32 threads are the 32 lanes of the numerics contract."""
        if not self._is_whole_warp:
            return super().reduce(node)
        axis, *bodies = node.args
        assert isinstance(axis, Var)
        self.hoist(bodies)
        reducer, totals = reducer_of(node), [Variable(self, value) for value in self.neutral(node, 0)]
        self._is_whole_warp = False
        with (
            self.loop(self.binary("and", self._thread, LANES - 1), axis.size, LANES, "i32") as k,
            self.binding({axis: k}),
        ):
            values = [self.operand(body) for body in bodies]
            for total, value in zip(
                totals, self.combine(reducer, [total.get() for total in totals], values), strict=True
            ):
                total.set(value)
        self._is_whole_warp = True
        values = [total.get() for total in totals]
        for distance in (16, 8, 4, 2, 1):
            values = self.combine(reducer, values, [self._exchange("down", value, distance) for value in values])
        return [self._exchange("idx", value, 0) for value in values]

    def _exchange(self, mode: str, value: Operand, lane: int) -> Operand:
        """The value that another lane holds. The hardware moves 32 bits at a time."""
        integer = {"float": "i32", "double": "i64"}.get(value.element, value.element)
        bits = self.convert("bitcast", value, integer)
        words = [bits] if integer != "i64" else [bits, self.binary("lshr", bits, 32)]
        rest = (number(lane, "i32"), number(LANES - 1, "i32"))
        moved = [
            self.resize(
                self.call(
                    f"llvm.nvvm.shfl.sync.{mode}.i32",
                    "i32",
                    0,
                    number(-1, "i32"),
                    self.resize(word, "i32", False),
                    *rest,
                ),
                integer,
                False,
            )
            for word in words
        ]
        joined = moved[0] if len(moved) == 1 else self.binary("or", moved[0], self.binary("shl", moved[1], 32))
        return self.convert("bitcast", joined, value.element)

    def _shared(self, name: str, element: str, count: int) -> Operand:
        array = f"[{count} x {element}]"
        self.declarations[f"@{name} = internal addrspace(3) global {array} undef, align 16"] = None
        return self.let(
            f"getelementptr {array}, {array} addrspace(3)* @{name}, i32 0, i32 0", f"{element} addrspace(3)*"
        )

    def _tiles(self, contraction: Expr) -> None:
        (batch, row, column), (depth, left, right) = self._kernel.axes, contraction.args
        assert isinstance(depth, Var)
        side = _tile_side(self._kernel)
        span, index = side * _SIDE, self.counter_type(max(row.size, column.size, depth.size))
        # Padding the rows avoids bank conflicts in shared memory.
        pitch = span + 4
        tiles = [self._shared(name, memory_type(contraction.dtype), _SIDE * pitch) for name in ("left", "right")]
        block = self.unravel(
            self.resize(self._block, index), (batch.size, -(-row.size // span), -(-column.size // span))
        )
        corner = [self.binary("mul", position, span) for position in block[1:]]
        thread = self.resize(self._thread, index)
        own = [self.binary("mul", position, side) for position in self.unravel(thread, (_SIDE, _SIDE))]
        totals = [Variable(self, self.zero(contraction, negative=True)) for _ in range(side * side)]
        with self.binding({batch: block[0]}):
            with self.loop(0, depth.size, CONTRACTION_BLOCK, index) as start:
                sums = [Variable(self, self.zero(contraction)) for _ in totals]
                end = self.smaller(self.binary("add", start, CONTRACTION_BLOCK), depth.size)
                with self.loop(start, end, _SIDE) as step:
                    for operand, axis, tile, first in zip((left, right), (row, column), tiles, corner, strict=True):
                        self._fill(tile, pitch, operand, axis, first, depth, step, thread, side)
                    self.barrier()
                    with self.loop(0, _SIDE, element=index) as k:
                        lines = [
                            self.offset(tile, self.scaled(k, pitch, place))
                            for tile, place in zip(tiles, own, strict=True)
                        ]
                        lefts, rights = ([self.read(self.offset(line, i)) for i in range(side)] for line in lines)
                        for position, total in enumerate(sums):
                            total.set(self.multiply_add(lefts[position // side], rights[position % side], total.get()))
                    self.barrier()
                for total, block_sum in zip(totals, sums, strict=True):
                    total.set(self.add(total.get(), block_sum.get()))
            self._epilogue(
                contraction, totals, [self.binary("add", a, b) for a, b in zip(corner, own, strict=True)], side
            )

    def _fill(
        self,
        tile: Operand,
        pitch: int,
        operand: Expr,
        axis: Var,
        first: Operand,
        depth: Var,
        step: Operand,
        thread: Operand,
        side: int,
    ) -> None:
        """Loads are coalesced: adjacent threads read adjacent addresses, whichever of the two axes is contiguous."""
        loads = [node for node in postorder([operand]) if node.op == "load"]
        runs_along_depth = any(terms_of(load.args[0])[0].get(depth) == 1 for load in loads)
        # Past the end of the contraction, -0.0 times +0.0 leaves every sum as it is, even a sum of -0.0.
        padding = self.zero(operand, negative=axis is self._kernel.axes[1])
        for part in range(side):
            position = self.binary("add", thread, part * BLOCK_THREADS)
            if runs_along_depth:
                across, along = self.unravel(position, (side * _SIDE, _SIDE))
            else:
                along, across = self.unravel(position, (_SIDE, side * _SIDE))
            k = self.binary("add", step, along)
            with self.binding(
                {
                    axis: self.smaller(self.binary("add", first, across), axis.size - 1),
                    depth: self.smaller(k, depth.size - 1),
                }
            ):
                value = self.select(
                    self.binary("icmp slt", k, depth.size), self.operand(self.expanded(operand)), padding
                )
            self.write(self.offset(tile, self.scaled(along, pitch, across)), value)

    def _epilogue(self, contraction: Expr, totals: Sequence[Variable], corner: Sequence[Operand], side: int) -> None:
        store, axes = self._kernel.store, self._kernel.axes[1:]
        results, result = (
            self.allocate(memory_type(contraction.dtype), len(totals)),
            Var("sum", None, contraction.dtype),
        )
        for place, total in enumerate(totals):
            self.write(self.offset(results, place), total.get())
        index, value = (self.expanded(rewrite(part, {contraction: result})) for part in store.parts(Expr))
        with self.loop(0, len(totals), element=corner[0].element) as position:
            at = [self.binary("add", a, b) for a, b in zip(corner, self.unravel(position, (side, side)), strict=True)]
            is_inside = self.binary(
                "and", *(self.binary("icmp slt", a, axis.size) for a, axis in zip(at, axes, strict=True))
            )
            with (
                self.when(is_inside),
                self.binding({**dict(zip(axes, at, strict=True)), result: self.read(self.offset(results, position))}),
            ):
                self.store(self.pointers[store.buffer], index, store.buffer.size, value)
