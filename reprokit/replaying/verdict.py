"""A case, which is one bundle on one backend, and how the verdicts on its feeds add up to its result."""

from __future__ import annotations

from dataclasses import dataclass, field

from reprokit.backends.cuda.presence import NoGpuError
from reprokit.bundles.policy import Policy
from reprokit.errors import ReprokitError, UnsupportedError
from reprokit.judging.differences import Difference
from reprokit.judging.statuses import FIXED, KNOWN_FAILURE, NOT_RUN, PASSED, UNCHANGED, UNCHECKED
from reprokit.runtimes.spec import BackendSpec


@dataclass(frozen=True)
class Case:
    path: str
    runtime: BackendSpec
    repeat: int = 1
    policy: Policy = field(default_factory=Policy)
    """Laid over the bundle's own."""
    is_optional: bool = False
    """Whether nobody asked for this backend, so that it is no fault if the machine has no GPU."""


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


@dataclass
class Tally:
    """What the feeds of a case have shown so far."""

    feeds_done: int = 0
    failures: list[Failure] = field(default_factory=list)
    unchecked: dict[str, int | None] = field(default_factory=dict)
    """Each reason why something could not be checked, with the first feed that it applies to."""
    fixed: str = ""
    """What to say if a known failure, or a part of one, is gone."""
    is_self_compared: bool = False
    """Whether a feed holds the runtime to nothing but its own earlier outputs."""
    notes: dict[str, None] = field(default_factory=dict)
    sensitivity: dict[str, float] = field(default_factory=dict)

    def result(self, case: Case) -> Result:
        """The worst that was found decides: a new failure, a fixed one, a gap in the check, and then a known one."""
        result = Result(case.path, case.runtime.label, PASSED, failures=self.failures, sensitivity=self.sensitivity)
        gaps = list(self.unchecked.items())
        new = [failure for failure in self.failures if not failure.is_known]
        if new:
            _decide_by(result, new[0].status, new[0])
        elif self.fixed:
            result.status, result.message = FIXED, self.fixed
        elif gaps:
            result.status, (result.message, result.feed) = UNCHECKED, gaps.pop(0)
        elif self.failures:
            _decide_by(result, KNOWN_FAILURE, self.failures[0])
        elif self.is_self_compared:
            result.status = UNCHANGED
            result.message = "its outputs are unchanged since recording, but nothing says whether they are right"
        result.notes = [f"{f'feed {feed}' if feed else 'it'} could not be checked: {why}" for why, feed in gaps]
        result.notes += self.notes
        return result


def _decide_by(result: Result, status: str, failure: Failure) -> None:
    result.status, result.message, result.signature = status, failure.message, failure.signature
    result.feed, result.differences = failure.feed, failure.differences


def refusal(case: Case, error: ReprokitError) -> Result:
    """The result of a case that the input or the set-up keeps from being checked."""
    is_absent = case.is_optional and isinstance(error, NoGpuError)
    return Result(case.path, case.runtime.label, NOT_RUN if is_absent else UNCHECKED, reason_of(case, error))


def reason_of(case: Case, error: ReprokitError) -> str:
    message = str(error).removeprefix(f"{case.path}: ")
    if isinstance(error, UnsupportedError) and not case.runtime.is_outside:
        return f"{message} Or name an outside runtime with -b."
    return message
