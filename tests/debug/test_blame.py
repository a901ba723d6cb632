"""The verdict that `locate` gives an op."""

import json

import numpy as np
import pytest
from onnx import helper

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from tests.debug.programs import bundle_of, recorded
from tests.support import ONNX_MODELS, model_of, node_program, normal


@pytest.mark.parametrize("name", [*ONNX_MODELS, "loop", "resnet_loop"])
def test_nothing_is_blamed_on_a_healthy_runtime(name):
    location = rk.locate(bundle_of(name), "onnxruntime")
    assert (location.ops, location.exit_status) == ([], 0)


def test_rounding_is_told_from_a_wrong_answer():
    cancelling = np.concatenate([x := normal(3000) * 1e4, -x[::-1]])
    location = rk.locate(
        rk.record(*node_program("ReduceSum", np.stack([cancelling, np.roll(cancelling, 7)]), [1])).bundle, "onnxruntime"
    )
    assert (location.failure, location.ops, location.exit_status) == ("", [], 0)
    (blame,) = rk.locate(rk.record(*node_program("Exp", normal(9))).bundle, "tests.faulty_runtimes:wrong").ops
    assert (blame.verdict, blame.closer) == ("wrong", "reprokit")


def test_a_sum_that_we_get_exactly_by_luck_is_no_fault_of_a_runtime_with_another_order(tmp_path, monkeypatch):
    (tmp_path / "in_order.py").write_text("def run(model, inputs):\n    return [inputs['x0'].cumsum()[-1:]]\n")
    monkeypatch.syspath_prepend(tmp_path)
    bundle = recorded(*node_program("ReduceSum", np.float32([1e30, 1, -1e30])))
    assert bundle.feeds[0].expected[0].outputs["y0"] == 1
    location = rk.locate(bundle, "in_order:run")
    assert (location.ops, location.exit_status) == ([], 0)


def test_undefined_behaviour_and_the_first_nan_are_named(cli, tmp_path):
    nodes = [
        helper.make_node("Neg", ["x"], ["a"]),
        helper.make_node("Sqrt", ["a"], ["b"], "root"),
        helper.make_node("Cast", ["b"], ["y"], "cast", to=6),
    ]
    rk.record(
        from_model(model_of(nodes, {"x": np.ones(2, np.float32)}, ["y"])),
        {"x": np.ones(2, np.float32)},
        tmp_path / "a.repro.zip",
    )
    runtime = "tests.faulty_runtimes:wrong"
    printed = json.loads(cli("locate", "a.repro.zip", "-b", runtime, "--json", "--html", "page.html", status=1).stdout)
    assert [(op["name"], op["op"], op["verdict"]) for op in printed["ops"]][-1] == ("cast", "onnx.Cast", "undefined")
    assert "undefined in ONNX" in printed["ops"][-1]["message"] and "NaN arises in root" in printed["first_non_finite"]
    assert "<rect" in (tmp_path / "page.html").read_text()
    assert json.loads(cli("locate", "a.repro.zip", "-b", "cuda-emulated", "--json").stdout)["ops"] == []


def test_locate_works_between_our_own_backends(monkeypatch):
    from reprokit.backends.cuda import backend, compiler

    monkeypatch.setattr(backend, "ptx_for", lambda kernel: compiler.ptx_for(kernel).replace("sub.rn", "add.rn"))
    program = rk.trace(normal(40))(lambda x: abs(x * 3 - x) + 1)
    assert [blame.op for blame in rk.locate(rk.record(program).bundle, "cuda-emulated").ops] == ["core.subtract"]
