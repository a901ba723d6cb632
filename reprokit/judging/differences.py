"""What a report says of an output that differs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reprokit.ir.types import as_dtype, format_shape

_HEAT_MAP_ROWS, _HEAT_MAP_COLUMNS = 32, 64
_HISTOGRAM_BINS, _BINS_WITHIN, _JUST_WITHIN = 66, 8, 0.999
ONLY_FOR_PLOTS = ("heat_map", "histogram", "within", "shape", "is_in_ulps")
"""The fields of a `Difference` that JSON reports leave out."""


@dataclass
class Difference:
    output: str
    kind: str
    """`values`, `shape`, `dtype` or `digest`."""
    message: str
    count: int = 0
    size: int = 0
    index: list[int] | None = None
    """Of the element that is furthest beyond its allowance."""
    got: str | None = None
    want: str | None = None
    ulps: int | None = None
    """Only where the bits must match, or the tolerance is in ULPs. For integers, the distance."""
    max_error: float | None = None
    """The largest absolute error among the elements that are finite on both sides."""
    max_error_index: list[int] | None = None
    snr_db: float | None = None
    cosine: float | None = None
    allowance_ratio: float | None = None
    """How many times its allowance the error is. None if the allowance is zero, or only one side is finite."""
    passing_atol: float | None = None
    """The least `--atol` with which this output would pass, if there is one."""
    heat_map: list[list[float]] | None = None
    """The largest error in each cell, with the last axis across and all others down. It is measured as in `histogram`,
    and is at least 1 exactly if an element of the cell is wrong."""
    histogram: list[int] | None = None
    """For each n, how many elements are from 2^(n-1) up to 2^n times their allowance off; or ULPs off, if `is_in_ulps`.
    The last entry counts those with no such measure, such as a NaN on one side."""
    within: list[int] | None = None
    """Likewise for the elements that are not wrong. The last entry counts those from half their allowance on."""
    shape: list[int] | None = None
    is_in_ulps: bool = False


class Errors(NamedTuple):
    """Of one chunk of an output."""

    got: np.ndarray
    want: np.ndarray
    absolute: np.ndarray
    """Zero where both sides are the same NaN or infinity, and not finite where only one side is finite."""
    is_wrong: np.ndarray
    severity: np.ndarray
    """In allowances, or in ULPs where that is the measure."""


def rounded_up(number: float) -> float:
    """To two digits, so that what is printed is still enough."""
    if not 0 < number < 1e300:
        return number
    step = 10.0 ** (math.floor(math.log10(number)) - 1)
    return float(f"{math.ceil(number * 1.001 / step) * step:.1e}") if step else number


def signal_to_noise(signal_power: float, error_power: float) -> float | None:
    """In decibels, from two sums of squares."""
    is_defined = 0 < signal_power < math.inf and 0 < error_power < math.inf
    return 10 * (math.log10(signal_power) - math.log10(error_power)) if is_defined else None


def cosine_similarity(product: float, first_power: float, second_power: float) -> float | None:
    is_defined = 0 < first_power < math.inf and 0 < second_power < math.inf
    return min(max(product / math.sqrt(first_power) / math.sqrt(second_power), -1), 1) if is_defined else None


class Summary:
    """Gathers the figures of a `Difference`, chunk by chunk."""

    def __init__(self, got: np.ndarray, want: np.ndarray, fixed_rtol: float | None) -> None:
        """`fixed_rtol` is the relative term that would apply beside an `--atol`. None if no tolerance can help."""
        self._got, self._want, self._shape, self._fixed_rtol = got.reshape(-1), want.reshape(-1), want.shape, fixed_rtol
        self.count = self._not_finite = 0
        self._worst, self._largest, self._needed = (-1.0, 0), (-1.0, 0), 0.0
        self._sums = np.zeros(4)
        self._width = self._shape[-1] if self._shape else 1
        self._grid = (min(_HEAT_MAP_ROWS, want.size // self._width), min(_HEAT_MAP_COLUMNS, self._width))
        self._cells, self._histogram = np.zeros(math.prod(self._grid)), np.zeros(_HISTOGRAM_BINS, np.int64)
        self._within = np.zeros(_BINS_WITHIN, np.int64)

    def add(self, start: int, errors: Errors) -> None:
        is_finite = np.isfinite(errors.got) & np.isfinite(errors.want)
        got, want, absolute = (np.where(is_finite, x, 0).astype(np.float64) for x in errors[:3])
        self._sums += [(x * y).sum() for x, y in ((got, got), (want, want), (got, want), (absolute, absolute))]
        self._largest = max(self._largest, (absolute.max(), start + int(absolute.argmax())), key=lambda pair: pair[0])
        self._needed = max(self._needed, (absolute - (self._fixed_rtol or 0) * np.abs(want)).max())
        severity = np.nan_to_num(errors.severity.astype(np.float64), nan=np.inf, posinf=np.inf)
        self._plot(start, severity, errors.is_wrong)
        places = np.flatnonzero(errors.is_wrong)
        if not places.size:
            return
        self.count += len(places)
        self._not_finite += int(np.count_nonzero(~is_finite[places]))
        severity = severity[places]
        self._worst = max(self._worst, (severity.max(), start + int(places[severity.argmax()])), key=lambda p: p[0])
        bins = np.where(np.isfinite(severity), np.frexp(severity)[1].clip(0, _HISTOGRAM_BINS - 2), _HISTOGRAM_BINS - 1)
        self._histogram += np.bincount(bins, minlength=_HISTOGRAM_BINS)

    def _plot(self, start: int, severity: np.ndarray, is_wrong: np.ndarray) -> None:
        right = np.where(np.isfinite(severity), np.minimum(severity, _JUST_WITHIN), 0)
        sizes = np.where(is_wrong, np.maximum(severity, 1), right)
        powers = np.frexp(np.maximum(right[~is_wrong], 2.0**-_BINS_WITHIN))[1]
        self._within += np.bincount(powers + _BINS_WITHIN - 1, minlength=_BINS_WITHIN)
        rows, columns = np.divmod(np.arange(start, start + sizes.size), self._width)
        cells = rows * self._grid[0] // (self._want.size // self._width) * self._grid[1]
        np.maximum.at(self._cells, cells + columns * self._grid[1] // self._width, sizes)

    def _index(self, position: int) -> list[int]:
        return [int(coordinate) for coordinate in np.unravel_index(position, self._shape)]

    def _shown(self, array: np.ndarray, position: int, with_bits: bool) -> str:
        bits = f" (0x{array[position : position + 1].tobytes()[::-1].hex()})" if with_bits else ""
        return f"{array[position]!s}{bits}"

    def difference(self, name: str, beyond: str, is_in_ulps: bool, rms_excess: float | None) -> Difference:
        """`rms_excess` is given if no element is wrong by itself, and says how far the whole is beyond its bound."""
        is_float = as_dtype(self._want.dtype).is_float
        severity, worst = self._worst if rms_excess is None else (rms_excess, self._largest[1])
        got, want = (self._shown(side, worst, is_float and is_in_ulps) for side in (self._got, self._want))
        found = Difference(name, "values", "", self.count, self._want.size, self._index(worst), got, want)
        found.heat_map, found.histogram = self._cells.reshape(self._grid).tolist(), self._histogram.tolist()
        found.within, found.shape, found.is_in_ulps = self._within.tolist(), list(self._shape), is_in_ulps
        how_far = ""
        if is_in_ulps and math.isfinite(severity):
            found.ulps = int(severity)
            how_far = f", {found.ulps} ULP apart" if is_float else f", {found.ulps} apart"
        elif math.isfinite(severity):
            found.allowance_ratio = float(severity)
            how_far = f", {severity:.3g} times the allowance"
        if rms_excess is None:
            gist = f"{self.count} of {found.size} elements differ{beyond and f' beyond {beyond}'}"
            parts = [f"{gist}; the worst is at {format_shape(found.index or [])}: got {got}, expected {want}{how_far}"]
        else:
            parts = [f"each of the {found.size} elements is within {beyond}, but all together are not{how_far}"]
        found.message = ". ".join(parts + (self._add_figures(found) if is_float else []))
        return found

    def _add_figures(self, found: Difference) -> list[str]:
        got_power, signal_power, product, error_power = self._sums.tolist()
        figures = []
        if self._largest[0] > 0:
            found.max_error, found.max_error_index = float(self._largest[0]), self._index(self._largest[1])
            figures.append(f"Largest error {found.max_error:.3g} at {format_shape(found.max_error_index)}")
            found.snr_db = signal_to_noise(signal_power, error_power)
            found.cosine = cosine_similarity(product, signal_power, got_power)
            if found.snr_db is not None:
                figures.append(f"SNR {found.snr_db:.1f} dB")
            if found.cosine is not None:
                figures.append(f"cosine similarity {found.cosine:.7f}")
        sentences = [", ".join(figures)] if figures else []
        if self._fixed_rtol is not None and self._not_finite:
            sentences.append(f"No tolerance would pass it: {self._not_finite} are NaN or infinite on one side only")
        elif self._fixed_rtol is not None and math.isfinite(self._needed):
            found.passing_atol = rounded_up(float(self._needed))
            sentences.append(f"It would pass with --atol {found.passing_atol:g}")
        return sentences
