"""The reduced bundles in fixtures/ that outside runtimes fail."""

import platform
from importlib.metadata import version

import onnxruntime
import pytest

import reprokit as rk
from tests.debug.programs import recorded
from tests.support import FIXTURES, arrays_in

KNOWN_FAILURES = FIXTURES / "known-failures"
OPENVINO_FAILURES = FIXTURES / "known-failures-openvino"


def test_the_known_failures_of_onnx_runtime_are_small_and_hold_on_our_side():
    paths = sorted(KNOWN_FAILURES.glob("*.repro.zip"))
    assert {"ReduceMax-drops-nan", "Div-overflow-kills-the-process"} <= {path.name.split(".")[0] for path in paths}
    assert all(sum(op.kind != "core.constant" for op in rk.load(path).walk()) <= 2 for path in paths)
    assert rk.replay(KNOWN_FAILURES, "reference").counts == {"passed": len(paths)}


@pytest.mark.skipif(
    not onnxruntime.__version__.startswith("1.32.") or platform.machine() != "x86_64",
    reason="they are failures of ONNX Runtime 1.32 on x86-64",
)
@pytest.mark.parametrize("path", sorted(KNOWN_FAILURES.glob("*.repro.zip")), ids=lambda path: path.name.split(".")[0])
def test_onnx_runtime_still_has_each_known_failure(path):
    assert rk.replay(path, "onnxruntime").counts == {"known-failure": 1}


def test_pytorch_and_the_unfused_model_side_with_us_on_the_fault_in_the_readme(tmp_path):
    folder, path = FIXTURES / "pooling", tmp_path / "a.repro.zip"
    rk.record(folder / "model.onnx", folder / "inputs.npz", path, expect=folder / "expected.npz", backend="reference")
    assert rk.replay(path, ["reference", "onnxruntime,optimization=none"]).counts == {"passed": 2}


def test_the_known_failures_of_openvino_hold_on_our_side_and_on_onnx_runtime():
    assert rk.replay(OPENVINO_FAILURES, ["reference", "onnxruntime"]).counts == {"passed": 6}


@pytest.fixture
def openvino_2026_5():
    """The version comes from the package's metadata, since importing OpenVINO reports usage."""
    if not version("openvino").startswith("2026.5.") or platform.machine() != "x86_64":
        pytest.skip("they are failures of OpenVINO 2026.5 on x86-64")


@pytest.mark.outside_runtime
def test_openvino_still_has_each_known_failure(openvino_2026_5):
    assert rk.replay(OPENVINO_FAILURES, "openvino").counts == {"known-failure": 3}


@pytest.mark.outside_runtime
@pytest.mark.parametrize(
    ("case", "kinds"),
    [("sub_inside_if_1", "Split If Sub Sub"), ("sub_inside_if_2", "Where If Sub Sub"), ("topk_ties", "TopK")],
)
def test_each_fault_of_openvino_is_reduced_to_its_ops_and_a_few_elements(case, kinds, openvino_2026_5):
    folder = FIXTURES / "openvino" / case
    reduction = rk.reduce(recorded(rk.load(folder / "model.onnx"), arrays_in(folder / "inputs.npz")), "openvino")
    ops = [op.kind.removeprefix("onnx.") for op in reduction.bundle.program.walk() if op.kind != "core.constant"]
    assert ops == kinds.split() and reduction.elements[1] < 10
