"""What a verdict rests on besides the allowance: ops checked one by one, outputs left out, and given outputs."""

import tracemalloc

import numpy as np
import pytest

import reprokit as rk
from reprokit.bundles.bundle import GIVEN, Feed
from reprokit.judging.judge import Judge
from reprokit.runtimes.outcome import Outcome
from tests.judging.verdicts import ours, passes, program_of, verdict_for, verdict_on
from tests.support import node_program, normal


def noisy_layers():
    """float16, with a branch so faint that the outputs cannot show its errors."""
    nodes = [
        ("MatMul", "x w", "a"),
        ("Tanh", "a", "b"),
        ("Sigmoid", "b", "c"),
        ("Mul", "c faint", "d"),
        ("Add", "a d", "e"),
        ("MatMul", "e w", "y"),
    ]
    half = np.float16
    return program_of(
        nodes, {"x": normal(8, 32).astype(half)}, w=(normal(32, 32, seed=1) / 4).astype(half), faint=half(3e-4)
    )


def test_in_a_noisy_program_ops_are_judged_on_the_runtimes_own_operands():
    example = noisy_layers()
    healthy = verdict_on(example)
    assert passes(healthy) and "6 ops were checked one by one" in healthy.notes[0]
    assert passes(verdict_on(example, "tests.faulty_runtimes:op|b", exposes=False))
    (finding,) = verdict_on(example, "tests.faulty_runtimes:op|b").findings
    assert finding.is_inner and "b (onnx.Tanh)" in finding.message and [d.output for d in finding.differences] == ["b"]


def test_a_bad_fusion_that_noise_hides_and_exposing_stops_is_found():
    (finding,) = verdict_on(noisy_layers(), "tests.faulty_runtimes:fused|b|c").findings
    assert finding.is_inner and "chains of ops" in finding.message


def test_an_exposed_run_that_the_runtime_refuses_is_no_finding():
    assert passes(verdict_on(noisy_layers(), "tests.faulty_runtimes:one_output_only"))


def test_outputs_that_are_all_noise_are_no_pass_unless_the_ops_can_be_checked():
    nodes = [("Exp", "x", "a"), ("Mul", "a huge", "b"), ("Sin", "b", "y")]
    example = program_of(nodes, {"x": normal(200)}, huge=np.float32(1.1e8))
    assert passes(verdict_on(example))
    assert "as large as the outputs" in verdict_on(example, "tests.faulty_runtimes:one_output_only").unchecked


def test_a_few_outliers_in_an_output_that_is_all_noise_prove_nothing():
    nodes = [("Exp", "x", "a"), ("Mul", "a huge", "b"), ("Sin", "b", "y")]
    example = program_of(nodes, {"x": normal(4000)}, huge=np.float32(1.1e8))
    verdict = verdict_for(example, lambda y: y + 100 * (np.arange(4000) == 5))
    assert not verdict.findings and verdict.unchecked and verdict_for(example, lambda y: y + 100).findings


def test_an_output_that_cancels_to_about_zero_is_still_checked():
    x = np.concatenate([half := normal(500), -half[::-1]])
    example = node_program("ReduceSum", x)
    assert passes(verdict_on(example)) and verdict_for(example, lambda y: y + 0.1).findings


def test_the_order_of_an_unsorted_top_k_is_no_difference_but_its_pairs_are():
    example = program_of([("TopK", "x k", "y i", {"sorted": 0})], {"x": normal(400)}, ("y", "i"), k=[50])
    assert passes(verdict_for(example, lambda y: y[::-1]))
    assert verdict_for(example, lambda y: y[::-1] if y.dtype.kind == "i" else y).findings


def test_random_numbers_are_left_out_and_the_rest_is_compared():
    nodes = [("RandomNormalLike", "x", "r"), ("Add", "x r", "y"), ("Exp", "x", "z")]
    example = program_of(nodes, {"x": normal(5)}, ("y", "z"))
    verdict = verdict_on(example)
    assert passes(verdict) and "'y' was left out: it depends on random numbers" in verdict.notes[0]
    assert verdict_on(example, "tests.faulty_runtimes:op|z").findings
    assert verdict_on(example, "tests.faulty_runtimes:op|y").findings[0].is_inner
    assert verdict_on(node_program("RandomNormalLike", normal(5))).unchecked


def test_random_numbers_that_are_scaled_by_zero_hide_nothing():
    nodes = [("RandomNormalLike", "x", "r"), ("Mul", "r off", "s"), ("Add", "x s", "y")]
    example = program_of(nodes, {"x": normal(5), "off": np.float32([0])})
    assert verdict_for(example, lambda y: y * 1.01).findings


