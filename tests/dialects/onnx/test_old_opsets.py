"""Opsets 1 to 6, for most of which ONNX Runtime has no kernels."""

import numpy as np
import pytest

import reprokit as rk
from tests.dialects.onnx.support import X
from tests.support import assert_same_bits, normal, run_node

MATRIX = normal(3, 4)


@pytest.mark.parametrize(
    ("op_type", "function"), [("Add", np.add), ("Div", np.divide), ("Greater", np.greater), ("Less", np.less)]
)
def test_the_second_operand_is_lined_up_at_its_axis_or_at_the_end(op_type, function):
    def run(y, **attributes):
        return run_node(op_type, X, y, opset=6, broadcast=1, backend="reference", **attributes)

    assert_same_bits(run(MATRIX, axis=1), function(X, MATRIX[..., None]))
    assert_same_bits(run(X[0, 0]), function(X, X[0, 0]))
    with pytest.raises(rk.ExecutionError, match="does not fit"):
        run(MATRIX, axis=3)


def test_exponents_and_slopes_are_lined_up_too(backend):
    exponents, slopes = np.float32([2, 1]), normal(3)
    want = np.stack([X[0] * X[0], X[1]])
    assert_same_bits(run_node("Pow", X, exponents, opset=1, broadcast=1, axis=0, backend=backend), want)
    want = np.where(X < 0, X * slopes[:, None, None], X)
    assert_same_bits(run_node("PRelu", X, slopes, opset=6, backend=backend), want)


@pytest.mark.parametrize(
    ("op_type", "operands", "opset", "removed", "kept"),
    [
        ("Relu", [X], 1, {"consumed_inputs": [0]}, {}),
        ("Conv", [X, normal(2, 3, 2, 2)], 1, {}, {"strides": [2, 1]}),
        ("Softmax", [X], 3, {}, {}),
        ("Gemm", [MATRIX, MATRIX, normal(3)], 6, {"broadcast": 1}, {"transB": 1}),
        ("Dropout", [X], 6, {"is_test": 1}, {"ratio": 0.25}),
        ("BatchNormalization", [X, *abs(normal(4, 3))], 5, {"is_test": 1, "consumed_inputs": [0, 0, 0, 1, 1]}, {}),
        ("RNN", [X[0], normal(1, 2, 5), normal(1, 2, 2)], 1, {"output_sequence": 1}, {"hidden_size": 2}),
    ],
)
def test_an_op_whose_meaning_has_not_changed_gives_the_bits_of_opset_7(op_type, operands, opset, removed, kept):
    old = run_node(op_type, *operands, opset=opset, backend="reference", **removed, **kept)
    assert_same_bits(old, run_node(op_type, *operands, opset=7, backend="reference", **kept))


@pytest.mark.parametrize(
    ("op_type", "opset", "attributes", "message"),
    [
        ("Reshape", 4, {"shape": [-1]}, "it runs from opset 5 on, and the model has opset 4"),
        ("Selu", 1, {}, "it runs from opset 6 on"),
        ("Dropout", 6, {"is_test": 0}, "training mode"),
        ("Relu", 6, {"consumed_inputs": [0]}, "no attribute 'consumed_inputs' since opset 6"),
    ],
)
def test_an_op_that_meant_something_else_is_refused(op_type, opset, attributes, message):
    with pytest.raises(rk.UnsupportedError, match=message):
        run_node(op_type, X, opset=opset, **attributes)
