"""The search for a smaller example that fails in the same way."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from reprokit.debug import fewer_ops, simpler_regions, simpler_tensors
from reprokit.debug.fewer_members import fewer_members
from reprokit.debug.fewer_ops import Candidates
from reprokit.debug.lower_ranks import lower_ranks
from reprokit.debug.observed import ObservedValues
from reprokit.debug.oracle import Oracle, Trial, failure_kind
from reprokit.debug.sizes import Size
from reprokit.ir.equality import structural_digest
from reprokit.progress import report_progress
from reprokit.rewriting.surgery import Cutter, Example, Values

Pass = Callable[[Example, Values], Candidates]
Tester = Callable[[Sequence[Example]], list[Trial | None]]
"""Runs candidates. It gives None for one that is not valid, or must not be taken."""


@dataclass
class Shrinker:
    oracle: Oracle
    best: Trial
    test: Tester
    deadline: float = math.inf
    on_improvement: Callable[[Trial], None] = lambda _: None
    is_out_of_time: bool = False
    _tried: set[bytes] = field(default_factory=set)

    def shrink_ops(self) -> Trial:
        """The fewest ops that fail. Shapes and data stay as they are."""
        return self.run(self._op_passes())

    def shrink(self) -> Trial:
        """The fewest ops, and then the smallest and simplest tensors."""
        return self.run(
            [
                *self._op_passes(),
                fewer_ops.single_ops,
                fewer_members,
                simpler_tensors.smaller_shapes,
                partial(lower_ranks, self.oracle),
                simpler_tensors.simpler_values,
            ]
        )

    def _op_passes(self) -> list[Pass]:
        return [
            fewer_ops.bisected,
            fewer_ops.folded_constants,
            fewer_ops.without_chunks,
            self._hoisted,
            simpler_regions.inlined_regions,
            simpler_regions.fewer_results,
            fewer_ops.bypasses,
            simpler_regions.frozen_inner_ops,
            simpler_regions.zero_results,
            fewer_ops.fewer_outputs,
        ]

    def _hoisted(self, example: Example, values: Values) -> Candidates:
        """The body of a loop or branch as the whole program, on the values of each time that it ran."""
        cutter = Cutter(example.program)
        return (body for op in example.program.ops for body in self.oracle.region_examples(cutter, op, values))

    def run(self, passes: Sequence[Pass]) -> Trial:
        """Each pass repeats while it helps, and all repeat until none does."""
        values, is_improved = self._values(), True
        while is_improved:
            is_improved = False
            for propose in passes:
                while self._has_time() and self._improve(propose(self.best.example, values)):
                    values, is_improved = self._values(), True
        return self.best

    def _values(self) -> Values:
        return ObservedValues(self.oracle, self.best.example, all_branches=True)

    def _has_time(self) -> bool:
        self.is_out_of_time = time.monotonic() > self.deadline
        return not self.is_out_of_time

    def _improve(self, proposed: Candidates) -> bool:
        size, kind = Size(self.best.example), failure_kind(self.best.finding)
        fresh = (example for example in proposed if example and Size(example) < size and self._is_new(example))
        while self._has_time() and (batch := list(itertools.islice(fresh, self.oracle.workers.count))):
            report_progress(f"Reducing ({size.ops} ops, {size.elements} elements), checks", self.oracle.checks, 0)
            for trial in self.test(batch):
                if trial is not None and failure_kind(trial.finding) == kind:
                    self.best = trial
                    self.on_improvement(trial)
                    return True
        return False

    def _is_new(self, example: Example) -> bool:
        digest = structural_digest(tuple(example))
        is_new = digest not in self._tried
        self._tried.add(digest)
        return is_new
