"""Kernels of explicit loops for the CPU. They are rendered as scalar code, which LLVM's loop vectorizer takes on."""

import math
from contextlib import ExitStack

from reprokit.backends.cpu.vectors import VectorRenderer
from reprokit.backends.llvm_writer import Operand, Writer
from reprokit.plan.kernels import Kernel

_WORK_PER_TASK = 16_384
_ROUND_BLOCK = 32


def _block_size(kernel: Kernel) -> int:
    """How many points of the last axis one task takes."""
    size = max(_WORK_PER_TASK * math.prod(axis.size for axis in kernel.axes) // max(kernel.work, 1), 1)
    return size if size < _ROUND_BLOCK else size - size % _ROUND_BLOCK


def sequential_task_extents(kernel: Kernel) -> list[int]:
    extents = [axis.size for axis in kernel.axes]
    return [*extents[:-1], -(-extents[-1] // _block_size(kernel))] if extents else []


class SequentialRenderer(VectorRenderer):
    def render(self, symbol: str) -> str:
        """The loops are a function of their own, since only its parameters can say that the buffers do not overlap."""
        arguments = "".join(f"{pointer}, " for pointer in self.pointers.values())
        self.do(f"call void @loops({arguments}i64 %first, i64 %last)")
        entry = self.function(f"i64 @{symbol}(i8** %slots, i64* %numbers, i64 %first, i64 %last)", "ret i64 0")
        Writer.__init__(self)
        # LLVM cannot vectorize a loop that holds an intrinsic of one processor.
        self.native = ()
        self.pointers = {b: Operand(f"%p{n}", pointer.element) for n, (b, pointer) in enumerate(self.pointers.items())}
        parameters = "".join(f"{pointer.type} noalias {pointer.text}, " for pointer in self.pointers.values())
        self.tasks(Operand("%first", "i64"), Operand("%last", "i64"))
        return entry + self.function(f"internal void @loops({parameters}i64 %first, i64 %last)")

    def task(self, task: Operand) -> None:
        kernel = self.kernel
        coordinates = self.unravel(task, sequential_task_extents(kernel))
        with ExitStack() as scopes:
            if kernel.axes and (size := _block_size(kernel)) > 1:
                start = self.binary("mul", coordinates[-1], size)
                end = self.smaller(self.binary("add", start, size), kernel.axes[-1].size)
                coordinates[-1] = scopes.enter_context(self.loop(start, end))
            with self.binding(dict(zip(kernel.axes, coordinates, strict=True))):
                self.statement(kernel.body)
