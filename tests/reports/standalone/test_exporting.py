"""What `export` writes, for healthy and for faulty runtimes."""

import ast
import re
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import reprokit as rk
from reprokit.reports.markdown import issue_body
from reprokit.reports.standalone.exporting import export_lines
from tests.reports.standalone.support import run_script
from tests.support import FIXTURES, PADDLE, arrays_in, assert_same_bits, model_of, node_program, normal

FAULTY = "tests.faulty_runtimes"
MINE = """
import os
import onnxruntime

def run(model, inputs):
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    FAULT
    return outputs
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def recorded(program, inputs, **settings):
    return rk.record(program, inputs, **settings).bundle


@pytest.fixture(scope="module")
def tanh():
    return recorded(*node_program("Tanh", normal(2, 3)))


def test_a_model_with_weights_gets_files_that_other_tools_read(tmp_path, only_onnx_runtime):
    folder = FIXTURES / "onnx" / "lstm"
    feeds = [arrays_in(folder / name) for name in ("inputs.npz", "inputs_2.npz")]
    bundle = recorded(folder / "model.onnx", feeds)
    exported = rk.export(bundle, "onnxruntime", "bug")
    assert (exported.status, exported.is_inline) == ("passed", False)
    assert rk.structural_equal(rk.load("bug/model.onnx"), bundle.program)
    for role, values in (("input", feeds[1]), ("output", bundle.feeds[1].expected[0].outputs)):
        tensors = [onnx.load_tensor(f"bug/test_data_set_1/{role}_{n}.pb") for n in range(len(values))]
        assert_same_bits({x.name: onnx.numpy_helper.to_array(x) for x in tensors}, values)
    assert run_script(tmp_path / "bug", only_onnx_runtime).returncode == 0
    expected = arrays_in("bug/expected_2.npz")
    np.savez("bug/expected_2.npz", **{name: x * np.float32(1.002) for name, x in expected.items()})
    assert run_script(tmp_path / "bug", only_onnx_runtime).returncode == 1
    (tmp_path / "bug" / "model.onnx").unlink()
    assert run_script(tmp_path / "bug", only_onnx_runtime).returncode == 2


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("outputs[0] *= 1.01", "differs"),
        ("outputs[0] = outputs[0].astype('float64')", "differs"),
        ("outputs.pop()", "error"),
        ("raise SystemExit(0)", "error"),
        ("os._exit(0)", "crash"),
    ],
)
def test_a_script_follows_a_users_runtime_until_it_is_mended(fault, status, tanh, tmp_path, with_onnx):
    (tmp_path / "mine.py").write_text(MINE.replace("FAULT", fault))
    assert rk.export(tanh, "./mine.py:run", "bug").status == status
    (tmp_path / "mine.py").write_text(MINE.replace("FAULT", "pass"))
    assert run_script(tmp_path / "bug", with_onnx).returncode == 0
    (tmp_path / "mine.py").unlink()
    assert run_script(tmp_path / "bug", with_onnx).returncode == 1


def test_a_runtime_that_is_missing_here_is_reported_from_the_record(tmp_path, monkeypatch):
    monkeypatch.setattr("reprokit.runtimes.catalog._missing_packages", lambda runtime: ["openvino"])
    exported = rk.export(FIXTURES / "known-failures-openvino" / "TopK-orders-ties-wrongly.repro.zip", folder="bug")
    assert exported.status is None and "not tried" in export_lines(exported)[1]
    assert "compile_model" in (tmp_path / "bug" / "repro.py").read_text()


def test_a_fault_that_no_output_shows_is_cut_out():
    nodes = [helper.make_node("Exp", ["x"], ["e"], "wrong"), helper.make_node("RandomNormalLike", ["e"], ["y"])]
    bundle = recorded(model_of(nodes, {"x": normal(4)}, ["y"]), {"x": normal(4)})
    exported = rk.export(bundle, f"{FAULTY}:op|wrong", "bug")
    assert (exported.status, exported.is_reduced) == ("differs", True)
    assert list(rk.load("bug/model.onnx").op_counts()) == ["onnx.Exp"]


def test_a_hang_is_a_failure(tanh):
    assert rk.export(tanh, f"{FAULTY}:hanging", "bug", timeout=1).status == "timeout"


def test_a_runtime_of_another_dialect_needs_no_reprokit(tmp_path, only_onnx_runtime, cli):
    toy = FIXTURES / "toy-package"
    (tmp_path / "a.toy").write_text("input x 2\ny = square x\noutput y\n")
    (tmp_path / "toy.py").write_text((toy / "toy_dialect.py").read_text() + "\nrk.register_dialect(Toy)\n")
    np.savez("in.npz", x=np.float32([-2, 3]))
    imports = ("--import", "toy.py")
    cli("record", "a.toy", "--inputs", "in.npz", "-o", "a.repro.zip", *imports)
    assert "exits 1" in cli("export", "a.repro.zip", "-b", f"{toy}/toy_runtime.py:Abacus", "-o", "bug", *imports).text
    done = run_script(tmp_path / "bug", only_onnx_runtime)
    assert (
        done.returncode == 1 and "4.2-beads" in done.stdout and str(toy) not in (tmp_path / "bug/repro.py").read_text()
    )


def _sequence():
    nodes = [helper.make_node("SplitToSequence", ["x"], ["y"])]
    return model_of(nodes, {"x": normal(3, 2)}, ["y"]), {"x": normal(3, 2)}


def _random_beside_fixed():
    nodes = [helper.make_node("RandomNormalLike", ["x"], ["noise"]), helper.make_node("Neg", ["x"], ["y"])]
    return model_of(nodes, {"x": normal(4)}, ["noise", "y"]), {"x": normal(4)}


def _classifier():
    nodes = [helper.make_node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_strings=["b", "a"])]
    return model_of(nodes, {"x": normal(3, 2)}, ["y"]), {"x": normal(3, 2)}


HEALTHY = {
    "sequence": _sequence,
    "maps": _classifier,
    "random": _random_beside_fixed,
    "strings": lambda: node_program("StringConcat", *[np.array(["a\0", "é\"'"], object)] * 2),
    "bfloat16": lambda: node_program("Transpose", normal(2, 3).astype(ml_dtypes.bfloat16)),
    "float8": lambda: node_program("Cast", normal(5), to=onnx.TensorProto.FLOAT8E4M3FN),
    "unsorted": lambda: node_program("TopK", normal(40), np.int64([9]), outputs=2, sorted=0),
    "refused": lambda: node_program("Gather", normal(3), np.int64([7])),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_runtime_passes_on_values_of_every_kind(case, tmp_path, only_onnx_runtime):
    assert rk.export(recorded(*HEALTHY[case]()), "onnxruntime", "bug").status == "passed"
    if case in ("bfloat16", "float8"):
        assert run_script(tmp_path / "bug", only_onnx_runtime).returncode == 0


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("sequence", "outputs[0].append(outputs[0][0])"),
        ("maps", "outputs[0][-1]['a'] += 0.01"),
        ("strings", "outputs[0][0] = 'a'"),
        ("unsorted", "outputs[0] = outputs[0][::-1]"),
    ],
)
def test_a_fault_shows_in_values_of_every_kind(case, fault, tmp_path):
    (tmp_path / "mine.py").write_text(MINE.replace("FAULT", fault))
    assert rk.export(recorded(*HEALTHY[case]()), "./mine.py:run", "bug").status == "differs"


@pytest.mark.filterwarnings("ignore::reprokit.errors.PrivacyWarning")
@pytest.mark.parametrize("size", [2, 3000])
def test_names_and_text_stay_text(size, tmp_path, only_onnx_runtime):
    text = "\"'''\"\"\"\\\r\n\f\u2028{open('owned', 'w')}{{ 7 * 7 }}```\nopen('owned', 'w') # ../é"
    nodes = [helper.make_node("Neg", [text], [text + "y"], text, doc_string=text)]
    inputs = {text: normal(size)}
    exported = rk.export(recorded(model_of(nodes, inputs, [text + "y"]), inputs, title=text), "onnxruntime", "bug")
    assert exported.is_inline == (size == 2)
    assert run_script(tmp_path / "bug", only_onnx_runtime, PYTHONIOENCODING="ascii").returncode == 0
    tree = ast.parse((tmp_path / "bug" / "repro.py").read_bytes())
    assert "open" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def test_an_issue_has_a_script_for_a_users_runtime_without_importing_it(tmp_path, with_onnx):
    (tmp_path / "mine.py").write_text(MINE.replace("FAULT", "outputs[0] += 1"))
    bundle = recorded(*node_program("Tanh", np.float32([0.5])), backend="./mine.py:run")
    (tmp_path / "mine.py").rename(tmp_path / "elsewhere.txt")
    (script,) = re.findall(r"(?s)```python\n(.*?)```", issue_body(bundle, "a.repro.zip"))
    (tmp_path / "elsewhere.txt").rename(tmp_path / "mine.py")
    (tmp_path / "repro.py").write_text(script)
    done = run_script(tmp_path, with_onnx)
    assert done.returncode == 1 and "float64  [0.4621171572600097" in done.stdout
    with pytest.raises(rk.InputError, match="only if you name it"):
        rk.export(bundle, folder="bug")


def test_nothing_is_overwritten_and_nothing_is_left_of_a_refusal(tanh, tmp_path):
    (tmp_path / "bug").mkdir()
    (tmp_path / "bug" / "repro.py").write_text("mine")
    (tmp_path / "once.py").write_text(MINE.replace("FAULT", "outputs[0] += 'repro.py' not in os.listdir()"))
    noise = recorded(*node_program("RandomNormalLike", normal(4)))
    for arguments, message in [
        ((tanh, "onnxruntime", "bug"), "not an empty folder"),
        ((tanh, "cpu", "new"), "backend of reprokit itself"),
        ((tanh, None, "new"), "no failure of a runtime"),
        ((tanh, "onnxruntime", "no/new"), "there is no folder"),
        ((noise, "onnxruntime", "new"), "could never fail"),
        ((tanh, "./once.py:run", "new"), "the script does not show that"),
    ]:
        with pytest.raises(rk.ReprokitError, match=message):
            rk.export(*arguments)
    assert {path.name for path in tmp_path.iterdir()} - {"__pycache__"} == {"bug", "once.py"}
    assert (tmp_path / "bug" / "repro.py").read_text() == "mine"


@pytest.mark.outside_runtime
@pytest.mark.parametrize("backend", ["tvm", "openvino"])
def test_other_runtimes_pass_and_fail_as_their_verdict_does(backend, tanh):
    assert rk.export(tanh, backend, "healthy").status == "passed"
    program, inputs = node_program("Tanh", normal(2, 3))
    assert rk.export(recorded(program, inputs, expect={"y0": normal(2, 3)}), backend, "bug").status == "differs"


@pytest.mark.outside_runtime
@pytest.mark.parametrize("case", ["mlp", "concat_split_stack"])
def test_paddle_passes_in_its_own_environment(case):
    folder = FIXTURES / "paddle" / case
    assert rk.export(recorded(folder / "model.json", folder / "inputs.npz"), PADDLE, "healthy").status == "passed"
    shifted = {name: x + 1 for name, x in arrays_in(folder / "expected.npz").items()}
    bundle = recorded(folder / "model.json", folder / "inputs.npz", expect=shifted)
    assert rk.export(bundle, PADDLE, "bug").status == "differs"
