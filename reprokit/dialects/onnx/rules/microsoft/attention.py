"""Attention and MultiHeadAttention, whose cache grows by concatenation and whose mask is added to the scores."""

from typing import Literal

import numpy as np

from reprokit.dialects.onnx.rules.microsoft.common import (
    Flag,
    contrib_op,
    refuse_inputs,
    with_bias,
)
from reprokit.dialects.onnx.rules.microsoft.heads import attention_scores, grouped_matmul, join_heads, split_heads
from reprokit.dialects.onnx.rules.microsoft.quantized import matmul_integer_to_float
from reprokit.errors import UnsupportedError
from reprokit.ir.types import ShapeError, int64
from reprokit.loops import Cast, Expr, Select, Tensor, Var, compute, constant
from reprokit.loops.approximations import with_padding
from reprokit.ops import shapes
from reprokit.ops.contraction import matmul
from reprokit.ops.indexing import checked_indices
from reprokit.ops.lowering import integers
from reprokit.ops.reduction import softmax
from reprokit.ops.rules import Ints
from reprokit.ops.traits import PADDED

_MASK_FILTER_VALUE = -10000.0
_LOWEST = float(np.finfo(np.float32).min)


def _is_kept(mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """Which scores a padding mask leaves as they are. A vector holds each row's end, and may then hold its start."""
    if mask.shape in ((batch, keys), (batch, queries, keys)):
        return shapes.reshape(mask, (batch, 1, queries if mask.ndim == 3 else 1, keys)) > 0
    if mask.shape == (batch, 1):
        return shapes.reshape(mask, (batch, 1, 1, 1)) > 0
    if mask.shape not in ((batch,), (2 * batch,)):
        raise UnsupportedError(f"A mask {mask!r} for {batch} rows of {queries} by {keys} tokens is not implemented.")
    end, *start = shapes.split(shapes.reshape(Cast(int64, mask), (-1, 1, 1, 1)), 0, [batch] * (mask.size // batch))
    key = shapes.arange(keys)
    return (key < end) & (key >= start[0]) if start else key < end


def _masked(
    scores: Tensor, mask: Tensor | None, filter_value: float, bias: Tensor | None, causal_from: int | None
) -> Tensor:
    """`causal_from` is the position of the first query, if queries must not see later keys."""
    batch, _, queries, keys = scores.shape
    if bias is not None:
        scores = scores + shapes.broadcast_to(bias, scores.shape)
    if mask is not None:
        scores = scores + Select(_is_kept(mask, batch, queries, keys), constant(0, scores.dtype), filter_value)
    if causal_from is not None and queries > 1:
        is_later = shapes.arange(keys) > shapes.reshape(shapes.arange(queries), (queries, 1)) + causal_from
        scores = Select(is_later, _LOWEST, scores)
    return scores


def _appended(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else shapes.concatenate(Cast(new.dtype, past), new, axis=2)


def _self_attention(
    projected: Tensor, sizes: Ints, heads: int, mask: Tensor | None, past: Tensor | None, bias: Tensor | None,
    scale: float, filter_value: float, is_causal: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`projected` holds queries, keys and values side by side. `past` and the second result stack keys on values."""
    parts = shapes.split(projected, 2, sizes or [projected.shape[2] // 3] * 3)
    query, key, value = (split_heads(part, heads) for part in parts)
    if past is not None:
        past_key, past_value = (shapes.squeeze(half, axes=(0,)) for half in shapes.split(past, 0, [1, 1]))
        key, value = _appended(past_key, key), _appended(past_value, value)
    causal_from = key.shape[2] - query.shape[2] if is_causal else None
    scores = _masked(attention_scores(query, key, scale), mask, filter_value, bias, causal_from)
    y = join_heads(grouped_matmul(softmax(scores), value))
    return (y, shapes.stack([key, value])) if key.shape == value.shape else (y,)


@contrib_op("Attention")
def attention(
    x: Tensor, weights: Tensor, bias: Tensor | None = None, mask: Tensor | None = None, past: Tensor | None = None,
    attention_bias: Tensor | None = None, past_sequence_length: Tensor | None = None, *,
    num_heads: int, qkv_hidden_sizes: Ints = (), scale: float = 0.0, mask_filter_value: float = _MASK_FILTER_VALUE,
    unidirectional: Flag = 0, do_rotary: Literal[0] = 0, rotary_embedding_dim: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    refuse_inputs(past_sequence_length=past_sequence_length)
    projected = with_bias(matmul(x, weights), bias)
    return _self_attention(
        projected, qkv_hidden_sizes, num_heads, mask, past, attention_bias, scale, mask_filter_value, unidirectional
    )


@contrib_op("QAttention", rounds=False)
def quantized_attention(
    x: Tensor, weights: Tensor, bias: Tensor, x_scale: Tensor, weights_scale: Tensor, mask: Tensor | None = None,
    x_zero: Tensor | None = None, weights_zero: Tensor | None = None, past: Tensor | None = None, *,
    num_heads: int, scale: float = 0.0, mask_filter_value: float = _MASK_FILTER_VALUE, unidirectional: Flag = 0,
    do_rotary: Literal[0] = 0, past_present_share_buffer: Literal[0] = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    projected = matmul_integer_to_float(x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    results = _self_attention(projected, (), num_heads, mask, past, None, scale, mask_filter_value, unidirectional)
    return tuple(Cast(bias.dtype, result) for result in results)


def _of_beams(cache: Tensor, origins: Tensor) -> Tensor:
    """`origins` is [searches, beams, tokens]. It says which beam of the same search has each token of a row."""
    batch, _, tokens, _ = cache.shape
    if origins.ndim != 3 or origins.shape[0] * origins.shape[1] != batch or origins.shape[2] < tokens:
        raise ShapeError(f"The cache_indirection {origins!r} does not fit the cache {cache!r}.")
    beams = origins.shape[1]
    safe = checked_indices(shapes.slice_(origins, axis=2, stop=tokens), [beams], negative=False)

    def element(row: Var, head: Var, token: Var, place: Var) -> Expr:
        return cache[row // beams * beams + safe[row // beams, row % beams, token], head, token, place]

    return compute(cache.shape, element)


def _in_buffer(buffer: Tensor, new: Tensor, used: int, origins: Tensor | None) -> tuple[Tensor, Tensor]:
    """The tokens to attend to, and the buffer with the new ones after those that are in use."""
    capacity, end = buffer.shape[2], used + new.shape[2]
    if used < 0 or end > capacity:
        raise ShapeError(f"The buffer {buffer!r} has no room for {new!r} after a past_sequence_length of {used}.")
    past, _, rest = shapes.split(buffer, 2, [used, end - used, capacity - end])
    updated = shapes.concatenate(_appended(past, new), Cast(new.dtype, rest), axis=2)
    attended = _appended(past if origins is None else _of_beams(past, origins), new)
    return attended, with_padding(updated, shapes.reshape(shapes.arange(capacity), (capacity, 1)) >= end)


@contrib_op("MultiHeadAttention", traits=PADDED)
def multi_head_attention(
    query: Tensor, key: Tensor | None = None, value: Tensor | None = None, bias: Tensor | None = None,
    mask: Tensor | None = None, attention_bias: Tensor | None = None, past_key: Tensor | None = None,
    past_value: Tensor | None = None, past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None, *,
    num_heads: int, scale: float = 0.0, mask_filter_value: float = _MASK_FILTER_VALUE, unidirectional: Flag = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Keys and values that already have a head axis come from a cache, and so have their bias in them."""
    if key is None or value is None:
        raise UnsupportedError("Keys or values that are packed into another input are not implemented.")
    if (past_key is None) != (past_value is None):
        raise ShapeError("It needs both past_key and past_value, or neither.")
    hidden, value_hidden = query.shape[2], value.shape[-1] * (num_heads if value.ndim == 4 else 1)
    biases = [None] * 3 if bias is None else shapes.split(bias, 0, [hidden, hidden, value_hidden])
    query, key, value = (
        x if x.ndim == 4 else split_heads(with_bias(x, own), num_heads)
        for x, own in zip((query, key, value), biases, strict=True)
    )
    if unidirectional and query.shape[2] not in (1, key.shape[2]):
        raise UnsupportedError("unidirectional is not implemented for keys of another length than the queries.")
    new = key.shape[2]
    if past_key is None or past_value is None:
        present_key, present_value = key, value
    elif past_sequence_length is None:
        refuse_inputs(cache_indirection=cache_indirection)
        present_key, present_value = key, value = _appended(past_key, key), _appended(past_value, value)
    else:
        (used,) = integers(past_sequence_length)
        key, present_key = _in_buffer(past_key, key, used, cache_indirection)
        value, present_value = _in_buffer(past_value, value, used, cache_indirection)
    causal_from = key.shape[2] - new if unidirectional else None
    scores = _masked(attention_scores(query, key, scale), mask, mask_filter_value, attention_bias, causal_from)
    return join_heads(grouped_matmul(softmax(scores), value)), present_key, present_value, scores
