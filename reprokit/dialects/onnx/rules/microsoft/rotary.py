"""Rotary position embedding: each pair of a head's elements is turned by an angle that grows with the position."""

from typing import Literal

from reprokit.dialects.onnx.rules.microsoft.common import Flag, contrib_op, require_shape
from reprokit.dialects.onnx.rules.microsoft.heads import join_heads, split_heads
from reprokit.errors import UnsupportedError
from reprokit.ir.types import ShapeError
from reprokit.loops import Expr, Select, Tensor, Var, compute
from reprokit.ops import shapes
from reprokit.ops.indexing import take
from reprokit.ops.rules import Ints, only, wide


def table_rows(tables: tuple[Tensor, Tensor], positions: Tensor) -> list[Tensor]:
    """The cosines and the sines at these positions."""
    require_shape("sin_cache", tables[1], tables[0].shape)
    return [wide(take(table, positions, negative=False)) for table in tables]


def rotated(x: Tensor, cosines: Tensor, sines: Tensor, is_interleaved: int, size: int) -> Tensor:
    """`x` is [batch, heads, tokens, head size], and the angles are [batch, tokens, pairs].

    The first `size` elements of a head are turned. A pair is two neighbours, or else one element from each half.
    """
    pairs = size // 2
    if size % 2 or size > x.shape[3] or cosines.ndim != 3 or pairs > cosines.shape[2]:
        raise ShapeError(f"{size} elements of each head of {x!r} cannot be turned by the angles {cosines!r}.")
    if pairs < cosines.shape[2]:
        raise UnsupportedError("A cos_cache that is wider than half of rotary_embedding_dim is not implemented.")

    def element(batch: Var, head: Var, token: Var, place: Var) -> Expr:
        pair, side = (place // 2, place % 2) if is_interleaved else (place % pairs, place // pairs)
        other = 2 * pair + 1 - side if is_interleaved else pair + pairs * (1 - side)
        own_part = x[batch, head, token, place] * cosines[batch, token, pair]
        other_part = x[batch, head, token, other] * sines[batch, token, pair]
        return own_part + Select(side == 0, -other_part, other_part)

    turned = compute((*x.shape[:3], size), element)
    return shapes.concatenate(turned, wide(shapes.slice_(x, axis=3, start=size)), axis=3)


def consecutive_positions(first: Tensor, batch: int, tokens: int) -> Tensor:
    return compute((batch, tokens), lambda _, token: only(first) + token)


def _embedded(x: Tensor, angles: list[Tensor], heads: int, size: int, is_interleaved: int) -> Tensor:
    """`x` has a head axis before its tokens, or none. Without `heads`, the tables tell the size of a head."""
    by_head = x if x.ndim == 4 else split_heads(x, heads or x.shape[2] // (2 * angles[0].shape[2]))
    y = rotated(by_head, angles[0], angles[1], is_interleaved, size or by_head.shape[3])
    return y if x.ndim == 4 else join_heads(y)


@contrib_op("RotaryEmbedding")
def rotary_embedding(
    x: Tensor, positions: Tensor, cos_cache: Tensor, sin_cache: Tensor, *,
    interleaved: Flag = 0, num_heads: int = 0, rotary_embedding_dim: int = 0, scale: float = 1.0,
    is_packed_batching: Literal[0] = 0,
) -> Tensor:  # fmt: skip
    """A single position is that of the first token."""
    if scale != 1:
        raise UnsupportedError("A scale other than 1 is not implemented.")
    shape = x.shape[0], x.shape[-2]
    if positions.size == 1 and positions.ndim < 2:
        positions = consecutive_positions(positions, *shape)
    angles = table_rows((cos_cache, sin_cache), require_shape("position_ids", positions, shape))
    return _embedded(x, angles, num_heads, rotary_embedding_dim, interleaved)


@contrib_op("MRotaryEmbedding")
def multimodal_rotary_embedding(
    x: Tensor, positions: Tensor, cos_cache: Tensor, sin_cache: Tensor, *,
    mrope_section: Ints, mrope_layout: Flag = 0, interleaved: Flag = 0, num_heads: int = 0,
    rotary_embedding_dim: int = 0, scale: float = 1.0, is_packed_batching: Literal[0] = 0,
) -> Tensor:  # fmt: skip
    """A token has a position in time, in height and in width. Each pair of elements follows one of the three."""
    in_time, in_height, in_width = mrope_section

    def stream(pair: Var) -> Expr:
        if mrope_layout:
            return Select(pair < 3 * Select(pair % 3 == 1, in_height, in_width), pair % 3, 0)
        return Select(pair < in_time, 0, Select(pair < in_time + in_height, 1, 2))

    def combined(rows: Tensor) -> Tensor:
        return compute(rows.shape[1:], lambda batch, token, pair: rows[stream(pair), batch, token, pair]) * scale

    streams = table_rows((cos_cache, sin_cache), require_shape("position_ids", positions, (3, x.shape[0], x.shape[-2])))
    return _embedded(x, list(map(combined, streams)), num_heads, rotary_embedding_dim, interleaved)
