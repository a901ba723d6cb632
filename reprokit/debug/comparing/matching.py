"""Matching the tensors of two programs.

B runs op by op, and each tensor that is matched is replaced by A's. So a result carries the error of one op, not of
all before it, and is close to its counterpart even after a change that leaves the outputs far apart.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from reprokit.debug.comparing.candidates import NEAR, Catalog, Choice, Chooser, is_telling, rounding_distance
from reprokit.debug.comparing.engines import OwnEngine, Run, input_values, last_uses
from reprokit.debug.comparing.figures import Samples, sample
from reprokit.debug.comparing.graphs import Graph
from reprokit.debug.comparing.interfaces import Interface
from reprokit.debug.comparing.views import Match, Quantization, form_of, in_dtype_of, number_class
from reprokit.errors import ExecutionError, ProgramError
from reprokit.ir.graph import Op, Value
from reprokit.ir.types import as_dtype
from reprokit.progress import report_progress

_LOOKAHEAD, _CLEAR_FACTOR = 6, 100
_HEALING_FACTOR = 2
"""How much closer to A's a tensor must come without the matches before it, for those to be given up."""


@dataclass
class Matching:
    matches: dict[Value, Match]
    """By the tensor of B. The programs' inputs are among them."""
    forms: dict[Value, Any] = field(default_factory=dict)
    """The dtype and shape of each tensor of either program, on one feed."""
    conversions: set[int] = field(default_factory=set)
    """The positions of B's ops that give a tensor another dtype: casts, and the two halves of a quantizer."""


def same_tensors(graph: Graph) -> Matching:
    """For one program on two backends."""
    results = [result for op in graph.ops for result in graph.results(op)]
    values = [*graph.program.body.arguments, *results, *graph.program.body.results]
    return Matching({value: Match(value, value, "name") for value in values})


class _Versions(NamedTuple):
    """A tensor of B, computed with more or fewer of A's values."""

    forced: Any
    """With A's value for every tensor that is matched."""
    doubted: Any
    """Likewise, except for the latest matches that were not exact."""
    free: Any
    """As B computes it."""


def _distance(value: np.ndarray, counterpart: np.ndarray) -> float:
    if value.size != counterpart.size or not value.size:
        return math.inf
    return float(Samples([sample(counterpart)]).distances(sample(value))[0])


