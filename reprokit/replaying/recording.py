"""Making a bundle by running a program."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reprokit.bundles.archive import Archive
from reprokit.bundles.bundle import GIVEN, Bundle, Feed
from reprokit.bundles.containers import archive_of
from reprokit.bundles.policy import Policy
from reprokit.bundles.storage import read_bundle, write_bundle
from reprokit.errors import InputError, UnsupportedError, counted
from reprokit.files import PathLike
from reprokit.ir.program import Program
from reprokit.ir.tensors import map_tensors
from reprokit.judging.judge import Finding, judge
from reprokit.plan.feeds import bind_inputs
from reprokit.plan.functions import Functions
from reprokit.privacy import without_private_notes
from reprokit.runtimes.environment import describe_environment
from reprokit.runtimes.outcome import Digested, Outcome
from reprokit.runtimes.outside import DEFAULT_OPTIONS, is_outside
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Workers
from reprokit.version import NUMERICS


@dataclass
class Recording:
    bundle: Bundle
    findings: dict[str, Finding] = field(default_factory=dict)
    """For each backend that ran, the first way in which it fails the bundle."""
    notes: list[str] = field(default_factory=list)

    def mark_known_failures(self, backends: Collection[str]) -> bool:
        """Of those of these backends that fail. Returns whether any does."""
        known = {name: finding.signature for name, finding in self.findings.items() if name in backends}
        self.bundle.known_failures |= known
        return bool(known)


def make_feeds(
    program: Program, inputs: Sequence[Mapping[str, Any]], expected: Sequence[Mapping[str, Any]]
) -> list[Feed]:
    if expected and len(expected) != len(inputs):
        raise InputError(
            f"Expected outputs are given for {counted(len(expected), 'feed')}, "
            f"and inputs for {len(inputs)}. Give both for each."
        )
    feeds = []
    for position, given in enumerate(inputs):
        bound = {
            name: value
            for name, value in zip(program.input_names, bind_inputs(program, given), strict=True)
            if name in given
        }
        feeds.append(
            Feed(bound, [Outcome(GIVEN, outputs=dict(outputs)) for outputs in expected[position : position + 1]])
        )
    return feeds


def draft_of(old: Bundle, runtimes: Sequence[BackendSpec]) -> Bundle:
    """A bundle without what recording it again on these runtimes gives anew."""
    names = {runtime.recorded_name for runtime in runtimes} or {"cpu"}
    kept = [[own for own in feed.expected if not own.is_exact and own.source not in names] for feed in old.feeds]
    if any(name in outcome.outputs for name in old.edited for expected in kept for outcome in expected):
        raise InputError(
            "An expected output that was given has been changed since, and cannot be recorded again. "
            "Give it anew to record."
        )
    return replace(
        old,
        feeds=[
            Feed(feed.inputs, expected, list(feed.observed)) for feed, expected in zip(old.feeds, kept, strict=True)
        ],
        known_failures={name: signature for name, signature in old.known_failures.items() if name not in names},
    )


def _first_finding(outcomes: Sequence[Outcome], bundle: Bundle) -> Finding | None:
    for outcome, feed in zip(outcomes, bundle.feeds, strict=True):
        findings = [judge(outcome, expected, bundle.policy) for expected in feed.expected]
        if not findings and outcome.status != "ok":
            findings = [Finding(outcome.status, outcome.message)]
        if found := next(filter(None, findings), None):
            return found
    return None


def _record_ours(recording: Recording, runtime: BackendSpec, can_do_without: bool) -> None:
    bundle = recording.bundle
    functions = Functions(bundle.functions, is_logging=True)
    try:
        run = runtime.runner(bundle.program, bundle.seed, functions)
        outcomes = [run(feed.inputs) for feed in bundle.feeds]
    except UnsupportedError as error:
        if not can_do_without:
            raise UnsupportedError(f"{error} To record it all the same, give --expect or an outside runtime.") from None
        recording.notes.append(f"No exact outputs are recorded. {error}")
        return
    for outcome, feed in zip(outcomes, bundle.feeds, strict=True):
        feed.expected.insert(0, outcome)
    recording.notes += dict.fromkeys(
        f"The program fails, and is recorded as failing so: {o.message}" for o in outcomes if o.status != "ok"
    )
    recording.notes += [
        f"The host function {name!r} ran in Python, outside the numerics contract." for name in functions.hosts
    ]
    bundle.functions = {
        key: value for key, value in bundle.functions.items() if key.rpartition("#")[0] in functions.stand_ins
    } | functions.log
    bundle.environment |= describe_environment([runtime.name])
    if finding := _first_finding(outcomes, bundle):
        recording.findings[runtime.name] = finding


def _record_outside(recording: Recording, runtime: BackendSpec, workers: Workers) -> None:
    bundle, outcomes = recording.bundle, []
    if runtime.name in DEFAULT_OPTIONS:
        chosen = {
            **bundle.runtime_options.get(runtime.name, {}),
            **runtime.options,
            **({"threads": runtime.threads} if runtime.threads else {}),
        }
        runtime = replace(runtime, options=DEFAULT_OPTIONS[runtime.name] | chosen)
        bundle.runtime_options[runtime.name] = dict(runtime.options)
    for feed in bundle.feeds:
        outcome, environment = runtime.isolated(workers, bundle.program, feed.inputs, bundle.seed)
        bundle.environment |= environment
        outcomes.append(outcome)
        feed.observed = [other for other in feed.observed if other.source != runtime.recorded_name]
        # With nothing of ours to go by, what the runtime gives is all that a replay can be held to.
        (feed.expected if not feed.expected and outcome.status == "ok" else feed.observed).append(outcome)
    if finding := _first_finding(outcomes, bundle):
        recording.findings[runtime.recorded_name] = finding
    elif all(feed.expected[0].source != runtime.recorded_name for feed in bundle.feeds):
        recording.notes.append(f"{runtime.recorded_name} agrees with the expected outputs.")


def record_bundle(
    draft: Bundle, runtimes: Sequence[BackendSpec], workers: Workers, digest_only: bool = False
) -> Recording:
    """`draft` has the program, the inputs and any outputs that were given. Ours are added, and what the runtimes do."""
    outside = [runtime for runtime in runtimes if is_outside(runtime.name)]
    ours = [runtime for runtime in runtimes if runtime not in outside] or [
        BackendSpec("cpu", runtimes[0].threads if runtimes else None)
    ]
    if len(ours) > 1:
        raise InputError("Our own backends give the same bits, so record on one of them, and replay on the others.")
    if stray := [name for name in draft.policy.outputs if name not in draft.program.output_names]:
        raise InputError(
            f"A tolerance is given for {stray[0]!r}, which is not one of the outputs: "
            f"{', '.join(draft.program.output_names)}."
        )
    bundle = replace(
        draft,
        program=without_private_notes(draft.program),
        environment=describe_environment(),
        numerics=NUMERICS,
        edited=[],
    )
    recording = Recording(bundle)
    _record_ours(recording, ours[0], bool(outside) or all(feed.expected for feed in bundle.feeds))
    for runtime in outside:
        _record_outside(recording, runtime, workers)
    ran = {runtime.recorded_name for runtime in ours + outside}
    earlier = {name: signature for name, signature in draft.failures.items() if name not in ran}
    bundle.failures = earlier | {name: finding.signature for name, finding in recording.findings.items()}
    for outcome in (outcome for feed in bundle.feeds for outcome in feed.expected if outcome.is_exact and digest_only):
        outcome.outputs = map_tensors(Digested.of, outcome.outputs)
    return recording


def update_bundle(path: PathLike, runtimes: Sequence[BackendSpec], policy: Policy, workers: Workers) -> Recording:
    """The same program and inputs with today's outputs, in place. Outputs that the user gave are kept."""
    old, location = read_bundle(path), Path(path)
    archive = archive_of(location) if location.is_dir() else None
    if archive is None and location.suffix.lower() != ".zip":
        raise InputError(f"{path}: an unzipped bundle cannot be replaced in one step. Write a new one with record.")
    digest_only = any(outcome.has_digests for feed in old.feeds for outcome in feed.expected)
    draft = replace(draft_of(old, runtimes), policy=policy.over(old.policy))
    recording = record_bundle(draft, runtimes, workers, digest_only)
    recording.mark_known_failures(old.known_failures)
    if archive is None:
        write_bundle(recording.bundle, path)
    else:
        Archive(archive).replace(location.resolve(), recording.bundle)
    return recording
