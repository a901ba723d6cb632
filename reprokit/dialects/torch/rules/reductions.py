"""Reductions, statistics, norms and distances."""

import math
from collections.abc import Callable
from typing import Any

from reprokit import loops
from reprokit.dialects.torch.rules import views
from reprokit.dialects.torch.rules.arithmetic import add, clamp, divide, multiply, raised, subtract
from reprokit.dialects.torch.rules.axes import Dims, flat, listed_axes, reduced_axes
from reprokit.dialects.torch.rules.creation import Size
from reprokit.dialects.torch.rules.narrow_steps import with_narrow_steps
from reprokit.dialects.torch.rules.promotion import Scalar, cast, computing_type, declared_float, float_type
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.traits import ARITHMETIC, PRODUCT
from reprokit.errors import UnsupportedError
from reprokit.ir.types import DType, ShapeError, boolean, int64, uint8
from reprokit.loops import Cast, Select, Tensor
from reprokit.ops import contraction, indexing, ordering, reduction, shapes
from reprokit.ops.rules import Ints, wide

_MOST_DIRECT_ROWS = 25


def accumulated(x: Tensor, dtype: DType | None) -> Tensor:
    """`x` in the dtype of its sum. Integers and bools are added as int64."""
    return cast(x, dtype or (x.dtype if x.dtype.is_float else int64))


