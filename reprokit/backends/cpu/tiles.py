"""Matmul and convolution on the CPU: one register tile, fed by a packed right operand and an unpacked left one.

A task is one panel of columns by one chunk of rows. It accumulates in a scratch tile, 256 steps of the contraction at a
time, and the fused epilogue then reads the sums from there. A right operand that is not a load, such as weights of
4 bits, is decoded into a second scratch tile for each 256 steps.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from reprokit.backends.cpu.target import Target
from reprokit.backends.cpu.vectors import VectorRenderer
from reprokit.backends.llvm_writer import Operand, Variable, memory_type, number
from reprokit.ir.types import float32
from reprokit.loops import Buffer, Expr, Var
from reprokit.loops.reductions import CONTRACTION_BLOCK
from reprokit.loops.simplify import affine, integer, rewrite, substitute, terms_of
from reprokit.plan.kernels import Kernel, byte_size
from reprokit.plan.schedule import stride_in

_MOST_CHUNK_ROWS, _LEAST_CHUNK_ROWS, _WANTED_TASKS = 132, 48, 12
_PREFETCHED_BYTES = 1 << 18
_LEAST_WORK_FOR_TALL_TILES = 50_000
"""A taller tile takes milliseconds more to compile, and would save less than a microsecond."""


class Tiles(NamedTuple):
    batches: int
    panels: int
    chunks: int
    panel_width: int
    chunk_rows: int
    tile_rows: int

    @classmethod
    def of(cls, kernel: Kernel, target: Target) -> Tiles:
        assert kernel.contraction is not None
        batches, rows, columns = (axis.size for axis in kernel.axes)
        width = target.panel_width(kernel.contraction.dtype, columns)
        tile = min(target.tile_rows(width // target.lanes(kernel.contraction.dtype)), rows)
        if kernel.work < _LEAST_WORK_FOR_TALL_TILES:
            tile = min(tile, 4)
        panels = -(-columns // width)
        chunks = max(
            -(-rows // _MOST_CHUNK_ROWS), min(-(-_WANTED_TASKS // (batches * panels)), rows // _LEAST_CHUNK_ROWS)
        )
        chunk_rows = -(-rows // (chunks * tile)) * tile
        return cls(batches, panels, -(-rows // chunk_rows), width, chunk_rows, tile)

    @property
    def tasks(self) -> int:
        return math.prod(self[:3])


class TileRenderer(VectorRenderer):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        assert kernel.contraction is not None
        self._tiles, self._contraction = Tiles.of(kernel, target), kernel.contraction
        self._batch, self._row, self._column = kernel.axes
        depth, self._left, self._right = kernel.contraction.args
        assert isinstance(depth, Var)
        self._is_paired = self._left.op == "cast"
        """Whether the factors are int16, of which two steps are taken at once."""
        if self._is_paired:
            self._left, self._right = self._left.args[0], self._right.args[0]
        self._depth, self._lanes = depth, target.lanes(kernel.contraction.dtype)
        terms, offset = terms_of(self._left.args[0])
        self._row_part = affine([(term, c) for term, c in terms.items() if depth not in term.free], offset)
        self._depth_part = affine([(term, c) for term, c in terms.items() if depth in term.free])
        self._scratch = Buffer(kernel.contraction.dtype, [self._tiles.chunk_rows * self._tiles.panel_width])
        self.pointers[self._scratch] = self.allocate(memory_type(self._scratch.dtype), self._scratch.size)
        self._is_decoded = self._right.op != "load"
        if self._is_decoded:
            self._decoded = Buffer(kernel.contraction.dtype, [CONTRACTION_BLOCK * self._tiles.panel_width])
            self.pointers[self._decoded] = self.allocate(memory_type(self._decoded.dtype), self._decoded.size)

    def task(self, task: Operand) -> None:
        tiles = self._tiles
        # Each thread gets a range of consecutive tasks, so this order divides the larger operand among the threads.
        if self._row.size > self._column.size:
            batch, chunk, panel = self.unravel(task, (tiles.batches, tiles.chunks, tiles.panels))
        else:
            batch, panel, chunk = self.unravel(task, (tiles.batches, tiles.panels, tiles.chunks))
        first_row = self.binary("mul", chunk, tiles.chunk_rows)
        rows = self.smaller(self.binary("sub", number(self._row.size), first_row), tiles.chunk_rows)
        with self.binding({self._batch: batch}):
            with self.loop(0, self._depth.size, CONTRACTION_BLOCK) as start:
                self._block(panel, first_row, rows, start)
            full_panels, rest = divmod(self._column.size, tiles.panel_width)
            is_full = self.binary("icmp slt", panel, full_panels)
            for holds, columns in ((True, tiles.panel_width * bool(full_panels)), (False, rest)):
                if columns:
                    with self.when(is_full, holds):
                        self._epilogue(
                            Var("panel", full_panels) if holds else integer(full_panels),
                            panel,
                            columns,
                            first_row,
                            rows,
                        )

    def _block(self, panel: Operand, first_row: Operand, rows: Operand, start: Operand) -> None:
        tiles, number_of_panel = self._tiles, Var("panel", self._tiles.panels)
        count = self.smaller(self.binary("sub", number(self._depth.size), start), CONTRACTION_BLOCK)
        if self._is_decoded:
            right = self._decode(panel, start, count)
        else:
            position = substitute(self._right.args[0], {self._column: affine([(number_of_panel, tiles.panel_width)])})
            with self.binding({number_of_panel: panel, self._depth: start}):
                right = self.offset(self.pointers[self._right.value], self.operand(self.expanded(position)))
        offsets = None
        if stride_in(self._depth_part, self._depth) is None:
            # A convolution's input offsets are not evenly spaced. They are the same for every row, so they go in a
            # table.
            offsets = self.allocate("i64", CONTRACTION_BLOCK)
            with self.loop(0, count) as k, self.binding({self._depth: self.binary("add", start, k)}):
                self.write(self.offset(offsets, k), self.operand(self.expanded(self._depth_part)))
        rest = self._row.size % tiles.tile_rows
        tiled_rows = self.binary("sub", rows, self.binary("urem", rows, tiles.tile_rows))
        with self.loop(0, tiled_rows, tiles.tile_rows) as row:
            self._tile(tiles.tile_rows, first_row, row, right, offsets, start, count)
        if rest:
            with self.when(self.binary("icmp slt", tiled_rows, rows)):
                self._tile(rest, first_row, tiled_rows, right, offsets, start, count)

    def _decode(self, panel: Operand, start: Operand, count: Operand) -> Operand:
        """Lanes past the last column hold whatever their loads give. No result is read from them."""
        width = self._tiles.panel_width
        number_of_panel, line, lane = (
            Var("panel", self._tiles.panels),
            Var("line", CONTRACTION_BLOCK),
            Var("lane", width),
        )
        value = self.expanded(substitute(self._right, {self._column: affine([(number_of_panel, width), (lane, 1)])}))
        position = self.expanded(affine([(line, width), (lane, 1)]))
        with self.binding({number_of_panel: panel}):
            self.hoist([position, value])
            with self.loop(0, count) as k, self.binding({line: k, self._depth: self.binary("add", start, k)}):
                self.hoist([position, value])
                with self.vector_loop(lane, self.target.lanes(float32)):
                    self.store(self.pointers[self._decoded], position, self._decoded.size, value)
        return self.pointers[self._decoded]

    def _tile(
        self,
        height: int,
        first_row: Operand,
        row: Operand,
        right: Operand,
        offsets: Operand | None,
        start: Operand,
        count: Operand,
    ) -> None:
        width, lanes = self._tiles.panel_width, self._lanes
        lefts = []
        for distance in range(height):
            with self.binding({self._row: self.binary("add", self.binary("add", first_row, row), distance)}):
                lefts.append(self.offset(self.pointers[self._left.value], self.operand(self.expanded(self._row_part))))
        sums = [[Variable(self, self.zero(self._contraction, lanes)) for _ in range(0, width, lanes)] for _ in lefts]
        steps, is_packed = 1 + self._is_paired, self._is_decoded or self._is_paired
        right_step = width if is_packed else stride_in(self._right.args[0], self._depth) or 0
        with self.loop(0, count, steps) as k:
            if offsets is None:
                along = self.binary("mul", self.binary("add", start, k), stride_in(self._depth_part, self._depth) or 0)
            else:
                along = self.read(self.offset(offsets, k))
            line = self.offset(right, self.binary("mul", k, right_step))
            vectors = [self.read(self.offset(line, steps * column), steps * lanes) for column in range(0, width, lanes)]
            if (
                right_step == width
                and not self._is_decoded
                and byte_size(self._right.value) >= _PREFETCHED_BYTES
                and height == self._tiles.tile_rows
            ):
                self._prefetch(right, row, k, count)
            for left, totals in zip(lefts, sums, strict=True):
                address = self.offset(left, along)
                factor = self._pair_in_each_lane(address) if self._is_paired else self.splat(self.read(address), lanes)
                for vector, total in zip(vectors, totals, strict=True):
                    total.set((self._add_pairs if self._is_paired else self.multiply_add)(factor, vector, total.get()))
        corner = self.offset(self.pointers[self._scratch], self.binary("mul", row, width))
        places = [
            (self.offset(corner, r * width + v * lanes), total)
            for r, totals in enumerate(sums)
            for v, total in enumerate(totals)
        ]
        if self._depth.size > CONTRACTION_BLOCK:
            with self.when(self.binary("icmp ne", start, 0)):
                for place, total in places:
                    total.set(self.add(self.read(place, lanes), total.get()))
        for place, total in places:
            self.write(place, total.get())

    def _pair_in_each_lane(self, address: Operand) -> Operand:
        pair = self.let(f"load i32, {self.convert('bitcast', address, 'i32*')}, align 2", "i32")
        return self.let(f"bitcast {self.splat(pair, self._lanes)} to <{2 * self._lanes} x i16>", "i16", 2 * self._lanes)

    def _add_pairs(self, left: Operand, right: Operand, total: Operand) -> Operand:
        """LLVM makes this one `pmaddwd`, or the like of it on other CPUs. Unlike `pmaddubsw`, that never saturates."""
        products = self.binary("mul", self.resize(left, "i32"), self.resize(right, "i32"))
        even, odd = (self.shuffle(products, products, range(parity, products.width, 2)) for parity in (0, 1))
        return self.add(self.add(even, odd), total)

    def _prefetch(self, right: Operand, row: Operand, k: Operand, count: Operand) -> None:
        """Prefetch the next block of the packed operand. Each tile of the chunk prefetches a different part of it."""
        tiles = self._tiles
        step = -(-tiles.panel_width // max(min(tiles.chunk_rows, self._row.size) // tiles.tile_rows, 1))
        turn = self.binary("mul", self.binary("udiv", row, tiles.tile_rows), count)
        ahead = self.scaled(self.binary("add", turn, k), step, self.binary("mul", count, tiles.panel_width))
        self.prefetch(self.offset(right, ahead), 2)

    def _epilogue(self, panel: Expr, panel_value: Operand, columns: int, first_row: Operand, rows: Operand) -> None:
        width, store = self._tiles.panel_width, self.kernel.store
        lane, inner_row = Var("lane", columns), Var("row", self._tiles.chunk_rows)
        # One column may stand for no axis at all, so that its position has no lane. It is then stored as a scalar.
        place = lane if columns > 1 else integer(0)
        done = {
            self._column: affine([(panel, width), (place, 1)]),
            self._contraction: self._scratch[affine([(inner_row, width), (place, 1)])],
        }
        position, value = (self.expanded(rewrite(part, done)) for part in store.parts(Expr))
        with self.binding({panel: panel_value} if isinstance(panel, Var) else {}):
            self.hoist([position, value])
            with (
                self.loop(0, rows) as row,
                self.binding({inner_row: row, self._row: self.binary("add", first_row, row)}),
            ):
                self.hoist([position, value])
                with self.vector_loop(lane, self.target.lanes(float32)):
                    self.store(self.pointers[store.buffer], position, store.buffer.size, value)
