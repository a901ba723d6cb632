"""Comparing outputs: by their bits, or within an allowance."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from reprokit.bundles.policy import Policy
from reprokit.ir.tensors import plain_array
from reprokit.ir.types import as_dtype, format_shape, type_of_array
from reprokit.ir.values import is_map
from reprokit.judging.allowances import Allowance, chunks, fixed_allowance, tensors_in, working_type
from reprokit.judging.differences import Difference, Errors, Summary

Allowances = Callable[[str, str, np.ndarray], Allowance]
"""From an output's name, the name of one of its tensors, and the expected values of that tensor."""
_MAP_PARTS = {0: "among the maps' keys, ", 1: "among the maps' values, in the order of their keys, "}


def ulp_distance(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """How many steps of the dtype lie between two floats. The two zeros are none apart."""
    dtype = as_dtype(got.dtype)
    has_sign = bool(np.array(-1.0).astype(got.dtype) < 0)
    sign = 1 << dtype.bits - 1 if has_sign else 0

    def ordinal(array: np.ndarray) -> np.ndarray:
        bits = array.view(f"u{dtype.itemsize}").astype(np.uint64)
        return np.where(bits & sign, (1 << 63) - (bits ^ sign), (1 << 63) + bits)

    first, second = ordinal(got), ordinal(want)
    return np.maximum(first, second) - np.minimum(first, second)


def absolute_error(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Of floats, integers or bools. Integers are subtracted exactly, so that large neighbours still differ."""
    dtype, working = as_dtype(want.dtype), working_type(want.dtype)
    if dtype.is_float:
        return np.abs(got.astype(working, copy=False) - want.astype(working, copy=False))
    first, second = (side.astype(np.int64 if dtype.is_signed else np.uint64) for side in (got, want))
    return (np.maximum(first, second) - np.minimum(first, second)).view(np.uint64).astype(np.float64)


class _Comparison:
    """Of two arrays of one shape and one numeric dtype. With no allowance, their bits must match."""

    def __init__(self, got: np.ndarray, want: np.ndarray, allowance: Allowance | None) -> None:
        self._got, self._want, self._allowance = got.reshape(-1), want.reshape(-1), allowance
        self._is_float, self._working = as_dtype(want.dtype).is_float, working_type(want.dtype)
        self._squares = 0.0
        self.is_in_ulps = allowance is None or not (allowance.rtol or allowance.atol or allowance.noise)

    def errors(self, chunk: slice, is_final: bool = True) -> Errors | None:
        """Unless `is_final`, None if every element matches. Also adds the chunk to the root mean square."""
        raw_got, raw_want, allowance = self._got[chunk], self._want[chunk], self._allowance
        got, want = raw_got.astype(self._working, copy=False), raw_want.astype(self._working, copy=False)
        absolute = absolute_error(got, want) if self._is_float else absolute_error(raw_got, raw_want)
        if allowance is None:
            is_wrong = raw_got.view(f"u{raw_got.itemsize}") != raw_want.view(f"u{raw_want.itemsize}")
        else:
            allowed = self._allowed(chunk, absolute, np.abs(want), allowance, is_counted=not is_final)
            # Written as a difference, so that an infinite error is not within an infinite allowance.
            is_wrong = ~(allowed - absolute >= 0)
            if is_wrong.any() and self._is_float:
                is_wrong &= ~self._is_excused(chunk, got, want, allowance)
        if not (is_final or is_wrong.any()):
            return None
        if not self.is_in_ulps:
            return Errors(got, want, absolute, is_wrong, absolute / allowed)
        distance = ulp_distance(raw_got, raw_want) if self._is_float else absolute
        return Errors(got, want, absolute, is_wrong, np.where(np.isnan(got) | np.isnan(want), np.inf, distance))

    def _allowed(
        self, chunk: slice, absolute: np.ndarray, magnitude: np.ndarray, allowance: Allowance, is_counted: bool
    ) -> np.ndarray:
        allowed = allowance.rtol * magnitude + allowance.atol
        if (noise := allowance.noise) is None:
            return allowed
        if is_counted:
            # fmax turns the NaN of 0 / 0, and of elements that are not finite, into 0.
            excess = np.fmax((absolute - allowed) / noise.typical(chunk), 0)
            self._squares += float(np.square(excess[np.isfinite(excess)], dtype=np.float64).sum())
        return allowed + noise.allowed(chunk, magnitude, self._is_float)

    def _is_excused(self, chunk: slice, got: np.ndarray, want: np.ndarray, allowance: Allowance) -> np.ndarray:
        is_excused = (got == want) | (np.isnan(got) & np.isnan(want))
        if allowance.ulps:
            is_near = ulp_distance(self._got[chunk], self._want[chunk]) <= allowance.ulps
            is_excused |= is_near & np.isfinite(got) & np.isfinite(want)
        if allowance.noise is not None:
            # Our own NaN or infinity came from rounding, as in the square root of a sum that cancels to below zero.
            is_excused |= np.isfinite(got) & ~np.isfinite(want) & np.isinf(allowance.noise.spread[chunk])
        return is_excused

    def has_wrong_element(self) -> bool:
        return any(self.errors(chunk, is_final=False) for chunk in chunks(self._want.size))

    def rms_excess(self) -> float:
        """Above 1, the errors are too broad to be rounding. Valid once `has_wrong_element` has said no."""
        noise = self._allowance and self._allowance.noise
        return math.sqrt(self._squares / self._want.size) / noise.rms_bound if noise else 0.0


def _have_same_bits(got: np.ndarray, want: np.ndarray) -> bool:
    first, second = (side.reshape(-1).view(f"u{side.itemsize}") for side in (got, want))
    return all(np.array_equal(first[chunk], second[chunk]) for chunk in chunks(first.size))


def _compare_strings(name: str, got: np.ndarray, want: np.ndarray) -> Difference | None:
    places = np.argwhere(got != want)
    if not len(places):
        return None
    index = places[0].tolist()
    theirs, ours = (repr(side[tuple(index)].decode(errors="surrogateescape")) for side in (got, want))
    first = f"the first is at {format_shape(index)}: got {theirs}, expected {ours}"
    message = f"{len(places)} of {got.size} elements differ; {first}"
    return Difference(name, "values", message, len(places), got.size, index, theirs, ours)


def _compare_arrays(
    name: str,
    got: np.ndarray,
    want: np.ndarray,
    allowance_for: Callable[[np.ndarray], Allowance] | None,
    is_brief: bool,
) -> Difference | None:
    """By their bits, unless there is a function that gives the allowance for the expected values."""
    got, want = plain_array(got), plain_array(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        kind = "dtype" if got.dtype != want.dtype else "shape"
        return Difference(name, kind, f"it is {type_of_array(got)}, but {type_of_array(want)} is expected")
    if got.dtype == object:
        return _compare_strings(name, got, want)
    if got.dtype.kind == "c":
        got, want = (x.reshape(-1).view(x.real.dtype).reshape(*x.shape, 2) for x in (got, want))
    if _have_same_bits(got, want):
        return None
    allowance = allowance_for(want) if allowance_for else None
    with np.errstate(all="ignore"):
        comparison = _Comparison(got, want, allowance)
        rms_excess = None if comparison.has_wrong_element() else comparison.rms_excess()
        if rms_excess is not None and rms_excess <= 1:
            return None
        if is_brief:
            return Difference(name, "values", "")
        summary = Summary(got, want, allowance.rtol_beside_atol if allowance else None)
        for chunk in chunks(want.size):
            errors = comparison.errors(chunk)
            assert errors is not None
            summary.add(chunk.start, errors)
        return summary.difference(name, allowance.description if allowance else "", comparison.is_in_ulps, rms_excess)


def _compare_values(
    output: str, name: str, got: Any, want: Any, allowances: Allowances | None, is_brief: bool
) -> list[Difference]:
    """For tensors, sequences of them, and optionals."""
    if isinstance(got, np.ndarray) and isinstance(want, np.ndarray):
        difference = _compare_arrays(name, got, want, allowances and partial(allowances, output, name), is_brief)
        return [difference] if difference else []
    if isinstance(got, list) and isinstance(want, list) and len(got) == len(want):
        roles = _MAP_PARTS if is_map(want) else {}
        return [
            replace(difference, message=roles[position] + difference.message) if roles else difference
            for position, pair in enumerate(zip(got, want, strict=True))
            for difference in _compare_values(output, f"{name}[{position}]", pair[0], pair[1], allowances, is_brief)
        ]
    if got is None and want is None:
        return []
    kinds = [
        "empty" if x is None else f"a sequence of {len(x)}" if isinstance(x, list) else "a tensor" for x in (got, want)
    ]
    return [Difference(name, "shape", f"it is {kinds[0]}, but it is expected to be {kinds[1]}")]


def compare_within(
    got: Mapping[str, Any], want: Mapping[str, Any], allowances: Allowances | None, is_brief: bool = False
) -> list[Difference]:
    """Each expected output, by its bits if there are no allowances. `is_brief` leaves out the figures."""
    return [
        difference
        for name in got
        if name in want
        for difference in _compare_values(name, name, got[name], want[name], allowances, is_brief)
    ]


def differing_tensors(got: Mapping[str, Any], want: Mapping[str, Any], allowances: Allowances | None) -> list[str]:
    return [difference.output for difference in compare_within(got, want, allowances, is_brief=True)]


def largest_share(got: Mapping[str, Any], want: Mapping[str, Any], allowances: Allowances) -> float:
    """The largest error of a float as a share of its allowance, whether or not it is within that."""
    largest, theirs = 0.0, tensors_in({name: got[name] for name in want if name in got})
    for output, value in want.items():
        for name, ours in tensors_in({output: value}).items():
            if name in theirs and type_of_array(theirs[name]) is type_of_array(ours) and as_dtype(ours.dtype).is_float:
                comparison = _Comparison(theirs[name], ours, allowances(output, name, ours))
                with np.errstate(all="ignore"):
                    for errors in filter(None, map(comparison.errors, chunks(ours.size))):
                        largest = float(np.fmax.reduce(errors.severity, initial=largest))
    return largest


def compare_outputs(got: Mapping[str, Any], want: Mapping[str, Any], policy: Policy | None) -> list[Difference]:
    """By bits, or within a policy's fixed tolerances. A verdict on a runtime comes from a `Judge`, not from this."""
    if policy is None:
        return compare_within(got, want, None)
    return compare_within(got, want, lambda output, _, x: fixed_allowance(policy.tolerance(output), as_dtype(x.dtype)))
