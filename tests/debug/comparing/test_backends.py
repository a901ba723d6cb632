"""One program on two backends, and what a comparison says when it cannot be made."""

import tracemalloc

import numpy as np
import pytest

import reprokit as rk
from reprokit.debug.comparing import engines
from tests.debug.comparing.models import X, model, names, node, perceptron
from tests.support import FIXTURES, arrays_in, normal

FAULTY = "tests.faulty_runtimes"
PROGRAMS = [
    *((f"paddle/{name}/model.json", f"paddle/{name}/inputs.npz") for name in ("if_else", "concat_split_stack")),
    *((f"classical/{name}.onnx", f"classical/{name}.npz") for name in ("word_counts", "logistic_binary")),
    *((f"torch/{name}.pt2", None) for name in ("through_views", "stateful", "control", "data_dependent")),
]


@pytest.mark.parametrize(("path", "inputs"), PROGRAMS)
def test_op_by_op_gives_the_bits_of_a_whole_run(path, inputs):
    stored = arrays_in(FIXTURES / inputs) if inputs else {}
    feed = {name.removeprefix("input "): x for name, x in stored.items() if not name.startswith("expected")} or None
    found = rk.compare(FIXTURES / path, None, feed, backend="reference", policy=rk.Policy(rk.Tolerance(ulps=0)))
    assert (found.exit_status, found.sources) == (0, []) and not [note for note in found.notes if "could not" in note]
    assert found.tensors and {own.max_error for own in found.tensors} == {0}
    assert rk.compare(FIXTURES / path, FIXTURES / path, feed).tensors[-1].max_error == 0


def test_two_set_ups_of_a_healthy_runtime_agree():
    found = rk.compare(perceptron(3), None, X, backend=["onnxruntime,optimization=none", "onnxruntime"])
    assert (found.exit_status, found.sources, len(found.tensors)) == (0, [], 9)
    assert (found.left.backend, found.right.backend) == ("onnxruntime,optimization=none", "onnxruntime")


@pytest.mark.parametrize("other", ["cpu", "onnxruntime"])
@pytest.mark.parametrize("fault", ["op|sum1", "fused|product1|sum1"])
def test_a_wrong_op_or_fusion_is_named_on_whichever_side_it_is(fault, other):
    for backends in ([other, f"{FAULTY}:{fault}"], [f"{FAULTY}:{fault}", other]):
        found = rk.compare(perceptron(3), None, X, backend=backends)
        assert (found.exit_status, [source.ops for source in found.sources]) == (1, [fault.split("|")[1:]])
        assert found.sources[0].effect_snr_db < 20


def test_a_runtime_that_crashes_is_a_difference_in_b_and_no_verdict_in_a():
    found = rk.compare(perceptron(1), None, X, backend=f"{FAULTY}:aborting")
    assert found.exit_status == 1 and found.verdict.startswith("B fails (crash)")
    with pytest.raises(rk.InputError, match="A fails, so there is nothing to compare B with"):
        rk.compare(perceptron(1), None, X, backend=[f"{FAULTY}:aborting", "cpu"])


def test_a_runtime_that_shows_no_inner_values_still_gets_a_verdict():
    found = rk.compare(perceptron(2), None, X, backend=f"{FAULTY}:one_output_only")
    assert found.agrees and "the inner tensors could not be compared" in found.notes[0]


def test_an_op_that_we_cannot_run_needs_a_runtime():
    inputs, inverse = {"x": normal(4, 4)}, node("Inverse", "x", "a", domain="com.microsoft")
    first, second = (
        model(inverse, node(kind, "a", "b"), node("Neg", "b", "y"), inputs=inputs) for kind in ("Sin", "Cos")
    )
    with pytest.raises(rk.UnsupportedError, match="Inverse"):
        rk.compare(first, second, inputs)
    assert names(rk.compare(first, second, inputs, backend="onnxruntime")) == ["b"]


def test_a_failure_names_its_own_op_and_not_one_that_shares_its_plan():
    nodes = [node("Gather", "x first", "a"), node("Gather", "x second", "b"), node("Add", "a b", "y")]
    first, second = (model(*nodes, first=np.array([1]), second=np.array([index])) for index in (2, 99))
    assert "onnx.Gather 'b'" in rk.compare(first, second, X).verdict


def test_outputs_that_are_all_nan_are_no_pass():
    inputs = {"x": -np.abs(X["x"])}
    assert rk.compare(*(model(node(kind, "x", "y")) for kind in ("Sqrt", "Log")), inputs).exit_status == 2
    first, second = (model(node(kind, "x", "a"), node("Sqrt", "a", "y")) for kind in ("Tanh", "Sinh"))
    assert (rk.compare(first, second, inputs).exit_status, rk.compare(first, first, inputs).exit_status) == (1, 0)


