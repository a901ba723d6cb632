"""Choosing the tensor of A that a tensor of B stands for, from structure, names and values."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reprokit.debug.comparing.figures import Samples, sample
from reprokit.debug.comparing.graphs import Graph
from reprokit.debug.comparing.views import form_of, number_class
from reprokit.debug.tensors import may_be_shape
from reprokit.ir.graph import Op, Value
from reprokit.judging.allowances import EPSILONS

NEAR = 0.3
"""The largest relative error at which two tensors are taken for the same by their values alone."""
_FEWEST_NEAR_ELEMENTS = 8
_HINT_ADVANTAGE, _NEGLIGIBLE = 1.5, 1e-7
_LEAST_WEIGHTS, _MOST_OPS_BACK = 16, 16


def rounding_distance(dtype: np.dtype[Any]) -> float:
    """A relative error that a few ops' rounding explains."""
    return max(4 * EPSILONS.get(dtype.name, 0), 1e-5)


class Catalog:
    """A sample of every tensor of A."""

    def __init__(self, graph: Graph, values: Any) -> None:
        self.forms: dict[Value, Any] = {}
        rows: dict[tuple[str, int], dict[Value, np.ndarray]] = defaultdict(dict)
        inputs = [value for value in graph.program.body.arguments if value not in graph.constants]
        for value in [*inputs, *(result for op in graph.ops for result in graph.results(op))]:
            if (kind := number_class(array := values[value])) and array.size:
                self.forms[value], rows[kind, array.size][value] = form_of(array), sample(array)
        self._groups = {key: (list(own), Samples(list(own.values()))) for key, own in rows.items()}

    def distances(self, samples: Sequence[np.ndarray], size: int) -> dict[Value, float]:
        """From each tensor of that size and class to the nearest of the samples."""
        if (group := self._groups.get((str(number_class(samples[0])), size))) is None:
            return {}
        nearest = np.fmin.reduce([group[1].distances(own) for own in samples], initial=math.inf)
        return dict(zip(group[0], nearest.tolist(), strict=True))


class Choice(NamedTuple):
    value: Value
    matched_by: str


def is_telling(array: np.ndarray) -> bool:
    """Whether another tensor is unlikely to have the same values by chance, as zeros and shapes do."""
    values = sample(array).astype(np.float64)
    if number_class(array) == "float" and (values != np.rint(values * 16) / 16).any() and array.size == 1:
        return True
    return bool((values != values[0]).any()) and not may_be_shape(array)


