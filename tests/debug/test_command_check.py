"""`reduce --check`."""

import sys

import onnx
import pytest

import reprokit as rk
from tests.debug.programs import bundle_of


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


def test_a_check_that_cannot_tell_about_the_original_gives_no_verdict():
    with pytest.raises(rk.ReprokitError, match="cannot tell"):
        rk.reduce(bundle_of("lstm"), check="exit 125 # {}")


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
