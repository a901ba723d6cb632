"""Greedy selection by falling score, as in non-maximum suppression."""

import math
from collections.abc import Callable
from typing import Any

from reprokit import loops
from reprokit.ir.types import int64
from reprokit.loops import Buffer, Expr, For, If, Select, Store, Tensor, Var, compute
from reprokit.loops.reducers import order_key
from reprokit.loops.reductions import LANES
from reprokit.loops.statements import Labeled, Leave, Statement
from reprokit.ops.lowering import integers
from reprokit.ops.ordering import count_leading, cumsum, with_scalars
from reprokit.ops.reduction import max_
from reprokit.ops.shapes import full, strided


def _chosen_in_rows(
    scores: Tensor, is_candidate: Callable[[Expr, Expr], Any], limit: Any, conflicts: Callable[[Expr, Expr, Expr], Expr]
) -> tuple[Tensor, Tensor]:
    """Few candidates are ever looked at, so none are sorted. The best is found through the maxima of blocks."""
    rows, length = scores.shape
    size = LANES * math.ceil(math.sqrt(length) / LANES)
    # No float has this key.
    absent = loops.lowest(order_key(scores[0, 0]).dtype)

    def key(row: Var, block: Var, place: Var) -> Expr:
        column = block * size + place
        return Select((column < length) & is_candidate(row, column), order_key(scores[row, column]), absent)

    every = compute((rows, -(-length // size), size), key)
    keys, tops = Buffer(every.dtype, every.shape), Buffer(every.dtype, every.shape[:2])
    chosen, totals = Buffer(int64, scores.shape), Buffer(int64, [rows])

    def one_row(row: Var, best_block: Buffer, best_place: Buffer) -> Statement:
        block, place, total = best_block[()], best_place[()], totals[row]
        column, blocks, places = block * size + place, loops.reduce_axis(tops.shape[1]), loops.reduce_axis(size)

        def admit(refused: Any) -> list[Statement]:
            tests = For(total, lambda earlier: If(conflicts(row, column, chosen[row, earlier]), Leave(refused)))
            return [tests, Store(chosen, (row, total), column), Store(totals, row, total + 1)]

        def take_best(end: Any) -> list[Statement]:
            return [
                Store(best_block, (), loops.argmax(tops[row, blocks], blocks)),
                If((total >= limit) | (tops[row, block] == absent), Leave(end)),
                Store(best_place, (), loops.argmax(keys[row, block, places], places)),
                Store(keys, (row, block, place), absent),
                Store(tops, (row, block), loops.max(keys[row, block, places], places)),
                Labeled(admit),
            ]

        return Labeled(lambda end: For(length, lambda _: take_best(end)))

    body = For(rows, lambda row: with_scalars(int64, 2, lambda *best: one_row(row, *best)))
    return loops.execute(body, chosen, totals, keys, tops, initial={keys: every, tops: max_(every, axes=(2,))})[:2]


def select_greedily(
    scores: Tensor, is_candidate: Callable[[Expr, Expr], Any], limit: Any, conflicts: Callable[[Expr, Expr, Expr], Expr]
) -> tuple[Tensor, Tensor]:
    """The rows and the columns of what is chosen, by row and then by falling score. Equal scores keep their order.

    Each row of floats gives up to `limit` columns for which `is_candidate(row, column)` holds, and
    `conflicts(row, column, earlier)` does not hold with any column that was chosen earlier.
    """
    if not scores.size:
        return full([0], 0, int64), full([0], 0, int64)
    chosen, totals = _chosen_in_rows(scores, is_candidate, limit, conflicts)
    ends, last = cumsum(totals, axis=0), totals.size - 1
    (count,) = integers(strided(ends, 0, last, 1))
    rows = compute([count], lambda rank: count_leading(lambda i: (i < last) & (ends[i] <= rank), last))
    return rows, compute([count], lambda rank: chosen[rows[rank], rank - ends[rows[rank]] + totals[rows[rank]]])
