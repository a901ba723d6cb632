"""The verdict on an op that takes part in a failing trial."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from reprokit.debug.examples import POSITION, name_of
from reprokit.debug.oracle import Oracle, Trial
from reprokit.debug.rounding import exact_outputs, is_rounding, worst_errors
from reprokit.debug.undefined import undefined_behaviour
from reprokit.ir.graph import Op
from reprokit.judging.statuses import DIFFERS

WRONG, UNDEFINED, ROUNDING = "wrong", "undefined", "rounding"


@dataclass
class Blame:
    name: str
    """The op's label, or else the name of its first result."""
    op: str
    verdict: str
    """`wrong`, `undefined`, `rounding`, `error`, `crash` or `timeout`."""
    message: str
    position: int
    """In a walk of the program that takes each op before those inside it."""
    closer: str | None = None
    """To the float64 result: `reprokit`, `runtime` or `neither`."""
    inside: list[str] = field(default_factory=list)
    together_with: list[str] = field(default_factory=list)
    """The ops without which this one does not fail."""


def blame_on(op: Op, verdict: str, message: str) -> Blame:
    return Blame(name_of(op), op.kind, verdict, message, op.notes[POSITION])


def _undefined(op: Op, operands: Sequence[Any], trial: Trial, oracle: Oracle) -> str:
    assert trial.expected is not None
    name, result = next(iter(trial.expected.outputs.items()))
    is_integer = isinstance(result, np.ndarray) and result.dtype.kind in "iu"
    exact = exact_outputs(oracle, trial.example, with_integers=True).get(name) if is_integer else None
    return undefined_behaviour(op, operands, result, exact)


def verdict_on(op: Op, trial: Trial, oracle: Oracle, operands: Sequence[Any] | None = None) -> Blame:
    """`operands` are given for an op that fails alone."""
    finding = trial.finding
    assert finding is not None
    is_different = finding.status == DIFFERS
    message = finding.differences[0].message if finding.differences else finding.message
    blame = blame_on(op, WRONG if is_different else finding.status, message)
    if trial.expected is None or trial.outcome.is_exact:
        return blame
    if operands is not None and (reason := _undefined(op, operands, trial, oracle)):
        return replace(blame, verdict=UNDEFINED if is_different else blame.verdict, message=f"{reason}; {message}")
    if errors := worst_errors(trial, oracle):
        detail = f"against float64, the runtime is off by {errors.theirs:.3g} and reprokit by {errors.ours:.3g}"
        blame = replace(blame, closer=errors.closer, message=f"{message}; {detail}")
    return replace(blame, verdict=ROUNDING) if is_rounding(trial, oracle, errors) else blame
