"""Differences that come from a value too large for its type. They are neither rounding nor a wrong formula."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from reprokit.debug.float64_runs import float64_outputs
from reprokit.debug.oracle import Oracle, Trial
from reprokit.debug.tensors import is_float_tensor, tensors_of, with_tensors
from reprokit.ir.graph import Op
from reprokit.judging.statuses import DIFFERS
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter, Values


class Overflow(NamedTuple):
    op: Op
    cause: str
    detail: str


def _overflow_in(op: Op, cutter: Cutter, values: Values, oracle: Oracle) -> Overflow | None:
    result: Any = values.get(op.results[0]) if op.results and not op.regions else None
    if not is_float_tensor(result) or not np.isinf(result).any():
        return None
    floats = [values[operand] for operand in surgery.used_by(op) if is_float_tensor(values.get(operand))]
    if not floats or not all(np.isfinite(x).all() for x in floats) or not (single := cutter.subset([op], values)):
        return None
    # A cast names its type, so it has no float64 form. Its operand is its exact result.
    exact = float64_outputs(single, oracle).get(single.program.output_names[0], floats[0])
    if exact.shape != result.shape or not (lost := np.isinf(result) & (np.abs(exact) > _largest(result))).any():
        return None
    # Division by zero and the like are infinite in any type.
    if not (sizes := np.abs(exact[lost & np.isfinite(exact)])).size:
        return None
    detail = f"{sizes.size} of its results reach up to {sizes.max():.3g}, and become infinite"
    return Overflow(op, f"{result.dtype.name} overflow", f"{detail}. A runtime that keeps more precision differs")


def _largest(array: np.ndarray) -> float:
    import ml_dtypes

    return float(ml_dtypes.finfo(array.dtype).max)


def first_overflow(trial: Trial, oracle: Oracle) -> Overflow | None:
    """The first op whose result in our run is too large for its type."""
    if trial.finding is None or trial.finding.status != DIFFERS or trial.outcome.is_exact:
        return None
    cutter, values = Cutter(trial.example.program), oracle.observe(trial.example)
    found = (_overflow_in(op, cutter, values, oracle) for op in surgery.working_ops(cutter.program.ops))
    return next(filter(None, found), None)


def inner_overflow(trial: Trial, oracle: Oracle) -> str:
    """For one op with a NaN or an infinity on one side only: the cause, if it is right without its huge operands.

    Whether a partial sum or a product inside an op overflows depends on the order in which a runtime computes it.
    """
    differences = trial.finding.differences if trial.finding else []
    if not differences or any(own.kind != "values" or own.passing_atol is not None for own in differences):
        return ""

    def is_huge(x: np.ndarray) -> Any:
        return is_float_tensor(x) and np.isfinite(x) & (np.abs(x) > math.sqrt(_largest(x) / 16))

    huge = [x for x in tensors_of(trial.example).values() if np.any(is_huge(x))]
    if not huge:
        return ""
    tamed = oracle.trial(
        with_tensors(trial.example, lambda x: np.where(is_huge(x), np.sign(x), x) if np.any(is_huge(x)) else x)
    )
    is_right = tamed is not None and tamed.finding is None
    return f"{huge[0].dtype.name} overflow inside the op, which is right on smaller operands" if is_right else ""
