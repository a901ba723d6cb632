"""A user's text never starts a line that passes for ours."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from onnx import helper

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from tests.support import model_of, normal
from tests.test_pytest_plugin import run_pytest

FORGED = "a\nPASSED b\rPASSED c\u2028PASSED d\x1b[1GPASSED e"
RUNTIME = f"def run(model, inputs):\n    raise ValueError({FORGED!r})\n"
BUNDLE = f"{FORGED}.repro.zip"


def assert_not_forged(text):
    assert "PASSED b" in text and "\x1b" not in text
    assert [line for line in text.splitlines() if re.match(r"\s*PASSED [b-e]", line)] == []


@pytest.fixture
def bundle(tmp_path):
    model = model_of([helper.make_node("Neg", [f"x{FORGED}"], [FORGED], FORGED)], {f"x{FORGED}": normal(2)}, [FORGED])
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = FORGED
    (tmp_path / "forging.py").write_text(RUNTIME)
    words = {"title": FORGED, "notes": FORGED, "tags": [FORGED]}
    rk.record(from_model(model), None, tmp_path / BUNDLE, backend=f"{tmp_path}/forging.py:run", **words)
    return tmp_path / BUNDLE


def test_no_command_prints_a_forged_line(command, bundle, tmp_path):
    rk.save(rk.trace(normal(2))(lambda x: x), tmp_path / "other.json")
    rk.save(np.array(FORGED, object), tmp_path / "text.json")
    failing = ["-b", "forging.py:run"]
    for status, *arguments in [
        (0, "show", BUNDLE, "--program"),
        (0, "show", BUNDLE, "--markdown"),
        (0, "show", "text.json"),
        (0, "run", BUNDLE),
        (1, "run", BUNDLE, *failing),
        (0, "record", BUNDLE, *failing, "-o", BUNDLE),
        (0, "replay", BUNDLE, "-b", "cpu"),
        (1, "replay", BUNDLE, *failing, "--junit", "r.xml", "--html", "r.html"),
        (1, "replay", BUNDLE, *failing, "--json"),
        (1, "locate", BUNDLE, *failing),
        (1, "diff", BUNDLE, "other.json"),
        (0, "archive", "add", "kept", BUNDLE),
        (0, "archive", "list", "kept"),
        (2, "show", FORGED),
        (2, "replay", BUNDLE, "-b", FORGED),
        (2, "replay", f"--{FORGED}"),
        (2, "show", BUNDLE, FORGED),
    ]:
        assert_not_forged(command(*arguments, status=status).text)
    assert_not_forged((tmp_path / "r.html").read_text())
    for element in ElementTree.parse(tmp_path / "r.xml").iterfind(".//error"):
        assert_not_forged(f"{element.get('message')}\n{element.text}")


def test_pytest_prints_no_forged_line(bundle):
    backends = ["--reprokit-backend", "cpu", "--reprokit-backend", f"{bundle.parent}/forging.py:run"]
    result = run_pytest(bundle.parent, "-v", "-rA", *backends)
    result.assert_outcomes(passed=1, failed=1)
    assert_not_forged(result.stdout.str())
