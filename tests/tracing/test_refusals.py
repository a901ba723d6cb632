"""What cannot be traced faithfully is refused, with the reason."""

import numpy as np
import pytest

import reprokit as rk
from tests.support import call, normal
from tests.tracing.support import arrays_for, traced


def lossy_assignment(integers):
    integers += 0.5
    return integers


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda floats: floats.swapaxes(0, 5), "axis 5 is out of range"),
        (lambda floats: np.moveaxis(floats, 0, 5), "axis 5 is out of bounds"),
        (lambda floats: np.repeat(floats, 2, 5), "axis 5 is out of range"),
        (lambda floats: np.roll(floats, 1, 5), "axis 5 is out of range"),
        (lambda floats: np.split(floats, 2, 5), "axis 5 is out of range"),
        (lambda floats: np.pad(floats, -1), "padding cannot be negative"),
        (lambda floats: np.tile(floats, -1), "repeats cannot be negative"),
        (lambda floats: np.repeat(floats, -1), "repeats cannot be negative"),
        (lambda floats: np.diff(floats, -1), "difference cannot be negative"),
        (lambda floats: floats[1.5:], "interpreted as an integer"),
        (lambda floats: floats.reshape(2.5, -1), "interpreted as an integer"),
        (lambda floats, integers: np.take_along_axis(floats, integers[0], 1), "as many axes"),
        (lossy_assignment, "cannot be assigned to int32"),
    ],
)
def test_what_numpy_refuses_is_refused(function, message):
    inputs = arrays_for(function)
    with pytest.raises((ValueError, TypeError, IndexError)):
        function(*(array.copy() for array in inputs.values()))
    with pytest.raises(rk.ProgramError, match=message):
        traced(function, inputs)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda floats: np.emath.sqrt(floats), "scimath.sqrt cannot be traced"),
        (lambda floats: floats.var(dtype=float), "numpy.var cannot be traced with these arguments: got an unexpected"),
        (lambda integers: rk.while_loop(lambda t: t < 0.3, lambda t: integers[2, 2], 0.5), "starts as 0.5"),
        (lambda floats: rk.cond(floats.sum() > 0, lambda: {"y": floats}, lambda: {"y": floats}), "not a dictionary"),
        (lambda floats: {1: floats}, "must be strings"),
    ],
)
def test_what_would_differ_from_numpy_is_refused(function, message):
    with pytest.raises(rk.ReprokitError, match=message):
        traced(function, arrays_for(function))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reprokit.cond"),
        (lambda x: x @ x, "cannot be contracted"),
        (np.linalg.inv, "numpy.linalg.inv cannot be traced"),
        (lambda x: x[x > 0], "numpy.where"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(rk.ReprokitError, match=message):
        call(function, normal(2, 3))


def test_an_op_that_onnx_lacks_is_named(tmp_path):
    doubled = rk.loop_op("test.doubled", override=True)(lambda x: x * 2)
    with pytest.raises(rk.UnsupportedError, match=r"test\.doubled"):
        rk.save(rk.trace(normal(2))(lambda x: doubled(x)), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_squeeze_that_would_drop_a_dynamic_axis_fails_the_run(tmp_path):
    program = rk.trace(rk.tensor_type("float32", ["N", 1, 3]))(lambda x: x.squeeze().sum(axis=0))
    rk.save(program, tmp_path / "model.onnx")
    for each in (program, rk.load(tmp_path / "model.onnx")):
        assert rk.run(each, {"x": np.ones((2, 1, 3), np.float32)}, "reference")["out0"].tolist() == [2, 2, 2]
    with pytest.raises(rk.ExecutionError, match="would also drop the dynamic axis 0"):
        rk.run(program, {"x": np.ones((1, 1, 3), np.float32)}, "reference")
