"""GroupQueryAttention: causal attention over a cache that each row of the batch has filled to its own length."""

import math
from typing import Literal

from reprokit import loops
from reprokit.dialects.onnx.rules.microsoft.cache_formats import CacheFormat, Quantization
from reprokit.dialects.onnx.rules.microsoft.common import Flag, contrib_op, refuse_inputs, require_shape, required
from reprokit.dialects.onnx.rules.microsoft.heads import attention_scores, grouped_matmul, join_heads, split_heads
from reprokit.dialects.onnx.rules.microsoft.rotary import consecutive_positions, rotated, table_rows
from reprokit.errors import UnsupportedError
from reprokit.ir.types import ShapeError, int64
from reprokit.loops import Cast, Expr, Select, Tensor, Var, compute
from reprokit.loops.approximations import with_padding
from reprokit.ops import reduction, shapes
from reprokit.ops.lowering import check, integers
from reprokit.ops.rules import replaced, wide
from reprokit.ops.traits import PADDED


def grouped_heads(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, shared: int) -> list[Tensor]:
    """Without `key`, the heads of the keys and of the values follow those of the queries."""
    if key is None and value is None:
        return shapes.split(split_heads(query, heads + 2 * shared), 1, [heads, shared, shared])
    key, value = required("key", key), required("value", value)
    return [split_heads(query, heads), split_heads(key, shared), split_heads(value, shared)]


def updated_cache(past: Tensor | None, new: Tensor, kept: Tensor, capacity: int) -> Tensor:
    """In each row of the batch: `kept` tokens of the past, then the new ones, then zeros."""
    batch, heads, tokens, size = new.shape
    if past is not None:
        require_shape("past_key or past_value", past, (batch, heads, past.shape[2], size))

    def element(row: Var, head: Var, token: Var, place: Var) -> Expr:
        step = token - kept[row]
        zero = loops.constant(0, new.dtype)
        value = Select(step < tokens, new[row, head, step, place], zero) if tokens else zero
        return value if past is None or not past.size else Select(step < 0, past[row, head, token, place], value)

    return compute((batch, heads, capacity, size), element)


