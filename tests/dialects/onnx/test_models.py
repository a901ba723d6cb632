"""Whole models from real exporters."""

import numpy as np
import onnx
import onnx.backend.test
import pytest

import reprokit as rk
from reprokit.judging.comparison import compare_outputs
from tests.support import EMULATED, FIXTURES, ONNX_MODELS, assert_same_bits, feeds_in


@pytest.mark.parametrize("name", ONNX_MODELS)
def test_a_model_matches_its_framework_with_the_same_bits_everywhere(name, tmp_path):
    program = rk.load(FIXTURES / "onnx" / name / "model.onnx")
    for suffix in (".json", ".msgpack", ".py", ".onnx"):
        rk.save(program, tmp_path / f"model{suffix}")
        rk.assert_structural_equal(rk.load(tmp_path / f"model{suffix}"), program)
    onnx.checker.check_model(tmp_path / "model.onnx")
    for inputs, expected in feeds_in(FIXTURES / "onnx" / name):
        ours = rk.run(program, inputs, threads=1)
        for got, want in zip(ours.values(), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
        for other in ("cpu", "reference", *EMULATED):
            assert_same_bits(rk.run(program, inputs, other, threads=3), ours)
        assert compare_outputs(rk.run(program, inputs, "onnxruntime"), ours, rk.Policy()) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", ONNX_MODELS)
def test_a_model_gives_the_same_bits_on_a_gpu(name):
    program = rk.load(FIXTURES / "onnx" / name / "model.onnx")
    for inputs, _ in feeds_in(FIXTURES / "onnx" / name):
        assert_same_bits(rk.run(program, inputs, "cuda"), rk.run(program, inputs))
