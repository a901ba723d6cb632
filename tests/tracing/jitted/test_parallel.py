"""Which loops run in parallel, and that no bit depends on it."""

import logging
import re

import numpy as np
import pytest

from benchmarks.numba_kernels import EXAMPLES
from tools.jitted_forms import by_us, jitted

VALUES = np.random.default_rng(0).standard_normal(300_000)


def parallel_extents(caplog, function, arguments):
    """Those of each kernel of explicit loops."""
    with caplog.at_level(logging.DEBUG - 1, "reprokit"):
        by_us(function, arguments, "cpu")
    return re.findall(r"= sequential(\[[\d, ]*\])", caplog.text)


def test_a_reduction_over_a_prange_has_the_order_that_the_docs_give(backend, caplog):
    x = VALUES[:5000]
    function, arguments = jitted("t = 0.5\nfor i in prange(x.size):\n    t += x[i]\nreturn t", {"x": x}, parallel=True)
    expected = np.cumsum([0.5, *(np.cumsum(run)[-1] for run in x.reshape(-1, 5))])[-1]
    assert expected != np.cumsum([0.5, *x])[-1]
    assert by_us(function, arguments, backend) == [expected]
    assert "[1000]" in parallel_extents(caplog, function, arguments)


def test_a_prange_whose_rounds_depend_on_each_other_runs_in_order():
    body = "out = x.copy()\nfor i in prange(1, x.size):\n    out[i] += out[i - 1]\nreturn out"
    (ours,) = by_us(*jitted(body, {"x": VALUES}, parallel=True), "cpu", threads=2)
    assert np.array_equal(ours, np.cumsum(VALUES))


@pytest.mark.parametrize("name", ["argmin", "soft_threshold"])
def test_independent_rounds_are_parallel_axes(name, caplog):
    arguments = [VALUES.reshape(600, 500), *[0.5] * (name == "soft_threshold")]
    assert any(own.startswith("[600") for own in parallel_extents(caplog, EXAMPLES[name].function, arguments))


@pytest.mark.parametrize("backend", ["cpu", "cuda-emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_stencil_inside_a_time_loop_is_launched_in_each_step(backend):
    grid, function = VALUES[:40_000].reshape(200, 200), EXAMPLES["heat"].function
    assert np.array_equal(by_us(function, [grid, 3], backend, threads=2)[0], function(grid, 3))


@pytest.mark.parametrize("body", ["out[i] = -x[i]", "out[i] -= x[i]"])
def test_an_output_that_loops_fill_in_place_has_canonical_nans(body, backend):
    x = np.where(np.arange(5000) % 1500 == 499, np.uint64(0x7FF8_0000_0000_0123).view(np.float64), VALUES[:5000])
    (ours,) = by_us(*jitted(f"out = np.zeros(5000)\nfor i in range(5000):\n    {body}\nreturn out", {"x": x}), backend)
    assert ours.tobytes() == np.where(np.isnan(x), np.nan, -x).tobytes()
