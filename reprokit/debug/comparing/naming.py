"""Choosing the one op to name for several that lie between matched tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from reprokit.debug.comparing.figures import sample
from reprokit.debug.comparing.graphs import Graph
from reprokit.debug.comparing.matching import Matching
from reprokit.debug.comparing.views import number_class
from reprokit.debug.tensors import may_be_shape
from reprokit.ir.graph import Op
from reprokit.ir.tensors import tensor_digest

_FEW_NUMBERS = 16


class Namer:
    def __init__(self, left: Graph, right: Graph, matching: Matching, harmless: Iterable[Op]) -> None:
        """`harmless` are the ops of B that were seen to add no error."""
        self._left, self._right, self._matching = left, right, matching
        self._harmless_signatures, self._harmless_computations = set(), set()
        for op in harmless if left is not right else ():
            self._harmless_signatures.add(right.signature(op))
            self._harmless_computations.add(right.computation(op))

    def _has_new_numbers(self, op: Op, left_ops: Sequence[Op]) -> bool:
        """A may hold the same weights transposed, or joined with others."""
        left, right = self._left, self._right
        known = [left.stored[value] for own in left_ops for value in left.stored_behind(own)]
        for array in (right.stored[value] for value in right.stored_behind(op)):
            if number_class(array) and not may_be_shape(array) and tensor_digest(array) not in left.stored_digests:
                numbers = sample(array)[:_FEW_NUMBERS]
                if not all(any((own == x).any() for own in known if own.dtype == array.dtype) for x in numbers):
                    return True
        return False

    def _suspicion(self, op: Op, left_ops: Sequence[Op]) -> tuple[int, ...]:
        right, signature = self._right, self._right.signature(op)
        is_new = right.signature_counts[signature] > self._left.signature_counts[signature]
        if right.position(op) in self._matching.conversions:
            return 0, is_new
        return (
            1,
            is_new,
            signature not in self._harmless_signatures,
            self._has_new_numbers(op, left_ops),
            right.computation(op) not in self._harmless_computations,
            right.weight_count(op) // _FEW_NUMBERS,
            any(number_class(self._matching.forms.get(result)) == "float" for result in op.results),
        )

    def principal(self, ops: Sequence[Op], left_ops: Sequence[Op]) -> Op:
        """No mere conversion, one that A lacks and that does no harm elsewhere, and the one with the most weights."""
        if len(ops) == 1 or self._left is self._right:
            return ops[-1]
        return max(ops, key=lambda op: self._suspicion(op, left_ops))
