"""Whether an outcome meets an expectation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reprokit.bundles.bundle import GIVEN
from reprokit.bundles.policy import Policy
from reprokit.ir.tensors import map_tensors
from reprokit.judging.comparison import Difference, compare_outputs
from reprokit.judging.signatures import failure_signature
from reprokit.judging.statuses import DIFFERS, ERROR
from reprokit.runtimes.outcome import Digested, Outcome


@dataclass
class Finding:
    status: str
    message: str
    differences: list[Difference] = field(default_factory=list)

    @property
    def signature(self) -> str:
        return failure_signature(self.status, self.message, self.differences)


def _compare_digests(got: Mapping[str, Any], want: Mapping[str, Any]) -> list[Difference]:
    ours, theirs = (
        map_tensors(lambda x: Digested.of(x) if isinstance(x, np.ndarray) else x, side) for side in (got, want)
    )
    message = "its digest is not the recorded one. The bundle keeps no values, so the elements cannot be shown"
    return [Difference(name, "digest", message) for name in theirs if ours[name] != theirs[name]]


def judge(outcome: Outcome, expected: Outcome, policy: Policy) -> Finding | None:
    """What is wrong with an outcome, if anything."""
    is_exact = outcome.is_exact and expected.is_exact
    if expected.status != "ok":
        if outcome.status == "ok":
            return Finding(DIFFERS, f"it gives outputs, but is expected to fail with: {expected.message}")
        if outcome.status == ERROR and (not is_exact or outcome.message == expected.message):
            return None
    if outcome.status != "ok":
        return Finding(outcome.status, outcome.message)
    if expected.has_digests:
        differences = _compare_digests(outcome.outputs, expected.outputs)
    else:
        differences = compare_outputs(outcome.outputs, expected.outputs, None if is_exact else policy)
    source = (
        "the expected outputs that were given"
        if expected.source == GIVEN
        else f"the outputs recorded on {expected.source}"
    )
    return (
        Finding(DIFFERS, f"compared with {source}, {'bit for bit' if is_exact else 'within a tolerance'}", differences)
        if differences
        else None
    )
