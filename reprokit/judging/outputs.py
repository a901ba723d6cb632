"""Holding a program's outputs on one input to expected values, within what rounding allows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reprokit.bundles.policy import Policy
from reprokit.ir.types import as_dtype
from reprokit.judging import allowances
from reprokit.judging.allowances import Allowance, Noise, tensors_in
from reprokit.judging.comparison import Allowances, compare_within
from reprokit.judging.differences import Difference

BLIND = 0.5
"""An output in which a relative error of this size would pass says nothing."""
_NOISY_SHARE = 2.5e-4
"""Above this, an error of a thousandth could hide in an output's noise."""


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)
    sensitivity: dict[str, float] = field(default_factory=dict)
    """For each tensor that was compared, about how large a relative error would have been caught."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The outputs whose values could not be compared, each with the reason."""
    padded: list[str] = field(default_factory=list)
    """The outputs that were compared without their padding."""
    is_noisy: bool = False
    """Whether a wrong op could hide in the noise of the outputs."""
    is_scaled: bool = False
    """Whether there was no noise to go by, so that an allowance followed the size of its output."""
    precision: str | None = None
    """A lower precision with which the outputs would pass."""


def output_of(tensor: str, outputs: Mapping[str, Any]) -> str:
    """`y` for `y[2]`."""
    while tensor not in outputs:
        tensor = tensor.rpartition("[")[0]
    return tensor


def sensitivity_of(allowance: Allowance, want: np.ndarray) -> float:
    noise, is_subnormal = allowance.noise, allowance.atol < 1e-30
    absolute = 0 if is_subnormal else allowance.atol / (allowances.typical_magnitude(want) or math.inf)
    ulps = allowance.ulps * allowances.EPSILONS.get(want.dtype.name, 0.25)
    return float(max(allowance.rtol + absolute + (noise.rms_bound * noise.share if noise else 0), ulps))


def scaled(policy: Policy) -> Allowances:
    """Allowances that need no run: the user's, or else ones that follow the size of each output."""

    def allowance_for(output: str, tensor: str, want: np.ndarray) -> Allowance:
        tolerances, dtype = policy.tolerance(output), as_dtype(want.dtype)
        if allowances.is_measured(tolerances):
            return allowances.scaled_allowance(tolerances, dtype, want, policy.precision)
        return allowances.fixed_allowance(tolerances, dtype)

    return allowance_for


def measured_or_scaled(
    policy: Policy, noises: Mapping[str, Noise], output: str, tensor: str, want: np.ndarray
) -> Allowance:
    """A tensor that is missing from `noises` gets an allowance that is scaled to its own size."""
    tolerances, noise = policy.tolerance(output), noises.get(tensor)
    if allowances.is_measured(tolerances) and noise is not None and noise.spread.size == want.size:
        return allowances.measured_allowance(tolerances, as_dtype(want.dtype), noise, policy.precision)
    return scaled(policy)(output, tensor, want)


def compare_with_noise(
    got: Mapping[str, Any], want: Mapping[str, Any], policy: Policy, noises: Mapping[str, Noise] | None
) -> Comparison:
    """With `noises` None, only the relative term applies, and the differences have no figures."""
    result = Comparison()

    def allowance_for(output: str, tensor: str, values: np.ndarray) -> Allowance:
        tolerances, dtype = policy.tolerance(output), as_dtype(values.dtype)
        if not allowances.is_measured(tolerances):
            return allowances.fixed_allowance(tolerances, dtype)
        if noises is None:
            return allowances.measured_allowance(tolerances, dtype, None, policy.precision)
        allowance = measured_or_scaled(policy, noises, output, tensor, values)
        if allowance.noise is None:
            result.is_scaled |= dtype.is_float
        else:
            result.is_noisy |= allowance.noise.share > (_NOISY_SHARE if dtype.is_float else 0)
        return allowance

    result.differences = compare_within(got, want, allowance_for, is_brief=noises is None)
    for output, value in want.items():
        for tensor, values in tensors_in({output: value}).items():
            is_real = values.dtype.kind not in "Oc"
            result.sensitivity[tensor] = sensitivity_of(allowance_for(output, tensor, values), values) if is_real else 0
    return result
