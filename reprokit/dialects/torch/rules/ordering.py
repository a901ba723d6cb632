"""Scans, differences, sorting, searching and order statistics."""

import math
import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.torch.rules import views
from reprokit.dialects.torch.rules.arithmetic import add, divide, lerp, multiply, subtract
from reprokit.dialects.torch.rules.axes import as_vector, axis_of, flat
from reprokit.dialects.torch.rules.creation import full
from reprokit.dialects.torch.rules.functions import log_add_exp
from reprokit.dialects.torch.rules.promotion import Operand, Scalar, as_tensor, cast, result_type
from reprokit.dialects.torch.rules.rearranging import concatenate, roll
from reprokit.dialects.torch.rules.reductions import accumulated, sum_
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.traits import ARITHMETIC, PRODUCT, Arguments, undefined_by
from reprokit.ir.graph import Op
from reprokit.ir.types import DType, ShapeError, as_dtype, boolean, int32, int64
from reprokit.loops import Cast, Select, Tensor, compute
from reprokit.ops import distinct, indexing, ordering, reduction, shapes
from reprokit.ops.elementwise import add_or_either, multiply_or_both
from reprokit.ops.rules import replaced
from reprokit.ops.traits import Traits, Undefined, Values
from reprokit.ops.undefined import NAN_ORDER, is_nan

Pair = tuple[Tensor, Tensor]


def _scan(x: Tensor, dim: int, combine: Callable[..., Any]) -> Tensor:
    return cast(shapes.reshape(ordering.scan(as_vector(x), axis_of(x, dim), combine), x.shape), x.dtype)


