"""The verdict on an op that takes part in a failing trial."""

import math
from dataclasses import dataclass, field, replace

from reprokit.debug.examples import POSITION, name_of
from reprokit.debug.float64_runs import distances_from_float64
from reprokit.debug.oracle import Oracle, Trial
from reprokit.debug.overflow import first_overflow, inner_overflow
from reprokit.debug.undefined_results import undefined_cause
from reprokit.ir.graph import Op
from reprokit.judging.judge import PRECISION_NAMES
from reprokit.judging.statuses import DIFFERS

WRONG, UNDEFINED, OVERFLOW = "wrong", "undefined", "overflow"


@dataclass
class Blame:
    name: str
    """The op's label, or else the name of its first result."""
    op: str
    verdict: str
    """`wrong`, `undefined`, `overflow`, `error`, `crash` or `timeout`."""
    message: str
    position: int
    """In a walk of the program that takes each op before those inside it."""
    closer: str | None = None
    """To the float64 result: `reprokit`, `runtime` or `neither`."""
    inside: list[str] = field(default_factory=list)
    together_with: list[str] = field(default_factory=list)
    """The ops without which this one does not fail."""
    cause: str = ""
    """What it may share with other ops, such as `as if computed in bfloat16`."""


def blame_on(op: Op, verdict: str, message: str, cause: str = "") -> Blame:
    return Blame(name_of(op), op.kind, verdict, message, op.notes[POSITION], cause=cause)


def blame_overflow(trial: Trial, oracle: Oracle) -> Blame | None:
    """For the op in which our own run overflows, if the runtime's difference can come from not doing so."""
    found = first_overflow(trial, oracle)
    return None if found is None else blame_on(found.op, OVERFLOW, f"{found.cause}: {found.detail}", found.cause)


def verdict_on(op: Op, trial: Trial, oracle: Oracle, is_alone: bool) -> Blame:
    finding = trial.finding
    assert finding is not None
    is_different = finding.status == DIFFERS
    message = finding.differences[0].message if finding.differences else finding.message
    blame = blame_on(op, WRONG if is_different else finding.status, message, "" if is_different else finding.signature)
    if trial.expected is None or trial.outcome.is_exact:
        return blame
    if is_alone and (cause := undefined_cause(trial, oracle)):
        verdict = UNDEFINED if is_different else blame.verdict
        return replace(blame, verdict=verdict, message=f"{cause}; {message}", cause=cause)
    if is_alone and (cause := inner_overflow(trial, oracle)):
        return replace(blame, verdict=OVERFLOW, message=f"{cause}; {message}", cause=cause)
    if finding.precision:
        cause = f"as if computed in {PRECISION_NAMES[finding.precision]}"
        blame = replace(blame, cause=cause, message=f"{cause}, which --precision {finding.precision} allows; {message}")
    if distances := distances_from_float64(trial, oracle):
        detail = f"Against float64, the runtime is off by {distances.theirs:.3g} and reprokit by {distances.ours:.3g}"
        blame = replace(blame, closer=distances.closer, message=f"{blame.message}. {detail}")
        if distances.ours == math.inf and distances.theirs < math.inf:
            cause = "a partial result leaves its type's range in our own run, and not in the runtime's"
            return replace(blame, verdict=OVERFLOW, message=f"{cause}; {blame.message}", cause=cause)
    return blame
