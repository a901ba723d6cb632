"""Naming the ops at fault."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from reprokit.bundles.bundle import Bundle
from reprokit.bundles.policy import Policy
from reprokit.debug.blame import ROUNDING, Blame, blame_on, verdict_on
from reprokit.debug.examples import POSITION, examples_of, name_of, positions_in
from reprokit.debug.failures import first_failure
from reprokit.debug.fixed_tolerance import beyond_tolerance, compare_outputs
from reprokit.debug.flips import flips_or_fault
from reprokit.debug.non_finite import first_non_finite
from reprokit.debug.oracle import Oracle, Trial, is_ok
from reprokit.debug.rounding import is_only_rounding
from reprokit.debug.shrinking import Shrinker
from reprokit.debug.tensors import is_float_tensor
from reprokit.ir.graph import Op
from reprokit.judging.statuses import DIFFERS
from reprokit.progress import report_progress
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter, Example, Values
from reprokit.runtimes.outcome import Outcome

_OPS_AT_ONCE = 16


@dataclass
class Diagnosis:
    backend: str
    failure: str = ""
    """How the whole bundle fails; empty if it holds."""
    ops: list[Blame] = field(default_factory=list)
    rounding: list[Blame] = field(default_factory=list)
    """Ops that differ beyond the tolerance by rounding alone."""
    is_only_rounding: bool = False
    """Whether those account for the whole failure."""
    first_non_finite: str = ""
    errors: list[tuple[str, float]] = field(default_factory=list)
    """For each top-level op on our inputs, its largest error as a share of the tolerance."""

    @property
    def exit_status(self) -> int:
        """A difference that rounding accounts for is no fault. One that nothing accounts for is."""
        return int(bool(self.ops or (self.failure and not self.is_only_rounding)))


def _each_alone(cutter: Cutter, ops: Sequence[Op], values: Values, oracle: Oracle) -> Iterator[tuple[Op, Trial]]:
    """On our values, so that an error cannot spread to the next op."""
    for start in range(0, len(ops), _OPS_AT_ONCE):
        report_progress("Trying ops one by one", start, len(ops))
        singles = [(op, cut) for op in ops[start : start + _OPS_AT_ONCE] if (cut := cutter.subset([op], values))]
        for (op, single), outcome in zip(singles, oracle.theirs([single for _, single in singles]), strict=True):
            named = zip(single.program.output_names, cutter.results_of(op), strict=True)
            outputs = {name: values[result] for name, result in named if result in values}
            expected = Outcome("cpu", outputs=outputs, is_exact=True) if outputs else None
            if isinstance(outcome, Outcome):
                yield op, oracle.judged(single, expected, outcome)


def _largest_error(op: Op, trial: Trial, policy: Policy) -> tuple[str, float]:
    """An entry of `Diagnosis.errors`. A failure that is no error of floats counts as infinite."""
    largest = 0.0
    for name, ours in trial.expected.outputs.items() if trial.expected else ():
        theirs: Any = trial.outcome.outputs.get(name)
        are_floats = isinstance(theirs, np.ndarray) and is_float_tensor(ours)
        if are_floats and (theirs.dtype, theirs.shape) == (ours.dtype, ours.shape):
            largest = max(largest, float(beyond_tolerance(theirs, ours, policy.tolerance(name))[1].max(initial=0)))
    return f"{name_of(op)} ({op.kind})", largest or (math.inf if trial.finding else 0.0)


def _is_amplified(trial: Trial, oracle: Oracle) -> bool:
    """Whether each op is right on the runtime's own values, so that an allowed difference has only grown."""
    program = trial.example.program
    ops = surgery.working_ops(program.ops)
    if trial.finding is None or trial.finding.status != DIFFERS or len(ops) < 2:
        return False
    whole = Cutter(program)
    exposed = oracle.failing(whole.subset(ops, oracle.observe(trial.example), expose=True))
    if exposed is None or not is_ok(exposed.outcome):
        return False
    # Exposing stops fusion. If that changes the outputs, the values say nothing about the run that failed.
    shown = dict(zip((x for op in ops for x in whole.results_of(op)), exposed.outcome.outputs.values(), strict=True))
    outputs = {name: shown[x] for name, x in zip(program.output_names, program.body.results, strict=True) if x in shown}
    if compare_outputs(outputs, trial.outcome.outputs, oracle.policy):
        return False
    cutter = Cutter(exposed.example.program)
    made = zip(cutter.program.body.results, exposed.outcome.outputs.values(), strict=True)
    theirs = oracle.observe(exposed.example) | dict(made)
    for op in surgery.working_ops(cutter.program.ops):
        single = cutter.subset([op], theirs)
        ours = single and oracle.ours([single])[0]
        if not isinstance(ours, Outcome):
            return False
        given = {name: theirs[result] for name, result in zip(ours.outputs, cutter.results_of(op), strict=False)}
        if compare_outputs(given, ours.outputs, oracle.policy):
            return False
    return True


