"""What the golden cases do not show: promotion, numbers, refusals and traits."""

import itertools
import math
import operator

import numpy as np
import pytest

import reprokit as rk
from reprokit.dialects.torch.rules.views import refitted_shape
from reprokit.ir.graph import Region
from reprokit.ir.program import Program
from reprokit.ir.types import float32, int32
from reprokit.ops.traits import draws_random_numbers, traits_of
from tests.dialects.torch.rules.support import example_of, run, undefined_in

X = np.float32([[1, 2, 3], [4, 5, 6]])


def vector(dtype):
    return np.ones(2, dtype)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (vector("uint8"), vector("int8"), "int16"),
        (vector("int64"), vector("float16"), "float16"),
        (vector("float16"), np.ones((), "float64"), "float16"),
        (vector("int8"), np.ones((), "int64"), "int8"),
        (vector("int8"), np.ones((), "float64"), "float64"),
        (np.ones((), "float16"), 2.5, "float16"),
        (vector("int32"), 2.5, "float32"),
        (vector("int32"), np.float64(2.5), "float32"),
        (vector("uint8"), np.int64(3), "uint8"),
        (vector("bool"), 1, "int64"),
        (vector("bool"), True, "bool"),
    ],
)
def test_types_are_promoted_as_in_pytorch(first, second, expected):
    assert run("aten.add.Tensor", self=first, other=second).dtype == expected


def test_a_factor_is_not_rounded_to_the_narrow_type_first():
    assert run("aten.mul.Tensor", self=np.float16([2.0**-10]), other=2.0**17).tolist() == [128]


def test_an_op_in_place_keeps_the_dtype_and_the_shape_of_its_tensor():
    assert run("aten.add_.Tensor", self=vector("float16"), other=vector("float64")).dtype == "float16"
    with pytest.raises(rk.ReprokitError, match="does not fit"):
        run("aten.add_.Tensor", self=X[0], other=X)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "ge", "eq"])
def test_numbers_are_computed_as_in_python(name):
    for a, b in itertools.product([-7, 2**40 + 1, 0.1], [3, -2.5]):
        got, want = run(f"torch._operator.{name}", a=np.asarray(a)[()], b=b).item(), getattr(operator, name)(a, b)
        assert (type(got), got) == (type(want), want)


@pytest.mark.parametrize("name", ["trunc", "floor", "ceil"])
def test_numbers_are_rounded_as_in_python(name):
    assert [run(f"torch.math.{name}", x=np.float64(x)) for x in (-2.5, 3.7)] == [*map(getattr(math, name), (-2.5, 3.7))]


def test_a_size_may_be_computed_at_run_time():
    assert (run("aten.sym_size.int", self=X, dim=-1), run("aten.sym_numel.default", self=X)) == (3, 6)
    assert run("aten.view.default", self=X, size=[np.int64(3), -1]).shape == (3, 2)


def test_a_failed_assertion_is_an_error():
    for flag in (True, False):
        op = example_of("aten._assert_scalar.default", results=0, self=np.bool_(flag), assert_msg="").program.ops[0]
        program = Program(Region(op.operands, (op,), op.operands), ["y"])
        if flag:
            assert rk.run(program, {"x0": np.asarray(flag)}, "reference")["y"]
        else:
            with pytest.raises(rk.ExecutionError, match="the assertion fails"):
                rk.run(program, {"x0": np.asarray(flag)}, "reference")


@pytest.mark.parametrize(
    ("kind", "arguments", "reason"),
    [
        ("aten.linalg_qr.default", {"A": X}, "no lowering rule"),
        ("aten.relu.default", {"self": X, "slope": 2}, "its argument 'slope' is not supported"),
        ("aten.gelu.default", {"self": X, "approximate": "sigmoid"}, "must be 'none' or 'tanh'"),
        ("aten._to_copy.default", {"self": X, "layout": "sparse_coo"}, "only strided tensors"),
        ("aten.linalg_matrix_norm.default", {"self": X, "ord": 2}, "singular values"),
    ],
)
def test_what_has_no_meaning_here_is_refused_by_name(kind, arguments, reason):
    with pytest.raises(rk.UnsupportedError, match=f"(?s){kind}.*{reason}"):
        run(kind, **arguments)


@pytest.mark.parametrize("kind", ["aten.index_select.default", "aten.gather.default"])
def test_a_negative_index_is_an_error_where_pytorch_takes_none(kind):
    with pytest.raises(rk.ExecutionError, match="out of range"):
        run(kind, self=X[0], dim=0, index=np.int64([0, -1]))


def test_the_gradient_of_the_fused_rms_norm_is_its_slope():
    x, weight, grad = np.random.default_rng(0).standard_normal((3, 2, 4))
    given = {"input": x, "weight": weight[0]}

    def forward(**changed):
        return run("aten._fused_rms_norm.default", results=2, normalized_shape=[4], eps=0.1, **given | changed)

    saved = {"grad_out": grad, "rstd": forward()[1], "normalized_shape": [4]}
    gradients = run("aten._fused_rms_norm_backward.default", results=2, **given, **saved)
    for (name, value), gradient in zip(given.items(), gradients, strict=True):
        step = 1e-6 * np.cos(value)
        change = forward(**{name: value + step})[0] - forward(**{name: value - step})[0]
        assert (change * grad).sum() / 2 == pytest.approx((gradient * step).sum(), rel=1e-6)


