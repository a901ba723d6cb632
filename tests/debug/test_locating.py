"""`locate` on models like real ones: large weights, many ops, and quantization."""

import numpy as np
import onnx
import pytest

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from reprokit.rewriting import surgery
from tests.debug.programs import bundle_of, bundle_with, graph, node, recorded
from tests.faulty_runtimes import healthy
from tests.support import model_of, normal

ON_A_STEP = np.float32([[0, 10.5, 30.25, 255]]) * np.float32(0.1)


def slightly_high(model, inputs):
    """Each Abs is high by a few units in the last place of its second element, which the tolerance allows."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for op in model.graph.node:
        if op.op_type == "Abs":
            op.op_type = "Add"
            op.input.append("nudge")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([0, 2e-7, 0, 0]), "nudge"))
    return healthy(model, inputs)


def with_fusion_fault(first, second):
    def run(model, inputs):
        makers = {op.name: op for op in model.graph.node}
        is_fused = {first, second} <= makers.keys() and makers[first].output[0] in makers[second].input
        is_fused = is_fused and makers[first].output[0] not in [output.name for output in model.graph.output]
        outputs = slightly_high(model, inputs)
        return [output + np.ones_like(output) * 3 for output in outputs] if is_fused else outputs

    return run


fused_before, fused_after = with_fusion_fault("size0", "quantize0"), with_fusion_fault("quantize0", "y0")


def quantized(layers):
    nodes, name = [], "x"
    for layer in range(layers):
        parts = [f"{part}{layer}" for part in ("quantized", "scale", "zero")]
        nodes += [
            node("Abs", [name], f"size{layer}"),
            onnx.helper.make_node("DynamicQuantizeLinear", [f"size{layer}"], parts, f"quantize{layer}"),
            node("DequantizeLinear", parts, f"y{layer}"),
            node("Add", [f"y{layer}", "half"], name := f"next{layer}"),
        ]
    return bundle_with([*nodes, node("Neg", [name], "y")], {"x": ON_A_STEP}, half=np.float32([0, 0.05, 0, 0]))


def test_flips_in_every_layer_are_no_difference():
    bundle = quantized(6)
    runtime = "tests.debug.test_locating:slightly_high"
    assert (
        rk.run(bundle.program, {"x": ON_A_STEP}, runtime)["y"].tolist()
        != bundle.feeds[0].expected[0].outputs["y"].tolist()
    )
    location = rk.locate(bundle, runtime)
    assert (location.failure, location.ops, location.exit_status) == ("", [], 0)


@pytest.mark.parametrize(
    ("runtime", "guilty"), [("fused_before", ["size0", "quantize0"]), ("fused_after", ["quantize0", "y0"])]
)
def test_flips_do_not_hide_a_bad_fusion_with_the_step(runtime, guilty):
    location = rk.locate(quantized(2), f"tests.debug.test_locating:{runtime}")
    assert [(blame.name, blame.verdict) for blame in location.ops] == [(name, "wrong") for name in guilty]


def test_a_worker_can_digest_large_weights_after_its_parent_has(tmp_path):
    bundle = bundle_with([node("MatMul", ["x", "w"], "y")], {"x": normal(8, 1024)}, w=normal(1024, 1100) / 32)
    rk.write_bundle(bundle, tmp_path / "a.repro.zip")
    assert rk.locate(tmp_path / "a.repro.zip", "cpu", timeout=30).exit_status == 0


def test_the_cutting_grows_with_the_number_of_ops(monkeypatch):
    looks, used_by = [], surgery.used_by
    monkeypatch.setattr(surgery, "used_by", lambda op: looks.append(op) or used_by(op))
    counts = []
    for length in (10, 100):
        nodes = [node("Neg", [f"v{n}"], f"v{n + 1}") for n in range(length)] + [node("Neg", [f"v{length}"], "y")]
        assert len(rk.locate(bundle_with(nodes, {"v0": normal(2)}), "tests.faulty_runtimes:op|v5").ops) == 1
        counts.append(len(looks) - sum(counts))
    assert counts[1] < 12 * counts[0]


def test_a_module_that_cannot_be_imported_is_no_crash_of_the_runtime():
    with pytest.raises(rk.SetupError, match="no_such_module"):
        rk.locate(quantized(1), "onnxruntime", imports=["no_such_module"])


def test_a_branch_that_is_meant_for_other_shapes_is_not_blamed():
    branches = {
        "then_branch": graph([node("Squeeze", ["x", "first"], "squeezed")], [], [("squeezed", 1, None)]),
        "else_branch": graph([node("Neg", ["x"], "negated")], [], [("negated", 1, None)]),
    }
    inputs = {"x": normal(2, 3), "is_single": np.array(False)}
    nodes = [node("If", ["is_single"], "chosen", **branches), node("Exp", ["chosen"], "y")]
    model = model_of(nodes, inputs, ["y"], initializers={"first": [0]})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    assert [
        blame.name for blame in rk.locate(recorded(from_model(model), inputs), "tests.faulty_runtimes:op|y").ops
    ] == ["y"]


def test_an_op_on_an_empty_sequence_is_not_blamed():
    nodes = [
        node("SequenceEmpty", [], "empty"),
        node("SequenceInsert", ["empty", "x"], "one"),
        node("SequenceErase", ["one"], "none"),
        node("SequenceInsert", ["none", "x"], "again"),
        node("ConcatFromSequence", ["again"], "y", axis=0),
    ]
    assert [
        blame.name for blame in rk.locate(bundle_with(nodes, {"x": normal(2)}), "tests.faulty_runtimes:op|y").ops
    ] == ["y"]


def test_an_op_that_fails_only_inside_its_loop_says_so():
    (blame,) = rk.locate(bundle_of("loop"), "tests.faulty_runtimes:nested|scaled").ops
    assert blame.message.endswith("it fails only inside end, where the fault may lie instead")


def test_an_op_that_passes_an_optional_on_is_not_blamed():
    inputs = {"x": normal(2)}
    nodes = [node("Identity", ["x"], "passed"), node("OptionalGetElement", ["passed"], "y")]
    model = model_of(nodes, inputs, ["y"])
    model.graph.input[0].type.CopyFrom(onnx.helper.make_optional_type_proto(model.graph.input[0].type))
    assert [
        blame.name for blame in rk.locate(recorded(from_model(model), inputs), "tests.faulty_runtimes:op|y").ops
    ] == ["y"]
