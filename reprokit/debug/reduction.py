"""From a failing bundle to a smaller one."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from reprokit.bundles.bundle import Bundle, Feed
from reprokit.debug.command_check import CommandCheck
from reprokit.debug.examples import examples_of, typed_outputs, without_positions
from reprokit.debug.failures import first_failure
from reprokit.debug.oracle import Oracle, Trial, failure_kind
from reprokit.debug.shrinking import Shrinker
from reprokit.debug.sizes import Size
from reprokit.errors import InputError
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
    notes: list[str] = field(default_factory=list)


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
    examples = examples_of(bundle)
    first = first_failure(examples, oracle) if check is None else check.first_failure(examples)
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
