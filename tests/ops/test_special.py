"""The special functions against Python's own, and against values that are known exactly."""

import math

import numpy as np
import pytest

from reprokit import loops
from reprokit.loops.evaluator import evaluate
from reprokit.ops import special


def at(function, points):
    return evaluate([loops.elementwise(function, loops.Constant(np.asarray(points, np.float64)))], {})[0]


@pytest.mark.parametrize(
    ("ours", "pythons", "atol"), [(special.erfc, math.erfc, 0), (special.lgamma, math.lgamma, 3e-14)]
)
def test_it_agrees_with_python(ours, pythons, atol):
    points = np.random.default_rng(0).uniform(-26, 26, 2000)
    np.testing.assert_allclose(at(ours, points), list(map(pythons, points)), rtol=2e-13, atol=atol)


def test_erfinv_undoes_erf():
    points = np.random.default_rng(0).uniform(-2, 2, 2000) * np.logspace(-20, 0, 2000)
    np.testing.assert_allclose(at(special.erfinv, list(map(math.erf, points))), points, rtol=1e-13)
    np.testing.assert_array_equal(at(special.erfinv, [-1, 1, 1.5]), [-np.inf, np.inf, np.nan])


def test_digamma_has_its_known_values():
    half = -np.euler_gamma - 2 * math.log(2)
    expected = [-np.euler_gamma, half, half + 2, math.log(1e20), -np.inf, np.nan]
    np.testing.assert_allclose(at(special.digamma, [1, 0.5, -0.5, 1e20, 0, -3]), expected, atol=1e-14, rtol=1e-15)
