"""Ways to add an op or a few to a graph, starting from one of its values. Each may raise `Rejected`.

Our rules take some operands that PyTorch does not, such as bools to subtract, so a move keeps to what PyTorch takes.
"""

import math
from typing import Any

from reprokit.dialects.generating.draws import SMALL_EXTENTS
from reprokit.dialects.generating.graph import Item, require
from reprokit.dialects.torch.generator.graph import Graph, draft
from reprokit.ir.types import boolean, int64
from reprokit.ops.rules import replaced

_UNARY = {
    "f": "exp log log1p expm1 sqrt rsqrt tanh sigmoid erf sin cos tan asin atan sinh cosh asinh floor ceil round trunc "
    "reciprocal neg abs sign relu relu leaky_relu elu softplus hardsigmoid hardswish hardtanh gelu silu mish isnan "
    "isinf nan_to_num clone",
    "i": "abs neg sign relu bitwise_not logical_not sqrt sigmoid",
    "b": "logical_not bitwise_not",
}
_BINARY = {
    "f": "add add add sub sub mul mul mul div maximum minimum pow remainder fmod atan2 lt gt eq le",
    "i": "add sub mul div floor_divide remainder fmod maximum minimum bitwise_and bitwise_or bitwise_xor lt eq ge",
    "b": "logical_and logical_or logical_xor eq add mul",
}
_WITHOUT_OVERLOADS = ("maximum", "minimum", "atan2", "logical_and", "logical_or", "logical_xor", "floor_divide")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_REDUCTIONS = {
    "f": "sum sum mean amax amin prod var std logsumexp linalg_vector_norm argmax argmin max",
    "i": "sum amax amin argmax argmin any min",
    "b": "any all sum amax",
}
_VIEWS = ["expand", "permute", "permute", "reshape", "slice", "select", "unfold", "diagonal"]
_REARRANGEMENTS = ["cat", "pad", "flip", "roll", "repeat", "tril", "slice_scatter"]
_INDEXING = ["index", "index_select", "gather", "scatter_add", "scatter_reduce", "index_put", "index_add"]
_ORDERS = ["cumsum", "cumprod", "cummax", "sort"]
_OTHERS = "clamp where masked_fill _to_copy add_ mul_ copy_ fill_ index_put_"
OP_NAMES = {
    *" ".join([*_UNARY.values(), *_BINARY.values(), *_REDUCTIONS.values(), _OTHERS]).split(),
    *(*_VIEWS, *_REARRANGEMENTS, *_INDEXING, *_ORDERS),
}
_MOST_SCATTERED, _MOST_SORTED = 1000, 4200


def _number(graph: Graph, x: Item) -> Any:
    """One that is not 0, and that the dtype holds."""
    if x.dtype is boolean:
        return True
    return graph.draw.choice(
        [0.5, -1.5, 2, 0.1, 3, -1] if x.dtype.is_float else [1, 2, 3, 7, 2 - 5 * x.dtype.is_signed]
    )


def unary(graph: Graph, x: Item) -> None:
    name = graph.name_from(_UNARY, x)
    # By default an infinity would become the largest number, on which later sums overflow in some orders only.
    graph.op(name, x, **({"posinf": 1e3, "neginf": -1e3} if name == "nan_to_num" else {}))


def binary(graph: Graph, x: Item) -> None:
    draw, name = graph.draw, graph.name_from(_BINARY, x)
    if name == "pow":
        graph.op("pow.Tensor_Scalar", x, exponent=draw.choice([2, 3, 0.5, -1, 1.5]))
        return
    overload = name if name in _WITHOUT_OVERLOADS else f"{name}.Tensor"
    # An integer division by zero raises, so those divisors are numbers.
    if (name in _DIVISIONS and not x.dtype.is_float) or (name in ("add", "sub", "mul", "div") and draw.flip(0.25)):
        graph.op(f"{name}.Scalar" if name in ("remainder", "fmod") else overload, x, other=_number(graph, x))
        return
    dtype = draw.dtype() if name in ("add", "mul", "maximum", "lt") and draw.flip(0.15) else x.dtype
    other = graph.partner(dtype, x.shape)
    scaled = {"alpha": 2} if name in ("add", "sub") and boolean not in (dtype, x.dtype) and draw.flip(0.15) else {}
    first, second = (other, x) if draw.flip(0.3) else (x, other)
    graph.op(overload, first, other=second, **scaled)


