"""Engram: a memory that is looked up by hashes of the last few tokens, and let in through a gate."""

import math

from reprokit import loops
from reprokit.dialects.onnx.rules.microsoft.common import Flag, contrib_op, require_shape
from reprokit.dialects.onnx.rules.microsoft.normalization import rms_normalized
from reprokit.dialects.onnx.rules.neural import EPSILON
from reprokit.ir.types import boolean
from reprokit.loops import Cast, Select, Tensor
from reprokit.ops import reduction, shapes
from reprokit.ops.lowering import check
from reprokit.ops.rules import wide

_LEAST_AGREEMENT = 1e-6


@contrib_op("NGramHashMapping", rounds=False)
def ngram_hash_mapping(
    ids: Tensor, multipliers: Tensor, table_sizes: Tensor, past: Tensor | None = None, offsets: Tensor | None = None,
    end_id: Tensor | None = None, segments: Tensor | None = None, *,
    max_ngram_size: int, n_head_per_ngram: int, pad_id: int, reset_on_eos: Flag = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """An n-gram does not reach back past the end of a text or the start of a segment. A filler stands in there."""
    (batch, tokens), reach = ids.shape, max_ngram_size - 1
    require_shape("vocab_sizes", table_sizes, (reach * n_head_per_ngram,))
    check(table_sizes <= 0, "vocab_sizes at position {position} is not positive.")
    filler = shapes.full((), pad_id, ids.dtype) if end_id is None else shapes.reshape(end_id, ())
    past = shapes.broadcast_to(filler, (batch, reach)) if past is None else past
    history = shapes.concatenate(require_shape("past_ids", past, (batch, reach)), ids, axis=1)
    if segments is not None:
        require_shape("segment_ids", segments, ids.shape)
        segments = shapes.pad(segments, before=(0, reach), after=(0, 0), mode="edge")

    def earlier(x: Tensor, distance: int) -> Tensor:
        return shapes.strided(x, 1, reach - distance, tokens)

    def product(x: Tensor, distance: int) -> Tensor:
        return x * shapes.slice_(multipliers, axis=0, start=distance, stop=distance + 1)

    mixed, is_cut, hashes = product(ids, 0), shapes.full(ids.shape, False, boolean), []
    for distance, sizes in enumerate(shapes.split(table_sizes, 0, [n_head_per_ngram] * reach), 1):
        if reset_on_eos and end_id is not None:
            is_cut |= loops.equal(earlier(history, distance), filler)
        if segments is not None:
            is_cut |= loops.not_equal(earlier(segments, distance), earlier(segments, distance - 1))
        mixed ^= product(Select(is_cut, filler, earlier(history, distance)), distance)
        hashes.append(loops.remainder(shapes.expand_dims(mixed, axes=(2,)), sizes))
    result = shapes.concatenate(*hashes, axis=2)
    result = result if offsets is None else result + require_shape("head_offsets", offsets, table_sizes.shape)
    return result, shapes.slice_(history, axis=1, start=tokens)


@contrib_op("EngramGate")
def engram_gate(
    key: Tensor, query: Tensor, value: Tensor, key_scale: Tensor, query_scale: Tensor,
    result_scale: Tensor | None = None, *, epsilon: float = EPSILON,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Each stream takes as much of the value as its query agrees with its key."""
    batch, tokens, streams, size = key.shape

    def normalized(x: Tensor, scale: Tensor) -> Tensor:
        return rms_normalized(wide(x), require_shape("norm_scale", scale, (streams, size)), epsilon)[0]

    products = normalized(key, key_scale) * normalized(require_shape("query", query, key.shape), query_scale)
    agreement = reduction.sum_(products, axes=(-1,), keepdims=True) / math.sqrt(size)
    gate = loops.sigmoid(loops.sign(agreement) * loops.sqrt(loops.maximum(abs(agreement), _LEAST_AGREEMENT)))
    y = gate * shapes.expand_dims(require_shape("value", value, (batch, tokens, size)), axes=(2,))
    return (y,) if result_scale is None else (y, normalized(Cast(key.dtype, y), result_scale))
