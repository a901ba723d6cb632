"""Measuring how far rounding can move each element of a program's outputs on one input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from reprokit.errors import ReprokitError
from reprokit.ir.types import as_dtype
from reprokit.judging.allowances import EPSILONS, NOISE_FACTOR, Noise, chunks, sample_of, tensors_in, working_type
from reprokit.judging.comparison import absolute_error, compare_within, differing_tensors
from reprokit.judging.engines import NO_LIMIT, NO_NUDGES, NudgingBackend
from reprokit.judging.nudges import Controls
from reprokit.plan.executable import Executable
from reprokit.plan.functions import Functions
from reprokit.progress import report_progress
from reprokit.rewriting.surgery import Example

FIRST_RUNS, ALL_RUNS, _REACH_PAIRS = 3, 8, 4
"""Most verdicts are clear after the first runs."""
_REACH_AMPLITUDE, _REACH_HALF_AMPLITUDE, _REACH_MARGIN = 24, 3, 1.25
_LEAST_RMS_BOUND, _FIRST_RMS_BOUND = 4, 2.0
_DEVIATION_PER_MEAN_ERROR = math.sqrt(math.pi / 2)
_FIRST_ROUND_LIMIT = 1024
_JUMPING_SHARE = 0.01
_FILLED_RUNS = 4
VERY_NOISY = 0.25
"""Where a relative error of this size would pass, further runs are worth it to tighten the bound."""
Outputs = dict[str, Any]


class Measurement(NamedTuple):
    noises: dict[str, Noise]
    """By the name of each tensor among the outputs. One is missing if too few nudged runs gave a value for it."""
    unstable: frozenset[str]
    """The tensors whose shape changed in a nudged run."""
    has_steps: bool


def _seed_of(run: int) -> int:
    return (run + 1) * 0x9E3779B9 & 0xFFFFFFFF


def _numeric(outputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: x for name, x in tensors_in(outputs).items() if x.dtype.kind not in "Oc"}


def _holds_strings(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def _rms_bound(deviations: list[np.ndarray]) -> float:
    """Where elements move together, the size of a whole run's error varies as much as that of one element."""
    table = np.stack(deviations).astype(np.float64)
    means = table.mean(axis=0)
    sizes = np.sqrt(np.square(table[:, means > 0] / means[means > 0]).sum(axis=1))
    variation = math.sqrt(2) * sizes.std(ddof=1) / sizes.mean() if sizes.any() else 1
    # Rounded, so that the order in which NumPy adds cannot change a verdict.
    return round(float(_LEAST_RMS_BOUND + (NOISE_FACTOR - _LEAST_RMS_BOUND) * min(variation, 1)), 2)


