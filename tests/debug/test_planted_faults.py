"""Faults planted in ONNX Runtime, taken through locate and reduce."""

import os

import numpy as np
import pytest

import reprokit as rk
from reprokit.debug.simpler_tensors import complexity
from reprokit.dialects.onnx.reader import from_model
from tests.debug.programs import bundle_of, bundle_with, graph, labels_of, node
from tests.support import model_of, normal


def faults(text):
    return [tuple(fault.split()) for fault in text.split(",")]


FAULTS_IN_CI = faults("""
    bert op Softmax:1, resnet op Conv:4, lstm op LSTM:0, resnet fused Conv:1 >, vit shape MatMul:1,
    loop op then, loop op next, loop nested scaled, resnet_loop op Conv:2, resnet distant Relu:0 Relu:6,
    resnet crash MaxPool:0, lstm hang LogSoftmax:0
""")
OTHER_FAULTS = faults("""
    bert op MatMul:7, bert op LayerNormalization:2, gpt2 op Tanh:0, gpt2 op Gemm:5, resnet op MaxPool:0,
    vit op Gelu:1, vit op Conv:0, bert fused MatMul:0 >, gpt2 fused Pow:1 >, bert shape LayerNormalization:3,
    bert_loop op Softmax:1, resnet_loop nested Relu:3, loop nested then, bert distant Softmax:0 Gelu:1,
    gpt2 crash Softmax:1, resnet hang Add:2
""")
FAULTS = FAULTS_IN_CI + (OTHER_FAULTS if os.environ.get("ALL_FAULTS") else [])


@pytest.mark.parametrize("fault", FAULTS, ids="-".join)
def test_a_planted_fault_is_located_exactly_and_reduced_to_its_ops(fault, tmp_path):
    model, kind, *ops = fault
    bundle = bundle_of(model)
    labels = labels_of(bundle.program, *ops)
    runtime, timeout = f"tests.faulty_runtimes:{'|'.join([kind, *labels])}", 2 if kind == "hang" else 60
    location = rk.locate(bundle, runtime, timeout=timeout)
    assert [blame.name for blame in location.ops] == labels
    assert {blame.verdict for blame in location.ops} == {{"crash": "crash", "hang": "timeout"}.get(kind, "wrong")}
    assert bool(location.ops[0].inside) == model.endswith("loop")
    reduction = rk.reduce(bundle, runtime, path := tmp_path / "small.repro.zip", timeout=timeout)
    small = rk.read_bundle(path)
    assert reduction.ops[1] == len(labels) + (kind == "nested")
    assert kind == "shape" or sum(x.size for x in small.feeds[0].inputs.values()) <= 4
    assert all(complexity(x) < 5 for x in small.program.columns.table.tensors)
    report = rk.replay(path, ["reference", "onnxruntime", runtime], timeout=timeout + 2)
    assert [result.status for result in report.results] == [
        "passed",
        "passed",
        {"crash": "crash", "hang": "timeout"}.get(kind, "differs"),
    ]


def test_an_unused_op_that_fails_inside_a_loop_is_blamed_alone_and_hoisted():
    steps = [node("Sub", ["n", "n"], "zero"), node("Mod", ["n", "zero"], "unused"), node("Abs", ["n"], "next")]
    body = graph(steps, [("i", 7, []), ("going", 9, []), ("n", 7, [3])], [("going", 9, []), ("next", 7, [3])])
    bundle = bundle_with([node("Loop", ["twice", "", "x"], "y", body=body)], {"x": np.arange(3)}, twice=2)
    (blame,) = rk.locate(bundle, "onnxruntime").ops
    assert (blame.name, blame.inside, blame.verdict) == ("unused", ["y"], "error")
    assert dict(rk.reduce(bundle, "onnxruntime").bundle.program.op_counts()) == {"onnx.Mod": 1}


def test_an_op_that_we_cannot_run_is_left_to_the_runtime():
    nodes = [node("Inverse", ["x"], "a", domain="com.microsoft"), node("Exp", ["a"], "b"), node("Neg", ["b"], "y")]
    inputs = {"x": normal(4, 4)}
    bundle = rk.record(from_model(model_of(nodes, inputs, ["y"])), inputs, backend="onnxruntime").bundle
    assert [blame.name for blame in rk.locate(bundle, "tests.faulty_runtimes:op|b").ops] == ["b"]
    for kind, label in (("op", "b"), ("crash", "a")):
        reduction = rk.reduce(bundle, f"tests.faulty_runtimes:{kind}|{label}")
        assert [op.label for op in reduction.bundle.program.ops] == [label]
