"""`python=PATH`, with a virtual environment that has only NumPy and ONNX Runtime."""

import random
import subprocess
import sys
import venv
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import reprokit as rk
from reprokit.errors import SetupError
from reprokit.runtimes import serving
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Workers
from tests.support import assert_same_bits, node_program

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
X = np.float32([[1, 2, 3]])
MOODY = """
import os, time
import reprokit as rk

class Moody(rk.Runtime):
    def version(self):
        return "0.9"

    def prepare(self, model, options):
        def run(feed):
            print("noise on standard output")
            [os.getpid, os.abort, lambda: time.sleep(100), lambda: 1 / 0, lambda: __import__("onnx")][feed["x0"]]()
            return [os.getpid()]
        return run
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for module in (np, onnxruntime):
        source = Path(module.__file__).parent
        for path in source.parent.glob(f"{source.name}*"):
            (packages / path.name).symlink_to(path)
    python = folder / "bin" / "python"
    for absent in ("reprokit", "onnx", "ml_dtypes"):
        assert subprocess.run([python, "-I", "-c", f"import {absent}"], capture_output=True).returncode
    return python


@pytest.mark.parametrize(
    ("op", "given", "attributes"),
    [
        ("Neg", X, {}),
        ("Identity", np.array([["é", ""]], object), {}),
        ("SequenceConstruct", X, {}),
        ("Cast", X.astype(ml_dtypes.bfloat16), {"to": TensorProto.INT4}),
        ("Cast", X.astype(ml_dtypes.int4), {"to": TensorProto.FLOAT8E5M2}),
    ],
)
def test_another_environment_gives_the_same_outputs(python, op, given, attributes):
    program, inputs = node_program(op, given, **attributes)
    assert_same_bits(rk.run(program, inputs, f"onnxruntime,python={python}"), rk.run(program, inputs, "onnxruntime"))


def test_crashes_hangs_and_errors_are_handled_as_in_a_worker(python, tmp_path):
    (tmp_path / "moody.py").write_text(MOODY)
    spec = BackendSpec.parse(f"{tmp_path}/moody.py:Moody,python={python}")
    spec.require_installed()
    with Workers(timeout=4) as workers:

        def run(mood):
            outcome, environment = spec.isolated(workers, *node_program("Neg", np.int64(mood)))
            assert environment["moody:Moody"] == "0.9"
            return outcome

        first = run(0).outputs["y0"]
        assert run(3).message == "ZeroDivisionError: division by zero"
        assert run(0).outputs["y0"] == first
        crashed = run(1)
        assert (crashed.status, crashed.message) == ("crash", "the process was killed by SIGABRT")
        with pytest.raises(SetupError, match="No module named 'onnx'"):
            run(4)
        assert run(0).outputs["y0"] != first
        assert run(2).status == "timeout"
        assert run(0).status == "ok"


def test_an_environment_without_the_runtime_is_a_fault_of_the_set_up(python, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(np.__file__).parent.parent))
    with pytest.raises(SetupError, match="No module named 'openvino'"):
        BackendSpec.parse(f"openvino,python={python}").require_installed()
    with pytest.raises(SetupError, match="did not start"):
        BackendSpec.parse("onnxruntime,python=true").require_installed()


def test_every_array_survives_the_messages():
    draw = random.Random(0)
    for dtype in map(np.dtype, ["?", "i1", "u8", ">i4", "f2", "f8", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]):
        for shape in [(), (0,), (3, 0), (2, 3)]:
            array = np.frombuffer(draw.randbytes(dtype.itemsize * int(np.prod(shape))), dtype).reshape(shape).T
            ((back, absent),) = serving.decode(serving.encode({"x": [array, None]})).values()
            assert absent is None
            assert_same_bits(back, array)
