"""What all of the GPU's schedules share: the kernel's frame in NVVM IR, shared memory, barriers and shuffles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from reprokit.backends.llvm_writer import Operand, Variable, memory_type, number
from reprokit.backends.renderer import Renderer
from reprokit.loops import Expr, Var
from reprokit.loops.expressions import postorder
from reprokit.loops.reductions import LANES, reducer_of
from reprokit.plan.kernels import Kernel

SYMBOL = "kernel"
WARP, BLOCK_THREADS = 32, 256
BUSY_BLOCKS = 256
"""About two blocks for each multiprocessor of a large GPU. One PTX serves every GPU, so this is not asked of it."""
HEADER = """target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
target triple = "nvptx64-nvidia-cuda"
!nvvmir.version = !{!1}
!1 = !{i32 2, i32 0}
"""  # noqa: E501
_LOADS_AHEAD = 4
# In NVVM's names, `round` is to nearest even.
_NVVM_INTRINSICS = {"sqrt": "sqrt.rn", "fma": "fma.rn", "floor": "floor", "rint": "round"}


class Grid(NamedTuple):
    blocks: int
    threads: int


def warps_per_block(warps: int, most: int = BLOCK_THREADS // WARP) -> int:
    """Few warps go in small blocks, which spreads them over more multiprocessors."""
    return max(1, min(most, 1 << max(warps // BUSY_BLOCKS, 1).bit_length() - 1))


class CudaRenderer(Renderer):
    """A schedule sets `grid` when it is made, and writes the kernel's body in `schedule`."""

    narrows_scalars = True
    grid: Grid
    schedule: Callable[..., None]
    least_resident_blocks = 0
    """If set, the assembler limits a thread's registers so that this many blocks fit on a multiprocessor."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.pointers = {b: Operand(f"%p{i}", f"{memory_type(b.dtype)}*") for i, b in enumerate(kernel.parameters)}
        self.thread, self.block = (
            self.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", "i32", 0) for name in ("tid", "ctaid")
        )

    def render(self) -> str:
        self.schedule()
        types = ", ".join(pointer.type for pointer in self.pointers.values())
        parameters = ", ".join(f"{pointer.type} noalias {pointer.text}" for pointer in self.pointers.values())
        limits = f'!"maxntidx", i32 {self.grid.threads}'
        if self.least_resident_blocks:
            limits += f', !"minctasm", i32 {self.least_resident_blocks}'
        metadata = f'!nvvm.annotations = !{{!0}}\n!0 = !{{void ({types})* @{SYMBOL}, !"kernel", i32 1, {limits}}}\n'
        return HEADER + self.function(f"void @{SYMBOL}({parameters})") + metadata

    def float_intrinsic(self, op: str, operands: Sequence[Operand]) -> Operand:
        element = operands[0].element
        return self.call(f"llvm.nvvm.{_NVVM_INTRINSICS[op]}.{element[0]}", element, 0, *operands)

    def barrier(self) -> None:
        self.call("llvm.nvvm.barrier0", "void", 0)

    def shared(self, element: str, count: int) -> Operand:
        """A new array in the block's shared memory."""
        array, name = f"[{count} x {element}]", self.name()
        self.declarations[f"@{name} = internal addrspace(3) global {array} undef, align 16"] = None
        return self.let(
            f"getelementptr {array}, {array} addrspace(3)* @{name}, i32 0, i32 0", f"{element} addrspace(3)*"
        )

    def exchange(self, mode: str, value: Operand, lane: int) -> Operand:
        """The value that another thread of the warp holds. The hardware moves 32 bits at a time."""
        integer = {"float": "i32", "double": "i64"}.get(value.element, value.element)
        bits = self.convert("bitcast", value, integer)
        words = [bits] if integer != "i64" else [bits, self.binary("lshr", bits, 32)]
        mask, rest = number(-1, "i32"), (number(lane, "i32"), number(WARP - 1, "i32"))
        moved = [
            self.resize(
                self.call(f"llvm.nvvm.shfl.sync.{mode}.i32", "i32", 0, mask, self.resize(word, "i32", False), *rest),
                integer,
                False,
            )
            for word in words
        ]
        joined = moved[0] if len(moved) == 1 else self.binary("or", moved[0], self.binary("shl", moved[1], 32))
        return self.convert("bitcast", joined, value.element)

    def reduce_lane(self, node: Expr, lane: Operand) -> list[Operand]:
        """The partial result of one of the numerics contract's 32 lanes."""
        axis, *bodies = node.args
        assert isinstance(axis, Var)
        totals = [Variable(self, value) for value in self.neutral(node, 0)]
        self.each_of_lane(axis, lane, bodies, lambda _: self._take_in(node, totals, list(map(self.operand, bodies))))
        return [total.get() for total in totals]

    def each_of_lane(self, axis: Var, lane: Operand, bodies: Sequence[Expr], work: Callable[[Operand], None]) -> None:
        """`work` for every 32nd step of the axis. The loads of several steps are started before any is waited for."""
        loads = [node for node in postorder(bodies, self.known, enter_binders=False) if node.op == "load"]
        ahead = min(_LOADS_AHEAD if loads else 1, -(-axis.size // LANES))
        with self.loop(lane, axis.size, ahead * LANES, "i32") as first:
            steps, loaded = [self.binary("add", first, turn * LANES) for turn in range(ahead)], []
            is_whole = axis.size % (ahead * LANES) == 0
            for k in steps:
                with self.binding({axis: k if is_whole else self.smaller(k, axis.size - 1)}):
                    loaded.append({load: self.value(load) for load in loads})
            for k, values in zip(steps, loaded, strict=True):
                with (
                    nullcontext() if is_whole or k is steps[0] else self.when(self.binary("icmp slt", k, axis.size)),
                    self.binding({axis: k}),
                ):
                    self.known |= values
                    work(k)

    def reduce(self, node: Expr) -> list[Operand]:
        """One thread walks the contract's tree of lanes depth first, so it needs no array of 32 partial results."""

        def subtree(first: Operand, distance: int) -> list[Operand]:
            if distance == LANES:
                return self.reduce_lane(node, first)
            totals = [Variable(self, value) for value in self.neutral(node, 0)]
            with self.loop(first, self.smaller(self.binary("add", first, 2 * distance), size), distance) as lane:
                self._take_in(node, totals, subtree(lane, 2 * distance))
            return [total.get() for total in totals]

        size = node.args[0].size  # type: ignore[attr-defined]
        self.hoist(node.args[1:])
        return subtree(number(0, "i32"), 1)

    def _take_in(self, node: Expr, totals: Sequence[Variable], values: Sequence[Operand]) -> None:
        combined = self.combine(reducer_of(node), [total.get() for total in totals], values)
        for total, value in zip(totals, combined, strict=True):
            total.set(value)
