"""Checking every feed of one case, and going on in a new worker if one dies."""

from __future__ import annotations

import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from reprokit.backends.cuda.presence import NoGpuError
from reprokit.bundles.bundle import Bundle, Feed
from reprokit.errors import FingerprintWarning, ReprokitError, UnsupportedError
from reprokit.ir.program import Program
from reprokit.judging.judge import Finding, Judge
from reprokit.judging.statuses import DIFFERS, ERROR, PASSED
from reprokit.plan.functions import Functions
from reprokit.replaying.known_failures import KnownFailure, is_within
from reprokit.replaying.reading import read_for_replay
from reprokit.replaying.verdict import Case, Failure, Result, Tally, reason_of, refusal
from reprokit.runtimes.environment import environment_changes
from reprokit.runtimes.in_worker import checkpoint
from reprokit.runtimes.options import split_options
from reprokit.runtimes.outcome import Outcome
from reprokit.runtimes.workers import Lost
from reprokit.version import NUMERICS


class _Stage(Enum):
    """What a worker is doing, which says who is to blame if it dies."""

    READING = auto()
    RUNNING = auto()
    JUDGING = auto()
    EXPOSING = auto()
    """The runtime runs a program that the judge has made, which is not the user's."""


@dataclass
class Attempt:
    """What is left to do of a case."""

    case: Case
    may_remember: bool
    may_map: bool = False
    stamp: tuple[int, ...] | None = None
    """The state of the bundle's file before the first attempt."""
    tally: Tally = field(default_factory=Tally)
    lost_run: Lost | None = None
    """How the backend's run of the next feed ended, if that killed the last worker."""
    lost_exposed_run: Lost | None = None
    is_resumed: bool = False

    def after(self, lost: Lost) -> Attempt | Result:
        """What follows from the death of the worker that made this attempt."""
        # Our own backends leave no checkpoint before their first feed, which keeps a small case quick.
        stage, tally = lost.checkpoint or (_Stage.RUNNING, self.tally)
        rest = replace(self, tally=tally, lost_run=None, lost_exposed_run=None, is_resumed=True)
        ending = lost._replace(checkpoint=None)
        if stage is _Stage.RUNNING:
            return replace(rest, lost_run=ending)
        if stage is _Stage.EXPOSING:
            return replace(rest, lost_exposed_run=ending)
        if stage is _Stage.READING:
            tally.unchecked[f"reprokit stopped while it read the bundle: {lost.message}"] = None
            return tally.result(self.case)
        tally.feeds_done += 1
        tally.unchecked.setdefault(f"reprokit stopped while it judged the outputs: {lost.message}", tally.feeds_done)
        return rest


