"""From a failing bundle to a smaller one."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from reprokit.bundles.bundle import Bundle, Feed
from reprokit.debug.command_check import CommandCheck
from reprokit.debug.examples import examples_of, typed_outputs, without_positions
from reprokit.debug.oracle import Oracle, Trial, failure_kind, is_valid
from reprokit.debug.shrinking import Shrinker
from reprokit.debug.sizes import Size
from reprokit.errors import InputError, ReprokitError
from reprokit.rewriting.surgery import Example
from reprokit.runtimes.environment import describe_environment
from reprokit.runtimes.outside import DEFAULT_OPTIONS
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


def _reason_untried(example: Example, oracle: Oracle, check: CommandCheck | None) -> ReprokitError:
    (ours,) = oracle.ours([example])
    if not is_valid(ours):
        is_error = isinstance(ours, ReprokitError)
        return ours if is_error else InputError(f"The program itself fails on its inputs: {ours.message}")
    if check is not None:
        return InputError("The check cannot tell whether the original fails, or the original cannot be written for it.")
    (theirs,) = oracle.theirs([example])
    return theirs if isinstance(theirs, ReprokitError) else InputError("The program could not be tried.")


def first_failure(examples: Sequence[Example], oracle: Oracle, check: CommandCheck | None = None) -> Trial | None:
    """The first that fails against today's outputs of ours. None only if every one was tried and holds."""
    untried = None
    for example in examples:
        (trial,) = (check or oracle).trials([example])
        if trial is None:
            untried = untried or _reason_untried(example, oracle, check)
        elif trial.finding is not None:
            return trial
        elif trial.expected is None and check is None:
            untried = untried or InputError("The program runs, but there are no outputs of ours to compare with.")
    if untried is not None:
        raise untried
    return None


def bundle_of(trial: Trial, original: Bundle, oracle: Oracle, is_known: bool, is_checked: bool = False) -> Bundle:
    """`is_known` marks it as a known failure. With `is_checked` a command judged it, so no backend is said to fail."""
    assert trial.finding is not None
    program, inputs = typed_outputs(trial.example, (trial.expected or trial.outcome).outputs)
    name = oracle.runtime.recorded_name
    failures = {} if is_checked else {name: trial.finding.signature}
    tolerances = {output: given for output, given in oracle.policy.outputs.items() if output in program.output_names}
    return replace(
        original,
        program=without_positions(program),
        feeds=[Feed(inputs, [trial.expected] if trial.expected else [], [] if is_checked else [trial.outcome])],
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
    bundle: Bundle, oracle: Oracle, command: str | None, budget: float | None, keep: Callable[[Bundle], None]
) -> Reduction:
    """`keep` is given each best result so far, the original first."""
    deadline = time.monotonic() + (budget or float("inf"))
    check = None if command is None else CommandCheck(command, oracle, bundle.program)
    if check is not None:
        check.require_working()
    first = first_failure(examples_of(bundle), oracle, check)
    if first is None:
        agreement = f"{oracle.runtime.name} agrees with our own outputs on every feed"
        raise InputError(f"There is nothing to reduce: {'the check does not fail on it' if check else agreement}.")
    if check is not None:
        check.keep_as_valid_as(first)
    is_known = oracle.runtime.recorded_name in bundle.known_failures

    def as_bundle(trial: Trial) -> Bundle:
        return bundle_of(trial, bundle, oracle, is_known, is_checked=check is not None)

    keep(as_bundle(first))
    shrinker = Shrinker(oracle, first, (check or oracle).trials, deadline, lambda trial: keep(as_bundle(trial)))
    best = shrinker.shrink()
    assert best.finding is not None
    signature = best.finding.message if check and best.finding.message else str(failure_kind(best.finding))
    before, after = Size(first.example), Size(best.example)
    ops, elements = (before.ops, after.ops), (before.elements, after.elements)
    return Reduction(as_bundle(best), signature, ops, elements, oracle.checks, shrinker.is_out_of_time)
