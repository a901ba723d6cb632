"""Reductions, scans, softmax and products."""

import math
from collections.abc import Callable
from typing import Literal

from reprokit import loops
from reprokit.dialects.paddle.rules.common import Integers, declared_dtype, integer_list, paddle_op, with_an_axis
from reprokit.ir.types import boolean, int64
from reprokit.loops import Cast, Select, Tensor
from reprokit.ops import contraction, indexing, ordering, reduction, shapes
from reprokit.ops.lowering import integers
from reprokit.ops.rules import Ints, wide
from reprokit.ops.traits import Traits
from reprokit.ops.undefined import ACCUMULATION, ARITHMETIC, MEAN, SELECTION, nan_along


def _reduce_rule(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(
        x: Tensor,
        given: Integers = None,
        *,
        axis: Ints = (),
        dim: Ints = (),
        keepdim: bool = False,
        keep_dim: bool = False,
        reduce_all: bool = False,
    ) -> Tensor:
        axes = None if reduce_all or not x.ndim else integer_list(given, axis or dim) or None
        return Cast(declared_dtype(), function(Cast(declared_dtype(), x), axes=axes, keepdims=keepdim or keep_dim))

    return rule


def _position_rule(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, axis: Tensor, *, keepdims: bool = False, flatten: bool = False) -> Tensor:
        axes = None if flatten or not x.ndim else tuple(integers(axis))
        return Cast(declared_dtype(), function(x, axes=axes, keepdims=keepdims))

    return rule


_REDUCTIONS: dict[tuple[str, ...], Callable[..., Tensor]] = {
    ("sum", "cinn_op.reduce_sum"): reduction.sum_,
    ("prod", "cinn_op.reduce_prod"): reduction.prod,
    ("max", "amax", "cinn_op.reduce_max"): reduction.max_,
    ("min", "amin", "cinn_op.reduce_min"): reduction.min_,
    ("all", "cinn_op.reduce_all"): reduction.all_,
    ("any", "cinn_op.reduce_any"): reduction.any_,
    ("mean", "mean_all"): reduction.mean,
    ("logsumexp",): reduction.log_sum_exp,
    ("frobenius_norm",): lambda x, **options: loops.sqrt(reduction.sum_(x * x, **options)),
}
_REDUCTION_TRAITS = {"sum": ACCUMULATION, "prod": ACCUMULATION, "max": SELECTION, "min": SELECTION, "mean": MEAN}
_POSITION = Traits(
    undefined=nan_along(lambda op, operands: None if op.attributes.get("flatten") else operands[1].reshape(-1).tolist())
)
for _names, _function in _REDUCTIONS.items():
    paddle_op(*_names, rounds=False, ignored=["dtype"], traits=_REDUCTION_TRAITS.get(_names[0]))(
        _reduce_rule(_function)
    )
paddle_op("argmax", rounds=False, ignored=["dtype"], traits=_POSITION)(_position_rule(reduction.argmax))
paddle_op("argmin", rounds=False, ignored=["dtype"], traits=_POSITION)(_position_rule(reduction.argmin))


@paddle_op("softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return shapes.reshape(reduction.softmax(with_an_axis(x), axis=axis), x.shape)


@paddle_op("log_softmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return shapes.reshape(reduction.log_softmax(with_an_axis(x), axis=axis), x.shape)


@paddle_op("cross_entropy_with_softmax", ignored=["numeric_stable_mode"])
def cross_entropy(
    x: Tensor,
    labels: Tensor,
    *,
    soft_label: bool = False,
    use_softmax: Literal[True] = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Tensor, Tensor]:
    logarithms = log_softmax(wide(x), axis=axis)
    if soft_label:
        loss = -reduction.sum_(logarithms * labels, axes=(axis,), keepdims=True)
    else:
        is_ignored = loops.equal(Cast(int64, labels), ignore_index)
        loss = Select(is_ignored, 0, -indexing.take_along_axis(logarithms, Select(is_ignored, 0, labels), axis=axis))
    return softmax(x, axis=axis), loss


@paddle_op("equal_all", rounds=False)
def equal_all(x: Tensor, y: Tensor) -> Tensor:
    return reduction.all_(loops.equal(x, y)) if x.shape == y.shape else shapes.full((), False, boolean)


@paddle_op("p_norm", ignored=["epsilon"])
def p_norm(x: Tensor, *, porder: float = 2, axis: int = -1, keepdim: bool = False, asvector: bool = False) -> Tensor:
    axes, size = None if asvector else (axis,), abs(x)
    if math.isinf(porder):
        return (reduction.max_ if porder > 0 else reduction.min_)(size, axes=axes, keepdims=keepdim)
    if porder == 0:
        return reduction.sum_(Cast(size.dtype, loops.not_equal(size, 0)), axes=axes, keepdims=keepdim)
    return reduction.sum_(size**porder, axes=axes, keepdims=keepdim) ** (1 / porder)


@paddle_op("cumsum", traits=ACCUMULATION)
def cumsum(x: Tensor, axis: Tensor, *, flatten: bool = False, exclusive: bool = False, reverse: bool = False) -> Tensor:
    source = Cast(declared_dtype(), shapes.reshape(x, (x.size,)) if flatten or not x.ndim else x)
    result = ordering.cumsum(source, axis=integers(axis)[0], exclusive=exclusive, reverse=reverse)
    return result if x.ndim or flatten else shapes.reshape(result, ())


@paddle_op("cumprod", traits=ACCUMULATION)
def cumprod(x: Tensor, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return shapes.reshape(ordering.cumprod(with_an_axis(x), axis=dim, exclusive=exclusive, reverse=reverse), x.shape)


@paddle_op("matmul", "bmm", "mv", traits=ARITHMETIC)
def matmul(x: Tensor, y: Tensor, *, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    left = contraction.swap_last_axes(x) if transpose_x and x.ndim > 1 else x
    right = contraction.swap_last_axes(y) if transpose_y and y.ndim > 1 else y
    return contraction.matmul(wide(left), wide(right))


@paddle_op("linear_v2")
def linear(x: Tensor, weights: Tensor, bias: Tensor, *, transpose_weight: bool = False) -> Tensor:
    return matmul(x, weights, transpose_y=transpose_weight) + bias


@paddle_op("addmm")
def addmm(addend: Tensor, x: Tensor, y: Tensor, *, alpha: float = 1, beta: float = 1) -> Tensor:
    product = matmul(x, y) * alpha
    return product if beta == 0 else product + addend * beta


@paddle_op("dot", traits=ARITHMETIC)
def dot(x: Tensor, y: Tensor) -> Tensor:
    return contraction.einsum(wide(x), wide(y), equation="...i,...i->...")


@paddle_op("einsum", traits=ARITHMETIC)
def einsum(operands: list[Tensor], *, equation: str) -> Tensor:
    return Cast(declared_dtype(), contraction.einsum(*map(wide, operands), equation=equation))
