"""Candidates whose tensors have fewer axes. Only an axis of extent 1 is dropped, so no data changes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from reprokit.debug.fewer_ops import Candidates
from reprokit.debug.observed import ObservedValues
from reprokit.debug.oracle import Oracle, is_valid
from reprokit.debug.tensors import may_be_shape, tensors_of, with_ranks_declared, with_tensors
from reprokit.ir.graph import Op
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example, Values

_AXIS_ATTRIBUTES = ("axis", "axes", "dim", "dims")
_NON_SPATIAL_AXES = 2
"""Batch and channels, for which a window's strides and padding have no entry."""


class _Axis(NamedTuple):
    """The axis to drop, by its number in the tensors of the highest rank."""

    number: int
    rank: int

    def squeezed(self, x: np.ndarray, is_broadcast: bool) -> np.ndarray:
        """With `is_broadcast`, tensors of a lower rank lose the axis that broadcasting lines up with this one."""
        axis = self.number - (self.rank - x.ndim)
        has_axis = x.ndim == self.rank or (is_broadcast and axis >= 0)
        return x.squeeze(axis) if has_axis and x.shape[axis] == 1 else x

    def renumbered(self, axes: Sequence[int]) -> list[int]:
        return [axis - (axis > self.number) if axis >= 0 else axis + (axis < self.number - self.rank) for axis in axes]

    def without_entry(self, entries: Sequence[int]) -> list[int]:
        """For a list with an entry for each axis, as a shape has, or with two, as padding has."""
        if sorted(entries) == list(range(self.rank)):
            return self.renumbered([axis for axis in entries if axis != self.number])
        for skipped in (0, _NON_SPATIAL_AXES):
            count = self.rank - skipped
            if self.number >= skipped and len(entries) in (count, 2 * count):
                return [entry for place, entry in enumerate(entries) if place % count != self.number - skipped]
        return list(entries)

    def adjusted(self, op: Op) -> Op:
        def attribute(name: str, value: Any) -> Any:
            is_list = isinstance(value, tuple) and all(type(entry) is int for entry in value)
            if name in _AXIS_ATTRIBUTES and type(value) is int:
                return self.renumbered([value])[0]
            change = self.renumbered if name in _AXIS_ATTRIBUTES else self.without_entry
            return (tuple(change(value)) or value) if is_list else value

        if surgery.is_constant(op):
            return op
        return op._replace(attributes={name: attribute(name, value) for name, value in op.attributes.items()})


def _without_axis(example: Example, axis: _Axis) -> Iterator[Example]:
    """Short integer vectors may hold an entry for each axis, or axis numbers, or neither, so each reading is tried."""

    def change(is_broadcast: bool, reading: Callable[[Sequence[int]], list[int]] | None, x: np.ndarray) -> np.ndarray:
        if reading is not None and may_be_shape(x):
            return np.array(reading(x.tolist()), x.dtype)
        return axis.squeezed(x, is_broadcast)

    has_vectors = any(map(may_be_shape, tensors_of(example).values()))
    for is_broadcast in (True, False):
        for reading in (list, axis.without_entry, axis.renumbered, None) if has_vectors else (None,):
            smaller = with_tensors(example, partial(change, is_broadcast, reading))
            yield smaller.with_body(surgery.substituted(smaller.program.body, lambda value: value, axis.adjusted))
            yield smaller


def _proposals(example: Example) -> Iterator[Example]:
    tensors = tensors_of(example)
    data = {value: x for value, x in tensors.items() if not may_be_shape(x)} or tensors
    rank = max((x.ndim for x in data.values()), default=0)
    for index in range(rank):
        if any(x.ndim == rank and x.shape[index] == 1 for x in data.values()):
            yield from _without_axis(example, _Axis(index, rank))
    for value, x in data.items():
        if x.shape[:1] == (1,):
            yield with_tensors(example, partial(np.squeeze, axis=0), only=value)


def lower_ranks(oracle: Oracle, example: Example, _: Values) -> Candidates:
    """Runtimes need to be told the rank of each value, and only a run of ours can say what it has become."""
    seen = set()
    for proposal in _proposals(example):
        if proposal.program not in seen:
            seen.add(proposal.program)
            if is_valid(oracle.expectations([proposal])[0]):
                yield with_ranks_declared(proposal, ObservedValues(oracle, proposal, all_branches=True))
