"""The search for a smaller example that fails in the same way."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from reprokit.debug import fewer_ops, simpler_tensors
from reprokit.debug.fewer_ops import Candidates
from reprokit.debug.oracle import Oracle, Trial, failure_kind
from reprokit.debug.rounding import is_only_rounding
from reprokit.debug.sizes import Size
from reprokit.ir.equality import structural_digest
from reprokit.ir.graph import Value
from reprokit.progress import report_progress
from reprokit.rewriting.surgery import Cutter, Example, Values

Pass = Callable[[Example, Values], Candidates]
Judge = Callable[[Sequence[Example]], list[Trial | None]]


@dataclass
class Shrinker:
    oracle: Oracle
    best: Trial
    judge: Judge
    deadline: float = float("inf")
    on_improvement: Callable[[Trial], None] = lambda _: None
    is_out_of_time: bool = False
    _tried: set[bytes] = field(default_factory=set)

    def shrink_ops(self) -> Trial:
        """The fewest ops that fail, on the tensors that they had."""
        return self._repeat(self._op_passes())

    def shrink(self) -> Trial:
        others = [fewer_ops.single_ops, simpler_tensors.smaller_shapes, simpler_tensors.simpler_values]
        return self._repeat([*self._op_passes(), *others])

    def _op_passes(self) -> list[Pass]:
        cuts: list[Pass] = [fewer_ops.bisected, fewer_ops.without_chunks, self._hoisted]
        return [*cuts, fewer_ops.bypasses, fewer_ops.constant_results, fewer_ops.fewer_outputs]

    def _hoisted(self, example: Example, values: Values) -> Candidates:
        cutter = Cutter(example.program)
        return (body for op in example.program.ops for body in self.oracle.region_examples(cutter, op, values))

    def _repeat(self, passes: Sequence[Pass]) -> Trial:
        """Each pass repeats while it helps, and all repeat until none does."""
        values, is_improved = _LazyValues(self.oracle, self.best.example), True
        while is_improved:
            is_improved = False
            for propose in passes:
                while not self.is_out_of_time and self._improve(propose(self.best.example, values)):
                    values, is_improved = _LazyValues(self.oracle, self.best.example), True
        return self.best

    def _improve(self, proposed: Candidates) -> bool:
        size, kind = Size(self.best.example), failure_kind(self.best.finding)
        fresh = (example for example in proposed if example and Size(example) < size and self._is_new(example))
        while batch := list(itertools.islice(fresh, self.oracle.workers.count)):
            if time.monotonic() > self.deadline:
                self.is_out_of_time = True
                return False
            report_progress(f"Reducing ({size.ops} ops, {size.elements} elements), checks", self.oracle.checks, 0)
            for trial in self.judge(batch):
                if trial is not None and failure_kind(trial.finding) == kind and not self._slips_into_rounding(trial):
                    self.best = trial
                    self.on_improvement(trial)
                    return True
        return False

    def _slips_into_rounding(self, trial: Trial) -> bool:
        """Other shapes and values can lose a wrong answer and bring a harmless difference in its place."""
        has_same_ops = Size(trial.example).ops == Size(self.best.example).ops
        return has_same_ops and is_only_rounding(trial, self.oracle) and not is_only_rounding(self.best, self.oracle)

    def _is_new(self, example: Example) -> bool:
        digest = structural_digest(tuple(example))
        is_new = digest not in self._tried
        self._tried.add(digest)
        return is_new


class _LazyValues(Values):
    """Several passes never look at the values, and observing them costs a run."""

    def __init__(self, oracle: Oracle, example: Example) -> None:
        self._oracle, self._example = oracle, example

    @cached_property
    def _observed(self) -> Values:
        return self._oracle.observe(self._example)

    def __getitem__(self, value: Value) -> Any:
        return self._observed[value]

    def __iter__(self) -> Iterator[Value]:
        return iter(self._observed)

    def __len__(self) -> int:
        return len(self._observed)
