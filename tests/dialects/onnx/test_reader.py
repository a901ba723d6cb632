"""Importing what ONNX allows."""

import numpy as np
import onnx
import onnx.backend.test
import pytest
from onnx import TensorProto, helper, numpy_helper

import reprokit as rk
from reprokit import onnx_backend
from reprokit.dialects.onnx.reader import from_model
from reprokit.dialects.onnx.writer import to_model
from tests.dialects.onnx.support import X, assert_agrees_with_onnx_runtime
from tests.support import assert_same_bits, model_of, node_program, normal


def test_an_op_in_a_local_function_gets_the_body_for_each_call():
    attention = helper.make_node("Attention", ["a", "a", "a"], ["b"])
    attention.attribute.add(name="is_causal", ref_attr_name="causal", type=onnx.AttributeProto.INT)
    opsets = [helper.make_opsetid("", 23)]
    function = helper.make_function("local", "Attend", ["a"], ["b"], [attention], opsets, ["causal"])
    nodes = [helper.make_node("Attend", ["x"], [f"y{n}"], domain="local", causal=n) for n in (0, 1)]
    program = from_model(model_of(nodes, {"x": X}, ["y0", "y1"], 23, functions=[function]))
    assert from_model(to_model(program)) == program
    assert_agrees_with_onnx_runtime(program, {"x": X})


def test_any_name_may_be_other_than_utf_8():
    opsets = [helper.make_opsetid("", 21)]
    function = helper.make_function("QQ", "FQQ", ["aQQ"], ["bQQ"], [helper.make_node("Neg", ["aQQ"], ["bQQ"])], opsets)
    nodes = [
        helper.make_node("FQQ", ["x"], ["negatedQQ"], domain="QQ"),
        helper.make_node("CenterCropPad", ["negatedQQ", "sizeQQ"], ["y"]),
    ]
    model = model_of(nodes, {"x": normal(3)}, ["y"], initializers={"sizeQQ": [1]}, functions=[function])
    model.graph.name = "QQ"
    model = onnx.ModelProto.FromString(model.SerializeToString().replace(b"QQ", b"\xff\xfe"))
    program = rk.load_json(rk.save_json(from_model(model)))
    assert to_model(program) == model
    assert rk.run(program, {"x": np.float32([1, 2, 3])}, "reference")["y"].tolist() == [-2]


def test_a_sparse_initializer_may_be_an_input_too():
    model = model_of([helper.make_node("Neg", ["x"], ["y"])], {"x": normal(2, 2)}, ["y"])
    parts = numpy_helper.from_array(np.float32([9]), "x"), numpy_helper.from_array(np.array([[1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert rk.run(from_model(model), {}, "reference")["y"].tolist() == [[0, 0], [-9, 0]]


def unusual_model():
    reference = helper.make_node("LeakyRelu", ["a"], ["b"])
    reference.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    function = helper.make_function(
        "local",
        "Leak",
        ["a"],
        ["b"],
        [reference],
        [helper.make_opsetid("", 21)],
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )
    branch = helper.make_graph(
        [helper.make_node("Add", ["leaked", "sparse"], ["sum"])],
        "branch",
        [],
        [helper.make_tensor_value_info("sum", 1, [3])],
    )
    nodes = [
        helper.make_node("Leak", ["x"], ["halved"], domain="local"),
        helper.make_node("Leak", ["halved"], ["leaked"], domain="local", slope=0.25, doc_string="Why."),
        helper.make_node("If", ["flag"], ["chosen"], then_branch=branch, else_branch=branch),
        helper.make_node("Clip", ["chosen", "", "high"], ["y"], "NAME"),
    ]
    helper.set_metadata_props(nodes[0], {"key": "value"})
    model = model_of(
        nodes,
        {"x": normal(3), "high": np.float32(0)},
        [],
        initializers={"high": np.float32(5), "flag": True},
        functions=[function],
        doc_string="Doc.",
        producer_name="test",
    )
    model.graph.output.append(helper.make_tensor_value_info("y", 1, ["N"], "Result."))
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(
            numpy_helper.from_array(np.float32([9]), "sparse"), numpy_helper.from_array(np.array([2])), [3]
        )
    )
    return onnx.ModelProto.FromString(model.SerializeToString().replace(b"NAME", b"N\xff\xfeE"))


def test_import_keeps_everything_and_export_gives_it_back():
    model = unusual_model()
    program = rk.load_json(rk.save_json(from_model(model)))
    assert to_model(program) == model
    x = np.float32([-8, 1, 2])
    assert rk.run(program, {"x": x})["y"].tolist() == [-1, 1, 5] and rk.run(program, {"x": x, "high": np.float32(20)})[
        "y"
    ].tolist() == [-1, 1, 11]


def test_an_output_may_be_listed_twice():
    model = model_of([helper.make_node("Neg", ["x"], ["y"])], {"x": X}, ["y", "x", "y"])
    assert_agrees_with_onnx_runtime(from_model(model), {"x": X})
    assert [output[0, 0, 0, 0] for output in onnx_backend.run_model(model, [X])] == [-X.flat[0], X.flat[0], -X.flat[0]]


def test_a_standard_function_runs_after_an_op_whose_type_cannot_be_inferred():
    rk.register_lowering("onnx.test.Twice", override=True)(lambda x: x + x)
    nodes = [helper.make_node("Twice", ["x"], ["a"], domain="test"), helper.make_node("Attention", ["a"] * 3, ["y"])]
    model = model_of(nodes, {"x": X}, ["y"], 23)
    with pytest.raises(rk.UnsupportedError, match=r"onnx\.Attention: .* value_info"):
        rk.compile(from_model(model))
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    expected = rk.run(*node_program("Attention", X + X, X + X, X + X, opset=23), "reference")["y0"]
    assert_same_bits(rk.run(from_model(model), {"x": X}, "reference")["y"], expected)
