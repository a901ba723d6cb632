"""Sums, means and maxima over bags of embeddings."""

from typing import Literal

from reprokit import loops
from reprokit.dialects.torch.rules import views
from reprokit.dialects.torch.rules.creation import bookkeeping, full
from reprokit.dialects.torch.rules.indexing import embedding
from reprokit.dialects.torch.rules.ordering import search_sorted
from reprokit.dialects.torch.rules.promotion import cast
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.scattering import index_add, index_reduce
from reprokit.ir.types import int64
from reprokit.loops import Cast, Select, Tensor
from reprokit.ops import shapes
from reprokit.ops.rules import wide
from reprokit.ops.traits import PADDED

_SUM, _MEAN, _MAX = range(3)


@aten("embedding_bag _embedding_bag{,_forward_only}", PADDED, ["scale_grad_by_freq", "sparse"])
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: Literal[0, 1, 2] = 0,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    count, rows = offsets.size - include_last_offset, wide(embedding(weight, indices))
    bags = search_sorted(Cast(int64, offsets), shapes.arange(indices.size), right=True) - 1
    if padding_idx >= 0:
        # Padding goes into one more bag, which is dropped.
        bags = Select(loops.equal(Cast(int64, indices), padding_idx), count, bags)
    if per_sample_weights is not None:
        rows *= views.unsqueeze(per_sample_weights, 1)
    zeros = full((count + 1, weight.shape[1]), 0, rows.dtype)
    if mode == _SUM:
        combined = index_add(zeros, 0, bags, rows)
    else:
        combined = index_reduce(zeros, 0, bags, rows, "mean" if mode == _MEAN else "amax", include_self=False)
    return (cast(views.narrow(combined, 0, 0, count), weight.dtype), *bookkeeping(1))


@aten("embedding_bag.padding_idx", PADDED, ["scale_grad_by_freq", "sparse"])
def embedding_bag_with_padding(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: Literal[0, 1, 2],
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> tuple[Tensor, ...]:
    """In this form a negative `padding_idx` counts from the end."""
    row = -1 if padding_idx is None else views.position_in(weight, 0, padding_idx)
    return embedding_bag(weight, indices, offsets, mode, per_sample_weights, include_last_offset, row)
