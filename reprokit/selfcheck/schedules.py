"""Programs that reach every schedule of every backend. Most need a size or a shape to do so.

To add one, add its line to `SCHEDULES`, and run `python -m tools.golden` for its digest.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from reprokit import loops
from reprokit.ir.types import TensorType, as_dtype, int4, tensor_type
from reprokit.ops.indexing import scatter_rows
from reprokit.selfcheck.inputs import drawn
from reprokit.selfcheck.scalars import Example
from reprokit.tracing import cond, loop_op, trace, while_loop
from reprokit.tracing.array import emit
from reprokit.tracing.numpy_functions import softmax


def _example(function: Callable[..., Any], *operands: list[int] | TensorType) -> Example:
    arrays = []
    for salt, operand in enumerate(operands):
        declared: Any = operand if isinstance(operand, TensorType) else tensor_type("float32", operand)
        arrays.append(drawn(*declared.shape, dtype=as_dtype(declared.dtype).numpy, salt=salt))
    program = trace(*arrays)(function)
    return program, dict(zip(program.input_names, arrays, strict=True))


def _on(function: Callable[..., Any], *operands: list[int] | TensorType) -> Callable[[], Example]:
    """`function`, traced on drawn arrays. An operand that is only a shape is float32."""
    return partial(_example, function, *operands)


def _of(dtype: str, *shapes: list[int]) -> list[TensorType]:
    return [tensor_type(dtype, shape) for shape in shapes]


def _layer_norm(x: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def _quantized_product(x: Any) -> Any:
    weights = (drawn(300, 70, dtype="int8") >> 3).astype(int4.numpy)
    return x @ (emit("constant", value=weights).astype("float32") * drawn(70))


def _convolution(x: Any, weights: Any, groups: int = 1) -> Any:
    return emit("conv", x, weights, before=(1, 1), after=(1, 1), groups=groups)


def _control_flow(x: Any) -> Any:
    return while_loop(lambda x: x.sum() < 1e6, lambda x: cond(x.max() > 9, lambda x: x * x + 1, np.exp, x), x)


def _scatter(x: Any, places: Any, updates: Any, reduction: str = "add") -> Any:
    """No core op scatters. The dialects' ops that do are written with this function."""
    form = partial(scatter_rows, width=x.shape[1], reduction=reduction)
    return loop_op("selfcheck.scatter", override=True)(form)(x, places % x.shape[0], updates)


def _own_reducer(x: loops.Tensor) -> loops.Tensor:
    k, norm = loops.reduce_axis(x.shape[1]), loops.reducer(lambda a, b: loops.sqrt(a * a + b * b), identity=0.0)
    return loops.compute(x.shape[:1], lambda i: norm(x[i, k], k))


SCHEDULES = {
    "broadcast": _on(lambda x, y: np.exp(x) * y + 1, [130, 1031], [1031]),
    "slices and padding": _on(lambda x: (x[::-1, ::3], x[:, 1::7], np.pad(x, ((1, 2), (3, 4)))), [33, 301]),
    "every second element": _on(lambda x: x[:, ::2], [33, 301]),
    "gather": _on(lambda x, i: (x[i], np.take(x, i, axis=1)), [70, 130], *_of("int64", [90])),
    "transpose": _on(lambda x: x.T, [523, 517]),
    "large transpose": _on(lambda x: x.T, *_of("float64", [1451, 1459])),
    "large output": _on(lambda x, y: x + y, *_of("float64", [1031, 1], [2053])),
    "softmax": _on(lambda x: softmax(x), [67, 1021]),
    "softmax of few rows": _on(lambda x: softmax(x), [9, 9001]),
    "layer norm": _on(_layer_norm, [301, 203]),
    "row reductions": _on(lambda x: (x.sum(1), x.max(1), x.argmin(1), (1 + x / 64).prod(1)), [37, 2503]),
    "argmax of short rows": _on(lambda x: x.argmax(1), [37, 23]),
    "column maxima": _on(lambda x: (x.max(0), x.argmax(0)), [131, 203]),
    "column sums": _on(lambda x: x.sum(0), [1031, 203]),
    "short column reductions": _on(lambda x: (x.sum(0), x.argmax(0)), [45, 203]),
    "whole sum": _on(lambda x: x.sum(), *_of("float64", [300_007])),
    "integer reductions": _on(lambda x: (x.sum(1), x.min(1), (x > 62).any(1)), *_of("int16", [37, 131])),
    "own reducer": _on(lambda x: loop_op("selfcheck.norm", override=True)(_own_reducer)(x), [37, 131]),
    "dot product": _on(lambda x, y: x @ y, [20_011], [20_011]),
    "matrix times vector": _on(lambda x, y: (x @ y, y[:301] @ x), [301, 1031], [1031]),
    "matmul": _on(lambda x, y: np.tanh(x @ y), [67, 523], [523, 131]),
    "matmul of float64": _on(lambda x, y: x @ y, *_of("float64", [3, 19, 301], [301, 37])),
    "matmul of float16": _on(lambda x, y: x @ y, *_of("float16", [19, 301], [301, 37])),
    "matmul of int32": _on(lambda x, y: x @ y, *_of("int32", [19, 301], [301, 37])),
    "matmul of bytes": _on(
        lambda x, y: (x.astype("int32") - 3) @ y.astype("int32"), *_of("int8", [19, 301], [301, 37])
    ),
    "matmul with many blocks": _on(lambda x, y: x @ y, [523, 5], [5, 517]),
    "matmul with large tiles": _on(lambda x, y: x @ y, [1031, 3], [3, 2053]),
    "matmul over a long axis": _on(lambda x: x.T @ x, [9001, 16]),
    "matmul with weights": _on(lambda x: x @ drawn(301, 259), [25, 301]),
    "matmul with 4-bit weights": _on(_quantized_product, [9, 300]),
    "convolution": _on(_convolution, [2, 8, 19, 17], [24, 8, 3, 3]),
    "depthwise convolution": _on(partial(_convolution, groups=32), [1, 32, 29, 31], [32, 1, 3, 3]),
    "scan": _on(lambda x: x.cumsum(1), [3, 2503]),
    "scan of columns": _on(lambda x: x.cumsum(0), [37, 75]),
    "sort": _on(lambda x: np.argsort(x), *_of("int8", [3, 301])),
    "scatter of rows": _on(_scatter, [31, 70], *_of("int64", [301]), [301, 70]),
    "scatter of elements": _on(_scatter, [101, 1], *_of("int64", [5003]), [5003, 1]),
    "loop and branch": _on(_control_flow, [2053]),
}
