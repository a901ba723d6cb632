"""The tolerances that a user sets, which a bundle stores."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from reprokit.errors import InputError

PRECISIONS = ("tf32", "float16", "bfloat16")


@dataclass(frozen=True)
class Tolerance:
    """Floats match if `|got - want| <= atol + rtol * |want|`, or if they are at most `ulps` apart.

    By default the absolute term is measured from the program's rounding noise. `rtol` alone keeps that term, and
    `atol` or `ulps` replaces it. `ulps` alone also turns `rtol` off.
    """

    rtol: float | None = None
    atol: float | None = None
    ulps: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (type(value) in (int, float) and 0 <= value < math.inf):
                raise InputError(f"A tolerance's {name} must be a number that is not negative, not {value!r}.")

    def over(self, base: Tolerance) -> Tolerance:
        if self.ulps is not None and self.rtol is None and self.atol is None:
            return Tolerance(0, 0, self.ulps)
        return replace(base, **{name: value for name, value in vars(self).items() if value is not None})

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:g}" for name, value in vars(self).items() if value) or "no tolerance"


@dataclass(frozen=True)
class Policy:
    """How outputs from, or on, an outside runtime are compared."""

    default: Tolerance = Tolerance()
    outputs: Mapping[str, Tolerance] = field(default_factory=dict)
    precision: str | None = None
    """One of `PRECISIONS`, if the runtime is allowed to round to that in place of the program's own types."""

    def __post_init__(self) -> None:
        if self.precision is not None and self.precision not in PRECISIONS:
            raise InputError(f"The precision {self.precision!r} is not one of: {', '.join(PRECISIONS)}.")

    def tolerance(self, name: str) -> list[Tolerance]:
        return [self.default, self.outputs.get(name, Tolerance())]

    def over(self, base: Policy) -> Policy:
        """A default given here also replaces what `base` says for single outputs."""
        inherited = {name: self.default.over(own) for name, own in base.outputs.items()}
        outputs = inherited | {
            name: own.over(inherited[name]) if name in inherited else own for name, own in self.outputs.items()
        }
        return Policy(self.default.over(base.default), outputs, self.precision or base.precision)
