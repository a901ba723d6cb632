"""The search for the ops at fault in one program and one input."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from reprokit.debug.blame import UNDEFINED, WRONG, Blame, blame_on, blame_overflow, verdict_on
from reprokit.debug.diagnosis import Group, grouped
from reprokit.debug.examples import POSITION, name_of, positions_in
from reprokit.debug.oracle import Oracle, Trial, is_ok, is_small
from reprokit.debug.rough_cuts import roughly_cut
from reprokit.debug.shrinking import Shrinker
from reprokit.ir.graph import Op
from reprokit.judging.comparison import differing_tensors, largest_share
from reprokit.judging.op_checks import Inspection, OpChecker, Slice, plainly_right, policy_for_ops
from reprokit.judging.outputs import scaled
from reprokit.judging.statuses import DIFFERS
from reprokit.ops.traits import draws_random_numbers
from reprokit.progress import report_progress
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter, Example, Values
from reprokit.runtimes.outcome import Outcome

_OPS_AT_ONCE = 16
_CONFIRMED_OF_A_KIND = 2
_SIMILAR_SNR_DB = 15
_SECONDS_BETWEEN_REPORTS = 5


def _is_like(first: Slice, second: Slice) -> bool:
    snrs = [own.differences[0].snr_db for own in (first, second)]
    return snrs[0] is not None and snrs[1] is not None and abs(snrs[0] - snrs[1]) <= _SIMILAR_SNR_DB


class Search:
    """In the methods, `inside` names the loops and branches around the program that is being searched."""

    def __init__(
        self,
        oracle: Oracle,
        deadline: float = math.inf,
        first_only: bool = False,
        measures_all: bool = False,
        on_finding: Callable[[Group], None] | None = None,
    ) -> None:
        self._oracle, self._deadline, self._first_only = oracle, deadline, first_only
        self._measures_all, self._on_finding = measures_all, on_finding
        self.blames: dict[int, Blame] = {}
        """By position. The first verdict on an op stands."""
        self.witnesses: dict[int, Trial] = {}
        self.unchecked: dict[int, tuple[Op, str]] = {}
        self.errors: list[tuple[Op, float]] = []
        self.is_out_of_time = False
        self._unreported: list[Blame] = []
        self._last_report = time.monotonic()
        self._outputs_hold = False

    def _is_late(self) -> bool:
        self.is_out_of_time |= time.monotonic() > self._deadline
        return self.is_out_of_time

    def _must_stop(self) -> bool:
        return self._is_late() or (self._first_only and any(x.verdict != UNDEFINED for x in self.blames.values()))

    def add(self, blame: Blame, inside: Sequence[str] = (), witness: Trial | None = None) -> None:
        # An undefined result that no output shows has done no harm.
        if blame.position not in self.blames and not (self._outputs_hold and blame.verdict == UNDEFINED):
            self.blames[blame.position] = blame = replace(blame, inside=list(inside))
            self._unreported.append(blame)
            if witness is not None:
                self.witnesses[blame.position] = witness

    def report(self) -> None:
        for group in grouped(self._unreported) if self._on_finding else ():
            assert self._on_finding is not None
            self._on_finding(group)
        self._unreported, self._last_report = [], time.monotonic()

    def stop_measuring(self) -> None:
        self._measures_all = False

    def _is_blamed(self, ops: Sequence[Op]) -> bool:
        return any(not self.blames.keys().isdisjoint(positions_in(op)) for op in ops)

    def check_each_op(self, example: Example, outputs_hold: bool = True) -> Inspection | None:
        """For a program whose outputs show no fault, or cannot be judged."""
        self._outputs_hold, cutter = outputs_hold, Cutter(example.program)
        if inspection := self._inspect(example, ()):
            self._confirm(cutter, inspection, ())
        elif self._oracle.runtime.is_outside or self._measures_all:
            self._try_alone(cutter, surgery.working_ops(example.program.ops), self._oracle.observe(example), ())
        self._outputs_hold = False
        self.report()
        return inspection

    def search(self, failing: Trial, inside: Sequence[str] = ()) -> None:
        assert failing.finding is not None
        cutter, ops = Cutter(failing.example.program), surgery.working_ops(failing.example.program.ops)
        if len(ops) == 1 and not (self._measures_all and not inside):
            self._blame_alone(ops[0], failing, inside)
        elif failing.finding.status == DIFFERS and (inspection := self._inspect(failing.example, inside)):
            self._search_exposed(cutter, ops, failing, inspection, inside)
        else:
            values = self._oracle.observe(failing.example)
            self._search_by_cutting(cutter, self._try_alone(cutter, ops, values, inside), failing, values, inside)
        self.report()

    def search_sample(self, example: Example, ops: Sequence[Op]) -> None:
        """Runs these ops together, and then alone each one whose results are not plainly ours."""
        cutter, values = Cutter(example.program), self._oracle.observe(example)
        sample = cutter.subset(ops, values, expose=True)
        outcome = sample and self._oracle.theirs([sample])[0]
        if not isinstance(outcome, Outcome) or not is_ok(outcome):
            return
        got = dict(zip((x for op in ops for x in cutter.results_of(op)), outcome.outputs.values(), strict=True))
        for op in ops:
            ours, theirs = (
                {str(n): own[x] for n, x in enumerate(op.results) if x in got and x in values} for own in (values, got)
            )
            if differing_tensors(theirs, ours, scaled(self._oracle.policy)):
                self._try_alone(cutter, [op], values, ())

    def _inspect(self, example: Example, inside: Sequence[str]) -> Inspection | None:
        """One run of the runtime with every value exposed checks all ops at once."""
        if not self._oracle.runtime.is_outside:
            return None
        inspection = self._checker(example, self._measures_all and not inside).each_op
        if inspection is not None:
            self.is_out_of_time |= inspection.is_out_of_time
            self.unchecked |= {op.notes[POSITION]: (op, reason) for op, reason in inspection.unchecked}
            self.errors = self.errors or list(inspection.shares)
        return inspection

    def _checker(self, example: Example, measures_all: bool = False) -> OpChecker:
        checker = self._oracle.judge_for(example).op_checker(example.inputs)
        checker.deadline, checker.measures_all = self._deadline, measures_all
        return checker

    def search_exposed_only(self, example: Example, outcome: Outcome) -> Inspection | None:
        """Blames what exposed runs show, without a verdict on the outputs. `outcome` is that of the plain run."""
        inspection = self._inspect(example, ()) and self.check_each_op(example)
        if (
            inspection
            and not self.blames
            and differing_tensors(outcome.outputs, inspection.outputs, scaled(self._oracle.policy))
        ):
            self._search_windows(Cutter(example.program), example, inspection, ())
            return replace(inspection, outputs=outcome.outputs) if self.blames else inspection
        return inspection

    def _search_exposed(
        self, cutter: Cutter, ops: list[Op], failing: Trial, inspection: Inspection, inside: Sequence[str]
    ) -> None:
        example, judge = failing.example, self._oracle.judge_for(failing.example)
        is_explained = self._confirm(cutter, inspection, inside) and self._is_blamed(ops)
        if self._must_stop():
            return
        # Exposing stops fusion. If that leaves the outputs as they were, no fusion is at fault besides.
        if is_explained and not judge.compare(failing.outcome.outputs, inspection.outputs, example.inputs).differences:
            return
        # After a lower precision or an undefined result, two runs may differ for that reason alone.
        is_explained = is_explained and all(blame.cause for blame in self.blames.values())
        if not self._search_windows(cutter, example, inspection, inside) and not is_explained:
            innocent = [op for op in ops if not self._is_blamed([op])]
            values = inspection.values if inspection.is_complete else self._oracle.observe(example)
            self._search_by_cutting(cutter, innocent, failing, values, inside)

    def _search_windows(self, cutter: Cutter, example: Example, inspection: Inspection, inside: Sequence[str]) -> bool:
        """Looks for bad fusions in short chains of ops. Returns whether it found one."""
        found_before = len(self.blames)
        for windows in self._checker(example).windows():
            for chain in windows.wrong:
                if not (self._is_blamed(chain.ops) or self._must_stop()):
                    operands = {**inspection.values, **windows.values}
                    if trial := self._oracle.failing(cutter.subset(chain.ops, operands)):
                        self._blame_together(trial, inside)
            # Each further set of windows costs a large model as much again, for the rare second bad fusion.
            if self._must_stop() or (len(self.blames) > found_before and not is_small(example)):
                break
        return len(self.blames) > found_before

    def _confirm(self, cutter: Cutter, inspection: Inspection, inside: Sequence[str]) -> bool:
        """Runs the ops that were wrong in an exposed run alone. Returns whether all of them are wrong there too."""
        by_kind: dict[str, list[Slice]] = {}
        for suspect in inspection.wrong:
            by_kind.setdefault(suspect.ops[-1].kind, []).append(suspect)
        are_all_wrong = True
        for suspects in by_kind.values():
            confirmed: list[tuple[Slice, Blame]] = []
            for suspect in suspects:
                op = suspect.ops[-1]
                if self._is_late():
                    return False
                if self._is_blamed(suspect.ops):
                    continue
                alike = [blame for other, blame in confirmed if _is_like(suspect, other)]
                if len(alike) >= _CONFIRMED_OF_A_KIND and len({blame.cause for blame in alike}) == 1:
                    self.add(blame_on(op, WRONG, suspect.differences[0].message, alike[0].cause), inside)
                elif not (trial := self._oracle.failing(cutter.subset(suspect.ops, inspection.values))):
                    are_all_wrong = False
                elif len(suspect.ops) > 1:
                    self._blame_together(trial, inside)
                else:
                    self._blame_alone(op, trial, inside)
                    if (blame := self.blames.get(op.notes[POSITION])) and blame.verdict == WRONG:
                        confirmed.append((suspect, blame))
            self.report()
        return are_all_wrong

    def _each_alone(self, cutter: Cutter, ops: Sequence[Op], values: Values) -> Iterator[tuple[Op, Trial | str]]:
        """On our values, so that an error cannot spread to the next op. For an op that was not tried, the reason."""
        screen = plainly_right(policy_for_ops(self._oracle.policy))
        for start in range(0, len(ops), _OPS_AT_ONCE):
            if self._must_stop():
                return
            report_progress("Trying ops one by one", start, len(ops))
            singles = [(op, cutter.subset([op], values)) for op in ops[start : start + _OPS_AT_ONCE]]
            outcomes = iter(self._oracle.theirs([single for _, single in singles if single]))
            for op, single in singles:
                outcome = next(outcomes) if single else None
                if single is None or not isinstance(outcome, Outcome):
                    yield op, str(outcome or "it cannot be cut out of the program")
                    continue
                named = zip(single.program.output_names, cutter.results_of(op), strict=True)
                outputs = {name: values[result] for name, result in named if result in values}
                expected = Outcome("cpu", outputs=outputs, is_exact=True) if outputs else None
                is_tolerant = is_ok(outcome) and not outcome.is_exact
                if is_tolerant and not differing_tensors(outcome.outputs, outputs, screen):
                    yield op, Trial(single, expected, outcome, None)
                else:
                    yield op, self._oracle.judged(single, expected, outcome)

    def _try_alone(self, cutter: Cutter, ops: Sequence[Op], values: Values, inside: Sequence[str]) -> list[Op]:
        """Returns the ops that are not wrong alone."""
        screen, innocent = plainly_right(policy_for_ops(self._oracle.policy)), []
        for op, trial in self._each_alone(cutter, [op for op in ops if not self._is_blamed([op])], values):
            if isinstance(trial, str):
                if not draws_random_numbers(op):
                    self.unchecked[op.notes[POSITION]] = op, trial
                innocent.append(op)
                continue
            if self._measures_all and not inside:
                share = largest_share(trial.outcome.outputs, trial.expected.outputs, screen) if trial.expected else 0
                self.errors.append((op, (share or math.inf) if trial.finding else min(share, 1)))
            if trial.finding is None:
                innocent.append(op)
            else:
                self._blame_alone(op, trial, inside)
            if time.monotonic() > self._last_report + _SECONDS_BETWEEN_REPORTS:
                self.report()
        self.report()
        return innocent

    def _blame_alone(self, op: Op, trial: Trial, inside: Sequence[str]) -> None:
        if not op.regions:
            blame = verdict_on(op, trial, self._oracle, is_alone=True)
            overflow = blame_overflow(trial, self._oracle) if blame.closer == "runtime" else None
            return self.add(overflow or blame, inside, trial)
        cutter, values = Cutter(trial.example.program), self._oracle.observe(trial.example)
        for body in self._oracle.region_examples(cutter, surgery.working_ops(cutter.program.ops)[0], values):
            if self._must_stop():
                return None
            # What is left of a body without the ops that are known to be wrong may show another fault.
            rest = [inner for inner in surgery.working_ops(body.program.ops) if not self._is_blamed([inner])]
            if len(rest) < len(surgery.working_ops(body.program.ops)):
                remainder = Cutter(body.program).subset(rest, self._oracle.observe(body)) if rest else None
            else:
                remainder = body
            if inner := self._oracle.failing(remainder):
                self.search(inner, [*inside, name_of(op)])
        if not self._is_blamed([op]):
            self._blame_together(trial, inside)
        return None

    def _search_by_cutting(
        self, cutter: Cutter, innocent: list[Op], failing: Trial, values: Values, inside: Sequence[str]
    ) -> None:
        count = len(surgery.working_ops(cutter.program.ops))
        while innocent and not self._must_stop():
            rest = failing if len(innocent) == count else self._oracle.failing(cutter.subset(innocent, values))
            if rest is None:
                return
            guilty = self._blame_together(rest, inside)
            innocent = [op for op in innocent if guilty.isdisjoint(positions_in(op))]

    def _blame_together(self, trial: Trial, inside: Sequence[str]) -> set[int]:
        """Blames the fewest ops that still fail, found by cutting. Returns their positions."""
        shrinker = Shrinker(
            self._oracle, roughly_cut(trial, self._oracle, self._deadline), self._oracle.trials, self._deadline
        )
        least = shrinker.shrink_ops()
        ops = surgery.working_ops(least.example.program.walk())
        positions = {op.notes[POSITION] for op in ops if POSITION in op.notes}
        if shrinker.is_out_of_time:
            self.is_out_of_time = True
        elif overflow := blame_overflow(least, self._oracle):
            self.add(overflow, inside, least)
        else:
            # A loop or branch that only holds the guilty ops is where they are, not one of them.
            is_holder = [any(surgery.working_ops(region.ops) for region in op.regions) for op in ops]
            holders = [name_of(op) for op, holds in zip(ops, is_holder, strict=True) if holds]
            guilty = [op for op, holds in zip(ops, is_holder, strict=True) if not holds and POSITION in op.notes]
            shared = verdict_on(guilty[0], least, self._oracle, is_alone=len(ops) == 1)
            if holders:
                shared.message += f"; it fails only inside {holders[-1]}, where the fault may lie instead"
            for op in guilty:
                others = [name_of(other) for other in guilty if other is not op]
                own = replace(shared, name=name_of(op), op=op.kind, position=op.notes[POSITION], together_with=others)
                self.add(own, [*inside, *holders], least)
        self.report()
        return positions
