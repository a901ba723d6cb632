"""A fused multiply-add with one rounding, which NumPy lacks."""

import math
from typing import Any

import numpy as np

from reprokit.loops.pairs import exact_sum


def _sum_rounded_to_odd(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The sum rounded to odd, so that rounding it again to fewer bits gives the correctly rounded sum."""
    total, error = exact_sum(a, b)
    bits = total.view(np.int64)
    is_inexact = np.abs(error) > 0
    return ((bits - (is_inexact & ((bits ^ error.view(np.int64)) < 0))) | is_inexact).view(np.float64)


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _by_fractions(a: float, b: float, c: float) -> float:
    (a_over, a_under), (b_over, b_under), (c_over, c_under) = (x.as_integer_ratio() for x in (a, b, c))
    numerator = a_over * b_over * c_under + c_over * a_under * b_under
    try:
        # Python rounds the quotient of two integers correctly.
        return numerator / (a_under * b_under * c_under)
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


def _fma_64(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Boldo and Melquiond's emulation, and exact fractions where its steps could overflow or underflow."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, total_error = exact_sum(c, product)
    result = total + _sum_rounded_to_odd(total_error, error)
    is_plain = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b)
    is_unchanged = ~np.isfinite(c) | ((np.abs(product) < np.abs(c) * 2.0**-56) & (np.abs(c) > 2.0**-900))
    is_moderate = (np.abs(product) > 2.0**-900) & (np.abs(product) < 2.0**1000) & np.isfinite(result)
    result = np.where(is_plain, product + c, np.where(is_unchanged, c, result))
    hard = np.nonzero(~(is_plain | is_unchanged | is_moderate))
    operands = (np.broadcast_to(x, result.shape)[hard].tolist() for x in (a, b, c))
    result[hard] = list(map(_by_fractions, *operands))
    return result


def _fma_32(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    # Rounding twice can only go wrong where the first result lies halfway between two float32 values.
    is_doubtful = (total.view(np.int64) & 0x1FFFFFFF == 0x10000000) | (np.abs(total) < 2.0**-126)
    if is_doubtful.any():
        where = np.nonzero(is_doubtful)
        addends = (np.broadcast_to(x, total.shape)[where].astype(float) for x in (product, c))
        total[where] = _sum_rounded_to_odd(*addends)
    return total.astype(np.float32)


def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> Any:
    if type(a) is type(b) is type(c) is np.float64 and a and b and math.isfinite(a * b + c):
        # For one element, fractions are many times faster than the emulation.
        return np.float64(_by_fractions(a, b, c))
    result = (_fma_32 if a.dtype == np.float32 else _fma_64)(*np.atleast_1d(a, b, c))
    return result if a.ndim or b.ndim or c.ndim else result.reshape(())
