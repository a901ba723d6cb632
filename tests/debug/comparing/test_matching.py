"""A change is found whatever else differs between two programs, and nothing is found where only their form does."""

import numpy as np
import onnx
import pytest

import reprokit as rk
from benchmarks.changed_models import CHANGES, changed
from tests.debug.comparing.models import X, model, names, node, perceptron, with_constant
from tests.support import FIXTURES, arrays_in, normal

W, BIAS = normal(16, 16, seed=1) / 4, normal(16, seed=2) / 20


@pytest.mark.parametrize("change", CHANGES)
def test_a_planted_change_is_the_only_source_though_all_names_are_lost(change):
    nodes = [
        *(node("MatMul", f"x {name}_weights", name) for name in "qkv"),
        node("Transpose", "k", "turned", perm=[0, 2, 1]),
        node("MatMul", "q turned", "scores"),
        node("Softmax", "scores", "shares"),
        node("MatMul", "shares v", "mixed"),
        node("Tanh", "mixed", "bent"),
        node("Add", "bent x", "y"),
    ]
    inputs, weights = {"x": normal(2, 8, 16)}, {f"{name}_weights": normal(16, 16, seed=ord(name)) / 4 for name in "qkv"}
    original = model(*nodes, inputs=inputs, **weights)
    for place in (0, 0.5):
        other, culprit = changed(original, change, place, is_renamed=True)
        found = rk.compare(original, other, inputs)
        assert (found.exit_status, names(found)) == (1, [culprit])
        assert {own.left for own in found.tensors} == {own.output[0] for own in nodes}


def test_two_exporters_agree_and_a_change_in_one_is_found():
    first, second = (FIXTURES / "onnx" / f"depthwise_{exporter}" for exporter in ("dynamo", "torchscript"))
    feeds = [first / "inputs.npz", first / "inputs_2.npz"]
    found = rk.compare(first / "model.onnx", second / "model.onnx", feeds)
    assert (found.exit_status, found.sources, found.feeds) == (0, [], 2) and len(found.tensors) > 10
    other, culprit = changed(onnx.load(second / "model.onnx"), "weights shuffled", 0.9, is_renamed=False)
    assert names(rk.compare(first / "model.onnx", other, feeds)) == [culprit]


@pytest.mark.parametrize("factor", [1, 1.5])
def test_a_tensor_that_only_resembles_one_of_a_fused_op_is_not_matched(factor):
    """Also after a change, where B's own values are all far from A's."""
    last = node("Tanh", "sum", "y")
    fused = model(
        node("Mul", "x factor", "a"), node("Gemm", "a w bias", "sum"), last, w=W, bias=BIAS, factor=np.float32(1)
    )
    parts = node("MatMul", "a w", "product"), node("Add", "product bias", "sum")
    apart = model(node("Mul", "x factor", "a"), *parts, last, w=W, bias=BIAS, factor=np.float32(factor))
    for first, second in ((fused, apart), (apart, fused)):
        found = rk.compare(first, second, X)
        assert names(found) == ["a"] * (factor != 1)
        assert [own.right for own in found.tensors] == ["a", "sum", "y"]


def test_a_small_change_keeps_its_tensor_when_a_later_op_is_fused_on_one_side():
    """The product resembles the fused op's result, and what B has inherited by then is less than the bias."""
    is_first, start, last = np.arange(16) == 0, node("Mul", "x factor", "a"), node("Tanh", "sum", "y")
    constants = {"w": np.where(is_first[:, None], W / 10, W), "bias": BIAS}
    fused = model(start, node("Gemm", "a w bias", "sum"), last, factor=np.ones(16, np.float32), **constants)
    parts = node("MatMul", "a w", "product"), node("Add", "product bias", "sum")
    found = rk.compare(fused, model(start, *parts, last, factor=np.float32(1 + is_first / 20), **constants), X)
    assert [(source.name, source.ops) for source in found.sources] == [("a", ["a"])]
    assert [own.right for own in found.tensors] == ["a", "sum", "y"]


