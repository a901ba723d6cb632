"""Layers that carry a state of a fixed size in place of a growing cache, as in Mamba and Gated DeltaNet."""

import math
from typing import Literal

from reprokit import loops
from reprokit.dialects.onnx.rules.microsoft.common import Flag, contrib_op, refuse_inputs, require_shape, required
from reprokit.dialects.onnx.rules.microsoft.heads import grouped_matmul, join_heads, score_scale, split_heads
from reprokit.dialects.onnx.rules.neural import conv
from reprokit.ir.types import ShapeError
from reprokit.loops import Cast, Tensor, compute
from reprokit.ops import activations, reduction, shapes
from reprokit.ops.contraction import matmul, swap_last_axes
from reprokit.ops.control import row_at
from reprokit.ops.lowering import current
from reprokit.ops.rules import wide

UpdateRule = Literal["linear", "gated", "delta", "gated_delta"]
_LEAST_SQUARED_LENGTH = 1e-12


@contrib_op("CausalConvWithState")
def causal_conv_with_state(
    x: Tensor, weights: Tensor, bias: Tensor | None = None, past: Tensor | None = None, *,
    activation: Literal["none", "silu", "swish"] = "none", dilation: int = 1, channels_last: Flag = 0,
    ndim: Literal[1] = 1, state_window: Literal[0] = 0, state_length: Literal[0] = 0,
    state_channels_last: Literal[-1] = -1, state_update_capacity: Literal[0] = 0, input_channels: Literal[0] = 0,
    input_channel_offset: Literal[0] = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A depthwise convolution over tokens. The state is the earlier tokens that the kernel still reaches."""
    channels, reach, trailing = weights.shape[0], (weights.shape[2] - 1) * dilation, x.shape[2:]

    def inward(tensor: Tensor) -> Tensor:
        return swap_last_axes(shapes.reshape(tensor, (*tensor.shape[:2], channels))) if channels_last else tensor

    def outward(tensor: Tensor) -> Tensor:
        if not channels_last:
            return tensor
        return shapes.reshape(swap_last_axes(tensor), (tensor.shape[0], tensor.shape[2], *trailing))

    shape = (x.shape[0], channels, reach)
    earlier = shapes.full(shape, 0, x.dtype) if past is None else require_shape("past_state", inward(past), shape)
    joined = shapes.concatenate(earlier, inward(x), axis=2)
    y = conv(joined, weights, bias, dilations=(dilation,), group=channels)
    present = shapes.slice_(joined, axis=2, start=joined.shape[2] - reach)
    return outward(y if activation == "none" else activations.swish(y)), outward(present)


@contrib_op("LinearAttentionGate")
def linear_attention_gate(a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None = None) -> tuple[Tensor, ...]:
    decay = scale * activations.softplus(wide(a) + bias)
    return (decay,) if b is None else (decay, loops.sigmoid(b))


def _by_token(x: Tensor, heads: int, wanted_heads: int) -> Tensor:
    """[tokens, batch, heads, 1, head size]. If there are too few heads, each is repeated."""
    split = split_heads(wide(x), heads)
    (batch, _, tokens, size), repeats = split.shape, max(wanted_heads // heads, 1)
    shape = (tokens, batch, heads * repeats, 1, size)
    return compute(shape, lambda token, row, head, _, place: split[row, head // repeats, token, place])


def _recurrence(
    queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor | None, rates: Tensor | None, past: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The state maps keys to values. A gate lets it fade, and the delta rule stores only what it does not yet give.

    The operands are laid out by `_by_token`. The results are [batch, tokens, heads * head size] and the last state.
    """
    (tokens, batch, heads, _, value_size), key_size = values.shape, queries.shape[4]
    fading = None if decays is None else swap_last_axes(loops.exp(decays))

    def round_(token: Tensor, carried: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        state = carried[0] if fading is None else carried[0] * row_at(fading, token)
        stored = row_at(values, token)
        if rates is not None:
            stored = row_at(rates, token) * (stored - matmul(row_at(keys, token), state))
        state += swap_last_axes(row_at(keys, token)) * stored
        return None, [state], [grouped_matmul(row_at(queries, token), state) * score_scale(scale, key_size)]

    shape = (batch, heads, key_size, value_size)
    start = shapes.full(shape, 0, values.dtype) if past is None else wide(require_shape("past_state", past, shape))
    (state,), stacked = current().loop(None, [start], round_, tokens)
    y = stacked[0] if stacked else shapes.full((0, *queries.shape[1:4], value_size), 0, values.dtype)
    return join_heads(shapes.move_axis(shapes.squeeze(y, axes=(3,)), 0, 2)), state


@contrib_op("LinearAttention", rounds=False, ignored=["chunk_size"])
def linear_attention(
    query: Tensor, key: Tensor, value: Tensor, past: Tensor | None = None, decay: Tensor | None = None,
    beta: Tensor | None = None, *,
    q_num_heads: int, kv_num_heads: int, scale: float = 0.0, update_rule: UpdateRule = "gated_delta",
    state_window: Literal[0] = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    heads, key_size = kv_num_heads, query.shape[2] // q_num_heads
    queries, values = _by_token(query, q_num_heads, heads), _by_token(value, heads, heads)
    keys = _by_token(key, key.shape[2] // key_size, heads)
    decays = _by_token(required("decay", decay), heads, heads) if "gated" in update_rule else None
    rates = None
    if "delta" in update_rule:
        beta = required("beta", beta)
        rates = _by_token(beta, beta.shape[2], heads)
    y, state = _recurrence(queries, keys, values, decays, rates, past, scale)
    return Cast(query.dtype, y), Cast(query.dtype if past is None else past.dtype, state)


def _unpacked(packed: Tensor, state: Tensor) -> list[Tensor]:
    """Queries, keys and values, each with an axis of heads. Only the state's shape tells their sizes."""
    _, heads, value_size, key_size = state.shape
    width = (packed.shape[-1] - heads * value_size) // 2
    parts = shapes.split(packed, packed.ndim - 1, [width, width, heads * value_size])
    sizes = key_size, key_size, value_size
    return [shapes.reshape(x, (*x.shape[:-1], -1, size)) for x, size in zip(parts, sizes, strict=True)]


def _unit_length(x: Tensor) -> Tensor:
    return x * (1 / loops.sqrt(reduction.sum_(x * x, axes=(-1,), keepdims=True) + _LEAST_SQUARED_LENGTH))


def _activated_decays(raw: Tensor, log_rates: Tensor, bias: Tensor, lower_bound: float | None) -> Tensor:
    """With `lower_bound` it is a scaled sigmoid, and otherwise a scaled softplus."""
    heads = raw.shape[2]
    rates, shifted = loops.exp(shapes.reshape(log_rates, (heads, 1, 1))), raw + shapes.reshape(bias, (heads, 1, -1))
    return (
        -rates * activations.softplus(shifted) if lower_bound is None else lower_bound * loops.sigmoid(rates * shifted)
    )


@contrib_op("GatedDeltaNet", rounds=False, ignored=["chunk_size"])
def gated_delta_net(
    query: Tensor, key: Tensor | None = None, value: Tensor | None = None, offsets: Tensor | None = None,
    decay: Tensor | None = None, beta: Tensor | None = None, past: Tensor | None = None, a_log: Tensor | None = None,
    dt_bias: Tensor | None = None, capture_count: Tensor | None = None, is_capturing: Tensor | None = None, *,
    update_rule: UpdateRule = "gated_delta", scale: float = 0.0, qk_l2_norm: Flag = 0,
    gate_activation: Literal["none", "softplus", "qwen", "sigmoid", "kda"] = "none", gate_lower_bound: float = -5.0,
    beta_activation: Literal["none", "sigmoid"] = "none", state_update_capacity: Literal[0] = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """LinearAttention with its gates fused in and its state transposed. The batch and the tokens may be one axis."""
    refuse_inputs(cu_seqlens=offsets, capture_count=capture_count)
    if key is None and value is None:
        query, key, value = _unpacked(query, required("initial_state", past))
    key, value = require_shape("key", required("key", key), query.shape), required("value", value)
    *leading, heads, _ = value.shape
    batch = leading[0] if len(leading) == 2 else required("initial_state", past).shape[0]
    if heads % query.shape[-2]:
        raise ShapeError(f"The heads of {value!r} cannot share those of {query!r}.")

    def by_token(x: Tensor, own_heads: int = heads) -> Tensor:
        return _by_token(shapes.reshape(x, (batch, math.prod(leading) // batch, -1)), own_heads, heads)

    queries, keys = (by_token(x, query.shape[-2]) for x in (query, key))
    if qk_l2_norm:
        queries, keys = _unit_length(queries), _unit_length(keys)
    decays = by_token(required("decay", decay)) if "gated" in update_rule else None
    if decays is not None and gate_activation != "none":
        bound = gate_lower_bound if gate_activation in ("sigmoid", "kda") else None
        decays = _activated_decays(decays, required("a_log", a_log), required("dt_bias", dt_bias), bound)
    rates = by_token(required("beta", beta)) if "delta" in update_rule else None
    if rates is not None and beta_activation == "sigmoid":
        rates = loops.sigmoid(rates)
    start = None if past is None else swap_last_axes(past)
    y, state = _recurrence(queries, keys, by_token(value), decays, rates, start, scale)
    return Cast(query.dtype, shapes.reshape(y, value.shape)), swap_last_axes(state)
