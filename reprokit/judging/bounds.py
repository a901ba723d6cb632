"""A verdict's allowance as plain arrays, for a script that must judge outputs without reprokit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from reprokit.bundles.policy import Policy
from reprokit.ir.types import as_dtype
from reprokit.judging.allowances import Allowance, Noise, tensors_in, working_type
from reprokit.judging.outputs import BLIND, measured_or_scaled, sensitivity_of


class Leeway(NamedTuple):
    """What a program leaves open in its outputs on one input."""

    noises: dict[str, Noise]
    free: dict[str, np.ndarray]
    """For some tensors, the elements that may hold anything."""
    left_out: dict[str, str]
    unordered: list[tuple[int, list[str]]]


class Bound(NamedTuple):
    """Of one tensor."""

    allowed: np.ndarray
    """An element is right if it is the expected one, or less than this far from it. Infinite if any value is right."""
    noise: np.ndarray | None
    """`[floor, scale]`. The root mean square of `max(error - floor, 0) / scale` may be at most 1."""
    sensitivity: float


@dataclass
class Bounds:
    expected: dict[str, Any] = field(default_factory=dict)
    """The outputs that can be compared, with those of open order sorted."""
    tensors: dict[str, Bound] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """The other outputs, each with the reason."""
    unordered: list[tuple[int, list[str]]] = field(default_factory=list)
    """The outputs that are sorted together along an axis before they are compared."""

    def can_fail(self) -> bool:
        return any(own.sensitivity <= BLIND and not np.isinf(own.allowed).all() for own in self.tensors.values()) or (
            any(not getattr(value, "size", 0) for value in self.expected.values())
        )


def _allowed(want: np.ndarray, allowance: Allowance) -> tuple[np.ndarray, np.ndarray | None]:
    is_float, working = as_dtype(want.dtype).is_float, working_type(want.dtype)
    magnitude = np.abs(want.astype(working)).reshape(-1)
    allowed = floor = allowance.rtol * magnitude + allowance.atol
    if noise := allowance.noise:
        allowed = floor + noise.allowed(slice(None), magnitude, is_float)
    if allowance.ulps:
        allowed = np.fmax(allowed, allowance.ulps * np.spacing(np.abs(want)).astype(working).reshape(-1))
    if not is_float:
        # Large integers that differ may be equal as floats, so where none may differ the bound stays zero.
        allowed = np.where(allowed >= 1, np.floor(allowed) + 0.5, 0)
    else:
        allowed = np.where(allowed > 0, np.nextafter(allowed, np.inf), 0)
        allowed[~np.isfinite(magnitude)] = 0
        if noise:
            allowed[np.isinf(noise.spread)] = np.inf
    scale = noise.typical(slice(None)) * noise.rms_bound if noise else None
    whole = np.stack([floor, scale]).reshape(2, *want.shape) if scale is not None and scale.any() else None
    return allowed.astype(working).reshape(want.shape), whole


def _bound(want: np.ndarray, policy: Policy, output: str, tensor: str, leeway: Leeway) -> Bound:
    whole, sensitivity = None, 0.0
    if want.dtype.hasobject:
        allowed = np.zeros(want.shape, np.float32)
    elif want.dtype.kind == "c":
        allowed = np.hypot(*(_bound(x, policy, output, "", leeway).allowed for x in (want.real, want.imag)))
    else:
        allowance = measured_or_scaled(policy, leeway.noises, output, tensor, want)
        (allowed, whole), sensitivity = _allowed(want, allowance), sensitivity_of(allowance, want)
    if (free := leeway.free.get(tensor)) is not None and free.shape == want.shape:
        allowed = np.where(free, np.inf, allowed)
        whole = None if whole is None else np.where(free, np.inf, whole)
    return Bound(np.asarray(allowed), whole, sensitivity)


def bounds_within(want: Mapping[str, Any], policy: Policy, leeway: Leeway) -> Bounds:
    expected = {name: value for name, value in want.items() if name not in leeway.left_out}
    with np.errstate(all="ignore"):
        tensors = {
            tensor: _bound(values, policy, output, tensor, leeway)
            for output, value in expected.items()
            for tensor, values in tensors_in({output: value}).items()
        }
    return Bounds(expected, tensors, leeway.left_out, leeway.unordered)
