"""ONNX models with one planted change, and with their inner names lost, for `compare` to find its way in."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_OTHER_OPS = {
    "Relu": "Softplus",
    "Gelu": "HardSwish",
    "Erf": "Tanh",
    "Tanh": "Softsign",
    "Sigmoid": "HardSigmoid",
    "LeakyRelu": "Elu",
}
_PRODUCTS = ("MatMul", "Conv", "Gemm")


def _weights_of(graph, node):
    return next((tensor for tensor in graph.initializer if tensor.name in node.input[1:2]), None)


def _with_weights(change):
    def plant(graph, node):
        weights = numpy_helper.to_array(_weights_of(graph, node))
        graph.initializer.append(numpy_helper.from_array(change(weights).astype(weights.dtype), "planted weights"))
        node.input[1] = "planted weights"
        return node

    return lambda graph, node: node.op_type in _PRODUCTS and _weights_of(graph, node) is not None, plant


def _other_op(graph, node):
    node.op_type = _OTHER_OPS[node.op_type]
    del node.attribute[:]
    return node


def _other_axis(graph, node):
    del node.attribute[:]
    node.attribute.append(helper.make_attribute("axis", 1))
    return node


def _further_op(graph, node):
    result, place = node.output[0], list(graph.node).index(node)
    node.output[0] = "before the planted op"
    graph.initializer.append(numpy_helper.from_array(np.float32(1.02), "planted factor"))
    graph.node.insert(place + 1, helper.make_node("Mul", [node.output[0], "planted factor"], [result], "planted op"))
    return graph.node[place + 1]


CHANGES = {
    "weights 1% larger": _with_weights(lambda weights: weights * 1.01),
    "weights cut to 7 bits": _with_weights(lambda weights: (weights.view(np.uint32) & 0xFFFF0000).view(np.float32)),
    "weights shuffled": _with_weights(lambda x: np.random.default_rng(0).permutation(x.reshape(-1)).reshape(x.shape)),
    "another activation": (lambda graph, node: node.op_type in _OTHER_OPS, _other_op),
    "another axis": (lambda graph, node: node.op_type == "Softmax", _other_axis),
    "an op more": (lambda graph, node: node.op_type in (*_PRODUCTS, "Softmax"), _further_op),
}
"""For each, which nodes it suits, and a function that makes it and returns the node to blame."""


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def rename(model):
    """Every inner tensor and node gets a name that says nothing of its old one."""
    new = {value.name: value.name for value in (*model.graph.input, *model.graph.output)} | {"": ""}
    for graph in _graphs(model.graph):
        del graph.value_info[:]
        for named in (*graph.input, *graph.initializer):
            named.name = new.setdefault(named.name, f"t{len(new)}")
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [new.setdefault(name, f"t{len(new)}") for name in names]
            node.name = f"n{len(new)}"
        for named in graph.output:
            named.name = new.setdefault(named.name, f"t{len(new)}")


def changed(model, change, place, is_renamed):
    """A copy with a change at `place`, from 0 to 1, and the name of the node to blame. None if no node suits."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    suits, plant = CHANGES[change]
    if not (nodes := [node for node in copy.graph.node if suits(copy.graph, node)]):
        return None
    node = plant(copy.graph, nodes[int(place * len(nodes))])
    if is_renamed:
        rename(copy)
    return copy, node.name
