"""Bundles and ONNX building blocks that the tests of locate, reduce and fuzz share."""

import functools

import numpy as np
import onnx
from onnx import helper

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from tests.support import FIXTURES, arrays_in, model_of, normal


def graph(nodes, inputs, outputs):
    declared = ([helper.make_tensor_value_info(*entry) for entry in side] for side in (inputs, outputs))
    return helper.make_graph(nodes, "inner", *declared)


def node(op_type, inputs, output, **attributes):
    return helper.make_node(op_type, inputs, [output], output, **attributes)


def recorded(program, inputs):
    return rk.record(program, inputs, backend="reference").bundle


def bundle_with(nodes, inputs, **initializers):
    return recorded(from_model(model_of(nodes, inputs, ["y"], initializers=initializers)), inputs)


def in_a_loop(model):
    """No case model has a loop, so one is run twice as the body of one."""
    body = graph(model.graph.node, [("round", 7, []), ("going", 9, [])], [("going", 9, [])])
    body.output.append(model.graph.output[0])
    loop = node("Loop", ["twice", ""], "rounds", body=body)
    del model.graph.node[:], model.graph.output[:], model.graph.value_info[:]
    model.graph.node.append(loop)
    model.graph.output.add(name="rounds")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(2), "twice"))
    return model


@functools.cache
def bundle_of(name):
    if name == "loop":
        return loop_with_branches()
    folder = FIXTURES / "onnx" / name.removesuffix("_loop")
    model = onnx.load(folder / "model.onnx")
    return recorded(from_model(in_a_loop(model) if name.endswith("_loop") else model), arrays_in(folder / "inputs.npz"))


def loop_with_branches():
    branches = {
        f"{side}_branch": graph([node(op, ["scaled"], side)], [], [(side, 1, [4, 6])])
        for side, op in (("then", "Cos"), ("else", "Sin"))
    }
    steps = [
        node("Mul", ["state", "x"], "scaled"),
        node("Greater", ["i", "one"], "is_late"),
        node("If", ["is_late"], "chosen", **branches),
        node("Tanh", ["chosen"], "next"),
    ]
    body = graph(steps, [("i", 7, []), ("going", 9, []), ("state", 1, [4, 6])], [("going", 9, []), ("next", 1, [4, 6])])
    nodes = [
        node("Exp", ["x"], "start"),
        node("Loop", ["four", "", "start"], "end", body=body),
        node("Neg", ["end"], "y"),
    ]
    return bundle_with(nodes, {"x": normal(4, 6)}, one=1, four=4)


def label_of(program, which):
    """`Add:3` is the fourth Add. `>` is the op that uses the result of the one before."""
    kind, _, number = which.partition(":")
    return [op.label for op in program.walk() if op.kind == f"onnx.{kind}"][int(number)] if number else which


def labels_of(program, *ops):
    labels = [label_of(program, ops[0])]
    for which in ops[1:]:
        (first,) = (op for op in program.walk() if op.label == labels[0])
        labels.append(
            next(op.label for op in program.walk() if first.results[0] in op.operands)
            if which == ">"
            else label_of(program, which)
        )
    return labels
