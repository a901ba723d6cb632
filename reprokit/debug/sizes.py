"""The order on examples. Only a strictly smaller candidate is taken, which is why a reduction ends."""

from __future__ import annotations

from functools import cached_property

from reprokit.debug.fewer_members import member_count
from reprokit.debug.simpler_tensors import complexity
from reprokit.debug.tensors import tensors_of
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example


class Size:
    def __init__(self, example: Example) -> None:
        self._tensors = tensors_of(example).values()
        self.ops = len(surgery.working_ops(example.program.walk()))
        self.elements = sum(tensor.size for tensor in self._tensors)
        region_results = sum(len(op.results) for op in example.program.walk() if op.regions)
        axes = sum(tensor.ndim for tensor in self._tensors)
        outputs, members = len(example.program.output_names), member_count(example.program)
        self._counts = self.ops, outputs, region_results, members, self.elements, axes

    @cached_property
    def _complexity(self) -> int:
        """This reads the tensors' data, so it is computed only to break a tie."""
        return sum(map(complexity, self._tensors))

    def __lt__(self, other: Size) -> bool:
        return self._complexity < other._complexity if self._counts == other._counts else self._counts < other._counts
