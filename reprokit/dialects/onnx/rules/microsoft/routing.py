"""Choosing the experts for each token, and sorting the tokens by their experts."""

import math
from typing import NamedTuple

from reprokit import loops
from reprokit.dialects.onnx.rules.microsoft.common import contrib_op, require_shape
from reprokit.ir.types import ShapeError, int64
from reprokit.loops import Cast, Expr, Select, Tensor, Var, compute
from reprokit.ops import reduction, shapes
from reprokit.ops.contraction import matmul, swap_last_axes
from reprokit.ops.indexing import scatter_rows
from reprokit.ops.ordering import cumsum, top_k
from reprokit.ops.rules import wide

_MOST_GROUP_ROWS = 128
_LEAST_SCORE = 1e-20


class Groups(NamedTuple):
    """Tokens in groups of one size, each for one expert. Shapes stay fixed, since an expert may have several groups."""

    experts: Tensor
    """For each group, its expert."""
    tokens: Tensor
    """[groups, rows]: the token in each row. A row that is left over has the first token."""
    rows: Tensor
    """[tokens, k]: where each choice of each token went, counted through all groups."""

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> "Groups":
        """`chosen` is [tokens, k]. With this size of a group, at most a third of the rows are left over."""
        count, k = chosen.size, chosen.shape[1]
        size, flat = min(max(count // (2 * experts), 1), _MOST_GROUP_ROWS), shapes.reshape(chosen, (count,))
        tokens = compute((count, 1), lambda choice, _: choice // k)
        if size == 1:
            return cls(flat, tokens, shapes.reshape(shapes.arange(count), chosen.shape))
        running = cumsum(compute((experts, count), lambda expert, choice: Cast(int64, flat[choice] == expert)), axis=1)
        own_groups = compute((experts,), lambda expert: (running[expert, count - 1] + size - 1) // size)
        firsts, groups = cumsum(own_groups, axis=0, exclusive=True), (count + experts * (size - 1)) // size
        rows = compute((count,), lambda choice: firsts[flat[choice]] * size + running[flat[choice], choice] - 1)

        def expert_of(group: Var) -> Expr:
            expert = loops.reduce_axis(experts)
            return loops.sum(Cast(int64, firsts[expert] <= group), expert) - 1

        placed = scatter_rows(shapes.full((groups, size), 0, int64), rows, tokens, 1, "none")
        return cls(compute((groups,), expert_of), placed, shapes.reshape(rows, chosen.shape))


def _is_among_best(scores: Tensor, count: int) -> Tensor:
    """For each score of a matrix, whether it is one of the highest in its row."""
    _, best = top_k(scores, count, 1, largest=True)

    def element(row: Var, column: Var) -> Expr:
        rank = loops.reduce_axis(count)
        return loops.any(best[row, rank] == column, rank)

    return compute(scores.shape, element)


@contrib_op("MoEGroupRouter", rounds=False)
def group_router(
    x: Tensor, bias: Tensor, projection: Tensor | None = None, *,
    top_k_: int, n_group: int = 1, topk_group: int = 1, group_topk: int = 2, router_sentinel: float = -10000.0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Experts come from the groups with the best few scores. The bias sways the choice, but not the shares."""
    logits = wide(shapes.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])))
    shares = loops.sigmoid(logits if projection is None else matmul(logits, swap_last_axes(wide(projection))))
    tokens, experts = shares.shape
    if n_group < 1 or experts % n_group:
        raise ShapeError(f"{experts} experts cannot be split into {n_group} groups.")
    scores, size = shares + require_shape("expert_bias", bias, (experts,)), experts // n_group
    best, _ = top_k(shapes.reshape(scores, (tokens, n_group, size)), min(group_topk, size), 2, largest=True)
    is_group_open = _is_among_best(reduction.sum_(best, axes=(2,)), topk_group)
    is_open = compute(scores.shape, lambda token, expert: is_group_open[token, expert // size])
    is_chosen = is_open & _is_among_best(Select(is_open, scores, -math.inf), top_k_)
    routed = Select(is_chosen, loops.log(loops.maximum(shares, _LEAST_SCORE)), router_sentinel)
    return Cast(x.dtype, routed), scores, shares
