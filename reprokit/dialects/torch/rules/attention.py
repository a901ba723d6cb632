"""Scaled dot-product attention, and its gradient."""

import math

from reprokit import loops
from reprokit.dialects.torch.rules.activations import softmax_or_zeros
from reprokit.dialects.torch.rules.creation import bookkeeping
from reprokit.dialects.torch.rules.narrow_steps import with_narrow_steps
from reprokit.dialects.torch.rules.promotion import cast
from reprokit.dialects.torch.rules.rearranging import repeat_interleave
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.sampling import dropped
from reprokit.dialects.torch.rules.traits import random_if
from reprokit.dialects.torch.rules.views import unflatten
from reprokit.errors import UnsupportedError
from reprokit.ir.types import boolean
from reprokit.loops import Cast, Select, Tensor, compute
from reprokit.ops import reduction
from reprokit.ops.contraction import matmul, swap_last_axes
from reprokit.ops.lowering import current
from reprokit.ops.rules import wide
from reprokit.ops.traits import PADDED

_SAVED_BY_KERNELS = ("logsumexp", "cum_seq_q", "cum_seq_k", "max_q", "max_k", "philox_seed", "philox_offset")


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values, of which several heads of the query may share one."""
    is_shared = x.ndim > 2 and query.ndim > 2 and 1 < x.shape[-3] < query.shape[-3]
    return wide(repeat_interleave(x, query.shape[-3] // x.shape[-3], -3) if is_shared else x)


def _scale_of(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    scores = matmul(wide(query), swap_last_axes(_for_each_head(key, query))) * _scale_of(query, scale)
    if mask is not None:
        is_flag = mask.dtype is boolean
        scores += Select(mask, loops.constant(0, scores.dtype), -math.inf) if is_flag else Cast(scores.dtype, mask)
    if is_causal:
        scores = Select(compute(scores.shape[-2:], lambda row, column: column <= row), scores, -math.inf)
    return scores


def _attended(scores: Tensor, value: Tensor, query: Tensor, dropout_p: float = 0) -> Tensor:
    """Fused kernels round the weights to the narrow type. The plain one does not."""
    weights = dropped(softmax_or_zeros(scores, -1), dropout_p)
    return cast(matmul(with_narrow_steps(weights, query.dtype), _for_each_head(value, query)), query.dtype)


@aten("scaled_dot_product_attention", random_if(lambda given: given.get("dropout_p", 0) != 0), ["enable_gqa"])
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    return _attended(_scores(query, key, attn_mask, is_causal, scale), value, query, dropout_p)


def _require_no_dropout(chance: float) -> None:
    if chance:
        raise UnsupportedError("Dropout inside a fused kernel is not supported.")


@aten("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    _require_no_dropout(dropout_p)
    scores = _scores(query, key, attn_mask, is_causal, scale)
    totals = reduction.log_sum_exp(scores, axes=(-1,), keepdims=False)
    return _attended(scores, value, query), Select(loops.equal(totals, -math.inf), 0, totals)


@aten("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    _require_no_dropout(dropout_p)
    weights = loops.exp(_scores(query, key, attn_mask, is_causal, scale) - unflatten(logsumexp, -1, (-1, 1)))
    return _gradients(wide(grad_out), query, key, value, out, weights, scale)[:3]


def _gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, weights: Tensor, scale: float | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Those of the query, the key, the value and the scores."""

    def summed_over_heads(shared: Tensor, like: Tensor) -> Tensor:
        return cast(reduction.sum_(unflatten(shared, -3, (like.shape[-3], -1)), axes=(-3,)), like.dtype)

    by_weights = matmul(grad, swap_last_axes(_for_each_head(value, query)))
    by_scores = weights * (by_weights - reduction.sum_(grad * out, axes=(-1,), keepdims=True))
    by_products = with_narrow_steps(by_scores, query.dtype) * _scale_of(query, scale)
    return (
        cast(matmul(by_products, _for_each_head(key, query)), query.dtype),
        summed_over_heads(matmul(swap_last_axes(by_products), wide(query)), key),
        summed_over_heads(matmul(swap_last_axes(with_narrow_steps(weights, query.dtype)), grad), value),
        cast(by_scores, query.dtype),
    )


def _scores_on_gpu(
    query: Tensor, key: Tensor, bias: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None
) -> Tensor:
    _require_no_dropout(dropout_p)
    if is_causal and query.shape[-2] != key.shape[-2]:
        raise UnsupportedError("The GPU's kernels differ in where they put a causal mask that is not square.")
    return _scores(query, key, bias, is_causal, scale)


@aten("_scaled_dot_product_{flash,efficient,cudnn}_attention", PADDED, ["compute_log_sumexp", "return_debug_mask"])
def attention_on_gpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    scores = _scores_on_gpu(query, key, attn_bias, dropout_p, is_causal, scale)
    return _attended(scores, value, query), *bookkeeping(1)


@aten(
    "_scaled_dot_product_{flash,efficient,cudnn}_attention_backward",
    ignored=(*_SAVED_BY_KERNELS, "grad_input_mask"),
)
def attention_on_gpu_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    dropout_p: float,
    is_causal: bool = False,
    grad_out: Tensor | None = None,
    grad_out__: Tensor | None = None,
    attn_bias: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """The weights are computed anew, since each kernel lays out its saved sums in its own way."""
    (grad,) = (wide(own) for own in (grad_out, grad_out__) if own is not None)
    weights = softmax_or_zeros(_scores_on_gpu(query, key, attn_bias, dropout_p, is_causal, scale), -1)
    return _gradients(grad, query, key, value, out, weights, scale)[: 3 + ("efficient" in current().op.kind)]
