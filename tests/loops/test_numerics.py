"""The contract of docs/numerics.md, against statements of it that share no code with the product."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import reprokit as rk
from reprokit.dialects.onnx.nodes import ELEMENT_CODES
from reprokit.loops.conversions import LAYOUTS
from reprokit.loops.exact_fma import fma
from reprokit.tracing.array import emit
from tests.support import EMULATED, assert_same_bits, call, node_program, normal, run_node
from tools import accuracy

NAN, INF = np.nan, np.inf
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
SPECIALS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 2.5, INF, -INF, NAN, 1e-40, -1e-40, 3e38, -3e38]


def f32(*values):
    return np.array(values, np.float32)


def canonical(array):
    return np.where(np.isnan(array), array.dtype.type(NAN), array)


def contract_sum(values):
    def chunk(part):
        lanes = list(part[:32])
        for position, value in enumerate(part[32:]):
            lanes[position % 32] += value
        for distance in (16, 8, 4, 2, 1):
            for lane, other in enumerate(lanes[distance : 2 * distance]):
                lanes[lane] += other
        return lanes[0]

    while len(values) > 1:
        values = [chunk(values[start : start + 1024]) for start in range(0, len(values), 1024)]
    return values[0] if len(values) else np.float32(0)


def exact_fma(a, b, c):
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    guess = type(a)(float(exact))
    neighbours = [np.nextafter(guess, type(a)(-INF)), guess, np.nextafter(guess, type(a)(INF))]
    return min(neighbours, key=lambda x: (abs(Fraction(float(x)) - exact), int(x.view(f"u{x.itemsize}")) % 2))


def contract_dot(left, right):
    total = None
    for start in range(0, len(left), 256):
        block = np.float32(0)
        for a, b in zip(left[start : start + 256], right[start : start + 256], strict=True):
            block = exact_fma(a, b, block)
        total = block if total is None else total + block
    return total


@pytest.mark.parametrize("count", [0, 1, 5, 31, 33, 100, 1024, 1025, 3000, 34_000])
def test_sums_follow_the_stated_order_along_rows_and_columns(backend, count):
    x = normal(9, count)
    expected = np.array([contract_sum(list(row)) for row in x])
    for got in call(lambda a, b: (a.sum(1), b.sum(0)), x, x.T.copy(), backend=backend):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("depth", [3, 256, 257, 600])
def test_matmul_follows_the_stated_order_whatever_its_batch(backend, depth):
    a, b = normal(37, depth), normal(depth, 70, seed=1)
    whole = call(np.matmul, a, b, backend=backend)
    assert_same_bits(whole[[0, 36], [0, 69]], np.array([contract_dot(a[0], b[:, 0]), contract_dot(a[36], b[:, 69])]))
    assert_same_bits(call(np.matmul, a[20], b, backend=backend), whole[20])
    assert_same_bits(call(np.matmul, a, b[:, 5], backend=backend), whole[:, 5])


def test_a_row_of_a_model_does_not_depend_on_its_batch(backend):
    weights, x = normal(40, 1100), normal(35, 40, seed=1)
    run = rk.compile(rk.trace(rk.tensor_type("float32", ["N", 40]))(lambda x: rk.log_softmax(x @ weights)), backend)
    assert_same_bits(run({"x": x[17:18]})["out0"][0], run({"x": x})["out0"][17])


def test_tile_padding_does_not_turn_a_negative_zero(backend):
    a, b = np.full((9, 35), -1e-30, np.float32), np.full((35, 9), 1e-30, np.float32)
    assert_same_bits(call(np.matmul, a, b, backend=backend), np.full((9, 9), -0.0, np.float32))
    assert_same_bits(call(np.sum, np.full(1030, -0.0, np.float32), backend=backend), np.float32(-0.0))


def test_fma_rounds_once_and_nothing_else_is_fused(backend):
    a, c = f32(1 + 2**-12), f32(2**-60)
    assert call(lambda a, c: emit("fma", a, a, c), a, c, backend=backend)[0] == np.float32(1 + 2**-11 + 2**-23)
    x, y, z = (normal(500, seed=seed) for seed in range(3))
    assert_same_bits(call(lambda x, y, z: x * y + z / 3, x, y, z, backend=backend), x * y + z / np.float32(3))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_reference_fma_is_exact_near_cancellation_and_underflow(dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    a, b = (
        (
            random.standard_normal(1500) * 2.0 ** random.choice([0, 0, info.minexp // 2, info.minexp // 2 - 10], 1500)
        ).astype(dtype)
        for _ in range(2)
    )
    c = np.where(
        random.random(1500) < 0.5,
        -a * b,
        random.standard_normal(1500) * 2.0 ** random.integers(info.minexp - 20, 9, 1500),
    ).astype(dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(fma(a, b, c), list(map(exact_fma, a, b, c)))


def test_the_cases_that_other_tools_get_wrong(backend):
    def run(*arguments, **options):
        return run_node(*arguments, backend=backend, **options).tolist()

    low, high = -(2**31), 2**31 - 1
    assert [run("ArgMax", x, keepdims=0) for x in (f32(1, 3, 1, 3, 1), f32(1, NAN, 2), f32(-0.0, 0.0))] == [1, 1, 0]
    assert all(math.isnan(run("ReduceMax", x, keepdims=0)) for x in (f32(1, NAN, 2), f32(NAN, 1, 2)))
    assert math.isnan(run("Clip", np.float32(NAN), np.float32(0), np.float32(1)))
    assert run("Cast", f32(NAN, INF, -INF, 3e9, -1.9), to=6) == [0, high, low, high, -1]
    assert (run("Div", np.int32(low), np.int32(-1)), run("Mod", np.int64(1), np.int64(0))) == (low, 0)
    window = {"kernel_shape": [7], "strides": [3], "pads": [0, 3], "ceil_mode": 1, "count_include_pad": 1}
    assert run("AveragePool", f32(*range(1, 10)).reshape(1, 1, 9), **window) == [[f32(4, 39 / 7, 4).tolist()]]
    assert run("Gemm", f32(2).reshape(1, 1), f32(3).reshape(1, 1), f32(NAN), beta=0.0) == [[6]]
    assert run("LogSoftmax", f32(0, -40))[0] == pytest.approx(-math.exp(-40), rel=1e-6, abs=0)


def test_extremes_order_the_zeros_and_sorts_put_nan_last(backend):
    zeros, x = f32(-0.0, 0.0), f32(2, NAN, -0.0, 0.0, -INF, 2, -0.0)
    got = call(
        lambda z, x: (z.max(), z[::-1].min(), np.maximum(z, z[::-1]), np.minimum(z, z[::-1]), np.argsort(x)),
        zeros,
        x,
        backend=backend,
    )
    for result, expected in zip(
        got, (np.float32(0), np.float32(-0.0), f32(0, 0), f32(-0.0, -0.0), np.argsort(x, stable=True)), strict=True
    ):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("name", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_nans_are_canonical_in_outputs_and_before_a_bitcast(backend, name):
    dtype = rk.DType(name)
    bits = np.dtype(f"u{dtype.itemsize}")
    nan = {
        "float64": 0x7FF8 << 48,
        "float32": 0x7FC00000,
        "float16": 0x7E00,
        "bfloat16": 0x7FC0,
        "float8_e4m3fn": 0x7F,
        "float8_e5m2": 0x7E,
    }[name]
    x = np.array([np.iinfo(bits).max, 1], bits).view(dtype.numpy)
    passed, seen = call(lambda x: (x, emit("bitcast", x, dtype=rk.DType(bits.name))), x, backend=backend)
    assert passed.view(bits).tolist() == seen.tolist() == [nan, 1]
    assert call(lambda x: np.copysign(np.float32(1), x), -f32(NAN), backend=backend)[0] == 1


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic_wraps_and_never_traps(backend, dtype):
    info = np.iinfo(dtype)
    values = [v for v in (info.min, -7, -1, 0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, info.max) if v >= info.min]
    a, b = (np.array(side, dtype) for side in zip(*((x, y) for x in values for y in values), strict=True))

    def truncated(x, y):
        return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)

    rules = [
        (lambda x, y: x * y - x + y, lambda x, y: x * y - x + y),
        (lambda x, y: x // y, lambda x, y: y and x // y),
        (lambda x, y: x % y, lambda x, y: y and x % y),
        (lambda x, y: emit("truncate_divide", x, y), lambda x, y: y and truncated(x, y)),
        (np.fmod, lambda x, y: y and x - y * truncated(x, y)),
        (lambda x, y: x << y, lambda x, y: x << y if 0 <= y < info.bits else 0),
        (lambda x, y: x >> y, lambda x, y: x >> (y if 0 <= y < info.bits else 64)),
        (lambda x, y: x**y, lambda x, y: pow(x, y, 2**64) if y >= 0 else x ** (y % 2) * (abs(x) == 1)),
        (
            lambda x, y: np.maximum(abs(x), -y),
            lambda x, y: max((v - info.min) % 2**info.bits + info.min for v in (abs(x), -y)),
        ),
    ]
    for got, (_, rule) in zip(
        call(lambda x, y: [pair[0](x, y) for pair in rules], a, b, backend=backend), rules, strict=True
    ):
        assert got.tolist() == [
            (rule(x, y) - info.min) % 2**info.bits + info.min for x, y in zip(a.tolist(), b.tolist(), strict=True)
        ]


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_float_to_integer_truncates_and_saturates(backend, source):
    targets = [dtype for dtype in rk.types.DTYPES.values() if dtype.is_integer and dtype.name != "index"]
    x = np.array(
        SPECIALS
        + [
            sign * (2.0**n - half)
            for n in (1, 3, 7, 8, 15, 16, 31, 32, 63, 64)
            for sign in (1, -1)
            for half in (0, 0.5)
        ],
        source,
    )
    for dtype, got in zip(targets, call(lambda x: [x.astype(t) for t in targets], x, backend=backend), strict=True):
        low, high = dtype.limits
        assert got.tolist() == [
            0 if math.isnan(v) else low if v <= low else high if v >= high else int(v) for v in x.tolist()
        ]


def every_value(dtype):
    return np.arange(1 << dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)


@pytest.mark.parametrize("name", [*LAYOUTS, "float8_e8m0fnu"])
def test_widening_agrees_with_ml_dtypes_on_every_value(backend, name):
    x = every_value(rk.DType(name))
    with np.errstate(invalid="ignore"):
        assert_same_bits(call(lambda x: x.astype("float32"), x, backend=backend), canonical(x.astype(np.float32)))


@pytest.mark.parametrize("name", LAYOUTS)
def test_narrowing_rounds_once_at_and_around_every_tie(backend, name):
    dtype = rk.DType(name)
    with np.errstate(all="ignore"):
        exact = np.unique(every_value(dtype).astype(np.float64))
        exact = exact[np.isfinite(exact)]
        ties = (exact[1:] + exact[:-1]) / 2
        x = np.concatenate([exact, ties, f32(0, -0.0, 1e-45)]).astype(np.float32)
        assert_same_bits(call(lambda x: x.astype(dtype), x, backend=backend), x.astype(dtype.numpy))
        # Through float32, each of these would land on the tie and go to the even side.
        beside = np.concatenate([np.nextafter(ties, -INF), np.nextafter(ties, INF)])
        got = call(lambda x: x.astype(dtype), beside, backend=backend).astype(np.float64)
    np.testing.assert_array_equal(got, np.concatenate([exact[:-1], exact[1:]]))


def test_large_values_saturate_as_the_op_says_and_integers_round_once(backend):
    e4m3, e5m2 = (ELEMENT_CODES[rk.DType(f"float8_{name}")] for name in ("e4m3fn", "e5m2"))
    got = [
        run_node("Cast", f32(1e9, -INF), to=to, saturate=flag, backend=backend).astype(float)
        for to in (e4m3, e5m2)
        for flag in (1, 0)
    ]
    np.testing.assert_array_equal(got, [[448, -448], [NAN, NAN], [57344, -57344], [INF, -INF]])
    just_above_a_tie = np.array([2**62 + 2**54 + 1, -(2**62) - 2**54 - 1])
    assert call(lambda x: x.astype("bfloat16"), just_above_a_tie, backend=backend).astype(float).tolist() == [
        2**62 + 2**55,
        -(2**62) - 2**55,
    ]
    assert (
        call(lambda x: x.astype("float32"), np.array([2**63 + 2**39 + 1], np.uint64), backend=backend)[0]
        == 2**63 + 2**40
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_round_after_each_op_even_when_fused(backend, dtype):
    x, y = normal(300).astype(dtype), normal(300, seed=1).astype(dtype)
    assert_same_bits(call(lambda x, y: (x * y + x) / y, x, y, backend=backend), (x * y + x) / y)
    assert_same_bits(call(np.sum, x, backend=backend), contract_sum(list(x.astype(np.float32))).astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exact_float_functions_agree_with_numpy_in_every_bit(backend, dtype):
    random = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        a, b = (
            np.concatenate([grid.ravel(), accuracy.sample(random, dtype, 1200)]).astype(dtype)
            for grid in np.meshgrid(SPECIALS, SPECIALS)
        )
        b[400:] = random.permutation(b[400:])

        def functions(a, b):
            return [
                np.fmod(a, b),
                a % b,
                a // b,
                np.sqrt(a),
                np.floor(a),
                np.ceil(a),
                np.rint(a),
                np.trunc(a),
                np.sign(a),
            ]

        for got, expected in zip(call(functions, a, b, backend=backend), functions(a, b), strict=True):
            assert_same_bits(got, canonical(expected))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", accuracy.FUNCTIONS)
def test_elementary_functions_are_within_2_ulp_with_c99_special_values_and_one_result(name, dtype):
    assert accuracy.sampled_error(name, dtype, 900, seed=1)[0] <= 2
    with np.errstate(all="ignore"):
        special = [grid.ravel().astype(dtype) for grid in np.meshgrid(*[SPECIALS] * (1 + (name in accuracy.BINARY)))]
        operands = [np.concatenate(pair) for pair in zip(special, accuracy.operands(name, dtype, 600, 2), strict=True)]
        expected = accuracy.FUNCTIONS[name][1](*(x.astype(np.float64) for x in special)).astype(dtype)
    got = accuracy.compiled(name, dtype)(*operands)
    np.testing.assert_allclose(got[: len(expected)], expected, rtol=1e-6, atol=np.finfo(dtype).smallest_subnormal)
    assert (np.signbit(got[: len(expected)]) == np.signbit(canonical(expected))).all()
    for other in ("reference", *EMULATED):
        assert_same_bits(accuracy.compiled(name, dtype, other)(*operands), got)


def test_a_constant_exponent_gives_the_bits_of_a_variable_one(backend):
    x = np.concatenate([f32(*SPECIALS), normal(200)])
    for exponent in (2, 3, 0.5, -1, 1.7):
        assert_same_bits(
            call(lambda x, e=exponent: x**e, x, backend=backend),
            call(np.power, x, np.float32(exponent), backend=backend),
        )


@pytest.mark.parametrize("fusion", [True, False])
def test_an_index_out_of_range_names_the_first_op_and_its_lowest_position(backend, fusion):
    builder = rk.Builder()
    x, i, j = (
        builder.input(name, rk.tensor_type(dtype, shape))
        for name, dtype, shape in (("x", "float32", [5]), ("i", "int64", [2, 900]), ("j", "int64", [3]))
    )
    builder.op("core.take", [x, i], label="unused")
    run = rk.compile(
        builder.finish({"y": builder.op("core.take", [x, j], label="second").results[0]}), backend, fusion=fusion
    )
    indices = np.zeros((2, 900), np.int64)
    assert run({"x": f32(*range(5)), "i": indices, "j": np.array([-1, 0, -5])})["y"].tolist() == [4, 0, 0]
    indices[1, [700, 300]] = 2**62, -6
    with pytest.raises(
        rk.ExecutionError, match=r"core.take 'unused': the index at position \[1, 300\] is out of range"
    ):
        run({"x": f32(*range(5)), "i": indices, "j": np.array([9, 0, 0])})


def test_scans_scatters_and_long_sorts_keep_their_order(backend):
    x = normal(2100)
    chunks = [np.cumsum(x[start : start + 1024]) for start in range(0, 2100, 1024)]
    expected = np.concatenate([chunks[0], chunks[0][-1] + chunks[1], (chunks[0][-1] + chunks[1][-1]) + chunks[2]])
    assert_same_bits(call(np.cumsum, x, backend=backend), expected)
    assert_same_bits(call(np.argsort, np.round(x * 3), backend=backend), np.argsort(np.round(x * 3), stable=True))
    assert run_node("ScatterElements", f32(0, 0), np.array([1, 1, 1]), f32(1, 2, 3), backend=backend).tolist() == [0, 3]


def test_random_numbers_follow_the_seed_alone(backend):
    program, _ = node_program("RandomNormal", shape=[4000])
    drawn = rk.run(program, {}, backend, seed=5)["y0"]
    assert_same_bits(drawn, rk.run(program, {}, "reference", seed=5)["y0"])
    assert (
        abs(drawn.mean()) < 0.06
        and abs(drawn.std() - 1) < 0.06
        and not np.array_equal(drawn, rk.run(program, {}, backend, seed=6)["y0"])
    )


def test_an_infinite_weight_of_a_transposed_convolution_reaches_only_its_own_outputs(backend):
    x, weights = np.ones((1, 2, 2), np.float32), np.float32([[[-np.inf, -2]], [[0, -1]]])
    assert run_node("ConvTranspose", x, weights, strides=[2], backend=backend).tolist() == [[[-np.inf, -3] * 2]]
