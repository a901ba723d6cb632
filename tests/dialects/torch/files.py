"""The fixtures that torch wrote, and edited copies of them."""

import json
import zipfile

import numpy as np

import reprokit as rk
from reprokit.ir.dialect import find_dialect
from tests.support import FIXTURES, arrays_in

FOLDER = FIXTURES / "torch"
NAMES = sorted(path.stem for path in FOLDER.glob("*.pt2"))
DIALECT = find_dialect("torch")


def load(name):
    """The program and its sample inputs."""
    path = FOLDER / f"{name}.pt2"
    return rk.load(path), DIALECT.sample_inputs(path, "")


def assert_like_eager(outputs, name):
    expected = arrays_in(FOLDER / f"{name}.npz").values()
    for got, want in zip(outputs.values(), expected, strict=True):
        assert_close(got, want.view(got.dtype) if want.dtype.kind == "V" else want)


def assert_close(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=1e-5, atol=1e-5)


def document_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(next(name for name in archive.namelist() if name.endswith("/model.json"))))


def edited(name, path, change, member="model.json"):
    """A copy in which `change` has edited a member: its parsed JSON in place, or else its bytes."""
    with zipfile.ZipFile(FOLDER / f"{name}.pt2") as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.namelist():
            data = source.read(entry)
            if entry.endswith(f"/{member}") and member.endswith(".json"):
                change(document := json.loads(data))
                data = json.dumps(document)
            elif entry.endswith(f"/{member}"):
                data = change(data)
            target.writestr(entry, data)
    return path


def nodes_of(document):
    return document["graph_module"]["graph"]["nodes"]
