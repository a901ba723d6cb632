"""Telling rounding from a wrong answer, by a run in float64."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from reprokit.debug import surgery
from reprokit.debug.surgery import Example
from reprokit.dialects.onnx.nodes import ELEMENT_CODES
from reprokit.ir.graph import Op
from reprokit.ir.program import Program
from reprokit.ir.types import AnyType, DType, TensorType, as_dtype, float64

# Another order of summation can be a few times less accurate than ours without being wrong.
_SLACK = 16
_ROUNDED = ("float16", "bfloat16", "float32")
_ROUNDED_CODES = [ELEMENT_CODES[as_dtype(name)] for name in _ROUNDED]


def in_float64(example: Example, with_integers: bool = False) -> Example:
    def is_widened(dtype: Any) -> bool:
        return isinstance(dtype, DType) and (dtype.name in _ROUNDED or (with_integers and dtype.is_integer))

    def widen(value: Any) -> Any:
        if isinstance(value, np.ndarray) and is_widened(as_dtype(value.dtype)):
            return value.astype(np.float64)
        return list(map(widen, value)) if isinstance(value, list) else float64 if is_widened(value) else value

    def retype(declared: AnyType) -> AnyType:
        return TensorType(widen(declared.dtype), declared.shape) if isinstance(declared, TensorType) else declared

    def change(op: Op) -> Op:
        attributes = {name: widen(value) for name, value in op.attributes.items()}
        return op._replace(
            attributes=attributes | ({"to": ELEMENT_CODES[float64]} if attributes.get("to") in _ROUNDED_CODES else {})
        )

    program = example.program
    body = surgery.retyped(
        surgery.substituted(program.body, lambda value: value, change), lambda value: retype(value.type)
    )
    return Example(
        Program(body, program.output_names, program.attributes), {name: widen(x) for name, x in example.inputs.items()}
    )


class Errors(NamedTuple):
    """The largest distance of each side from the float64 result."""

    ours: float
    theirs: float

    @property
    def is_rounding(self) -> bool:
        return self.theirs <= _SLACK * self.ours and self.theirs < np.inf

    @property
    def closer(self) -> str:
        return "neither" if self.ours == self.theirs else "reprokit" if self.ours < self.theirs else "runtime"


def errors_against(exact: np.ndarray, ours: np.ndarray, theirs: np.ndarray, is_different: np.ndarray) -> Errors:
    """Theirs is taken where the two differ, and ours over elements of about that size or less, to be comparable."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(ours.dtype).astype(np.float64)

        def distance(side: np.ndarray) -> np.ndarray:
            wide = side.astype(np.float64)
            is_same = ((wide == rounded) & np.isinf(wide)) | (np.isnan(wide) & np.isnan(exact))
            return np.where(is_same, 0, np.nan_to_num(np.abs(wide - exact), nan=np.inf, posinf=np.inf))

        sizes = np.abs(np.nan_to_num(exact, posinf=0, neginf=0))
        comparable = is_different | (sizes <= 1000 * max(sizes[is_different].max(initial=0), np.median(sizes)))
        return Errors(
            float(distance(ours)[comparable].max(initial=0)), float(distance(theirs)[is_different].max(initial=0))
        )
