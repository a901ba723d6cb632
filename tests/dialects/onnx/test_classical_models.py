"""Converted scikit-learn, LightGBM and XGBoost models, and maps and strings on their way through every command."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from reprokit.runtimes import serving
from tests.support import EMULATED, model_of

FOLDER = Path(__file__).parents[3] / "fixtures" / "classical"
NAMES = sorted(path.stem for path in FOLDER.glob("*.onnx"))


def load(name):
    with np.load(FOLDER / f"{name}.npz") as arrays:
        inputs, expected = (
            {key.removeprefix(role): arrays[key] for key in arrays if key.startswith(role)}
            for role in ("input ", "expected ")
        )
    if name == "dictionary":
        inputs = {"X": dict(zip(inputs["keys"].tolist(), inputs["values"].tolist(), strict=True))}
    return rk.load(FOLDER / f"{name}.onnx"), inputs, list(expected.values())


def test_there_are_enough_models():
    assert len(NAMES) > 40 and {"lightgbm", "xgboost"} < set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_a_model_gives_the_predictions_of_its_source(name):
    program, inputs, expected = load(name)
    for got, want in zip(rk.run(program, inputs, "reference").values(), expected, strict=False):
        got = np.reshape([list(row.values()) for row in got] if isinstance(got, list) else got, want.shape)
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)
        else:
            assert got.tolist() == want.tolist()


def test_onnx_runtime_passes_them_all_by_default(tmp_path):
    for name in NAMES:
        program, inputs, _ = load(name)
        rk.record(program, inputs, tmp_path / f"{name}.repro.zip", backend="reference")
    assert rk.replay(tmp_path, "onnxruntime").exit_status == 0


def plain(model, inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)


def with_a_wrong_map(model, inputs):
    outputs = plain(model, inputs)
    for rows in outputs:
        if isinstance(rows, list):
            rows[-1][max(rows[-1])] += 0.01
    return outputs


def without_a_key(model, inputs):
    labels, rows = plain(model, inputs)
    del rows[1]["low"]
    return [labels, rows]


def wrong_on_a_threshold(model, inputs):
    """Wrong as long as the model has one particular threshold."""
    thresholds = [
        x for node in model.graph.node for own in node.attribute if own.name == "nodes_values" for x in own.floats
    ]
    return [y + (marked_threshold() in thresholds) for y in plain(model, inputs)]


def marked_threshold():
    (op,) = (op for op in load("xgboost_regressor")[0].ops if "nodes_values" in op.attributes)
    return op.attributes["nodes_values"][0]


def test_maps_and_strings_survive_a_bundle_and_a_wrong_map_is_located_and_reduced(tmp_path):
    program, inputs, _ = load("mixed_columns")
    labels, rows = rk.run(program, inputs).values()
    assert isinstance(labels[0], str) and list(rows[0]) == ["high", "low", "middle"]
    rk.record(program, inputs, path := tmp_path / "a.repro.zip", expect={program.output_names[1]: rows})
    assert rk.replay(path, ["cpu", *EMULATED, f"{__name__}:plain"]).exit_status == 0
    assert rk.replay(path, f"{__name__}:without_a_key").exit_status == 1
    faulty = f"{__name__}:with_a_wrong_map"
    (difference,) = rk.replay(path, faulty).results[0].differences
    assert difference.index == [11, 2] and "among the maps' values" in difference.message
    assert [blame.name for blame in rk.locate(path, faulty).ops] == ["ZipMap"]
    assert rk.reduce(path, faulty).ops[1] == 1


def test_reduce_drops_the_trees_that_do_not_matter(tmp_path):
    program, inputs, _ = load("xgboost_regressor")
    rk.record(program, inputs, path := tmp_path / "a.repro.zip")
    rk.reduce(path, f"{__name__}:wrong_on_a_threshold", small := tmp_path / "b.repro.zip")
    (op,) = rk.read_bundle(small).program.ops
    assert set(op.attributes["nodes_treeids"]) == {0} and marked_threshold() in op.attributes["nodes_values"]


def test_a_map_is_fed_from_json_and_written_to_an_archive(cli, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(load("dictionary")[1]))
    rk.record(load("dictionary")[0], tmp_path / "in.json", tmp_path / "a.repro.zip", backend="onnxruntime")
    assert rk.read_bundle(tmp_path / "a.repro.zip").feeds[0].inputs["X"][1].dtype == np.float32
    assert rk.replay(tmp_path / "a.repro.zip", ["reference", "onnxruntime"]).exit_status == 0
    cli("run", FOLDER / "logistic_scaled.onnx", "--dim", "X:0=5", "-o", "out.npz", "-b", "reference")
    assert np.load(tmp_path / "out.npz")["output_probability.values"].shape == (5, 3)


@pytest.mark.parametrize("value", [{1: 2.0}, {"a": "b"}, np.ones(2), [{"a": 1.0}]])
def test_a_map_of_another_type_is_refused(value):
    with pytest.raises(rk.InputError, match="The input 'X'"):
        rk.run(load("dictionary")[0], {"X": value}, "reference")


def test_maps_reach_another_environment_as_they_are():
    feed = {"x": {3: 1.5, -1: 2.0}, "y": [{"a": 1}]}
    assert serving.decode(serving.encode(feed)) == feed


def second_label(model, inputs):
    return [np.array(["second", "second"], object)]


@pytest.mark.parametrize(("gap", "status"), [(0, 0), (0.01, 1)])
def test_a_string_label_may_differ_only_in_a_near_tie(tmp_path, gap, status):
    node = helper.make_node(
        "LinearClassifier", ["x"], ["label", "scores"], domain="ai.onnx.ml", coefficients=[0.1, 0.7, 0.7, 0.1],
        intercepts=[float(gap), 0.0], classlabels_strings=["first", "second"],
    )  # fmt: skip
    inputs = {"x": np.float32([[0.3, 0.3], [5, 1]])}
    program = from_model(model_of([node], inputs, ["label"]))
    assert rk.run(program, inputs, "reference")["label"].tolist() == ["first", "second"]
    rk.record(program, inputs, path := tmp_path / "a.repro.zip", backend="reference")
    report = rk.replay(path, f"{__name__}:second_label")
    assert report.exit_status == status
    assert [(d.got, d.want) for d in report.results[0].differences] == [("'second'", "'first'")] * status
