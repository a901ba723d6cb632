"""The values that pass from one segment of a run to the next, and how long each is needed."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from reprokit.ir.graph import Op, Region, Value
from reprokit.loops import Constant, Tensor
from reprokit.loops.expressions import canonical
from reprokit.loops.tensors import Computed, Step, ancestors
from reprokit.plan.functions import HostCalls
from reprokit.plan.guarded_plan import Recorder
from reprokit.plan.variation import Variation

RunValue = Any
"""What an IR value holds between segments: an array, a `Constant` if it is the same in every run, a list, or None."""


def is_small(tensor: Tensor, known: Container[Step]) -> bool:
    """Whether NumPy evaluates it, given the `known` tensors, faster than a backend would plan it."""
    steps = ancestors([tensor], known)
    return all(isinstance(step, Constant) or (isinstance(step, Computed) and step.size <= 1024) for step in steps)


class Liveness:
    """A region, and the position of each value's last use in it."""

    def __init__(self, region: Region) -> None:
        self.region = region

    @cached_property
    def captures(self) -> list[Value]:
        return Op("", (), (), regions=(self.region,)).captures()

    @cached_property
    def uses(self) -> list[tuple[Any, ...]]:
        """The values that each op reads, in its regions too."""
        return [(*op.operands, *(op.captures() if op.regions else ())) for op in self.region.ops]

    @cached_property
    def last_use(self) -> dict[Any, int]:
        uses = [*self.uses, self.region.results]
        return {value: position for position, used in enumerate(uses) for value in used if value is not None}

    def live(self, values: Mapping[Any, Any], position: int) -> dict[Any, Any]:
        """Those of `values` that are used at `position` or later."""
        return {value: data for value, data in values.items() if self.last_use.get(value, -1) >= position}


@dataclass
class RunState:
    """What one run carries through all its segments, beside the values."""

    random_key: np.ndarray
    host_calls: HostCalls
    recorder: Recorder = field(default_factory=Recorder)
    variation: Variation = field(default_factory=Variation)


def as_output(tensor: Tensor) -> Tensor:
    """A new tensor with canonical NaNs, so that no output aliases an input or another output."""
    return tensor.lift(canonical, (tensor,))
