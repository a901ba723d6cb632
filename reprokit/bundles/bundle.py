"""What a bundle holds. `storage` writes and reads it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from reprokit.bundles.policy import Policy
from reprokit.ir.equality import structural_digest
from reprokit.ir.program import Program
from reprokit.ir.tensors import map_tensors
from reprokit.runtimes.outcome import Digested, Outcome
from reprokit.version import NUMERICS

GIVEN = "given"
"""The source of expected outputs that the user supplied."""


@dataclass
class Feed:
    inputs: dict[str, Any]
    expected: list[Outcome] = field(default_factory=list)
    """Each must hold for a replay to pass."""
    observed: list[Outcome] = field(default_factory=list)
    """What each runtime under test did at the time of recording. A known failure is compared with it."""

    def recorded_from(self, name: str) -> Outcome | None:
        """What the backend of that name did at the time of recording."""
        return next((outcome for outcome in (*self.observed, *self.expected) if outcome.source == name), None)


@dataclass
class Bundle:
    program: Program
    feeds: list[Feed]
    policy: Policy = field(default_factory=Policy)
    seed: int = 0
    title: str = ""
    notes: str = ""
    tags: list[str] = field(default_factory=list)
    known_failures: dict[str, str] = field(default_factory=dict)
    """By a backend's recorded name, the signature of its first failure. The feeds hold the rest of what it did."""
    failures: dict[str, str] = field(default_factory=dict)
    """Likewise for each backend that failed when this was recorded. No verdict rests on it."""
    runtime_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    functions: dict[str, Any] = field(default_factory=dict)
    """Traced bodies and host results, for someone who lacks the env functions."""
    numerics: int = NUMERICS
    edited: list[str] = field(default_factory=list)
    """Expected outputs whose stored data was changed after recording. Not itself stored."""

    def mark_known_failure(self, name: str) -> None:
        """Let replays on the backend `name`, which must be among `failures`, hold while it fails as it did then.

        What it did on each feed must be in that feed's `observed`, under the same name. Where it is not, any failure
        with the same signature holds.
        """
        self.known_failures = self.known_failures | {name: self.failures[name]}

    def identity(self) -> str:
        """A digest of the program, inputs, seed, expectations and policy."""
        feeds = [
            (_digests(f.inputs), [(e.is_exact, e.status, e.message, _digests(e.outputs)) for e in f.expected])
            for f in self.feeds
        ]
        return structural_digest([self.program, feeds, self.seed, without_widths(policy_record(self.policy))]).hex()

    def failure_digests(self) -> set[str]:
        """A digest of each recorded failure: the backend, its options, what it did, and whether that is known."""

        def digest(name: str, signature: str) -> str:
            outcomes = [own for feed in self.feeds for own in feed.observed if own.source == name]
            behaviour = [(own.status, own.message, _digests(own.outputs)) for own in outcomes]
            options = without_widths(self.runtime_options.get(name, {}))
            return structural_digest([name, signature, options, behaviour, name in self.known_failures]).hex()

        return {digest(*failure) for failure in (self.failures | self.known_failures).items()}


def _digests(values: Any) -> Any:
    return map_tensors(lambda x: (x if isinstance(x, Digested) else Digested.of(x)).digest, values)


def policy_record(policy: Policy) -> dict[str, Any]:
    """Without a precision this is version 1's record, so the bundles of that version keep their identity."""
    record = {"default": asdict(policy.default), "outputs": {name: asdict(own) for name, own in policy.outputs.items()}}
    return record | ({"precision": policy.precision} if policy.precision else {})


def without_widths(value: Any) -> Any:
    """With whole floats as integers. JSON does not tell 1 from 1.0, so a digest of JSON must not either."""
    if isinstance(value, dict):
        return {key: without_widths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_widths(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