class _Checker:
    def __init__(self, attempt: Attempt, bundle: Bundle) -> None:
        case = attempt.case
        self._attempt, self._bundle, self._tally = attempt, bundle, attempt.tally
        self._runtime = case.runtime.with_recorded(bundle.runtime_options)
        self._functions = Functions(bundle.functions)
        self._may_expose = True
        run_on = self._run_exposed if self._runtime.is_outside else None
        policy = case.policy.over(bundle.policy)
        self._judge = Judge(bundle.program, policy, bundle.seed, bundle.functions, run_on)
        # An edit to the expected outputs could be mistaken for the failure that is known.
        name = None if bundle.edited else self._runtime.find_recorded(bundle.known_failures)
        self._known = None if name is None else KnownFailure(name, bundle.known_failures[name], self._judge)

    @cached_property
    def _run(self) -> Callable[[Mapping[str, Any]], Outcome]:
        return self._runtime.runner(self._bundle.program, self._bundle.seed, self._functions)

    @cached_property
    def _may_be_fixed(self) -> bool:
        """A failure that is known of the bare name is not fixed when a set-up with other options passes."""
        return self._runtime.find_recorded(self._bundle.known_failures, exactly=True) is not None

    def _enter(self, stage: _Stage) -> None:
        checkpoint((stage, self._tally), is_own_work=stage is _Stage.JUDGING)

    def _run_exposed(self, program: Program, inputs: Mapping[str, Any]) -> Outcome:
        if lost := self._attempt.lost_exposed_run:
            return Outcome(self._runtime.recorded_name, lost.status, message=lost.message)
        if not self._may_expose:
            return Outcome(self._runtime.recorded_name, ERROR, message="its recorded outputs have nothing to expose")
        self._enter(_Stage.EXPOSING)
        try:
            return self._runtime.runner(program, self._bundle.seed)(inputs)
        finally:
            self._enter(_Stage.JUDGING)

    def check(self) -> Result:
        bundle, tally, attempt = self._bundle, self._tally, self._attempt
        for feed in bundle.feeds[tally.feeds_done :]:
            try:
                self._check_feed(feed, tally.feeds_done + 1)
            except ReprokitError as error:
                # These hold for every feed. Any other may hold for this one alone, so the rest are still checked.
                if not tally.feeds_done and isinstance(error, NoGpuError | UnsupportedError):
                    raise
                tally.unchecked.setdefault(reason_of(attempt.case, error), tally.feeds_done + 1)
            tally.feeds_done += 1
            attempt.lost_run = attempt.lost_exposed_run = None
        if not bundle.feeds:
            tally.unchecked["the bundle has no feeds"] = None
        if bundle.edited:
            tally.unchecked = {"its expected outputs cannot be trusted": None, **tally.unchecked}
        if self._known and not tally.failures and not tally.unchecked:
            self._note_fixed("now passes")
        result = tally.result(attempt.case)
        result.notes += self._notes(result)
        result.environment_changes = environment_changes(bundle.environment, self._runtime.environment())
        return result

    def _outcome(self, feed: Feed, number: int) -> tuple[Outcome, Finding | None]:
        """The first run's outcome, and any finding that a repeated run differs from it."""
        if lost := self._attempt.lost_run:
            return Outcome(self._runtime.recorded_name, lost.status, message=lost.message), None
        if self._runtime.is_outside or number > 1 or self._attempt.is_resumed:
            self._enter(_Stage.RUNNING)
        outcome = self._run(feed.inputs)
        for repeat in range(2, self._attempt.case.repeat + 1):
            self._enter(_Stage.RUNNING)
            again = self._run(feed.inputs)
            self._enter(_Stage.JUDGING)
            differences = self._judge.compare_runs(again, outcome, feed.inputs)
            if differences or again.status != outcome.status:
                message = f"it is not deterministic: run {repeat} differs from run 1"
                return outcome, Finding(DIFFERS, message, differences)
        return outcome, None

    def _check_feed(self, feed: Feed, number: int) -> None:
        tally, known = self._tally, self._known
        outcome, unsteadiness = self._outcome(feed, number)
        if not (outcome.is_exact and all(expected.is_exact for expected in feed.expected)):
            self._enter(_Stage.JUDGING)
        self._may_expose = True
        verdict = self._judge.check(outcome, feed)
        # A known failure's recorded outputs are judged next, and today's inner values say nothing about those.
        self._may_expose = False
        findings = [*verdict.findings, *filter(None, [unsteadiness])]
        are_known, has_failed = [False] * len(findings), False
        if known:
            are_known, has_failed = known.match(feed, outcome, verdict.findings)
            are_known += [all(are_known) and is_within(unsteadiness, verdict.findings)] if unsteadiness else []
        tally.failures += [
            Failure(number, finding.status, finding.message, finding.signature, finding.differences, is_known)
            for finding, is_known in zip(findings, are_known, strict=True)
        ]
        if not findings:
            # With no outputs to compare, a known failure to run at all is still fixed once the runtime runs.
            has_nothing = not feed.expected and not (known and self._may_be_fixed)
            if gap := "it ran, but the bundle expects no outputs" if has_nothing else verdict.unchecked:
                tally.unchecked.setdefault(gap, number)
            elif has_failed:
                self._note_fixed(f"feed {number} now passes" if len(self._bundle.feeds) > 1 else "now passes")
        tally.is_self_compared |= self._is_self_compared(feed)
        tally.notes |= dict.fromkeys(verdict.notes)
        for name, error in verdict.sensitivity.items():
            tally.sensitivity[name] = max(error, tally.sensitivity.get(name, error))

    def _is_self_compared(self, feed: Feed) -> bool:
        if not self._runtime.is_outside:
            return False
        sources = {split_options(expected.source)[0] for expected in feed.expected}
        return sources == {split_options(self._runtime.recorded_name)[0]}

    def _note_fixed(self, change: str) -> None:
        if self._known and self._may_be_fixed:
            self._tally.fixed = self._tally.fixed or (
                f"it was a known failure ({self._known.signature}), and {change}. Clear that with replay --update"
            )

    def _notes(self, result: Result) -> list[str]:
        bundle, functions = self._bundle, self._functions
        notes = [
            f"the env function {function.name!r} has changed since this was recorded"
            for function in bundle.program.env_functions()
            if function.has_changed()
        ]
        notes += [
            f"the env function {name!r} is not registered, so the bundle's record of it was used"
            for name in functions.stand_ins
        ]
        notes += [
            f"the host function {name!r} ran in Python, outside the numerics contract" for name in functions.hosts
        ]
        notes += [
            f"the stored data of the expected output {name!r} was changed after recording: it does not match its digest"
            for name in bundle.edited
        ]
        if result.status == PASSED:
            failing = (expected for feed in bundle.feeds for expected in feed.expected if expected.status != "ok")
            notes += dict.fromkeys(f"it fails as recorded: {expected.message}" for expected in failing)
        if result.status == DIFFERS and bundle.numerics != NUMERICS:
            notes.append(
                f"it was recorded under numerics {bundle.numerics}, and this is {NUMERICS}, "
                "so the bits of some ops may have changed"
            )
        if self._known and not all(failure.is_known for failure in result.failures):
            notes.append(f"it is known to fail, but in another way: {self._known.signature}")
        return notes


def _check_bundle(attempt: Attempt) -> Result:
    case, tally = attempt.case, attempt.tally
    if case.runtime.is_outside or attempt.is_resumed:
        checkpoint((_Stage.READING, tally), is_own_work=True)
    bundle, codec = read_for_replay(case.path, attempt.may_map, attempt.may_remember)
    if codec:
        tally.failures.append(Failure(None, DIFFERS, f"the program does not survive {codec}", f"differs: {codec}"))
        return tally.result(case)
    return _Checker(attempt, bundle).check()


def check_case(attempt: Attempt) -> Result:
    start, case = time.perf_counter(), attempt.case
    try:
        # A changed env function gets a note in the result instead.
        with warnings.catch_warnings(action="ignore", category=FingerprintWarning):
            result = _check_bundle(attempt)
    except ReprokitError as error:
        result = refusal(case, error)
    except Exception as error:
        # A bug of ours that one bundle meets must not cost the verdicts of the rest.
        attempt.tally.unchecked[f"a fault in reprokit stopped the check: {type(error).__name__}: {error}"] = None
        result = attempt.tally.result(case)
        result.notes.append(traceback.format_exc().strip())
    result.seconds = time.perf_counter() - start
    return result
