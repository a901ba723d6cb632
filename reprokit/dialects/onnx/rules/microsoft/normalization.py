"""Layer normalisation and its root-mean-square form, fused with the sums and lookups that precede them."""

from typing import Any, Literal

from reprokit import loops
from reprokit.dialects.onnx.rules.microsoft.common import Flag, contrib_op, require_shape, required, with_bias
from reprokit.dialects.onnx.rules.neural import EPSILON
from reprokit.dialects.onnx.rules.quantization import dequantize_linear
from reprokit.ir.types import ShapeError, float32, int32
from reprokit.loops import Cast, Tensor
from reprokit.ops import activations, reduction, shapes
from reprokit.ops.indexing import take
from reprokit.ops.rules import normalize_axis, wide

_BERT_EPSILON = 9.999999960041972e-13


def rms_normalized(x: Tensor, scale: Tensor, epsilon: float, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The result, and the reciprocal of the root mean square."""
    square = reduction.mean(x * x, axes=tuple(range(normalize_axis(axis, x.ndim), x.ndim)), keepdims=True)
    reciprocal = 1 / loops.sqrt(square + epsilon)
    return x * reciprocal * Cast(square.dtype, scale), reciprocal


def _layer_normalized(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    standard, centre, reciprocal = reduction.standardize(x, (-1,), epsilon)
    return with_bias(standard * require_shape("gamma", gamma, x.shape[-1:]), beta), centre, reciprocal


@contrib_op("SimplifiedLayerNormalization", domain="", rounds=False)
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = EPSILON, stash_type: Literal[1] = 1
) -> tuple[Tensor, Tensor]:
    y, reciprocal = rms_normalized(x, scale, epsilon, axis)
    return Cast(scale.dtype, y), Cast(float32, reciprocal)


def _skip_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    """One `skip` may serve the whole batch."""
    return with_bias(x + require_shape("skip", skip, x.shape, (1, *x.shape[-2:])[-x.ndim :], x.shape[-2:]), bias)


@contrib_op("SkipLayerNormalization", rounds=False)
def skip_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None = None, bias: Tensor | None = None, *,
    epsilon: float = _BERT_EPSILON,
) -> tuple[Tensor, ...]:  # fmt: skip
    total = _skip_sum(x, skip, bias)
    y, centre, reciprocal = _layer_normalized(total, gamma, beta, epsilon)
    return Cast(x.dtype, y), Cast(float32, centre), Cast(float32, reciprocal), Cast(x.dtype, total)


@contrib_op("SkipSimplifiedLayerNormalization", rounds=False)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = _BERT_EPSILON
) -> tuple[Tensor, ...]:
    """Nothing is subtracted, so the mean that it reports is zero."""
    total = _skip_sum(x, skip, bias)
    y, reciprocal = rms_normalized(total, require_shape("gamma", gamma, x.shape[-1:]), epsilon)
    return Cast(x.dtype, y), shapes.full(reciprocal.shape, 0, float32), Cast(float32, reciprocal), Cast(x.dtype, total)


@contrib_op("GatedRMSNorm")
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu", epsilon: float = EPSILON,
) -> Tensor:  # fmt: skip
    """The last axis holds whole heads, each as long as `scale` and normalised by itself."""
    heads = shapes.reshape(x, (*x.shape[:-1], x.shape[-1] // scale.size, scale.size))
    gate = wide(require_shape("gate", gate, x.shape))
    opening = loops.sigmoid(gate) if activation == "sigmoid" else activations.swish(gate)
    return shapes.reshape(rms_normalized(heads, scale, epsilon)[0], x.shape) * opening


def _look_up(ids: Tensor, table: Tensor) -> Tensor:
    return take(table, ids, negative=False)


def _positions(ids: Tensor, position_ids: Tensor | None) -> Tensor:
    if ids.ndim != 2:
        raise ShapeError(f"Its input_ids are {ids!r}, which does not have two axes.")
    if position_ids is None:
        return shapes.arange(ids.shape[1])
    return require_shape("position_ids", position_ids, ids.shape, (1, ids.shape[1]))


def _mask_index(ids: Tensor, mask: Tensor | None) -> Tensor:
    """The number of tokens in each row."""
    if mask is None:
        return shapes.full(ids.shape[:1], 0, int32)
    return reduction.sum_(Cast(int32, loops.equal(require_shape("mask", mask, ids.shape), 1)), axes=(1,))


@contrib_op("EmbedLayerNormalization", rounds=False)
def embed_layer_normalization(
    ids: Tensor, segment_ids: Tensor | None, words: Tensor, positions: Tensor, segments: Tensor | None, gamma: Tensor,
    beta: Tensor, mask: Tensor | None = None, position_ids: Tensor | None = None, *,
    epsilon: float = _BERT_EPSILON, mask_index_type: Flag = 1,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`mask_index_type` only tells shape inference whether there is a second output."""
    total = _look_up(ids, words) + _look_up(_positions(ids, position_ids), positions)
    if segment_ids is not None:
        total += _look_up(require_shape("segment_ids", segment_ids, ids.shape), required("segment_embedding", segments))
    y = _layer_normalized(total, gamma, beta, epsilon)[0]
    return Cast(words.dtype, y), _mask_index(ids, mask), Cast(words.dtype, total)


@contrib_op("QEmbedLayerNormalization", rounds=False)
def quantized_embed_layer_normalization(
    ids: Tensor, segment_ids: Tensor | None, words: Tensor, positions: Tensor, segments: Tensor | None, gamma: Tensor,
    beta: Tensor, mask: Tensor | None, *parameters: Tensor, epsilon: float = _BERT_EPSILON,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`parameters` are the scales of the five quantized inputs, and then their zero points."""
    quantized = zip((words, positions, segments, gamma, beta), parameters[:5], parameters[5:], strict=True)
    tables: list[Any] = [None if x is None else dequantize_linear(x, scale, zero) for x, scale, zero in quantized]
    words, positions, segments, gamma, beta = tables
    return embed_layer_normalization(ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon)[
        :2
    ]