def test_a_scale_that_was_moved_past_other_ops_is_no_difference():
    shared = node("MatMul", "x w", "product"), node("Relu", "product", "positive"), node("Neg", "positive", "negative")
    late = model(*shared, node("Mul", "negative two", "scaled"), node("Exp", "scaled", "y"), w=W, two=np.float32(2))
    early = model(*shared, node("Exp", "negative", "y"), w=2 * W)
    for first, second in ((late, early), (early, late)):
        found = rk.compare(first, second, X)
        assert (found.exit_status, found.sources) == (0, [])


def test_values_outrank_names_that_now_mean_other_tensors():
    first = model(node("Sin", "x", "a"), node("Sin", "a", "b"), node("Sin", "b", "y"))
    second = model(node("Sin", "x", "b"), node("Sin", "b", "a"), node("Sin", "a", "y"))
    found = rk.compare(first, second, X)
    assert [(own.left, own.right) for own in found.tensors] == [("a", "b"), ("b", "a"), ("y", "y")]


def test_the_changed_op_is_named_among_those_that_a_has_fused():
    fused = model(node("Gemm", "x w bias", "sum"), node("Tanh", "sum", "y"), w=W, bias=20 * BIAS)
    parts = node("MatMul", "x w", "product"), node("Add", "product bias", "sum"), node("Tanh", "sum", "y")
    apart = model(*parts, w=W, bias=20 * BIAS)
    for constant, culprit in (("w", "product"), ("bias", "sum")):
        (source,) = rk.compare(fused, with_constant(apart, constant, lambda x: x * 1.1), X).sources
        assert (source.name, source.ops, source.replaces) == (culprit, ["product", "sum"], ["sum"])


def test_an_op_that_b_lacks_is_blamed_on_the_next():
    first = model(
        node("MatMul", "x w", "a"),
        node("Relu", "a", "b"),
        node("MatMul", "b v", "c"),
        node("Sin", "c", "y"),
        w=W,
        v=W.T,
    )
    second = model(node("MatMul", "x w", "p"), node("MatMul", "p v", "q"), node("Sin", "q", "y"), w=W, v=W.T)
    (source,) = rk.compare(first, second, X).sources
    assert (source.name, source.replaces) == ("q", ["b", "c"])


def test_sources_are_ranked_by_their_effect_and_not_by_their_own_error():
    nodes = [
        node("Mul", "x p", "muted"),
        node("Mul", "muted tiny", "a"),
        node("Mul", "x q", "loud"),
        node("Add", "a loud", "y"),
    ]
    first, second = (
        model(*nodes, p=np.float32(p), q=np.float32(q), tiny=np.float32(1e-4)) for p, q in ((3, 2), (4.5, 2.02))
    )
    loud, muted = rk.compare(first, second, X).sources
    assert (loud.name, muted.name) == ("loud", "muted")
    assert (loud.snr_db, loud.effect_snr_db) == pytest.approx((40, 40), abs=0.01)
    assert (muted.snr_db, muted.effect_snr_db) == pytest.approx((6.02, 82.5), abs=0.1)


def test_the_figures_of_a_tensor_are_those_of_its_own_run_and_its_error_is_inherited():
    original = perceptron(2)
    other = with_constant(original, "bias0", lambda x: x + 0.01)
    found = rk.compare(original, other, X)
    want, got = (rk.record(own, X).bundle.feeds[0].expected[0].outputs["y"].astype(float) for own in (original, other))
    last = found.tensors[-1]
    assert last.max_error == pytest.approx(np.abs(got - want).max())
    assert last.snr_db == pytest.approx(10 * np.log10((want**2).sum() / ((got - want) ** 2).sum()))
    assert last.cosine == pytest.approx((got * want).sum() / np.linalg.norm(got) / np.linalg.norm(want))
    assert [own.right for own in found.tensors if own.added_snr_db < np.inf] == names(found) == ["sum0"]


def test_cancellation_that_rounding_explains_is_no_source():
    inputs = {"x": 1000 + normal(8, 16)}
    constants = {"mean": np.float32(1000.1), "scale": np.float32(3.3), "offset": np.float32(1000.1 * 3.3)}
    first = model(node("Sub", "x mean", "centred"), node("Mul", "centred scale", "y"), inputs=inputs, **constants)
    second = model(node("Mul", "x scale", "scaled"), node("Sub", "scaled offset", "y"), inputs=inputs, **constants)
    found = rk.compare(first, second, inputs)
    assert (found.exit_status, found.sources) == (0, []) and found.tensors[-1].snr_db < 85


