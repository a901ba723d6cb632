"""What other runtimes accept can be recorded, and so can a program that fails."""

import numpy as np
import pytest
from onnx import helper

import reprokit as rk
from tests.support import model_of, node_program, normal

EVERYWHERE = ["cpu", "reference", "onnxruntime"]


def test_a_shape_error_at_run_time_is_recorded(tmp_path):
    model = model_of([helper.make_node("Reshape", ["x", "to"], ["y"])], {"x": normal(1)}, ["y"], 21, {"to": [2, 2]})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    recording = rk.record(model, [{"x": normal(4)}, {"x": normal(5)}], tmp_path / "a.repro.zip")
    assert [feed.expected[0].status for feed in recording.bundle.feeds] == ["ok", "error"]
    assert rk.replay(tmp_path, EVERYWHERE).counts == {"passed": 3}


@pytest.mark.parametrize(
    "change",
    [{"b": normal(5)}, {"scalar": normal(1, 1)}, {"unread": None}, {"unread": ...}],
    ids=["one name with two extents", "scalar with axes", "unread input as None", "unread input left out"],
)
def test_a_feed_that_onnx_runtime_accepts_is_recorded_and_runs(tmp_path, change):
    inputs = {"a": normal(2), "b": normal(2), "scalar": np.array(2, np.float32), "unread": normal(3)}
    nodes = [helper.make_node("Concat", ["a", "b"], ["c"], axis=0), helper.make_node("Mul", ["c", "scalar"], ["y"])]
    model = model_of(nodes, inputs, ["y"])
    for declared in model.graph.input[:2]:
        declared.type.tensor_type.shape.dim[0].dim_param = "n"
    feed = {name: value for name, value in (inputs | change).items() if value is not ...}
    recording = rk.record(model, feed, tmp_path / "a.repro.zip")
    expected = np.concatenate([feed["a"], feed["b"]]) * feed["scalar"]
    np.testing.assert_array_equal(recording.bundle.feeds[0].expected[0].outputs["y"], expected, strict=True)
    assert rk.replay(tmp_path, EVERYWHERE).counts == {"passed": 3}


@pytest.mark.parametrize("inputs", [{}, {"x0": None}, {"x0": normal(2)}, {"x0": np.float64(1)}])
def test_a_feed_that_does_not_fit_is_still_refused(inputs):
    with pytest.raises(rk.InputError, match="'x0'"):
        rk.record(node_program("Neg", np.float32(1))[0], [inputs])


@pytest.mark.parametrize(
    ("given", "status"),
    [(np.float64([[-1, -2]]), 0), ([[-1.0, -2.0]], 0), ([[-1, -2]], 0), (np.float64([[-1, -3]]), 1), ([[-1, -3]], 1)],
)
def test_outputs_that_are_given_in_a_wider_type_are_compared_by_value(tmp_path, given, status):
    rk.record(*node_program("Neg", np.float32([[1, 2]])), tmp_path / "a.repro.zip", expect={"y0": given})
    assert rk.replay(tmp_path, "cpu").exit_status == status


def test_a_bundle_is_not_written_over_an_input(tmp_path):
    program, inputs = node_program("Neg", normal(2))
    with open(path := tmp_path / "inputs.zip", "wb") as stream:
        np.savez(stream, **inputs)
    before = path.read_bytes()
    with pytest.raises(rk.InputError, match="would be lost"):
        rk.record(program, path, path)
    assert path.read_bytes() == before


def test_two_runtimes_of_one_recorded_name_are_refused(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "twin.py").write_text("def run(model, inputs): ...\n")
    with pytest.raises(rk.InputError, match="would call both"):
        rk.record(
            *node_program("Neg", normal(2)), backend=[f"{tmp_path / name}/twin.py:run" for name in ("old", "new")]
        )
