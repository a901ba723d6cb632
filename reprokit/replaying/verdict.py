"""The verdict on one bundle and one backend."""

from __future__ import annotations

import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from reprokit.bundles.bundle import Bundle, Feed
from reprokit.bundles.containers import open_container
from reprokit.bundles.policy import Policy
from reprokit.bundles.storage import read_for_replay, read_manifest
from reprokit.errors import FingerprintWarning, ReprokitError, SetupError, UnsupportedError
from reprokit.judging.comparison import Difference, compare_outputs
from reprokit.judging.judge import Finding, judge
from reprokit.judging.signatures import failure_signature
from reprokit.judging.statuses import (
    DIFFERS,
    FIXED,
    KNOWN_FAILURE,
    NOT_RUN,
    PASSED,
    UNCHECKED,
)
from reprokit.plan.functions import Functions
from reprokit.runtimes.environment import describe_environment, environment_changes
from reprokit.runtimes.outcome import Outcome
from reprokit.runtimes.outside import is_outside
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Lost
from reprokit.version import NUMERICS


@dataclass(frozen=True)
class Case:
    path: str
    runtime: BackendSpec
    repeat: int = 1
    policy: Policy = field(default_factory=Policy)
    """Laid over the bundle's own."""
    is_optional: bool = False
    """Whether nobody asked for this backend, so that it is no fault if the machine lacks it."""


@dataclass
class Failure:
    """One expectation that one feed does not meet."""

    feed: int | None
    """Counted from 1. None if the failure belongs to the whole bundle."""
    status: str
    message: str
    signature: str
    differences: list[Difference] = field(default_factory=list)
    is_known: bool = False
    """Whether the bundle lists it as a known failure."""