class _Matcher:
    def __init__(self, left: OwnEngine, right: OwnEngine, interface: Interface, feed: Mapping[str, Any]) -> None:
        self._engine, self._graph, self._outputs = right, right.graph, interface.outputs
        self._left, self._left_graph = Run(left, feed), left.graph
        self._catalog = Catalog(left.graph, self._left)
        self._partners = dict(interface.inputs)
        self._chooser = Chooser(left.graph, right.graph, self._catalog, self._partners)
        self._chooser.claimed.update(self._partners.values())
        given = input_values(right.graph, interface.right_feed(feed))
        self._values = {value: _Versions(array, array, array) for value, array in given.items()}
        self._distances: dict[Value, _Versions] = {}
        matches = {
            value: Match(partner, value, "name") for value, partner in (interface.inputs | self._outputs).items()
        }
        self._found = Matching(matches, self._catalog.forms | {value: form_of(x) for value, x in given.items()})

    def match(self) -> Matching:
        ops = self._graph.ops
        for done, (op, ending) in enumerate(zip(ops, last_uses(self._graph, ops, ()), strict=True)):
            report_progress("Matching tensors", done, len(ops))
            for result, versions in self._step(op).items():
                self._values[result] = self._settle(op, result, versions)
            for value in ending:
                del self._values[value]
        return self._found

    def _step(self, op: Op) -> dict[Value, _Versions]:
        operands = self._graph.varying_operands(op)
        runs: dict[tuple[int, ...], dict[Value, Any]] = {}
        results: list[dict[Value, Any]] = []
        for version in reversed(range(len(_Versions._fields))):
            known = {value: self._values[value][version] for value in operands}
            if (key := tuple(map(id, known.values()))) not in runs:
                try:
                    runs[key] = self._engine.step(op, known)
                except (ExecutionError, ProgramError):
                    # A's values may not suit the op, as an index that is out of B's range does not.
                    if not results:
                        raise
                    runs[key] = results[0]
            results.append(runs[key])
        return {result: _Versions(*(own[result] for own in reversed(results))) for result in results[0]}

    def _is_conversion(self, op: Op, array: np.ndarray) -> bool:
        first, *others = (self._operand(value) for value in op.operands or [None])
        is_numeric = {number_class(first), number_class(array)} <= {"float", "integer"}
        is_retyped = is_numeric and first.shape == array.shape and first.dtype != array.dtype
        return is_retyped and all(np.ndim(other) <= 1 for other in others)

    def _operand(self, value: Value | None) -> Any:
        if value is None:
            return None
        return self._engine.constant(value) if value in self._graph.constants else self._values[value].free

    def _quantizations(self, op: Op, array: np.ndarray) -> Iterator[Quantization]:
        """An op with a quantized result takes that result's scale, and then its zero point."""
        if number_class(array) == "integer" and as_dtype(array.dtype).bits <= 16:
            constants: list[Any] = [
                self._operand(x if x in self._graph.constants else None) for x in (*op.operands, None)
            ]
            for scale, zero in itertools.pairwise(constants):
                if number_class(scale) == "float" and scale.size == 1 and scale.item() > 0:
                    has_zero = number_class(zero) is not None and (zero.dtype, zero.size) == (array.dtype, 1)
                    yield Quantization(scale.item(), zero.item() if has_zero else 0)

    def _find(self, op: Op, result: Value, versions: _Versions) -> Match | None:
        array = versions.forced
        if is_conversion := self._is_conversion(op, versions.free):
            self._found.conversions.add(self._graph.position(op))
        if result in self._outputs:
            return self._found.matches[result]
        arrays = list({id(own): own for own in versions if getattr(own, "shape", None) == array.shape}.values())
        quantization = None
        choice = self._chooser.twin(op, result, array) or self._chooser.choose(op, result, arrays, is_conversion)
        if choice is None and not is_conversion:
            options = [
                (min(self._catalog.distances([own.dequantized(sample(array))], array.size).values(), default=1), own)
                for own in self._quantizations(op, array)
            ]
            if options and (best := min(options))[0] <= NEAR:
                quantization = best[1]
                choice = self._chooser.choose(op, result, list(map(quantization.dequantized, arrays)), False)
        if choice is None and number_class(array) == "float":
            possible = self._chooser.possible(op, result, array)
            choice = next((Choice(x, "structure") for x in possible if self._leads_on(result, x, array)), None)
        if choice is None:
            return None
        is_reshaped = self._catalog.forms[choice.value].shape != array.shape
        return Match(choice.value, result, choice.matched_by, quantization, is_reshaped)

    def _leads_on(self, result: Value, candidate: Value, array: np.ndarray) -> bool:
        """Whether the next ops of B, given this tensor of A for `result`, soon give another of A's tensors.

        That finds an op which was exchanged for another where kinds say nothing, as between two dialects.
        """
        known = {value: versions.forced for value, versions in self._values.items()}
        known[result], pending = in_dtype_of(self._left[candidate], array), list(self._graph.users.get(result, ()))
        for op in itertools.islice(pending, _LOOKAHEAD):
            if not all(value in known for value in self._graph.varying_operands(op)):
                continue
            try:
                made = self._engine.step(op, known)
            except (ExecutionError, ProgramError):
                continue
            known |= made
            for value, own in made.items():
                pending += self._graph.users.get(value, ())
                if number_class(own) == "float" and own.size and is_telling(own):
                    distances = self._catalog.distances([sample(own)], own.size)
                    near = {x for x, distance in distances.items() if distance <= rounding_distance(own.dtype)}
                    if near and candidate not in near and near.isdisjoint(self._chooser.claimed):
                        return True
        return False

    def _settle(self, op: Op, result: Value, versions: _Versions) -> _Versions:
        if not all(map(number_class, versions)) or not versions.forced.size:
            return versions
        self._found.forms[result] = form_of(versions.free)
        if (match := self._find(op, result, versions)) is None:
            return versions
        self._found.matches[result], self._partners[result] = match, match.left
        self._chooser.claimed.add(match.left)
        if number_class(want := self._left[match.left]) is None:
            return versions
        measured = {id(own): own for own in versions}
        by_identity = {key: _distance(match.as_left(own, want), want) for key, own in measured.items()}
        distances = self._distances[result] = _Versions(*(by_identity[id(own)] for own in versions))
        forced, local = match.as_right(want, versions.free), versions.forced
        if distances.forced > (rounding := rounding_distance(versions.free.dtype)):
            # If giving up only the latest matches brings it closer still, those further back show a real change.
            is_local = _HEALING_FACTOR * distances.doubted + rounding < distances.free
            if _HEALING_FACTOR * distances.free < distances.forced and not is_local:
                self._withdraw_before(op, _HEALING_FACTOR * distances.free + rounding, "free")
                local, distances = versions.free, distances._replace(forced=distances.free)
            elif _HEALING_FACTOR * distances.doubted < distances.forced:
                self._withdraw_before(op, _HEALING_FACTOR * distances.doubted + rounding, "forced")
                local, distances = versions.doubted, distances._replace(forced=distances.doubted)
            self._distances[result] = distances
        elif distances.free <= rounding and not self._is_same_op(op, match.left):
            # A mask may be applied later in B. Applying it twice does no harm, so A's values would not show that.
            self._withdraw_before(op, _CLEAR_FACTOR * rounding, "free")
        is_unchanged = not distances.free and np.array_equal(versions.free, forced)
        doubted = local if distances.forced > rounding else forced
        return _Versions(forced, doubted, forced if is_unchanged else versions.free)

    def _is_same_op(self, op: Op, partner: Value) -> bool:
        maker = self._left_graph.makers.get(partner)
        return maker is not None and self._left_graph.signature(maker) == self._graph.signature(op)

    def _withdraw_before(self, op: Op, most: float, version: str) -> None:
        """B makes up for an earlier difference here, as after a scale that was moved. So that was no difference, and
        the tensors that it set further than `most` from A's have no counterpart."""
        pending, seen = self._graph.varying_operands(op), set[Value]()
        while pending:
            if (value := pending.pop()) in seen or value not in self._graph.makers or value in self._outputs:
                continue
            seen.add(value)
            if is_matched := value in self._partners:
                if value not in self._distances or getattr(self._distances[value], version) <= most:
                    continue
                del self._found.matches[value]
                if (partner := self._partners.pop(value)) not in self._partners.values():
                    self._chooser.claimed.discard(partner)
                if own := self._values.get(value):
                    self._values[value] = own._replace(forced=own.free if version == "free" else own.doubted)
            if version == "free" or not is_matched:
                pending += self._graph.varying_operands(self._graph.makers[value])


def match_tensors(left: OwnEngine, right: OwnEngine, interface: Interface, feed: Mapping[str, Any]) -> Matching:
    return _Matcher(left, right, interface, feed).match()
