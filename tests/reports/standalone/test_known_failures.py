"""Each known failure exports a script that fails where only its runtime is installed."""

import ast
import platform
import re
import shutil
from importlib.metadata import version

import pytest

import reprokit as rk
from reprokit.reports.markdown import issue_body
from tests.reports.standalone.support import bare_environment, run_script
from tests.support import FIXTURES

ENDINGS = {"differs": "FAIL: wrong outputs", "error": "FAIL: it raises", "crash": "FAIL: it crashes"}


def bundles_in(name):
    paths = sorted((FIXTURES / name).glob("*.repro.zip"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name.split(".")[0])


def require_release(package, release):
    if not version(package).startswith(release) or platform.machine() != "x86_64":
        pytest.skip(f"they are failures of {package} {release} on x86-64")


def assert_fails_alone(text, bundle, folder, packages):
    folder.mkdir()
    (folder / "repro.py").write_text(text)
    (signature,) = bundle.known_failures.values()
    done = run_script(folder, packages)
    assert done.returncode == 1 and ENDINGS[signature.partition(":")[0]] in done.stdout, done.text
    ast.parse(text, feature_version=(3, 8))
    assert len(text.splitlines()) < 160 and not re.search(r"import (reprokit|onnx\b)", text)


@bundles_in("known-failures")
def test_the_script_in_an_issue_fails_with_only_onnx_runtime(path, tmp_path, only_onnx_runtime):
    """`export` writes the same script, and also tries it."""
    require_release("onnxruntime", "1.32.")
    bundle = rk.read_bundle(path)
    (text,) = re.findall(r"(?s)```python\n(.*?)```", issue_body(bundle, path.name))
    assert_fails_alone(text, bundle, tmp_path / "pasted", only_onnx_runtime)


def test_a_script_passes_once_the_fault_is_switched_off(tmp_path, only_onnx_runtime):
    require_release("onnxruntime", "1.32.")
    path = FIXTURES / "known-failures" / "Transpose-then-MatMul-by-a-vector.repro.zip"
    assert rk.export(path, folder=tmp_path / "bug").status == "differs"
    done = run_script(tmp_path / "bug", only_onnx_runtime)
    assert done.returncode == 1 and version("onnxruntime") in done.stdout
    assert re.search(r"got +\[-1.0, -2.0\]\s+expected \[-3.0, 0.0\]\s+float64 +\[-3.0, 0.0\]", done.stdout)
    script = tmp_path / "bug" / "repro.py"
    script.write_text(script.read_text().replace('"optimization": "all"', '"optimization": "none"'))
    assert run_script(tmp_path / "bug", only_onnx_runtime).returncode == 0
    assert run_script(tmp_path / "bug", bare_environment(tmp_path / "none", ["numpy"])).returncode == 2


@pytest.mark.outside_runtime
@bundles_in("known-failures-openvino")
def test_a_script_fails_with_only_openvino_and_passes_on_onnx_runtime(path, tmp_path):
    require_release("openvino", "2026.5.")
    assert rk.export(path, folder=tmp_path / "bug").is_inline
    text, packages = (tmp_path / "bug" / "repro.py").read_text(), ["numpy", "openvino"]
    shutil.rmtree(tmp_path / "bug")
    assert_fails_alone(text, rk.read_bundle(path), tmp_path / "pasted", bare_environment(tmp_path / "bare", packages))
    assert rk.export(path, "onnxruntime", tmp_path / "healthy").status == "passed"