class Chooser:
    """`partners` has the tensor of A for each tensor of B that is matched so far."""

    def __init__(self, left: Graph, right: Graph, catalog: Catalog, partners: Mapping[Value, Value]) -> None:
        self._left, self._right, self._catalog, self._partners = left, right, catalog, partners
        self._named = {value.name: value for value in catalog.forms if value.name}
        self._weighted: dict[int, list[Op]] = defaultdict(list)
        for op in left.ops:
            if left.signature_counts[left.signature(op)] == 1 and left.weight_count(op) >= _LEAST_WEIGHTS:
                self._weighted[left.signature(op)].append(op)
        self.claimed: set[Value] = set()

    def _siblings(self, op: Op) -> list[Op]:
        """The ops of A that take the counterparts of this op's operands, and nothing else that varies."""
        operands = [self._partners.get(value) for value in self._right.varying_operands(op)]
        if not operands or operands[0] is None:
            return []
        users = self._left.users.get(operands[0], ())
        return [user for user in users if set(self._left.varying_operands(user)) == set(operands)]

    def _results_like(self, ops: Sequence[Op], op: Op, result: Value) -> list[Value]:
        place = op.results.index(result)
        found = [own.results[place] for own in ops if place < len(own.results)]
        return [value for value in found if value in self._catalog.forms]

    def _best(self, values: Sequence[Value], result: Value, array: np.ndarray) -> Value:
        """Among those whose values do not tell them apart."""

        def rank(value: Value) -> tuple[Any, ...]:
            has_same_users = self._left.user_kinds(value) == self._right.user_kinds(result)
            is_alike = self._catalog.forms[value].shape == array.shape
            return not is_alike, value.name != result.name, value in self.claimed, not has_same_users

        return min(values, key=rank)

    def twin(self, op: Op, result: Value, array: np.ndarray) -> Choice | None:
        """The result of the very same op on the same operands."""
        operands = [self._partners.get(value) for value in self._right.varying_operands(op)]
        twins = [
            own
            for own in self._siblings(op)
            if self._left.signature(own) == self._right.signature(op) and self._left.varying_operands(own) == operands
        ]
        values = [
            value for value in self._results_like(twins, op, result) if self._catalog.forms[value].size == array.size
        ]
        return self._choice(self._best(values, result, array), result, "structure") if values else None

    @staticmethod
    def _choice(value: Value, result: Value, otherwise: str) -> Choice:
        return Choice(value, "name" if value.name and value.name == result.name else otherwise)

    def _has_same_users(self, value: Value, result: Value) -> bool:
        return self._right.user_kinds(result) <= self._left.user_kinds(value)

    def _is_spoken_for(self, other: Op, op: Op) -> bool:
        """Whether an op of A is in B as it is, and is not this one."""
        signature = self._left.signature(other)
        is_kept = self._right.signature_counts[signature] >= self._left.signature_counts[signature]
        return is_kept and signature != self._right.signature(op)

    def _hints(self, op: Op, result: Value, array: np.ndarray) -> list[Value]:
        """What names and structure suggest, however far apart the values are."""
        related = [*self._siblings(op), *self._weighted.get(self._right.signature(op), ())]
        values = self._results_like([own for own in related if not self._is_spoken_for(own, op)], op, result)
        if (named := self._named.get(result.name)) in self._left.makers:
            values.insert(0, named)
        return [
            value
            for value in dict.fromkeys(values)
            if self._catalog.forms[value].shape == array.shape
            and number_class(self._catalog.forms[value]) == number_class(array)
            and value not in self.claimed
            and (self._left.makers[value].kind == op.kind or self._has_same_users(value, result))
        ]

    def choose(self, op: Op, result: Value, arrays: Sequence[np.ndarray], is_conversion: bool) -> Choice | None:
        """`arrays` are what the result may be: the first on A's values, and the others with fewer of them."""
        array = arrays[0]
        hints = self._hints(op, result, array)
        is_shape = may_be_shape(array) or (array.ndim == 0 and number_class(array) == "integer")
        named = None if is_shape else self._named.get(result.name)
        if named is not None and named in hints and self._has_same_users(named, result):
            maker = self._left.makers[named]
            if maker.kind == op.kind and any(maker is own for own in self._siblings(op)):
                return Choice(named, "name")
        distances = self._catalog.distances([sample(own) for own in arrays], array.size)
        if is_shape:
            # Two shapes that differ may mean the same, as -1 does.
            equal = [value for value in hints if not distances[value]]
            return self._choice(self._best(equal, result, array), result, "structure") if equal else None
        tells, is_float = any(map(is_telling, arrays)), number_class(array) == "float"
        reach = NEAR if is_float and array.size >= _FEWEST_NEAR_ELEMENTS else rounding_distance(array.dtype) * is_float
        near = {value: distance for value, distance in distances.items() if distance <= reach and tells}
        fresh = {value: distance for value, distance in near.items() if value not in self.claimed}
        # A tensor is matched again where B has an op more: a cast, a copy, or one that changes it.
        again = {
            value: distance
            for value, distance in near.items()
            if is_conversion or distance <= rounding_distance(array.dtype) or self._has_same_users(value, result)
        }
        options = fresh | {value: distances[value] for value in hints} | (again if is_conversion or not hints else {})
        if not options:
            return self._changed_operand(op, result, array)
        least = min(options.values())
        hinted = [value for value in hints if options[value] <= _HINT_ADVANTAGE * least + _NEGLIGIBLE]
        if hinted:
            least = min(options[value] for value in hinted)
        tied = [value for value in hinted or options if options[value] <= least + _NEGLIGIBLE]
        return self._choice(self._best(tied, result, array), result, "structure" if hinted else "value")

    def possible(self, op: Op, result: Value, array: np.ndarray) -> list[Value]:
        """What A makes of the nearest matched tensors before this op, in the same shape, and has not been matched."""
        origins, pending = set[Value](), [op]
        for own in itertools.islice(pending, _MOST_OPS_BACK):
            for value in self._right.varying_operands(own):
                if value in self._partners:
                    origins.add(self._partners[value])
                elif value in self._right.makers:
                    pending.append(self._right.makers[value])
        users = {self._left.position(user): user for value in origins for user in self._left.users.get(value, ())}
        related = [user for _, user in sorted(users.items()) if not self._is_spoken_for(user, op)]
        values = self._results_like(related, op, result)
        forms = {value: self._catalog.forms[value] for value in values if value not in self.claimed}
        return [x for x, form in forms.items() if form.shape == array.shape and number_class(form) == "float"]

    def _changed_operand(self, op: Op, result: Value, array: np.ndarray) -> Choice | None:
        """For an op that only B has, between a tensor and its users."""
        (value, *others) = {self._partners.get(operand) for operand in self._right.varying_operands(op)} or {None}
        if others or value not in self._catalog.forms or not self._has_same_users(value, result):
            return None
        form = self._catalog.forms[value]
        is_alike = form.shape == array.shape and number_class(form) == number_class(array) == "float"
        is_new = (
            self._right.signature_counts[self._right.signature(op)]
            > self._left.signature_counts[self._right.signature(op)]
        )
        return self._choice(value, result, "structure") if is_alike and is_new else None
