import ast
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import reprokit as rk
from reprokit.dialects.onnx.nodes import ELEMENT_TYPES
from reprokit.dialects.onnx.reader import from_model
from reprokit.errors import SetupError
from reprokit.runtimes import interface, serving
from reprokit.runtimes.adapters import onnx_runtime, open_vino
from reprokit.runtimes.catalog import BUILT_IN, NEEDS_REPROKIT, find_runtime, installed_runtimes
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Workers
from tests.support import FIXTURES, PADDLE, assert_same_bits, feeds_in, model_of, node_program

X = np.float32([[1, -2, 3]])
outside_runtime = pytest.mark.outside_runtime
ONNX_RUNTIMES = ["onnxruntime", *(pytest.param(name, marks=outside_runtime) for name in ("openvino", "tvm"))]


@pytest.fixture(scope="module")
def outcome():
    with Workers(timeout=300) as workers:
        yield lambda backend, program, inputs: BackendSpec.parse(backend).isolated(workers, program, inputs)[0]


@pytest.mark.parametrize(
    "module",
    [interface, serving, *dict.fromkeys(find_runtime(name).module for name in BUILT_IN if name not in NEEDS_REPROKIT)],
)
def test_a_file_for_other_environments_imports_only_its_runtime_and_numpy(module):
    tree = ast.parse(Path(module.__file__).read_text(), feature_version=(3, 8))
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    outside = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
    assert outside <= {"numpy", "tvm_ffi", *getattr(module, "packages", ())}


def test_versions_are_listed_from_metadata():
    assert installed_runtimes()["onnxruntime"] == onnxruntime.__version__


@pytest.mark.parametrize("name", ONNX_RUNTIMES)
def test_a_model_is_recorded_with_the_version_and_replays(name, tmp_path):
    folder = FIXTURES / "onnx" / "resnet"
    feeds = [inputs for inputs, _ in feeds_in(folder)]
    recording = rk.record(folder / "model.onnx", feeds, tmp_path / "a.repro.zip", backend=name)
    assert not recording.findings
    assert recording.bundle.environment[name] == installed_runtimes()[name]
    assert rk.replay(tmp_path, name).counts == {"passed": 1}


@outside_runtime
def test_paddle_is_recorded_with_the_version_of_its_environment(tmp_path):
    folder = FIXTURES / "paddle" / "mlp"
    recording = rk.record(folder / "model.json", folder / "inputs.npz", tmp_path / "a.repro.zip", backend=PADDLE)
    assert not recording.findings and recording.bundle.environment["paddle"].startswith("3.3.")
    assert rk.replay(tmp_path, PADDLE).counts == {"passed": 1}


def test_paddle_without_an_environment_says_how_to_name_one(cli):
    done = cli("run", FIXTURES / "paddle" / "mlp" / "model.json", "-b", "paddle", status=2)
    assert "no build past Python 3.13" in done.stderr and "-b paddle,python=PATH" in done.stderr


@pytest.mark.parametrize("name", ONNX_RUNTIMES)
def test_inputs_and_outputs_keep_their_places(name, outcome):
    inputs = {"unread": X, "b.0": X + 1, "a": X, "scalar": np.array(3, np.int64), "empty": X[:0]}
    nodes = [
        helper.make_node("Dropout", ["b.0"], ["passed"]),
        helper.make_node("Sub", ["a", "b.0"], ["difference"]),
        helper.make_node("Shape", ["a"], ["shape"]),
        helper.make_node("Neg", ["scalar"], ["negated"]),
        helper.make_node("Less", ["empty", "a"], ["none"]),
    ]
    program = from_model(model_of(nodes, inputs, ["shape", "passed", "a", "difference", "negated", "none"]))
    for feed in (inputs, inputs | {"unread": None}):
        result = outcome(name, program, feed)
        assert result.message == ""
        assert_same_bits(result.outputs, rk.run(program, feed, "reference"))


@pytest.mark.parametrize("name", ONNX_RUNTIMES)
def test_a_missing_kernel_is_told_from_a_finding(name, outcome):
    op, given = ("Tan", X.astype(np.float64)) if name == "onnxruntime" else ("Det", np.eye(2, dtype=np.float32))
    missing = outcome(name, *node_program(op, given))
    assert (missing.status, missing.is_unsupported) == ("error", True)
    failed = outcome(name, *node_program("MatMul", X, X))
    assert (failed.status, failed.is_unsupported) == ("error", False)
    assert "Exception from" not in failed.headline and "\n" not in failed.headline