class _Search:
    """`inside` names the loops and branches around the program that is being searched."""

    def __init__(self, oracle: Oracle) -> None:
        self._oracle = oracle
        self.blames: dict[int, Blame] = {}
        """By position. The first verdict on an op stands."""
        self.errors: list[tuple[str, float]] = []
        self.has_op_that_rounds_alone = False

    def _add(self, blame: Blame, inside: Sequence[str]) -> None:
        self.blames.setdefault(blame.position, replace(blame, inside=list(inside)))

    def search(self, failing: Trial, inside: Sequence[str] = ()) -> None:
        cutter, values = Cutter(failing.example.program), self._oracle.observe(failing.example)
        ops = surgery.working_ops(cutter.program.ops)
        innocent = self._search_alone(cutter, ops, values, inside)
        while innocent:
            rest = failing if len(innocent) == len(ops) else self._oracle.failing(cutter.subset(innocent, values))
            if rest is None:
                return
            found = flips_or_fault(rest, self._oracle)
            if not isinstance(found, Trial):
                for op, message in found:
                    self._add(
                        blame_on(op, ROUNDING, f"an allowed difference in its operand flips it; {message}"), inside
                    )
                return
            guilty = self._search_together(found, inside)
            innocent = [op for op in innocent if guilty.isdisjoint(positions_in(op))]

    def _search_alone(self, cutter: Cutter, ops: Sequence[Op], values: Values, inside: Sequence[str]) -> list[Op]:
        """Returns the ops that are right alone."""
        innocent, untried = [], [op for op in ops if op.notes[POSITION] not in self.blames]
        for op, trial in _each_alone(cutter, untried, values, self._oracle):
            if not inside:
                self.errors.append(_largest_error(op, trial, self._oracle.policy))
            if trial.finding is None:
                innocent.append(op)
            elif op.regions:
                for body in self._oracle.region_examples(cutter, op, values):
                    if inner := self._oracle.failing(body):
                        self.search(inner, [*inside, name_of(op)])
                if self.blames.keys().isdisjoint(positions_in(op)):
                    self._search_together(trial, inside)
            else:
                blame = verdict_on(op, trial, self._oracle, [values.get(operand) for operand in op.operands if operand])
                self.has_op_that_rounds_alone |= blame.verdict == ROUNDING
                self._add(blame, inside)
        return innocent

    def _search_together(self, trial: Trial, inside: Sequence[str]) -> set[int]:
        """Blames the fewest ops that still fail, found by cutting. Returns their positions."""
        least = Shrinker(self._oracle, trial, self._oracle.trials).shrink_ops()
        ops = surgery.working_ops(least.example.program.walk())
        # A loop or branch that only holds the guilty ops is where they are, not one of them.
        holders, guilty = list[str](), list[Op]()
        for op in ops:
            if any(surgery.working_ops(region.ops) for region in op.regions):
                holders.append(name_of(op))
            else:
                guilty.append(op)
        is_amplified = _is_amplified(least, self._oracle)
        for op in guilty:
            blame = verdict_on(op, least, self._oracle)
            blame.together_with = [name_of(other) for other in guilty if other is not op]
            blame.verdict = ROUNDING if is_amplified else blame.verdict
            if holders:
                blame.message += f"; it fails only inside {holders[-1]}, where the fault may lie instead"
            self.has_op_that_rounds_alone |= blame.verdict == ROUNDING and len(guilty) == 1
            self._add(blame, [*inside, *holders])
        return {op.notes[POSITION] for op in ops}


def locate_failure(trial: Trial, oracle: Oracle) -> Diagnosis:
    assert trial.finding is not None
    search = _Search(oracle)
    search.search(trial)
    location = Diagnosis(oracle.runtime.name, trial.finding.signature, errors=search.errors)
    for _, blame in sorted(search.blames.items()):
        (location.rounding if blame.verdict == ROUNDING else location.ops).append(blame)
    if location.rounding and not location.ops:
        # An op that rounds badly alone was left out of the cuts, where it might have shown a fault as well.
        location.is_only_rounding = not search.has_op_that_rounds_alone or is_only_rounding(trial, oracle)
    return location


def _errors_of(example: Example, oracle: Oracle) -> list[tuple[str, float]]:
    cutter, ops = Cutter(example.program), surgery.working_ops(example.program.ops)
    trials = _each_alone(cutter, ops, oracle.observe(example), oracle)
    return [_largest_error(op, trial, oracle.policy) for op, trial in trials]


def locate_in_bundle(bundle: Bundle, oracle: Oracle, always_measure: bool = False) -> Diagnosis:
    examples = examples_of(bundle)
    trial = first_failure(examples, oracle)
    non_finite = first_non_finite([trial.example] if trial else examples, oracle)
    if trial is not None:
        return replace(locate_failure(trial, oracle), first_non_finite=non_finite)
    errors = _errors_of(examples[0], oracle) if always_measure else []
    return Diagnosis(oracle.runtime.name, first_non_finite=non_finite, errors=errors)
