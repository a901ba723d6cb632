"""Comparing outputs: by their bits, or within a tolerance."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from reprokit.bundles.policy import Policy, Tolerance
from reprokit.ir.tensors import plain_array
from reprokit.ir.types import DType, as_dtype, format_shape, type_of_array

_HEAT_MAP = (32, 64)


DEFAULT_TOLERANCES = {
    "float64": Tolerance(1e-6, 1e-8, 0),
    "float32": Tolerance(1e-4, 1e-5, 0),
    "float16": Tolerance(1e-2, 1e-3, 0),
    "bfloat16": Tolerance(5e-2, 1e-2, 0),
}
_NARROW_TOLERANCE = Tolerance(0, 0, 1)


@dataclass
class Difference:
    output: str
    kind: str
    """`values`, `shape`, `dtype` or `digest`."""
    message: str
    count: int = 0
    size: int = 0
    index: list[int] | None = None
    got: str | None = None
    want: str | None = None
    ulps: int | None = None
    heat_map: list[list[float]] | None = None
    """The share of differing elements in each cell, with the last axis across and all others down."""
    histogram: list[int] | None = None
    """For each n, how many elements are from 2^(n-1) up to 2^n ULPs off. The last entry counts NaNs on one side."""


def ulp_distance(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """How many steps of the dtype lie between two floats. The two zeros are none apart."""
    # A replay that passes has no need of the loop language.
    from reprokit.loops.conversions import EXPONENT_ONLY

    dtype = as_dtype(got.dtype)
    sign = 0 if dtype.name == EXPONENT_ONLY else 1 << dtype.bits - 1

    def ordinal(array: np.ndarray) -> np.ndarray:
        bits = array.view(f"u{dtype.itemsize}").astype(np.uint64)
        return np.where(bits & sign, (1 << 63) - (bits ^ sign), (1 << 63) + bits)

    first, second = ordinal(got), ordinal(want)
    return np.maximum(first, second) - np.minimum(first, second)


def _resolve(tolerances: list[Tolerance], dtype: DType) -> Tolerance:
    result = DEFAULT_TOLERANCES.get(dtype.name, _NARROW_TOLERANCE)
    for tolerance in tolerances:
        result = tolerance.over(result)
    return result


def _float_errors(got: np.ndarray, want: np.ndarray, tolerance: Tolerance | None) -> tuple[np.ndarray, np.ndarray]:
    """Where flat float arrays differ, and by how much, in an order that puts the worst element highest."""
    a, b = got.astype(np.float64), want.astype(np.float64)
    one_nan = np.isnan(a) != np.isnan(b)
    if tolerance is None:
        bits = f"u{got.itemsize}"
        return got.view(bits) != want.view(bits), np.where(one_nan, np.inf, ulp_distance(got, want))
    gap, allowed = np.abs(a - b), (tolerance.atol or 0) + (tolerance.rtol or 0) * np.abs(b)
    is_finite = np.isfinite(a) & np.isfinite(b)
    is_close = is_finite & ((gap <= allowed) | (ulp_distance(got, want) <= (tolerance.ulps or 0)))
    excess = gap / allowed if tolerance.atol or tolerance.rtol else ulp_distance(got, want)
    return ~(is_close | (a == b) | (np.isnan(a) & np.isnan(b))), np.where(is_finite, excess, np.inf)


def beyond_tolerance(got: np.ndarray, want: np.ndarray, tolerances: list[Tolerance]) -> tuple[np.ndarray, np.ndarray]:
    """For floats of one type and shape: where they differ, and each error as a share of the tolerance."""
    with np.errstate(all="ignore"):
        wrong, shares = _float_errors(got.reshape(-1), want.reshape(-1), _resolve(tolerances, as_dtype(got.dtype)))
    return wrong.reshape(got.shape), np.where(np.isfinite(shares) | wrong, shares, 0).reshape(got.shape)


def _shown(array: np.ndarray, position: int) -> str:
    text = str(array[position])
    return (
        f"{text} (0x{array[position : position + 1].tobytes()[::-1].hex()})" if as_dtype(array.dtype).is_float else text
    )


def _heat_map(wrong: np.ndarray, shape: tuple[int, ...]) -> list[list[float]]:
    cells: Any = wrong.reshape(-1, shape[-1] if shape else 1)
    for axis, most in enumerate(_HEAT_MAP):
        edges = np.linspace(0, cells.shape[axis], min(most, cells.shape[axis]) + 1).astype(np.int64)
        cells = np.add.reduceat(cells, edges[:-1], axis, dtype=np.float64) / np.expand_dims(np.diff(edges), 1 - axis)
    return cells.tolist()


def compare_arrays(
    name: str, got: np.ndarray, want: np.ndarray, tolerances: list[Tolerance] | None
) -> Difference | None:
    """Without tolerances, by bits. With them, only floats are ever tolerant."""
    got, want = plain_array(got), plain_array(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        kind = "dtype" if got.dtype != want.dtype else "shape"
        return Difference(name, kind, f"it is {type_of_array(got)}, but {type_of_array(want)} is expected")
    shape, flat_got, flat_want = got.shape, got.reshape(-1), want.reshape(-1)
    if got.dtype.kind == "c":
        got, want = (x.view(x.real.dtype).reshape(*shape, 2) for x in (flat_got, flat_want))
        return compare_arrays(name, got, want, tolerances)
    if got.dtype != object and not np.count_nonzero(flat_got.view(np.uint8) != flat_want.view(np.uint8)):
        return None
    dtype, tolerance = as_dtype(got.dtype), None
    with np.errstate(all="ignore"):
        if dtype.is_float:
            tolerance = None if tolerances is None else _resolve(tolerances, dtype)
            wrong, severity = _float_errors(flat_got, flat_want, tolerance)
            is_nan = np.isnan(flat_got.astype(np.float64)) | np.isnan(flat_want.astype(np.float64))
            distance = ulp_distance(flat_got, flat_want)
        else:
            wrong, is_nan = flat_got != flat_want, np.zeros(got.size, bool)
            a, b = (
                x.astype(np.int64 if dtype.is_signed else np.uint64) if dtype.bits else wrong * n
                for n, x in enumerate((flat_got, flat_want))
            )
            severity = distance = (np.maximum(a, b) - np.minimum(a, b)).view(np.uint64)
    places = np.flatnonzero(wrong)
    if not len(places):
        return None
    worst = int(places[severity[places].argmax()])
    index = [int(i) for i in np.unravel_index(worst, shape)]
    shown, ulps = (_shown(flat_got, worst), _shown(flat_want, worst)), None if is_nan[worst] else int(distance[worst])
    apart = "" if ulps is None or not dtype.bits else f", {ulps} ULP apart" if dtype.is_float else f", {ulps} apart"
    how = f" beyond {tolerance}" if tolerance else ""
    message = (
        f"{len(places)} of {got.size} elements differ{how}; "
        f"the worst is at {format_shape(index)}: got {shown[0]}, expected {shown[1]}{apart}"
    )
    magnitudes = np.where(is_nan[places], 65, np.frexp(distance[places].astype(np.float64))[1].clip(max=64))
    histogram = np.bincount(magnitudes, minlength=66).tolist()
    return Difference(
        name, "values", message, len(places), got.size, index, *shown, ulps, _heat_map(wrong, shape), histogram
    )


def compare_values(name: str, got: Any, want: Any, tolerances: list[Tolerance] | None) -> list[Difference]:
    """For tensors, sequences of them, and optionals."""
    if isinstance(got, np.ndarray) and isinstance(want, np.ndarray):
        difference = compare_arrays(name, got, want, tolerances)
        return [difference] if difference else []
    if isinstance(got, list) and isinstance(want, list) and len(got) == len(want):
        return [
            d
            for i, (ours, theirs) in enumerate(zip(got, want, strict=True))
            for d in compare_values(f"{name}[{i}]", ours, theirs, tolerances)
        ]
    if got is None and want is None:
        return []
    kinds = [
        "empty" if x is None else f"a sequence of {len(x)}" if isinstance(x, list) else "a tensor" for x in (got, want)
    ]
    return [Difference(name, "shape", f"it is {kinds[0]}, but it is expected to be {kinds[1]}")]


def compare_outputs(got: Mapping[str, Any], want: Mapping[str, Any], policy: Policy | None) -> list[Difference]:
    """Each expected output, by its bits if there is no policy."""
    return [
        d
        for name in got
        if name in want
        for d in compare_values(name, got[name], want[name], policy.tolerance(name) if policy else None)
    ]