def test_random_numbers_are_no_difference_and_hide_none():
    def noisy(kind):
        return model(node(kind, "x", "a"), node("RandomNormalLike", "a", "noise"), node("Add", "a noise", "y"))

    found = rk.compare(noisy("Tanh"), None, X, backend="onnxruntime")
    assert (found.exit_status, found.sources) == (0, []) and "random numbers" in found.notes[0]
    found = rk.compare(noisy("Tanh"), noisy("Sin"), X, backend=["cpu", "onnxruntime"])
    assert (found.exit_status, names(found)) == (1, ["a"])


def test_outputs_of_another_shape_or_missing_ones_differ():
    first = model(node("Sin", "x", "a"), node("Neg", "a", "y"), outputs=("y", "a"))
    found = rk.compare(first, model(node("Sin", "x", "a"), node("Transpose", "a", "y"), outputs=("y", "a")), X)
    assert (found.exit_status, names(found), found.sources[0].cause) == (1, ["y"], "shape")
    shorter = model(node("Sin", "x", "a"), node("Neg", "a", "y"))
    assert [own.message for own in rk.compare(first, shorter, X).differences] == ["B has no such output"]
    assert rk.compare(shorter, first, X).agrees


def test_an_output_may_be_an_input_or_a_constant():
    first, second = (
        model(node("Neg", "w", "y"), node("Sin", "x", "z"), outputs=("y", "x", "z"), w=np.float32([1, last]))
        for last in (2, 3)
    )
    found = rk.compare(first, second, X)
    assert {own.right: own.max_error for own in found.tensors} == {"x": 0, "y": 1, "z": 0}
    assert (found.exit_status, names(found)) == (1, ["y"])


@pytest.mark.parametrize(
    ("arguments", "backend", "message"),
    [
        ((None, X), None, "nothing to compare with"),
        ((None, X), ["cpu"] * 3, "3 backends are given"),
        ((model(node("Add", "p q", "y"), inputs={"p": X["x"], "q": X["x"]}), X), None, "B takes 'p', 'q', for which"),
        ((model(node("Neg", "x", "y"), inputs={"x": normal(3)}), X), None, "B does not take A's inputs"),
        ((model(node("Neg", "x", "p"), node("Neg", "p", "q"), outputs="pq"), X), None, "cannot be paired"),
    ],
)
def test_what_cannot_be_compared_is_refused(arguments, backend, message):
    with pytest.raises(rk.InputError, match=message):
        rk.compare(perceptron(1), *arguments, backend=backend)


def test_memory_does_not_grow_with_the_sum_of_the_tensors(monkeypatch):
    monkeypatch.setattr(engines, "_KEPT_BYTES", 0)
    inputs, count = {"x": normal(512, 512)}, 120

    def chain(changed_step):
        steps = [node("Add", f"{f't{n - 1}' if n else 'x'} c{n}", f"t{n}") for n in range(count)]
        constants = {f"c{n}": np.float32((-1) ** n * (n + 1 + (n == changed_step))) for n in range(count)}
        return model(*steps, inputs=inputs, outputs=[f"t{count - 1}"], **constants)

    first, second = chain(None), chain(count // 2)
    tracemalloc.start()
    try:
        found = rk.compare(first, second, inputs, policy=rk.Policy(rk.Tolerance(atol=1e-3)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (names(found), len(found.tensors)) == ([f"t{count // 2}"], count)
    assert peak < count * inputs["x"].nbytes / 3


def test_a_value_that_was_dropped_is_computed_again(monkeypatch):
    monkeypatch.setattr(engines, "_KEPT_BYTES", 0)
    inputs = {"x": normal(64, 32)}
    branches = [
        [node(kind, "x", f"{kind}0"), node(kind, f"{kind}0", f"{kind}1"), node(kind, f"{kind}1", kind)]
        for kind in ("Neg", "Relu")
    ]
    first, second = (model(*a, *b, node("Add", "Neg Relu", "y"), inputs=inputs) for a, b in (branches, branches[::-1]))
    found = rk.compare(first, second, inputs)
    assert [(own.left, own.max_error) for own in found.tensors] == [(own.name, 0) for own in second.graph.node]


def test_a_search_that_runs_out_of_time_keeps_its_verdict_and_clears_nothing():
    first, second = (model(node(kind, "x", "a"), node("Sqrt", "a", "y")) for kind in ("Tanh", "Sinh"))
    for x, status in ((np.abs(X["x"]), 1), (-np.abs(X["x"]), 2)):
        found = rk.compare(first, second, {"x": x}, budget=0)
        assert (found.exit_status, found.sources) == (status, []) and "the time ran out" in found.notes[-1]
