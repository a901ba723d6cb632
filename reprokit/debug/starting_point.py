"""The failure that a reduction starts from."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from reprokit.bundles.bundle import Bundle
from reprokit.debug.blame import WRONG
from reprokit.debug.diagnosis import Diagnosis
from reprokit.debug.failures import first_failure
from reprokit.debug.locating import locate_among_kinds, locate_in_bundle
from reprokit.debug.oracle import Oracle, Trial, is_ok, is_small
from reprokit.debug.stored_outputs import first_stored_failure, kinds_we_cannot_run
from reprokit.debug.suspects import fault_behind
from reprokit.errors import InputError
from reprokit.judging.statuses import DIFFERS
from reprokit.rewriting.surgery import Example

_LEAST_SECONDS_TO_LOCATE = 1


def _no_failure(bundle: Bundle, oracle: Oracle) -> InputError:
    name, kinds = oracle.runtime.recorded_name, kinds_we_cannot_run(bundle.program)
    if not kinds:
        return InputError(f"There is nothing to reduce: {name} agrees with our own outputs on every feed.")
    if all(any(own.source != name and not own.has_digests for own in feed.expected) for feed in bundle.feeds):
        return InputError(f"There is nothing to reduce: {name} gives the stored outputs on every feed.")
    return InputError(
        f"No failure was found, but {', '.join(kinds)} could not be checked: we cannot run it, and the bundle has no "
        "outputs from elsewhere. Record it with --expect, or reduce it with --check."
    )


class StartingPoint(NamedTuple):
    trial: Trial
    diagnosis: Diagnosis | None = None
    """If `locate` has run already."""
    is_stored_only: bool = False
    """Whether it fails only against the outputs that the bundle stores."""


def _among_kinds(
    examples: Sequence[Example], feed: int, oracle: Oracle, signature: str, deadline: float
) -> StartingPoint | None:
    """For a program with wrong values: an op that is plainly wrong, found without compiling all the others."""
    if not (signature.startswith(DIFFERS) and oracle.runtime.compiles_slowly):
        return None
    diagnosis = locate_among_kinds(examples[feed], oracle, signature, deadline)
    diagnosis.feed, fault = feed + 1, fault_behind(diagnosis, oracle)
    is_plain = fault is not None and all(blame.verdict == WRONG and not blame.cause for blame in fault.blames)
    return StartingPoint(fault.witness, diagnosis) if fault and is_plain else None


def find_starting_point(bundle: Bundle, examples: Sequence[Example], oracle: Oracle, deadline: float) -> StartingPoint:
    """Raises if there is none, saying whether the bundle holds or could not be checked."""
    can_run = not (oracle.runtime.is_outside and kinds_we_cannot_run(bundle.program))
    if can_run and is_small(examples[0]):
        recorded = bundle.failures.get(oracle.runtime.recorded_name, "") if len(examples) == 1 else ""
        if point := _among_kinds(examples, 0, oracle, recorded, deadline):
            return point
        if trial := first_failure(examples, oracle):
            signature = trial.finding.signature if trial.finding and not recorded else ""
            feed = next(position for position, example in enumerate(examples) if example is trial.example)
            return _among_kinds(examples, feed, oracle, signature, deadline) or StartingPoint(trial)
    # `locate` also finds an op that no output shows, or that is beside one which we cannot run. And in a large
    # program it finds a wrong op sooner than the whole can be judged.
    budget = max(deadline - time.monotonic(), _LEAST_SECONDS_TO_LOCATE)
    diagnosis = locate_in_bundle(bundle, oracle, budget=budget, first_only=True)
    if fault := fault_behind(diagnosis, oracle):
        return StartingPoint(fault.witness, diagnosis)
    if diagnosis.failure:
        if can_run and (trial := first_failure(examples, oracle)):
            return StartingPoint(trial, diagnosis)
        trial = first_stored_failure(bundle.feeds, examples, oracle)
        if trial is not None and is_ok(trial.outcome):
            return StartingPoint(trial, is_stored_only=True)
        if not can_run and (trial := first_failure(examples, oracle)):
            return StartingPoint(trial, diagnosis)
    if diagnosis.is_out_of_time:
        raise InputError("The time ran out before a failure was found. Give a larger budget.")
    if can_run and diagnosis.unchecked:
        raise InputError(f"No failure was found, but this could not be checked: {diagnosis.unchecked[0]}")
    raise _no_failure(bundle, oracle)
