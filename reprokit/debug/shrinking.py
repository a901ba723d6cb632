"""The search for a smaller example that fails in the same way."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from reprokit.debug import candidates
from reprokit.debug.candidates import Candidates, size_of
from reprokit.debug.oracle import Oracle, Trial, failure_kind
from reprokit.debug.rounding import is_rounding, worst_errors
from reprokit.debug.surgery import Example, Values
from reprokit.ir.equality import structural_digest
from reprokit.ir.graph import Value
from reprokit.runtime import report_progress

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

    def hoisted(self, example: Example, values: Values) -> Candidates:
        return (body for op in example.program.ops for body in self.oracle.region_examples(example.program, op, values))

    def structure_passes(self) -> list[Pass]:
        cuts: list[Pass] = [candidates.bisected, candidates.fewer_ops, self.hoisted]
        return [*cuts, candidates.bypasses, candidates.constant_results, candidates.fewer_outputs]

    def all_passes(self) -> list[Pass]:
        return [*self.structure_passes(), candidates.single_ops, candidates.smaller_shapes, candidates.simpler_values]

    def run(self, passes: Sequence[Pass]) -> Trial:
        """Each pass repeats while it helps, and all repeat until none does."""
        values: Values | None = None
        is_improved = True
        while is_improved:
            is_improved = False
            for propose in passes:
                while not self.is_out_of_time:
                    values = _LazyValues(self.oracle, self.best.example) if values is None else values
                    if not self._improve(propose(self.best.example, values)):
                        break
                    values, is_improved = None, True
        return self.best

    def _improve(self, proposed: Candidates) -> bool:
        size, kind = size_of(self.best.example), failure_kind(self.best.finding)
        fresh = (
            example for example in proposed if example is not None and size_of(example) < size and self._is_new(example)
        )
        while batch := list(itertools.islice(fresh, self.oracle.workers.count)):
            if time.monotonic() > self.deadline:
                self.is_out_of_time = True
                return False
            report_progress(f"Reducing ({size[0]} ops, {size[2]} elements), checks", self.oracle.checks, 0)
            for trial in self.judge(batch):
                if trial is not None and failure_kind(trial.finding) == kind and not self._slips_into_rounding(trial):
                    self.best = trial
                    self.on_improvement(trial)
                    return True
        return False

    def _slips_into_rounding(self, trial: Trial) -> bool:
        """Other shapes and values can lose a wrong answer and bring a harmless difference in its place."""

        def only_rounds(own: Trial) -> bool:
            return is_rounding(own, self.oracle, worst_errors(own, self.oracle))

        has_same_ops = size_of(trial.example)[0] == size_of(self.best.example)[0]
        return has_same_ops and only_rounds(trial) and not only_rounds(self.best)

    def _is_new(self, example: Example) -> bool:
        key, count = structural_digest(tuple(example)), len(self._tried)
        self._tried.add(key)
        return len(self._tried) > count


class _LazyValues(Values):
    """Several passes never look at the values, and observing them costs a run."""

    def __init__(self, oracle: Oracle, example: Example) -> None:
        self._oracle, self._example = oracle, example
        self._values: Values | None = None

    def _observed(self) -> Values:
        if self._values is None:
            self._values = self._oracle.observe(self._example)
        return self._values

    def __getitem__(self, value: Value) -> Any:
        return self._observed()[value]

    def __iter__(self) -> Iterator[Value]:
        return iter(self._observed())

    def __len__(self) -> int:
        return len(self._observed())
