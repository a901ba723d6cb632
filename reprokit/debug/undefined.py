"""Operands on which a source framework does not say what an op gives. A difference there is not a wrong answer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reprokit.debug.tensors import is_float_tensor
from reprokit.ir.graph import Op
from reprokit.ir.types import DType, as_dtype

_CASTS = {"onnx.Cast", "onnx.CastLike", "pd_op.cast"}
_DIVISIONS = {"onnx.Div", "onnx.Mod", "pd_op.divide", "pd_op.floor_divide", "pd_op.remainder"}
_ORDERINGS = {
    *(
        f"onnx.{name}"
        for name in ("ArgMax", "ArgMin", "TopK", "Hardmax", "MaxPool", "GlobalMaxPool", "Clip", "Sign", "Unique")
    ),
    *(f"onnx.{prefix}{name}" for prefix in ("", "Reduce") for name in ("Max", "Min")),
    *(f"pd_op.{name}" for name in ("argmax", "argmin", "topk", "argsort", "max", "min", "pool2d", "clip")),
}
_SCATTERS = {"onnx.Scatter", "onnx.ScatterElements", "onnx.ScatterND"}
_ARITHMETIC = {
    f"onnx.{name}" for name in ("Add", "Sub", "Mul", "Pow", "Abs", "Neg", "MatMul", "CumSum", "ReduceSum", "ReduceProd")
}
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def _has_duplicate_targets(op: Op, data: np.ndarray, indices: np.ndarray) -> bool:
    if op.kind == "onnx.ScatterND":
        rows = indices.reshape(-1, indices.shape[-1]) % np.array(data.shape[: indices.shape[-1]])
        return len(np.unique(rows, axis=0)) < len(rows)
    axis = op.attributes.get("axis", 0)
    return _has_ties(indices % data.shape[axis], axis)


def _has_ties(x: np.ndarray, axis: int) -> bool:
    return bool((np.diff(np.sort(x, axis), axis=axis) == 0).any())


def _fits(numbers: np.ndarray, dtype: DType) -> bool:
    least, greatest = dtype.limits
    return bool(((np.trunc(numbers) >= least) & (numbers < greatest + 1)).all())


def _integer_cause(op: Op, operands: Sequence[np.ndarray], dtype: DType, exact: Any) -> str:
    first = operands[0]
    if op.kind in _CASTS and is_float_tensor(first) and not _fits(first.astype(np.float64), dtype):
        return "a float that the integer type cannot hold"
    if op.kind in _DIVISIONS and (operands[1] == 0).any():
        return "integer division by zero"
    if op.kind in _DIVISIONS and dtype.is_signed and ((first == dtype.limits[0]) & (operands[1] == -1)).any():
        return "an integer quotient that overflows"
    if op.kind in _ARITHMETIC and exact is not None and not _fits(exact, dtype):
        return "integer overflow"
    return ""


def _cause(op: Op, operands: Sequence[np.ndarray], dtype: DType, exact: Any) -> str:
    if dtype.is_integer and (cause := _integer_cause(op, operands, dtype, exact)):
        return cause
    first, reduction = operands[0], op.attributes.get("reduction", "none")
    has_order = op.kind in _ORDERINGS or reduction in ("max", "min")
    if has_order and any(np.isnan(x.astype(np.float64)).any() for x in operands if is_float_tensor(x)):
        return "the order of NaN"
    if op.kind in _SCATTERS and reduction == "none" and _has_duplicate_targets(op, first, operands[1]):
        return "two updates of one element"
    if op.kind == "pd_op.topk" and _has_ties(first, op.attributes.get("axis", -1)):
        return "the order of equal elements"
    return "the mean of no elements" if op.kind == "onnx.ReduceMean" and not first.size else ""


def _is_random(op: Op, operands: Sequence[np.ndarray]) -> bool:
    if op.kind == "onnx.Dropout":
        return len(operands) > 2 and bool(operands[2].any())
    return op.kind.startswith("onnx.") and any(word in op.kind for word in _RANDOM)


def undefined_behaviour(op: Op, operands: Sequence[Any], result: Any, exact: Any = None) -> str:
    """Such as `undefined in ONNX: integer division by zero`, or nothing. `exact` is the result in float64, if known."""
    framework = "ONNX" if op.kind.startswith("onnx.") else "Paddle"
    arrays = [x for x in operands if isinstance(x, np.ndarray)]
    if _is_random(op, arrays):
        return "undefined in ONNX: which random numbers are drawn"
    if not arrays or not isinstance(result, np.ndarray):
        return ""
    with np.errstate(all="ignore"):
        cause = _cause(op, arrays, as_dtype(result.dtype), exact)
    return cause and f"undefined in {framework}: {cause}"
