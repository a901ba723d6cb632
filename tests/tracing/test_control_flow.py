"""Traced loops and branches."""

import numpy as np
import pytest

import reprokit as rk
from tests.support import assert_same_bits, call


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
