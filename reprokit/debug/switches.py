"""What each of a runtime's own switches changes, such as a flag for fast math. It is found by turning them off."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from reprokit.debug.examples import name_of
from reprokit.debug.oracle import Oracle, Trial, is_ok
from reprokit.judging.comparison import compare_outputs
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter, Example
from reprokit.runtimes.catalog import find_runtime
from reprokit.runtimes.outcome import Outcome


def _with_options(oracle: Oracle, *changes: Mapping[str, Any]) -> Oracle:
    options = {key: value for own in (oracle.runtime.options, *changes) for key, value in own.items()}
    return replace(oracle, runtime=replace(oracle.runtime, options=options))


def _change(outcome: Outcome, plain: Outcome) -> str:
    if not is_ok(outcome) or not is_ok(plain):
        return "" if outcome.status == plain.status else outcome.message or "it no longer fails"
    return next((own.message for own in compare_outputs(outcome.outputs, plain.outputs, None)), "")


def _consequence(trial: Trial, plain: Trial) -> str:
    if trial.finding is None:
        return "That is within its rounding" if plain.finding is None else "It is wrong only without that"
    return "Without that it is right" if plain.finding is None else "It is wrong without that too"


def changes_by_switches(example: Example, oracle: Oracle, deadline: float) -> Iterator[str]:
    """For each op that calls the user's code, on our own values: its results with one switch on, against none."""
    switches = find_runtime(oracle.runtime.name).runtime.switches if oracle.runtime.is_outside else {}
    if not switches:
        return
    cutter, values = Cutter(example.program), oracle.observe(example)
    for op in surgery.working_ops(example.program.ops):
        single = cutter.subset([op], values) if time.monotonic() < deadline else None
        if single is None or not single.program.env_functions():
            continue
        (plain,) = _with_options(oracle, *switches.values()).trials([single])
        for name in switches if plain else ():
            (trial,) = _with_options(oracle, *(own for other, own in switches.items() if other != name)).trials(
                [single]
            )
            if trial and plain and (change := _change(trial.outcome, plain.outcome)):
                yield f"{name} changes {name_of(op)} ({op.kind}): {change.rstrip('.')}. {_consequence(trial, plain)}"
