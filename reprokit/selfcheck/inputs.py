"""Inputs that are the same on every machine. They come from a hash, as NumPy's generators may change."""

import math
from typing import Any

import numpy as np
from blake3 import blake3

from reprokit.ir.types import DType

_EDGES = (0.0, -0.0, 1, -1, 0.5, -2.5, np.inf, -np.inf, np.nan, 1e-40, 5e-324, 1e-5, 88.5, -104, 710, 1e9, 3e38, 1e300)
_LENGTH = 512


def _hashed(shape: tuple[int, ...], salt: int) -> np.ndarray:
    return np.frombuffer(blake3(f"{shape} {salt}".encode()).digest(8 * math.prod(shape)), "<i8").reshape(shape)


def drawn(*shape: int, dtype: Any = "float32", salt: int = 0) -> np.ndarray:
    """Floats in [-4, 4), or integers up to 64 in size."""
    bits, kind = _hashed(shape, salt), np.dtype(dtype).kind
    return (bits / 2.0**61 if kind == "f" else bits > 0 if kind == "b" else bits >> 57).astype(dtype)


def with_edges(dtype: Any, position: int) -> np.ndarray:
    """As the first two operands of an op, these hold every pair of edge values."""
    if np.dtype(dtype).kind in "iu":
        edges = np.array([0, 1, 2, 31, np.iinfo(dtype).max, np.iinfo(dtype).min, ~np.dtype(dtype).type(0)], dtype)
    else:
        with np.errstate(over="ignore"):
            edges = np.array(_EDGES).astype(dtype)
    pairs = np.tile(edges, len(edges)) if position % 2 else np.repeat(edges, len(edges))
    return np.concatenate([pairs, drawn(_LENGTH - len(pairs), dtype=dtype, salt=position)])


def bit_patterns(dtype: DType, salt: int = 0) -> np.ndarray:
    """As many values as `with_edges` gives, with any bits. For a type of at most 8 bits they are all that it has."""
    words = np.arange(_LENGTH) if dtype.bits <= 8 else _hashed((_LENGTH,), salt)
    return (words.view(np.uint64) & (1 << dtype.bits) - 1).astype(f"u{dtype.itemsize}").view(dtype.numpy)
