"""Reductions along axes, and the normalisations made of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from reprokit import loops
from reprokit.ir.types import ShapeError, float64
from reprokit.loops import Cast, Expr, Select, Tensor, Var, compute
from reprokit.loops.expressions import arithmetic_type, as_expression
from reprokit.loops.reductions import product_of, reduce_by_name, widened
from reprokit.loops.tensors import same_extent
from reprokit.ops.rules import Ints, core_op, normalize_axes, normalize_axis
from reprokit.ops.shapes import reshape, squeeze
from reprokit.ops.traits import Traits
from reprokit.ops.undefined import ACCUMULATION, MEAN, SELECTION, nan_along, undefined_if


def reduce(x: Tensor, reducer: Callable[[Expr, Any], Expr], axes: Sequence[int] | None, keepdims: bool) -> Tensor:
    reduced = normalize_axes(axes, x.ndim)

    def element(*index: Var) -> Expr:
        kept = iter(i for axis, i in enumerate(index) if not (keepdims and axis in reduced))
        inner = {axis: loops.reduce_axis(x.shape[axis]) for axis in reduced}
        value = x[[inner[axis] if axis in inner else next(kept) for axis in range(x.ndim)]]
        return reducer(value, list(inner.values()))

    with_ones = [1 if axis in reduced else extent for axis, extent in enumerate(x.shape)]
    return compute([extent for axis, extent in enumerate(with_ones) if keepdims or axis not in reduced], element)


def _reduction(name: str, reducer: Callable[[Expr, Any], Expr], traits: Traits | None = None) -> Callable[..., Tensor]:
    def rule(x: Tensor, *, axes: Ints | None = None, keepdims: bool = False) -> Tensor:
        return reduce(x, reducer, axes, keepdims)

    return core_op(name, traits=traits)(rule)


sum_, prod = _reduction("sum", loops.sum, ACCUMULATION), _reduction("prod", loops.product, ACCUMULATION)
max_, min_ = _reduction("max", loops.max, SELECTION), _reduction("min", loops.min, SELECTION)
all_, any_ = _reduction("all", loops.all), _reduction("any", loops.any)


def _position(name: str, reducer: Callable[[Expr, Any], Expr]) -> Callable[..., Tensor]:
    def rule(x: Tensor, *, axes: Ints | None = None, keepdims: bool = False) -> Tensor:
        if any(same_extent(x.shape[axis], 0) for axis in normalize_axes(axes, x.ndim)):
            raise ShapeError(f"{x!r} has no elements along the reduced axis.")
        return reduce(x, reducer, axes, keepdims)

    return core_op(name, traits=undefined_if(nan_along(lambda op, _: op.attributes.get("axes"))))(rule)


argmax, argmin = _position("argmax", loops.argmax), _position("argmin", loops.argmin)


@core_op(traits=MEAN)
def mean(x: Tensor, *, axes: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The sum divided by the count. For integers the division truncates."""
    total = sum_(x, axes=axes, keepdims=keepdims)
    count = Cast(total.dtype, as_expression(product_of([x.shape[axis] for axis in normalize_axes(axes, x.ndim)])))
    return total / count if total.dtype.is_float else loops.truncate_divide(total, count)


@core_op()
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    # The faster maximum that ignores NaN and the sign of zero is enough: exp drops the sign, and the sum spreads NaN.
    highest = reduce(x, lambda value, axes: reduce_by_name("loose_max", widened(value), axes), (axis,), True)
    weights = loops.exp(x - highest)
    return weights / sum_(weights, axes=(axis,), keepdims=True)


def _log_of_total(shifted: Tensor, axes: Ints | None) -> Tensor:
    """log(sum(exp(shifted))) where the maximum is 0. The maximum's term of 1 goes into log1p, to keep small terms."""
    is_top = loops.equal(shifted, 0)
    others = sum_(Select(is_top, 0, loops.exp(shifted)), axes=axes, keepdims=True)
    ties = sum_(Cast(shifted.dtype, is_top), axes=axes, keepdims=True) - 1
    return loops.log1p(others + ties)


@core_op()
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    shifted = x - max_(x, axes=(axis,), keepdims=True)
    return shifted - _log_of_total(shifted, (axis,))


def log_sum_exp(x: Tensor, *, axes: Ints | None, keepdims: bool) -> Tensor:
    wide = Cast(arithmetic_type(x.dtype) if x.dtype.is_float else float64, x)
    top = max_(wide, axes=axes, keepdims=True)
    result = Select(loops.equal(abs(top), math.inf), top, top + _log_of_total(wide - top, axes))
    result = result if keepdims else squeeze(result, axes=tuple(normalize_axes(axes, x.ndim)))
    return result if x.dtype.is_float else Cast(x.dtype, result)


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` brought to mean 0 and variance 1 along `axes`, its mean, and the reciprocal of its standard deviation."""
    centre = mean(x, axes=tuple(axes), keepdims=True)
    deviation = x - centre
    scale = 1 / loops.sqrt(mean(deviation * deviation, axes=tuple(axes), keepdims=True) + float(epsilon))
    return deviation * scale, centre, scale


def standardize_groups(x: Tensor, groups: int, epsilon: float) -> Tensor:
    """`x` is [batch, channels, ...], and each group of channels is standardized as one."""
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return reshape(standardize(grouped, range(2, grouped.ndim), epsilon)[0], x.shape)


def normalize(x: Tensor, centre: Tensor, variance: Tensor, epsilon: float, scale: Any, bias: Any) -> Tensor:
    """Batch normalisation with known statistics. The factor is computed first, so that it is constant-folded."""
    return (x - centre) * (scale / loops.sqrt(variance + epsilon)) + bias


def along_axis(vector: Tensor, axis: int, like: Tensor) -> Tensor:
    """A vector shaped to broadcast along one axis of `like`."""
    axis = normalize_axis(axis, like.ndim)
    if vector.ndim != 1 or vector.shape[0] not in (1, like.shape[axis]):
        raise ShapeError(f"{vector!r} does not match axis {axis} of {like!r}.")
    return compute([vector.shape[0], *[1] * (like.ndim - axis - 1)], lambda i, *_: vector[i])
