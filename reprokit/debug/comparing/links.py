"""Cutting B at its matched tensors into links, each with the ops of A that do the same."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from reprokit.debug.comparing.graphs import Graph
from reprokit.debug.comparing.matching import Matching
from reprokit.debug.comparing.views import Match, number_class
from reprokit.ir.graph import Op, Value
from reprokit.ir.types import as_dtype
from reprokit.judging.nudges import HALF_PRECISION
from reprokit.rewriting import surgery

QUANTIZATION = "quantization"


class Link(NamedTuple):
    """The ops of B that make one matched tensor from the nearest matched ones before it."""

    match: Match
    ops: list[Op]
    origins: list[Value]
    left_ops: list[Op]
    is_conversion: bool
    """Whether it only converts one tensor, as a cast or a quantizer does."""
    precision: str
    """`float16`, `bfloat16` or `quantization`, if its ops use that and A's do not."""


def _narrow_types(graph: Graph, ops: Sequence[Op], matching: Matching) -> set[str]:
    arrays = [graph.stored[value] for op in ops for value in graph.stored_behind(op)]
    arrays += [matching.forms.get(value) for op in ops for value in (*surgery.used_by(op), *op.results)]  # type: ignore[misc]
    dtypes = {as_dtype(array.dtype) for array in arrays if number_class(array) in ("float", "integer")}
    return {dtype.name if dtype.name in HALF_PRECISION else QUANTIZATION for dtype in dtypes if dtype.bits <= 16}


def _counterpart(left: Graph, target: Value, origins: Collection[Value], matching: Matching) -> list[Op]:
    """A may take a shape from a tensor that B does not read. The search ends there, not at A's inputs."""
    earliest = min(map(left.made_at, origins), default=-1)

    def is_given(value: Value) -> bool:
        is_side_input = value in matching.forms and number_class(matching.forms[value]) != "float" and not is_integral
        return value in origins or left.made_at(value) < earliest or is_side_input

    is_integral = target in matching.forms and number_class(matching.forms[target]) != "float"
    return [] if target in origins else left.ops_for([target], is_given)


def links_of(left: Graph, right: Graph, matching: Matching, borders: Iterable[Value] | None = None) -> list[Link]:
    """In B's order. With `borders`, B is cut only at those."""
    matches, arguments = matching.matches, right.program.body.arguments
    cuts = set(matches if borders is None else (value for value in borders if value in matches))
    links = []
    for value in sorted(
        (x for x in matches if x in cuts and (x not in arguments or right.is_output(x))), key=right.made_at
    ):
        ops = right.ops_for([value], cuts.__contains__)
        if value in right.constants and value in right.makers:
            ops = [right.makers[value]]
        origins = right.origins(ops)
        partners = {matches[origin].left for origin in origins if origin in matches}
        left_ops = ops if left is right else _counterpart(left, matches[value].left, partners, matching)
        is_conversion = len(origins) == 1 and all(right.position(op) in matching.conversions for op in ops)
        narrower = set[str]()
        if left is not right:
            narrower = _narrow_types(right, ops, matching) - _narrow_types(left, left_ops, matching)
        links.append(Link(matches[value], ops, origins, left_ops, is_conversion, max(narrower, default="")))
    return links
