"""Finding the values that would make a loop's body be planned anew in every round, such as a cache that grows.

The executor hides such a value from its plans. The ops that read it are lowered one at a time and left to NumPy, and
the rest of the body keeps its compiled plans. Either way gives the same bits.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from reprokit.ir.graph import Value
from reprokit.loops import Tensor
from reprokit.loops.expressions import BINDERS, postorder
from reprokit.loops.tensors import Computed, Producer, Step, ancestors

FOLDABLE_ELEMENTS = 64
"""A plan may be made for the values, and not just the shape, of an input up to this size."""
_PLANS_BEFORE_GIVING_UP = 3
_MOST_INTERPRETED_WORK = 1 << 18
"""Elements and terms of sums. NumPy takes about as long for this many as a kernel takes to compile."""
_WORK_OF_A_CALL = 256
"""NumPy takes the terms of a contraction one call at a time."""


class LongSequence(list[Any]):
    """A sequence of tensors that hold their arrays. It passes from round to round without a visit to each item."""


def is_cheaper_to_interpret(tensors: Sequence[Tensor], known: Container[Step]) -> bool:
    """Than to compile for shapes that will not come again. Moving elements always is."""
    work = 0
    for step in ancestors(tensors, known):
        if isinstance(step, Producer):
            return False
        for node in postorder([step.body]) if isinstance(step, Computed) else ():
            if node.op in BINDERS:
                work += (step.size + _WORK_OF_A_CALL * (node.op == "contract")) * node.args[0].size  # type: ignore[attr-defined]
            elif node.dtype.is_float and node.op not in ("load", "select", "const"):
                work += step.size // 4  # type: ignore[attr-defined]
    return work <= _MOST_INTERPRETED_WORK


class Variation:
    """Belongs to one run."""

    def __init__(self) -> None:
        self._varying: set[Value] = set()
        self._plans: dict[Hashable, tuple[int, Mapping[Value, Hashable]]] = {}
        self._shapes: dict[Value, tuple[int, ...]] = {}

    def among(self, values: Mapping[Value, Any]) -> dict[Value, Any]:
        return {value: data for value, data in values.items() if value in self._varying or type(data) is LongSequence}

    def note_plan(self, place: Hashable, made_for: Mapping[Value, Hashable]) -> None:
        """Once a place has been planned a few times, what changed between its last two plans counts as varying."""
        count, before = self._plans.get(place, (0, {}))
        self._plans[place] = count + 1, made_for
        if count + 1 >= _PLANS_BEFORE_GIVING_UP:
            self._varying.update(value for value, own in made_for.items() if before.get(value, own) != own)

    def note_result(self, value: Value, data: Any) -> None:
        """For a result of an op that read a varying value. It varies too, until it keeps its shape for two rounds.

        A few integers are likely to be extents or positions, on whose values the next plan would depend.
        """
        is_steady = isinstance(data, np.ndarray) and self._shapes.get(value) == data.shape
        if isinstance(data, np.ndarray):
            self._shapes[value] = data.shape
            is_steady &= data.dtype.kind != "i" or data.size > FOLDABLE_ELEMENTS
        (self._varying.discard if is_steady else self._varying.add)(value)
