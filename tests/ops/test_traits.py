"""What an op's traits tell the code that cuts and shrinks programs."""

import numpy as np
import pytest
from onnx import helper

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from reprokit.ops.traits import draws_random_numbers, traits_of
from tests.support import model_of, normal


def op_of(kind, operand_count=0, **attributes):
    return rk.Op(kind, (rk.Value(rk.UnknownType()),) * operand_count, (rk.Value(rk.UnknownType()),), attributes)


@pytest.mark.parametrize(
    "op",
    [
        *(op_of(kind, value=np.int64([1, 2])) for kind in ("core.constant", "onnx.Constant", "builtin.parameter")),
        op_of("pd_op.full_int_array", value=(1, 2)),
    ],
    ids=lambda op: op.kind,
)
def test_the_array_of_a_constant_can_be_read_and_replaced(op):
    traits = traits_of(op)
    assert traits.is_constant and traits.constant_value(op).tolist() == [1, 2]
    changed = traits.with_constant_value(op, np.int64([7]))
    assert traits.constant_value(changed).tolist() == [7]
    assert type(changed.attributes["value"]) is type(op.attributes["value"])


def test_attributes_follow_the_shape_of_the_weights():
    conv, lstm = op_of("onnx.Conv", 2, kernel_shape=(3, 3), group=4), op_of("onnx.LSTM", 3, hidden_size=8)
    assert traits_of(conv).fitted_to_operands(conv, [None, normal(2, 1, 1, 2)]).attributes == {
        "kernel_shape": (1, 2),
        "group": 2,
    }
    assert traits_of(conv).fitted_to_operands(conv, [None, None]) is conv
    assert traits_of(lstm).fitted_to_operands(lstm, [None, None, normal(1, 8, 2)]).attributes == {"hidden_size": 2}


@pytest.mark.parametrize("kind", ["onnx.TopK", "pd_op.topk"])
def test_only_an_unsorted_top_k_has_an_unordered_axis(kind):
    ops = [op_of(kind), op_of(kind, sorted=False), op_of(kind, sorted=False, axis=0)]
    assert [traits_of(op).unordered_axis(op) for op in ops] == [None, -1, 0]


@pytest.mark.parametrize(("inner", "expected"), [("RandomUniformLike", True), ("Neg", False)])
def test_randomness_is_found_in_a_function_in_a_branch(inner, expected):
    body = [helper.make_node(inner, ["a"], ["b"])]
    function = helper.make_function("local", "F", ["a"], ["b"], body, [helper.make_opsetid("", 21)])
    output = helper.make_tensor_value_info("z", 1, None)
    branch = helper.make_graph([helper.make_node("F", ["x"], ["z"], domain="local")], "branch", [], [output])
    node = helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)
    (op,) = from_model(model_of([node], {"x": normal(2), "c": np.array(True)}, ["y"], functions=[function])).ops
    assert traits_of(op).is_branch and draws_random_numbers(op) is expected
