"""Products of vectors and matrices."""

from typing import Any

import numpy as np

from reprokit.errors import UnsupportedError
from reprokit.tracing.array import Array, as_array, emit
from reprokit.tracing.dispatch import traces
from reprokit.tracing.promotion import promote


@traces("matmul", "linalg.matmul")
def _matmul(a: Any, b: Any) -> Array:
    return emit("matmul", *promote([a, b]))


@traces("dot")
def _dot(a: Any, b: Any) -> Array:
    if not np.ndim(a) or not np.ndim(b):
        return as_array(a) * as_array(b)
    if np.ndim(b) > 2:
        raise UnsupportedError("numpy.dot is traced for a second operand of at most two axes. Use @ or einsum.")
    return _matmul(a, b)


@traces("outer")
def _outer(a: Any, b: Any) -> Array:
    return as_array(a).ravel()[:, None] * as_array(b).ravel()


@traces("einsum")
def _einsum(equation: str, *operands: Any, optimize: Any = False) -> Array:
    """`optimize` has no effect: the numerics contract fixes the order."""
    if not isinstance(equation, str):
        raise UnsupportedError("numpy.einsum is traced with its subscripts in one string.")
    return emit("einsum", *promote(list(map(as_array, operands))), equation=equation)