@dataclass
class Result:
    """`message`, `signature`, `feed` and `differences` repeat the failure that decides `status`, if one does."""

    bundle: str
    backend: str
    status: str
    message: str = ""
    signature: str = ""
    feed: int | None = None
    differences: list[Difference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    environment_changes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    failures: list[Failure] = field(default_factory=list)
    """Every feed and expectation that fails, in the order of the feeds."""
    sensitivity: dict[str, float] = field(default_factory=dict)
    """For each output that was compared within a tolerance, the relative error that would have been caught."""


def _with_values(expected: Outcome, bundle: Bundle, feed: Feed) -> Outcome:
    """A tolerance needs values. Where only digests were kept, our own run gives them back."""
    if not expected.has_digests:
        return expected
    ours = BackendSpec("cpu").runner(bundle.program, bundle.seed, Functions(bundle.functions))(feed.inputs)
    if judge(ours, expected, bundle.policy):
        raise SetupError("the bundle keeps only digests, and the cpu backend does not reproduce them.")
    return replace(expected, outputs=ours.outputs)


def _check_feed(run: Callable[[Any], Outcome], bundle: Bundle, feed: Feed, case: Case) -> Finding | None:
    outcome, policy = run(feed.inputs), case.policy.over(bundle.policy)
    for number in range(2, case.repeat + 1):
        again = run(feed.inputs)
        differences = compare_outputs(again.outputs, outcome.outputs, None)
        if differences or again.status != outcome.status:
            return Finding(DIFFERS, f"it is not deterministic: run {number} differs from run 1", differences)
    if not feed.expected:
        if outcome.status == "ok":
            raise _NothingExpected
        return Finding(outcome.status, outcome.message)
    for expected in feed.expected:
        if finding := judge(outcome, expected if outcome.is_exact else _with_values(expected, bundle, feed), policy):
            return finding
    return None


class _NothingExpected(Exception):
    """The backend ran, but the bundle has no outputs to hold it to."""


def _notes(bundle: Bundle, functions: Functions, result: Result) -> list[str]:
    notes = [
        f"the env function {f.name!r} has changed since this was recorded"
        for f in bundle.program.env_functions()
        if f.has_changed()
    ]
    notes += [
        f"the env function {name!r} is not registered, so the bundle's record of it was used"
        for name in functions.stand_ins
    ]
    notes += [f"the host function {name!r} ran in Python, outside the numerics contract" for name in functions.hosts]
    notes += [
        f"the stored data of the expected output {name!r} was changed after recording: it does not match its digest"
        for name in bundle.edited
    ]
    if result.status == PASSED:
        notes += dict.fromkeys(
            f"it fails as recorded: {e.message}" for feed in bundle.feeds for e in feed.expected if e.status != "ok"
        )
    if result.status == DIFFERS and bundle.numerics != NUMERICS:
        notes.append(
            f"it was recorded under numerics {bundle.numerics}, and this is {NUMERICS}, "
            "so the bits of some ops may have changed"
        )
    return notes


def _check_bundle(case: Case) -> Result:
    bundle, codec = read_for_replay(case.path)
    name, functions = case.runtime.name, Functions(bundle.functions)
    result, is_unheld = Result(case.path, name, PASSED), not bundle.feeds
    if codec:
        return replace(
            result, status=DIFFERS, message=f"the program does not survive {codec}", signature=f"differs: {codec}"
        )
    runtime = replace(case.runtime, options={**bundle.runtime_options.get(name, {}), **case.runtime.options})
    run = runtime.runner(bundle.program, bundle.seed, functions)
    for number, feed in enumerate(bundle.feeds, start=1):
        try:
            finding = _check_feed(run, bundle, feed, case)
        except _NothingExpected:
            finding, is_unheld = None, True
        if finding:
            result = Result(
                case.path, name, finding.status, finding.message, finding.signature, number, finding.differences
            )
            break
    if result.status == PASSED and (
        bundle.edited or (is_unheld and case.runtime.recorded_name not in bundle.known_failures)
    ):
        result.status, result.message = (
            UNCHECKED,
            "its expected outputs cannot be trusted" if bundle.edited else "it ran, but the bundle expects no outputs",
        )
    result.notes = _notes(bundle, functions, result)
    result.environment_changes = environment_changes(bundle.environment, describe_environment([name]))
    # An edit to the expected outputs could pass for the failure that is known.
    return result if bundle.edited else _with_known_failure(result, case, bundle.known_failures)


def _with_known_failure(result: Result, case: Case, known_failures: Mapping[str, str]) -> Result:
    known = known_failures.get(case.runtime.recorded_name)
    if known is None or result.status == UNCHECKED:
        return result
    if result.status == PASSED:
        return replace(
            result,
            status=FIXED,
            message=f"it was a known failure ({known}), and now passes. Clear that with replay --update",
        )
    if result.signature == known:
        return replace(result, status=KNOWN_FAILURE)
    return replace(result, notes=[*result.notes, f"it is known to fail, but in another way: {known}"])


def refusal(case: Case, error: ReprokitError) -> Result:
    """The result of a case that the input or the set-up keeps from being checked."""
    is_absent = case.is_optional and isinstance(error, SetupError)
    message = str(error).removeprefix(f"{case.path}: ")
    if isinstance(error, UnsupportedError) and not is_outside(case.runtime.name):
        message += " Or name an outside runtime with -b."
    return Result(case.path, case.runtime.name, NOT_RUN if is_absent else UNCHECKED, message)


def check_case(case: Case) -> Result:
    start = time.perf_counter()
    try:
        # The report says what a warning would.
        with warnings.catch_warnings(action="ignore", category=FingerprintWarning):
            result = _check_bundle(case)
    except ReprokitError as error:
        result = refusal(case, error)
    except Exception as error:
        # One bundle that trips over a fault of ours must not cost the verdicts of the rest.
        message = f"a fault in reprokit stopped the check: {type(error).__name__}: {error}"
        result = Result(case.path, case.runtime.name, UNCHECKED, message, notes=[traceback.format_exc().strip()])
    result.seconds = time.perf_counter() - start
    return result


def result_of(case: Case, returned: Result | Lost) -> Result:
    if isinstance(returned, Result):
        return returned
    result = Result(case.path, case.runtime.name, returned.status, returned.message, failure_signature(*returned))
    try:
        with open_container(case.path) as container:
            return _with_known_failure(result, case, read_manifest(container)["known_failures"])
    except ReprokitError:
        return result
