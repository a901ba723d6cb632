"""A dialect and a runtime from another package, found through its entry points and used by the command line alone."""

import json
import os

import numpy as np
import pytest

from tests.support import FIXTURES

MODEL = """
input a 6
input b 6
c = plus a b
d = twice c
e = square d
f = plus e a
g = twice f
output g
"""
ENTRY_POINTS = """
[reprokit.dialects]
toy = toy_dialect:Toy

[reprokit.runtimes]
abacus = toy_runtime:Abacus
"""


@pytest.fixture
def toy(cli, tmp_path):
    """Runs the command where the package is installed."""
    (metadata := tmp_path / "site" / "toy-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    path = os.pathsep.join([str(metadata.parent), str(FIXTURES / "toy-package"), os.environ["PYTHONPATH"]])
    return lambda *arguments, **options: cli(*arguments, PYTHONPATH=path, **options)


def test_a_dialect_and_a_runtime_from_outside_go_through_record_replay_locate_and_reduce(toy, cli, tmp_path):
    (tmp_path / "model.toy").write_text(MODEL)
    a, b = np.float32([1, 2, -9, 4, 5, 6]), np.float32([1, 1, 1, 1, 1, 1])
    np.savez(tmp_path / "inputs.npz", a=a, b=b)
    toy("run", "model.toy", "--inputs", "inputs.npz", "-o", "outputs.npz")
    assert np.load(tmp_path / "outputs.npz")["g"].tolist() == (2 * ((2 * (a + b)) ** 2 + a)).tolist()

    recorded = toy("record", "model.toy", "--inputs", "inputs.npz", "-b", "abacus", "-o", "a.repro.zip")
    assert "abacus fails this bundle" in recorded.text
    assert "4.2-beads" in toy("show", "a.repro.zip").text

    backends = ["cpu", "reference", "abacus", "abacus,signs=mended"]
    report = toy("replay", "a.repro.zip", *(f"--backend={name}" for name in backends), "--json", status=1)
    assert {result["backend"]: result["status"] for result in json.loads(report.stdout)["results"]} == {
        "cpu": "passed",
        "reference": "passed",
        "abacus": "differs",
        "abacus,signs=mended": "passed",
    }

    located = json.loads(toy("locate", "a.repro.zip", "-b", "abacus", "--json", status=1).stdout)
    assert [(blame["op"], blame["verdict"]) for blame in located["ops"]] == [("toy.square", "wrong")]

    toy("reduce", "a.repro.zip", "-b", "abacus", "-o", "small.repro.zip")
    toy("replay", "small.repro.zip", "-b", "abacus", status=1)
    toy("replay", "small.repro.zip", "-b", "abacus,signs=mended")
    toy("convert", "small.repro.zip", "small.toy")
    given, square, _ = (line.split() for line in (tmp_path / "small.toy").read_text().splitlines())
    assert (given[0], np.prod(list(map(int, given[2:]))), square[2]) == ("input", 1, "square")

    assert "takes ONNX programs" in toy("replay", "a.repro.zip", "-b", "onnxruntime", status=2).text
    assert "There is no backend 'abacus'" in cli("replay", "a.repro.zip", "-b", "abacus", status=2).text
