"""SparseAttention: causal attention over a cache, in which each head sees only some blocks of keys."""

import math

from reprokit import loops
from reprokit.dialects.onnx.rules.microsoft.common import Flag, contrib_op, require_shape, required
from reprokit.dialects.onnx.rules.microsoft.grouped_attention import (
    filled_up_to,
    grouped_heads,
    updated_cache,
    visible_keys,
)
from reprokit.dialects.onnx.rules.microsoft.heads import attention_scores, grouped_matmul, join_heads
from reprokit.dialects.onnx.rules.microsoft.rotary import rotated, table_rows
from reprokit.ir.types import ShapeError, int64
from reprokit.loops import Cast, Expr, Select, Tensor, Var, compute
from reprokit.ops import reduction, shapes
from reprokit.ops.lowering import check, integers
from reprokit.ops.traits import PADDED


def _block_masks(rows: Tensor, columns: Tensor) -> Tensor:
    """[layouts, blocks of queries, blocks of keys], from compressed sparse rows."""
    if rows.ndim != 2 or columns.ndim != 2 or rows.shape[0] != columns.shape[0] or not columns.size:
        raise ShapeError(f"{rows!r} and {columns!r} are not the rows and the columns of block layouts.")
    blocks, entries = rows.shape[1] - 1, columns.shape[1]
    check((rows < 0) | (rows > entries), "block_row_indices at position {position} is out of range.")

    def element(layout: Var, row: Var, column: Var) -> Expr:
        rank = loops.reduce_axis(blocks)
        entry = Cast(int64, rows[layout, row]) + rank
        listed = Cast(int64, columns[layout, loops.clip(entry, 0, entries - 1)])
        return loops.any((entry < Cast(int64, rows[layout, row + 1])) & (listed == column), rank)

    return compute((rows.shape[0], blocks, blocks), element)


@contrib_op("SparseAttention", traits=PADDED)
def sparse_attention(
    query: Tensor, key: Tensor | None, value: Tensor | None, past_key: Tensor, past_value: Tensor, block_rows: Tensor,
    block_columns: Tensor, total_length: Tensor, key_lengths: Tensor, cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None, *,
    num_heads: int, kv_num_heads: int, sparse_block_size: int, scale: float = 0.0, do_rotary: Flag = 0,
    rotary_interleaved: Flag = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The heads take the layouts in turn. The cache is a buffer of a fixed size."""
    query, key, value = grouped_heads(query, key, value, num_heads, kv_num_heads)
    (batch, _, tokens, _), (total,), capacity = query.shape, integers(total_length), past_key.shape[2]
    require_shape("past_value", past_value, past_key.shape)
    masks = _block_masks(block_rows, block_columns)
    layouts, blocks, _ = masks.shape
    if not tokens <= total <= min(capacity, blocks * sparse_block_size):
        raise ShapeError(f"A total_sequence_length of {total} does not fit the tokens, the cache and the layouts.")
    lengths = Cast(int64, shapes.reshape(key_lengths, (batch,)))
    starts = shapes.full((batch,), 0, int64) if tokens == total else lengths - tokens
    is_wrong = (lengths < 1) | (lengths > total) | (starts < 0)
    check(is_wrong, "key_total_sequence_lengths at position {position} does not fit the tokens.")
    positions = compute((batch, tokens), lambda row, token: starts[row] + token)
    if do_rotary:
        cosines, sines = table_rows((required("cos_cache", cos_cache), required("sin_cache", sin_cache)), positions)
        query, key = (rotated(x, cosines, sines, rotary_interleaved, 2 * cosines.shape[2]) for x in (query, key))
    keys = updated_cache(past_key, Cast(past_key.dtype, key), starts, capacity)
    values = updated_cache(past_value, value, starts, capacity)

    def is_in_layout(row: Var, head: Var, token: Var, place: Var) -> Expr:
        block = loops.clip(positions[row, token] // sparse_block_size, 0, blocks - 1)
        return masks[head % layouts, block, place // sparse_block_size]

    scores = attention_scores(query, shapes.slice_(keys, axis=2, stop=total), scale)
    is_visible = visible_keys(positions, lengths, total, True, -1) & compute(scores.shape, is_in_layout)
    weights = Select(is_visible, reduction.softmax(Select(is_visible, scores, -math.inf)), 0)
    y = join_heads(grouped_matmul(weights, shapes.slice_(values, axis=2, stop=total)))
    return filled_up_to(lengths - starts, y), filled_up_to(lengths, keys), filled_up_to(lengths, values)