@aten("cumsum{,_}", ARITHMETIC)
def cumulative_sum(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _scan(accumulated(x, dtype), dim, add_or_either)


@aten("cumprod{,_}", PRODUCT)
def cumulative_product(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _scan(accumulated(x, dtype), dim, multiply_or_both)


@aten("logcumsumexp _logcumsumexp")
def log_cumulative_sum_exp(x: Tensor, dim: int) -> Tensor:
    return _scan(x, dim, log_add_exp)


def _running_extreme(choose: Callable[..., Any]) -> Callable[..., Pair]:
    def rule(x: Tensor, dim: int) -> Pair:
        """Of equal elements, the latest counts."""
        values = _scan(x, dim, choose)
        positions = compute(x.shape, lambda *index: index[axis_of(x, dim)] if index else 0)
        return values, _scan(Select(loops.equal(x, values) | loops.isnan(x), positions, 0), dim, loops.maximum)

    return rule


aten("cummax")(_running_extreme(loops.maximum))
aten("cummin")(_running_extreme(loops.minimum))


def _neighbours(x: Tensor, dim: int) -> Pair:
    return views.slice_(x, dim, 1), views.slice_(x, dim, 0, -1)


@aten("diff")
def difference(
    x: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    if n:
        x = concatenate([part for part in (prepend, x, append) if part is not None], dim)
    for _ in range(min(n, x.shape[dim])):
        x = operator.xor(*_neighbours(x, dim)) if x.dtype is boolean else subtract(*_neighbours(x, dim))
    return x


def _trapezoids(y: Tensor, x: Tensor | None, dx: Scalar, dim: int) -> Tensor:
    """Twice the area of each."""
    heights = add(*_neighbours(y, dim))
    if x is None:
        return multiply(heights, float(dx))
    shape = (x.size, *[1] * (y.ndim - 1 - axis_of(y, dim))) if x.ndim == 1 else x.shape
    places = shapes.reshape(x, (*[1] * (y.ndim - len(shape)), *shape))
    return multiply(heights, subtract(*_neighbours(places, dim)))


@aten("{trapezoid,trapz}.{x,dx}")
def trapezoid(y: Tensor, x: Tensor | None = None, dx: Scalar = 1, dim: int = -1) -> Tensor:
    return divide(sum_(_trapezoids(y, x, dx, dim), dim), 2)


@aten("cumulative_trapezoid.{x,dx}")
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, dx: Scalar = 1, dim: int = -1) -> Tensor:
    return divide(cumulative_sum(_trapezoids(y, x, dx, dim), dim), 2)


def _tied(x: np.ndarray, chosen: np.ndarray, dim: int) -> np.ndarray:
    """Whether each chosen value occurs more than once in its row of `x`."""
    rows = np.moveaxis(np.atleast_1d(x), dim, -1)
    picked = np.moveaxis(chosen if chosen.ndim == rows.ndim else np.expand_dims(chosen, dim), dim, -1)
    counts = np.zeros(picked.shape, np.int64)
    kind = np.float64 if as_dtype(x.dtype).is_float else x.dtype
    for row in np.ndindex(rows.shape[:-1]):
        ordered, wanted = np.sort(rows[row].astype(kind)), picked[row].astype(kind)
        counts[row] = np.searchsorted(ordered, wanted, "right") - np.searchsorted(ordered, wanted, "left")
    return np.moveaxis(counts > 1, -1, dim).reshape(chosen.shape)


def _open_ties(arguments: Arguments, results: Values) -> Undefined | None:
    """For an op that gives elements and their indices, or the indices alone."""
    x, dim = arguments["x"], arguments.get("dim", -1)
    if arguments.get("stable") or results[-1] is None or not results[-1].size:
        return None
    source = np.atleast_1d(x)
    indices = results[-1] if results[-1].ndim == source.ndim else np.expand_dims(results[-1], dim)
    is_tied = _tied(source, np.take_along_axis(source, indices, dim), dim).reshape(results[-1].shape)
    return Undefined("the order of equal elements", [*[False] * (len(results) - 1), is_tied])


_TIES = undefined_by(_open_ties)


@aten("sort sort.stable", _TIES, ignored=["stable"])
def sort(x: Tensor, dim: int = -1, descending: bool = False) -> Pair:
    return top_k(x, as_vector(x).shape[axis_of(x, dim)], dim, descending)


aten("argsort argsort.stable", _TIES, ["stable"])(lambda x, dim=-1, descending=False: sort(x, dim, descending)[1])
aten("msort")(lambda x: sort(x, 0)[0])


def _unordered_axis(op: Op) -> int | None:
    return None if op.attributes.get("sorted", True) else op.attributes.get("dim", -1)


@aten("topk", Traits(undefined=_TIES.undefined, unordered_axis=_unordered_axis), ignored=["sorted"])
def top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True) -> Pair:
    values, indices = ordering.top_k(as_vector(x), k, axis_of(x, dim), largest)
    return (values, indices) if x.ndim else (x, full((), 0, int64))


def _at_ranks(x: Tensor, dim: int, keepdim: bool, rank_of: Callable[[Tensor, int], Tensor]) -> Pair:
    """An element of each row and its index. `rank_of` takes the sorted rows and their axis, and keeps that axis."""
    axis = axis_of(x, dim)
    if not as_vector(x).shape[axis]:
        raise ShapeError(f"{x!r} has no elements along axis {dim}.")
    values, indices = sort(as_vector(x), axis)
    ranks = shapes.broadcast_to(rank_of(values, axis), replaced(values.shape, axis, 1))
    found = (indexing.reorder(each, ranks, axis) for each in (values, indices))
    value, index = (each if keepdim and x.ndim else views.squeeze(each, axis) for each in found)
    return value, index


@aten("kthvalue", _TIES)
def kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    if not 1 <= k <= as_vector(x).shape[axis_of(x, dim)]:
        raise ShapeError(f"Axis {dim} of {x!r} has no element number {k}.")
    return _at_ranks(x, dim, keepdim, lambda values, axis: full((), k - 1))


@aten("mode", _TIES)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    def rank_of(values: Tensor, axis: int) -> Tensor:
        """The end of the first of the longest runs."""
        positions = compute(values.shape, lambda *index: index[axis])
        starts = _scan(Select(loops.equal(values, roll(values, 1, axis)), 0, positions), axis, loops.maximum)
        return reduction.argmax(positions - starts, axes=(axis,), keepdims=True)

    return _at_ranks(x, dim, keepdim, rank_of)


def _register_median(name: str, skips_nan: bool) -> None:
    def rank_of(values: Tensor, axis: int) -> Tensor:
        """The lower of the middle two. NaNs are sorted last."""
        numbers = sum_(~loops.isnan(values), axis, keepdim=True)
        middle = loops.maximum(numbers - 1, 0) // 2
        return middle if skips_nan else Select(numbers < values.shape[axis], numbers, middle)

    def along(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
        return _at_ranks(x, dim, keepdim, rank_of)

    aten(f"{name}.dim", _TIES)(along)
    aten(name)(lambda x: along(flat(x), 0)[0] if x.size or not x.dtype.is_float else full((), math.nan, x.dtype))


_register_median("median", False)
_register_median("nanmedian", True)


def _quantile_rule(skips_nan: bool) -> Callable[..., Tensor]:
    def rule(
        x: Tensor,
        q: Operand,
        dim: int | None = None,
        keepdim: bool = False,
        interpolation: Literal["linear", "lower", "higher", "midpoint", "nearest"] = "linear",
    ) -> Tensor:
        shares, result = as_tensor(q, x.dtype), sum_(x, dim, keepdim).shape
        values = sort(flat(x) if dim is None else shapes.move_axis(as_vector(x), axis_of(x, dim), -1))[0]
        numbers, last = sum_(~loops.isnan(values), -1, keepdim=True), values.shape[-1] - 1
        ranks = flat(shares) * Cast(x.dtype, loops.maximum(numbers - 1, 0))
        ranks = ranks if skips_nan else Select(numbers <= last, last, ranks)
        ranks = {"lower": loops.floor, "higher": loops.ceil, "nearest": loops.rint}.get(interpolation, abs)(ranks)
        ends = (loops.floor(ranks), loops.ceil(ranks))
        below, above = (indexing.take_along_axis(values, Cast(int64, end), axis=-1) for end in ends)
        if interpolation in ("linear", "midpoint"):
            below = lerp(below, above, ranks - ends[0] if interpolation == "linear" else 0.5)
        return shapes.reshape(shapes.move_axis(below, -1, 0), (*shares.shape, *result))

    return rule


aten("quantile quantile.scalar")(_quantile_rule(False))
aten("nanquantile nanquantile.scalar")(_quantile_rule(True))


def _not_sorted(name: str) -> Traits:
    def check(arguments: Arguments, results: Values) -> str | None:
        rows, sorter = arguments[name], arguments.get("sorter")
        rows = rows if sorter is None else np.take_along_axis(rows, sorter, -1)
        is_sorted = np.all(rows[..., :-1] <= rows[..., 1:]) and not is_nan(rows).any()
        return None if is_sorted else "a search among elements that are not sorted"

    return undefined_by(check)


@aten("searchsorted.{Tensor,Scalar}", _not_sorted("sorted_sequence"))
def search_sorted(
    sorted_sequence: Tensor,
    x: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: Literal[None, "left", "right"] = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype, length = result_type(sorted_sequence, x), sorted_sequence.shape[-1]
    rows, values = cast(sorted_sequence, dtype), as_tensor(x, dtype)
    rows = rows if sorter is None else indexing.take_along_axis(rows, sorter, axis=-1)
    if rows.ndim > 1 and rows.shape[:-1] != values.shape[:-1]:
        raise ShapeError(f"{rows!r} and {values!r} differ in their leading axes.")
    is_beyond = operator.gt if right or side == "right" else operator.ge

    def element(*index: Any) -> Any:
        row = index[: rows.ndim - 1]
        return ordering.count_leading(lambda i: (i < length) & ~is_beyond(rows[[*row, i]], values[index]), length)

    return compute(values.shape, element, int32 if out_int32 else int64)


@aten("bucketize.{Tensor,Scalar}", _not_sorted("boundaries"))
def bucketize(x: Operand, boundaries: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    return search_sorted(boundaries, x, out_int32, right)


@aten("isin.{Tensor_Tensor,Tensor_Scalar,Scalar_Tensor}", ignored=["assume_unique"])
def is_in(
    elements: Tensor | None = None,
    test_elements: Tensor | None = None,
    element: Scalar = 0,
    test_element: Scalar = 0,
    invert: bool = False,
) -> Tensor:
    given = (element if elements is None else elements, test_element if test_elements is None else test_elements)
    wanted, among = (as_tensor(each, result_type(*given)) for each in given)
    found = reduction.any_(loops.equal(views.unsqueeze(wanted, -1), flat(among)), axes=(-1,))
    return ~found if invert else found


_NAN_ITEMS = undefined_by(lambda arguments, results: NAN_ORDER if is_nan(arguments["x"]).any() else None)


def _unique_rule(group: Callable[[Tensor], distinct.Groups]) -> Callable[..., tuple[Tensor, ...]]:
    def rule(
        x: Tensor, dim: int | None = None, return_inverse: bool = False, return_counts: bool = False
    ) -> tuple[Tensor, ...]:
        items = flat(x) if dim is None else shapes.move_axis(as_vector(x), dim, 0)
        groups, nothing = group(items), full((0,), 0, int64)
        values = shapes.move_axis(distinct.rows_at(items, groups.firsts), 0, dim or 0)
        inverse = shapes.reshape(groups.inverse, x.shape) if dim is None else groups.inverse
        # Along an axis, PyTorch computes both whether they are asked for or not.
        is_along = dim is not None
        return (
            values,
            inverse if return_inverse or is_along else nothing,
            groups.counts if return_counts or is_along else nothing,
        )

    return rule


def _consecutive(items: Tensor) -> distinct.Groups:
    differs = reduction.any_(loops.not_equal(*_neighbours(items, 0)), axes=tuple(range(1, items.ndim)))
    return distinct.runs(concatenate([full((min(items.shape[0], 1),), True), differs]))


aten("_unique2 unique_dim", _NAN_ITEMS, ignored=["sorted"])(_unique_rule(distinct.distinct_items))
aten("unique_consecutive")(_unique_rule(_consecutive))
