"""Layers that carry a state of a fixed size in place of a growing cache, as in Mamba and Gated DeltaNet."""

from typing import Literal

from reprokit import loops
from reprokit.dialects.onnx.rules.microsoft.common import Flag, contrib_op, require_shape, required
from reprokit.dialects.onnx.rules.microsoft.heads import grouped_matmul, join_heads, score_scale, split_heads
from reprokit.dialects.onnx.rules.neural import conv
from reprokit.loops import Cast, Tensor, compute
from reprokit.ops import activations, shapes
from reprokit.ops.contraction import matmul, swap_last_axes
from reprokit.ops.control import row_at
from reprokit.ops.lowering import current
from reprokit.ops.rules import wide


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


@contrib_op("LinearAttention", rounds=False, ignored=["chunk_size"])
def linear_attention(
    query: Tensor, key: Tensor, value: Tensor, past: Tensor | None = None, decay: Tensor | None = None,
    beta: Tensor | None = None, *,
    q_num_heads: int, kv_num_heads: int, scale: float = 0.0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta", state_window: Literal[0] = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The state maps keys to values. A gate lets it fade, and the delta rule stores only what it does not yet give."""
    (batch, tokens, _), heads, key_size = query.shape, kv_num_heads, query.shape[2] // q_num_heads
    queries, values = _by_token(query, q_num_heads, heads), _by_token(value, heads, heads)
    keys = _by_token(key, key.shape[2] // key_size, heads)
    fading = rates = None
    if "gated" in update_rule:
        fading = swap_last_axes(loops.exp(_by_token(required("decay", decay), heads, heads)))
    if "delta" in update_rule:
        beta = required("beta", beta)
        rates = _by_token(beta, beta.shape[2], heads)

    def round_(token: Tensor, carried: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        state = carried[0] if fading is None else carried[0] * row_at(fading, token)
        stored = row_at(values, token)
        if rates is not None:
            stored = row_at(rates, token) * (stored - matmul(row_at(keys, token), state))
        state += swap_last_axes(row_at(keys, token)) * stored
        return None, [state], [grouped_matmul(row_at(queries, token), state) * score_scale(scale, key_size)]

    shape = (batch, heads, key_size, values.shape[4])
    start = shapes.full(shape, 0, values.dtype) if past is None else wide(require_shape("past_state", past, shape))
    (state,), stacked = current().loop(None, [start], round_, tokens)
    y = stacked[0] if stacked else shapes.full((0, *queries.shape[1:4], shape[3]), 0, values.dtype)
    y = join_heads(shapes.move_axis(shapes.squeeze(y, axes=(3,)), 0, 2))
    return Cast(query.dtype, y), Cast(query.dtype if past is None else past.dtype, state)
