"""Turning the blocks of a typed function back into nested loops and branches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from reprokit.ir.types import boolean
from reprokit.loops import Buffer, Expr, If, Leave, Var, constant
from reprokit.loops.simplify import substitute
from reprokit.loops.statements import Label
from reprokit.numba_internals import Instruction, Literal, Signature, as_jitted, infer_types
from reprokit.tracing.jitted.emitter import Emitter
from reprokit.tracing.jitted.flow import RESULT, Flow
from reprokit.tracing.jitted.instructions import evaluate
from reprokit.tracing.jitted.merging import Merger
from reprokit.tracing.jitted.prange import reduction_rounds, reductions_of
from reprokit.tracing.jitted.values import Items, Untranslatable, View, any_value, cast, converted, mapped, storages


@lru_cache(maxsize=256)
def flow_of(compiled: Any, signature: Signature) -> Flow:
    function = as_jitted(compiled)
    assert function is not None
    return Flow(infer_types(function, signature))


class Translator:
    """Calls are inlined, so all functions of one translation share this."""

    def __init__(self, emit: Emitter, varying: set[Hashable]) -> None:
        self.emit, self.varying = emit, varying
        self.frames: list[Frame] = []

    def inline(
        self,
        compiled: Any,
        signature: Signature,
        values: Sequence[Any],
        keywords: Mapping[str, Any],
        is_ours: bool = False,
    ) -> Any:
        """The result of a jitted function. Errors in one of our own name the user's line that needs it."""
        if any(frame.compiled is compiled for frame in self.frames):
            raise Untranslatable("A recursive call", "Write it as a loop, with an array for a stack.")
        function, place = as_jitted(compiled), self.emit.place
        assert function is not None
        bound = inspect.signature(function.python).bind(*values, **keywords)
        bound.apply_defaults()
        arguments = [
            self.emit.kept(converted(*pair)) for pair in zip(bound.arguments.values(), signature.arguments, strict=True)
        ]
        self.frames.append(Frame(self, compiled, flow_of(compiled, signature), arguments, is_ours))
        result = self.frames[-1].run()
        self.frames.pop()
        self.emit.place = place
        return result