def select(graph: Graph, x: Item) -> None:
    draw = graph.draw
    if x.dtype is not boolean and draw.flip(0.3):
        low, high = sorted(_number(graph, x) for _ in range(2))
        graph.op("clamp", x, min=low, max=high)
    elif draw.flip(0.3):
        graph.op("masked_fill.Scalar", x, mask=graph.partner(boolean, x.shape), value=_number(graph, x))
    else:
        graph.op("where.self", x, condition=graph.partner(boolean, x.shape), other=graph.partner(x.dtype, x.shape))


def cast(graph: Graph, x: Item) -> None:
    dtype = graph.draw.dtype()
    if x.dtype.is_float and dtype.is_integer:
        # Only a float that the integer type holds converts to a defined value.
        x = graph.op("clamp", graph.op("nan_to_num", x), min=-100 * dtype.is_signed, max=100)
    graph.op("_to_copy", x, dtype=dtype)


def reduce(graph: Graph, x: Item) -> None:
    draw, name = graph.draw, graph.name_from(_REDUCTIONS, x)
    require(x.size or name == "sum")
    axes = sorted({graph.axis_of(x) % len(x.shape) for _ in range(draw.randint(1, 2))})
    overloads = {"sum": ".dim_IntList", "mean": ".dim", "var": ".correction", "std": ".correction", "prod": ".dim_int"}
    overload = name + overloads.get(name, ".dim" * (name in ("max", "min", "any", "all")))
    is_along_one = name in ("prod", "argmax", "argmin", "max", "min", "any", "all")
    results = 2 if name in ("max", "min") else 1
    x = graph.finite(x, name) if name == "prod" else x
    graph.op(overload, x, results, dim=axes[0] if is_along_one else axes, keepdim=draw.flip(0.6))


def _slice(graph: Graph, x: Item, axis: int) -> dict[str, int]:
    start, end = sorted(graph.draw.randint(0, x.shape[axis] + 1) for _ in range(2))
    return {"dim": axis, "start": start, "end": end + graph.draw.flag(0.9), "step": graph.draw.choice([1, 1, 2, 3])}


