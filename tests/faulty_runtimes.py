"""Runtimes under test for `MODULE:FUNCTION`: ONNX Runtime with a fault planted in it.

A name such as `fused|a|b` gives the kind of the fault and the labels of its nodes.
"""

import ctypes
import itertools
import os
import time

import numpy as np
import onnx
import onnxruntime
from onnx import helper

_runs = itertools.count()


def healthy(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def aborting(model, inputs):
    os.abort()


def aborting_on_cos(model, inputs):
    return (aborting if model.graph.node[0].op_type == "Cos" else healthy)(model, inputs)


def hanging(model, inputs):
    time.sleep(1000)


def raising(model, inputs):
    raise ValueError("no kernel for <b>this</b> in /home/someone/runtime.py")


def wrong(model, inputs):
    return [output + 1 for output in healthy(model, inputs)]


def one_output_only(model, inputs):
    if len(model.graph.output) > 1:
        raise ValueError("only one output is supported")
    return healthy(model, inputs)


def unsteady(model, inputs):
    """Always within the tolerance, and never the same twice running."""
    return [np.nextafter(x, np.inf) if next(_runs) % 2 else x for x in healthy(model, inputs)]


def _nodes(graph, depth=0):
    for node in graph.node:
        yield node, graph, depth
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g, depth + 1)


def _corrupt(node, graph):
    name, place = node.output[0], list(graph.node).index(node)
    node.output[0] = f"{name} before"
    offset = helper.make_node("Constant", [], [f"{name} wide"], value=onnx.numpy_helper.from_array(np.float32(0.75)))
    cast = helper.make_node("CastLike", [f"{name} wide", f"{name} before"], [f"{name} offset"])
    doubled = helper.make_node("Add", [f"{name} before"] * 2, [f"{name} doubled"])
    for added in (helper.make_node("Add", [f"{name} doubled", f"{name} offset"], [name]), doubled, cast, offset):
        graph.node.insert(place + 1, added)


def _shape_of(name, model, inputs):
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    probe.graph.output.add(name=name)
    return healthy(probe, inputs)[-1].shape


def __getattr__(name):
    kind, *labels = name.split("|")
    if not labels:
        raise AttributeError(name)

    def run(model, inputs):
        model = onnx.ModelProto.FromString(model.SerializeToString())
        found = {node.name: (node, graph, depth) for node, graph, depth in _nodes(model.graph)}
        if all(label in found for label in labels):
            first, (last, graph, depth) = found[labels[0]][0], found[labels[-1]]
            if kind == "crash":
                ctypes.string_at(0)
            if kind == "hang":
                time.sleep(1000)
            is_fused = first.output[0] in last.input and first.output[0] not in [output.name for output in graph.output]
            if kind in ("op", "distant") or (kind == "fused" and is_fused) or (kind == "nested" and depth):
                _corrupt(last, graph)
            if kind == "shape" and _shape_of(last.output[0], model, inputs)[-1] == 32:
                _corrupt(last, graph)
        return healthy(model, inputs)

    return run
