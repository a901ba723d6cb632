"""ONNX Runtime with one planted fault, and the faults to plant in a model.

`run` is a runtime under test. It reads its fault from the environment variable `PLANTED_FAULT`.
"""

import json
import os
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

_PRODUCTS = ("MatMul", "Conv", "Gemm")
_ACTIVATIONS = ("Gelu", "Erf", "Sigmoid", "LeakyRelu", "Relu", "Add")
_WRONG_EPSILON, _LEAST_CHANGE = 0.05, 1e-5


class Fault(NamedTuple):
    kind: str
    """`scale`, `axis`, `epsilon` or `fusion`."""
    nodes: list[str]
    """The names of the nodes that `locate` should blame. The first is the one that is changed."""
    factor: float
    dtype: str


def _session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Without this, its uint8 x int8 kernels saturate on x86 CPUs that lack VNNI, which is a fault of its own.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def healthy(model, inputs):
    return _session(model).run(None, inputs)


def _follow_with(graph, node, op_type, constant):
    name, place = node.output[0], list(graph.node).index(node)
    node.output[0] = f"{name} before the fault"
    graph.initializer.append(numpy_helper.from_array(constant, "the fault"))
    graph.node.insert(place + 1, helper.make_node(op_type, [node.output[0], "the fault"], [name]))


def _set_attribute(node, name, value):
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


def plant(graph, fault):
    nodes = {node.name: node for node in graph.node}
    if not nodes.keys() >= set(fault.nodes):
        return
    node, last = nodes[fault.nodes[0]], nodes[fault.nodes[-1]]
    is_fused = node.output[0] in last.input and node.output[0] not in [output.name for output in graph.output]
    if fault.kind == "scale" or (fault.kind == "fusion" and is_fused):
        _follow_with(graph, node, "Mul", np.array(fault.factor, fault.dtype))
    elif fault.kind == "axis" and node.op_type == "Softmax":
        _set_attribute(node, "axis", 1)
    elif fault.kind == "axis":
        graph.node.insert(
            list(graph.node).index(node), helper.make_node("Transpose", [node.input[1]], ["turned"], perm=[0, 1, 3, 2])
        )
        node.input[1] = "turned"
    elif fault.kind == "epsilon" and node.op_type == "LayerNormalization":
        _set_attribute(node, "epsilon", _WRONG_EPSILON)
    elif fault.kind == "epsilon":
        _follow_with(graph, node, "Add", np.array(_WRONG_EPSILON, fault.dtype))


def run(model, inputs):
    plant(model.graph, Fault(*json.loads(os.environ["PLANTED_FAULT"])))
    return healthy(model, inputs)


def _changes_an_output(model, inputs, right, fault):
    """An op may feed only a rounded count, or a softmax that ignores it. Then no verdict on the outputs is wrong."""
    faulty = onnx.ModelProto.FromString(model.SerializeToString())
    plant(faulty.graph, fault)
    pairs = zip(healthy(faulty, inputs), right, strict=True)
    return any(a.shape != b.shape or np.linalg.norm(a - b) > _LEAST_CHANGE * np.linalg.norm(b) for a, b in pairs)


def faults_for(model, inputs):
    """Five or six, spread over the model. A result is 1% off in a float32 model, and 10% off in any other.

    Where a fault leaves the outputs as they are, it goes into the next op of its kind instead.
    """
    right = healthy(model, inputs)
    nodes = list(model.graph.node)
    users = {}
    for node in nodes:
        for name in node.input:
            users.setdefault(name, []).append(node)
    is_half = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
    is_float32 = not is_half and not any("Quantize" in node.op_type for node in nodes)

    def only_user(node):
        return users[node.output[0]][0] if len(users.get(node.output[0], ())) == 1 else None

    def of_type(*op_types):
        return next(filter(None, ([node for node in nodes if node.op_type == wanted] for wanted in op_types)), [])

    def fault(kind, candidates, place):
        for node in candidates[int(place * len(candidates)) :]:
            names = [node.name, only_user(node).name] if kind == "fusion" else [node.name]
            found = Fault(kind, names, 1.01 if is_float32 else 1.1, "float16" if is_half else "float32")
            if _changes_an_output(model, inputs, right, found):
                return found
        return None

    products = [node for node in nodes if node.op_type in _PRODUCTS]
    square = [
        node for node in of_type("Conv") if any(list(a.ints) == [1] * 4 for a in node.attribute if a.name == "pads")
    ]
    before_roots = [node for node in of_type("Add") if only_user(node) and only_user(node).op_type == "Sqrt"]
    norms = of_type("LayerNormalization") or before_roots
    found = [
        fault("scale", products, 0.1),
        fault("scale", products, 0.95),
        fault("scale", of_type("Softmax", *_ACTIVATIONS), 0.5),
        fault("scale", products, 0.4) if not norms else None,
        fault("axis", of_type("Softmax") or square, 0.3),
        fault("epsilon", norms, 0.4),
        fault("fusion", [node for node in products if only_user(node)], 0.6),
    ]
    return list(filter(None, found))
