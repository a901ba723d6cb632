import numpy as np
import pytest

import reprokit as rk
from tests.support import assert_same_bits, call, normal


@rk.trace(rk.tensor_type("float32", [1, "S", 768]))
def looping(x):
    _, x = rk.while_loop(lambda i, x: (np.sum(x) > 0) & (i < 1), lambda i, x: (i + 1, np.exp(x) - x), (0, x))
    return np.exp(x)


@pytest.mark.parametrize("length", [0, 1, 7, 130])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_while_loop_gives_one_result_everywhere(backend, length, sign):
    x = sign * np.random.default_rng(0).random((1, length, 768), np.float32)
    got = rk.run(rk.load_msgpack(rk.save_msgpack(looping)), {"x": x}, backend)
    np.testing.assert_allclose(got["out0"], np.exp(np.exp(x) - x if sign > 0 else x), rtol=1e-6)
    for threads in (1, 2, 3):
        assert_same_bits(got, rk.run(looping, {"x": x}, threads=threads))


FUNCTIONS = [
    lambda x, n: (x + n, n / 2, n // 2, n * 1.5, x > n, np.float16(2) * x, -n % 3, np.sqrt(abs(n)), (x > 0) + (n > 1)),
    lambda x, n: (
        x.sum(),
        x.mean(0),
        n.mean(),
        (x > 0).sum(1, keepdims=True),
        n.prod(-1),
        x.std(1),
        np.any(n > 2, 0),
        x.argmax(),
        np.min(x, (0, 1)),
    ),
    lambda x, n: (
        x.T @ x,
        np.einsum("ij,kj", x, x),
        np.dot(x, x[0]),
        np.outer(x[0], n[1]),
        x.reshape(x.shape[1], -1),
        x.ravel()[::-3],
    ),
    lambda x, n: (
        x[1],
        x[-1, 1:],
        x[..., None, ::2],
        x[n[0] % 2],
        x[:, n[:, 0]],
        np.take_along_axis(x, n[:1], 1),
        np.flip(x),
        np.moveaxis(x[None], 0, 2),
    ),
    lambda x, n: (
        np.concatenate([x, n]),
        np.stack([x, x], -1),
        np.pad(x, ((1, 2), (3, 0)), "reflect"),
        np.pad(n, 1, constant_values=7),
        np.broadcast_to(x, (2, *x.shape)),
    ),
    lambda x, n: (
        np.where(n, x, 1),
        x.clip(-1, 0.5),
        np.sort(x),
        np.cumsum(n, 1),
        np.zeros_like(x),
        x / x.shape[0],
        np.isfinite(x),
        x.astype(np.int32),
        np.logical_not(n),
    ),
    lambda x, n: (
        *(x.std(1, ddof=1), np.linalg.norm(x, axis=0), np.round(x, 2), np.logaddexp(x, x[0]), np.dot(x, 2)),
        *(np.nan_to_num(np.where(n > 1, np.inf, x)), np.count_nonzero(n, 0), np.diff(x, 2), np.add.reduce(x)),
        *(np.hstack([x, n]), np.vstack([x, x[0]]), *np.split(x, 2, 1), np.concatenate([x, n], None), np.sort(x, None)),
        *(np.tile(x, (2, 1, 3)), x.repeat(2, 0), np.roll(x, -5), np.roll(x, 1, 0), np.tril(x, -1), np.triu(n), x.mT),
        *(x[: x.shape[0] // 2], x[:, n[0, 0] - 3 :: 2], x[n[0, 0] + 7 :], x * x.shape[0] ** -0.5, *divmod(n, 3)),
    ),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_traced_function_gives_what_numpy_gives(function):
    program = rk.trace(rk.tensor_type("float32", ["N", 4]), rk.tensor_type("int32", ["N", 4]))(function)
    rk.verify(program)
    for rows in (2, 5):
        x, n = normal(rows, 4), np.random.default_rng(1).integers(0, 4, (rows, 4), np.int32)
        for got, expected in zip(rk.run(program, {"x": x, "n": n}).values(), function(x, n), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        *FUNCTIONS[1:],
        lambda x, n: rk.cond(
            x.sum() > 0, lambda: rk.while_loop(lambda y: y.sum() < 99, lambda y: abs(y) * 2, x), lambda: -x
        ),
    ],
)
def test_a_traced_program_exports_to_onnx_runtime(function):
    program = rk.trace(rk.tensor_type("float32", ["N", 4]), rk.tensor_type("int32", ["N", 4]))(function)
    inputs = {"x": normal(5, 4, seed=3), "n": np.random.default_rng(1).integers(0, 4, (5, 4), np.int32)}
    for theirs, ours in zip(
        rk.run(program, inputs, "onnxruntime").values(), rk.run(program, inputs).values(), strict=True
    ):
        np.testing.assert_allclose(theirs, ours, rtol=1e-5, atol=1e-6, strict=True)


def test_an_op_that_onnx_lacks_is_named(tmp_path):
    doubled = rk.loop_op("test.doubled", override=True)(lambda x: x * 2)
    with pytest.raises(rk.UnsupportedError, match=r"test\.doubled"):
        rk.save(rk.trace(normal(2))(lambda x: doubled(x)), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_control_flow_with_changing_shapes_swaps_and_branches_that_would_fail(backend):
    def function(x, n):
        grown = rk.while_loop(lambda y: y.shape[0] < n, lambda y: np.concatenate([y, y[-1:] * 2]), x)
        _, a, b = rk.while_loop(lambda i, a, b: i < n, lambda i, a, b: (i + 1, b, a[::-1] + b), (0, x, x))
        total = rk.while_loop(lambda t: t < 10, lambda t: t + x[0], 0.0)
        return grown, a, b, total, rk.cond(n > 2, lambda: x[:1], lambda: x), rk.cond(n < 2, lambda: x[n], lambda: x[0])

    x, n = np.float32([1.5, 2]), np.int64(5)
    for got, expected in zip(call(function, x, n, backend=backend), function(x, n), strict=True):
        assert_same_bits(got, expected)


def test_a_failing_check_ends_an_otherwise_endless_loop(backend):
    with pytest.raises(rk.ExecutionError, match="out of range"):
        call(lambda x: rk.while_loop(lambda i: x[i] >= 0, lambda i: i + 1, 0), np.ones(4), backend=backend)


def test_types_come_from_annotations_and_names_from_a_dictionary():
    @rk.trace
    def program(x: rk.tensor_type("float32", ["N"]), scale=2):
        return {"doubled": x * scale}

    assert (program.inputs, program.outputs) == (
        {"x": rk.tensor_type("float32", ["N"])},
        {"doubled": rk.tensor_type("float32", ["N"])},
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reprokit.cond"),
        (lambda x: x @ x, "cannot be contracted"),
        (np.linalg.inv, "numpy.linalg.inv cannot be traced"),
        (lambda x: x[x > 0], "numpy.where"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(rk.ReprokitError, match=message):
        call(function, normal(2, 3))
