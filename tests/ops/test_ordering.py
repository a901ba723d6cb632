"""Sorts, selections and scans against NumPy, at sizes on both sides of each change of algorithm."""

import numpy as np
import pytest

import reprokit as rk
from tests.support import assert_same_bits, call, node_program, normal


def with_ties(shape, dtype):
    random = np.random.default_rng(shape)
    if dtype == "float32":
        return random.choice(np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, *normal(40)]), shape)
    limits = np.iinfo(dtype)
    return random.choice(np.array([limits.min, limits.max, *random.integers(limits.max, size=40)], dtype), shape)


def descending_order(x):
    """Stable, with NaN first."""
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 1), "int8"), ((3, 70), "int64"), ((17, 131), "float32"), ((1, 577), "int64"), ((3, 300), "uint8")],
)
def test_a_sort_is_stable(shape, dtype, backend):
    x = with_ties(shape, dtype)
    np.testing.assert_array_equal(call(np.argsort, x, backend=backend), np.argsort(x, kind="stable"))


@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [((9, 50), 3, "float32"), ((2, 1031), 5, "int32"), ((1, 9001), 11, "float32"), ((2, 300), 2, "int64")],
)
def test_top_k_is_the_start_of_the_stable_order(shape, count, dtype, backend):
    x = with_ties(shape, dtype)
    # All of the last row ties with the padding of the last block.
    x[1:2] = -np.inf if dtype == "float32" else np.iinfo(dtype).min
    _, positions = rk.run(*node_program("TopK", x, np.int64([count]), outputs=2), backend).values()
    np.testing.assert_array_equal(positions, descending_order(x)[:, :count])


@pytest.mark.parametrize(("shape", "share"), [((1,), 1), ((5, 3), 0), ((3, 431), 0.6), ((2000,), 0.002)])
def test_non_zero_lists_every_position(shape, share, backend):
    x = np.random.default_rng(0).random(shape) < share
    np.testing.assert_array_equal(rk.run(*node_program("NonZero", x), backend)["y0"], np.nonzero(x))


def test_unique_gives_what_numpy_gives(backend):
    x = np.random.default_rng(0).integers(-70, 70, 600)
    results = rk.run(*node_program("Unique", x, outputs=4), backend).values()
    for got, want in zip(results, np.unique(x, True, True, True), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(("shape", "axis"), [((2, 1030, 5), 1), ((7, 70), 0), ((3, 1), 1)])
def test_a_scan_runs_along_any_axis(shape, axis, backend):
    x = np.random.default_rng(0).integers(-99, 99, shape)
    np.testing.assert_array_equal(call(lambda x: x.cumsum(axis), x, backend=backend), x.cumsum(axis))


@pytest.mark.parametrize(("limit", "least"), [(7, 0.3), (1000, 0.9), (0, 0.0), (5, 2.0)])
def test_suppression_chooses_what_onnx_runtime_chooses(limit, least, backend):
    random = np.random.default_rng(limit)
    boxes, scores = random.random((2, 70, 4), np.float32), random.random((2, 3, 70), np.float32).round(1)
    scores[1, 0] = 0
    case = node_program("NonMaxSuppression", boxes, scores, np.int64([limit]), np.float32([0.2]), np.float32([least]))
    assert_same_bits(rk.run(*case, backend), rk.run(*case, "onnxruntime"))