def test_a_change_that_only_one_feed_shows_is_found():
    first, second = (
        model(node("Min", "x limit", "a"), node("Sin", "a", "y"), limit=np.float32(limit)) for limit in (50, 60)
    )
    assert rk.compare(first, second, X).agrees
    found = rk.compare(first, second, [X, {"x": 40 * X["x"]}, X])
    assert (found.exit_status, names(found), found.sources[0].feed) == (1, ["a"], 2) and "on feed 2" in found.verdict


def test_a_paddle_model_against_an_onnx_model():
    folder = FIXTURES / "paddle" / "cnn"
    constants, nodes = arrays_in(folder / "params.npz"), []
    pools = {"kernel_shape": [2, 2], "strides": [2, 2]}
    for layer, (source, pool) in enumerate((("pixels", "MaxPool"), ("pool0", "AveragePool"))):
        weights = f"conv2d_{layer}.w_0" + " conv2d_0.b_0" * (layer == 0)
        statistics = " ".join(f"batch_norm2d_{layer}.{part}" for part in ("w_0", "b_0", "w_1", "w_2"))
        nodes += [
            node("Conv", f"{source} {weights}", f"conv{layer}", pads=[1 - layer] * 4),
            node("BatchNormalization", f"conv{layer} {statistics}", f"norm{layer}"),
            node("Relu", f"norm{layer}", f"relu{layer}"),
            node(pool, f"relu{layer}", f"pool{layer}", **pools),
        ]
    nodes += [node("Flatten", "pool1", "flat"), node("Gemm", "flat linear_0.w_0 linear_0.b_0", "y")]
    inputs = arrays_in(folder / "inputs.npz")
    exported = model(*nodes, inputs={"pixels": inputs["image"]}, **constants)
    found = rk.compare(folder / "model.json", exported, inputs)
    assert (found.exit_status, found.sources, len(found.tensors)) == (0, [], len(nodes))
    exported.graph.node[3].op_type = "AveragePool"
    assert names(rk.compare(folder / "model.json", exported, inputs)) == ["pool0"]
    back = rk.compare(exported, folder / "model.json", {"pixels": inputs["image"]})
    assert [source.op for source in back.sources] == ["pd_op.pool2d"]


@pytest.mark.outside_runtime
def test_a_torch_module_against_its_onnx_export():
    import torch

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True).eval()
    inputs = (torch.randn(2, 5, 16),)
    exported = torch.onnx.export(layer, inputs, verbose=False).model_proto
    for found in (rk.compare(layer, exported, inputs), rk.compare(exported, layer, inputs)):
        assert (found.exit_status, found.sources) == (0, []) and len(found.tensors) > 10
    for change in ("weights 1% larger", "another activation", "an op more"):
        other, culprit = changed(exported, change, 0.9, is_renamed=True)
        assert names(rk.compare(layer, other, inputs)) == [culprit]
    other, culprit = changed(exported, "another axis", 0, is_renamed=True)
    (source,) = rk.compare(layer, other, inputs).sources
    assert culprit in source.ops and source.replaces[-1] == "self_attn/scaled_dot_product_attention"


def test_tensors_that_are_equal_on_one_feed_only_are_not_matched():
    inputs = X | {"mask": np.ones((8, 1), np.float32)}
    early = model(node("Mul", "x mask", "a"), node("MatMul", "a w", "b"), node("Sin", "b", "y"), inputs=inputs, w=W)
    late = model(node("MatMul", "x w", "p"), node("Mul", "p mask", "q"), node("Sin", "q", "y"), inputs=inputs, w=W)
    found = rk.compare(early, late, [inputs, X | {"mask": np.float32(np.arange(8) % 2).reshape(8, 1)}])
    assert (found.exit_status, found.sources) == (0, [])
    assert [(own.left, own.right) for own in found.tensors] == [("b", "q"), ("y", "y")]
