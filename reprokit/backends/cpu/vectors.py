"""Kernels for the CPU, with one loop variable at a time spread over the lanes of a vector."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce

from reprokit.backends.cpu.target import Target
from reprokit.backends.llvm_writer import Operand, Variable, memory_type, number, suffix
from reprokit.backends.renderer import Renderer, fits_32_bits
from reprokit.ir.types import float32, float64
from reprokit.loops import Expr, Var
from reprokit.loops.expressions import BINDERS, postorder
from reprokit.loops.reductions import LANES, reducer_of
from reprokit.loops.simplify import rewrite, substitute, terms_of, within
from reprokit.loops.tensors import loaded_tensors
from reprokit.plan.kernels import Kernel
from reprokit.plan.schedule import stride_in

_ELEMENTS_PER_TASK = 4096
_WIDEST_SHUFFLED_STRIDE = 4
_LEAST_INTERLEAVED_WORK = 100_000
_LEAST_GUARDS = 3
LEAST_STREAMED_BYTES = 1 << 24
_CACHE_LINE, _PREFETCHED_LINES, _LEAST_PREFETCHED = 64, 48, 1 << 21


def _bits(element: str) -> int:
    return int(suffix(element)[1:])


def _is_streamed(kernel: Kernel, target: Target) -> bool:
    """Whether the output is too large for any cache, and is better written past them."""
    if kernel.kind in ("sequential", "tiled") or not kernel.axes or target.vector_bytes < 32:
        return False
    itemsize, points = kernel.store.buffer.dtype.itemsize, math.prod(axis.size for axis in kernel.axes)
    return itemsize >= 4 and points * itemsize >= LEAST_STREAMED_BYTES and kernel.axes[-1].size >= 256


def task_extents(kernel: Kernel) -> list[int]:
    """The loops that are shared out among threads."""
    extents = [axis.size for axis in kernel.axes]
    if kernel.is_sequential or kernel.rows is not None or not extents:
        return extents[: kernel.rows]
    return [*extents[:-1], -(-extents[-1] // _ELEMENTS_PER_TASK)]


class VectorRenderer(Renderer):
    """Renders `i64 kernel(slots, slot numbers, first task, last task)`."""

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

    def render(self, symbol: str) -> str:
        if not self.kernel.is_sequential:
            self.hoist([self.expanded(self.kernel.store.value)])
        self.tasks(Operand("%first", "i64"), Operand("%last", "i64"))
        if self.is_streamed:
            # Such stores are not ordered with the later ones that tell other threads of them.
            self.call("llvm.x86.sse.sfence", "void", 0)
        return self.function(f"i64 @{symbol}(i8** %slots, i64* %numbers, i64 %first, i64 %last)", "ret i64 0")

    def tasks(self, first: Operand, last: Operand) -> None:
        with self.loop(first, last) as task:
            self.task(task)

    def task(self, task: Operand) -> None:
        kernel = self.kernel
        if kernel.is_sequential:
            with self.at_point(task, kernel.axes):
                self.statement(kernel.body)
            return
        coordinates = self.unravel(task, task_extents(kernel))
        block = coordinates.pop() if kernel.rows is None and kernel.axes else None
        inner, parts = kernel.axes[len(coordinates) :], list(map(self.expanded, kernel.store.parts(Expr)))
        with self.binding(dict(zip(kernel.axes, coordinates, strict=False))):
            if guards := self._guards():
                all_hold = reduce(partial(self.binary, "and"), map(self.value, guards))
                for holds in (True, False):
                    with self.when(all_hold, holds), self.binding({}):
                        self.known.update(dict.fromkeys(guards if holds else (), number(1, "i1")))
                        self._store_over(inner, block, *parts)
            elif kernel.rows:
                self._with_last_apart(kernel.axes[kernel.rows - 1], parts, partial(self._store_over, inner, block))
            else:
                self._store_over(inner, block, *parts)
        return None

    def _with_last_apart(self, axis: Var, parts: Sequence[Expr], render: Callable[..., None]) -> None:
        """Only the last chunk of a long reduction needs its mask, so the others get a copy of the code without."""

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
        """The tests for the padding of a window. Most tasks lie inside it, and get a copy of the code without them."""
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
                    width = max(self._vectors_at_once(axis, value) * self.target.lanes(float32), 16 * self.is_streamed)
                    scopes.enter_context(self.vector_loop(axis, width, block, position=position))
                else:
                    scopes.enter_context(self.binding({axis: scopes.enter_context(self.loop(0, axis.size))}))
            self.store(self.pointers[target], position, target.size, value)

    def _vectors_at_once(self, axis: Var, value: Expr) -> int:
        """An inner loop down columns should use several cache lines of each row that it visits."""
        has_inner_loop = any(node.op in BINDERS for node in postorder([value], self.known))
        return 4 if has_inner_loop and axis.size >= 8 * self.target.lanes(float32) else self._chains(axis, [value])

    def _chains(self, axis: Var, values: Sequence[Expr]) -> int:
        """The steps of a polynomial wait for each other, so several vectors take them side by side."""
        nodes = [node for node in postorder(values, self.known) if axis in node.free]
        steps = sum(node.op == "fma" for node in nodes)
        if not 4 <= steps <= 32 or self.kernel.work < _LEAST_INTERLEAVED_WORK:
            return 1
        if any(node.op in BINDERS or node.dtype is float64 for node in nodes):
            return 1
        most, lanes = 4 if steps <= 12 and self.target.registers > 16 else 2, self.target.lanes(float32)
        # The last vector steps back, which must not repeat much.
        fitting = (n for n in (most, 2) if n * lanes <= axis.size and -axis.size % (n * lanes) <= axis.size // 8)
        return next(fitting, 1)

    @contextmanager
    def lanes(self, axis: Var, first: Operand, width: int) -> Iterator[None]:
        element = "i32" if fits_32_bits(axis) else "i64"
        steps = Operand(f"<{', '.join(f'{element} {lane}' for lane in range(width))}>", element, width)
        outer, self._lane, self._first_lane = (self._lane, self._first_lane), axis, first
        with self.binding({axis: self.binary("add", self.splat(self.resize(first, element), width), steps)}):
            yield
        self._lane, self._first_lane = outer

    @contextmanager
    def vector_loop(
        self,
        axis: Var,
        width: int,
        block: Operand | None = None,
        block_size: int = _ELEMENTS_PER_TASK,
        position: Expr | None = None,
    ) -> Iterator[None]:
        """Over the whole axis or one block. The last vector steps back to fit, so no lane is ever masked off.

        Given the `position` that is stored to, the blocks of a streamed output are moved to start at cache lines.
        """
        width = min(width, axis.size)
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
            # A long expression fills the processor's window before the next load enters it, so that would wait.
            line = _CACHE_LINE * 8 // _bits(element)
            for ahead in range(0, width, line):
                self.prefetch(self.offset(pointer, self.binary("add", first, _PREFETCHED_LINES * line + ahead)), 3)
        if 0 < abs(step) <= _WIDEST_SHUFFLED_STRIDE and within(index, size):
            reach = (width - 1) * step
            whole = self.read(self.offset(pointer, self.binary("add", first, min(reach, 0))), abs(reach) + 1)
            return (
                whole
                if step == 1
                else self.shuffle(whole, whole, [lane * step - min(reach, 0) for lane in range(width)])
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

    def float_intrinsic(self, op: str, operands: Sequence[Operand]) -> Operand:
        if op != "scale":
            return super().float_intrinsic(op, operands)
        width, lanes = operands[0].width, self.target.lanes(float32)
        whole = [self.splat(x, width or lanes) for x in (operands[0], operands[2])]
        # Nothing is masked off, and the thread's rounding mode holds.
        options = Operand("poison", "float", lanes), number(-1, "i16"), number(4, "i32")
        result = whole[0]
        for start in range(0, result.width, lanes):
            taken = [min(start + lane, result.width - 1) for lane in range(lanes)]
            arguments = (self.shuffle(x, x, taken) for x in whole)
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
        if not (self.is_streamed and is_output) or vector.width * _bits(vector.element) % (8 * _CACHE_LINE):
            return self.write(address, vector)
        is_aligned = self.binary("icmp eq", self._bytes_to_line(address), 0)
        assert self._lane is not None
        if self._lane.size * _bits(vector.element) % (8 * _CACHE_LINE):
            # A line that is written both ways is slow, so those near the ragged ends of a row go through the cache.
            inner = self.binary("sub", self._first_lane, vector.width)
            is_inner = self.binary("icmp ule", inner, max(self._lane.size - 3 * vector.width, 0))
            is_aligned = self.binary("and", is_aligned, is_inner)
        for holds, write in ((True, self.write_past_caches), (False, self.write)):
            with self.when(is_aligned, holds):
                write(address, vector)
        return None

    def _bytes_to_line(self, address: Operand) -> Operand:
        negated = self.binary("sub", number(0), self.convert("ptrtoint", address, "i64"))
        return self.binary("and", negated, _CACHE_LINE - 1)

    def shift_to_line(self, axis: Var, position: Expr, width: int) -> Operand | None:
        """If the output is streamed: the first place along `axis` at which it starts a cache line."""
        output = self.kernel.store.buffer
        if not self.is_streamed or stride_in(position, axis) != 1 or width * output.dtype.itemsize % _CACHE_LINE:
            return None
        with self.binding({axis: number(0)}):
            address = self.offset(self.pointers[output], self.operand(position))
        if axis.size * output.dtype.itemsize % _CACHE_LINE:
            # The lines around the end of the row will go through the cache, and the stores behind would wait for them.
            line = _CACHE_LINE // output.dtype.itemsize
            for place in range(axis.size - 2 * width, axis.size + 2 * width + line, line):
                self.prefetch(self.offset(address, place), 3)
        return self.binary("udiv", self._bytes_to_line(address), output.dtype.itemsize)

    def stage(self, node: Expr) -> Operand:
        axis, body = node.args
        assert isinstance(axis, Var) and not self.width_of(node)
        self.hoist([body])
        row = self.allocate(memory_type(node.dtype), axis.size)
        if any(inner.op in BINDERS for inner in postorder([body], self.known)):
            with self.loop(0, axis.size) as position, self.binding({axis: position}):
                self._with_last_apart(axis, [body], partial(self.store, row, axis, axis.size))
        else:
            with self.vector_loop(axis, self._chains(axis, [body]) * self.target.lanes(float32)):
                self.store(row, axis, axis.size, body)
                self._fetch_ahead(axis, body)
        return row

    def _fetch_ahead(self, axis: Var, body: Expr) -> None:
        """While a stage computes, memory is idle. So it fetches the output's row, and the input's next one."""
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
                for lane in range(0, self.value(axis).width, _CACHE_LINE // buffer.dtype.itemsize):
                    self.prefetch(self.offset(self.pointers[buffer], self.binary("add", found[0], ahead + lane)), 2)

    def reduce(self, node: Expr) -> list[Operand]:
        if self.width_of(node):
            return super().reduce(node)
        axis, *bodies = node.args
        assert isinstance(axis, Var)
        self.hoist(bodies)
        totals, width = LaneTotals(self, node), max(self._chains(axis, bodies) * self.target.lanes(float32), LANES)
        whole = axis.size - axis.size % width
        if whole:
            with self.loop(0, whole, width) as first:
                totals.take_in(first, width)
        if whole < axis.size:
            totals.take_in(number(whole), axis.size - whole)
        return totals.results()


class LaneTotals:
    """A reduction to a single result, for which the 32 lanes of the contract are those of a vector."""

    def __init__(self, renderer: VectorRenderer, node: Expr) -> None:
        self._renderer, self._node, self._reducer = renderer, node, reducer_of(node)
        self._totals = [Variable(renderer, value) for value in renderer.neutral(node, LANES)]

    def take_in(self, first: Operand, width: int) -> None:
        """The elements from `first`, which is a multiple of the lanes."""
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
