"""Loss functions and their gradients."""

import math
from collections.abc import Callable
from typing import Literal

from reprokit import loops
from reprokit.dialects.torch.rules import views
from reprokit.dialects.torch.rules.activations import log_softmax
from reprokit.dialects.torch.rules.arithmetic import subtract
from reprokit.dialects.torch.rules.functions import times_log
from reprokit.dialects.torch.rules.promotion import cast, float_type, floating, pointwise
from reprokit.dialects.torch.rules.reductions import mean, pairwise_distance, sum_
from reprokit.dialects.torch.rules.registration import aten
from reprokit.ir.types import int64
from reprokit.loops import Cast, Expr, Select, Tensor, compute
from reprokit.ops import activations, indexing, shapes
from reprokit.ops.reduction import along_axis
from reprokit.ops.rules import replaced, wide

Reduction = Literal[0, 1, 2]
_NONE, _MEAN = 0, 1
_LEAST_LOG, _TINY = -100, 1e-12


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else mean(losses) if reduction == _MEAN else sum_(losses)


def _backward(slope: Callable[..., Expr], grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    count = max(x.size, 1) if reduction == _MEAN else 1
    return pointwise(lambda outer, a, b: outer * slope(a, b) / count, (grad, x, target), x.dtype)


@aten("mse_loss")
def squared_error(x: Tensor, target: Tensor, reduction: Reduction = 1) -> Tensor:
    return _reduced(floating(lambda a, b: (a - b) * (a - b), x, target), reduction)


@aten("mse_loss_backward")
def squared_error_backward(grad_output: Tensor, x: Tensor, target: Tensor, reduction: Reduction) -> Tensor:
    return _backward(lambda a, b: 2 * (a - b), grad_output, x, target, reduction)


@aten("l1_loss")
def absolute_error(x: Tensor, target: Tensor, reduction: Reduction = 1) -> Tensor:
    return _reduced(pointwise(lambda a, b: abs(a - b), (x, target)), reduction)


@aten("smooth_l1_loss")
def smooth_l1(x: Tensor, target: Tensor, reduction: Reduction = 1, beta: float = 1.0) -> Tensor:
    def element(a: Expr, b: Expr) -> Expr:
        return Select(abs(a - b) < beta, 0.5 * (a - b) * (a - b) / beta, abs(a - b) - 0.5 * beta)

    return _reduced(floating(element, x, target), reduction)


@aten("smooth_l1_loss_backward")
def smooth_l1_backward(grad_output: Tensor, x: Tensor, target: Tensor, reduction: Reduction, beta: float) -> Tensor:
    def slope(a: Expr, b: Expr) -> Expr:
        return Select(abs(a - b) < beta, (a - b) / beta, loops.sign(a - b))

    return _backward(slope, grad_output, x, target, reduction)


@aten("huber_loss")
def huber(x: Tensor, target: Tensor, reduction: Reduction = 1, delta: float = 1.0) -> Tensor:
    def element(a: Expr, b: Expr) -> Expr:
        return Select(abs(a - b) < delta, 0.5 * (a - b) * (a - b), delta * (abs(a - b) - 0.5 * delta))

    return _reduced(floating(element, x, target), reduction)


@aten("huber_loss_backward")
def huber_backward(grad_output: Tensor, x: Tensor, target: Tensor, reduction: Reduction, delta: float) -> Tensor:
    return _backward(lambda a, b: loops.clip(a - b, -delta, delta), grad_output, x, target, reduction)


@aten("soft_margin_loss")
def soft_margin(x: Tensor, target: Tensor, reduction: Reduction = 1) -> Tensor:
    return _reduced(
        floating(lambda a, b: loops.log1p(cast(loops.exp(cast(-a * b, x.dtype)), x.dtype)), x, target), reduction
    )


@aten("soft_margin_loss_backward")
def soft_margin_backward(grad_output: Tensor, x: Tensor, target: Tensor, reduction: Reduction) -> Tensor:
    return _backward(lambda a, b: -b * loops.sigmoid(-a * b), grad_output, x, target, reduction)


def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else pointwise(lambda a, b: a * b, (x, weight), x.dtype)


@aten("binary_cross_entropy")
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: Reduction = 1) -> Tensor:
    def element(a: Expr, b: Expr) -> Expr:
        return (b - 1) * loops.maximum(loops.log1p(-a), _LEAST_LOG) - b * loops.maximum(loops.log(a), _LEAST_LOG)

    return _reduced(_weighted(floating(element, x, target), weight), reduction)


@aten("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    grad_output: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: Reduction = 1
) -> Tensor:
    grad = _backward(lambda a, b: (a - b) / loops.maximum((1 - a) * a, _TINY), grad_output, x, target, reduction)
    return _weighted(grad, weight)


@aten("binary_cross_entropy_with_logits")
def binary_cross_entropy_of_logits(
    x: Tensor, target: Tensor, weight: Tensor | None = None, pos_weight: Tensor | None = None, reduction: Reduction = 1
) -> Tensor:
    def element(a: Expr, b: Expr, positive: Expr) -> Expr:
        return (1 - b) * a + activations.softplus(-a) * ((positive - 1) * b + 1)

    losses = pointwise(element, (x, target, 1 if pos_weight is None else pos_weight), target.dtype)
    return _reduced(_weighted(losses, weight), reduction)