class Frame:
    def __init__(
        self, translator: Translator, compiled: Any, flow: Flow, arguments: Sequence[Any], is_ours: bool
    ) -> None:
        self.translator, self.compiled, self.flow, self.arguments = translator, compiled, flow, arguments
        self.emit, self.inline, self._is_ours = translator.emit, translator.inline, is_ours
        self.values: dict[str, Any] = {}
        self.is_in_parallel_loop = False
        self._merger = Merger(self.emit, compiled, translator.varying)
        self._labels: dict[int, Label] = {}
        """For the blocks whose code comes later, and `_rounds` for the headers of the open loops."""
        self._rounds: dict[int, Label] = {}
        self._reached: set[int] = set()
        self._counters: dict[Var, int] = {}
        self._position = flow.entry, 0

    @property
    def raises_on_zero_division(self) -> bool:
        """Numba compiles the body of a parallel loop with NumPy's error model."""
        return self.flow.function.raises_on_zero_division and not self.is_in_parallel_loop

    def run(self) -> Any:
        self._tree(self.flow.entry)
        # Where it always fails, any value of the right type will do.
        return self.values[RESULT] if RESULT in self.values else any_value(self.flow.function.result)

    def value(self, operand: str | Literal) -> Any:
        if isinstance(operand, Literal):
            return self._constant(operand.value)
        if operand not in self.values:
            name = operand.partition(".")[0]
            raise Untranslatable(
                f"The variable {name!r}, which may not be set here,", "Assign it before the loop or the branch."
            )
        return self.values[operand]

    def _constant(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self.emit.constant(value)
        return tuple(map(self._constant, value)) if isinstance(value, tuple) else value

    def _tree(self, block: int | None) -> None:
        """Emit a block and all that it dominates."""
        while block is not None:
            own = block
            if own in self.flow.loops:
                block = self._followed_by(self.flow.after[own], lambda: self._loop(own))  # noqa: B023
            else:
                block = self._followed_by(self.flow.within[own], lambda: self._block(own))  # noqa: B023

    def _followed_by(self, followers: Sequence[int], first: Callable[[], int | None]) -> int | None:
        """Each follower stands after a label that all before it may leave. Returns the block that comes next."""
        if not followers:
            return first()
        *others, last = followers
        label = self._labels[last] = Label()
        with self.emit.labeled(label):
            self._tree(self._followed_by(others, first))
        return last if last in self._reached else None

    def _block(self, block: int) -> int | None:
        for position, instruction in enumerate(self.flow.blocks[block]):
            self._position = block, position + 1
            self._move_to(instruction)
            if instruction.op == "raise":
                self.emit.fail(f"it raises {instruction.detail}")
            elif instruction.op == "jump":
                return self._go(block, instruction.detail[0])
            elif instruction.op == "branch":
                return self._branch(block, instruction)
            elif instruction.op not in ("phi", "next", "return"):
                value = evaluate(self, instruction)
                if instruction.target:
                    self._define(instruction.target, value)
        return None

    def _move_to(self, instruction: Instruction) -> None:
        if not self._is_ours and instruction.place.line > 0:
            self.emit.place = instruction.place

    def _define(self, name: str, value: Any) -> None:
        value = converted(value, self.flow.types[name])
        if name not in self.flow.used_at_once:
            value = self.emit.kept(value)
        # Where the value is used after a loop, that loop's counter is gone.
        loops, uses = self.flow.loops, self.flow.uses[name]
        ended = [counter for counter, header in self._counters.items() if not loops[header].issuperset(uses)]

        def pinned(part: Any) -> Any:
            if isinstance(part, View):
                return replace(part, shape=tuple(map(pinned, part.shape)), element=pinned(part.element))
            return substitute(
                part, {counter: self.emit.variable(counter)[()] for counter in part.free.intersection(ended)}
            )

        self.values[name] = mapped(value, pinned) if ended else value

    def _branch(self, block: int, branch: Instruction) -> int | None:
        condition, targets = cast(boolean, self.value(branch.operands[0])), branch.detail
        if condition.op == "const":
            return self._go(block, targets[not condition.value])
        for test, (target, other) in ((condition, targets), (~condition, targets[::-1])):
            if self.flow.blocks[target][-1].op == "raise":
                with self.emit.when(test):
                    self._block(target)
                return self._go(block, other)
        sides = [self.emit.captured(lambda own=own: self._tree(self._go(block, own)))[1] for own in targets]  # type: ignore[misc]
        self.emit.add(If(condition, *sides))
        return None

    def _go(self, source: int, target: int) -> int | None:
        """Returns the target if its code goes right here."""
        phis = [
            (phi.target, self.flow.types[phi.target], self.value(phi.operands[phi.detail.index(source)]))
            for phi in self.flow.phis(target)
        ]
        self.values |= self._merger.assign(phis, lambda: self._live_storages(target))
        if (label := self._rounds.get(target) or self._labels.get(target)) is None:
            return target
        self._reached.add(target)
        self.emit.add(Leave(label))
        return None

    def _live_storages(self, target: int) -> set[Buffer]:
        callers = [(frame, frame.flow.live_before(*frame._position)) for frame in self.translator.frames[:-1]]
        return storages(
            tuple(
                frame.values.get(name)
                for frame, names in [*callers, (self, self.flow.live_at[target])]
                for name in names
            )
        )

    def _loop(self, header: int) -> int | None:
        step = self.flow.next_item(header)
        if step is None:
            with self.emit.forever():
                self._round(header)
            return None
        self._move_to(step)
        (iterator,) = self.flow.origins(str(step.operands[0]))
        items: Items = self.values[str(iterator)]
        with self._rounds_of(header, items) as number:
            self._counters |= dict.fromkeys(number.free - items.length.free, header)
            self.values[step.target] = (items.item(number), constant(True, boolean))
            self._round(header)
            self._counters = {counter: own for counter, own in self._counters.items() if own != header}
        return self._go(header, self.flow.blocks[header][-1].detail[1])

    @contextmanager
    def _rounds_of(self, header: int, items: Items) -> Iterator[Expr]:
        was_parallel = self.is_in_parallel_loop
        self.is_in_parallel_loop |= items.is_prange and self.flow.function.is_parallel
        reductions = reductions_of(self.flow, header) if items.is_prange and not was_parallel else None
        if reductions:
            rounds = reduction_rounds(self.emit, items.length, reductions, self._merger.scalars, self.values)
        else:
            rounds = self.emit.loop(items.length)
        with rounds as number:
            yield number
        self.is_in_parallel_loop = was_parallel

    def _round(self, header: int) -> None:
        label = self._rounds[header] = Label()
        with self.emit.labeled(label):
            self._tree(self._followed_by(self.flow.within[header], lambda: self._block(header)))
        del self._rounds[header]
