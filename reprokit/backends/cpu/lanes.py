"""Vector values in a CPU kernel, and how they are loaded, stored and prefetched."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from reprokit.backends.cpu.memory import CACHE_LINE
from reprokit.backends.cpu.target import Target
from reprokit.backends.llvm_writer import Operand, memory_type, number, suffix
from reprokit.backends.renderer import Renderer, fits_32_bits
from reprokit.ir.types import float32
from reprokit.loops import Expr, Var
from reprokit.loops.expressions import postorder
from reprokit.loops.simplify import substitute, terms_of, within
from reprokit.plan.kernels import Kernel
from reprokit.plan.schedule import stride_in

_WIDEST_SHUFFLED_STRIDE = 4
LEAST_STREAMED_BYTES = 1 << 24
LINE_ELEMENTS = CACHE_LINE // 4
"""A number of lanes that fills whole cache lines in every dtype that is streamed."""
_PREFETCHED_LINES, _LEAST_PREFETCHED = 48, 1 << 21


def _bits(element: str) -> int:
    return int(suffix(element)[1:])


def _is_streamed(kernel: Kernel, target: Target) -> bool:
    """Whether the output is *streamed*: too large for any cache, and so written with non-temporal stores."""
    if kernel.kind in ("sequential", "tiled") or not kernel.axes or target.vector_bytes < 32:
        return False
    itemsize, points = kernel.store.buffer.dtype.itemsize, math.prod(axis.size for axis in kernel.axes)
    return itemsize >= 4 and points * itemsize >= LEAST_STREAMED_BYTES and kernel.axes[-1].size >= 256


class LaneRenderer(Renderer):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__()
        self.kernel, self.target = kernel, target
        self.native = ("scale",) if target.has("avx512f") else ()
        self.is_streamed = _is_streamed(kernel, target)
        self._lane: Var | None = None
        self._first_lane = number(0)
        for position, buffer in enumerate(kernel.parameters):
            slot = self.read(self.offset(Operand("%numbers", "i64*"), position))
            address = self.read(self.offset(Operand("%slots", "i8**"), slot))
            self.pointers[buffer] = self.convert("bitcast", address, f"{memory_type(buffer.dtype)}*")

    @contextmanager
    def lanes(self, axis: Var, first: Operand, width: int) -> Iterator[None]:
        element = "i32" if fits_32_bits(axis) else "i64"
        steps = Operand(f"<{', '.join(f'{element} {lane}' for lane in range(width))}>", element, width)
        outer, self._lane, self._first_lane = (self._lane, self._first_lane), axis, first
        with self.binding({axis: self.binary("add", self.splat(self.resize(first, element), width), steps)}):
            yield
        self._lane, self._first_lane = outer

    def progression(self, index: Expr) -> tuple[Operand, int] | None:
        """The first lane's index and the step between lanes, if that is constant."""
        terms, offset = terms_of(index)
        step = terms.pop(self._lane, 0)  # type: ignore[arg-type]
        if not step or any(self.value(term).width for term in terms):
            return None
        return self.scaled(self._first_lane, step, self.affine(terms, offset, "i64", 0)), step

    def load(self, pointer: Operand, index: Expr, size: int) -> Operand:
        width, element = self.value(index).width, pointer.element[:-1]
        first, step = (self.progression(index) if width else None) or (number(0), 0)
        if step == 1 and size >= _LEAST_PREFETCHED:
            # A long expression fills the reorder buffer, so without a prefetch the next load would be issued too late.
            line = CACHE_LINE * 8 // _bits(element)
            for ahead in range(0, width, line):
                self.prefetch(self.offset(pointer, self.binary("add", first, _PREFETCHED_LINES * line + ahead)), 3)
        if 0 < abs(step) <= _WIDEST_SHUFFLED_STRIDE and within(index, size):
            return (
                self.read(self.offset(pointer, first), width)
                if step == 1
                else self._strided(pointer, first, step, width)
            )
        if step == 1 and fits_32_bits(index) and size < 1 << 31:
            inside = self.binary("icmp ult", self.operand(index, width, "i32"), size)
            arguments = (
                self.offset(pointer, first),
                number(1, "i32"),
                inside,
                Operand("zeroinitializer", element, width),
            )
            return self.call(f"llvm.masked.load.{suffix(element, width)}.p0", element, width, *arguments)
        return super().load(pointer, index, size)

    def _strided(self, pointer: Operand, first: Operand, step: int, width: int) -> Operand:
        """Two loads of whole vectors that overlap, since one of the exact span would be cut into many."""
        lowest, span = min((width - 1) * step, 0), (width - 1) * abs(step) + 1
        half = 1 << span.bit_length() - 1
        low, high = (
            self.read(self.offset(pointer, self.binary("add", first, lowest + n)), half) for n in (0, span - half)
        )
        places = [lane * step - lowest for lane in range(width)]
        return self.shuffle(low, high, [place if place < half else place + 2 * half - span for place in places])

    def float_intrinsic(self, op: str, operands: Sequence[Operand]) -> Operand:
        if op != "scale":
            return super().float_intrinsic(op, operands)
        width, lanes = operands[0].width, self.target.lanes(float32)
        vectors = [self.splat(x, width or lanes) for x in (operands[0], operands[2])]
        # Nothing is masked off, and the thread's rounding mode holds.
        options = Operand("poison", "float", lanes), number(-1, "i16"), number(4, "i32")
        result = vectors[0]
        for start in range(0, result.width, lanes):
            taken = [min(start + lane, result.width - 1) for lane in range(lanes)]
            arguments = (self.shuffle(x, x, taken) for x in vectors)
            part = self.call("llvm.x86.avx512.mask.scalef.ps.512", "float", lanes, *arguments, *options)
            every = range(result.width)
            spread = self.shuffle(part, part, [lane % lanes for lane in every])
            result = self.shuffle(result, spread, [lane + result.width * (lane >= start) for lane in every])
        return result if width else self.let(f"extractelement {result}, i32 0", "float")

    def prefetch(self, address: Operand, locality: int) -> None:
        untyped = self.convert("bitcast", address, "i8*")
        self.call("llvm.prefetch.p0", "void", 0, untyped, *(number(n, "i32") for n in (0, locality, 1)))

    def gather(self, pointer: Operand, position: Operand) -> Operand:
        if not position.width:
            return super().gather(pointer, position)
        element, width = pointer.element[:-1], position.width
        arguments = (
            self.offset(pointer, position),
            number(1, "i32"),
            self.splat(number(1, "i1"), width),
            Operand("poison", element, width),
        )
        return self.call(f"llvm.masked.gather.{suffix(element, width)}.v{width}p0", element, width, *arguments)

    def store(self, pointer: Operand, index: Expr, size: int, value: Expr) -> None:
        width = self.value(index).width
        if not width:
            return super().store(pointer, index, size, value)
        assert within(index, size)
        stored, progression = self.stored_form(value, width), self.progression(index)
        if progression and progression[1] == 1:
            return self._write_vector(pointer, progression[0], stored)
        arguments = (
            stored,
            self.offset(pointer, self.value(index)),
            number(1, "i32"),
            self.splat(number(1, "i1"), width),
        )
        self.call(f"llvm.masked.scatter.{suffix(stored.element, width)}.v{width}p0", "void", 0, *arguments)
        return None

    def _write_vector(self, pointer: Operand, first: Operand, vector: Operand) -> None:
        address, is_output = self.offset(pointer, first), pointer == self.pointers[self.kernel.written[0]]
        if not (self.is_streamed and is_output) or vector.width * _bits(vector.element) % (8 * CACHE_LINE):
            return self.write(address, vector)
        is_aligned = self.binary("icmp eq", self._bytes_to_line(address), 0)
        assert self._lane is not None
        if self._lane.size * _bits(vector.element) % (8 * CACHE_LINE):
            # Mixing both kinds of store in one cache line is slow, so the unaligned ends of a row use ordinary stores.
            inner = self.binary("sub", self._first_lane, vector.width)
            is_inner = self.binary("icmp ule", inner, max(self._lane.size - 3 * vector.width, 0))
            is_aligned = self.binary("and", is_aligned, is_inner)
        for holds, write in ((True, self.write_non_temporal), (False, self.write)):
            with self.when(is_aligned, holds):
                write(address, vector)
        return None

    def _bytes_to_line(self, address: Operand) -> Operand:
        negated = self.binary("sub", number(0), self.convert("ptrtoint", address, "i64"))
        return self.binary("and", negated, CACHE_LINE - 1)

    def shift_to_line(self, axis: Var, position: Expr, width: int) -> Operand | None:
        """If the output is streamed: the first index along `axis` whose address is aligned to a cache line."""
        output = self.kernel.store.buffer
        if not self.is_streamed or stride_in(position, axis) != 1 or width * output.dtype.itemsize % CACHE_LINE:
            return None
        with self.binding({axis: number(0)}):
            address = self.offset(self.pointers[output], self.operand(position))
        if axis.size * output.dtype.itemsize % CACHE_LINE:
            # The end of the row uses ordinary stores. A cache miss there would stall the non-temporal stores after
            # them.
            line = CACHE_LINE // output.dtype.itemsize
            for place in range(axis.size - 2 * width, axis.size + 2 * width + line, line):
                self.prefetch(self.offset(address, place), 3)
        return self.binary("udiv", self._bytes_to_line(address), output.dtype.itemsize)

    def prefetch_rows(self, axis: Var, body: Expr) -> None:
        """A stage is compute-bound, so it prefetches the output's current row and the input's next row."""
        kernel, output = self.kernel, self.kernel.store.buffer
        if not kernel.rows or len(kernel.axes) != kernel.rows + 1 or kernel.axes[-1].size != axis.size:
            return
        places = [
            (node.value, node.args[0], stride_in(node.args[0], kernel.axes[-2]))
            for node in postorder([body])
            if node.op == "load" and stride_in(node.args[0], axis) == 1
        ]
        if not self.is_streamed:
            places.append((output, self.expanded(substitute(kernel.store.indices[0], {kernel.axes[-1]: axis})), 0))
        for buffer, position, ahead in places:
            if buffer.size >= _LEAST_PREFETCHED and ahead is not None and (found := self.progression(position)):
                for lane in range(0, self.value(axis).width, CACHE_LINE // buffer.dtype.itemsize):
                    self.prefetch(self.offset(self.pointers[buffer], self.binary("add", found[0], ahead + lane)), 2)
