"""Index-set splitting: a vectorized loop is cut where a test of its variable changes, as at the edges of padding.

No piece then needs that test, a mask or a gather, and a part of a concatenation is a plain copy.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from reprokit.ir.types import int64
from reprokit.loops import Expr, Var
from reprokit.loops.expressions import BINDERS, postorder
from reprokit.loops.simplify import affine, rewrite, terms_of
from reprokit.plan.schedule import with_rows_clamped

_MOST_PIECES, _MOST_NODES, _LEAST_LONGEST = 9, 1200, 8


class Piece(NamedTuple):
    start: int
    axis: Var
    """Counts from `start`."""
    parts: Sequence[Expr]


def _edges(axis: Var, nodes: Sequence[Expr]) -> Iterator[int]:
    for node in nodes:
        if node.op in ("less", "less_equal", "maximum", "minimum") and node.args[0].dtype is int64:
            # The test is whether `slope * axis + offset` is negative.
            terms, offset = terms_of(affine(zip(node.args, (1, -1), strict=True), -(node.op == "less_equal")))
            if len(terms) == 1 and (slope := terms.get(axis)):
                yield -(offset // slope) if slope > 0 else offset // -slope + 1


def pieces_of(axis: Var, parts: Sequence[Expr]) -> list[Piece]:
    """The loop over `axis` as several. It stays one where that would gain little, or take long to compile."""
    nodes, whole = list(postorder(parts)), [Piece(0, axis, parts)]
    ranges = list(pairwise(sorted({0, axis.size, *(edge for edge in _edges(axis, nodes) if 0 < edge < axis.size)})))
    if not 1 < len(ranges) <= _MOST_PIECES or max(end - start for start, end in ranges) < _LEAST_LONGEST:
        return whole
    if any(node.op in BINDERS for node in nodes):
        return whole
    pieces = []
    for start, end in ranges:
        own = Var("i", end - start)
        done: dict[Expr, Expr] = {axis: affine([(own, int(own.size > 1))], start)}
        pieces.append(Piece(start, own, [with_rows_clamped(rewrite(part, done), own) for part in parts]))
    return pieces if sum(1 for piece in pieces for _ in postorder(piece.parts)) <= _MOST_NODES else whole
