"""Comparing outputs that the relative tolerance alone does not pass. Only this needs further runs of the program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from reprokit.backends import executable, own_backend
from reprokit.bundles.policy import PRECISIONS, Policy
from reprokit.errors import ReprokitError, SetupError
from reprokit.judging.allowances import is_measured, tensors_in
from reprokit.judging.bounds import Bounds, Leeway, bounds_within
from reprokit.judging.comparison import differing_tensors
from reprokit.judging.differences import Difference
from reprokit.judging.noise import ALL_RUNS, FIRST_RUNS, VERY_NOISY, Measurement, NoiseMeter
from reprokit.judging.open_results import OpenResults
from reprokit.judging.outputs import Comparison, compare_with_noise, output_of
from reprokit.ops.traits import has_padding
from reprokit.plan.functions import Functions
from reprokit.rewriting.surgery import Example

_OTHER_SEEDS, _OTHER_SEEDS_FOR_FEW_VALUES, _FEW_VALUES = 2, 64, 4096
_LEAST_ROUNDING_SNR_DB, _OUTLIER_SHARE = 10, 1e-3
_PRECISION_MARGINS_DB = (0, 34)
"""How much more accurate than a run that is nudged to its precision a runtime is. Nudges exceed real rounding."""
_RANDOM, _UNSTABLE = "it depends on random numbers", "rounding can change its shape"
_ORDER_DEPENDENT = "it depends on an order that its op leaves open"
Outputs = Mapping[str, Any]


def _is_like_rounding(difference: Difference) -> bool:
    """Small, finite, and not mostly one factor on all elements."""
    snr, cosine = difference.snr_db, difference.cosine
    if snr is None or cosine is None or not difference.passing_atol or snr < _LEAST_ROUNDING_SNR_DB:
        return False
    return difference.size >= 8 and 1 - cosine**2 > 0.25 * 10 ** (-snr / 10)


def _is_far_off(difference: Difference, measured: Measurement) -> bool:
    """Further runs cannot save an output that is wrong all over, unless it has steps or much of it has not moved."""
    noise = measured.noises.get(difference.output)
    if noise is None or measured.has_steps or difference.count <= max(difference.size // 4, 32):
        return False
    return int(np.count_nonzero(noise.spread)) > difference.size - difference.count // 2


def _is_outlier_in_chaos(difference: Difference, sensitivity: float) -> bool:
    """Where rounding decides an output, its errors have no usual distribution, and a few large ones prove nothing."""
    is_few = 0 < difference.count <= difference.size * _OUTLIER_SHARE
    return sensitivity > VERY_NOISY and is_few and difference.passing_atol is not None


class MeasuringJudge:
    """For one program and one input. It measures only what a comparison needs, and keeps that for the next one.

    See `NoiseMeter` for `rounded_inputs`.
    """

    def __init__(
        self, example: Example, seed: int, functions: Mapping[str, Any], rounded_inputs: frozenset[str] = frozenset()
    ) -> None:
        self._example, self._seed, self._functions, self._rounded_inputs = example, seed, functions, rounded_inputs
        self._open = OpenResults(example.program)

    @cached_property
    def _meter(self) -> NoiseMeter | None:
        """None if we cannot run the program."""
        try:
            return NoiseMeter(self._example, self._seed, self._functions, self._open.arranged, self._rounded_inputs)
        except SetupError:
            raise
        except ReprokitError:
            return None

    @staticmethod
    def _may_be_rounding(differences: list[Difference], want: Outputs, policy: Policy) -> bool:
        return any(is_measured(policy.tolerance(output_of(d.output, want))) for d in differences if d.kind != "dtype")

    def _within_rounding(self, got: Outputs, want: Outputs, policy: Policy) -> Comparison:
        result = compare_with_noise(got, want, policy, None)
        if not result.differences:
            return result
        if not self._may_be_rounding(result.differences, want, policy) or (meter := self._meter) is None:
            return compare_with_noise(got, want, policy, {})
        for runs, with_reach in ((FIRST_RUNS, False), (ALL_RUNS, False), (ALL_RUNS, True)):
            measured = meter.measure(policy.precision, runs, with_reach)
            settled = meter.with_close_calls_settled(got, want, policy.precision)
            result = compare_with_noise(settled, want, policy, measured.noises)
            if runs == FIRST_RUNS and any(d.kind == "values" and d.passing_atol is None for d in result.differences):
                got = meter.with_flushes_settled(got, want)
                result = compare_with_noise(got, want, policy, measured.noises)
            if result.is_scaled and runs < ALL_RUNS:
                continue
            is_loose = max(result.sensitivity.values(), default=0) > VERY_NOISY
            if not result.differences and is_loose and runs == ALL_RUNS and not with_reach:
                continue
            is_hopeless = all(_is_far_off(difference, measured) for difference in result.differences)
            if is_hopeless or not self._may_be_rounding(result.differences, want, policy):
                return result
        unstable = {output_of(tensor, self._example.program.outputs) for tensor in measured.unstable}
        for difference in result.differences:
            output, has_noise = output_of(difference.output, want), difference.output in measured.noises
            if output in unstable and (difference.kind == "shape" or (difference.kind == "values" and not has_noise)):
                result.left_out[output] = _UNSTABLE
            elif _is_outlier_in_chaos(difference, result.sensitivity.get(difference.output, 0)):
                result.left_out[output] = "its rounding noise is about as large as its values"
        return result

    @cached_property
    def _padding(self) -> dict[str, np.ndarray]:
        return self._meter.padding() if has_padding(self._example.program) and self._meter else {}

    def with_padding_settled(self, got: Outputs, want: Outputs) -> dict[str, Any]:
        """`got` with the expected value wherever an element is padding, or is computed from padding."""

        def settled(name: str, theirs: Any, expected: Any) -> Any:
            if isinstance(theirs, list) and isinstance(expected, list) and len(theirs) == len(expected):
                return [settled(f"{name}[{i}]", *pair) for i, pair in enumerate(zip(theirs, expected, strict=True))]
            if (mask := self._padding.get(name)) is None:
                return theirs
            is_alike = all(isinstance(x, np.ndarray) and x.shape == mask.shape for x in (theirs, expected))
            return np.where(mask, expected, theirs) if is_alike and theirs.dtype == expected.dtype else theirs

        return {name: settled(name, value, want.get(name)) for name, value in got.items()}

    def _without_padding(self, got: Outputs, want: Outputs, policy: Policy) -> Comparison:
        """For a `got` whose padding is settled. An output that has nothing else counts as left out."""
        result = self._within_rounding(got, want, policy)
        differing = {difference.output for difference in result.differences}
        for tensor, mask in self._padding.items():
            if (output := output_of(tensor, self._example.program.outputs)) in want and tensor not in differing:
                if tensor == output and mask.all():
                    result.left_out[output] = "it depends on padding, which may hold anything"
                else:
                    result.padded.append(tensor)
        return result

    def _random_outputs(self, candidates: set[str]) -> set[str]:
        """Those that change with the seed. Noise that is scaled by zero, as speech models allow, changes nothing."""
        if not candidates:
            return set()
        program, inputs = self._example
        try:
            run = executable(program, own_backend("cpu"), self._seed, Functions(dict(self._functions)))
            first, random = run(inputs), set[str]()
            # A few coin flips can come out the same by chance.
            sizes = [x.size for x in tensors_in({name: first[name] for name in candidates}).values()]
            for number in range(_OTHER_SEEDS_FOR_FEW_VALUES if min(sizes, default=0) < _FEW_VALUES else _OTHER_SEEDS):
                changed = differing_tensors(run(inputs, self._seed ^ (number + 1)), first, None)
                if (random := random | {output_of(tensor, first) for tensor in changed}) >= candidates:
                    break
        except SetupError:
            raise
        except ReprokitError:
            return candidates
        return random & candidates

    def _explaining_precision(self, got: Outputs, want: Outputs, policy: Policy, found: list[Difference]) -> str | None:
        """The precision whose rounding gives errors of this size, and with which the outputs would pass."""
        if policy.precision or not self._may_be_rounding(found, want, policy) or self._meter is None:
            return None
        for precision in PRECISIONS if all(map(_is_like_rounding, found)) else ():
            nudged = self._meter.signal_to_noise(precision)
            margin = min((d.snr_db or 0) - nudged.get(d.output, 1000) for d in found)
            is_of_that_size = _PRECISION_MARGINS_DB[0] <= margin <= _PRECISION_MARGINS_DB[1]
            if (
                is_of_that_size
                and not self._within_rounding(got, want, replace(policy, precision=precision)).differences
            ):
                return precision
        return None

    def compare(self, got: Outputs, want: Outputs, policy: Policy, names_precision: bool = True) -> Comparison:
        got, want = self._open.arranged(got), self._open.arranged(want)
        declared = self._example.program.outputs
        differing = compare_with_noise(got, want, policy, None).differences if self._open.maybe_random else []
        # A random output still has its dtype, and its shape if the program declares that in full.
        candidates = {
            output
            for d in differing
            if (output := output_of(d.output, want)) in self._open.maybe_random
            and (d.kind == "values" or (d.kind == "shape" and not _is_fixed(declared[output])))
        }
        random = self._random_outputs(candidates)
        fixed = {name: value for name, value in want.items() if name not in random}
        result = self._within_rounding(got, fixed, policy)
        if any(difference.output in self._padding for difference in result.differences):
            got = self.with_padding_settled(got, fixed)
            result = self._without_padding(got, fixed, policy)
        result.left_out |= dict.fromkeys(sorted(random), _RANDOM)
        for difference in result.differences:
            if (
                difference.kind == "values"
                and (name := output_of(difference.output, want)) in self._open.order_dependent
            ):
                result.left_out[name] = _ORDER_DEPENDENT
        result.differences = [d for d in result.differences if output_of(d.output, want) not in result.left_out]
        result.sensitivity = {x: s for x, s in result.sensitivity.items() if output_of(x, want) not in result.left_out}
        if result.differences and names_precision:
            result.precision = self._explaining_precision(got, fixed, policy, result.differences)
        return result

    def bounds(self, got: Outputs, want: Outputs, policy: Policy) -> Bounds:
        """As the last stage of `compare` has them. What that excuses for `got` alone is excused for any outputs."""
        got, want, declared = self._open.arranged(got), self._open.arranged(want), self._example.program.outputs
        unordered = [(axis, names) for axis, names in self._open.unordered if names and set(names) <= want.keys()]
        leeway, comparison = Leeway({}, {}, {}, unordered), self.compare(got, want, policy, names_precision=False)
        unfixed = dict.fromkeys(sorted(self._random_outputs(self._open.maybe_random & want.keys())), _RANDOM)
        unfixed |= dict.fromkeys(sorted(self._open.order_dependent & want.keys()), _ORDER_DEPENDENT)
        if any(is_measured(policy.tolerance(name)) for name in want) and (meter := self._meter):
            measured = meter.measure(policy.precision, ALL_RUNS, with_reach=True)
            leeway.noises.update(measured.noises)
            unfixed |= {output_of(tensor, declared): _UNSTABLE for tensor in measured.unstable}
            settled = meter.with_close_calls_settled(meter.with_flushes_settled(got, want), want, policy.precision)
            for name in (name for name in got if settled[name] is not got[name]):
                leeway.free[name] = (settled[name] != got[name]) & (settled[name] == want[name])
        leeway.free.update({name: mask | leeway.free.get(name, False) for name, mask in self._padding.items()})
        wrong = {output_of(difference.output, want) for difference in comparison.differences}
        for name, why in (unfixed | comparison.left_out).items():
            if name in wrong and why != _UNSTABLE:
                # Its dtype or its shape is wrong, which no values excuse.
                leeway.free.update({x: np.ones(own.shape, bool) for x, own in tensors_in({name: want[name]}).items()})
            elif name not in wrong:
                leeway.left_out[name] = why
        return bounds_within(want, policy, leeway)


def _is_fixed(declared: Any) -> bool:
    shape = getattr(declared, "shape", None)
    return shape is not None and all(isinstance(extent, int) for extent in shape)
