"""From a failing bundle to a smaller one."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from reprokit.bundles.bundle import Bundle
from reprokit.debug.command_check import CommandCheck
from reprokit.debug.diagnosis import Diagnosis
from reprokit.debug.examples import examples_of
from reprokit.debug.locating import locate_failure
from reprokit.debug.oracle import Oracle, Trial, failure_kind
from reprokit.debug.same_fault import SameFault
from reprokit.debug.shrinking import Tester
from reprokit.debug.sizes import Size
from reprokit.debug.starting_point import find_starting_point
from reprokit.debug.stored_outputs import cut_against_stored, kinds_we_cannot_run
from reprokit.debug.suspects import fault_behind
from reprokit.debug.trial_bundles import bundle_of, failure_bundle, runtime_environment
from reprokit.debug.undefined_results import undefined_cause, without_undefined
from reprokit.errors import InputError, counted
from reprokit.replaying.anonymizing import anonymous_bundle
from reprokit.rewriting.surgery import Example

_MOST_ELEMENTS_KEPT_AT_ONCE = 4_000_000


@dataclass
class Reduction:
    bundle: Bundle
    signature: str
    ops: tuple[int, int]
    """Before and after, without constants."""
    elements: tuple[int, int]
    """In inputs and constants, before and after."""
    checks: int
    is_out_of_time: bool
    notes: list[str] = field(default_factory=list)
    """What else the user should know about the result, a sentence each."""


class _Progress:
    """The best trial so far, which it hands to `keep` as a bundle.

    Writing a large one takes longer than finding the next, so that waits until the search ends or is interrupted.
    """

    def __init__(self, first: Trial, as_bundle: Callable[[Trial], Bundle], keep: Callable[[Bundle], None]) -> None:
        self._as_bundle, self._keep = as_bundle, keep
        self.notes: list[str] = []
        self.is_out_of_time = False
        self.best = first
        self._kept: Bundle | None = None
        self.improve(first)

    def improve(self, trial: Trial) -> None:
        if trial is not self.best:
            self.best, self._kept = trial, None
        if Size(trial.example).elements <= _MOST_ELEMENTS_KEPT_AT_ONCE:
            self.kept()

    def kept(self) -> Bundle:
        if self._kept is None:
            self._keep(bundle := self._as_bundle(self.best))
            self._kept = bundle
        return self._kept

    def result(self, original: Example, checks: int, signature: str = "") -> Reduction:
        before, after = Size(original), Size(self.best.example)
        ops, elements = (before.ops, after.ops), (before.elements, after.elements)
        signature = signature or str(failure_kind(self.best.finding))
        return Reduction(self.kept(), signature, ops, elements, checks, self.is_out_of_time, self.notes)


def _start_at_fault(progress: _Progress, diagnosis: Diagnosis, oracle: Oracle) -> frozenset[int]:
    """Improves to the ops of one fault that `locate` has found. Returns their positions, or none if there is none."""
    if (fault := fault_behind(diagnosis, oracle)) is None:
        return frozenset()
    progress.improve(fault.witness)
    if others := [blame for blame in diagnosis.ops if blame.position not in fault.positions]:
        progress.notes.append(
            f"The original also fails in {counted(len(others), 'other op')}, such as {others[0].name} "
            f"({others[0].op}). `reprokit locate` lists them."
        )
    return fault.positions


def _locate(failing: Trial, oracle: Oracle, deadline: float) -> Diagnosis:
    if Size(failing.example).ops < 2 or time.monotonic() > deadline:
        return Diagnosis(oracle.runtime.label)
    return locate_failure(failing, oracle, deadline, first_only=True)


def _shrink(progress: _Progress, oracle: Oracle, test: Tester, suspects: frozenset[int], deadline: float) -> None:
    if time.monotonic() <= deadline:
        progress.improve(without_undefined(progress.best, oracle, test))
    best, progress.is_out_of_time = SameFault(progress.best, oracle, test, suspects).shrink(deadline, progress.improve)
    progress.improve(best)
    if cause := undefined_cause(best, oracle):
        progress.notes.append(f"This may be no fault, since a result is {cause}.")


def _deadline(budget: float | None) -> float:
    return time.monotonic() + (budget or math.inf)


def reduce_with_command(
    bundle: Bundle, oracle: Oracle, command: str, budget: float | None, keep: Callable[[Bundle], None]
) -> Reduction:
    """As `reduce_bundle`, with a command in the place of the oracle's runtime."""
    deadline, bundle = _deadline(budget), anonymous_bundle(bundle)
    check = CommandCheck(command, oracle, bundle.program)
    check.require_working()
    first = check.first_failure(examples_of(bundle))
    if first is None or first.finding is None:
        raise InputError("There is nothing to reduce: the check does not fail on it.")
    progress = _Progress(first, lambda trial: bundle_of(trial, bundle, oracle), keep)
    try:
        _shrink(progress, oracle, check.trials, frozenset(), deadline)
    finally:
        progress.kept()
    return progress.result(first.example, oracle.checks, first.finding.message)


def _stored_outputs_note(trial: Trial) -> str:
    if kinds := kinds_we_cannot_run(trial.example.program):
        reason = f"We cannot run {', '.join(kinds)}, so only the bundle's stored outputs show the failure"
    else:
        reason = "The runtime agrees with our own outputs, so the bundle's stored outputs may be what is wrong"
    return f"{reason}. They hold only for the original values, which limits how far this can be reduced."


def reduce_bundle(bundle: Bundle, oracle: Oracle, budget: float | None, keep: Callable[[Bundle], None]) -> Reduction:
    """`keep` is given the best result so far as the search goes on, and when it ends in any way."""
    deadline, bundle = _deadline(budget), anonymous_bundle(bundle)
    examples = examples_of(bundle)
    first, diagnosis, is_stored_only = find_starting_point(bundle, examples, oracle, deadline)
    is_known = oracle.runtime.find_recorded(bundle.known_failures) is not None
    environment = runtime_environment(oracle)
    progress = _Progress(first, lambda trial: failure_bundle(trial, bundle, oracle, environment, is_known), keep)
    if diagnosis is not None and not diagnosis.failure:
        progress.notes.append("This op is wrong on its own operands, though the original's outputs barely show it.")
    try:
        if is_stored_only:
            progress.improve(cut_against_stored(first, oracle))
            progress.notes.append(_stored_outputs_note(progress.best))
        else:
            suspects = _start_at_fault(progress, diagnosis or _locate(first, oracle, deadline), oracle)
            _shrink(progress, oracle, oracle.trials, suspects, deadline)
    finally:
        progress.kept()
    original = examples[(diagnosis.feed or 1) - 1] if diagnosis else first.example
    return progress.result(original, oracle.checks)