@pytest.mark.parametrize("name", ONNX_RUNTIMES[1:])
def test_a_default_that_cannot_be_overridden_is_no_verdict(name, outcome):
    model = model_of([helper.make_node("Add", ["x", "w"], ["y"])], {"x": X, "w": X}, ["y"], initializers={"w": X})
    assert_same_bits(outcome(name, from_model(model), {"x": X}).outputs["y"], X + X)
    with pytest.raises(SetupError, match="default"):
        outcome(name, from_model(model), {"x": X, "w": -X})


@pytest.mark.parametrize("name", ONNX_RUNTIMES[1:])
def test_bfloat16_goes_in_and_out(name, outcome):
    given = X.astype(ml_dtypes.bfloat16)
    assert_same_bits(outcome(name, *node_program("Transpose", given)).outputs["y0"], given.T)


def test_the_table_of_narrow_types_agrees_with_onnx():
    for kind, (code, name, _) in onnx_runtime._BEYOND_NUMPY.items():
        assert (kind, name) == (f"tensor({onnx.TensorProto.DataType.Name(code).lower()})", ELEMENT_TYPES[code])


def test_a_provider_that_falls_back_to_the_cpu_does_not_pass(monkeypatch):
    program, inputs = node_program("Neg", X)
    real = onnxruntime.InferenceSession

    def falling_back(model, settings, providers, **options):
        return real(model, settings, providers=["CPUExecutionProvider"], **options)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", falling_back)
    for backend in ("onnxruntime", "onnxruntime,cpu_fallback=true"):
        with pytest.raises(SetupError, match="CUDAExecutionProvider did not load"):
            rk.run(program, inputs, backend, options={"provider": "CUDAExecutionProvider"})


@pytest.mark.skipif("AzureExecutionProvider" not in onnxruntime.get_available_providers(), reason="needs two providers")
def test_single_nodes_fall_back_only_when_that_is_allowed():
    # This provider loads without any network, and has no kernel for a standard op.
    program, inputs = node_program("Neg", X)
    with pytest.raises(SetupError, match="cannot run every node"):
        rk.run(program, inputs, "onnxruntime,provider=AzureExecutionProvider")
    assert_same_bits(rk.run(program, inputs, "onnxruntime,provider=AzureExecutionProvider,cpu_fallback=true")["y0"], -X)


def test_maps_come_back_as_dictionaries():
    node = helper.make_node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[0, 1, 2])
    model = model_of([node], {"x": X}, ["y"])
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    model.graph.output[0].type.CopyFrom(
        helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, floats))
    )
    assert rk.run(from_model(model), {"x": X}, "onnxruntime") == {"y": [{0: 1, 1: -2, 2: 3}]}


def test_a_headline_is_the_same_inside_a_branch(outcome):
    inputs = {"x": X, "shape": np.int64([2, 2]), "c": np.array(True)}
    reshape = helper.make_node("Reshape", ["x", "shape"], ["r"], "inner")
    branch = helper.make_graph([reshape], "branch", [], [onnx.ValueInfoProto(name="r")])
    nested = helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)
    plain, inside = (
        outcome("onnxruntime", from_model(model_of([node], inputs, node.output)), inputs) for node in (reshape, nested)
    )
    assert plain.message != inside.message and plain.headline == inside.headline
    assert plain.headline.startswith("Reshape: ") and ".h:" not in plain.headline and "reshaped" in plain.headline


def test_openvino_is_asked_for_the_models_own_precision_or_refused(monkeypatch, tmp_path):
    settings = []

    class Core:
        """A CPU without bfloat16, on which OpenVINO ignores the hint."""

        read_model = get_property = create_infer_request = lambda self, *_: self

        def compile_model(self, model, device, given):
            settings.append(given)
            return self

        def get_type_name(self):
            return "f32"

    monkeypatch.setattr(open_vino, "_runtime", lambda: type("openvino", (), {"Core": Core}))
    open_vino.prepare(tmp_path, {"precision": "model", "threads": 0})
    assert settings == [{"EXECUTION_MODE_HINT": "ACCURACY"}]
    with pytest.raises(open_vino.SetupFault, match="cannot compute in bfloat16"):
        open_vino.prepare(tmp_path, {"precision": "bfloat16", "threads": 0})


@pytest.mark.parametrize("name", ONNX_RUNTIMES[:2])
def test_no_usage_is_reported_and_nothing_is_written_at_home(name, cli, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    # The command runs in this folder, so the mock hides the real package, and nothing could be sent.
    (tmp_path / "openvino_telemetry.py").write_text("open('reported', 'w').close()\nraise ImportError")
    for variable in ("ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME", "CI"):
        monkeypatch.delenv(variable, raising=False)
    cli("record", FIXTURES / "onnx" / "lstm" / "model.onnx", "-b", name, "-o", "a.repro.zip", HOME=str(home))
    cli("doctor", HOME=str(home))
    assert not (tmp_path / "reported").exists() and list(home.iterdir()) == []
