"""Reductions, scans, softmax and linear algebra."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from reprokit import loops
from reprokit.dialects.onnx.rules.common import listed, onnx_op, opset
from reprokit.ir.graph import Op
from reprokit.ir.types import ShapeError, float64, int64
from reprokit.loops import Block, Buffer, Cast, For, If, Local, Select, Store, Tensor, compute
from reprokit.ops import contraction, ordering, reduction, shapes
from reprokit.ops.lowering import integers
from reprokit.ops.rules import Ints, normalize_axis, wide
from reprokit.ops.traits import Traits, Undefined, Values
from reprokit.ops.undefined import (
    ACCUMULATION,
    ARITHMETIC,
    MEAN,
    NAN_ORDER,
    SELECTION,
    axis_attribute,
    is_nan,
    nan_along,
)


def _through_floats(function: Callable[[Any], Any], x: Tensor) -> Tensor:
    return function(x) if x.dtype.is_float else Cast(x.dtype, function(Cast(float64, x)))


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Sum": reduction.sum_,
    "Prod": reduction.prod,
    "Max": reduction.max_,
    "Min": reduction.min_,
    "Mean": reduction.mean,
    "L1": lambda x, **options: reduction.sum_(abs(x), **options),
    "L2": lambda x, **options: _through_floats(lambda y: loops.sqrt(reduction.sum_(y * y, **options)), x),
    "SumSquare": lambda x, **options: reduction.sum_(x * x, **options),
    "LogSum": lambda x, **options: _through_floats(loops.log, reduction.sum_(x, **options)),
    "LogSumExp": reduction.log_sum_exp,
}


def _reduce_rule(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(
        x: Tensor,
        given: Tensor | None = None,
        *,
        axes: Ints | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        return function(x, axes=listed(given, axes) or (() if noop_with_empty_axes else None), keepdims=bool(keepdims))

    return rule


def _position_rule(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        found = function(shapes.flip(x, [axis] if select_last_index else []), axes=(axis,), keepdims=bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return rule


def _scan_rule(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        return function(x, axis=integers(axis)[0], exclusive=bool(exclusive), reverse=bool(reverse))

    return rule


def _softmax_rule(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, *, axis: int | None = None) -> Tensor:
        if opset() >= 13:
            return function(x, axis=-1 if axis is None else axis)
        # Before opset 13, the axes from `axis` onwards were flattened into one.
        first = normalize_axis(1 if axis is None else axis, x.ndim)
        rows = shapes.reshape(x, (*x.shape[:first], math.prod(x.shape[first:])))
        return shapes.reshape(function(rows, axis=-1), x.shape)

    return rule


def _hardmax(x: Tensor, *, axis: int) -> Tensor:
    positions = reduction.along_axis(shapes.arange(x.shape[axis]), axis, x)
    return Cast(x.dtype, loops.equal(positions, reduction.argmax(x, axes=(axis,), keepdims=True))) if x.size else x


def _nan_in_hardmax(op: Op, operands: Values, results: Values) -> Undefined:
    (x,), axis = operands, op.attributes.get("axis")
    if opset() >= 13:
        axes: tuple[int, ...] = (-1 if axis is None else axis,)
    else:
        axes = tuple(range(normalize_axis(1 if axis is None else axis, x.ndim), x.ndim))
    return Undefined(NAN_ORDER, [is_nan(x).any(axis=axes, keepdims=True)])


def _overflowing_squares(op: Op, operands: Values, results: Values) -> Undefined | None:
    """We sum an integer norm's squares in float64, but its definition sums them in their own type."""
    if not np.issubdtype(results[0].dtype, np.integer):
        return None
    return Undefined("integer overflow", [(results[0] + 1.0) ** 2 > np.iinfo(results[0].dtype).max])


_REDUCTION_TRAITS = {
    "L2": Traits(undefined=_overflowing_squares),
    **dict.fromkeys(("Sum", "Prod", "L1", "SumSquare"), ACCUMULATION),
    **dict.fromkeys(("Max", "Min"), SELECTION),
    "Mean": MEAN,
}
_POSITION = Traits(undefined=nan_along(axis_attribute(0)))
for _name, _function in _REDUCTIONS.items():
    onnx_op(f"Reduce{_name}", traits=_REDUCTION_TRAITS.get(_name))(_reduce_rule(_function))
onnx_op("ArgMax", traits=_POSITION)(_position_rule(reduction.argmax))
onnx_op("ArgMin", traits=_POSITION)(_position_rule(reduction.argmin))
onnx_op("CumSum", traits=ACCUMULATION)(_scan_rule(ordering.cumsum))
onnx_op("CumProd", traits=ACCUMULATION)(_scan_rule(ordering.cumprod))
onnx_op("Softmax")(_softmax_rule(reduction.softmax))
onnx_op("LogSoftmax")(_softmax_rule(reduction.log_softmax))
onnx_op("Hardmax", traits=Traits(undefined=_nan_in_hardmax))(_softmax_rule(_hardmax))


@onnx_op("MatMul", traits=ARITHMETIC)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return contraction.matmul(wide(a), wide(b))


@onnx_op("Gemm", traits=ARITHMETIC)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else _through_floats(lambda y: y * factor, x)

    left, right = (
        contraction.swap_last_axes(x) if flag and x.ndim > 1 else x for x, flag in ((a, transA), (b, transB))
    )
    product = scaled(matmul(left, right), alpha)
    return product if c is None or beta == 0 else product + shapes.broadcast_to(scaled(c, beta), product.shape)


@onnx_op("Einsum", traits=ARITHMETIC)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return contraction.einsum(*map(wide, operands), equation=equation)


@onnx_op("Det")
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting."""
    size = x.shape[-1]
    if x.ndim < 2 or x.shape[-2] != size:
        raise ShapeError(f"{x!r} is not a batch of square matrices.")
    count, dtype = math.prod(x.shape[:-2]), wide(x).dtype
    matrix, result = Buffer(dtype, (count, size, size)), Buffer(dtype, (count,))

    def eliminate(m: Any, k: Any, pivot: Buffer, held: Buffer) -> Any:
        r = loops.reduce_axis(size)
        row, diagonal = pivot[()], matrix[m, k, k]
        swap = For(
            size,
            lambda c: [
                Store(held, (), matrix[m, k, c]),
                Store(matrix, (m, k, c), matrix[m, row, c]),
                Store(matrix, (m, row, c), held[()]),
            ],
        )

        def subtract(i: Any) -> Any:
            update = For(size, lambda c: Store(matrix, (m, i, c), matrix[m, i, c] - held[()] * matrix[m, k, c]))
            return If((i > k) & (diagonal != 0), [Store(held, (), matrix[m, i, k] / diagonal), update])

        choose = Store(pivot, (), loops.argmax(Select(r >= k, abs(matrix[m, r, k]), -1), r))
        return Block(
            choose, swap, Store(result, m, result[m] * Select(row == k, diagonal, -diagonal)), For(size, subtract)
        )

    def one_matrix(m: Any, pivot: Buffer) -> Any:
        return Local(dtype, (), lambda held: For(size, lambda k: eliminate(m, k, pivot, held)))

    body = For(count, lambda m: Local(int64, (), lambda pivot: one_matrix(m, pivot)))
    initial = {matrix: shapes.reshape(wide(x), matrix.shape), result: compute((count,), lambda _: 1, dtype)}
    return shapes.reshape(loops.execute(body, result, matrix, initial=initial)[0], x.shape[:-2])
