"""Ways to add an op or a few to a graph, starting from one of its values. Each may raise `Rejected`."""

import math
from typing import Any

import numpy as np

from reprokit.dialects.generating.draws import NARROWEST, SMALL_EXTENTS
from reprokit.dialects.generating.graph import Item, require
from reprokit.dialects.onnx.generator.graph import Graph
from reprokit.ir.types import boolean, int64
from reprokit.ops.rules import replaced

_MOST_PRODUCTS = 3_000_000
_UNARY = {
    "f": "Exp Log Sqrt Tanh Sigmoid Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Floor Ceil Round "
    "Reciprocal Neg Abs Sign Relu Relu LeakyRelu Elu Selu Softplus Softsign HardSigmoid HardSwish Gelu Mish "
    "IsNaN IsInf",
    "i": "Abs Sign BitwiseNot",
    "b": "Not",
}
_BINARY = {
    "f": "Add Add Add Sub Sub Mul Mul Mul Div Max Min Pow Mod PRelu Less Greater Equal LessOrEqual",
    "i": "Add Sub Mul Div Mod Max Min BitwiseAnd BitwiseOr BitwiseXor BitShift Less Equal GreaterOrEqual",
    "b": "And Or Xor Equal",
}
_REDUCTIONS = {"f": "Sum Sum Mean Max Min Prod L1 L2 SumSquare LogSumExp", "i": "Sum Max Min Prod", "b": "Max Min"}
_OTHERS = (
    "Clip Where Cast ArgMax ArgMin Softmax LogSoftmax LayerNormalization Gemm MatMul MaxPool AveragePool Conv "
    "ConvTranspose Expand Transpose Reshape Slice Concat Pad Split Gather GatherElements ScatterElements TopK CumSum"
)
PLAIN_OPS = {
    *" ".join([*_UNARY.values(), *_BINARY.values(), _OTHERS]).split(),
    *(f"Reduce{name}" for name in _REDUCTIONS["f"].split()),
}


def _can_be_summed(x: Item) -> bool:
    """Our backends sum and multiply narrow integers too, but the standard does not."""
    return x.dtype.is_float or x.dtype.bits >= 32


def unary(graph: Graph, x: Item) -> None:
    graph.op(graph.name_from(_UNARY, x), x)


def binary(graph: Graph, x: Item) -> None:
    draw, name, attributes = graph.draw, graph.name_from(_BINARY, x), dict[str, Any]()
    if name == "Mod":
        attributes["fmod"] = int(x.dtype.is_float or draw.flip())
    elif name == "BitShift":
        require(not x.dtype.is_signed)
        attributes["direction"] = draw.choice(["LEFT", "RIGHT"])
    other: Any
    if name == "Pow" and draw.flip():
        other = np.asarray(draw.choice([2, 3, 0.5, -1]), x.dtype.numpy)
    else:
        other = graph.partner(x.dtype, x.shape)
    is_swapped = name not in ("PRelu", "Pow") and draw.flip(0.3)
    graph.op(name, *((other, x) if is_swapped else (x, other)), **attributes)


def select(graph: Graph, x: Item) -> None:
    if graph.draw.flip(0.3) and x.dtype is not boolean:
        graph.op("Clip", x, *np.sort(graph.draw.array(x.dtype, [2])))
    else:
        graph.op("Where", graph.partner(boolean, x.shape), x, graph.partner(x.dtype, x.shape))


def cast(graph: Graph, x: Item) -> None:
    draw = graph.draw
    if not draw.is_portable and draw.flip(0.3):
        narrow = draw.choice(NARROWEST)
        require(draw.filters.dtypes.admits(narrow.name))
        x = graph.cast(x, narrow, saturate=draw.flag())
        # No op but a cast takes such a type.
        graph.pool.pop()
    graph.cast(x, draw.dtype())


def reduce(graph: Graph, x: Item) -> None:
    draw = graph.draw
    if draw.flip(0.2) and x.dtype is not boolean:
        name = draw.choice(["ArgMax", "ArgMin"])
        graph.op(name, x, axis=graph.axis_of(x), keepdims=draw.flag(), select_last_index=draw.flag(0.2))
        return
    operands: list[Any] = [x]
    if not draw.flip(0.2) and x.shape:
        operands.append(np.unique([graph.axis_of(x) % len(x.shape) for _ in range(draw.randint(1, 2))]))
    name = graph.name_from(_REDUCTIONS, x, "Reduce")
    require(not draw.is_portable or name in ("Max", "Min") or _can_be_summed(x))
    graph.op(f"Reduce{name}", *operands, keepdims=draw.flag(0.7))


def normalize(graph: Graph, x: Item) -> None:
    require(x.dtype.is_float and x.size)
    axis, name = graph.axis_of(x), graph.draw.choice(["Softmax", "Softmax", "LogSoftmax", "LayerNormalization"])
    parameters = [graph.fresh(x.dtype, x.shape[axis:]) for _ in range(2)] if name == "LayerNormalization" else []
    graph.op(name, x, *parameters, axis=axis)


