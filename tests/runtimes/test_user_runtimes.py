import json
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from reprokit.errors import SetupError, UnsupportedError
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Workers
from tests.support import FIXTURES, model_of, node_program

X = np.float32([1, -2])
OBJECT = """
import reprokit as rk

class Compiler(rk.Runtime):
    dialects = ("*",)
    options = {"scale": 1.0, "library": ""}
    local_options = ("library",)
    prepared = []

    def version(self):
        return "7.1"

    def prepare(self, model, options):
        self.prepared.append(model.name)
        return lambda feed: {"y0": -feed["x0"] * options["scale"]} if feed["x0"].any() else 1 / 0

    def classify(self, error):
        return "unsupported"

    def headline(self, message):
        return message.upper()
"""


@pytest.fixture
def runtime(tmp_path):
    def write(source, name="mine.py", attribute="run"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
        return f"{path}:{attribute}"

    return write


def test_files_with_one_stem_are_different_runtimes(runtime):
    program, inputs = node_program("Neg", X)
    names = ["old/mine.py", "new/mine.py", "json.py", "a.b-c.py"]
    backends = [runtime(f"run = lambda model, inputs: [{number}]", name) for number, name in enumerate(names)]
    assert [rk.run(program, inputs, backend)["y0"] for backend in backends] == [0, 1, 2, 3]
    assert sys.modules["json"] is json


def test_each_checkout_runs_its_own_helper_modules(runtime):
    program, inputs = node_program("Neg", X)
    source = "import early\ndef run(*_):\n    from late.part import N\n    return [early.N + N]"
    runs = []
    for number, folder in enumerate(["old", "new"], start=1):
        backend = runtime(source, f"{folder}/mine.py")
        runtime(f"N = {number}", f"{folder}/early.py")
        runtime("", f"{folder}/late/__init__.py")
        runtime(f"N = {10 * number}", f"{folder}/late/part.py")
        runs.append(rk.compile(program, backend))
    assert [run(inputs)["y0"] for run in runs * 2] == [11, 22, 11, 22]


def test_each_call_gets_a_fresh_model_and_fresh_inputs(runtime):
    source = "def run(model, inputs):\n    del model.graph.node[0]\n    inputs['x0'] += 1\n    return [inputs['x0']]"
    program, inputs = node_program("Neg", X)
    run = rk.compile(program, runtime(source))
    assert [run(inputs)["y0"].tolist() for _ in range(3)] == [[2, -1]] * 3


def test_strings_arrive_as_str(runtime):
    backend = runtime("run = lambda model, inputs: [inputs['x0'] == 'é']")
    assert rk.run(*node_program("Identity", np.array(["é", "e"], object)), backend)["y0"].tolist() == [True, False]


@pytest.mark.parametrize("statement", ["import no_such_module", "import ctypes; ctypes.CDLL('libno_such.so')"])
def test_what_a_runtime_cannot_load_is_a_fault_of_the_set_up(runtime, statement):
    program, inputs = node_program("Neg", X)
    with pytest.raises(SetupError, match="no_such"):
        BackendSpec.parse(runtime(f"def run(model, inputs):\n    {statement}")).runner(program)(inputs)


@pytest.mark.parametrize(("error", "is_unsupported"), [("NotImplementedError", True), ("ValueError", False)])
def test_other_errors_are_the_runtimes(runtime, error, is_unsupported):
    program, inputs = node_program("Neg", X)
    outcome = BackendSpec.parse(runtime(f"def run(*_):\n    raise {error}('a\\nb')")).runner(program)(inputs)
    assert (outcome.status, outcome.message, outcome.headline) == ("error", f"{error}: a\nb", f"{error}: a")
    assert outcome.is_unsupported == is_unsupported


def test_only_an_output_that_should_be_a_tensor_is_blamed_for_being_none(runtime):
    model = model_of([helper.make_node("Neg", ["x"], ["y"])], {"x": X}, ["y"])
    spec = BackendSpec.parse(runtime("run = lambda model, inputs: [object()]"))
    with pytest.raises(SetupError, match="cannot compare"):
        spec.runner(from_model(model))({"x": X})
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    assert "not a tensor" in spec.runner(from_model(model))({"x": X}).message


def test_an_object_prepares_once_and_states_its_options_version_and_errors(runtime):
    backend = runtime(OBJECT, "compiler.py", "Compiler")
    spec = BackendSpec.parse(f"{backend},scale=2,library=/opt/a.so")
    program, inputs = node_program("Neg", X)
    run = spec.runner(program)
    assert [run(inputs).outputs["y0"].tolist() for _ in range(2)] == [[-2, 4]] * 2
    failed = run({"x0": X * 0})
    assert (failed.is_unsupported, failed.headline) == (True, "ZERODIVISIONERROR: DIVISION BY ZERO")
    assert sys.modules["compiler"].Compiler.prepared == ["model.onnx"]
    assert (spec.recorded_name, spec.recorded_options) == ("compiler:Compiler,scale=2", {"scale": 2.0})
    assert spec.environment()["compiler:Compiler"] == "7.1"


@pytest.mark.parametrize(("answer", "complaint"), [("'bug'", "gave 'bug'"), ("[][0]", "raised IndexError")])
def test_a_runtime_that_cannot_sort_its_error_gets_no_verdict(runtime, answer, complaint):
    source = f"class R:\n    prepare = lambda *_: 1 / 0\n    classify = lambda *_: {answer}"
    with pytest.raises(SetupError, match=complaint):
        rk.run(*node_program("Neg", X), runtime(source, "sorting.py", "R"))


def test_a_runtime_gets_only_the_dialects_that_it_takes(runtime):
    source = "class R:\n    dialects = {!r}\n    prepare = lambda self, model, _: lambda _: [model.name] * {}"
    paddle, traced = rk.load(FIXTURES / "paddle" / "mlp" / "model.json"), rk.trace(X)(lambda x: -x)
    feed = dict(np.load(FIXTURES / "paddle" / "mlp" / "inputs.npz"))

    def file_for(program, inputs, *dialects):
        text = source.format(dialects, len(program.outputs))
        backend = runtime(text, f"takes_{len(dialects)}{dialects[0].strip('*')}.py", "R")
        return next(iter(rk.run(program, inputs, backend).values())).item()

    assert file_for(traced, {"x": X}, "paddle", "onnx") == "model.onnx"
    assert file_for(traced, {"x": X}, "*") == "program.json"
    assert file_for(paddle, feed, "onnx", "paddle") == "model.json"
    with pytest.raises(UnsupportedError, match="takes ONNX programs"):
        rk.run(paddle, feed, "onnxruntime")


def test_the_version_is_recorded_after_a_crash_and_no_model_is_left(runtime, tmp_path, monkeypatch):
    source = "import os\nclass R:\n    version = '3.0'\n    def prepare(self, model, options):\n        os.abort()"
    spec = BackendSpec.parse(runtime(source, "crashing.py", "R"))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with Workers() as workers:
        outcome, environment = spec.isolated(workers, *node_program("Neg", X))
    assert (outcome.status, environment["crashing:R"]) == ("crash", "3.0")
    assert list(scratch.iterdir()) == []
