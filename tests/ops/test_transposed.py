"""A transposed convolution by phases must give the bits of the one that multiplies every inserted zero."""

import numpy as np
import pytest
from onnx import helper

import reprokit as rk
from reprokit.backends import own_backend
from reprokit.dialects.onnx.reader import from_model
from reprokit.ops import contraction
from reprokit.plan.executable import Executable
from tests.support import assert_same_bits, model_of


def drawn_case(seed):
    random = np.random.default_rng(seed)
    rank, groups = random.integers(1, 3, 2)
    kernel, strides = random.integers(1, 6, rank), random.integers(2, 5, rank)
    x = random.standard_normal((2, groups * random.choice([5, 24, 70, 130]), *random.integers(3, 6, rank)), np.float32)
    weights = random.standard_normal((x.shape[1], 9, *kernel), np.float32)
    # Every product of the second image underflows, so its sums are zeros of either sign. Most of filter 0's are -0.0.
    x[1], x[0, 0, 0] = 1e-44, np.inf
    weights[:, 0], weights[:, 1] = -abs(weights[:, 0]), np.where(random.random(weights[:, 1].shape) < 0.02, 1, -1)
    attributes = {
        "strides": strides.tolist(),
        "dilations": random.integers(1, 3, rank).tolist(),
        "pads": random.integers(0, 3, 2 * rank).tolist(),
        "output_padding": random.integers(0, 2, rank).tolist(),
    }
    node = helper.make_node("ConvTranspose", ["x", "w"], ["y"], group=int(groups), **attributes)
    return from_model(model_of([node], {"x": x}, ["y"], initializers={"w": weights / 100})), {"x": x}


def compare_with_every_zero(seed, backend, monkeypatch):
    """Returns whether the phases were used, and the result."""
    (program, feed), results, by_phases = drawn_case(seed), [], contraction.by_phases
    monkeypatch.setattr(contraction, "_LEAST_WORK_FOR_PHASES", np.inf)
    want = rk.run(program, feed, "reference")
    monkeypatch.setattr(contraction, "_LEAST_WORK_FOR_PHASES", 0)
    monkeypatch.setattr(contraction, "by_phases", lambda *parts: results.append(by_phases(*parts)) or results[0])
    assert_same_bits(Executable(program, own_backend(backend))(feed), want)
    return results[0] is not None, want["y"]


@pytest.mark.parametrize("seed", range(4))
def test_no_bit_shows_that_zeros_are_skipped(seed, backend, monkeypatch):
    assert compare_with_every_zero(seed, backend, monkeypatch)[0]
