"""`locate` says that no op is at fault only when it has checked every op, and reports what it finds as it goes."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import reprokit as rk
from reprokit.debug import oracle
from tests.debug.programs import bundle_with, node
from tests.faulty_runtimes import healthy
from tests.support import model_of, normal

HERE = "tests.debug.test_unchecked"
MATRIX = np.eye(3, dtype=np.float32) * 2 + normal(3, 3) / 4


def with_inverse(expected):
    nodes = [node("Neg", ["x"], "a"), node("Inverse", ["a"], "b", domain="com.microsoft"), node("Abs", ["b"], "y")]
    model = model_of(nodes, {"x": MATRIX}, ["y"])
    return rk.record(model, {"x": MATRIX}, expect=expected and {"y": expected(MATRIX)}, backend="onnxruntime").bundle


def true_result(x):
    return abs(np.linalg.inv(x))


@pytest.mark.parametrize("expected", [None, true_result])
def test_an_op_that_we_cannot_run_is_not_cleared(expected):
    found = rk.locate(with_inverse(expected), "onnxruntime")
    assert (found.ops, found.exit_status) == ([], 2) and found.unchecked[0].startswith("b (onnx.com.microsoft.Inverse)")


@pytest.mark.parametrize("faulty", ["a", "b"])
def test_given_outputs_name_the_one_op_that_could_not_be_checked_unless_another_is_wrong(faulty):
    found = rk.locate(with_inverse(true_result), f"tests.faulty_runtimes:op|{faulty}")
    assert ([blame.name for blame in found.ops], found.exit_status) == ([faulty], 1)


def test_given_outputs_that_we_differ_from_too_are_not_cleared():
    model = model_of([node("Neg", ["x"], "a"), node("Exp", ["a"], "y")], {"x": MATRIX}, ["y"])
    found = rk.locate(rk.record(model, {"x": MATRIX}, expect={"y": MATRIX}).bundle, "onnxruntime")
    assert (found.ops, found.exit_status, found.feed) == ([], 2, 1) and "were given" in found.unchecked[0]


def test_a_wrong_op_that_no_output_shows_is_named():
    bundle = bundle_with([node("Exp", ["x"], "a"), node("Sign", ["a"], "y")], {"x": MATRIX})
    found = rk.locate(bundle, "tests.faulty_runtimes:op|a")
    assert (found.failure, [blame.name for blame in found.ops], found.exit_status) == ("", ["a"], 1)


def test_the_feed_that_fails_is_named():
    model = model_of([node("Relu", ["x"], "y")], {"x": MATRIX}, ["y"])
    bundle = rk.record(model, [{"x": abs(MATRIX)}, {"x": -abs(MATRIX)}]).bundle
    assert rk.locate(bundle, f"{HERE}:absolute").feed == 2


def absolute(model, inputs):
    return [abs(inputs["x"])]


def in_bfloat16(model, inputs):
    for tensor in model.graph.initializer:
        rounded = onnx.numpy_helper.to_array(tensor).astype(ml_dtypes.bfloat16).astype(np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(rounded, tensor.name))
    return healthy(model, inputs)


def layers():
    nodes = [node("MatMul", [f"v{n}", "w"], f"v{n + 1}") for n in range(6)] + [node("Relu", ["v6"], "y")]
    return bundle_with(nodes, {"v0": normal(8, 32)}, w=normal(32, 32, seed=1) / 6)


def test_ops_with_one_cause_are_one_finding_that_is_reported_as_it_is_found():
    reported = []
    found = rk.locate(layers(), f"{HERE}:in_bfloat16", on_finding=reported.append)
    assert [(group.op, group.cause, len(group.names)) for group in found.groups] == [
        ("onnx.MatMul", "as if computed in bfloat16", 6)
    ]
    assert reported == found.groups
    assert rk.locate(layers(), f"{HERE}:in_bfloat16", policy=rk.Policy(precision="bfloat16")).exit_status == 0


def test_a_search_that_runs_out_of_time_clears_nothing():
    found = rk.locate(layers(), "onnxruntime", budget=1e-6)
    assert found.is_out_of_time and found.exit_status == 2


def test_an_overflow_is_not_rounding():
    x = np.float16([[700, 3, -2, 1]])
    nodes = [node("Mul", ["x", "x"], "squares"), node("ReduceMean", ["squares"], "mean"), node("Sqrt", ["mean"], "y")]
    found = rk.locate(bundle_with(nodes, {"x": x}), f"{HERE}:in_float32")
    assert [(blame.name, blame.verdict, blame.cause) for blame in found.ops] == [
        ("squares", "overflow", "float16 overflow")
    ]


def in_float32(model, inputs):
    """Keeps float32 between float16 ops, as ONNX Runtime does on many CPUs."""
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    with np.errstate(over="ignore"):
        return [
            y.astype(np.float16) for y in healthy(model, {name: x.astype(np.float32) for name, x in inputs.items()})
        ]


@pytest.mark.parametrize(("fault", "guilty"), [("op|v3", ["v3"]), ("fused|v2|v3", ["v2", "v3"])])
def test_a_large_model_is_searched_before_its_noise_is_measured(fault, guilty, monkeypatch):
    monkeypatch.setattr(oracle, "_MOST_BYTES_OBSERVED_AHEAD", 0)
    nodes = [node("Tanh", [f"v{n}"], f"v{n + 1}") for n in range(20)] + [node("Neg", ["v20"], "y")]
    found = rk.locate(bundle_with(nodes, {"v0": normal(9)}), f"tests.faulty_runtimes:{fault}")
    assert (found.failure, [blame.name for blame in found.ops]) == ("differs: values of y", guilty)


def test_a_runtime_that_avoids_our_own_overflow_is_not_called_wrong():
    bundle = bundle_with([node("ReduceProd", ["x"], "y")], {"x": np.float32([1e-30, np.inf, 1e-30])})
    assert np.isnan(bundle.feeds[0].expected[0].outputs["y"])
    (blame,) = rk.locate(bundle, f"{HERE}:product_in_float64").ops
    assert (blame.verdict, blame.closer) == ("overflow", "runtime")


def product_in_float64(model, inputs):
    return [inputs["x"].prod(dtype=np.float64, keepdims=True).astype(np.float32)]


def test_a_program_in_which_nothing_can_be_compared_is_not_cleared():
    found = rk.locate(bundle_with([node("RandomNormalLike", ["x"], "y")], {"x": MATRIX}), "onnxruntime")
    assert (found.ops, found.exit_status) == ([], 2) and "could be compared" in found.unchecked[0]
