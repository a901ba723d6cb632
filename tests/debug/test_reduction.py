"""What `reduce` keeps, and how small it gets."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from reprokit.dialects.onnx.writer import to_model
from tests.debug import mistaken_runtimes as mistakes
from tests.debug.mistaken_runtimes import named
from tests.debug.programs import bundle_of, bundle_with, graph, node, recorded
from tests.faulty_runtimes import healthy
from tests.support import model_of, node_program, normal

FLOAT, INT64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL


def statuses(bundle, runtime):
    """On a healthy runtime, and on the given one."""
    with tempfile.TemporaryDirectory() as folder:
        rk.write_bundle(bundle, Path(folder) / "small.repro.zip")
        return [result.status for result in rk.replay(folder, ["onnxruntime", runtime]).results]


def reduced(bundle, mistake):
    """Also checks that the result is a valid model, which a healthy runtime passes and the mistaken one fails."""
    reduction = rk.reduce(bundle, named(mistake))
    small = reduction.bundle
    onnx.checker.check_model(to_model(small.program), full_check=True)
    assert statuses(small, named(mistake)) == ["passed", "differs"]
    return reduction


def kinds_of(reduction):
    return [op.kind.removeprefix("onnx.") for op in reduction.bundle.program.walk() if op.kind != "core.constant"]


def inputs_of(reduction):
    return list(reduction.bundle.feeds[0].inputs.values())


def test_a_spent_budget_leaves_a_failing_bundle(tmp_path):
    reduction = rk.reduce(bundle_of("lstm"), "tests.faulty_runtimes:wrong", tmp_path / "a.repro.zip", budget=0.001)
    assert reduction.is_out_of_time and rk.replay(tmp_path, "tests.faulty_runtimes:wrong").counts == {"differs": 1}


def test_a_loop_that_the_fault_needs_keeps_one_carried_value_and_one_op():
    state = [(name, FLOAT, [3, 40]) for name in "abc"]
    steps = [
        node("Mul", ["a", "weights"], "scaled"),
        node("Tanh", ["scaled"], "squashed"),
        node("Add", ["squashed", "b"], "next_a"),
        node("Cos", ["c"], "next_b"),
        node("Abs", ["a"], "next_c"),
        node("Neg", ["b"], "stacked"),
    ]
    results = [(name, FLOAT, [3, 40]) for name in ("next_a", "next_b", "next_c", "stacked")]
    body = graph(steps, [("i", INT64, []), ("going", BOOL, []), *state], [("going", BOOL, []), *results])
    loop = helper.make_node("Loop", ["three", "", "x", "x", "x"], ["y", "end_b", "end_c", "all"], body=body)
    bundle = bundle_with([loop], {"x": normal(3, 40)}, three=3, weights=normal(3, 40, seed=1))
    reduction = reduced(bundle, mistakes.nested_tanh_as_sin)
    assert kinds_of(reduction) == ["Loop", "Tanh"] and reduction.elements[1] <= 3
    assert len(reduction.bundle.program.ops[-1].results) == 1


def test_of_two_nested_branches_one_is_inlined_and_the_side_not_taken_is_emptied():
    def side(name, nodes):
        return graph(nodes, [], [(name, FLOAT, [50])])

    inner = node(
        "If",
        ["flag"],
        "chosen",
        then_branch=side("t", [node("Mul", ["x", "weights"], "scaled"), node("Tanh", ["scaled"], "t")]),
        else_branch=side("e", [node("Exp", ["x"], "e")]),
    )
    other = side("f", [node("Abs", ["x"], "positive"), node("Sqrt", ["positive"], "f")])
    outer = node("If", ["flag"], "y", then_branch=side("n", [inner, node("Neg", ["chosen"], "n")]), else_branch=other)
    bundle = bundle_with([outer], {"x": normal(50), "flag": np.array(True)}, weights=normal(50, seed=1))
    reduction = reduced(bundle, mistakes.nested_tanh_as_sin)
    assert kinds_of(reduction) == ["If", "Tanh"] and reduction.elements[1] <= 3


def test_a_fault_in_a_loop_that_fills_a_sequence_ends_at_its_op():
    sequence = [helper.make_tensor_sequence_value_info(name, FLOAT, None) for name in ("rows", "more")]
    steps = [
        node("Gather", ["x", "i"], "row"),
        node("Tanh", ["row"], "t"),
        node("SequenceInsert", ["rows", "t"], "more"),
    ]
    body = graph(steps, [("i", INT64, []), ("going", BOOL, [])], [("going", BOOL, [])])
    body.input.append(sequence[0])
    body.output.append(sequence[1])
    nodes = [
        node("SequenceEmpty", [], "empty"),
        node("Loop", ["two", "", "empty"], "filled", body=body),
        node("ConcatFromSequence", ["filled"], "y", axis=0, new_axis=1),
    ]
    assert kinds_of(reduced(bundle_with(nodes, {"x": normal(2, 2)}, two=2), mistakes.tanh_as_sin)) == ["Tanh"]


@pytest.mark.parametrize(
    ("op_type", "arrays", "attributes", "ranks"),
    [
        ("Add", [normal(2, 3, 4, 5), normal(3, 1, 5)], {}, [0, 0]),
        ("Transpose", [normal(2, 3, 4, 5)], {"perm": [3, 0, 2, 1]}, [1]),
        ("Concat", [normal(2, 3, 4), normal(2, 3, 5)], {"axis": 2}, [1, 1]),
        ("Conv", [normal(1, 2, 6, 6), normal(3, 2, 3, 3)], {"kernel_shape": [3, 3], "strides": [2, 2]}, [3, 3]),
        ("Gather", [normal(5000, 8), np.array([[4321, 77]])], {}, [1, 1]),
    ],
)
def test_ranks_are_lowered_as_far_as_the_op_allows(op_type, arrays, attributes, ranks):
    reduction = reduced(recorded(*node_program(op_type, *arrays, **attributes)), mistakes.one_percent_off)
    assert [x.ndim for x in inputs_of(reduction)] == ranks and reduction.elements[1] == len(arrays)


def test_a_wrong_axis_keeps_the_two_axes_that_it_needs():
    bundle = recorded(*node_program("Softmax", normal(3, 4, 5, 6), axis=2))
    (x,) = inputs_of(reduced(bundle, mistakes.softmax_on_the_last_axis))
    assert (x.ndim, x.size) == (2, 2)


def test_constants_are_folded_and_the_sizes_of_a_split_shrink_with_its_operand():
    nodes = [
        node("Concat", ["first", "second"], "sizes", axis=0),
        helper.make_node("Split", ["x", "sizes"], ["head", "tail"]),
        node("Exp", ["tail"], "y"),
    ]
    bundle = bundle_with(nodes, {"x": normal(1025)}, first=[104], second=[921])
    reduction = reduced(bundle, mistakes.split_fused_wrongly)
    assert kinds_of(reduction) == ["Split", "Exp"] and [x.shape for x in inputs_of(reduction)] == [(2,)]


@pytest.mark.parametrize("policy", [rk.Policy(), rk.Policy(rk.Tolerance(rtol=0, atol=1e-6))], ids=["measured", "tight"])
def test_a_wrong_op_is_not_traded_for_the_rounding_of_another(policy):
    nodes = [node("Conv", ["x", "w"], "c"), node("Mul", ["c", "k"], "d"), node("Tanh", ["d"], "y")]
    image = np.random.default_rng(0).integers(0, 256, (1, 3, 32, 32)).astype(np.float32)
    bundle = bundle_with(nodes, {"x": image}, w=normal(16, 3, 7, 7) * np.float32(0.1), k=np.float32(0.01))
    assert kinds_of(reduced(replace(bundle, policy=policy), mistakes.tanh_as_sin)) == ["Tanh"]


def test_of_two_faults_the_larger_is_kept_and_the_other_is_named():
    bundle = bundle_with([node("Exp", ["x"], "a"), node("Tanh", ["a"], "y")], {"x": normal(9)})
    reduction = reduced(bundle, mistakes.tanh_as_sin_and_exp_slightly_off)
    assert kinds_of(reduction) == ["Tanh"] and "onnx.Exp" in reduction.notes[0]


def test_a_wrong_op_that_no_output_shows_is_reduced_too():
    bundle = bundle_with([node("Tanh", ["x"], "a"), node("Sign", ["a"], "y")], {"x": np.float32([0.5, -1, 2])})
    reduction = reduced(bundle, mistakes.tanh_as_sin)
    assert kinds_of(reduction) == ["Tanh"] and "wrong on its own operands" in reduction.notes[0]


def test_a_bad_fusion_is_not_traded_for_a_fault_that_simpler_values_bring_out():
    bundle = bundle_with([node("Abs", ["x"], "a"), node("Cos", ["a"], "y")], {"x": normal(4)})
    reduction = reduced(bundle, mistakes.bad_fusion_and_bad_cos_of_ones)
    assert kinds_of(reduction) == ["Abs", "Cos"] and inputs_of(reduction) != [1]


def test_a_wrong_value_is_not_traded_for_an_undefined_one():
    bundle = recorded(*node_program("Div", np.int32([1, 90]), np.int32([1, 9])))
    assert inputs_of(reduced(bundle, mistakes.division_off_by_one))[1] != 0


def test_an_undefined_element_beside_a_wrong_one_is_dropped_and_alone_it_is_named():
    bundle = recorded(*node_program("Cast", np.float32([np.nan, 2.75]), to=onnx.TensorProto.INT32))
    reduction = reduced(bundle, mistakes.cast_that_rounds)
    assert np.isfinite(inputs_of(reduction)).all() and not reduction.notes
    bundle = recorded(*node_program("Cast", np.float32([np.nan, 2]), to=onnx.TensorProto.INT32))
    assert "undefined in ONNX" in rk.reduce(bundle, named(mistakes.cast_that_rounds)).notes[0]


def with_an_op_that_we_cannot_run():
    nodes = [
        node("MatMul", ["x", "w"], "m"),
        node("Inverse", ["m"], "s", domain="com.microsoft"),
        node("Tanh", ["s"], "y"),
        node("Abs", ["m"], "other"),
    ]
    inputs = {"x": normal(3, 3)}
    return model_of(nodes, inputs, ["y", "other"], initializers={"w": normal(3, 3, seed=1)}), inputs


def test_an_op_that_we_cannot_run_is_reduced_against_the_given_outputs():
    (model, inputs), runtime = with_an_op_that_we_cannot_run(), named(mistakes.inverse_as_transpose)
    given = dict(zip(["y", "other"], healthy(model, inputs), strict=True))
    bundle = rk.record(from_model(model), inputs, expect=given, backend=runtime).bundle
    reduction = rk.reduce(bundle, runtime)
    assert [op.label for op in reduction.bundle.program.ops if op.label] == ["s", "y"]
    assert "Inverse" in reduction.notes[0]
    assert statuses(reduction.bundle, runtime) == ["passed", "differs"]
    with pytest.raises(rk.ReprokitError, match="nothing to reduce: onnxruntime gives the stored outputs"):
        rk.reduce(bundle, "onnxruntime")


def test_without_given_outputs_such_an_op_is_said_to_be_unchecked():
    (model, inputs), runtime = with_an_op_that_we_cannot_run(), named(mistakes.inverse_as_transpose)
    with pytest.raises(rk.ReprokitError, match="Inverse could not be checked"):
        rk.reduce(rk.record(from_model(model), inputs, backend=runtime).bundle, runtime)


def test_given_outputs_that_both_sides_miss_are_named_as_the_suspect():
    inputs = {"x": normal(4)}
    model = model_of([node("Exp", ["x"], "a"), node("Neg", ["a"], "y"), node("Abs", ["x"], "z")], inputs, ["y", "z"])
    given = {"y": np.exp(inputs["x"]), "z": abs(inputs["x"])}
    reduction = rk.reduce(rk.record(from_model(model), inputs, expect=given, backend="reference").bundle, "onnxruntime")
    assert kinds_of(reduction) == ["Exp", "Neg"] and "stored outputs may be what is wrong" in reduction.notes[0]


@pytest.mark.parametrize("label", ["/encoder/layer.0/Tanh", "/home/someone/model.py:12"])
def test_a_node_name_stays_and_a_path_does_not(label):
    bundle = bundle_with([node("Neg", ["x"], "a"), node("Tanh", ["a"], "y")], {"x": normal(4)})
    tanh = bundle.program.ops[-1]
    bundle = replace(bundle, program=bundle.program.replace(tanh, tanh._replace(label=label)))
    (op,) = rk.reduce(bundle, named(mistakes.tanh_as_sin)).bundle.program.ops
    assert op.label == label if "encoder" in label else "someone" not in op.label


def test_the_original_is_not_replaced(tmp_path):
    rk.write_bundle(recorded(*node_program("Tanh", normal(4))), path := tmp_path / "a.repro.zip")
    before = path.read_bytes()
    (link := tmp_path / "link.repro.zip").symlink_to(path)
    for output in (path, link):
        with pytest.raises(rk.ReprokitError):
            rk.reduce(path, named(mistakes.tanh_as_sin), output)
    assert path.read_bytes() == before
