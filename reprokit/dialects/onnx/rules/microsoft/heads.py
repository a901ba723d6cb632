"""The steps of multi-head attention. Queries, keys and values are [batch, heads, tokens, head size]."""

import math

from reprokit.ir.types import ShapeError
from reprokit.loops import Tensor
from reprokit.ops import shapes
from reprokit.ops.contraction import matmul, swap_last_axes
from reprokit.ops.rules import wide


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, tokens, heads * head size]."""
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"{x!r} cannot be split into {heads} heads.")
    return shapes.move_axis(shapes.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, size = x.shape
    return shapes.reshape(shapes.move_axis(x, 1, 2), (batch, tokens, heads * size))


def grouped_matmul(x: Tensor, shared: Tensor) -> Tensor:
    """Each head of `shared` serves a run of consecutive heads of `x`, without being copied for each."""
    (batch, heads, tokens, size), groups = x.shape, shared.shape[1]
    if heads % groups or shared.shape[0] != batch:
        raise ShapeError(f"The heads of {x!r} cannot share those of {shared!r}.")
    product = matmul(shapes.reshape(wide(x), (batch, groups, heads // groups * tokens, size)), wide(shared))
    return shapes.reshape(product, (batch, heads, tokens, shared.shape[3]))


def score_scale(scale: float, head_size: int) -> float:
    """A scale of 0 stands for the default."""
    return scale or 1 / math.sqrt(head_size)


def attention_scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    return grouped_matmul(query, swap_last_axes(key)) * score_scale(scale, query.shape[3])
