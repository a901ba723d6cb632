"""No command writes over a bundle or over one of its inputs."""

import os
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper

import reprokit as rk
from reprokit.files import write_file
from tests.support import model_of, normal


@pytest.fixture
def folder(tmp_path):
    model = model_of(
        [helper.make_node("Add", ["x", "w"], ["y"])], {"x": normal(3)}, ["y"], initializers={"w": normal(3)}
    )
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights.npz", size_threshold=0)
    np.savez(tmp_path / "i.npz", x=normal(3))
    for name in "ab":
        bundle = rk.record(tmp_path / "m.onnx", tmp_path / "i.npz", tmp_path / f"{name}.repro.zip", title=name).bundle
    rk.Archive(tmp_path / "kept", create=True).add(bundle, "b")
    with zipfile.ZipFile(tmp_path / "a.repro.zip") as archive:
        archive.extractall(tmp_path / "unzipped")
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("cat.png", "")
    (tmp_path / "mine.py").write_text("def run(model, inputs):\n    return list(inputs.values())\n")
    links = {"link.xml": "a.repro.zip", "link.npz": "i.npz", "bundle.npz": "a.repro.zip", "link.repro.zip": "m.onnx"}
    for link, target in {**links, "alias.repro.zip": "a.repro.zip"}.items():
        (tmp_path / link).symlink_to(target)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_a_command_that_would_lose_a_file_is_refused(command, folder):
    before = contents(folder)
    for arguments in [
        "replay --junit a.repro.zip b.repro.zip",
        "replay b.repro.zip --html link.xml",
        "replay b.repro.zip --junit new.repro.zip",
        "replay b.repro.zip --junit unzipped/manifest.json",
        "replay b.repro.zip --junit kept/reprokit-archive.json",
        "replay b.repro.zip --junit r --html ./r",
        "replay b.repro.zip -b mine:run --junit mine.py",
        "locate b.repro.zip -b cpu --html a.repro.zip",
        "run m.onnx --inputs i.npz -o i.npz",
        "run m.onnx --inputs i.npz -o link.npz",
        "run m.onnx --inputs i.npz -o weights.npz",
        "run m.onnx --inputs i.npz -o bundle.npz",
        "convert m.onnx m.onnx",
        "convert m.onnx unzipped/program.json",
        "convert m.onnx mine.py --import mine",
        "record m.onnx -o link.repro.zip",
        "record m.onnx -o photos.zip",
        "reduce a.repro.zip -b mine:run -o alias.repro.zip",
        "archive extract kept b -o photos.zip",
    ]:
        assert command(*arguments.split(), status=2).stderr.count("error: ") == 1, arguments
        assert contents(folder) == before, arguments


def test_an_output_replaces_a_file_of_its_own_kind(command, folder):
    for _ in range(2):
        command("replay", "kept", "unzipped", "-b", "cpu", "--junit", "r.xml", "--html", "r.html")
        command("run", "m.onnx", "--inputs", "i.npz", "-o", "o.npz")
        command("convert", "m.onnx", "m.json")
    command("record", "a.repro.zip", "-o", "a.repro.zip", "--title", "again")
    assert rk.read_bundle(folder / "a.repro.zip").title == "again"
    command("archive", "extract", "kept", "b", "-o", "a.repro.zip")
    assert rk.read_bundle(folder / "a.repro.zip").title == "b"


def test_a_file_is_synced_before_it_replaces_another(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"old")
    seen = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append((os.fstat(descriptor).st_size, path.read_bytes())))
    write_file(path, b"newer")
    assert seen == [(5, b"old")] and path.read_bytes() == b"newer"
