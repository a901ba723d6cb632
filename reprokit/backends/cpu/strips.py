"""Explicit loops whose independent iterations lie side by side in memory, as in a scan down columns.

LLVM vectorizes only innermost loops. Here a strip of the last parallel axis is one vector through all the inner ones.
"""

from __future__ import annotations

from reprokit.backends.cpu.target import Target
from reprokit.backends.cpu.vectors import VectorRenderer
from reprokit.backends.llvm_writer import Operand, Variable, memory_type
from reprokit.loops import Block, Expr, For, Store
from reprokit.loops.expressions import BINDERS, postorder
from reprokit.loops.simplify import within
from reprokit.loops.statements import Locals, Statement
from reprokit.plan.kernels import Kernel
from reprokit.plan.schedule import stride_in

_LEAST_LANES, _STRIP_BYTES = 4, 256


def _strip_width(kernel: Kernel) -> int:
    """Zero unless all lanes take one path, and store side by side or to scalars of their own."""
    parts = list(kernel.body.walk())
    scalars = {buffer for part in parts if isinstance(part, Locals) for buffer in part.buffers}
    if not kernel.axes or not any(isinstance(part, For) for part in parts) or any(x.size != 1 for x in scalars):
        return 0
    lane = kernel.axes[-1]

    def fits(part: Statement) -> bool:
        if isinstance(part, Store):
            is_adjacent = part.buffer in scalars or stride_in(part.indices[0], lane) == 1
            return is_adjacent and within(part.indices[0], part.buffer.size)
        return part.extent.op == "const" if isinstance(part, For) else isinstance(part, Block | Locals)

    def is_plain(node: Expr) -> bool:
        """What is read from a scalar differs between lanes, so it may not give an address."""
        indices = postorder(node.args) if node.op == "load" else ()
        return node.op not in BINDERS and not any(x.op == "load" and x.value in scalars for x in indices)

    stores = [part for part in parts if isinstance(part, Store)]
    nodes = postorder([*kernel.body.expressions(), *(part.buffer[part.indices] for part in stores)])
    if lane.size < _LEAST_LANES or not all(map(fits, parts)) or not all(map(is_plain, nodes)):
        return 0
    return min(lane.size, _STRIP_BYTES // max(4, *(part.buffer.dtype.itemsize for part in stores)))


def strip_task_extents(kernel: Kernel) -> list[int] | None:
    """None if the kernel is not one to run in strips."""
    extents, width = [axis.size for axis in kernel.axes], kernel.is_sequential and _strip_width(kernel)
    return [*extents[:-1], -(-extents[-1] // width)] if width else None


class StripRenderer(VectorRenderer):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self._scalars: dict[Operand, Variable] = {}

    def task(self, task: Operand) -> None:
        axes, width = self.kernel.axes, _strip_width(self.kernel)
        *outer, strip = self.unravel(task, strip_task_extents(self.kernel) or [])
        full, rest = divmod(axes[-1].size, width)
        # An iteration must run once only, so the last strip cannot overlap the one before, as a map's does.
        is_full, first = self.binary("icmp slt", strip, full), self.binary("mul", strip, width)
        with self.binding(dict(zip(axes, outer, strict=False))):
            for holds, lanes in ((True, width), (False, rest)):
                if lanes:
                    with self.when(is_full, holds), self.lanes(axes[-1], first, lanes):
                        self.statement(self.kernel.body)

    def statement(self, statement: Statement) -> None:
        if not isinstance(statement, Locals):
            return super().statement(statement)
        for buffer in statement.buffers:
            # The pointer only names the scalar. Its lanes are kept in registers.
            self.pointers[buffer] = Operand(self.name(), "")
            zeros = Operand("zeroinitializer", memory_type(buffer.dtype), self.value(self.kernel.axes[-1]).width)
            self._scalars[self.pointers[buffer]] = Variable(self, zeros)
        return self.statement(statement.body)

    def load(self, pointer: Operand, index: Expr, size: int) -> Operand:
        return self._scalars[pointer].get() if pointer in self._scalars else super().load(pointer, index, size)

    def store(self, pointer: Operand, index: Expr, size: int, value: Expr) -> None:
        if pointer not in self._scalars:
            return super().store(pointer, index, size, value)
        return self._scalars[pointer].set(self.stored_form(value, self.value(self.kernel.axes[-1]).width))
