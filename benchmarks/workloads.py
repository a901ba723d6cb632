"""ONNX models to time, each with its inputs. Weights are seeded."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

random = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return random.standard_normal(shape, np.float32) * np.float32(scale)


class Graph:
    """`graph.Add(x, y)` appends a node. Arrays become initializers."""

    _names = itertools.count()

    def __init__(self):
        self.nodes, self.initializers, self.feed = [], [], {}

    def input(self, array):
        self.feed[name := f"x{next(self._names)}"] = array
        return name

    def _operand(self, value):
        if isinstance(value, str):
            return value
        self.initializers.append(
            numpy_helper.from_array(
                np.asarray(value, np.float32 if type(value) is float else None), f"w{next(self._names)}"
            )
        )
        return self.initializers[-1].name

    def __getattr__(self, op_type):
        def add(*operands, outputs=1, **attributes):
            names = [f"v{next(self._names)}" for _ in range(outputs)]
            self.nodes.append(
                helper.make_node(
                    op_type, list(map(self._operand, operands)), names, f"{op_type}_{names[0]}", **attributes
                )
            )
            return names[0] if outputs == 1 else names

        return add

    def graph(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in self.feed.items()
        ]
        return helper.make_graph(
            self.nodes, "workload", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], self.initializers
        )

    def finish(self, *outputs):
        model = helper.make_model(self.graph(*outputs), opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
        return onnx.shape_inference.infer_shapes(model), self.feed


def minilm_path():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm_feed(tokens=128):
    ids = np.random.default_rng(1).integers(1000, 20000, (1, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _conv(graph, x, channels, filters, size, stride=1, groups=1):
    weights = normal(filters, channels // groups, size, size, scale=(channels // groups * size * size) ** -0.5)
    return graph.Conv(x, weights, normal(filters, scale=0.1), strides=[stride] * 2, pads=[size // 2] * 4, group=groups)


def _classifier(graph, x, channels):
    return graph.finish(
        graph.Gemm(
            graph.Flatten(graph.GlobalAveragePool(x)), normal(1000, channels, scale=0.05), normal(1000), transB=1
        )
    )


def resnet18(side=224):
    graph, channels = Graph(), 64
    x = graph.Relu(_conv(graph, graph.input(normal(1, 3, side, side)), 3, 64, 7, 2))
    x = graph.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = filters // channels
        y = _conv(graph, graph.Relu(_conv(graph, x, channels, filters, 3, stride)), filters, filters, 3)
        x, channels = (
            graph.Relu(graph.Add(y, x if stride == 1 else _conv(graph, x, channels, filters, 1, stride))),
            filters,
        )
    return _classifier(graph, x, 512)


def mobilenet2(side=224):
    graph, channels = Graph(), 32

    def activated(x, *sizes):
        return graph.Clip(_conv(graph, x, *sizes), 0.0, 6.0)

    x = activated(graph.input(normal(1, 3, side, side)), 3, 32, 3, 2)
    for growth, filters, count, first in (
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ):
        for stride in [first] + [1] * (count - 1):
            wide = channels * growth
            y = activated(x if growth == 1 else activated(x, channels, wide, 1), wide, wide, 3, stride, wide)
            y = _conv(graph, y, wide, filters, 1)
            x, channels = graph.Add(x, y) if channels == filters and stride == 1 else y, filters
    return _classifier(graph, activated(x, 320, 1280, 1), 1280)


def decoder(tokens, cached, layers=12, width=768, heads=12):
    """GPT-2's sizes, without the embedding and the head."""
    graph, caches = Graph(), []

    def linear(x, inputs, outputs):
        return graph.Add(graph.MatMul(x, normal(inputs, outputs, scale=0.02)), normal(outputs, scale=0.02))

    def normalized(x):
        return graph.LayerNormalization(x, 1 + normal(width, scale=0.1), normal(width, scale=0.1))

    x = graph.input(normal(1, tokens, width))
    mask = np.triu(np.full((tokens, cached + tokens), -1e4, np.float32), cached + 1)
    for _ in range(layers):
        parts = graph.Split(linear(normalized(x), width, 3 * width), axis=-1, num_outputs=3, outputs=3)
        query, *new = (
            graph.Transpose(graph.Reshape(part, [1, tokens, heads, -1]), perm=[0, 2, 1, 3]) for part in parts
        )
        key, value = (
            graph.Concat(graph.input(normal(1, heads, cached, width // heads)), part, axis=2) if cached else part
            for part in new
        )
        caches += [key, value]
        scores = graph.Mul(graph.MatMul(query, graph.Transpose(key, perm=[0, 1, 3, 2])), 0.125)
        weights = graph.Softmax(graph.Add(scores, mask) if tokens > 1 else scores)
        mixed = graph.Reshape(graph.Transpose(graph.MatMul(weights, value), perm=[0, 2, 1, 3]), [1, tokens, width])
        x = graph.Add(x, linear(mixed, width, width))
        x = graph.Add(
            x, linear(graph.Gelu(linear(normalized(x), width, 4 * width), approximate="tanh"), 4 * width, width)
        )
    return graph.finish(normalized(x), *caches)


MODELS = {
    "MiniLM, 128 tokens": lambda: (onnx.load(minilm_path()), minilm_feed()),
    "MiniLM, 37 tokens": lambda: (onnx.load(minilm_path()), minilm_feed(37)),
    "ResNet-18, 224 x 224": resnet18,
    "ResNet-18, 171 x 171": lambda: resnet18(171),
    "MobileNetV2, 224 x 224": mobilenet2,
    "GPT-2-sized decoder, prompt of 100": lambda: decoder(100, 0),
    "GPT-2-sized decoder, one token": lambda: decoder(1, 100),
}
_ROW_WISE = {
    "sum(exp(x) - x)": lambda g, x, n: g.ReduceSum(g.Sub(g.Exp(x), x)),
    "row sums of (x - tanh(x))^2": lambda g, x, n: g.ReduceSumSquare(g.Sub(x, g.Tanh(x)), [1]),
    "column means of relu(2x + 1)": lambda g, x, n: g.ReduceMean(g.Relu(g.Add(g.Mul(x, 2.0), 1.0)), [0]),
    "softmax": lambda g, x, n: g.Softmax(x),
    "layer norm": lambda g, x, n: g.LayerNormalization(x, normal(n), normal(n)),
    "argmin": lambda g, x, n: g.ArgMin(x, axis=1),
    "transpose": lambda g, x, n: g.Transpose(x),
}


def _row_wise(body, rows, columns):
    graph = Graph()
    return graph.finish(body(graph, graph.input(normal(rows, columns)), columns))


MEMORY_BOUND = {
    f"{name}, {size}": lambda body=body, shape=shape: _row_wise(body, *shape)
    for name, body in _ROW_WISE.items()
    for size, shape in (("0.1 MB", (97, 257)), ("4 MB", (1301, 768)), ("100 MB", (12500, 2000)))
}


def drawn_memory_bound(seed):
    """The same work on shapes that nobody has tuned to: from 0.1 to 100 MB, with rows of 50 to 8,000 elements."""
    numbers, table = np.random.default_rng(seed), {}
    for name, body in _ROW_WISE.items():
        for decade in (25_000, 250_000, 2_500_000):
            elements, columns = decade * 10 ** numbers.random(), int(50 * 160 ** numbers.random())
            shape = int(elements // columns), columns
            table[f"{name}, {shape[0]} x {shape[1]}"] = lambda body=body, shape=shape: _row_wise(body, *shape)
    return table


def small_loop(rounds=1000):
    graph, body = Graph(), Graph()
    _, going, state = (body.input(array) for array in (np.int64(0), np.True_, normal(64)))
    updated = body.Add(body.Mul(body.Tanh(state), 0.9), body.Div(state, body.Add(body.ReduceL2(state), 1.0)))
    return graph.finish(
        graph.Loop(np.int64(rounds), np.True_, graph.input(normal(64)), body=body.graph(body.Identity(going), updated))
    )


def recurrent(op_type, gates, steps=200, batch=1, width=64):
    graph = Graph()
    weights = [
        normal(1, gates * width, width, scale=0.1),
        normal(1, gates * width, width, scale=0.1),
        normal(1, 2 * gates * width),
    ]
    return graph.finish(getattr(graph, op_type)(graph.input(normal(steps, batch, width)), *weights, hidden_size=width))


def tiny_ops(count=1000):
    graph = Graph()
    x = graph.input(normal(4, 8))
    for _ in range(count // 4):
        x = graph.Tanh(graph.Sub(graph.Mul(x, normal(8)), graph.ReduceMax(x, [1])))
    return graph.finish(x)


CONTROL_FLOW = {
    "loop of 6 small ops, 1,000 rounds": small_loop,
    "LSTM, 200 steps of 64": lambda: recurrent("LSTM", 4),
    "GRU, 200 steps of 4 x 48": lambda: recurrent("GRU", 3, batch=4, width=48),
    "1,000 tiny ops": tiny_ops,
}
