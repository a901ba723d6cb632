"""What lives between the segments of a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from reprokit.ir.graph import Op, Region, Value
from reprokit.loops import Constant, Tensor
from reprokit.loops.expressions import canonical
from reprokit.loops.tensors import Computed, ancestors

Held = Any
"""A value between segments: an array, a `Constant` if it is the same in every run, a list of these, or None."""


def is_small(tensor: Tensor, known: Any) -> bool:
    steps = ancestors([tensor], known)
    return all(isinstance(step, Constant) or (isinstance(step, Computed) and step.size <= 1024) for step in steps)


class Block:
    """A region, and where each value is last needed in it."""

    def __init__(self, region: Region) -> None:
        self.region = region

    @cached_property
    def captures(self) -> list[Value]:
        return Op("", (), (), regions=(self.region,)).captures()

    @cached_property
    def last_use(self) -> dict[Any, int]:
        uses = [(*op.operands, *(op.captures() if op.regions else ())) for op in self.region.ops] + [
            self.region.results
        ]
        return {value: position for position, used in enumerate(uses) for value in used if value is not None}

    def live(self, values: Mapping[Any, Any], position: int) -> dict[Any, Any]:
        return {value: held for value, held in values.items() if self.last_use.get(value, -1) >= position}


@dataclass
class RunState:
    random_key: np.ndarray


def as_output(tensor: Tensor) -> Tensor:
    """A new tensor, so that no output is an input or another output."""
    return tensor.lift(canonical, (tensor,))
