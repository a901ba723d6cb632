import json

import jsonschema
import numpy as np
import onnx
import pytest

from tests.debug.comparing.models import X, model, node, perceptron, with_constant
from tests.support import ROOT

SCHEMA = json.loads((ROOT / "reprokit" / "schemas" / "comparison.schema.json").read_text())


@pytest.fixture(autouse=True)
def files(tmp_path):
    onnx.save(perceptron(2), tmp_path / "a.onnx")
    onnx.save(with_constant(perceptron(2), "weights1", lambda x: x * 1.01), tmp_path / "b.onnx")
    np.savez(tmp_path / "x.npz", **X)


def test_the_text_the_json_and_the_page_name_the_source(command, tmp_path):
    text = command("compare", "a.onnx", "b.onnx", "--inputs", "x.npz", "--html", "page.html", status=1).stdout
    assert text.startswith("The outputs of B differ") and "40.0 dB  product1 (onnx.MatMul)" in text
    assert "product1" in (tmp_path / "page.html").read_text(encoding="utf-8")
    document = json.loads(command("compare", "a.onnx", "b.onnx", "--inputs", "x.npz", "--json", status=1).stdout)
    jsonschema.validate(document, SCHEMA)
    assert [(own["name"], own["op"]) for own in document["sources"]] == [("product1", "onnx.MatMul")]
    assert [own["left"] for own in document["tensors"]] == ["product0", "sum0", "tanh0", "product1", "sum1", "y"]
    assert [round(own["snr_db"]) for own in document["tensors"][2:4]] == [999, 40]


def test_a_bundle_on_either_side_brings_its_feeds(command):
    command("record", "a.onnx", "--inputs", "x.npz", "--inputs", "x.npz", "-o", "a.repro.zip")
    for sides in (("a.repro.zip", "a.onnx"), ("a.onnx", "a.repro.zip"), ("a.repro.zip", "-b", "reference")):
        assert "6 tensors matched, on 2 feeds" in command("compare", *sides).stdout


def test_inputs_are_drawn_if_none_are_given(command):
    assert "drawn from seed 3" in command("compare", "a.onnx", "b.onnx", "--seed", 3, status=1).stdout


def test_a_name_cannot_forge_a_line_and_nan_is_valid_json(command, tmp_path):
    for name, kind in (("a", "Abs"), ("b", "Sqrt")):
        forged = node(kind, "x", "y")
        forged.name = "op\nThe outputs of B agree"
        onnx.save(model(forged), tmp_path / f"{name}.onnx")
    assert "\nThe outputs of B agree" not in command("compare", "a.onnx", "b.onnx", status=1).stdout
    document = json.loads(command("compare", "a.onnx", "b.onnx", "--json", status=1).stdout)
    jsonschema.validate(document, SCHEMA)
    assert document["tensors"][0]["snr_db"] == -999


def test_the_page_cannot_replace_an_input_and_a_tolerance_needs_its_output(command, tmp_path):
    before = (tmp_path / "b.onnx").read_bytes()
    command("compare", "a.onnx", "b.onnx", "--html", "b.onnx", status=2)
    assert (tmp_path / "b.onnx").read_bytes() == before
    assert "no output 'z'" in command("compare", "a.onnx", "b.onnx", "--rtol", "z=0.1", status=2).stderr
    command("compare", "a.onnx", "b.onnx", "--atol", "0.1")
