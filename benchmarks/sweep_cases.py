"""One op of each family, as an ONNX model whose shapes and dtypes are drawn from a seed."""

import math
import zlib

import numpy as np
from onnx import TensorProto

from benchmarks.workloads import Graph

SIZES = {"small": (10_000, 40_000), "large": (400_000, 2_000_000)}
"""The range of elements in a case's main operand. Ops that do much with each element take a share of it."""


class Draws:
    def __init__(self, seed, name, size):
        self.random, self.graph = np.random.default_rng([seed, zlib.crc32(f"{name} {size}".encode())]), Graph()
        self.elements = self.between(*SIZES[size])

    def between(self, low, high):
        """Log-uniform, with both ends included."""
        return int(low * ((high + 1) / low) ** self.random.random())

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def array(self, shape, dtype="float32"):
        if np.dtype(dtype).kind == "f":
            return self.random.standard_normal(shape, np.float32).astype(dtype)
        # Without VNNI, ONNX Runtime's sums of two products saturate at 16 bits. They cannot with weights of 7 bits.
        low, high = {"int8": (-64, 64), "uint8": (0, 256), "bool": (0, 2)}.get(dtype, (-1000, 1000))
        return self.random.integers(low, high, shape).astype(dtype)

    def input(self, shape, dtype="float32"):
        return self.graph.input(self.array(shape, dtype))

    def indices(self, shape, extent):
        return self.graph.input(self.random.integers(extent, size=shape))

    def matrix(self, least=20, most=4000, share=1):
        columns = self.between(least, max(least, min(most, self.elements // share // 4)))
        return max(self.elements // share // columns, 1), columns

    def rows(self, *dtypes):
        return self.input(self.matrix(), self.pick(*dtypes or ["float32"]))

    def image(self, channels=None, rank=2, share=1, dtype="float32"):
        channels = channels or self.between(8, 128)
        side = (self.elements / share / channels) ** (1 / rank)
        space = [max(int(side * (0.8 + 0.4 * self.random.random())), 7) for _ in range(rank)]
        return self.input((1, channels, *space), dtype)

    def shape(self, name):
        return self.graph.feed[name].shape


def _conv(g, d, channels, filters, size, rank=2, groups=1, stride=1, dilation=1, share=4):
    weights = d.array((filters, channels // groups, *[size] * rank)) / size
    geometry = {"strides": [stride] * rank, "dilations": [dilation] * rank, "pads": [size // 2 * dilation] * 2 * rank}
    return g.Conv(d.image(channels, rank, share), weights, d.array(filters), group=groups, **geometry)


def _depthwise(g, d, size):
    channels = 8 * d.between(4, 24)
    return _conv(g, d, channels, channels, size, groups=channels, share=2)


def _grouped(g, d):
    groups, width = d.pick(4, 8, 32), d.pick(4, 8, 16)
    return _conv(g, d, groups * width, groups * width, 3, groups=groups)


def _transposed_conv(g, d, rank, stride, size):
    channels, filters = 16 * d.between(2, 8), 16 * d.between(1, 4)
    weights, pads = d.array((channels, filters, *[size] * rank)), [(size - stride) // 2] * 2 * rank
    return g.ConvTranspose(d.image(channels, rank, 16), weights, d.array(filters), strides=[stride] * rank, pads=pads)


def _factors(d, dtypes=("float32", "float32"), rows=None):
    """The shapes are those of a layer: an input of some rows, and constant weights."""
    side = math.isqrt(d.elements)
    depth, columns = d.between(side // 2, side * 3 // 2), d.between(side // 2, side * 3 // 2)
    return d.input((rows or d.between(16, 128), depth), dtypes[0]), d.array((depth, columns), dtypes[1])


def _attention(g, d):
    heads, width = d.between(2, 8), d.pick(32, 64, 80)
    tokens = math.isqrt(d.elements // heads)
    query, key, value = (d.input((heads, tokens, width)) for _ in range(3))
    scores = g.Mul(g.Einsum(query, key, equation="hqd,hkd->hqk"), width**-0.5)
    return g.MatMul(g.Softmax(scores), value)


def _quantized_conv(g, d):
    channels, filters, one = 16 * d.between(1, 6), 16 * d.between(1, 6), np.float32(1)
    x, weights = d.image(channels, share=4, dtype="uint8"), d.array((filters, channels, 3, 3), "int8")
    return g.QLinearConv(x, one, np.uint8(128), weights, one, np.int8(0), one * 4096, np.uint8(128), pads=[1] * 4)


def _recurrent(g, d, op_type, gates):
    width, batch = d.between(32, 128), d.between(1, 8)
    weights = [d.array((1, gates * width, width)) / 10 for _ in range(2)]
    x = d.input((max(d.elements // 16 // width // batch, 4), batch, width))
    return getattr(g, op_type)(x, *weights, hidden_size=width)


def _along_rows(op_type, **attributes):
    return lambda g, d: getattr(g, op_type)(x := d.rows(), *[d.array(d.shape(x)[-1])] * 2, **attributes)


def _per_channel(op_type, count):
    return lambda g, d: getattr(g, op_type)(x := d.image(), *(abs(d.array(d.shape(x)[1])) for _ in range(count)))


def _top_k(g, d, shape, k):
    return g.TopK(d.input(shape), [min(k, shape[-1]) if k else shape[-1]], outputs=2)


def _suppression(g, d):
    count, classes = d.elements // 100, d.between(1, 8)
    corners = d.random.random((1, count, 2), np.float32) * 600
    boxes = np.concatenate([corners, corners + 20 + d.random.random((1, count, 2), np.float32) * 100], -1)
    scores = d.random.random((1, classes, count), np.float32)
    return g.NonMaxSuppression(g.input(boxes), g.input(scores), [d.between(20, 200)], 0.5, 0.3)


def _scatter_rows(g, d):
    rows, columns = d.matrix(8, 512)
    places = g.input(d.random.permutation(rows)[: max(rows // 2, 1), None])
    return g.ScatterND(d.input((rows, columns)), places, d.input((d.shape(places)[0], columns)))


def _scatter_elements(g, d):
    rows, columns = d.matrix()
    some = rows, columns // 4
    return g.ScatterElements(d.input((rows, columns)), d.indices(some, columns), d.input(some), axis=1, reduction="add")


def _resize(mode):
    return lambda g, d: g.Resize(d.image(share=4), "", np.array([1, 1, 2, 2], np.float32), mode=mode)


def _grid_sample(g, d):
    x = d.image(share=4)
    return g.GridSample(x, g.input(d.random.uniform(-1, 1, (1, *d.shape(x)[2:], 2)).astype(np.float32)))


def _roi_align(g, d):
    x, count = d.image(), d.elements // 10_000 + 1
    corners = np.sort(d.random.random((count, 2, 2), np.float32) * min(d.shape(x)[2:]), 1).reshape(count, 4)
    return g.RoiAlign(x, g.input(corners), np.zeros(count, np.int64), output_height=7, output_width=7, sampling_ratio=2)


def _same_shapes(d, *dtypes):
    shape = d.matrix()
    return [d.input(shape, dtype) for dtype in dtypes]


_NUMBERS = ("float32", "float64", "int32", "int64")
FAMILIES = {
    "Add": lambda g, d: g.Add(*_same_shapes(d, *[d.pick(*_NUMBERS)] * 2)),
    "Mul, broadcast": lambda g, d: g.Mul(x := d.image(), d.input((d.shape(x)[1], 1, 1))),
    "Div": lambda g, d: g.Div(*_same_shapes(d, "float32", "float32")),
    "Less": lambda g, d: g.Less(*_same_shapes(d, *[d.pick(*_NUMBERS)] * 2)),
    "Where": lambda g, d: g.Where(*_same_shapes(d, "bool", "float32", "float32")),
    "Cast": lambda g, d: g.Cast(d.rows(), to=d.pick(TensorProto.FLOAT16, TensorProto.INT32, TensorProto.DOUBLE)),
    "Exp": lambda g, d: g.Exp(d.rows()),
    "Log": lambda g, d: g.Log(g.input(abs(d.array(d.matrix())) + 0.1)),
    "Sigmoid": lambda g, d: g.Sigmoid(d.rows()),
    "Tanh": lambda g, d: g.Tanh(d.rows()),
    "Gelu": lambda g, d: g.Gelu(d.rows()),
    "Sin": lambda g, d: g.Sin(d.rows()),
    "Pow": lambda g, d: g.Pow(g.input(abs(d.array(d.matrix())) + 0.1), 1.7),
    "ReduceSum of rows": lambda g, d: g.ReduceSum(d.rows(*_NUMBERS), [1]),
    "ReduceMean of columns": lambda g, d: g.ReduceMean(d.rows(), [0]),
    "ReduceMax": lambda g, d: g.ReduceMax(d.rows(), [1]),
    "ArgMin": lambda g, d: g.ArgMin(d.rows(), axis=1),
    "Softmax": lambda g, d: g.Softmax(d.rows()),
    "LogSoftmax": lambda g, d: g.LogSoftmax(d.rows()),
    "LayerNormalization": _along_rows("LayerNormalization"),
    "InstanceNormalization": _per_channel("InstanceNormalization", 2),
    "BatchNormalization": _per_channel("BatchNormalization", 4),
    "CumSum of rows": lambda g, d: g.CumSum(d.rows("float32", "int64"), np.int64(1)),
    "CumSum of columns": lambda g, d: g.CumSum(d.rows("float32", "int64"), np.int64(0)),
    "Transpose": lambda g, d: g.Transpose(d.image(), perm=d.pick([0, 2, 3, 1], [0, 1, 3, 2], [0, 2, 1, 3])),
    "Concat": lambda g, d: g.Concat(*_same_shapes(d, *["float32"] * d.between(2, 4)), axis=d.pick(0, 1)),
    "Slice": lambda g, d: g.Slice(d.image(), [1, 1], [2**30] * 2, [2, 3], [d.pick(1, 2)] * 2),
    "Tile": lambda g, d: g.Tile(d.input(d.matrix(share=4)), [2, 3]),
    "Pad, constant": lambda g, d: g.Pad(d.image(), [0, 0, 2, 2] * 2),
    "Pad, reflecting": lambda g, d: g.Pad(d.image(), [0, 0, 2, 2] * 2, mode="reflect"),
    "DepthToSpace": lambda g, d: g.DepthToSpace(d.image(4 * d.between(3, 32)), blocksize=2, mode="CRD"),
    "Gather": lambda g, d: g.Gather(x := d.rows(), d.indices(d.shape(x)[0], d.shape(x)[0])),
    "GatherElements": lambda g, d: g.GatherElements(x := d.rows(), d.indices(d.shape(x), d.shape(x)[1]), axis=1),
    "ScatterND": _scatter_rows,
    "ScatterElements": _scatter_elements,
    "TopK of a long row": lambda g, d: _top_k(g, d, (1, d.elements // 4), d.between(1, 50)),
    "TopK of many rows": lambda g, d: _top_k(g, d, d.matrix(8, 1000, 4), d.between(1, 8)),
    "Sort": lambda g, d: _top_k(g, d, d.matrix(100, 100_000, 8), None),
    "NonZero": lambda g, d: g.NonZero(g.input(d.random.random(d.matrix()) < d.pick(0.02, 0.2, 0.5))),
    "Unique": lambda g, d: g.Unique(d.indices(d.elements // 16, d.between(100, 100_000)), outputs=4),
    "NonMaxSuppression": _suppression,
    "MatMul": lambda g, d: g.MatMul(*_factors(d)),
    "MatMul, float64": lambda g, d: g.MatMul(*_factors(d, ["float64"] * 2)),
    "MatMul of a vector": lambda g, d: g.MatMul(*_factors(d, rows=1)),
    "MatMul by a vector": lambda g, d: g.MatMul(x := d.rows(), d.input(d.shape(x)[1])),
    "MatMulInteger": lambda g, d: g.MatMulInteger(*_factors(d, ("uint8", "int8")), np.uint8(d.between(1, 255))),
    "Attention": _attention,
    "Conv 1x1": lambda g, d: _conv(g, d, 8 * d.between(4, 32), 8 * d.between(4, 32), 1),
    "Conv 3x3": lambda g, d: _conv(g, d, *[d.pick(16, 24, 40, 64, 96)] * 2, 3, stride=d.pick(1, 1, 2)),
    "Conv 1-D": lambda g, d: _conv(g, d, *[16 * d.between(2, 8)] * 2, d.pick(3, 5, 7), 1, dilation=d.pick(1, 3)),
    "Conv 3-D": lambda g, d: _conv(g, d, *[8 * d.between(1, 4)] * 2, 3, 3, share=8),
    "Conv, depthwise 3x3": lambda g, d: _depthwise(g, d, 3),
    "Conv, depthwise 7x7": lambda g, d: _depthwise(g, d, 7),
    "Conv, grouped": _grouped,
    "ConvTranspose": lambda g, d: _transposed_conv(g, d, 2, 2, d.pick(2, 3, 4)),
    "ConvTranspose 1-D": lambda g, d: _transposed_conv(g, d, 1, 8, 16),
    "QLinearConv": _quantized_conv,
    "MaxPool": lambda g, d: g.MaxPool(
        d.image(), kernel_shape=[size := d.pick(2, 3)] * 2, strides=[2, 2], pads=[size // 3] * 4
    ),
    "AveragePool": lambda g, d: g.AveragePool(d.image(), kernel_shape=[3, 3], strides=[d.pick(1, 2)] * 2, pads=[1] * 4),
    "GlobalAveragePool": lambda g, d: g.GlobalAveragePool(d.image()),
    "Resize, nearest": _resize("nearest"),
    "Resize, linear": _resize("linear"),
    "GridSample": _grid_sample,
    "RoiAlign": _roi_align,
    "QuantizeLinear": lambda g, d: g.QuantizeLinear(d.rows(), 0.05, np.uint8(120)),
    "DequantizeLinear": lambda g, d: g.DequantizeLinear(d.rows("uint8"), 0.05, np.uint8(120)),
    "DynamicQuantizeLinear": lambda g, d: g.DynamicQuantizeLinear(d.rows(), outputs=3),
    "LSTM": lambda g, d: _recurrent(g, d, "LSTM", 4),
    "GRU": lambda g, d: _recurrent(g, d, "GRU", 3),
}


def drawn_case(seed, family, size):
    """A model and its inputs. They do not depend on which other cases are drawn."""
    draws = Draws(seed, family, size)
    outputs = FAMILIES[family](draws.graph, draws)
    return draws.graph.finish(*[outputs] if isinstance(outputs, str) else outputs)