def _deviation(sample: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """A run that turns to NaN or overflows widens nothing."""
    error = absolute_error(sample, baseline)
    error[~np.isfinite(error)] = 0
    return error


class _Spread:
    """Averages the deviations of one output. Their mean size, unlike their variance, cannot overflow or underflow."""

    def __init__(self, baseline: np.ndarray) -> None:
        self._baseline = baseline.reshape(-1)
        self._spread = np.zeros(baseline.size, working_type(baseline.dtype))
        self._sampled: list[np.ndarray] = []

    def add(self, sample: np.ndarray) -> None:
        flat, earlier = sample.reshape(-1), len(self._sampled)
        for chunk in chunks(flat.size):
            spread = self._spread[chunk]
            spread *= earlier / (earlier + 1)
            spread += _deviation(flat[chunk], self._baseline[chunk]) * (_DEVIATION_PER_MEAN_ERROR / (earlier + 1))
            _mark_accidents(spread, flat[chunk], self._baseline[chunk])
        self._sampled.append(_deviation(sample_of(flat), sample_of(self._baseline)))

    def noise(self, ulp: float, is_final: bool) -> Noise | None:
        if len(self._sampled) < FIRST_RUNS:
            return None
        magnitudes, spreads = np.abs(sample_of(self._baseline).astype(np.float64)), sample_of(self._spread)
        is_finite = np.isfinite(magnitudes) & np.isfinite(spreads)
        signal, noise = magnitudes[is_finite].sum(), spreads[is_finite].sum(dtype=np.float64)
        share = float(noise / signal) if signal else math.inf if noise else 0.0
        # A few runs cannot tell whether the elements move together, so they pass only what is well within.
        return Noise(self._spread, _rms_bound(self._sampled) if is_final else _FIRST_RMS_BOUND, ulp, share)


def _mark_accidents(spread: np.ndarray, sample: np.ndarray, baseline: np.ndarray) -> None:
    if as_dtype(baseline.dtype).is_float and not (is_finite := np.isfinite(baseline)).all():
        spread[~is_finite & np.isfinite(sample)] = np.inf


@dataclass
class _Series:
    """The runs so far at one precision."""

    spreads: dict[str, _Spread]
    runs: int = 0
    unstable: set[str] = field(default_factory=set)
    with_reach: dict[str, Noise] | None = None


class NoiseMeter:
    """`arrange` brings outputs into the order in which they are compared.

    `rounded_inputs` names the 16-bit inputs that a runtime may have held more precisely than it showed them.
    """

    def __init__(
        self,
        example: Example,
        seed: int,
        functions: Mapping[str, Any],
        arrange: Callable[[Outputs], Outputs],
        rounded_inputs: frozenset[str] = frozenset(),
    ) -> None:
        self._inputs, self._arrange, self._rounded_inputs = example.inputs, arrange, rounded_inputs
        self._backend = NudgingBackend()
        self._run = Executable(example.program, self._backend, seed, Functions(dict(functions)))
        exact = self._outputs(NO_NUDGES, self._inputs)
        self._baseline = _numeric(exact)
        self._strings = {name: x for name, x in exact.items() if _holds_strings(x)}
        self._nudged_strings: dict[tuple[str, str | None], list[np.ndarray]] = {}
        self._series: dict[str | None, _Series] = {}
        self._backend.most_calls = 4 * self._backend.calls + _FIRST_ROUND_LIMIT
        self._most_rounds = self._enough_rounds(exact) if self._backend.facts.has_open_loops else NO_LIMIT

    def _outputs(self, controls: Controls, inputs: Mapping[str, Any], most_rounds: int = NO_LIMIT) -> Outputs:
        self._backend.controls, self._backend.most_rounds, self._backend.calls = controls, most_rounds, 0
        return self._arrange(self._run(inputs))

    def _attempt(self, controls: Controls, inputs: Mapping[str, Any], most_rounds: int) -> Outputs | None:
        try:
            return self._outputs(controls, inputs, most_rounds)
        except ReprokitError:
            return None

    def _enough_rounds(self, exact: Outputs) -> int:
        """A limit on the rounds of each loop that the program stays well below. It is a count, not a time, so that
        the verdict is the same on every machine."""
        limit = _FIRST_ROUND_LIMIT
        while (limited := self._attempt(NO_NUDGES, self._inputs, limit)) is None or differing_tensors(
            limited, exact, None
        ):
            if (limit := limit * 8) > NO_LIMIT // 64:
                break
        return 4 * limit

    def _nudged_inputs(self, seed: int, amplitude: float, precision: str | None) -> Mapping[str, Any]:
        nudged, bits = dict(self._inputs), np.random.PCG64(seed)
        for name, x in self._inputs.items():
            own = x.dtype.name if isinstance(x, np.ndarray) else ""
            rounding = own if name in self._rounded_inputs else None
            if precision in ("float16", "bfloat16") and own in ("float32", "float64"):
                rounding = precision
            if rounding:
                signs = bits.random_raw(x.size // 8 + 1).view(np.int8)[: x.size].reshape(x.shape)
                moved = (x * (1 + signs * np.float32(amplitude * EPSILONS[rounding] / 128))).astype(x.dtype)
                nudged[name] = np.where(np.isfinite(moved), moved, x)
        return nudged

    def _sample(self, run: int, amplitude: float, half_amplitude: float, precision: str | None) -> Outputs | None:
        error = half_amplitude * EPSILONS[precision] if precision else 0
        seed = _seed_of(run)
        controls = Controls(seed, amplitude, half_amplitude, 0 if precision == "tf32" else error, 1.5 * error, run % 2)
        inputs = self._nudged_inputs(seed, half_amplitude, precision)
        outputs = self._attempt(controls, inputs, self._most_rounds)
        if outputs is not None and self._most_rounds != NO_LIMIT:
            # A loop that was cut off shows in results that depend on the limit.
            longer = self._attempt(controls, inputs, self._most_rounds + 1)
            outputs = None if longer is None or differing_tensors(longer, outputs, None) else outputs
        for name, exact in self._strings.items() if outputs else ():
            if _holds_strings(own := outputs[name]) and own.shape == exact.shape and (own != exact).any():  # type: ignore[index]
                self._nudged_strings.setdefault((name, precision), []).append(own)
        return outputs

    def with_close_calls_settled(
        self, got: Mapping[str, Any], want: Mapping[str, Any], precision: str | None
    ) -> Outputs:
        """`got` with the expected string wherever our runs so far gave both, as for the label of a near tie."""
        settled = dict(got)
        for name, exact in self._strings.items():
            sides: list[Any] = [got.get(name), want.get(name)]
            if all(_holds_strings(side) and side.shape == exact.shape for side in sides):
                seen = np.stack([exact, *self._nudged_strings.get((name, precision), ())])
                is_close = (seen == got[name]).any(axis=0) & (seen == want[name]).any(axis=0)
                settled[name] = np.where(is_close, want[name], got[name])
        return settled

    def with_flushes_settled(self, got: Mapping[str, Any], want: Mapping[str, Any]) -> Outputs:
        """`got` with the expected value wherever flushing subnormals alone gives its NaN or infinity, as in 0 / 0."""
        settled, outputs = dict(got), self._attempt(NO_NUDGES._replace(flushes=1), self._inputs, self._most_rounds)
        for name, flushed in self._comparable(outputs, set()):
            sides: list[Any] = [got.get(name), want.get(name)]
            is_alike = all(
                isinstance(x, np.ndarray) and (x.dtype, x.shape) == (flushed.dtype, flushed.shape) for x in sides
            )
            if is_alike and as_dtype(flushed.dtype).is_float:
                is_same = (np.isnan(got[name]) & np.isnan(flushed)) | (np.isinf(flushed) & (got[name] == flushed))
                settled[name] = np.where(is_same & np.isfinite(self._baseline[name]), want[name], got[name])
        return settled

    def padding(self) -> dict[str, np.ndarray]:
        """For each tensor with elements that are padding or follow from it: which. They change when it does."""
        masks: dict[str, np.ndarray] = {}
        for run in range(_FILLED_RUNS):
            controls = NO_NUDGES._replace(seed=_seed_of(run), fills=1)
            for name, filled in self._comparable(self._attempt(controls, self._inputs, self._most_rounds), set()):
                baseline = self._baseline[name]
                if (has_changed := (filled != baseline) & (baseline == baseline)).any():
                    masks[name] = masks.get(name, False) | has_changed
        return masks

    def _comparable(self, outputs: Outputs | None, unstable: set[str]) -> Iterator[tuple[str, np.ndarray]]:
        """The tensors that kept their shape. The names of the others are added to `unstable`."""
        tensors = {} if outputs is None else _numeric(outputs)
        for name, baseline in self._baseline.items() if outputs is not None else ():
            if name in tensors and tensors[name].shape == baseline.shape:
                yield name, tensors[name]
            else:
                unstable.add(name)

    def measure(self, precision: str | None, runs: int, with_reach: bool = False) -> Measurement:
        """With at least `runs` runs. Those of earlier calls count, and their measurements are no longer valid."""
        if precision not in self._series:
            self._series[precision] = _Series({name: _Spread(exact) for name, exact in self._baseline.items()})
        series, facts = self._series[precision], self._backend.facts
        with np.errstate(all="ignore"):
            for run in range(series.runs, runs):
                report_progress("Measuring rounding noise", run, runs)
                for name, sample in self._comparable(self._sample(run, 1, 1, precision), series.unstable):
                    series.spreads[name].add(sample)
                series.runs += 1
            roundings = [precision, *(self._inputs[name].dtype.name for name in self._rounded_inputs)]
            ulp = max([facts.ulp, *(EPSILONS[name] for name in roundings if name)])
            is_final = series.runs >= ALL_RUNS
            noises = {name: noise for name, own in series.spreads.items() if (noise := own.noise(ulp, is_final))}
            if with_reach:
                noises = series.with_reach = series.with_reach or self._with_reach(noises, precision, series.unstable)
        return Measurement(noises, frozenset(series.unstable), facts.has_steps)

    def _with_reach(self, noises: dict[str, Noise], precision: str | None, unstable: set[str]) -> dict[str, Noise]:
        """What steps can do. An element next to a step, or one that a Relu holds at zero, may not have moved in any
        ordinary run. Nudges as large as the allowance, each given with both signs, push it over."""
        reaches = {name: np.zeros_like(noise.spread) for name, noise in noises.items()}
        for pair, sign in itertools.product(range(_REACH_PAIRS), (1, -1)):
            outputs = self._sample(ALL_RUNS + pair, sign * _REACH_AMPLITUDE, sign * _REACH_HALF_AMPLITUDE, precision)
            for name, sample in self._comparable(outputs, unstable):
                flat, baseline = sample.reshape(-1), self._baseline[name].reshape(-1)
                for chunk in chunks(flat.size if name in reaches else 0):
                    reach = reaches[name][chunk]
                    np.maximum(reach, _REACH_MARGIN * _deviation(flat[chunk], baseline[chunk]), out=reach)
                    _mark_accidents(noises[name].spread[chunk], flat[chunk], baseline[chunk])
        bounds = {name: _saturated_bound(noise, reaches[name]) for name, noise in noises.items()}
        if self._backend.facts.chained_quantizers > 1:
            for reach in reaches.values():
                _share_jumps(reach)
        return {name: noise._replace(reach=reaches[name], rms_bound=bounds[name]) for name, noise in noises.items()}

    def signal_to_noise(self, precision: str) -> dict[str, float]:
        """From one run: the SNR in decibels that rounding to `precision` leaves each output with."""
        with np.errstate(all="ignore"):
            samples = dict(self._comparable(self._sample(0, 1, 1, precision), set()))
        return {d.output: d.snr_db for d in compare_within(samples, self._baseline, None) if d.snr_db is not None}


def _saturated_bound(noise: Noise, reach: np.ndarray) -> float:
    """Behind many quantizers, far larger nudges move an output little further. Rounding cannot exceed what they do."""
    spread, furthest = (sample_of(x).astype(np.float64) for x in (noise.spread, reach))
    has_moved = np.isfinite(spread) & (spread > 0)
    growth = float(furthest[has_moved].sum() / spread[has_moved].sum()) if has_moved.any() else 0
    is_saturated = noise.share * noise.rms_bound > VERY_NOISY and growth > 1
    return min(noise.rms_bound, round(max(1.5 * growth, _LEAST_RMS_BOUND), 2)) if is_saturated else noise.rms_bound


def _share_jumps(reach: np.ndarray) -> None:
    """Behind several quantizers, which elements jump is chance. One that did not in our runs still may."""
    if reach.size:
        jump = np.quantile(sample_of(reach), 1 - _JUMPING_SHARE, method="higher")
        np.maximum(reach, jump, out=reach)
