"""The measured allowance passes what rounding can do, and nothing much larger."""

import ml_dtypes
import numpy as np
import pytest

import reprokit as rk
from tests.judging.verdicts import ours, passes, program_of, verdict_for, verdict_on
from tests.support import node_program, normal

IMAGE = np.random.default_rng(0).integers(0, 256, (1, 3, 24, 24)).astype(np.float32)
HALF = np.float16


def convolution():
    return program_of([("Conv", "x w", "y")], {"x": IMAGE}, w=normal(16, 3, 7, 7) / 10)


def half_precision_layers():
    nodes = [("MatMul", "x w", "a"), ("Relu", "a", "b"), ("MatMul", "b w", "y")]
    return program_of(nodes, {"x": normal(8, 64).astype(HALF)}, w=(normal(64, 64, seed=1) / 8).astype(HALF))


def batch_norm_far_from_zero():
    statistics = {"one": np.ones(2, np.float32), "zero": np.zeros(2, np.float32), "mean": np.float32([1000.3, 700.7])}
    x = normal(500, 2) + statistics["mean"]
    return program_of(
        [("BatchNormalization", "x one zero mean variance", "y")],
        {"x": x},
        variance=np.float32([0.3, 2.1]),
        **statistics,
    )


HEALTHY = {
    "a convolution of whole numbers": convolution,
    "a fast Fourier transform": lambda: node_program("DFT", normal(6, 20, 1), opset=17),
    "float16 layers": half_precision_layers,
    "Gelu, which cancels inside": lambda: node_program("Gelu", np.linspace(-7, -2, 500, dtype=np.float32)),
    "a factor moved into a difference": batch_norm_far_from_zero,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_runtime_passes_where_the_relative_term_alone_would_not(name):
    example = HEALTHY[name]()
    assert passes(verdict_on(example))
    assert verdict_on(example, policy=rk.Policy(rk.Tolerance(1e-4, 0))).findings


@pytest.mark.parametrize("scale", [1e-20, 1e-9, 1, 1e5, 1e15])
def test_zeros_and_one_percent_are_caught_at_any_scale(scale):
    example = program_of([("MatMul", "x w", "y")], {"x": normal(6, 40) * np.float32(scale)}, w=normal(40, 9, seed=1))
    assert passes(verdict_on(example))
    assert verdict_for(example, np.zeros_like).findings and verdict_for(example, lambda y: y * 1.01).findings


@pytest.mark.parametrize(("dtype", "classes"), [(np.float32, 150_000), (HALF, 3000)])
def test_one_percent_is_caught_in_a_long_softmax(dtype, classes):
    example = node_program("Softmax", normal(1, classes).astype(dtype))
    assert passes(verdict_on(example)) and verdict_for(example, lambda y: y * 1.01).findings


def test_a_sum_in_sequence_passes():
    x = np.abs(normal(4, 200_000))
    example = program_of(
        [("ReduceSum", "x axes", "total"), ("Sub", "total about", "y")],
        {"x": x},
        axes=[1],
        about=x.sum(1, keepdims=True),
    )
    in_sequence = x.cumsum(1)[:, -1:] - x.sum(1, keepdims=True)
    assert np.abs(in_sequence - ours(example).outputs["y"]).max() > 0.1
    assert passes(verdict_for(example, lambda _: in_sequence))
    assert verdict_for(example, lambda y: y + 160).findings


def test_one_op_in_bfloat16_is_allowed_only_a_few_ulps():
    example = node_program("Exp", normal(300).astype(ml_dtypes.bfloat16))

    def moved(ulps):
        return lambda y: (y.view(np.uint16) + (np.arange(y.size) == 7).astype(np.uint16) * ulps).view(y.dtype)

    assert passes(verdict_for(example, moved(2))) and verdict_for(example, moved(13)).findings


def test_a_broad_error_fails_though_each_element_is_within_its_allowance():
    example, policy = convolution(), rk.Policy(rk.Tolerance(rtol=0))
    verdicts = [verdict_for(example, lambda y, n=n: y + 1e-4 * 1.3**n, policy) for n in range(16)]
    failures = [verdict.findings[0].differences[0] for verdict in verdicts if verdict.findings]
    assert passes(verdicts[0]) and failures[0].count == 0 and "all together are not" in failures[0].message


def test_weights_cut_to_ten_bits_are_one_finding_that_precision_allows():
    _, inputs = example = convolution()
    weights = normal(16, 3, 7, 7) / 10
    coarse = {
        name: weights.astype(dtype).astype(np.float32)
        for name, dtype in (("tf32", HALF), ("bfloat16", ml_dtypes.bfloat16))
    }
    for precision, cut in coarse.items():
        theirs = ours(program_of([("Conv", "x w", "y")], inputs, w=cut)).outputs["y"]
        (finding,) = verdict_for(example, lambda _, theirs=theirs: theirs).findings
        assert finding.precision == precision and f"--precision {precision}" in finding.message
        assert passes(verdict_for(example, lambda _, theirs=theirs: theirs, rk.Policy(precision=precision)))
    assert verdict_for(example, lambda y: y * 1.01).findings[0].precision is None
    assert verdict_for(example, lambda y: y * 1.1, rk.Policy(precision="tf32")).findings


def test_a_quantizer_may_give_the_neighbour_only_next_to_a_step():
    x = np.float32([[0.1, 0.2], [0.7, 0.9]])
    w = np.float32([[25 / 3 + 1e-7], [25 / 3]])
    example = program_of([("MatMul", "x w", "a"), ("QuantizeLinear", "a one", "y")], {"x": x}, w=w, one=np.float32(1))
    near, far = ours(example).outputs["y"].ravel().tolist()
    assert near in (2, 3) and far == 13
    assert passes(verdict_for(example, lambda _: [[5 - near], [far]]))
    assert verdict_for(example, lambda _: [[near], [far + 1]]).findings
    assert verdict_for(example, lambda _: [[near + 3], [far]]).findings


def test_a_relu_that_stays_clamped_passes_its_operands_allowance_on():
    x, w = normal(20, 700), normal(700, 20, seed=1)
    above = ours(program_of([("MatMul", "x w", "y")], {"x": x}, w=w)).outputs["y"] + np.float32(3e-5)
    example = program_of(
        [("MatMul", "x w", "a"), ("Sub", "a above", "b"), ("Relu", "b", "y")], {"x": x}, w=w, above=above
    )
    assert not ours(example).outputs["y"].any()
    assert passes(verdict_for(example, lambda y: y + 1e-5)) and verdict_for(example, lambda y: y + 0.01).findings


def test_exact_results_reach_no_step():
    x = np.float32([1, 2, 2, 0.5])
    floor = program_of(
        [("Add", "x x", "a"), ("Mul", "a three", "b"), ("Floor", "b", "y")], {"x": x}, three=np.float32(3)
    )
    assert verdict_for(floor, lambda y: y - (np.arange(4) == 1)).findings
    ties = program_of([("Mul", "x two", "a"), ("ArgMax", "a", "y")], {"x": normal(1).repeat(3)}, two=np.float32(2))
    assert verdict_for(ties, lambda y: y + 1).findings


def test_flushed_subnormals_pass():
    example = node_program("Exp", np.float32([-90, -100, 1]))
    assert passes(verdict_for(example, lambda y: y * (y > 1e-38)))


def test_a_nan_that_flushing_alone_gives_passes():
    def ratio(x):
        return program_of([("Exp", "x", "a"), ("Div", "a a", "y")], {"x": np.float32(x)})

    assert passes(verdict_for(ratio([-89, 1]), lambda _: [np.nan, 1]))
    assert verdict_for(ratio([-80, 1]), lambda _: [np.nan, 1]).findings


def test_a_nan_is_never_within_the_allowance_but_ours_may_be_an_accident():
    def root(offset):
        nodes = [("Exp", "x", "a"), ("Sub", "a near", "b"), ("Sqrt", "b", "y")]
        near = ours(node_program("Exp", np.float32([0.3]))).outputs["y0"] + np.float32(offset)
        return program_of(nodes, {"x": np.float32([0.3])}, near=near)

    assert verdict_for(root(-2e-7), lambda y: y * np.nan).findings
    assert np.isnan(ours(root(2e-7)).outputs["y"]) and passes(verdict_for(root(2e-7), np.zeros_like))
    assert verdict_for(root(0.1), np.zeros_like).findings


def test_a_loop_that_never_settles_once_it_is_nudged_ends_and_widens_nothing():
    @rk.trace(normal(50))
    def roots(x):
        def step(guess, _):
            return (guess + abs(x) / guess) / 2, guess

        return rk.while_loop(lambda new, old: (abs(new - old) > 1.3e-7 * new).any(), step, (abs(x) + 1, x * 0))[0]

    assert verdict_for((roots, {"x": normal(50)}), lambda y: y * 1.001).findings


def test_rtol_keeps_the_measured_term_and_atol_replaces_it():
    example = convolution()
    assert passes(verdict_on(example, policy=rk.Policy(rk.Tolerance(rtol=1e-6))))
    assert verdict_on(example, policy=rk.Policy(rk.Tolerance(atol=1e-6))).findings
    assert passes(verdict_for(example, lambda y: y + 1, rk.Policy(rk.Tolerance(atol=1.1))))


def test_a_pass_says_how_large_an_error_would_have_been_caught():
    example = half_precision_layers()
    least = verdict_on(example).sensitivity["y"]
    assert 1e-3 < least < 0.05 and verdict_for(example, lambda y: y * (1 + 2 * least)).findings
