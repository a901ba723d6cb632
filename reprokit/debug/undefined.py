"""Operands on which a source framework does not say what an op gives. A difference there is not a wrong answer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reprokit.ir.graph import Op
from reprokit.ir.types import as_dtype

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
    return bool((np.diff(np.sort(indices % data.shape[axis], axis), axis=axis) == 0).any())


def _cause(op: Op, operands: Sequence[np.ndarray], result: np.ndarray, exact: Any) -> str:
    first, given = operands[0], as_dtype(result.dtype)
    floats = [x.astype(np.float64) for x in operands if as_dtype(x.dtype).is_float]
    if op.kind in _CASTS and given.is_integer and as_dtype(first.dtype).is_float:
        is_inside = (np.trunc(floats[0]) >= given.limits[0]) & (floats[0] < given.limits[1] + 1)
        return "" if is_inside.all() else "a float that the integer type cannot hold"
    if op.kind in _DIVISIONS and given.is_integer:
        is_overflow = given.is_signed and ((first == given.limits[0]) & (operands[1] == -1)).any()
        return (
            "integer division by zero"
            if (operands[1] == 0).any()
            else "an integer quotient that overflows"
            if is_overflow
            else ""
        )
    has_order = op.kind in _ORDERINGS or op.attributes.get("reduction") in ("max", "min")
    if has_order and any(np.isnan(x).any() for x in floats):
        return "the order of NaN"
    if (
        op.kind in _SCATTERS
        and op.attributes.get("reduction", "none") == "none"
        and _has_duplicate_targets(op, first, operands[1])
    ):
        return "two updates of one element"
    if (
        op.kind == "pd_op.topk"
        and (np.diff(np.sort(first, axis=op.attributes.get("axis", -1)), axis=op.attributes.get("axis", -1)) == 0).any()
    ):
        return "the order of equal elements"
    if (
        op.kind in _ARITHMETIC
        and given.is_integer
        and exact is not None
        and not ((exact >= given.limits[0]) & (exact < given.limits[1] + 1)).all()
    ):
        return "integer overflow"
    return "the mean of no elements" if op.kind == "onnx.ReduceMean" and not first.size else ""


def undefined_behaviour(op: Op, operands: Sequence[Any], result: Any, exact: Any = None) -> str:
    """Such as `undefined in ONNX: integer division by zero`, or nothing. `exact` is the result in float64, if known."""
    framework = "ONNX" if op.kind.startswith("onnx.") else "Paddle"
    arrays = [x for x in operands if isinstance(x, np.ndarray)]
    if (
        op.kind.startswith("onnx.")
        and any(word in op.kind for word in _RANDOM)
        and (op.kind != "onnx.Dropout" or (len(arrays) > 2 and arrays[2].any()))
    ):
        return "undefined in ONNX: which random numbers are drawn"
    with np.errstate(all="ignore"):
        cause = _cause(op, arrays, result, exact) if arrays and isinstance(result, np.ndarray) else ""
    return cause and f"undefined in {framework}: {cause}"
