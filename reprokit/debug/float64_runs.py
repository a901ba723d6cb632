"""Running a few ops in float64, to say how far each side of a difference is from the true result."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from reprokit.debug.oracle import Oracle, Trial, is_ok
from reprokit.ir.graph import Op, Value
from reprokit.ir.types import AnyType, TensorType, float64
from reprokit.judging.allowances import chunks, tensors_in
from reprokit.ops.traits import traits_of
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example

_WIDENED = ("float16", "bfloat16", "float32")


def _widened(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_widened, value))
    return value.astype(np.float64) if isinstance(value, np.ndarray) and value.dtype.name in _WIDENED else value


def _in_float64(example: Example) -> Example:
    def retype(value: Value) -> AnyType:
        declared = value.type
        is_widened = isinstance(declared, TensorType) and str(declared.dtype) in _WIDENED
        return TensorType(float64, declared.shape) if is_widened and isinstance(declared, TensorType) else declared

    def widen_constant(op: Op) -> Op:
        traits = traits_of(op)
        stored = traits.constant_value(op)
        return op if stored is None else traits.with_constant_value(op, _widened(stored))

    program = example.with_body(surgery.retyped(example.program.body, retype, widen_constant)).program
    return Example(program, {name: _widened(value) for name, value in example.inputs.items()})


def float64_outputs(example: Example, oracle: Oracle) -> dict[str, np.ndarray]:
    """Nothing if the program does not run that way, as when an op names a narrower type in an attribute."""
    outcome = oracle.ours([_in_float64(example)])[0]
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
