"""How far each element of an output may lie from its expected value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from reprokit.bundles.policy import Tolerance
from reprokit.ir.types import DType

NOISE_FACTOR = 32
"""An element may be off by this many times its noise. It is large because eight runs give only a rough spread."""
FEW_ULPS = 4
"""What one rounding to a 16-bit float may be off by. There `NOISE_FACTOR` would allow tens of percent."""
EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "tf32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-7}
FIXED_TOLERANCES = {
    "float64": Tolerance(1e-6, 1e-8, 0),
    "float32": Tolerance(1e-4, 1e-5, 0),
    "float16": Tolerance(1e-2, 1e-3, 0),
    "bfloat16": Tolerance(5e-2, 1e-2, 0),
}
"""What fills in the other numbers when a user gives `atol` or `ulps`."""
_FIXED_FOR_SMALLER_FLOATS = Tolerance(0, 0, 1)
_RELATIVE = {"float64": 1e-6, "float32": 1e-4, "float16": 2 * EPSILONS["float16"], "bfloat16": 2 * EPSILONS["bfloat16"]}
# Many runtimes flush subnormals to zero. Hardware that does so leaves those of float16 alone.
_SMALLEST_NORMAL = {"float64": 2.0**-1022, "float32": 2.0**-126, "bfloat16": 2.0**-126, "float16": 2.0**-24}
_CHUNK = 1 << 15
_SAMPLED_ELEMENTS = 4096


def chunks(size: int) -> Iterator[slice]:
    """Working on a chunk at a time keeps temporary arrays small, however large the output is."""
    return (slice(start, start + _CHUNK) for start in range(0, size, _CHUNK))


def sample_of(flat: np.ndarray) -> np.ndarray:
    """A few thousand elements from all over. The stride is odd, so that it does not stay in one column."""
    return flat[:: flat.size // _SAMPLED_ELEMENTS | 1]


def working_type(dtype: np.dtype) -> type[np.floating]:
    """The type in which errors of `dtype` are held."""
    return np.float64 if dtype.itemsize == 8 else np.float32


def tensors_in(outputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Each tensor under the name that reports give it: `y`, or `y[2]` in a sequence."""
    found: dict[str, np.ndarray] = {}
    for name, value in outputs.items():
        if isinstance(value, list):
            found |= tensors_in({f"{name}[{position}]": item for position, item in enumerate(value)})
        elif isinstance(value, np.ndarray):
            found[name] = value
    return found


def size_in_bytes(value: Any) -> int:
    """Of a tensor, or of all in a sequence."""
    return sum(map(size_in_bytes, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)


class Noise(NamedTuple):
    """What rounding can do to the elements of one output, measured by runs with nudged arithmetic."""

    spread: np.ndarray
    """Each element's standard deviation. It is infinite where only the run without nudges gives no finite value."""
    rms_bound: float
    """For the root mean square of error / spread. It is wider if the elements move together."""
    ulp: float
    """The relative size of the coarsest rounding that was nudged, or 0 if none was to a 16-bit float."""
    share: float
    """The mean spread as a share of the mean magnitude."""
    reach: np.ndarray | None = None
    """How far each element moved under much larger nudges, which reach every step that an allowed error reaches."""

    def allowed(self, chunk: slice, magnitude: np.ndarray, is_float: bool) -> np.ndarray:
        spread = self.spread[chunk]
        allowed = NOISE_FACTOR * spread
        # A spread of about one unit comes from a single rounding, whose error is bounded. Only a larger one is a sum
        # of many errors, which has the long tails that the full factor is for.
        if not is_float:
            allowed = np.fmin(allowed, np.fmax(1, FEW_ULPS * spread * spread))
        elif self.ulp:
            unit = self.ulp * magnitude
            allowed = np.fmin(allowed, FEW_ULPS * np.fmax(unit, spread * (spread / unit)))
        return allowed if self.reach is None else np.fmax(allowed, self.reach[chunk])

    def typical(self, chunk: slice) -> np.ndarray:
        spread = self.spread[chunk]
        return spread if self.reach is None else np.fmax(spread, self.reach[chunk] / NOISE_FACTOR)


@dataclass(frozen=True)
class Allowance:
    """An element matches if its error is at most `atol + rtol * |want|` plus its noise, or at most `ulps` ULPs."""

    rtol: float = 0
    atol: float = 0
    ulps: int = 0
    noise: Noise | None = None
    description: str = ""
    rtol_beside_atol: float | None = None
    """The relative term that would apply if the user gave `atol`. None for integers, which take no tolerance."""


def is_measured(tolerances: Sequence[Tolerance]) -> bool:
    """Whether the user has left the absolute term to us."""
    return all(own.atol is None and own.ulps is None for own in tolerances)


def _laid_over(tolerances: Sequence[Tolerance], base: Tolerance) -> Tolerance:
    for tolerance in tolerances:
        base = tolerance.over(base)
    return base


def fixed_allowance(tolerances: Sequence[Tolerance], dtype: DType) -> Allowance:
    if not dtype.is_float:
        return Allowance()
    fixed = _laid_over(tolerances, FIXED_TOLERANCES.get(dtype.name, _FIXED_FOR_SMALLER_FLOATS))
    return Allowance(fixed.rtol or 0, fixed.atol or 0, fixed.ulps or 0, None, str(fixed), fixed.rtol or 0)


def measured_allowance(
    tolerances: Sequence[Tolerance], dtype: DType, noise: Noise | None, precision: str | None = None
) -> Allowance:
    """Without `noise` it is only the relative term, which may be enough to pass."""
    if not dtype.is_float:
        return Allowance(noise=noise, description="what rounding allows" if noise else "")
    default = _RELATIVE.get(dtype.name, 0)
    rtol = _laid_over(tolerances, Tolerance(max(default, 2 * EPSILONS[precision]) if precision else default)).rtol
    floor = _SMALLEST_NORMAL.get(dtype.name, 0)
    return Allowance(rtol or 0, floor, 0, noise, "what rounding allows", fixed_allowance(tolerances, dtype).rtol)


def scaled_allowance(
    tolerances: Sequence[Tolerance], dtype: DType, want: np.ndarray, precision: str | None
) -> Allowance:
    """For a program whose noise cannot be measured: the absolute term follows the size of the output."""
    fixed = fixed_allowance(tolerances, dtype)
    if dtype.name not in FIXED_TOLERANCES:
        return fixed
    rtol = max(fixed.rtol, 8 * EPSILONS[precision]) if precision else fixed.rtol
    atol = max(rtol, _RELATIVE[dtype.name]) * 2 * typical_magnitude(want)
    return replace(fixed, rtol=rtol, atol=atol, description=f"rtol {rtol:g}, atol {atol:.3g}")


def typical_magnitude(array: np.ndarray) -> float:
    """The median of those that are not zero, which a mask's huge values and a Relu's zeros leave as it is."""
    magnitudes = np.abs(sample_of(array.reshape(-1)).astype(np.float64))
    # A causal mask fills half of a tensor, so this takes a point a little below the middle.
    usable = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    return float(np.quantile(usable, 0.4)) if usable.size else 0.0
