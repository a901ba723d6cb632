"""What the pytest plugin must not pass over, pass or overwrite."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import helper

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from tests.support import model_of, node_program, normal

SNAPSHOTS = """
import numpy as np
import reprokit as rk

def test_fine(reprokit_snapshot):
    reprokit_snapshot(rk.load("program.json"), {"x0": np.ones(3, "f"), "x1": np.array([0])})

def test_out_of_range(reprokit_snapshot):
    reprokit_snapshot(rk.load("program.json"), {"x0": np.ones(3, "f"), "x1": np.array([7])})
"""


def run_pytest(folder, *arguments):
    """Not `pytester`, which unloads the modules that a test has imported. llvmlite does not survive that."""
    done = subprocess.run([sys.executable, "-m", "pytest", *arguments], cwd=folder, capture_output=True, text=True)
    return pytest.RunResult(done.returncode, done.stdout.split("\n"), done.stderr.split("\n"), 0)


def test_every_entry_of_an_archive_is_a_test_and_unchanged_is_not_called_passed(tmp_path):
    archive = rk.Archive(tmp_path / "kept", create=True)
    archive.add(rk.record(*node_program("Neg", normal(2))).bundle, "build")
    lost, _ = archive.add(rk.record(*node_program("Abs", normal(2))).bundle, "lost")
    for file in lost.iterdir():
        file.unlink()
    (tmp_path / "mine.py").write_text("def run(model, inputs):\n    return [-x for x in inputs.values()]\n")
    unknown = from_model(model_of([helper.make_node("Mine", ["x"], ["y"], domain="own")], {"x": normal(2)}, ["y"]))
    rk.record(unknown, None, tmp_path / "own.repro.zip", backend=f"{tmp_path}/mine.py:run")
    result = run_pytest(tmp_path, "-v", "--reprokit-backend", "mine.py:run")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines_random(
        ["*build/manifest.json::*PASSED*", "*lost-*FAILED*", "own.repro.zip::*UNCHANGED*"]
    )


def test_an_update_keeps_given_outputs_and_stores_no_failing_run(tmp_path):
    program, inputs = node_program("Gather", np.ones(3, "f"), [0])
    rk.save(program, tmp_path / "program.json")
    (tmp_path / "test_it.py").write_text(SNAPSHOTS)
    (tmp_path / "__snapshots__").mkdir()
    given = tmp_path / "__snapshots__" / "test_it.test_fine.repro.zip"
    rk.record(program, inputs, given, expect={"y0": np.ones(1, "f")})
    before = given.read_bytes()
    result = run_pytest(tmp_path, "--reprokit-update")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*Move it away*", "*ExecutionError*out of range*"])
    assert list(given.parent.iterdir()) == [given] and given.read_bytes() == before
