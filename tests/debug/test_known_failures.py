"""The reduced bundles in fixtures/ that outside runtimes fail."""

import platform

import onnxruntime
import pytest

import reprokit as rk
from tests.support import FIXTURES

KNOWN_FAILURES = FIXTURES / "known-failures"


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
