"""What a script is to show: for each feed, what is right, and what the runtime did."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reprokit.bundles.bundle import GIVEN, Bundle, Feed
from reprokit.bundles.policy import Policy
from reprokit.debug.float64_runs import in_float64
from reprokit.errors import InputError, ReprokitError
from reprokit.ir.program import Program
from reprokit.judging.allowances import tensors_in
from reprokit.judging.bounds import Bounds
from reprokit.judging.judge import Finding, Judge
from reprokit.plan.functions import Functions
from reprokit.rewriting.surgery import Example, with_defaults_fixed
from reprokit.runtimes.outcome import Outcome
from reprokit.runtimes.spec import BackendSpec

RunOn = Callable[[Program, Mapping[str, Any]], Outcome]


class HiddenFaultError(InputError):
    """An op is wrong, but the outputs pass."""


@dataclass
class FeedEvidence:
    inputs: dict[str, Any]
    outputs: dict[str, Any] = field(default_factory=dict)
    """All that are expected, also those that cannot be compared."""
    bounds: Bounds = field(default_factory=Bounds)
    origin: str = ""
    """Where the expected outputs come from."""
    refusal: str | None = None
    """Why the runtime must raise an error, if it must."""
    finding: Finding | None = None
    is_undefined: bool = False


def _origin(expected: Outcome) -> str:
    if expected.is_exact:
        return "come from an independent implementation, reprokit"
    return "were given by the reporter" if expected.source == GIVEN else f"are what {expected.source} gave earlier"


def _feed_evidence(judge: Judge, feed: Feed, outcome: Outcome | None) -> FeedEvidence:
    """A script holds one set of expected outputs: the first that the runtime fails to give, or else the first."""
    if outcome is not None and outcome.has_digests:
        outcome = None
    finding = next(iter(judge.check(outcome, feed).findings), None) if outcome else None
    evidence = FeedEvidence(feed.inputs, finding=finding)
    expected = (finding and finding.expected) or next(iter(feed.expected), None)
    if expected is not None and expected.status != "ok":
        evidence.refusal = expected.message
    elif expected is not None:
        got = outcome.outputs if outcome else {}
        # Given values take the dtypes of the outputs, and the runtime may have given none.
        like = next((judge.values_of(own, feed.inputs) for own in feed.expected if own.is_exact), got)
        evidence.outputs, evidence.origin = judge.values_for(like, expected, feed.inputs), _origin(expected)
        evidence.bounds = judge.bounds(got, evidence.outputs, feed.inputs)
        evidence.is_undefined = finding is not None and judge.is_undefined(feed)
    return evidence


def gather_evidence(
    bundle: Bundle, outcomes: Sequence[Outcome | None], policy: Policy, run_on: RunOn | None = None
) -> list[FeedEvidence]:
    """`outcomes` has what the runtime did on each feed, where that is known. It raises if a script could not fail."""
    if not bundle.feeds:
        raise InputError("The bundle has no inputs to run its program on. Record it again with --inputs.")
    if bundle.edited:
        raise InputError("The bundle's expected outputs were changed after recording, so they cannot be trusted.")
    judge = Judge(bundle.program, policy, bundle.seed, bundle.functions, run_on)
    judge.names_precision = False
    feeds = [_feed_evidence(judge, feed, outcome) for feed, outcome in zip(bundle.feeds, outcomes, strict=True)]
    findings = [feed.finding for feed in feeds if feed.finding]
    if findings and all(finding.is_inner for finding in findings):
        raise HiddenFaultError("The fault hides in the rounding noise of the outputs, so a script could not show it.")
    for feed in feeds:
        feed.finding = None if feed.finding and feed.finding.is_inner else feed.finding
    if not findings and not any(feed.refusal is not None or feed.bounds.can_fail() for feed in feeds):
        raise InputError("No output of this bundle can be held to a value, so a script could never fail.")
    return feeds


def float64_results(bundle: Bundle, feed: FeedEvidence) -> dict[str, np.ndarray]:
    """The compared tensors as the program gives them in float64. Nothing if it has no narrower floats."""
    with suppress(ReprokitError):
        example = with_defaults_fixed(Example(bundle.program, feed.inputs))
        program, inputs = in_float64(example)
        if program.digest() != example.program.digest() and not feed.bounds.unordered:
            outcome = BackendSpec("reference").runner(program, bundle.seed, Functions(bundle.functions))(inputs)
            tensors = tensors_in(outcome.outputs)
            # An op that names a narrower type in an attribute keeps it.
            return {
                name: x
                for name, x in tensors.items()
                if name in feed.bounds.tensors and (x.dtype == np.float64 or x.dtype.kind in "biu")
            }
    return {}