def _view(graph: Graph, x: Item, name: str) -> tuple[str, dict[str, Any]]:
    """The overload and the arguments of a view of `x`."""
    draw, rank = graph.draw, len(x.shape)
    if name == "expand":
        shape = [draw.randint(1, 3), *(draw.extent() if extent == 1 else extent for extent in x.shape)]
        return name, {"size": shape[1:] if rank > 3 else shape}
    axis = graph.axis_of(x) % rank
    require(x.size or name in ("permute", "slice"))
    match name:
        case "permute":
            return name, {"dims": draw.sample(range(rank), rank)}
        case "reshape":
            divisor = draw.choice([n for n in range(1, min(x.size, 70) + 1) if x.size % n == 0])
            return name, {"shape": [divisor, x.size // divisor][:: draw.choice([1, -1])]}
        case "slice":
            return "slice.Tensor", _slice(graph, x, axis)
        case "select":
            return "select.int", {"dim": axis, "index": draw.randrange(-x.shape[axis], x.shape[axis])}
        case "unfold":
            require(rank < 4)
            return name, {"dimension": axis, "size": draw.randint(1, min(x.shape[axis], 4)), "step": draw.randint(1, 3)}
    require(rank > 1)
    return name, {"offset": draw.randint(-1, 1), "dim1": -2, "dim2": -1}


def view(graph: Graph, x: Item) -> None:
    overload, arguments = _view(graph, x, graph.draw.choice(_VIEWS))
    graph.op(overload, x, **arguments)


def rearrange(graph: Graph, x: Item) -> None:
    draw, name = graph.draw, graph.draw.choice(_REARRANGEMENTS)
    axis = graph.axis_of(x) % len(x.shape)
    match name:
        case "cat":
            other = graph.fresh(x.dtype, replaced(x.shape, axis, draw.extent()))
            graph.op(name, None, tensors=[x, other, x] if draw.flip() else [x, other], dim=axis)
        case "pad":
            is_image = len(x.shape) > 1 and x.dtype.is_float and x.size
            count = 2 * (max(len(x.shape) - 2, 1) if is_image else 1)
            mode = draw.choice(["constant", "reflect", "replicate", "circular"]) if is_image else "constant"
            amounts = [draw.randrange(min(x.shape[-1 - side // 2] or 1, 3)) for side in range(count)]
            graph.op(name, x, pad=amounts, mode=mode)
        case "flip":
            graph.op(name, x, dims=[axis])
        case "roll":
            graph.op(name, x, shifts=[draw.randint(-3, 3)], dims=[axis])
        case "repeat":
            graph.op(name, x, repeats=replaced([1] * len(x.shape), axis, draw.randint(2, 3)))
        case "tril":
            require(len(x.shape) > 1)
            graph.op(name, x, diagonal=draw.randint(-2, 2))
        case "slice_scatter":
            part = _slice(graph, x, axis)
            extent = len(range(x.shape[axis])[part["start"] : part["end"] : part["step"]])
            graph.op(name, x, src=graph.fresh(x.dtype, replaced(x.shape, axis, extent)), **part)


def _indices(graph: Graph, shape: list[int], values: Any) -> Any:
    graph.forget(indices := graph.fresh(int64, shape, values))
    return indices


def index(graph: Graph, x: Item) -> None:
    draw, axis = graph.draw, graph.axis_of(x) % len(x.shape)
    require(x.size)
    name, count = draw.choice(_INDEXING), draw.choice(SMALL_EXTENTS)
    shape = replaced(x.shape, axis, count)
    is_reading, is_by_element = name in ("index", "index_select", "gather"), name.startswith(("gather", "scatter"))
    require(is_reading or (math.prod(shape) <= _MOST_SCATTERED and x.dtype is not boolean))
    lowest = -x.shape[axis] if name in ("index", "index_put") else 0
    index_shape = shape if is_by_element else [count]
    at = _indices(graph, index_shape, draw.numbers.integers(lowest, x.shape[axis], index_shape))
    match name:
        case "index":
            graph.op("index.Tensor", x, indices=[*[None] * axis, at])
        case "index_select" | "gather":
            graph.op(name, x, dim=axis, index=at)
        case "index_put":
            graph.op(name, x, indices=[*[None] * axis, at], values=graph.fresh(x.dtype, shape), accumulate=True)
        case "index_add":
            graph.op(name, x, dim=axis, index=at, source=graph.fresh(x.dtype, shape))
        case "scatter_add":
            graph.op(name, x, dim=axis, index=at, src=graph.fresh(x.dtype, shape))
        case "scatter_reduce":
            options = {"reduce": draw.choice(["sum", "amax", "amin", "mean"]), "include_self": draw.flip()}
            graph.op("scatter_reduce.two", x, dim=axis, index=at, src=graph.fresh(x.dtype, shape), **options)


def order(graph: Graph, x: Item) -> None:
    draw, axis, name = graph.draw, graph.axis_of(x), graph.draw.choice(_ORDERS)
    require(0 < x.size <= _MOST_SORTED and (name != "cumprod" or x.dtype.is_float))
    if name == "sort":
        graph.op("sort.stable", x, 2, stable=True, dim=axis, descending=draw.flip())
    else:
        x = graph.finite(x, name) if name == "cumprod" else x
        graph.op(name, x, 2 if name == "cummax" else 1, dim=axis)


def _in_place(graph: Graph, x: Item) -> Item:
    draw, name = graph.draw, graph.draw.choice(["add_", "mul_", "copy_", "fill_", "index_put_"])
    if name == "fill_":
        return graph.op("fill_.Scalar", x, value=_number(graph, x))
    if name == "index_put_":
        require(x.shape and x.size)
        count = draw.randint(1, min(x.shape[0], 4))
        at = _indices(graph, [count], draw.numbers.permutation(x.shape[0])[:count])
        return graph.op(name, x, indices=[at], values=graph.fresh(x.dtype, (count, *x.shape[1:])))
    # A flip of the tensor itself is read while it is written, unless the compiler keeps the two apart.
    other = graph.op("flip", x, dims=[graph.axis_of(x)]) if draw.flip(0.3) else graph.fresh(x.dtype, x.shape)
    return graph.op("copy_", x, src=other) if name == "copy_" else graph.op(f"{name}.Tensor", x, other=other)


def overwrite(graph: Graph, x: Item) -> None:
    """One or two ops in place, on a value or through a view of it."""
    draw = graph.draw
    if x.shape and draw.flip():
        overload, arguments = _view(graph, x, draw.choice(["permute", "slice", "select", "diagonal"]))
        graph.forget(part := graph.op(overload, x, **arguments))
        graph.forget(updated := _in_place(graph, part))
        x = graph.write_back(draft(overload, x, **arguments), updated)
    else:
        x = _in_place(graph, x)
    if draw.flip(0.3):
        _in_place(graph, x)
