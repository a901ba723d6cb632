"""How far apart two values are: in full for reports, and from small samples for matching."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from reprokit.debug.comparing.views import number_class
from reprokit.judging.allowances import chunks, tensors_in, typical_magnitude
from reprokit.judging.comparison import absolute_error, differing_tensors
from reprokit.judging.differences import cosine_similarity, signal_to_noise

_SAMPLED = 512
_SENTINEL_FACTOR = 1000


class Figures(NamedTuple):
    max_error: float = 0.0
    snr_db: float = math.inf
    cosine: float = 1.0


_INCOMPARABLE = Figures(math.inf, -math.inf, 0.0)


def worst(figures: Iterable[Figures]) -> Figures:
    errors, ratios, cosines = zip(Figures(), *figures, strict=True)
    return Figures(max(errors), min(ratios), min(cosines))


def figures_of(got: Any, want: Any) -> Figures:
    """Of tensors, or the worst of those in two sequences."""
    theirs, ours = tensors_in({"": got}), tensors_in({"": want})
    if theirs.keys() != ours.keys():
        return _INCOMPARABLE
    with np.errstate(all="ignore"):
        return worst(_of_arrays(theirs[name], ours[name]) for name in ours)


def _of_arrays(got: np.ndarray, want: np.ndarray) -> Figures:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return _INCOMPARABLE
    if not differing_tensors({"": got}, {"": want}, None):
        return Figures()
    if number_class(want) is None:
        return _INCOMPARABLE
    got, want = got.reshape(-1), want.reshape(-1)
    sums, largest = np.zeros(4), 0.0
    for chunk in chunks(want.size):
        x, y = got[chunk].astype(np.float64), want[chunk].astype(np.float64)
        errors = np.abs(x - y) if number_class(want) == "float" else absolute_error(got[chunk], want[chunk])
        if not math.isfinite(errors.max()):
            is_finite = np.isfinite(errors)
            if not (is_finite | (x == y) | (np.isnan(x) & np.isnan(y))).all():
                return _INCOMPARABLE
            x, y, errors = (np.where(is_finite, own, 0) for own in (x, y, errors))
        sums += [np.einsum("i,i", *pair) for pair in ((x, x), (y, y), (x, y), (errors, errors))]
        largest = max(largest, float(errors.max()))
    if not largest:
        return Figures()
    got_power, signal_power, product, error_power = sums.tolist()
    snr, cosine = signal_to_noise(signal_power, error_power), cosine_similarity(product, signal_power, got_power)
    return Figures(largest, -math.inf if snr is None else snr, cosine or 0.0)


@lru_cache(maxsize=256)
def _places(size: int) -> np.ndarray:
    """Random ones, since a stride could stay in one channel or in the padding."""
    return np.arange(size) if size <= _SAMPLED else np.sort(np.random.default_rng(size).integers(size, size=_SAMPLED))


def sample(array: np.ndarray) -> np.ndarray:
    """From the same places in all arrays of one size."""
    return array.reshape(-1)[_places(array.size)]


class Samples:
    """Of many tensors of one size, which are searched for the nearest to another."""

    def __init__(self, samples: list[np.ndarray]) -> None:
        table = np.stack([own.astype(np.float64) for own in samples])
        # An attention mask's -3e38 would hide every other element, and is -65504 or -10000 in a converted model.
        self._limits = _SENTINEL_FACTOR * np.array([[max(typical_magnitude(row), 1)] for row in table])
        self._table = self._tamed(table)
        ordinary = np.where(np.abs(self._table) < self._limits, self._table, 0)
        self._norms = np.fmax(np.sqrt(np.square(ordinary).sum(axis=1)), np.finfo(np.float64).tiny)

    def _tamed(self, values: np.ndarray) -> np.ndarray:
        return np.fmax(np.fmin(values, self._limits), -self._limits)

    def distances(self, other: np.ndarray) -> np.ndarray:
        """The relative error of `other` against each."""
        with np.errstate(all="ignore"):
            return np.sqrt(np.square(self._tamed(other.astype(np.float64)) - self._table).sum(axis=1)) / self._norms