@aten("sum sum.dim_IntList", ARITHMETIC)
def sum_(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    data = accumulated(x, dtype)
    total = reduction.any_ if data.dtype is boolean else reduction.sum_
    return cast(total(data, axes=reduced_axes(x, dim), keepdims=keepdim), data.dtype)


@aten("prod prod.dim_int", PRODUCT)
def product(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    data = accumulated(x, dtype)
    total = reduction.all_ if data.dtype is boolean else reduction.prod
    return cast(total(data, axes=reduced_axes(x, dim), keepdims=keepdim), data.dtype)


@aten("mean mean.dim")
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    data = cast(x, dtype or x.dtype)
    return cast(reduction.mean(data, axes=reduced_axes(x, dim), keepdims=keepdim), data.dtype)


@aten("nansum")
def sum_of_numbers(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    return sum_(Select(loops.isnan(x), 0, x), dim, keepdim, dtype)


@aten("nanmean")
def mean_of_numbers(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    return divide(sum_of_numbers(x, dim, keepdim, dtype), sum_(~loops.isnan(x), dim, keepdim))


@aten("count_nonzero count_nonzero.dim_IntList")
def count_nonzero(x: Tensor, dim: Dims = None) -> Tensor:
    return sum_(Cast(boolean, x), dim)


@aten("sum_to_size")
def sum_to_size(x: Tensor, size: Size) -> Tensor:
    padded = (*[1] * (x.ndim - len(size)), *size)
    axes = [axis for axis, extent in enumerate(padded) if extent != x.shape[axis] or axis < x.ndim - len(size)]
    return shapes.reshape(sum_(x, axes, keepdim=True), size) if axes else x


@aten("trace")
def trace(x: Tensor) -> Tensor:
    return sum_(views.diagonal(x))


def _logical(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return Cast(uint8 if x.dtype is uint8 else boolean, function(x, axes=listed_axes(x, dim), keepdims=keepdim))

    return rule


aten("all all.{dim,dims}")(_logical(reduction.all_))
aten("any any.{dim,dims}")(_logical(reduction.any_))


def _extreme(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
        axes = reduced_axes(x, dim)
        if not all(x.shape[axis] for axis in axes):
            raise ShapeError(f"{x!r} has no elements along a reduced axis.")
        return cast(function(x, axes=axes, keepdims=keepdim), x.dtype)

    return rule


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return function(Cast(computing_type(x.dtype), x), axes=reduced_axes(x, dim), keepdims=keepdim)

    return rule


amax, amin = aten("amax max")(_extreme(reduction.max_)), aten("amin min")(_extreme(reduction.min_))
argmax, argmin = aten("argmax")(_position(reduction.argmax)), aten("argmin")(_position(reduction.argmin))
aten("max.dim")(lambda x, dim, keepdim=False: (amax(x, dim, keepdim), argmax(x, dim, keepdim)))
aten("min.dim")(lambda x, dim, keepdim=False: (amin(x, dim, keepdim), argmin(x, dim, keepdim)))
aten("aminmax")(lambda x, dim=None, keepdim=False: (amin(x, dim, keepdim), amax(x, dim, keepdim)))


@aten("logsumexp special_logsumexp")
def log_sum_exp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    data, axes = cast(x, float_type(x)), reduced_axes(x, dim)
    result = reduction.log_sum_exp(data, axes=axes, keepdims=keepdim)
    # Eager rounds the sum and its logarithm to the narrow type before it adds the maximum, which may cancel them.
    size = 1 + math.log(max(math.prod(x.shape[axis] for axis in axes), 1))
    return cast(with_narrow_steps(result, data.dtype, lambda: size), data.dtype)


def _spread(is_root: bool, with_mean: bool) -> Callable[..., Any]:
    def rule(
        x: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: Scalar | None = None
    ) -> Any:
        axes = reduced_axes(x, dim)
        deviation = x - reduction.mean(x, axes=axes, keepdims=True)
        freedom = math.prod(x.shape[axis] for axis in axes) - (unbiased if correction is None else correction)
        variance = reduction.sum_(deviation * deviation, axes=axes, keepdims=keepdim) / max(freedom, 0)
        result = cast(loops.sqrt(variance) if is_root else variance, x.dtype)
        return (result, mean(x, dim, keepdim)) if with_mean else result

    return rule


aten("var.{default,dim,correction}")(_spread(False, False))
aten("std.{default,dim,correction}")(_spread(True, False))
aten("var_mean.{default,dim,correction}")(_spread(False, True))
aten("std_mean.{default,dim,correction}")(_spread(True, True))


def _norm(x: Tensor, order: Scalar, axes: Ints, keepdims: bool) -> Tensor:
    size = abs(x)
    if math.isinf(order):
        return (reduction.max_ if order > 0 else reduction.min_)(size, axes=axes, keepdims=keepdims)
    if order == 0:
        return reduction.sum_(Cast(size.dtype, loops.not_equal(size, 0)), axes=axes, keepdims=keepdims)
    return raised(reduction.sum_(raised(size, order), axes=axes, keepdims=keepdims), 1 / order)


@aten("linalg_vector_norm")
def vector_norm(
    x: Tensor, ord: Scalar = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    data = cast(x, dtype or x.dtype)
    return cast(_norm(data, ord, reduced_axes(x, dim), keepdim), data.dtype)


@aten("norm.{Scalar,ScalarOpt_dim,ScalarOpt_dtype,ScalarOpt_dim_dtype}")
def norm(
    x: Tensor, p: Scalar | None = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    return vector_norm(x, 2 if p is None else p, dim, keepdim, dtype)


@aten("linalg_matrix_norm linalg_matrix_norm.str_ord")
def matrix_norm(
    x: Tensor, ord: Scalar | str = "fro", dim: Size = (-2, -1), keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    if ord == "fro":
        return vector_norm(x, 2, dim, keepdim, dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise UnsupportedError(f"The matrix norm {ord!r} needs singular values, which are not computed.")
    sums = vector_norm(x, 1, dim[abs(ord) != 1], True, dtype)
    if not sums.size and ord > 0:
        return sum_(sums, dim, keepdim)
    return (amax if ord > 0 else amin)(sums, dim, keepdim)


@aten("linalg_norm linalg_norm.ord_str")
def any_norm(
    x: Tensor,
    ord: Scalar | str | None = None,
    dim: Size | None = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Tensor:
    if ord is None:
        return vector_norm(x, 2, dim, keepdim, dtype)
    if isinstance(ord, str) or len(reduced_axes(x, dim)) == 2:
        return matrix_norm(x, ord, dim or (0, 1), keepdim, dtype)
    return vector_norm(x, ord, dim, keepdim, dtype)


@aten("renorm{,_}")
def renorm(x: Tensor, p: Scalar, dim: int, maxnorm: Scalar) -> Tensor:
    norms = _norm(x, p, tuple(axis for axis in range(x.ndim) if axis not in listed_axes(x, dim)), True)
    return cast(x * Select(norms > maxnorm, maxnorm / (norms + 1e-7), 1), x.dtype)


def _outside(v: Tensor, dim: int) -> Ints:
    """To weight normalisation a `dim` of -1 means none."""
    return tuple(axis for axis in range(v.ndim) if dim == -1 or axis not in listed_axes(v, dim))


@aten("_weight_norm")
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return weight_norm_and_norms(v, g, dim)[0]


@aten("_weight_norm_interface")
def weight_norm_and_norms(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    norms = _norm(v, 2, _outside(v, dim), True)
    return cast(v * (g / norms), v.dtype), cast(norms, declared_float(1, norms.dtype))


@aten("_weight_norm_interface_backward")
def weight_norm_backward(
    grad_w: Tensor, saved_v: Tensor, saved_g: Tensor, saved_norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    by_gain = reduction.sum_(grad_w * saved_v, axes=_outside(saved_v, dim), keepdims=True) / saved_norms
    by_direction = saved_g / saved_norms * (grad_w - saved_v * (by_gain / saved_norms))
    return cast(by_direction, saved_v.dtype), cast(by_gain, saved_g.dtype)


@aten("dist")
def distance(x: Tensor, other: Tensor, p: Scalar = 2) -> Tensor:
    return vector_norm(subtract(x, other), p)


@aten("pairwise_distance")
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return vector_norm(add(subtract(x1, x2), eps), p, -1, keepdim)


@aten("cosine_similarity")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    dtype = float_type(x1, x2)
    first, second = views.broadcast_tensors([cast(x1, dtype), cast(x2, dtype)])
    return sum_(multiply(*(divide(x, clamp(vector_norm(x, 2, dim, True), eps)) for x in (first, second))), dim)


@aten("cdist _cdist_forward")
def distances(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    if p == 2 and (compute_mode == 1 or (not compute_mode and max(x1.shape[-2], x2.shape[-2]) > _MOST_DIRECT_ROWS)):
        return distances_by_products(x1, x2)
    if not x1.shape[-1]:
        p = 1
    return cast(_norm(views.unsqueeze(x1, -2) - views.unsqueeze(x2, -3), p, (-1,), False), x1.dtype)


@aten("_euclidean_dist")
def distances_by_products(x1: Tensor, x2: Tensor) -> Tensor:
    """This form cancels for near points. It is kept, so that the measured noise is that of PyTorch's result."""
    first, second = (reduction.sum_(x * x, axes=(-1,), keepdims=True) for x in (x1, x2))
    products = contraction.matmul(wide(x1), contraction.swap_last_axes(wide(x2)))
    return cast(loops.sqrt(loops.maximum(first + contraction.swap_last_axes(second) - 2 * products, 0)), x1.dtype)


@aten("pdist _pdist_forward")
def distances_of_pairs(x: Tensor, p: float = 2) -> Tensor:
    pairs = ordering.true_positions(loops.compute((x.shape[0],) * 2, lambda row, column: row < column))
    return indexing.take(flat(distances(x, x, p, compute_mode=2)), pairs)
