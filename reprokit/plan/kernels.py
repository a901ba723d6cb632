"""What a planner hands to a backend: kernels over flat buffers, and the order in which to launch them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from reprokit.ir.types import DType
from reprokit.loops import Buffer, Expr, Store, Var
from reprokit.loops.dependence import work_of
from reprokit.loops.expressions import BINDERS, SIGNATURES, postorder
from reprokit.loops.printing import Printer
from reprokit.loops.statements import Statement
from reprokit.loops.tensors import loaded_tensors


@dataclass(frozen=True)
class Options:
    """What a backend asks of the planner. None of it can be observed in a result."""

    fusion: bool = True
    staging: bool = False
    """Whether a kernel may keep a row of an intermediate value in local memory."""
    most_staged_bytes: int = 768 << 10
    """For all such rows of one kernel together."""
    least_rows: int = 8
    """A kernel that works row by row needs this many rows to keep the device busy."""
    least_long_rows: int = 32
    """With this many rows of a few chunks each, a reduction's chunks need not run in parallel."""
    least_tile: tuple[int, int] = (1, 4)
    """The fewest rows and columns for which a contraction is tiled."""
    panel_width: Callable[[DType, int], int] | None = None
    """From a dtype and a number of columns, the width in which a contraction's right operand is packed."""
    stack_bytes: int = 512
    """The size up to which the local buffers of explicit loops lie on a thread's stack."""
    has_vectors: bool = False
    """Whether it pays to move work out of a loop that runs in order, into one that can be vectorized."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """`body`, once for each point of `axes`, in any order. All tensors in it are flat buffers."""

    axes: tuple[Var, ...]
    body: Statement
    is_sequential: bool = False
    """Whether `body` is explicit loops, whose loads may see earlier stores. Otherwise it is one store."""
    rows: int | None = None
    """Set if the reductions are vectorized, not the output: the number of leading axes that they depend on."""
    contraction: Expr | None = None
    """The contraction to tile. The axes are then batch, row and column."""

    @property
    def store(self) -> Store:
        assert isinstance(self.body, Store)
        return self.body

    @cached_property
    def written(self) -> tuple[Buffer, ...]:
        return self._outer([part.buffer for part in self.body.walk() if isinstance(part, Store)])

    @cached_property
    def read(self) -> tuple[Buffer, ...]:
        return self._outer(loaded_tensors(self.body.expressions()))

    def _outer(self, buffers: Sequence[Any]) -> tuple[Buffer, ...]:
        """Without repeats, and without those on the kernel's own stack."""
        return tuple(b for b in dict.fromkeys(buffers) if not self.is_sequential or b in self.body.touched)

    @cached_property
    def parameters(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(self.written + self.read))

    @cached_property
    def text(self) -> str:
        """All that the kernel's code depends on."""
        printer = Printer()
        buffers = ", ".join(f"{printer.name(buffer, 'b')}: {buffer!r}" for buffer in self.parameters)
        axes = ", ".join(f"{printer.text(axis)} < {axis.size}" for axis in self.axes)
        printer.statement(self.body, 1)
        return "\n".join([f"{self.kind} kernel({buffers}) over ({axes}):", *printer.lines])

    @property
    def kind(self) -> str:
        if self.is_sequential or self.contraction is not None:
            return "sequential" if self.is_sequential else "tiled"
        return "map" if self.rows is None else f"rows({self.rows})"

    @cached_property
    def work(self) -> int:
        """A rough count of scalar operations, which says whether threads are worth their cost."""
        points = math.prod(axis.size for axis in self.axes)
        if self.is_sequential:
            return points * work_of(self.body)
        nodes = list(postorder([self.store.value]))
        inner = max(
            (math.prod(v.size for v in node.args[0].free | node.free) for node in nodes if node.op in BINDERS),
            default=0,
        )
        cost = sum(8 if node.op in SIGNATURES and SIGNATURES[node.op].definition else 1 for node in nodes if node.args)
        return inner // 2 + points * cost if self.contraction is not None else max(points, inner) * cost


class Repeat(NamedTuple):
    """Runs `body` while the bool in `flag` is true."""

    flag: Buffer
    body: Sequence[Action]


class Choose(NamedTuple):
    flag: Buffer
    then: Sequence[Action]
    otherwise: Sequence[Action]


Action = Kernel | Repeat | Choose


def kernels_in(actions: Sequence[Action]) -> Iterator[Kernel]:
    for action in actions:
        if isinstance(action, Kernel):
            yield action
        else:
            for body in action[1:]:
                yield from kernels_in(body)  # type: ignore[arg-type]


@dataclass
class Plan:
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)
    constants: dict[Buffer, np.ndarray] = field(default_factory=dict)
    setup: list[Kernel] = field(default_factory=list)
    """Kernels that read only constants, and so run once: folding, and packing weights."""
    actions: list[Action] = field(default_factory=list)
    offsets: dict[Buffer, int] = field(default_factory=dict)
    """Where each temporary lies in the arena, in bytes."""
    arena_bytes: int = 0

    @property
    def kernels(self) -> list[Kernel]:
        return [*self.setup, *kernels_in(self.actions)]

    def describe(self) -> str:
        printer = Printer()

        def lines(actions: Sequence[Action], indent: str) -> Iterator[str]:
            for action in actions:
                if isinstance(action, Kernel):
                    written, read = (
                        ", ".join(printer.name(b, "b") for b in side) for side in (action.written, action.read)
                    )
                    yield f"{indent}{written} = {action.kind}{[axis.size for axis in action.axes]}({read})"
                    continue
                flag = printer.name(action.flag, "b")
                heads = [f"while {flag}:"] if isinstance(action, Repeat) else [f"if {flag}:", "else:"]
                for head, body in zip(heads, action[1:], strict=True):
                    yield indent + head
                    yield from lines(body, indent + "  ")  # type: ignore[arg-type]

        head = f"[plan] {len(self.kernels)} kernels, {self.arena_bytes} bytes of temporaries"
        return "\n".join([head, *lines(self.setup, "  once: "), *lines(self.actions, "  ")])


def byte_size(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize
