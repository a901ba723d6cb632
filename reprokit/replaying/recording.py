"""Making a bundle by running a program."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from reprokit.bundles.bundle import GIVEN, Bundle, Feed
from reprokit.errors import InputError, UnsupportedError, counted
from reprokit.ir.program import Program
from reprokit.ir.tensors import map_tensors, plain_array
from reprokit.ir.types import DType, TensorType
from reprokit.judging.judge import Finding, Judge
from reprokit.plan.feeds import bind_inputs, unread_inputs
from reprokit.plan.functions import Functions
from reprokit.replaying.anonymizing import anonymous_bundle
from reprokit.runtimes.environment import describe_environment
from reprokit.runtimes.outcome import Digested, Outcome
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Workers
from reprokit.version import NUMERICS


@dataclass
class Recording:
    bundle: Bundle
    findings: dict[str, Finding] = field(default_factory=dict)
    """For each backend that ran, the first way in which it fails the bundle."""
    notes: list[str] = field(default_factory=list)
    not_renewed: list[str] = field(default_factory=list)
    """For each earlier expectation that was kept because nothing could take its place, the reason."""

    def mark_known_failures(self, backends: Collection[str]) -> bool:
        """Marks those of these backends that fail, and returns whether any does."""
        failing = [name for name in self.findings if name in backends]
        for name in failing:
            self.bundle.mark_known_failure(name)
        return bool(failing)


def make_feeds(
    program: Program, inputs: Sequence[Mapping[str, Any]], expected: Sequence[Mapping[str, Any]]
) -> list[Feed]:
    if expected and len(expected) != len(inputs):
        raise InputError(
            f"Expected outputs are given for {counted(len(expected), 'feed')}, "
            f"and inputs for {len(inputs)}. Give both for each."
        )
    # An unread input that is left out is stored as None, which runtimes accept where they would miss its name.
    always_stored = unread_inputs(program) - program.defaults.keys()
    feeds = []
    for position, given in enumerate(inputs):
        bound = zip(program.input_names, bind_inputs(program, given), strict=True)
        feed = Feed({name: value for name, value in bound if name in given or name in always_stored})
        if expected:
            feed.expected.append(Outcome(GIVEN, outputs=dict(expected[position])))
        feeds.append(feed)
    return feeds


def _stack_lists(given: Outcome, dtypes: Mapping[str, Any]) -> Outcome:
    """Nested lists that are given for a tensor are its elements, and not a sequence of tensors."""

    def stacked(name: str, value: Any) -> Any:
        if not isinstance(value, list) or name not in dtypes:
            return value
        try:
            array = np.array(value)
            # Python's numbers have no width: [1, 2] may stand for floats, and [] for anything.
            is_widened = array.dtype.kind == "i" and np.dtype(dtypes[name]).kind not in "iub"
            return plain_array(array.astype(np.float64 if is_widened else array.dtype if array.size else dtypes[name]))
        except ValueError as error:
            raise InputError(f"The expected output {name!r} is not a tensor: {error}") from None

    outputs = {name: stacked(name, value) for name, value in given.outputs.items()}
    return replace(given, outputs=outputs) if given.source == GIVEN else given


def _tensor_dtypes(program: Program, feed: Feed) -> dict[str, Any]:
    """Of the outputs that are tensors, by our own run or else by the program's declaration."""
    dtypes = {name: kind.dtype for name, kind in program.outputs.items() if isinstance(kind, TensorType)}
    declared = {name: dtype.numpy for name, dtype in dtypes.items() if isinstance(dtype, DType)}
    exact = [item for outcome in feed.expected if outcome.is_exact for item in outcome.outputs.items()]
    return declared | {name: value.dtype for name, value in exact if isinstance(value, np.ndarray)}


def _judge(
    recording: Recording,
    name: str,
    outcomes: Sequence[Outcome],
    run_on: Callable[[Program, Mapping[str, Any]], Outcome] | None = None,
) -> bool:
    """Keeps the backend's first finding. Returns whether it passes, in a check that could have failed."""
    bundle, unchecked = recording.bundle, dict[str, None]()
    judge = Judge(bundle.program, bundle.policy, bundle.seed, bundle.functions, run_on)
    for outcome, feed in zip(outcomes, bundle.feeds, strict=True):
        verdict = judge.check(outcome, feed)
        if verdict.findings:
            recording.findings[name] = verdict.findings[0]
            return False
        if verdict.unchecked:
            unchecked[verdict.unchecked] = None
    recording.notes += [f"A replay on {name} could not be checked: {reason}" for reason in unchecked]
    return not unchecked


def _run_ours(recording: Recording, runtime: BackendSpec, can_do_without: bool) -> list[Outcome] | None:
    """Makes our outcomes the feeds' exact expectations, and returns them. None if we cannot run the program."""
    bundle = recording.bundle
    functions = Functions(bundle.functions, is_logging=True)
    try:
        run = runtime.runner(bundle.program, bundle.seed, functions)
        outcomes = [run(feed.inputs) for feed in bundle.feeds]
    except UnsupportedError as error:
        if not can_do_without:
            raise UnsupportedError(f"{error} To record it all the same, give --expect or an outside runtime.") from None
        if any(outcome.is_exact for feed in bundle.feeds for outcome in feed.expected):
            recording.not_renewed.append(f"Its exact outputs cannot be computed again. Is an --import missing? {error}")
        else:
            recording.notes.append(f"No exact outputs are recorded. {error}")
        return None
    for outcome, feed in zip(outcomes, bundle.feeds, strict=True):
        feed.expected = [outcome, *(other for other in feed.expected if not other.is_exact)]
    recording.notes += dict.fromkeys(
        f"The program fails, and is recorded as failing so: {o.message}" for o in outcomes if o.status != "ok"
    )
    recording.notes += [
        f"The host function {name!r} ran in Python, outside the numerics contract." for name in functions.hosts
    ]
    bundle.functions = {
        key: value for key, value in bundle.functions.items() if key.rpartition("#")[0] in functions.stand_ins
    } | functions.log
    bundle.environment |= runtime.environment()
    bundle.numerics = NUMERICS
    return outcomes


