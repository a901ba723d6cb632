"""Cutting explicit loops into kernels, so that an independent loop runs in parallel wherever it stands.

What lies between such loops becomes a kernel of one point, and a loop or branch around them becomes one of the plan.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from reprokit.ir.types import boolean, int64
from reprokit.loops import Block, Buffer, Expr, For, If, Store, Var
from reprokit.loops.dependence import independent_nest, most_rounds, work_of
from reprokit.loops.expressions import postorder
from reprokit.loops.simplify import inside, within
from reprokit.loops.statements import (
    Forever,
    Label,
    Labeled,
    Leave,
    Locals,
    Procedure,
    Scope,
    Statement,
    map_statement,
    sequence,
    with_buffers_replaced,
)
from reprokit.plan.kernels import Action, Choose, Kernel, Options, Repeat
from reprokit.plan.packing import tiled_kernel
from reprokit.plan.schedule import Placement, find_tiling, map_kernel, stride_in
from reprokit.plan.sequential import Flattener, off_the_stack, zeroing

_MOST_LOCAL_ELEMENTS = 1 << 26
_LEAST_WORK, _LEAST_REPEATED_WORK = 256, 200_000
"""What a loop must come to for a launch of its own: outside other loops, and in each round of one."""


class _Nest(NamedTuple):
    loops: Sequence[For]
    body: Statement


def procedure_actions(procedure: Procedure, placement_of: Callable[[Any], Placement], options: Options) -> list[Action]:
    return _Cutter(procedure, placement_of, options).actions()


class _Cutter:
    def __init__(self, procedure: Procedure, placement_of: Callable[[Any], Placement], options: Options) -> None:
        self._procedure, self._options = procedure, options
        self._placements: dict[Any, Placement] = {}
        self._flattener = Flattener(
            lambda tensor: self._placements.get(tensor) or placement_of(tensor),
            procedure.is_checked,
            options,
        )
        self._counters: dict[Expr, Expr] = {}
        self._flattener.replacements = self._counters
        self._actions: list[Action] = []
        self._serial: list[Statement] = []
        # A kernel cannot jump into another. It notes the label that it leaves, and all up to that label is skipped.
        self._is_skipping, self._target = self._shared(Buffer(boolean, ())), self._shared(Buffer(int64, ()))
        self._numbers: dict[Label, int] = {}
        self._left: frozenset[Label] = frozenset()
        """The labels that may have been left, and are not reached yet."""

    def actions(self) -> list[Action]:
        self._cut(self._procedure.body, is_repeated=False)
        self._flush()
        if not self._numbers:
            return self._actions
        start = Block(Store(self._is_skipping, (), False), Store(self._target, (), 0))
        return [self._flattener.kernel((), start), *self._actions]

    def _shared(self, buffer: Buffer) -> Buffer:
        self._placements[buffer] = Placement.dense(Buffer(buffer.dtype, [buffer.size]), buffer.shape)
        return buffer

    def _nest(self, statement: Statement, is_repeated: bool) -> _Nest | None:
        if not isinstance(statement, For):
            return None
        least = 0 if statement is self._procedure.body else _LEAST_REPEATED_WORK if is_repeated else _LEAST_WORK
        loops = independent_nest(statement) if work_of(statement) >= least else []
        local_size = sum(buffer.size for buffer in off_the_stack(statement, self._options.stack_bytes))
        while loops and math.prod(map(most_rounds, loops)) * local_size > _MOST_LOCAL_ELEMENTS:
            loops.pop()
        return _Nest(loops, loops[-1].body) if math.prod(map(most_rounds, loops)) > 1 else None

    def _has_nest(self, statement: Statement, is_repeated: bool) -> bool:
        if self._nest(statement, is_repeated):
            return True
        is_repeated |= isinstance(statement, For | Forever)
        return any(self._has_nest(inner, is_repeated) for inner in statement.parts(Statement))

    def _cut(self, statement: Statement, is_repeated: bool) -> None:
        if nest := self._nest(statement, is_repeated):
            self._launch(nest)
        elif not self._has_nest(statement, is_repeated):
            self._add(statement)
        elif isinstance(statement, Block):
            for inner in statement.statements:
                self._cut(inner, is_repeated)
        elif isinstance(statement, Scope):
            list(map(self._shared, statement.buffers))
            for inner in [*zeroing(statement), statement.body]:
                self._cut(inner, is_repeated)
        elif isinstance(statement, Labeled):
            self._cut(statement.body, is_repeated)
            if statement.label in self._left:
                is_reached = self._target[()] == self._numbers[statement.label]
                self._serial.append(If(is_reached, Store(self._is_skipping, (), False)))
                self._left -= {statement.label}
        elif isinstance(statement, If):
            self._branch(statement, is_repeated)
        else:
            self._loop(statement)

    def _unless_skipping(self, statement: Statement) -> Statement:
        return If(self._is_skipping[()], (), statement) if self._left else statement

    def _add(self, statement: Statement) -> None:
        """Add to the kernel of one point that is being gathered."""
        exits, end = statement.exits, Label()

        def noting_exits(part: Statement) -> Statement:
            if not isinstance(part, Leave) or part.label not in exits:
                return map_statement(part, lambda other: other, noting_exits) if part.exits & exits else part
            number = self._numbers.setdefault(part.label, len(self._numbers))
            return Block(Store(self._target, (), number), Store(self._is_skipping, (), True), Leave(end))

        self._serial.append(
            self._unless_skipping(Labeled(lambda _: noting_exits(statement), end) if exits else statement)
        )
        self._left |= exits

    def _flush(self) -> None:
        body, self._serial = sequence(self._serial), []
        self._append(self._flattener.kernel((), _with_scalars_on_the_stack(body)))

    def _append(self, kernel: Kernel) -> None:
        if kernel.written:
            self._actions.append(kernel)

    def _region(self, fill: Callable[[], None]) -> list[Action]:
        self._flush()
        outer, self._actions = self._actions, []
        fill()
        self._flush()
        actions, self._actions = self._actions, outer
        return actions

    def _test(self, flag: Buffer, condition: Any) -> Buffer:
        """Set `flag` to whether the condition holds and nothing is being skipped. Returns its flat buffer."""
        self._serial += [Store(flag, (), False), self._unless_skipping(Store(flag, (), condition))]
        return self._placements[flag].buffer

    def _branch(self, branch: If, is_repeated: bool) -> None:
        flag, before, after = self._test(self._shared(Buffer(boolean, ())), branch.condition), self._left, self._left
        sides = []
        for side in (branch.then, branch.otherwise):
            self._left = before
            sides.append(self._region(lambda side=side: self._cut(side, is_repeated)))  # type: ignore[misc]
            after |= self._left
        self._left = after
        self._actions.append(Choose(flag, *sides))

    def _loop(self, loop: Statement) -> None:
        assert isinstance(loop, For | Forever)
        flag, number, count = (self._shared(Buffer(dtype, ())) for dtype in (boolean, int64, int64))
        goes_on: Any = True
        if isinstance(loop, For):
            self._add(Block(Store(number, (), 0), Store(count, (), loop.extent)))
            self._counters[loop.variable] = inside(self._placements[number].load([]), most_rounds(loop))
            goes_on = number[()] < count[()]
        flat, before = self._test(flag, goes_on), self._left

        def one_round() -> None:
            self._left = frozenset()
            self._cut(loop.body, is_repeated=True)
            self._serial += [Store(number, (), number[()] + 1)] * isinstance(loop, For)
            self._test(flag, goes_on)

        body = self._region(one_round)
        self._left |= before
        self._actions.append(Repeat(flat, body))

    def _launch(self, nest: _Nest) -> None:
        self._flush()
        first, body = nest.loops[0], nest.body
        axes = [loop.variable for loop in nest.loops]
        if first.variable.extent is None:
            axes[0] = self._counters[first.variable] = Var("i", most_rounds(first))
            body = If(first.variable < first.extent, body)
        if not isinstance(body, Store) or not self._procedure.is_checked or not (kernels := self._as_map(axes, body)):
            self._append(self._flattener.kernel(axes, self._unless_skipping(body)))
        elif self._left:
            self._actions.append(Choose(self._placements[self._is_skipping].buffer, [], kernels))
        else:
            self._actions += kernels

    def _as_map(self, axes: Sequence[Var], store: Store) -> list[Action]:
        """One store for each point gets the schedules of a computed tensor, if it does not read what it writes."""
        flat = self._flattener.store(store, is_in_range=False)
        if not isinstance(flat, Store) or any(
            node.op == "load" and node.value is flat.buffer for node in postorder(flat.parts(Expr))
        ):
            return []
        position, kernels = flat.indices[0], list[Action]()
        is_regular = all(stride_in(position, axis) for axis in axes if axis.size > 1)
        if not is_regular or not within(position, flat.buffer.size):
            return []
        if tiling := find_tiling(axes, flat.value, self._options):
            last = tiled_kernel(
                tiling, flat.buffer, position, flat.value, self._options, kernels.append, lambda _: False
            )
        else:
            last = map_kernel(axes, flat.buffer, position, flat.value)
        return [*kernels, last]


def _with_scalars_on_the_stack(body: Statement) -> Statement:
    """A scalar that outlives a kernel of one point is copied in and out, so that loops can keep it in a register."""
    loops = [part for part in body.walk() if isinstance(part, For | Forever)]
    stored = (part.buffer for loop in loops for part in loop.walk() if isinstance(part, Store))
    copies = {buffer: Buffer(buffer.dtype, ()) for buffer in stored if not buffer.ndim and buffer in body.touched}
    if not copies:
        return body
    copied_in = [Store(copy, (), buffer[()]) for buffer, copy in copies.items()]
    copied_out = [Store(buffer, (), copy[()]) for buffer, copy in copies.items()]
    return Locals(copies.values(), [*copied_in, with_buffers_replaced(body, copies), *copied_out])