def test_a_shape_that_rounding_can_change_is_no_difference():
    nodes = [("Exp", "x", "a"), ("Greater", "a edge", "b"), ("NonZero", "b", "y")]
    x = normal(6)
    edge = ours(node_program("Exp", x)).outputs["y0"][2]
    verdict = verdict_for(program_of(nodes, {"x": x}, edge=edge), lambda y: np.sort(np.append(y, [[2]], 1)))
    assert not verdict.findings and "rounding can change its shape" in verdict.notes[0]
    assert verdict_for(program_of(nodes, {"x": x}, edge=edge + 0.01), lambda y: np.append(y, [[2]], 1)).findings


def test_every_failing_expectation_is_a_finding_and_wider_ones_count_by_value():
    example = program, inputs = node_program("Neg", normal(4))
    exact, judge = ours(example), Judge(program, rk.Policy())
    given = Outcome(GIVEN, outputs={"y0": -inputs["x0"].astype(np.float64)})
    assert passes(judge.check(exact, Feed(inputs, [exact, given])))
    wrong = Outcome("theirs", outputs={"y0": inputs["x0"]})
    assert [finding.expected for finding in judge.check(wrong, Feed(inputs, [exact, given])).findings] == [exact, given]


def test_where_we_cannot_run_a_program_the_allowance_follows_the_outputs_size():
    program, inputs = node_program("Unheard", normal(4), domain="example")
    judge, tiny = Judge(program, rk.Policy()), np.float32([1e-9, 2e-9, 3e-9, 1e-16])
    feed = Feed(inputs, [Outcome(GIVEN, outputs={"y0": tiny})])
    near = judge.check(Outcome("theirs", outputs={"y0": tiny + np.float32(1e-14)}), feed)
    assert passes(near) and "scaled to the size" in near.notes[0]
    assert judge.check(Outcome("theirs", outputs={"y0": tiny * 0}), feed).findings


@pytest.mark.parametrize(("backend", "is_pass"), [("onnxruntime", True), ("tests.faulty_runtimes:raising", False)])
def test_a_runtime_that_raises_on_anything_does_not_pass_a_program_that_should_fail(backend, is_pass):
    verdict = verdict_on(node_program("Gather", normal(3), np.int64([7])), backend)
    assert not verdict.findings and passes(verdict) == is_pass


def test_a_mismatch_gives_the_figures_that_an_engineer_decides_by():
    example = node_program("Exp", normal(3, 50))
    want = ours(example).outputs["y0"]
    got = want.copy()
    got[1, 7] += 0.25
    (found,) = verdict_for(example, lambda _: got).findings[0].differences
    error = got.astype(np.float64) - want
    assert (found.count, found.max_error_index, found.ulps) == (1, [1, 7], None) and "ULP" not in found.message
    assert found.max_error == pytest.approx(0.25) and found.allowance_ratio > 100
    assert found.snr_db == pytest.approx(20 * np.log10(np.linalg.norm(want) / np.linalg.norm(error)), rel=1e-5)
    assert found.cosine == pytest.approx((got * want).sum() / np.linalg.norm(got) / np.linalg.norm(want), rel=1e-6)
    for atol, is_enough in ((found.passing_atol, True), (found.passing_atol * 0.9, False)):
        assert passes(verdict_for(example, lambda _: got, rk.Policy(rk.Tolerance(atol=atol)))) == is_enough


@pytest.mark.parametrize("factor", [1.00001, 1.1])
def test_comparing_takes_at_most_three_times_the_outputs_memory(factor):
    program, inputs = example = node_program("Exp", normal(1 << 21))
    exact = ours(example)
    theirs = Outcome("theirs", outputs={"y0": exact.outputs["y0"] * np.float32(factor)})
    judge = Judge(program, rk.Policy(rk.Tolerance(atol=0)))
    tracemalloc.start()
    verdict = judge.check(theirs, Feed(inputs, [exact]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert passes(verdict) == (factor < 1.1) and peak < 3 * inputs["x0"].nbytes


def test_behind_many_quantizers_the_outputs_alone_still_tell_zeros_from_the_truth():
    nodes = []
    for layer in range(12):
        nodes += [
            ("MatMul", f"v{layer} w", f"a{layer}"),
            ("Round", f"a{layer}", f"r{layer}"),
            ("Mul", f"r{layer} step", f"v{layer + 1}"),
        ]
    rotation = np.linalg.qr(normal(64, 64, seed=1))[0]
    example = program_of(
        nodes, {"v0": normal(300, 64)}, ("v12",), w=rotation * np.float32(7.3), step=np.float32(1 / 7.3)
    )
    assert passes(verdict_on(example)) and verdict_for(example, np.zeros_like).findings
