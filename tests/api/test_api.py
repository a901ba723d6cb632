"""The public functions, called in the ways that a new user tries."""

import shlex
import shutil
import sys
import tomllib

import numpy as np
import onnx
import pytest

import reprokit as rk
from reprokit.errors import missing_extra
from tests.support import FIXTURES, ROOT, normal

LSTM, MLP = FIXTURES / "onnx" / "lstm", FIXTURES / "paddle" / "mlp"
PROGRAM = rk.trace(rk.tensor_type("float32", [2, "N", None]))(lambda x: {"y": x + 1})
INPUTS = {"x": normal(2, 3, 1)}


def test_recording_a_bundle_again_keeps_all_that_is_not_given_anew(tmp_path):
    """That is how a reduced bundle is marked as a known failure."""
    first = rk.record(
        PROGRAM,
        INPUTS,
        path := tmp_path / "a.repro.zip",
        expect={"y": INPUTS["x"] + np.float32(1.001)},
        backend="onnxruntime",
        options={"optimization": "none"},
        policy=rk.Policy(rk.Tolerance(atol=0.01)),
        seed=7,
        title="Title",
        notes="Notes",
        tags="tag",
    )
    assert first.notes == ["onnxruntime agrees with the expected outputs."]
    again = rk.record(path, backend="onnxruntime").bundle
    assert again.identity() == first.bundle.identity() and again.runtime_options == first.bundle.runtime_options
    assert (again.title, again.notes, again.tags) == ("Title", "Notes", ["tag"])

    other = rk.record(path, {"x": normal(2, 1, 1)}, seed=0, title="Other").bundle
    assert [outcome.source for outcome in other.feeds[0].expected] == ["cpu"]
    assert (other.seed, other.title, other.policy) == (0, "Other", first.bundle.policy)


def test_marking_a_known_failure_keeps_those_of_other_backends_while_the_feeds_stay(tmp_path):
    wrong, raising, path = "tests.faulty_runtimes:wrong", "tests.faulty_runtimes:raising", tmp_path / "a.repro.zip"
    rk.record(PROGRAM, INPUTS, path, backend=wrong, known_failure=True)
    rk.record(path, path=path, backend=raising, known_failure=True)
    assert rk.replay(path, [wrong, raising]).counts == {"known-failure": 2}
    assert rk.record(path, {"x": normal(2, 1, 1)}).bundle.known_failures == {}


def test_a_star_import_gives_the_public_names():
    exec("from reprokit import *", names := {})
    assert names["record"] is rk.record


def test_a_model_in_memory_is_recorded():
    recorded = rk.record(onnx.load(LSTM / "model.onnx"), LSTM / "inputs.npz", backend="reference")
    assert recorded.bundle.program == rk.load(LSTM / "model.onnx")


def test_weights_are_attached_to_a_program_in_memory():
    recorded = rk.record(rk.load(MLP / "program.pir"), MLP / "inputs.npz", weights=MLP / "params.npz")
    assert recorded.bundle.program == rk.load(MLP / "program.pir", MLP / "params.npz")


def test_weights_beside_a_model_must_not_be_a_link_out_of_its_folder(tmp_path):
    (tmp_path / "model.json").write_bytes((MLP / "model.json").read_bytes())
    (tmp_path / "model.pdiparams").symlink_to(MLP / "model.pdiparams")
    with pytest.raises(rk.FormatError, match="leads out of its folder"):
        rk.load(tmp_path / "model.json")


def test_dimensions_are_set_by_name_or_by_axis():
    assert rk.record(PROGRAM, dimensions={"N": 3, "x:2": 1}).bundle.feeds[0].inputs["x"].shape == (2, 3, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rk.record(lambda x: x, INPUTS), "A function is not a program"),
        (lambda: rk.record(PROGRAM, INPUTS["x"]), "dictionary by name or as a file, not as ndarray"),
        (lambda: rk.record(PROGRAM, INPUTS, expect=[INPUTS["x"]]), "dictionary by name or as a file"),
        (lambda: rk.record(PROGRAM, [INPUTS] * 2, expect={"y": INPUTS["x"]}), "given for 1 feed, and inputs for 2"),
        (lambda: rk.record(PROGRAM, INPUTS, policy=rk.Tolerance(rtol=1)), "A Tolerance is not a policy"),
        (lambda: rk.record(PROGRAM, INPUTS, "no such folder/a.repro.zip"), "there is no folder no such folder"),
        (lambda: rk.record(PROGRAM, INPUTS, imports="no_such_module"), "'no_such_module' cannot be imported"),
        (lambda: rk.record(PROGRAM, seed=-1), "must not be negative"),
        (lambda: rk.record(PROGRAM, dimensions={"x:0": 3}), "no dynamic dimension 'x:0'.* It has: N, x:2"),
        (lambda: rk.record(PROGRAM, dimensions={"x:3": 3}), "no dynamic dimension 'x:3'"),
        (lambda: rk.replay(FIXTURES / "formats", imports=["no_such_module"], isolate=True), "cannot be imported"),
        (lambda: rk.replay(rk.record(PROGRAM, INPUTS)), "path is needed here, not a Recording"),
        (lambda: rk.save("a.json", PROGRAM), "path is needed here, not a Program"),
        (lambda: rk.load(PROGRAM), "path is needed here, not a Program"),
    ],
)
def test_a_mistaken_call_is_named(call, message):
    with pytest.raises(rk.ReprokitError, match=message):
        call()


@pytest.mark.parametrize("extra", ["onnx", "cuda", "cluster"])
def test_a_missing_extra_gives_a_command_that_needs_no_clone(extra, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    python, _, wanted = str(missing_extra("This", extra)).partition("with: ")[2].partition(" -m pip install ")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    assert python.strip('"') == sys.executable
    assert sorted(shlex.split(wanted)) == sorted(line.partition(";")[0] for line in declared)


def test_macos_is_not_told_to_install_packages_that_do_not_exist(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "do not exist" in str(missing_extra("This", "cuda")) and "pip install" in str(missing_extra("This", "onnx"))


def test_pytest_names_a_module_that_cannot_be_imported(pytester):
    shutil.copy(FIXTURES / "formats" / "version-1" / "bundle.repro.zip", pytester.path)
    result = pytester.runpytest_inprocess("--reprokit-import=no_such_module")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*'no_such_module' cannot be imported*"])