def test_the_attention_kernels_of_the_gpu_give_what_the_plain_op_does():
    query, key, value = np.random.default_rng(0).standard_normal((3, 2, 2, 4, 8)).astype("float32")
    given = {"query": query, "key": key, "value": value, "is_causal": True}
    plain, totals = run("aten._scaled_dot_product_flash_attention_for_cpu.default", results=2, **given)
    more = {"grad_out": query, "out": plain, "logsumexp": totals, "dropout_p": 0.0, "results": 3}
    gradients = run("aten._scaled_dot_product_flash_attention_for_cpu_backward.default", **given, **more)
    assert run("aten._scaled_dot_product_flash_attention.default", **given).tolist() == plain.tolist()
    found = run("aten._scaled_dot_product_flash_attention_backward.default", **given, **more)
    np.testing.assert_allclose(found, gradients, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "arguments", "cause", "masks"),
    [
        ("aten.add.Tensor", {"self": np.int8([100, 1]), "other": 100}, "integer overflow", [[True, False]]),
        ("aten.remainder.Tensor", {"self": np.int32([1, 1]), "other": np.int32([2, 0])}, "by zero", [[False, True]]),
        ("aten._to_copy.default", {"self": np.float32([1, 1e10]), "dtype": int32}, "cannot hold", [[False, True]]),
        (
            "aten.cumprod.default",
            {"self": np.float32([1e-30, 1e-30, np.inf]), "dim": 0},
            "vanishes",
            [[False, False, True]],
        ),
        (
            "aten.prod.dim_int",
            {"self": np.float32([[1e30, 1e30, 0], [1e30, 1e30, 1]]), "dim": 1},
            "overflows",
            [[True, False]],
        ),
        (
            "aten.topk.default",
            {"self": np.float32([1, 3, 1]), "k": 2, "results": 2},
            "equal elements",
            [[False, False], [False, True]],
        ),
        (
            "aten.index_put_.default",
            {"self": X[0], "indices": [np.int64([0, 0, 1, 1])], "values": np.float32([7, 8, 9, 9])},
            "two updates",
            [[True, False, False]],
        ),
    ],
)
def test_what_pytorch_leaves_open_is_marked(kind, arguments, cause, masks):
    found = undefined_in(kind, **arguments)
    assert found.message.startswith("undefined in PyTorch") and cause in found.cause
    assert [mask.tolist() for mask in found.masks] == masks


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("aten.add.Tensor", {"self": np.uint8([200]), "other": 100}),
        ("aten.amax.default", {"self": np.float32([1, np.nan])}),
        ("aten.argmax.default", {"self": np.float32([1, 1])}),
        ("aten.sort.stable", {"self": np.float32([1, 1]), "stable": True, "results": 2}),
    ],
)
def test_what_pytorch_defines_is_not(kind, arguments):
    assert undefined_in(kind, **arguments) is None


def test_dropout_is_random_only_in_training():
    cases = itertools.product([0.0, 0.5], [False, True])
    ops = [example_of("aten.dropout.default", input=X, p=p, train=train).program.ops[0] for p, train in cases]
    assert list(map(draws_random_numbers, ops)) == [False, False, False, True]


def test_dropout_and_random_numbers_have_their_distributions():
    kept = run("aten.dropout.default", input=np.ones(40_000, "float32"), p=0.25, train=True)
    assert np.unique(kept).tolist() == [0, np.float32(4 / 3)] and abs(kept.mean() - 1) < 0.02
    drawn = run("aten.normal.float_float", mean=3.0, std=2.0, size=[40_000], dtype=float32)
    assert abs(drawn.mean() - 3) < 0.05 and abs(drawn.std() - 2) < 0.05
    classes = run("aten.multinomial.default", self=np.float32([1, 0, 3]), num_samples=8000, replacement=True)
    np.testing.assert_allclose(np.bincount(classes) / 8000, [0.25, 0, 0.75], atol=0.02)


@pytest.mark.parametrize(
    ("old", "new", "target", "expected"),
    [
        ((2, 8, 12), (1, 3, 12), (2, 8, 3, 4), [1, 3, 3, 4]),
        ((2, 8, 12), (2, 8, 2), (2, 8, -1, 4), [2, 8, 1, 2]),
        ((2, 8, 12), (2, 4, 6), (16, 12), [8, 6]),
        ((6,), (3,), (1, 6, 1), [1, 3, 1]),
        ((4, 6), (4,), (2, 12), [1, 4]),
    ],
)
def test_a_view_follows_its_operand_when_that_shrinks(old, new, target, expected):
    assert refitted_shape(old, new, target) == expected
    (op,) = example_of("aten.view.default", self=np.zeros(old), size=list(target)).program.ops
    assert list(traits_of(op).fitted_to_operands(op, [np.zeros(new)]).attributes["size"]) == expected
