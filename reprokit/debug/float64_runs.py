"""Running a few ops in float64, to say how far each side of a difference is from the true result."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from reprokit.debug.oracle import Oracle, Trial, is_ok
from reprokit.debug.tensors import with_dtype
from reprokit.ir.types import as_dtype, float64
from reprokit.judging.allowances import chunks, tensors_in
from reprokit.rewriting.surgery import Example

_WIDENED = ("float16", "bfloat16", "float32")


def in_float64(example: Example) -> Example:
    for name in _WIDENED:
        example = with_dtype(example, as_dtype(name), float64)
    return example


def float64_outputs(example: Example, oracle: Oracle) -> dict[str, np.ndarray]:
    """Nothing if the program does not run that way, as when an op names a narrower type in an attribute."""
    outcome = oracle.ours([in_float64(example)])[0]
    return (
        {name: x for name, x in tensors_in(outcome.outputs).items() if x.dtype == np.float64} if is_ok(outcome) else {}
    )


class Distances(NamedTuple):
    """The largest distance of each side from the float64 result."""

    ours: float
    theirs: float

    @property
    def closer(self) -> str:
        if self.ours == self.theirs:
            return "neither"
        return "reprokit" if self.ours < self.theirs else "runtime"


def _largest_distance(side: np.ndarray, exact: np.ndarray) -> float:
    flat, true, largest = side.reshape(-1), exact.reshape(-1), 0.0
    with np.errstate(all="ignore"):
        for chunk in chunks(flat.size):
            wide = flat[chunk].astype(np.float64)
            is_same = (wide == true[chunk]) | (np.isnan(wide) & np.isnan(true[chunk]))
            gaps = np.nan_to_num(np.abs(wide - true[chunk]), nan=np.inf, posinf=np.inf)
            largest = max(largest, float(np.where(is_same, 0, gaps).max()))
    return largest


def distances_from_float64(trial: Trial, oracle: Oracle) -> Distances | None:
    """For the first output that differs, if its values do and float64 is more precise."""
    if trial.finding is None or trial.expected is None or not trial.finding.differences:
        return None
    name = trial.finding.differences[0].output
    ours, theirs = (tensors_in(outcome.outputs).get(name) for outcome in (trial.expected, trial.outcome))
    if ours is None or theirs is None or ours.dtype.name not in _WIDENED or ours.shape != theirs.shape:
        return None
    exact = float64_outputs(trial.example, oracle).get(name)
    if exact is None or exact.shape != ours.shape or theirs.dtype != ours.dtype:
        return None
    return Distances(_largest_distance(ours, exact), _largest_distance(theirs, exact))
