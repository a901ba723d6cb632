"""Telling the failure that a bundle knows of from a new one.

A bundle keeps what the runtime did on each feed. That is judged again beside today's outcome, so both are measured by
one rule. Equal bits are not required, since another CPU may round differently.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reprokit.bundles.bundle import Feed
from reprokit.ir.tensors import map_tensors
from reprokit.ir.types import as_dtype
from reprokit.judging.comparison import compare_outputs
from reprokit.judging.differences import Difference
from reprokit.judging.judge import Finding, Judge
from reprokit.judging.signatures import failure_signature, without_particulars
from reprokit.judging.statuses import ERROR, TIMEOUT
from reprokit.privacy import anonymous_text
from reprokit.runtimes.outcome import Outcome
from reprokit.runtimes.spec import LONGEST_MESSAGE

_FACTOR = 10
"""By how much an error may grow or shrink, and still be the same failure."""


@dataclass
class KnownFailure:
    name: str
    """The backend's recorded name."""
    signature: str
    judge: Judge

    def match(self, feed: Feed, outcome: Outcome, findings: Sequence[Finding]) -> tuple[list[bool], bool]:
        """Whether each of today's findings on this feed is known, and whether the feed failed when it was recorded."""
        if outcome.is_exact and any(expected.is_exact for expected in feed.expected):
            # While our own bits are the recorded ones, any other finding was there at recording too.
            has_changed = any(finding.expected and finding.expected.is_exact for finding in findings)
            return [not has_changed] * len(findings), False
        recorded = feed.recorded_from(self.name)
        if recorded is None:
            return [self._has_signature(finding) for finding in findings], False
        if _is_same_outcome(outcome, recorded):
            return [True] * len(findings), False
        earlier = [] if recorded.is_exact else self.judge.check(recorded, feed).findings
        if outcome.status != "ok" or recorded.status != "ok":
            return [False] * len(findings), bool(earlier)
        return [self._is_known(finding, earlier, feed, outcome, recorded) for finding in findings], bool(earlier)

    def _has_signature(self, finding: Finding) -> bool:
        # Format version 1 made an error's signature from its first line, which need not be its headline.
        first_line = failure_signature(finding.status, finding.message, finding.differences)
        return self.signature in (finding.signature, first_line)

    def _is_known(
        self, finding: Finding, earlier: Sequence[Finding], feed: Feed, outcome: Outcome, recorded: Outcome
    ) -> bool:
        if finding.is_inner:
            # A bundle does not store a runtime's inner values.
            return self._has_signature(finding)
        before = next((other for other in earlier if other.expected is finding.expected), None)
        if before is None or before.signature != finding.signature:
            return False
        pairs = zip(finding.differences, before.differences, strict=True)
        is_alike = all(_is_same_size(*pair) for pair in pairs) and not _has_new_non_finite(outcome, recorded)
        return is_alike or self.judge.is_undefined(feed)


def is_within(unsteadiness: Finding, known: Sequence[Finding]) -> bool:
    """Whether repeated runs differ only in outputs that are known to be wrong anyway."""
    wrong = {difference.output for finding in known for difference in finding.differences}
    return bool(unsteadiness.differences) and all(d.output in wrong for d in unsteadiness.differences)


def _is_same_outcome(outcome: Outcome, recorded: Outcome) -> bool:
    if outcome.status != recorded.status or outcome.is_exact != recorded.is_exact:
        return False
    if outcome.status == "ok":
        return not compare_outputs(outcome.outputs, recorded.outputs, None)
    if outcome.status != ERROR:
        return outcome.status == TIMEOUT or outcome.message == recorded.message
    # Each message was made anonymous for one user, perhaps by an older reprokit, so today's rule is applied to both.
    now, before = (without_particulars(anonymous_text(own.message)) for own in (outcome, recorded))
    if min(len(outcome.message), len(recorded.message)) >= LONGEST_MESSAGE:
        # Both were cut, and a longer number in one moves its cut.
        shared = min(len(now), len(before)) * 3 // 4
        return now[:shared] == before[:shared]
    return now == before


def _is_near(now: float | None, before: float | None) -> bool:
    if not now or not before:
        return not now and not before
    return before / _FACTOR <= now <= before * _FACTOR


def _is_same_size(now: Difference, before: Difference) -> bool:
    if now.kind != "values":
        return now.message == before.message
    is_borderline = all(d.allowance_ratio is not None and d.allowance_ratio < _FACTOR for d in (now, before))
    # Where the errors are close to the allowance, a little rounding moves many elements across it.
    if not is_borderline and not _is_near(now.count, before.count):
        return False
    if not any(map(_has_finite_errors, (now, before))):
        return True
    both_have_ratios = now.allowance_ratio is not None and before.allowance_ratio is not None
    return (
        _has_finite_errors(now) == _has_finite_errors(before)
        and _is_near(now.max_error or now.ulps, before.max_error or before.ulps)
        and (not both_have_ratios or _is_near(now.allowance_ratio, before.allowance_ratio))
    )


def _has_finite_errors(difference: Difference) -> bool:
    """If not, only NaNs and infinities are wrong, and the largest error is mere rounding."""
    return difference.passing_atol is not None or any((difference.histogram or ())[:-1])


def _has_new_non_finite(outcome: Outcome, recorded: Outcome) -> bool:
    """Whether NaN or infinity has spread, other than by a few elements beside many."""
    for name, value in outcome.outputs.items():
        for now, before in zip(_tensors(value), _tensors(recorded.outputs.get(name)), strict=False):
            if now.shape == before.shape and all(as_dtype(x.dtype).is_float for x in (now, before)):
                was_finite = np.isfinite(before)
                if _FACTOR * np.count_nonzero(was_finite & ~np.isfinite(now)) > np.count_nonzero(~was_finite):
                    return True
    return False


def _tensors(value: Any) -> list[np.ndarray]:
    found: list[np.ndarray] = []
    map_tensors(found.append, value)
    return found
