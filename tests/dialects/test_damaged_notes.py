"""Notes come from files, so a writer must survive any: it writes a model, or gives one of our own errors."""

import random
from collections.abc import Mapping

import numpy as np
import pytest

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from reprokit.ir.dialect import dialect_of
from tests.dialects.onnx.test_exact_export import QUIRKS, plain_model
from tests.dialects.onnx.test_external_data import with_layout
from tests.support import FIXTURES

JUNK = (None, True, -1, 2**62, 0.5, "", "../escaped", "[", '{"#": 1}', b"\xff", (), (1, "a"), {"a": 1}, np.int64([9]))


def damaged(note, draw):
    if draw.random() < 0.01:
        return draw.choice(JUNK)
    if isinstance(note, Mapping):
        return {key: damaged(value, draw) for key, value in note.items() if draw.random() > 0.005}
    return tuple(damaged(item, draw) for item in note) if isinstance(note, tuple) else note


def with_damaged_notes(program, draw):
    def damage(owner):
        return owner._replace(notes={key: damaged(note, draw) for key, note in owner.notes.items()})

    changed = program.map_ops(lambda op, _: damage(op._replace(regions=tuple(map(damage, op.regions)))))
    return rk.Program(damage(changed.body), program.output_names, program.attributes)


def quirky_onnx(_):
    model = plain_model()
    for quirk in ("reused name", "attribute twice", "sparse input", "output twice", "spare bits", "unsorted nodes"):
        QUIRKS[quirk](model)
    return from_model(model)


@pytest.mark.parametrize(
    "load",
    [
        quirky_onnx,
        lambda folder: rk.load(with_layout(folder / "source")),
        lambda _: rk.load(FIXTURES / "paddle" / "mlp" / "model.json"),
    ],
    ids=["onnx", "external data", "paddle"],
)
def test_a_writer_survives_damaged_notes_and_stays_in_its_folder(load, tmp_path):
    program, refused = load(tmp_path), 0
    (folder := tmp_path / "written").mkdir()
    for seed in range(150):
        try:
            dialect_of(program).write_model(with_damaged_notes(program, random.Random(seed)), folder)
        except rk.ReprokitError:
            refused += 1
    assert 0 < refused < 150
    assert {path.name for path in tmp_path.iterdir()} <= {"source", "written"}
    assert all(path.name.startswith("model.") and path.stat().st_size < 2**20 for path in folder.iterdir())