def matmul(graph: Graph, x: Item) -> None:
    require(x.shape and _can_be_summed(x))
    draw, columns = graph.draw, graph.draw.extent()
    require(x.size * columns <= _MOST_PRODUCTS)
    if len(x.shape) == 2 and x.dtype.is_float and draw.flip(0.3):
        other, addend = graph.fresh(x.dtype, (columns, x.shape[1])), graph.partner(x.dtype, (x.shape[0], columns))
        alpha, beta = np.float32(draw.choice([1, 0.5])), np.float32(draw.choice([1, 0, 2]))
        graph.op("Gemm", x, other, addend, transB=1, alpha=alpha, beta=beta)
    else:
        batch = x.shape[:-2] if draw.flip(0.4) else ()
        graph.op("MatMul", x, graph.fresh(x.dtype, x.shape[-1:] if draw.flip(0.1) else (*batch, x.shape[-1], columns)))


def window(graph: Graph, x: Item) -> None:
    require(len(x.shape) > 2 and x.dtype.is_float and x.size)
    draw, channels = graph.draw, x.shape[1]
    kernel = [draw.randint(1, min(extent, 4)) for extent in x.shape[2:]]
    options: dict[str, Any] = {"kernel_shape": kernel, "strides": [draw.randint(1, 2) for _ in kernel]}
    options["pads"] = [draw.randrange(size) for size in kernel * 2]
    if draw.flip(0.4):
        graph.op(draw.choice(["MaxPool", "AveragePool"]), x, ceil_mode=draw.flag(0.3), **options)
        return
    groups = draw.choice([group for group in (1, 1, 2, channels) if channels % group == 0])
    filters = groups * draw.choice([1, 3, 8, 20] if groups < 3 else [1, 2])
    require(x.size * filters // groups * math.prod(kernel) <= _MOST_PRODUCTS)
    if draw.flip(0.2):
        weights = graph.fresh(x.dtype, (channels, filters // groups, *kernel))
        graph.op("ConvTranspose", x, weights, group=groups, **options)
    else:
        weights = graph.fresh(x.dtype, (filters, channels // groups, *kernel))
        graph.op("Conv", x, weights, graph.fresh(x.dtype, [filters]), group=groups, **options)


def rearrange(graph: Graph, x: Item) -> None:
    draw, rank = graph.draw, len(x.shape)
    name = draw.choice(["Expand", "Transpose", "Transpose", "Reshape", "Slice", "Concat", "Pad", "Split"])
    if name == "Expand":
        shape = [draw.randint(1, 3), *(draw.extent() if extent == 1 else extent for extent in x.shape)]
        graph.op(name, x, np.array(shape[1:] if rank > 3 else shape))
        return
    axis = graph.axis_of(x) % rank
    extent = x.shape[axis]
    match name:
        case "Transpose":
            graph.op(name, x, perm=draw.sample(range(rank), rank))
        case "Reshape":
            divisor = draw.choice([n for n in range(1, min(x.size, 70) + 1) if x.size % n == 0] or [0])
            graph.op(name, x, np.array([divisor, x.size // max(divisor, 1)][:: draw.choice([1, -1])]), allowzero=1)
        case "Slice":
            step = draw.choice([1, 1, 2, 3, -1, -2, 5])
            start, stop = sorted((draw.randint(0, extent + 1) for _ in range(2)), reverse=step < 0)
            graph.op(name, x, [start], [stop], [axis], [step])
        case "Concat":
            other = graph.fresh(x.dtype, replaced(x.shape, axis, draw.extent()))
            graph.op(name, *([x, other, x] if draw.flip() else [x, other]), axis=axis)
        case "Pad":
            require(x.size)
            pads = [draw.randrange(min(side, 3)) for side in x.shape * 2]
            graph.op(name, x, pads, mode=draw.choice(["constant", "constant", "edge", "reflect", "wrap"]))
        case "Split":
            cut = draw.randint(0, extent)
            graph.op(name, x, [cut, extent - cut], results=2, axis=axis)


def index(graph: Graph, x: Item) -> None:
    draw, axis = graph.draw, graph.axis_of(x) % len(x.shape)
    require(x.size)
    extent, name = x.shape[axis], draw.choice(["Gather", "GatherElements", "ScatterElements"])
    count = draw.choice(SMALL_EXTENTS)
    shape = replaced(x.shape, axis, count)
    if name == "Gather":
        shape = [count] if draw.flip(0.8) else []
    # Now and then one lies outside, and every backend must then name the same op and position.
    reach = extent + (not draw.is_portable and draw.flip(0.05))
    indices = graph.fresh(int64, shape, draw.numbers.integers(-extent, reach, shape))
    graph.pool = [item for item in graph.pool if item is not indices]
    if name != "ScatterElements":
        graph.op(name, x, indices, axis=axis)
        return
    require(math.prod(shape) <= 1000 and x.dtype is not boolean)
    reductions = ["add", "mul", "max", "min", *([] if draw.is_portable else ["none"])]
    graph.op(name, x, indices, graph.fresh(x.dtype, shape), axis=axis, reduction=draw.choice(reductions))


def order(graph: Graph, x: Item) -> None:
    draw, axis = graph.draw, graph.axis_of(x)
    require(x.dtype is not boolean and 0 < x.size <= 4200)
    if draw.flip():
        graph.op("TopK", x, [draw.randint(1, x.shape[axis])], results=2, axis=axis, largest=draw.flag())
    else:
        require(_can_be_summed(x))
        graph.op("CumSum", x, np.int64(axis), exclusive=draw.flag(0.3), reverse=draw.flag(0.3))
