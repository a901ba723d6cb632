"""Telling rounding from a wrong answer, by a run in float64."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from reprokit.debug.fixed_tolerance import beyond_tolerance
from reprokit.debug.oracle import Oracle, Trial
from reprokit.debug.tensors import is_float_tensor, tensors_of, with_tensors
from reprokit.dialects.onnx.nodes import ELEMENT_CODES
from reprokit.ir.graph import Op, Value
from reprokit.ir.types import AnyType, DType, TensorType, as_dtype, float64
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example
from reprokit.runtimes.outcome import Outcome

# Another order of summation can be a few times less accurate than ours without being wrong.
_SLACK = 16
_COMPARABLE_RATIO = 1000
_SUMS = {
    *(f"onnx.{name}" for name in ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "CumSum", "Sum", "ReduceSum")),
    *(f"pd_op.{name}" for name in ("matmul", "conv2d", "depthwise_conv2d", "sum", "cumsum")),
}
_MEANS = {"onnx.Mean", "onnx.ReduceMean", "onnx.AveragePool", "onnx.GlobalAveragePool", "pd_op.mean"}
_ROUNDED = ("float16", "bfloat16", "float32")
_ROUNDED_CODES = [ELEMENT_CODES[as_dtype(name)] for name in _ROUNDED]


def _in_float64(example: Example, with_integers: bool) -> Example:
    def is_widened(dtype: Any) -> bool:
        return isinstance(dtype, DType) and (dtype.name in _ROUNDED or (with_integers and dtype.is_integer))

    def widen(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(widen, value))
        if isinstance(value, np.ndarray):
            return value.astype(np.float64) if is_widened(as_dtype(value.dtype)) else value
        return float64 if is_widened(value) else value

    def retype(value: Value) -> AnyType:
        declared = value.type
        return TensorType(widen(declared.dtype), declared.shape) if isinstance(declared, TensorType) else declared

    def widen_attributes(op: Op) -> Op:
        attributes = {name: widen(value) for name, value in op.attributes.items()}
        if attributes.get("to") in _ROUNDED_CODES:
            attributes["to"] = ELEMENT_CODES[float64]
        return op._replace(attributes=attributes)

    program = example.with_body(surgery.retyped(example.program.body, retype, widen_attributes)).program
    return Example(program, {name: widen(value) for name, value in example.inputs.items()})


class Errors(NamedTuple):
    """The largest distance of each side from the float64 result."""

    ours: float
    theirs: float

    @property
    def is_rounding(self) -> bool:
        return self.theirs <= _SLACK * self.ours and self.theirs < np.inf

    @property
    def closer(self) -> str:
        if self.ours == self.theirs:
            return "neither"
        return "reprokit" if self.ours < self.theirs else "runtime"


def _errors_against(exact: np.ndarray, ours: np.ndarray, theirs: np.ndarray, is_different: np.ndarray) -> Errors:
    """Theirs is taken where the two differ, and ours over elements of about that size or less, to be comparable."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(ours.dtype).astype(np.float64)

        def distance(side: np.ndarray) -> np.ndarray:
            wide = side.astype(np.float64)
            is_same = ((wide == rounded) & np.isinf(wide)) | (np.isnan(wide) & np.isnan(exact))
            return np.where(is_same, 0, np.nan_to_num(np.abs(wide - exact), nan=np.inf, posinf=np.inf))

        sizes = np.abs(np.nan_to_num(exact, posinf=0, neginf=0))
        usual_size = max(sizes[is_different].max(initial=0), np.median(sizes))
        is_comparable = is_different | (sizes <= _COMPARABLE_RATIO * usual_size)
        our_error, their_error = distance(ours)[is_comparable], distance(theirs)[is_different]
        return Errors(float(our_error.max(initial=0)), float(their_error.max(initial=0)))


def exact_outputs(oracle: Oracle, example: Example, with_integers: bool = False) -> dict[str, Any]:
    (outcome,) = oracle.ours([_in_float64(example, with_integers)])
    return outcome.outputs if isinstance(outcome, Outcome) else {}


def _differing_floats(trial: Trial, oracle: Oracle) -> dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """By output: ours, theirs and where they differ. Nothing if anything else differs, or if the bits must match."""
    if trial.finding is None or trial.expected is None or trial.outcome.is_exact:
        return {}
    found = {}
    for difference in trial.finding.differences:
        name = difference.output
        ours, theirs = trial.expected.outputs.get(name), trial.outcome.outputs.get(name)
        if difference.kind != "values" or ours is None or theirs is None or not as_dtype(ours.dtype).is_float:
            return {}
        found[name] = ours, theirs, beyond_tolerance(theirs, ours, oracle.policy.tolerance(name))[0]
    return found


def worst_errors(trial: Trial, oracle: Oracle) -> Errors | None:
    """Among the outputs that differ. None unless all are floats that a float64 run can judge."""
    differing = _differing_floats(trial, oracle)
    if not differing or any(ours.dtype == np.float64 for ours, _, _ in differing.values()):
        return None
    exact = exact_outputs(oracle, trial.example)
    if not differing.keys() <= exact.keys():
        return None
    errors = [_errors_against(exact[name], *sides) for name, sides in differing.items()]
    return max(errors, key=lambda each: (not each.is_rounding, each.theirs))


def _magnitude(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), abs(x), np.zeros_like(x)) if is_float_tensor(x) else x


def _is_order_of_summation(trial: Trial, oracle: Oracle) -> bool:
    """Where terms cancel or overflow, one order can be exact by luck and another far off, and both are right.

    The sum of the terms' magnitudes says how far.
    """
    import ml_dtypes

    differing = _differing_floats(trial, oracle)
    kinds = {op.kind for op in surgery.working_ops(trial.example.program.walk())}
    if not differing or not kinds <= _SUMS | _MEANS:
        return False
    # A mean can overflow before it divides.
    most_terms = max((x.size for x in tensors_of(trial.example).values()), default=1) if kinds & _MEANS else 1
    with np.errstate(all="ignore"):
        totals = exact_outputs(oracle, with_tensors(trial.example, _magnitude))
        for name, (ours, theirs, is_different) in differing.items():
            if name not in totals:
                return False
            limits, total = ml_dtypes.finfo(ours.dtype), abs(totals[name])
            gap = abs(ours.astype(np.float64) - theirs.astype(np.float64))
            is_overflow = ~np.isfinite(gap) & (total * most_terms > float(limits.max))
            is_explained = is_overflow | (gap <= _SLACK * float(limits.eps) * total)
            if (is_different & ~is_explained).any():
                return False
    return True


def is_rounding(trial: Trial, oracle: Oracle, errors: Errors | None) -> bool:
    """`errors` are the trial's `worst_errors`."""
    return (errors is not None and errors.is_rounding) or _is_order_of_summation(trial, oracle)


def is_only_rounding(trial: Trial, oracle: Oracle) -> bool:
    return is_rounding(trial, oracle, worst_errors(trial, oracle))