def _run_outside(recording: Recording, runtime: BackendSpec, names: Collection[str], workers: Workers) -> list[Outcome]:
    """`names` are those under which the bundle may hold this runtime's earlier results, which these replace."""
    bundle, name, outcomes = recording.bundle, runtime.recorded_name, []
    bundle.runtime_options = {key: options for key, options in bundle.runtime_options.items() if key not in names}
    if runtime.recorded_options:
        bundle.runtime_options[name] = runtime.recorded_options
    for number, feed in enumerate(bundle.feeds, start=1):
        outcome, environment = runtime.isolated(workers, bundle.program, feed.inputs, bundle.seed)
        bundle.environment |= environment
        outcomes.append(outcome)
        feed.observed = [other for other in feed.observed if other.source not in names]
        others = [other for other in feed.expected if other.source not in names]
        if not others and outcome.status == "ok":
            # With nothing else to go by, a replay can only tell whether the runtime still gives this.
            feed.expected = [outcome]
            continue
        if feed.expected and not others:
            recording.not_renewed.append(
                f"Feed {number} expects only the earlier outputs of {name}, which now gives none: {outcome.headline}"
            )
        feed.expected = others or feed.expected
        feed.observed.append(outcome)
    return outcomes


def _judge_outside(recording: Recording, runtime: BackendSpec, outcomes: Sequence[Outcome], workers: Workers) -> None:
    bundle, name = recording.bundle, runtime.recorded_name

    def run_on(program: Program, inputs: Mapping[str, Any]) -> Outcome:
        return runtime.isolated(workers, program, inputs, bundle.seed)[0]

    if _judge(recording, name, outcomes, run_on):
        is_self_compared = any(expected.source == name for feed in bundle.feeds for expected in feed.expected)
        recording.notes.append(
            f"Nothing says whether {name} is right, so a replay can only tell whether its outputs are unchanged."
            if is_self_compared
            else f"{name} agrees with the expected outputs."
        )


def recorded_names(runtime: BackendSpec, bundle: Bundle) -> set[str]:
    """The name that a backend is recorded under, and any other that the bundle has for the same set-up."""
    runtime = runtime.with_recorded(bundle.runtime_options)
    earlier = runtime.find_recorded(bundle.runtime_options | bundle.known_failures, exactly=True)
    return {runtime.recorded_name, earlier or runtime.recorded_name}


def _require_valid_request(draft: Bundle, runtimes: Sequence[BackendSpec]) -> None:
    if sum(not runtime.is_outside for runtime in runtimes) > 1:
        raise InputError("Our own backends give the same bits, so record on one of them, and replay on the others.")
    by_name: dict[str, BackendSpec] = {}
    for runtime in runtimes:
        if (other := by_name.setdefault(runtime.recorded_name, runtime)) is not runtime:
            raise InputError(
                f"A bundle would call both {other.label} and {runtime.label} {runtime.recorded_name!r}. "
                "Record one of them, and replay on both."
            )
    if stray := [name for name in draft.policy.outputs if name not in draft.program.output_names]:
        raise InputError(
            f"A tolerance is given for {stray[0]!r}, which is not one of the outputs: "
            f"{', '.join(draft.program.output_names)}."
        )


def record_bundle(
    draft: Bundle, runtimes: Sequence[BackendSpec], workers: Workers, digest_only: bool = False
) -> Recording:
    """Adds our own outputs, and what the runtimes do, to a draft that has the program and the feeds.

    What the draft holds of these backends from an earlier recording is replaced, and their known failures are cleared.
    """
    runtimes = [runtime.with_recorded(draft.runtime_options) for runtime in runtimes or [BackendSpec("cpu")]]
    _require_valid_request(draft, runtimes)
    outside = [runtime for runtime in runtimes if runtime.is_outside]
    ours = next((runtime for runtime in runtimes if not runtime.is_outside), BackendSpec("cpu", runtimes[0].threads))
    # This copies the feeds, so the draft stays as it is.
    bundle = replace(anonymous_bundle(draft), environment=describe_environment(), edited=[])
    recording, renewed = Recording(bundle), {name for runtime in runtimes for name in recorded_names(runtime, draft)}
    exact = _run_ours(recording, ours, bool(outside) or all(feed.expected for feed in bundle.feeds))
    for feed in bundle.feeds:
        feed.expected = [_stack_lists(own, _tensor_dtypes(bundle.program, feed)) for own in feed.expected]
    outcomes = [_run_outside(recording, runtime, recorded_names(runtime, draft), workers) for runtime in outside]
    # Judging comes last, since each runtime's run may change what is expected.
    if exact is not None:
        _judge(recording, ours.recorded_name, exact)
    for runtime, own in zip(outside, outcomes, strict=True):
        _judge_outside(recording, runtime, own, workers)
    ran = renewed | ({ours.recorded_name} if exact is not None else set())
    bundle.known_failures = {name: known for name, known in draft.known_failures.items() if name not in renewed}
    bundle.failures = {name: signature for name, signature in draft.failures.items() if name not in ran}
    bundle.failures |= {name: finding.signature for name, finding in recording.findings.items()}
    for outcome in exact or () if digest_only else ():
        outcome.outputs = map_tensors(Digested.of, outcome.outputs)
    return recording