@aten("kl_div")
def kl_divergence(x: Tensor, target: Tensor, reduction: Reduction = 1, log_target: bool = False) -> Tensor:
    losses = floating(lambda a, b: loops.exp(b) * (b - a) if log_target else times_log(b, b) - b * a, x, target)
    return _reduced(losses, reduction)


@aten("poisson_nll_loss")
def poisson(x: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: Reduction) -> Tensor:
    def element(a: Expr, b: Expr) -> Expr:
        loss = loops.exp(a) - b * a if log_input else a - b * loops.log(a + eps)
        return loss + Select(b <= 1, 0, b * loops.log(b) - b + 0.5 * loops.log(2 * math.pi * b)) if full else loss

    return _reduced(floating(element, x, target), reduction)


@aten("margin_ranking_loss")
def margin_ranking(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: Reduction = 1
) -> Tensor:
    gap = pointwise(lambda a, b, sign: -sign * (a - b), (input1, input2, target))
    return _reduced(floating(lambda a: loops.maximum(a + margin, 0), gap), reduction)


@aten("hinge_embedding_loss")
def hinge_embedding(x: Tensor, target: Tensor, margin: float = 1.0, reduction: Reduction = 1) -> Tensor:
    apart = Select(loops.not_equal(target, 1), loops.maximum(subtract(margin, x), 0), 0)
    return _reduced(cast(apart + Select(loops.not_equal(target, -1), x, 0), x.dtype), reduction)


@aten("cosine_embedding_loss")
def cosine_embedding(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: Reduction = 1
) -> Tensor:
    dtype = float_type(input1, input2)
    a, b, sign = (wide(cast(each, dtype)) for each in (input1, input2, target))
    cosine = sum_(a * b, -1) / loops.sqrt((sum_(a * a, -1) + _TINY) * (sum_(b * b, -1) + _TINY))
    apart = Select(loops.equal(sign, -1), loops.maximum(cosine - margin, 0), 0)
    return _reduced(cast(Select(loops.equal(sign, 1), 1 - cosine, apart), dtype), reduction)


@aten("triplet_margin_loss")
def triplet_margin(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: Reduction = 1,
) -> Tensor:
    near, far = pairwise_distance(anchor, positive, p, eps), pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = floating(loops.minimum, far, pairwise_distance(positive, negative, p, eps))
    return _reduced(floating(lambda a, b: loops.maximum(margin + a - b, 0), near, far), reduction)


def _class_axis(x: Tensor) -> int:
    return int(x.ndim > 1)


def _classes(x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """With an axis of 1 for the classes: whether each target counts, its class (0 if not) and its weight."""
    labels = shapes.reshape(Cast(int64, target), replaced(x.shape, _class_axis(x), 1))
    counts = loops.not_equal(labels, ignore_index)
    labels = indexing.checked_indices(Select(counts, labels, 0), [x.shape[_class_axis(x)]], negative=False)
    weights = Cast(wide(x).dtype, counts) if weight is None else Select(counts, indexing.take(wide(weight), labels), 0)
    return counts, labels, weights


def _by_total_weight(losses: Tensor, weights: Tensor, x: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return cast(views.squeeze(losses, _class_axis(x)), x.dtype)
    return cast(sum_(losses) / sum_(weights) if reduction == _MEAN else sum_(losses), x.dtype)


@aten("nll_loss{,2d}_forward")
def negative_log_likelihood_forward(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: Reduction, ignore_index: int
) -> tuple[Tensor, Tensor]:
    counts, labels, weights = _classes(x, target, weight, ignore_index)
    losses = Select(counts, -indexing.reorder(x, labels, _class_axis(x)) * weights, 0)
    total = shapes.full((), 0, x.dtype) if reduction == _NONE and x.ndim > 1 else cast(sum_(weights), x.dtype)
    return _by_total_weight(losses, weights, x, reduction), total


@aten("nll_loss{,2d,_nd}")
def negative_log_likelihood(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: Reduction = 1, ignore_index: int = -100
) -> Tensor:
    return negative_log_likelihood_forward(x, target, weight, reduction, ignore_index)[0]


@aten("nll_loss{,2d}_backward")
def negative_log_likelihood_backward(
    grad_output: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: Reduction,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    counts, labels, weights = _classes(x, target, weight, ignore_index)
    grad = shapes.reshape(grad_output, labels.shape if reduction == _NONE else ())
    slopes = -weights * (grad / total_weight if reduction == _MEAN else grad)
    classes = compute(x.shape, lambda *index: index[_class_axis(x)])
    return cast(Select(counts & loops.equal(classes, labels), slopes, 0), x.dtype)


@aten("cross_entropy_loss")
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: Reduction = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    axis = _class_axis(x)
    logarithms, share = log_softmax(x, axis), label_smoothing / max(x.shape[axis], 1)
    weighted = wide(logarithms) if weight is None else logarithms * along_axis(weight, axis, x)
    if target.shape == x.shape and target.dtype.is_float:
        chances = Cast(weighted.dtype, target) * (1 - label_smoothing) + share
        return cast(_reduced(-sum_(weighted * chances, axis), reduction), x.dtype)
    counts, labels, weights = _classes(x, target, weight, ignore_index)
    losses = -indexing.reorder(weighted, labels, axis)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - share * sum_(weighted, axis, keepdim=True)
    return _by_total_weight(Select(counts, losses, 0), weights, x, reduction)
