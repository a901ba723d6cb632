"""Keeping a reduction on the fault that it started from.

A candidate can fail in the same way for another reason: a second op is wrong on the simpler values, or these make a
result undefined, or only rounding is left, or the candidate is a model that its format forbids.
Such a result would be a false bug report.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from reprokit.debug.candidate_files import is_valid_model
from reprokit.debug.examples import POSITION, positions_in, typed_outputs
from reprokit.debug.oracle import Oracle, Trial, failure_kind
from reprokit.debug.shrinking import Shrinker, Tester
from reprokit.debug.suspects import is_only_rounding, worst_snr_db
from reprokit.debug.undefined_results import undefined_cause, undefined_results
from reprokit.ir.graph import Op
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter, Example

_MOST_OPS_TRIED_ALONE = 8
_MUCH_SMALLER_ERROR_DB = 12


class SameFault:
    """A `Tester` that passes on only the failures that have the fault of `start`.

    `suspects` are the positions of the ops that `locate` blamed, if any. `also` is a further condition.
    """

    def __init__(
        self,
        start: Trial,
        oracle: Oracle,
        test: Tester,
        suspects: frozenset[int] = frozenset(),
        also: Callable[[Trial], bool] | None = None,
    ) -> None:
        self._start, self._oracle, self._test, self._suspects, self._also = start, oracle, test, suspects, also
        self._note_undefined(start)

    def shrink(self, deadline: float, on_improvement: Callable[[Trial], None] = lambda _: None) -> tuple[Trial, bool]:
        """The smallest trial with this fault, and whether the time ran out."""

        def improved(trial: Trial) -> None:
            self._note_undefined(trial)
            on_improvement(trial)

        shrinker = Shrinker(self._oracle, self._start, self, deadline, improved)
        best = shrinker.shrink()
        return best if shrinker.is_out_of_time else self._with_output_types(best), shrinker.is_out_of_time

    def _with_output_types(self, trial: Trial) -> Trial:
        """Shrinking leaves extents open. Declared ones can change what a runtime does, so they are tried too."""
        typed = typed_outputs(trial.example, (trial.expected or trial.outcome).outputs)
        return trial if typed.program == trial.example.program else self([typed])[0] or trial

    def __call__(self, examples: Sequence[Example]) -> list[Trial | None]:
        wanted = [example for example in examples if self._holds_a_suspect(example)]
        trials = dict(zip(map(id, wanted), self._test(wanted) if wanted else [], strict=True))
        return [trial if trial and self._has_fault(trial) else None for trial in map(trials.get, map(id, examples))]

    def _holds_a_suspect(self, example: Example) -> bool:
        return not self._suspects or any(self._suspects & positions_in(op) for op in example.program.ops)

    def _has_fault(self, trial: Trial) -> bool:
        return (
            failure_kind(trial.finding) == failure_kind(self._start.finding)
            and not self._has_become_rounding(trial)
            and not self._has_become_undefined(trial)
            and not self._has_new_culprit(trial.example)
            and (is_valid_model(trial) or not self._is_start_valid)
            and (self._also is None or self._also(trial))
        )

    def _has_become_rounding(self, trial: Trial) -> bool:
        """A fault can be as small as the errors of a lower precision, so that counts only if the error has shrunk."""
        is_imprecise = trial.finding is not None and trial.finding.precision is not None
        if is_imprecise and worst_snr_db(trial) > worst_snr_db(self._start) + _MUCH_SMALLER_ERROR_DB:
            return True
        return is_only_rounding(trial, self._oracle) and not self._is_start_only_rounding

    @cached_property
    def _is_start_only_rounding(self) -> bool:
        return is_only_rounding(self._start, self._oracle)

    def _note_undefined(self, best: Trial) -> None:
        self._undefined = undefined_results(best.example, self._oracle)
        self._is_defined = not (self._undefined and undefined_cause(best, self._oracle))

    def _has_become_undefined(self, trial: Trial) -> bool:
        """Whether it has a new undefined result, or only undefined ones are left to differ."""
        undefined = undefined_results(trial.example, self._oracle)
        return not undefined <= self._undefined or bool(
            undefined and self._is_defined and undefined_cause(trial, self._oracle)
        )

    @cached_property
    def _is_start_valid(self) -> bool:
        return is_valid_model(self._start)

    def _has_new_culprit(self, example: Example) -> bool:
        """Whether an op that was right alone is wrong alone on the candidate's values."""
        ops = surgery.working_ops(example.program.ops)
        if not self._suspects or len(ops) > _MOST_OPS_TRIED_ALONE:
            return False
        others = [op for op in ops if not op.regions and op.notes.get(POSITION) not in self._wrong_alone]
        return bool(others) if len(ops) == 1 else any(self._fails_alone(op, example) for op in others)

    @cached_property
    def _wrong_alone(self) -> frozenset[int]:
        if len(self._suspects) == 1:
            return self._suspects
        example = self._start.example
        ops = [op for op in example.program.ops if op.notes.get(POSITION) in self._suspects]
        return frozenset(op.notes[POSITION] for op in ops if self._fails_alone(op, example))

    def _fails_alone(self, op: Op, example: Example) -> bool:
        alone = self._oracle.failing(Cutter(example.program).subset([op], self._oracle.observe(example)))
        return alone is not None and failure_kind(alone.finding) == failure_kind(self._start.finding)