def _dropped(lengths: Tensor, capacity: int, window: int | None) -> Tensor:
    """How many tokens a windowed cache has lost. When it is full, it drops all that the next token will not see."""
    if window is None:
        return shapes.full(lengths.shape, 0, int64)
    step = capacity - window + 1
    return Select(lengths > capacity, (lengths - window) // step * step, 0)


def _window(x: Tensor, axis: int, starts: Tensor, size: int) -> Tensor:
    """`size` elements along `axis`, from a start for each row of the batch. Past the end, the last one repeats."""

    def element(*index: Var) -> Expr:
        return x[replaced(index, axis, loops.clip(starts[index[0]] + index[axis], 0, x.shape[axis] - 1))]

    return compute(replaced(x.shape, axis, size), element)


def visible_keys(positions: Tensor, lengths: Tensor, capacity: int, is_causal: int, window: int) -> Tensor:
    """Which keys each query sees. A window counts the query's own token."""

    def element(row: Var, _: Var, query: Var, key: Var) -> Expr:
        is_visible, distance = key < lengths[row], positions[row, query] - key
        is_visible &= distance >= 0 if is_causal else True
        return is_visible & (distance < window) if window >= 0 else is_visible

    return compute((positions.shape[0], 1, positions.shape[1], capacity), element)


def _softmax_with_sink(scores: Tensor, sink: Tensor | float) -> Tensor:
    """The sink is one more score, whose share goes to no key."""
    highest = loops.maximum(reduction.max_(scores, axes=(-1,), keepdims=True), sink)
    weights = loops.exp(scores - highest)
    return weights / (reduction.sum_(weights, axes=(-1,), keepdims=True) + loops.exp(sink - highest))


def filled_up_to(counts: Tensor, x: Tensor) -> Tensor:
    """`x`, whose last axis but one is filled only up to a count for each row of the batch."""
    limits = shapes.reshape(counts, (counts.size, *[1] * (x.ndim - 1)))
    return with_padding(x, shapes.reshape(shapes.arange(x.shape[-2]), (x.shape[-2], 1)) >= limits)


@contrib_op("GroupQueryAttention", ignored=["qk_norm_epsilon"], traits=PADDED)
def group_query_attention(
    query: Tensor, key: Tensor | None, value: Tensor | None, past_key: Tensor | None, past_value: Tensor | None,
    last_positions: Tensor, total_length: Tensor, cos_cache: Tensor | None = None, sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None, attention_bias: Tensor | None = None, head_sink: Tensor | None = None,
    k_scale: Tensor | None = None, v_scale: Tensor | None = None, q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None, query_seqlens: Tensor | None = None, *,
    num_heads: int, kv_num_heads: int, scale: float = 0.0, softcap: float = 0.0, causal: Flag = 1,
    local_window_size: int = -1, smooth_softmax: int = -1, do_rotary: Flag = 0, rotary_interleaved: Flag = 0,
    qk_output: Literal[0, 1, 2] = 0, sliding_window_cache: Flag = 0, kv_cache_bit_width: Literal[0, 4, 8] = 0,
    k_quant_type: Quantization = "NONE", v_quant_type: Quantization = "NONE",
) -> tuple[Tensor, ...]:  # fmt: skip
    """As many tokens as `total_length` are a prompt, which starts at 0 and may be padded on the right.

    With `query_seqlens`, any chunk may be padded on the right, and `total_length` is only an upper bound.
    """
    refuse_inputs(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    if k_quant_type == v_quant_type == "NONE":
        refuse_inputs(k_scale=k_scale, v_scale=v_scale)
    query, key, value = grouped_heads(query, key, value, num_heads, kv_num_heads)
    (batch, _, tokens, _), (total,) = query.shape, integers(total_length)
    if key.shape[2] not in (0, tokens):
        raise UnsupportedError("Keys of another length than the queries are not implemented.")
    if (past_key is None) != (past_value is None):
        raise ShapeError("It needs both past_key and past_value, or neither.")
    stored = 0 if past_key is None else past_key.shape[2]
    window = local_window_size if sliding_window_cache else None
    if window is not None and not 0 < window <= stored:
        raise ShapeError(f"A cache of {stored} tokens cannot hold a local_window_size of {window}.")
    if window is not None and qk_output:
        raise UnsupportedError("qk_output is not implemented for a windowed cache.")
    is_prompt = tokens == total and query_seqlens is None
    lengths = Cast(int64, shapes.reshape(last_positions, (batch,))) + 1
    if query_seqlens is None:
        counts = loops.minimum(lengths, tokens) if is_prompt else shapes.full((batch,), tokens, int64)
    else:
        counts = Cast(int64, shapes.reshape(query_seqlens, (batch,)))
        check((counts < 0) | (counts > tokens), "query_seqlens at position {position} does not fit the tokens.")
    starts = shapes.full((batch,), 0, int64) if is_prompt else lengths - counts
    earlier = starts if key.shape[2] else lengths
    # A windowed cache has lost its oldest tokens. It grows by the new ones here, and loses more at the end.
    dropped, capacity = _dropped(earlier, stored, window), max(stored, total) if window is None else stored + tokens
    kept = earlier - dropped
    is_wrong = (lengths < 1) | (lengths - dropped > capacity) | (starts < 0) | (kept > stored)
    check(is_wrong, "seqlens_k at position {position} does not fit the tokens and the cache.")
    positions = compute((batch, tokens), lambda row, token: starts[row] + token)
    if query_seqlens is not None:
        # The position of a padding token may lie beyond the tables of angles.
        positions = loops.minimum(positions, shapes.reshape(lengths, (batch, 1)) - 1)

    key_format = CacheFormat.of(key, past_key, k_quant_type, kv_cache_bit_width, k_scale)
    value_format = CacheFormat.of(value, past_value, v_quant_type, kv_cache_bit_width, v_scale)
    if do_rotary:
        tables = required("cos_cache", cos_cache), required("sin_cache", sin_cache)
        cosines, sines = table_rows(tables, _rotary_positions(position_ids, positions, is_prompt))
        query, key = (rotated(x, cosines, sines, rotary_interleaved, 2 * cosines.shape[2]) for x in (query, key))
    keys = updated_cache(past_key, key_format.stored(key), kept, capacity)
    values = updated_cache(past_value, value_format.stored(value), kept, capacity)

    scores = attention_scores(query, key_format.loaded(keys), scale)
    if softcap > 0:
        scores = softcap * loops.tanh(scores / softcap)
    if attention_bias is not None:
        check(lengths > attention_bias.shape[-1], "attention_bias is too short for seqlens_k at position {position}.")
        bias = shapes.broadcast_to(attention_bias, (*scores.shape[:3], attention_bias.shape[-1]))
        scores += _window(bias, 3, dropped, capacity)
    slots = positions - shapes.reshape(dropped, (batch, 1))
    is_visible = visible_keys(slots, lengths - dropped, capacity, causal, local_window_size)
    scores = Select(is_visible, scores, -math.inf)
    if head_sink is not None:
        weights = _softmax_with_sink(scores, reduction.along_axis(wide(head_sink), 1, scores))
    else:
        weights = _softmax_with_sink(scores, 0.0) if smooth_softmax == 1 else reduction.softmax(scores)
    # A padding token that lies beyond the window sees no key at all.
    weights = Select(is_visible, weights, 0)
    y = join_heads(grouped_matmul(weights, value_format.loaded(values)))
    lost = _dropped(lengths, stored, window)
    caches = [keys, values] if window is None else [_window(x, 2, lost - dropped, stored) for x in (keys, values)]
    results = filled_up_to(counts, y), *(filled_up_to(lengths - lost, cache) for cache in caches)
    if not qk_output:
        return results
    shown = weights if qk_output == 2 else with_padding(Select(is_visible, scores, 0), ~is_visible)
    return *results, filled_up_to(counts, shapes.slice_(shown, axis=3, stop=total))


def _rotary_positions(given: Tensor | None, own: Tensor, is_prompt: bool) -> Tensor:
    """For a prompt, only the first of the given positions counts."""
    if given is None:
        return own
    if is_prompt:
        return consecutive_positions(shapes.strided(shapes.reshape(given, (-1,)), 0, 0, 1), *own.shape)
    return require_shape("position_ids", given, own.shape)
