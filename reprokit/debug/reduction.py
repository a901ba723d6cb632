"""From a failing bundle to a smaller one."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from reprokit.backends.outside import DEFAULT_OPTIONS
from reprokit.bundles.bundle import Bundle, Feed, Outcome
from reprokit.bundles.environment import describe_environment
from reprokit.debug import surgery
from reprokit.debug.candidates import size_of
from reprokit.debug.command_check import CommandCheck
from reprokit.debug.oracle import Oracle, Trial, failure_kind, is_ok, typed_outputs
from reprokit.debug.shrinking import Judge, Shrinker
from reprokit.debug.surgery import Example
from reprokit.errors import InputError, ReprokitError, UnsupportedError
from reprokit.version import NUMERICS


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


def examples_of(bundle: Bundle) -> list[Example]:
    if not bundle.feeds:
        raise InputError("The bundle has no inputs to run its program on. Record it again with --inputs.")
    program = surgery.with_positions(bundle.program)
    return [surgery.with_defaults_fixed(Example(program, feed.inputs)) for feed in bundle.feeds]


def _reason_untried(example: Example, oracle: Oracle, judge: Judge) -> ReprokitError:
    (ours,) = oracle.ours([example])
    if not is_ok(ours) and not isinstance(ours, UnsupportedError):
        is_error = isinstance(ours, ReprokitError)
        return ours if is_error else InputError(f"The program itself fails on its inputs: {ours.message}")
    if judge != oracle.trials:
        return InputError("The check cannot tell whether the original fails, or the original cannot be written for it.")
    (theirs,) = oracle.theirs([example])
    return theirs if isinstance(theirs, ReprokitError) else InputError("The program could not be tried.")


def first_failure(bundle: Bundle, oracle: Oracle, judge: Judge) -> Trial | None:
    """The first feed that fails against today's outputs of ours. None only if every feed was tried and holds."""
    untried = None
    for example in examples_of(bundle):
        (trial,) = judge([example])
        if trial is None:
            untried = untried or _reason_untried(example, oracle, judge)
        elif trial.finding is not None:
            return trial
        elif trial.expected is None and judge == oracle.trials:
            untried = untried or InputError("The program runs, but there are no outputs of ours to compare with.")
    if untried is not None:
        raise untried
    return None


def bundle_of(trial: Trial, original: Bundle, oracle: Oracle, is_known: bool, is_checked: bool = False) -> Bundle:
    assert trial.finding is not None
    outputs = (trial.expected or trial.outcome).outputs
    program, inputs = typed_outputs(trial.example, outputs)
    program = program.map_ops(
        lambda op, _: op._replace(notes={key: note for key, note in op.notes.items() if key != surgery.POSITION})
    )
    name = oracle.runtime.recorded_name
    failures = {} if is_checked else {name: trial.finding.signature}
    observed: list[Outcome] = [] if is_checked else [trial.outcome]
    tolerances = {key: own for key, own in oracle.policy.outputs.items() if key in program.output_names}
    return replace(
        original,
        program=program,
        feeds=[Feed(inputs, [trial.expected] if trial.expected else [], observed)],
        policy=replace(oracle.policy, outputs=tolerances),
        failures=failures,
        known_failures=failures if is_known else {},
        runtime_options={name: DEFAULT_OPTIONS[name] | dict(oracle.runtime.options)} if name in DEFAULT_OPTIONS else {},
        environment=describe_environment([name]),
        functions=original.functions if program.env_functions() else {},
        numerics=NUMERICS,
        edited=[],
    )


def reduce_bundle(
    bundle: Bundle, oracle: Oracle, check: str | None, budget: float | None, keep: Callable[[Bundle], None]
) -> Reduction:
    """`keep` is given each best result so far, the original first."""
    deadline, judge = time.monotonic() + (budget or float("inf")), oracle.trials
    command = None if check is None else CommandCheck(check, oracle, bundle.program)
    if command is not None:
        command.require_working()
        judge = command.trials
    first = first_failure(bundle, oracle, judge)
    if first is None:
        who = (
            "the check does not fail on it"
            if check
            else f"{oracle.runtime.name} agrees with our own outputs on every feed"
        )
        raise InputError(f"There is nothing to reduce: {who}.")

    if command is not None:
        command.keep_as_valid_as(first)

    def as_bundle(trial: Trial) -> Bundle:
        return bundle_of(
            trial, bundle, oracle, oracle.runtime.recorded_name in bundle.known_failures, check is not None
        )

    keep(as_bundle(first))
    shrinker = Shrinker(oracle, first, judge, deadline, lambda trial: keep(as_bundle(trial)))
    best = shrinker.run(shrinker.all_passes())
    before, after = size_of(first.example), size_of(best.example)
    assert best.finding is not None
    signature = (check and best.finding.message) or str(failure_kind(best.finding))
    return Reduction(
        as_bundle(best), signature, (before[0], after[0]), (before[2], after[2]), oracle.checks, shrinker.is_out_of_time
    )
