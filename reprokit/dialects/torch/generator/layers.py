"""Moves that add a layer of a neural network."""

import math

from reprokit.dialects.generating.graph import Item, require
from reprokit.dialects.torch.generator.graph import Graph
from reprokit.ir.types import boolean

_MOST_PRODUCTS = 3_000_000
_NORMALIZATIONS = ["softmax", "softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm", "batch_norm"]
_POOLS = ["max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"]
_RESIZES = ["upsample_nearest2d", "upsample_bilinear2d"]
OP_NAMES = {
    *(*_NORMALIZATIONS, *_POOLS, *_RESIZES),
    *("linear", "addmm", "matmul", "convolution", "scaled_dot_product_attention"),
}


def _require_floats(x: Item, *ranks: int) -> None:
    require(x.dtype.is_float and x.size and len(x.shape) in ranks)


def normalize(graph: Graph, x: Item) -> None:
    draw, name = graph.draw, graph.draw.choice(_NORMALIZATIONS)
    _require_floats(x, 1, 2, 3, 4)
    if name.endswith("softmax"):
        graph.op(f"{name}.int", x, dim=graph.axis_of(x))
    elif name in ("layer_norm", "rms_norm"):
        shape = x.shape[graph.axis_of(x) :]
        bias = {"bias": graph.fresh(x.dtype, shape)} if name == "layer_norm" else {}
        graph.op(name, None, input=x, normalized_shape=shape, weight=graph.fresh(x.dtype, shape), **bias)
    else:
        require(len(x.shape) > 2 and x.size > x.shape[0] * x.shape[1])
        affine = {part: graph.fresh(x.dtype, x.shape[1:2]) for part in ("weight", "bias")}
        if name == "group_norm":
            groups = draw.choice([count for count in (1, 2, 3, x.shape[1]) if x.shape[1] % count == 0])
            graph.op(name, None, input=x, num_groups=groups, **affine)
        else:
            statistics = {"running_mean": None, "running_var": None, "training": True, "momentum": 0.1}
            graph.op(name, None, input=x, **affine, **statistics, eps=1e-5, cudnn_enabled=False)


def matmul(graph: Graph, x: Item) -> None:
    require(x.shape and x.dtype.is_float)
    draw, columns = graph.draw, graph.draw.extent()
    require(x.size * columns <= _MOST_PRODUCTS)
    if len(x.shape) == 2 and draw.flip(0.3):
        other, addend = graph.fresh(x.dtype, (x.shape[1], columns)), graph.partner(x.dtype, (x.shape[0], columns))
        graph.op("addmm", addend, mat1=x, mat2=other, beta=draw.choice([1, 0, 2]), alpha=draw.choice([1, 0.5]))
    elif draw.flip(0.4):
        require(x.size and columns)
        weight = graph.fresh(x.dtype, (columns, x.shape[-1]))
        graph.op("linear", None, input=x, weight=weight, bias=graph.fresh(x.dtype, [columns]) if draw.flip() else None)
    else:
        batch = x.shape[:-2] if draw.flip(0.4) else ()
        shape = x.shape[-1:] if draw.flip(0.1) else (*batch, x.shape[-1], columns)
        graph.op("matmul", x, other=graph.fresh(x.dtype, shape))


def convolve(graph: Graph, x: Item) -> None:
    _require_floats(x, 3, 4)
    draw, channels, is_transposed = graph.draw, x.shape[1], graph.draw.flip(0.2)
    kernel = [draw.randint(1, min(extent, 4)) for extent in x.shape[2:]]
    groups = draw.choice([group for group in (1, 1, 2, channels) if channels % group == 0])
    filters = groups * draw.choice([1, 3, 8, 20] if groups < 3 else [1, 2])
    require(x.size * filters // groups * math.prod(kernel) <= _MOST_PRODUCTS)
    planes = (channels, filters // groups) if is_transposed else (filters, channels // groups)
    graph.op(
        "convolution",
        None,
        input=x,
        weight=graph.fresh(x.dtype, (*planes, *kernel)),
        bias=graph.fresh(x.dtype, [filters]) if draw.flip() else None,
        stride=[draw.randint(1, 2) for _ in kernel],
        padding=[draw.randint(0, size // 2) for size in kernel],
        dilation=[1] * len(kernel),
        transposed=is_transposed,
        output_padding=[0] * len(kernel),
        groups=groups,
    )


def pool(graph: Graph, x: Item) -> None:
    _require_floats(x, 3, 4)
    draw, name = graph.draw, graph.draw.choice(_POOLS)
    sizes = [draw.randint(1, min(extent, 4)) for extent in x.shape[-2:]]
    if name.startswith("adaptive"):
        graph.op(name, x, output_size=sizes)
        return
    strides, padding = [draw.randint(1, 2) for _ in sizes], [draw.randint(0, size // 2) for size in sizes]
    counting = {"count_include_pad": draw.flip()} if name == "avg_pool2d" else {}
    graph.op(name, x, kernel_size=sizes, stride=strides, padding=padding, ceil_mode=draw.flip(0.3), **counting)


def resize(graph: Graph, x: Item) -> None:
    _require_floats(x, 4)
    draw, name = graph.draw, graph.draw.choice(_RESIZES)
    size = [draw.choice([extent, 2 * extent, draw.randint(1, 2 * extent)]) for extent in x.shape[2:]]
    corners = {"align_corners": draw.flip()} if "bilinear" in name else {}
    x = graph.finite(x, name) if corners else x
    graph.op(f"{name}.vec", None, input=x, output_size=size, **corners, scale_factors=None)


def attend(graph: Graph, x: Item) -> None:
    _require_floats(x, 3, 4)
    draw, length = graph.draw, graph.draw.extent() or 1
    require(x.size * length <= _MOST_PRODUCTS)
    key, value = (graph.fresh(x.dtype, (*x.shape[:-2], length, x.shape[-1])) for _ in range(2))
    mask = graph.fresh(draw.choice([boolean, x.dtype]), (x.shape[-2], length)) if draw.flip(0.3) else None
    options = {"attn_mask": mask, "is_causal": mask is None and draw.flip(0.3)}
    graph.op("scaled_dot_product_attention", None, query=x, key=key, value=value, **options)
