"""Saying why some ops add error, where their values show it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from reprokit.debug.comparing.links import Link
from reprokit.debug.comparing.views import number_class
from reprokit.ir.types import type_of_array

_NOTICEABLE_LOSS = 0.01
"""The relative error from which the loss of small values is called underflow."""


class Cause(NamedTuple):
    name: str = ""
    detail: str = ""


def _overflow(narrow: np.ndarray, wide: np.ndarray, what: str) -> str:
    is_lost = np.isinf(narrow).reshape(-1) & np.isfinite(wide).reshape(-1)
    sizes = np.abs(wide.reshape(-1)[is_lost].astype(np.float64))
    if not sizes.size or sizes.max() <= float(ml_dtypes.finfo(narrow.dtype).max):
        return ""
    return f"{sizes.size} of {wide.size} {what} become infinite; they reach {sizes.max():.3g} in A"


def _underflow(narrow: np.ndarray, wide: np.ndarray, what: str) -> str:
    """A softmax's smallest results always vanish. That matters only if it costs a fair part of the tensor."""
    got, want = (side.reshape(-1).astype(np.float64) for side in (narrow, wide))
    is_tiny = (np.abs(want) < float(ml_dtypes.finfo(narrow.dtype).smallest_normal)) & np.isfinite(got)
    errors = np.abs(got - want)
    is_lost = is_tiny & (errors > _NOTICEABLE_LOSS * np.abs(want)) & (want != 0)
    is_large = np.linalg.norm(errors[is_lost]) > _NOTICEABLE_LOSS * np.linalg.norm(want[np.isfinite(want)])
    if not is_large:
        return ""
    sizes = np.abs(want[is_lost])
    return f"{sizes.size} of {want.size} {what} vanish or lose digits; they are at most {sizes.max():.3g} in A"


def _is_narrower(narrow: Any, wide: Any) -> bool:
    are_floats = number_class(narrow) == number_class(wide) == "float"
    return are_floats and narrow.size == wide.size and narrow.itemsize < wide.itemsize


def cause_of(link: Link, own: Any, got: Any, want: Any, operands: Sequence[tuple[Any, Any]]) -> Cause:
    """`own` is B's result, and `got` the same in A's form. `operands` has each operand in B's form and in A's."""
    if not isinstance(got, np.ndarray) or not isinstance(want, np.ndarray):
        return Cause(link.precision)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        kind = "dtype" if got.shape == want.shape else "shape"
        return Cause(kind, f"it gives {type_of_array(own)}, where A has {type_of_array(want)}")
    tensors = [(own, want, "results"), *((narrow, wide, "operands") for narrow, wide in operands)]
    with np.errstate(all="ignore"):
        for event, describe in (("overflow", _overflow), ("underflow", _underflow)):
            for narrow, wide, what in tensors:
                if _is_narrower(narrow, wide) and (detail := describe(narrow, wide, what)):
                    return Cause(f"{narrow.dtype.name} {event}", detail)
        if number_class(want) == "float" and (count := np.count_nonzero(np.isfinite(got) != np.isfinite(want))):
            is_overflow = link.precision.endswith("float16") and np.isfinite(want).all()
            detail = f"{count} of {want.size} results are NaN or infinite on one side only"
            return Cause(f"{link.precision} overflow" if is_overflow else link.precision, detail)
    return Cause(link.precision)
