"""Seeing a tensor of B as its counterpart in A, which may have another shape, dtype or scale, and the reverse."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from reprokit.ir.graph import Value
from reprokit.ir.types import as_dtype


class Quantization(NamedTuple):
    scale: float
    zero: float

    def dequantized(self, array: np.ndarray) -> np.ndarray:
        return (array.astype(np.float32) - np.float32(self.zero)) * np.float32(self.scale)

    def quantized(self, array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
        with np.errstate(all="ignore"):
            levels = np.nan_to_num(np.rint(array.astype(np.float32) / np.float32(self.scale)) + np.float32(self.zero))
        return np.asarray(np.clip(levels, *as_dtype(dtype).limits)).astype(dtype)


def number_class(value: Any) -> str | None:
    """Tensors can stand for each other only within one class. None for what is not a tensor of real numbers."""
    if not isinstance(value, np.ndarray) or value.dtype.kind in "Oc":
        return None
    dtype = as_dtype(value.dtype)
    return "float" if dtype.is_float else "integer" if dtype.is_integer else "bool"


def form_of(value: Any) -> Any:
    """An array of the same shape and dtype that takes no memory. A narrow float's holds its largest magnitude."""
    if number_class(value) is None:
        return None
    is_narrow = number_class(value) == "float" and value.itemsize < 4 and value.size
    element = np.fmax.reduce(np.abs(value.astype(np.float32)), axis=None) if is_narrow else 0
    return np.broadcast_to(np.array(element).astype(value.dtype), value.shape)


def in_dtype_of(value: Any, like: Any) -> Any:
    if number_class(value) is None or number_class(value) != number_class(like):
        return value
    with np.errstate(all="ignore"):
        return value.astype(like.dtype, copy=False)


class Match(NamedTuple):
    left: Value
    right: Value
    matched_by: str
    quantization: Quantization | None = None
    """If B's tensor holds integers that stand for A's floats."""
    is_reshaped: bool = False
    """Whether they hold the same elements in different shapes."""

    def as_left(self, value: Any, like: Any) -> Any:
        """B's value in the form of A's, as far as it can take that."""
        return self._converted(self.quantization.dequantized(value) if self.quantization else value, like)

    def as_right(self, value: Any, own: Any) -> Any:
        """A's value in the place of B's `own`, which stays if A's has another shape."""
        if self.quantization:
            return self._converted(self.quantization.quantized(value, own.dtype), own)
        converted = self._converted(value, own)
        if number_class(own) is None or number_class(converted) is None:
            return converted if type(converted) is type(own) and number_class(converted) is None else own
        if (converted.shape, converted.dtype) != (own.shape, own.dtype):
            return own
        if converted.dtype != value.dtype and number_class(own) == "float" and np.isinf(converted).any():
            # A converter clamps a mask's -3e38 to what the type holds. That is no overflow.
            return np.where(np.isinf(converted) & np.isfinite(own), np.copysign(own, converted), converted)
        return converted

    def _converted(self, value: Any, like: Any) -> Any:
        value = in_dtype_of(np.asarray(value) if isinstance(value, np.generic) else value, like)
        return value.reshape(like.shape) if self.is_reshaped and value.size == like.size else value
