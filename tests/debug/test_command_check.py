"""`reduce --check`."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from tests.debug.programs import bundle_of, node
from tests.support import model_of, normal


@pytest.mark.posix
def test_a_check_command_judges_candidates_and_a_broken_one_is_noticed(cli, tmp_path):
    rk.write_bundle(bundle_of("resnet"), tmp_path / "a.repro.zip")
    check = "test -f {}/inputs.npz || exit 125; ! grep -q '\".MaxPool' {}/model.onnx"
    assert " -> 1, elements" in cli("reduce", "a.repro.zip", "--check", check, "-j", 2, "-o", "small.repro.zip").stdout
    assert list(rk.load(tmp_path / "small.repro.zip").op_counts()) == ["onnx.MaxPool"]
    printed = cli(
        "reduce", "a.repro.zip", "--check", f"{sys.executable} -c 'imprt os' {{}}", "-o", "other.repro.zip", status=2
    ).stderr
    assert "The check is broken" in printed and "SyntaxError" in printed and not (tmp_path / "other.repro.zip").exists()
    assert (
        "nothing to reduce"
        in cli("reduce", "a.repro.zip", "-b", "onnxruntime", "-o", "other.repro.zip", status=2).stderr
    )


@pytest.mark.posix
def test_a_check_that_cannot_tell_about_the_original_gives_no_verdict():
    with pytest.raises(rk.ReprokitError, match="cannot tell"):
        rk.reduce(bundle_of("lstm"), check="exit 125 # {}")


@pytest.mark.posix
def test_a_check_keeps_its_exit_status_and_sees_only_valid_models(tmp_path):
    (script := tmp_path / "check.sh").write_text(
        f'cp "$1/model.onnx" "$(mktemp {tmp_path}/seenXXXXXX)"\n'
        """grep -q '".Cos' "$1/model.onnx" && exit 3\n"""
        """grep -q '".Exp' "$1/model.onnx" && exit 4\n"""
        "exit 0\n"
    )
    reduction = rk.reduce(bundle_of("loop"), check=f"sh {script} {{}}")
    assert dict(reduction.bundle.program.op_counts()) == {"onnx.Cos": 1} and "status 3" in reduction.signature
    seen = list(tmp_path.glob("seen*"))
    assert len(seen) == reduction.checks
    for path in seen:
        onnx.checker.check_model(onnx.load_from_string(path.read_bytes()), full_check=True)


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(") ")[2][0] != "Z"


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_the_children_of_a_check_end_with_reprokit(ending, tmp_path):
    rk.write_bundle(bundle_of("lstm"), tmp_path / "a.repro.zip")
    check = "sleep 100 & sleep 0.3; echo $! > child; wait # {}"
    command = [sys.executable, "-m", "reprokit", "reduce", "a.repro.zip", "--check", check, "-o", "small.repro.zip"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        assert eventually(lambda: (tmp_path / "child").exists() and (tmp_path / "child").read_text().strip())
        child = int((tmp_path / "child").read_text())
        assert is_running(child)
        process.send_signal(signal.Signals[ending])
    assert eventually(lambda: not is_running(child))


@pytest.mark.posix
def test_a_check_reduces_a_program_with_an_op_that_we_cannot_run():
    inputs = {"x": normal(3, 3)}
    nodes = [node("Exp", ["x"], "a"), node("Inverse", ["a"], "b", domain="com.microsoft"), node("Neg", ["b"], "y")]
    bundle = rk.record(from_model(model_of(nodes, inputs, ["y"])), inputs, backend="onnxruntime").bundle
    reduction = rk.reduce(bundle, check="! grep -q Inverse {}/model.onnx")
    assert [op.label for op in reduction.bundle.program.ops] == ["b"]
