"""The distributions from which an input may be drawn, given its dtype and its use."""

from collections.abc import Callable

import numpy as np

from reprokit.ir.types import DType, boolean
from reprokit.replaying.input_uses import Use

Distribution = Callable[[np.ndarray], np.ndarray]
"""From numbers that are uniform in [0, 1) to as many values."""
_LARGEST_INTEGER, _LARGEST_SMALL_INTEGER = 100, 3
# An input with no more elements than this may be a list of extents, or of settings such as a speed.
_MOST_SETTINGS = 16
# In turn: any sign, the domain of log and sqrt, that of acosh, values that do not overflow, and negative ones.
_FLOAT_RANGES = ((-1, 1), (0.05, 1), (1.05, 3), (-0.1, 0.1), (0.001, 0.1), (-1, -0.05), (3, 100))


def ones(uniform: np.ndarray) -> np.ndarray:
    return np.ones_like(uniform)


def _floats(low: float, high: float) -> Distribution:
    return lambda uniform: low + uniform * (high - low)


def _float_divisors(uniform: np.ndarray) -> np.ndarray:
    """From 0.5 to 1.5 in size, with either sign."""
    return np.where(uniform < 0.5, 2 * uniform - 1.5, 2 * uniform - 0.5)


def _integers(low: int, high: int) -> Distribution:
    return lambda uniform: np.floor(low + uniform * (high - low + 1))


def _integer_divisors(low: int, high: int) -> Distribution:
    """Without 0, and without -1, which overflows on the most negative dividend."""
    if low >= 0:
        return _integers(1, high)
    return lambda uniform: (lambda x: np.where(x >= -1, x + 2, x))(_integers(low, high - 2)(uniform))


def _distinct_indices(extent: int) -> Distribution:
    """For a scatter, whose result is open if two updates meet."""
    return lambda uniform: uniform.reshape(-1).argsort(kind="stable").reshape(uniform.shape) % extent


def _padding_mask(uniform: np.ndarray) -> np.ndarray:
    """Each row is ones and then zeros, as attention expects. Of several rows the first is full."""
    if uniform.ndim == 0 or uniform.size == 0:
        return ones(uniform)
    width = uniform.shape[-1]
    lengths = _integers((width + 1) // 2, max(width - 1, 1))(uniform.reshape(-1, width)[:, :1])
    if len(lengths) > 1:
        lengths[0] = width
    return (np.arange(width) < lengths).reshape(uniform.shape)


def _counting(uniform: np.ndarray) -> np.ndarray:
    """0, 1, 2 and so on, which suits a list of axes."""
    return np.arange(uniform.size).reshape(uniform.shape)


def _open_shape(extent: int) -> Distribution:
    """`extent` for every axis but the last, which is left for a reshape to work out."""
    return lambda uniform: np.where(_counting(uniform) == uniform.size - 1, -1, extent)


def _for_floats(is_mask: bool, size: int, use: Use) -> list[Distribution]:
    general = [_floats(*bounds) for bounds in _FLOAT_RANGES]
    if is_mask:
        return [_padding_mask, ones, *general]
    if size <= _MOST_SETTINGS and (use.sets_a_shape or use.is_divisor):
        return [_floats(0.5, 1.5), *general]
    return [_float_divisors] * use.is_divisor + general


def _for_integers(dtype: DType, is_mask: bool, size: int, use: Use, can_try: bool) -> list[Distribution]:
    least, greatest = dtype.limits
    start = int(use.is_divisor)
    small = _integers(start, min(_LARGEST_SMALL_INTEGER, greatest))
    last_resorts = [_integers(start, 1), ones, _integers(0, 0)]
    if use.extent is not None:
        extent = min(use.extent, greatest + 1)
        narrower = [_integers(start, (extent - 1) // share) for share in (2, 16)]
        return [_integers(start, extent - 1), _distinct_indices(extent), *narrower, *last_resorts]
    if is_mask or (use.is_mask and not use.is_divisor):
        return [_padding_mask, ones, _integers(0, 1)]
    if use.longest is not None:
        longest = min(use.longest, greatest)
        return [_integers(longest // 2 + 1, longest), _integers(longest, longest), *last_resorts]
    if use.is_partly_unknown and not can_try and dtype.bits > 8:
        # Nothing says what the unknown op accepts, and 0 and 1 fit any table and any mask.
        return last_resorts[:1]
    if use.sets_a_shape and size <= _MOST_SETTINGS:
        open_shapes = [_open_shape(2), _open_shape(1)] if dtype.is_signed else []
        return [_integers(2, 4), small, *open_shapes, _counting, *last_resorts]
    if use.wants_small_values:
        return [small, *last_resorts]
    if dtype.bits > 8:
        least, greatest = max(least, -_LARGEST_INTEGER), _LARGEST_INTEGER
    if dtype.bits > 8 and (use.is_partly_unknown or size == 1):
        # It may count a loop's rounds.
        return [_integers(2, 9), small, *last_resorts]
    span = _integer_divisors if use.is_divisor else _integers
    return [span(least, greatest), span(max(least, -9), min(greatest, 9)), small, *last_resorts]


def distributions_for(name: str, dtype: DType, size: int, use: Use, can_try: bool) -> list[Distribution]:
    """Best first. Without `can_try`, no trial run will check the first."""
    is_mask = "mask" in name.lower()
    if dtype is boolean:
        return [_padding_mask] * is_mask + [_integers(0, 1), ones, _integers(0, 0)]
    return _for_floats(is_mask, size, use) if dtype.is_float else _for_integers(dtype, is_mask, size, use, can_try)
