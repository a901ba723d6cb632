"""Gathers, scatters, sorts, and selections whose shapes depend on data."""

from typing import Any, Literal

from reprokit.dialects.onnx.rules.common import onnx_op
from reprokit.dialects.onnx.rules.strings import ranks_of_strings
from reprokit.ir.graph import Op
from reprokit.ir.types import ShapeError, int64, string
from reprokit.loops import Select, Tensor, compute
from reprokit.ops import indexing, ordering, shapes
from reprokit.ops.distinct import distinct_items, rows_at
from reprokit.ops.lowering import check, integers
from reprokit.ops.rules import normalize_axis, replaced
from reprokit.ops.traits import Traits, Undefined, Values
from reprokit.ops.undefined import NAN_ORDER, axis_attribute, is_nan, nan_along, undefined_scatter

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


@onnx_op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.take(x, indices, axis=axis)


@onnx_op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.take_along_axis(x, indices, axis=axis)


@onnx_op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return indexing.gather_nd(x, indices, batch_dims)


def _undefined_elements(op: Op, operands: Values, results: Values) -> Undefined | None:
    def scatter(x: Tensor, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
        return indexing.scatter_along_axis(x, indices, updates, op.attributes.get("axis", 0), reduction)

    return undefined_scatter(operands, results, op.attributes.get("reduction", "none"), scatter)


def _undefined_slices(op: Op, operands: Values, results: Values) -> Undefined | None:
    return undefined_scatter(operands, results, op.attributes.get("reduction", "none"), indexing.scatter_nd)


@onnx_op("Scatter", "ScatterElements", traits=Traits(undefined=_undefined_elements))
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    return indexing.scatter_along_axis(x, indices, updates, axis, reduction)


@onnx_op("ScatterND", traits=Traits(undefined=_undefined_slices))
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    return indexing.scatter_nd(x, indices, updates, reduction)


@onnx_op("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis = normalize_axis(axis, cache.ndim)
    capacity, length = cache.shape[axis], update.shape[axis]
    starts = shapes.full(cache.shape[:1], 0, int64) if starts is None else starts
    if (
        replaced(cache.shape, axis) != replaced(update.shape, axis)
        or length > capacity
        or starts.shape != cache.shape[:1]
    ):
        raise ShapeError(f"The update {update!r} at {starts!r} does not fit the cache {cache!r}.")
    if mode == "linear":
        check((starts < 0) | (starts > capacity - length), "the write index at position {position} is out of range.")

    def element(*index: Any) -> Any:
        offset = (index[axis] - starts[index[0]]) % capacity
        return Select(offset < length, update[replaced(index, axis, offset)], cache[index])

    return compute(cache.shape, element)


# The standard puts equal values in the order of their indices, so ties are not undefined.
_TOP_K = Traits(
    undefined=nan_along(axis_attribute(-1)),
    unordered_axis=lambda op: None if op.attributes.get("sorted", 1) else op.attributes.get("axis", -1),
)


@onnx_op("TopK", ignored=["sorted"], traits=_TOP_K)
def top_k(
    x: Tensor, count: Tensor | None = None, *, k: int = 0, axis: int = -1, largest: int = 1
) -> tuple[Tensor, Tensor]:
    return ordering.top_k(x, k if count is None else integers(count)[0], axis, bool(largest))


@onnx_op("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return ordering.nonzero(x)


@onnx_op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return indexing.take(
        x if axis is not None else shapes.reshape(x, (x.size,)), ordering.true_positions(condition), axis=axis or 0
    )


@onnx_op("Unique", traits=Traits(undefined=lambda op, operands, _: NAN_ORDER if is_nan(operands[0]).any() else None))
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    items = shapes.reshape(x, (x.size,)) if axis is None else shapes.move_axis(x, axis, 0)
    firsts, inverse, counts = distinct_items(ranks_of_strings(items) if x.dtype is string else items)
    if not sorted:
        appearance = ordering.argsort(firsts)
        firsts, counts, inverse = (
            rows_at(firsts, appearance),
            rows_at(counts, appearance),
            rows_at(ordering.argsort(appearance), inverse),
        )
    return shapes.move_axis(rows_at(items, firsts), 0, axis or 0), firsts, inverse, counts
