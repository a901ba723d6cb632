import json

import numpy as np
import onnx
import onnx.backend.test
import pytest
import safetensors.numpy
from onnx import TensorProto, helper, numpy_helper

import reprokit as rk
from reprokit import onnx_backend
from reprokit.bundles.compare import compare_outputs
from reprokit.dialects.onnx import writer
from reprokit.dialects.onnx.reader import from_model
from reprokit.dialects.onnx.writer import to_model
from tests.support import FIXTURES, ONNX_MODELS, assert_same_bits, feeds_in, model_of, node_program, normal, run_node
from tools import onnx_cases

SHARES = 8


@pytest.mark.parametrize("name", ONNX_MODELS)
def test_a_model_matches_its_framework_with_the_same_bits_everywhere(name, tmp_path):
    program = rk.load(FIXTURES / "onnx" / name / "model.onnx")
    for suffix in (".json", ".msgpack", ".py", ".onnx"):
        rk.save(program, tmp_path / f"model{suffix}")
        rk.assert_structural_equal(rk.load(tmp_path / f"model{suffix}"), program)
    onnx.checker.check_model(tmp_path / "model.onnx")
    for inputs, expected in feeds_in(FIXTURES / "onnx" / name):
        ours = rk.run(program, inputs, threads=1)
        for got, want in zip(ours.values(), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
        for other, threads in (("cpu", 2), ("cpu", 3), ("reference", None), ("cuda-emulated", None)):
            assert_same_bits(rk.run(program, inputs, other, threads=threads), ours)
        assert compare_outputs(rk.run(program, inputs, "onnxruntime"), ours, rk.Policy()) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", ONNX_MODELS)
def test_a_model_gives_the_same_bits_on_a_gpu(name):
    program = rk.load(FIXTURES / "onnx" / name / "model.onnx")
    for inputs, _ in feeds_in(FIXTURES / "onnx" / name):
        assert_same_bits(rk.run(program, inputs, "cuda"), rk.run(program, inputs))


@pytest.fixture(scope="module")
def cases():
    return onnx_cases.all_cases()


@pytest.mark.parametrize("share", range(SHARES))
def test_every_node_case_survives_export_and_a_share_runs_on_every_backend(cases, share):
    """`python -m tools.onnx_cases` runs them all."""
    for case in cases[share::SHARES]:
        onnx_cases.check_round_trip(case)
    for case in cases[share :: SHARES * 5]:
        status, reason, _ = onnx_cases.run_case(case)
        assert status != "WRONG", (case.name, reason)


def test_the_standards_own_runner_can_drive_us():
    runner = onnx.backend.test.BackendTest(onnx_backend, __name__)
    tests = runner.test_cases["OnnxBackendNodeModelTest"]
    for name in ("test_gemm_all_attributes_cpu", "test_loop11_cpu", "test_sequence_insert_at_back_cpu"):
        getattr(tests(name), name)()
    assert onnx_backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [np.ones(2)])["y"].tolist() == [-1, -1]


X = normal(2, 3, 4, 5)
OLD_FORMS = [
    ("Softmax", 11, [X], {"axis": 1}), ("LogSoftmax", 7, [X], {}), ("Hardmax", 11, [X], {"axis": 2}), ("Softmax", 13, [X], {"axis": 1}),
    ("Squeeze", 11, [X[:1]], {"axes": [0]}), ("Unsqueeze", 11, [X], {"axes": [-1, 0]}), ("Clip", 7, [X], {"min": -0.5}),
    ("ReduceSum", 11, [X], {"axes": [1]}), ("ReduceMean", 13, [X], {"axes": [-1], "keepdims": 0}), ("Slice", 9, [X], {"starts": [1], "ends": [99], "axes": [2]}),
    ("Slice", 13, [X, [-99], [-100], [3], [-1]], {}), ("Pad", 7, [X], {"pads": [0, 1, 0, 2, 0, 0, -1, 1], "value": 2.0}), ("Split", 11, [X], {"split": [1, 2], "axis": 1, "outputs": 2}),
    ("TopK", 9, [X], {"k": 2, "outputs": 2}), ("Upsample", 7, [X], {"scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear"}), ("Upsample", 9, [X, np.float32([1, 1, 3, 2])], {}),
    ("Resize", 10, [X, np.float32([1, 1, 2.5, 2])], {"mode": "linear"}), ("Resize", 10, [X, np.float32([1, 1, 0.6, 0.5])], {}),
    ("Resize", 13, [X, None, None, [2, 3, 7, 3]], {"mode": "cubic", "coordinate_transformation_mode": "pytorch_half_pixel"}),
    ("BatchNormalization", 7, [X, *np.abs(normal(4, 3))], {}), ("Dropout", 10, [X], {}), ("Scatter", 9, [X[0, 0], [[1, 0, 2, 3, 1]], X[0, 0, :1]], {}),
    ("Gemm", 7, [X[0, 0], X[0, 1], X[0, 0, :, :1]], {"transB": 1}), ("GroupNormalization", 21, [X, normal(3), normal(3)], {"num_groups": 3}),
    ("ConvTranspose", 11, [X, normal(3, 2, 3, 2)], {"strides": [2, 3], "auto_pad": "SAME_UPPER"}), ("MaxPool", 12, [X], {"kernel_shape": [2, 3], "outputs": 2}),
    ("LSTM", 14, [X[0], normal(2, 8, 5), normal(2, 8, 2), normal(2, 16), np.int32([3, 1, 2, 3]), None, None, normal(2, 6)], {"hidden_size": 2, "direction": "bidirectional", "clip": 1.5, "outputs": 3}),
    ("GRU", 14, [X[0], normal(1, 6, 5), normal(1, 6, 2), normal(1, 12), np.int32([3, 1, 2, 3])], {"hidden_size": 2, "direction": "reverse", "activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4], "outputs": 2}),
]  # fmt: skip


@pytest.mark.parametrize(
    ("op_type", "opset", "operands", "options"), OLD_FORMS, ids=[f"{form[0]}-{form[1]}" for form in OLD_FORMS]
)
def test_an_op_follows_its_opset_as_onnx_runtime_does(op_type, opset, operands, options):
    program, inputs = node_program(op_type, *operands, opset=opset, **options)
    assert [
        d.message for d in compare_outputs(rk.run(program, inputs), rk.run(program, inputs, "onnxruntime"), rk.Policy())
    ] == []


def unusual_model():
    reference = helper.make_node("LeakyRelu", ["a"], ["b"])
    reference.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    function = helper.make_function(
        "local",
        "Leak",
        ["a"],
        ["b"],
        [reference],
        [helper.make_opsetid("", 21)],
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )
    branch = helper.make_graph(
        [helper.make_node("Add", ["leaked", "sparse"], ["sum"])],
        "branch",
        [],
        [helper.make_tensor_value_info("sum", 1, [3])],
    )
    nodes = [
        helper.make_node("Leak", ["x"], ["halved"], domain="local"),
        helper.make_node("Leak", ["halved"], ["leaked"], domain="local", slope=0.25, doc_string="Why."),
        helper.make_node("If", ["flag"], ["chosen"], then_branch=branch, else_branch=branch),
        helper.make_node("Clip", ["chosen", "", "high"], ["y"], "NAME"),
    ]
    helper.set_metadata_props(nodes[0], {"key": "value"})
    model = model_of(
        nodes,
        {"x": normal(3), "high": np.float32(0)},
        [],
        initializers={"high": np.float32(5), "flag": True},
        functions=[function],
        doc_string="Doc.",
        producer_name="test",
    )
    model.graph.output.append(helper.make_tensor_value_info("y", 1, ["N"], "Result."))
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(
            numpy_helper.from_array(np.float32([9]), "sparse"), numpy_helper.from_array(np.array([2])), [3]
        )
    )
    return onnx.ModelProto.FromString(model.SerializeToString().replace(b"NAME", b"N\xff\xfeE"))


def test_import_keeps_everything_and_export_gives_it_back():
    model = unusual_model()
    program = rk.load_json(rk.save_json(from_model(model)))
    exported = to_model(program)
    for own in (model, exported):
        own.graph.initializer.sort(key=lambda tensor: tensor.name)
        own.opset_import.sort(key=lambda opset: opset.domain)
    assert exported == model
    x = np.float32([-8, 1, 2])
    assert rk.run(program, {"x": x})["y"].tolist() == [-1, 1, 5] and rk.run(program, {"x": x, "high": np.float32(20)})[
        "y"
    ].tolist() == [-1, 1, 11]


def unsupported_model():
    nodes = [
        helper.make_node("Gelu", ["x"], ["a"], "theirs", domain="com.microsoft"),
        helper.make_node("Relu", ["a"], ["b"], "fine"),
        helper.make_node("BiasGelu", ["b", "x"], ["y"], "biased", domain="com.microsoft"),
    ]
    return model_of(nodes, {"x": normal(4)}, ["y"])


def test_all_ops_that_cannot_run_are_listed_and_the_model_can_still_be_recorded(tmp_path):
    program = from_model(unsupported_model())
    with pytest.raises(rk.UnsupportedError, match=r"(?s)Gelu \('theirs'\).*BiasGelu \('biased'\)"):
        rk.compile(program)
    rk.record(
        program,
        None,
        path := tmp_path / "a.repro.zip",
        backend="onnxruntime",
        options={"optimization": "basic"},
        threads=1,
    )
    assert rk.read_bundle(path).runtime_options == {
        "onnxruntime": {"optimization": "basic", "provider": "CPUExecutionProvider", "threads": 1}
    }
    assert (rk.replay(path, "onnxruntime").exit_status, rk.replay(path).exit_status) == (0, 2)
    assert rk.reduce(path, "tests.runtimes:crash|biased").ops == (3, 1)
    assert [blame.name for blame in rk.locate(path, "tests.runtimes:op|fine").ops] == ["fine"]
    with pytest.raises(rk.UnsupportedError, match="no attribute 'broadcast'"):
        run_node("Add", X, X, broadcast=1)


def test_a_user_can_register_a_lowering(backend):
    @rk.register_lowering("onnx.test.Scale", override=True)
    def scale(x, *, factor: float = 2.0):
        return x * factor

    assert_same_bits(run_node("Scale", X, domain="test", factor=3.0, backend=backend), X * 3)


def with_external_data(folder):
    model = model_of(
        [helper.make_node("Add", ["x", "w"], ["y"])], {"x": normal(600)}, ["y"], initializers={"w": normal(600, seed=1)}
    )
    program = from_model(model)
    folder.mkdir(parents=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return program


def test_external_data_loads_through_the_links_of_a_hugging_face_cache(tmp_path):
    program, snapshot = with_external_data(tmp_path / "blobs"), tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "1a"), ("weights.bin", "2b")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert rk.load(snapshot / "model.onnx") == program


@pytest.mark.parametrize("location", ["../other/weights.bin", "absolute", "link.bin"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    with_external_data(tmp_path / "other")
    (folder := tmp_path / "model").mkdir()
    (folder / "link.bin").symlink_to(tmp_path / "other" / "weights.bin")
    model = onnx.load(tmp_path / "other" / "model.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.replace(
        "absolute", str(tmp_path / "other" / "weights.bin")
    )
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(rk.FormatError, match="leads out of"):
        rk.load(folder / "model.onnx")


def test_saving_twice_does_not_grow_the_data_file(tmp_path):
    program = with_external_data(tmp_path / "source")
    for _ in range(2):
        writer.write_model(program, tmp_path / "out.onnx", largest_inline=0)
        assert (tmp_path / "out.onnx.data").stat().st_size == 2400
    assert rk.load(tmp_path / "out.onnx") == from_model(onnx.load(tmp_path / "out.onnx")) == program


def test_inputs_and_expectations_come_in_every_form(tmp_path):
    program, inputs = node_program("Neg", x := normal(2, 3))
    np.save(tmp_path / "in.npy", np.asfortranarray(x.astype(">f4")))
    np.savez(tmp_path / "out.npz", -x)
    for name, arrays in (("in", inputs), ("out", {"y0": -x})):
        safetensors.numpy.save_file(arrays, tmp_path / f"{name}.safetensors")
    (tmp_path / "test_data_set_0").mkdir()
    for name, array in (("input_0", x), ("output_0", -x)):
        onnx.save_tensor(numpy_helper.from_array(array), tmp_path / "test_data_set_0" / f"{name}.pb")
    pairs = [
        (tmp_path / a, tmp_path / b)
        for a, b in (("in.npy", "out.npz"), ("in.safetensors", "out.safetensors"), ("test_data_set_0", "."))
    ]
    pairs += [
        (inputs, {"out0": -x}),
        (FIXTURES / "polygraphy" / "inputs.json", FIXTURES / "polygraphy" / "outputs.json"),
    ]
    recordings = [rk.record(program, given, expect=expected) for given, expected in pairs]
    assert len({recording.bundle.identity() for recording in recordings}) == 1 and not recordings[0].findings


def test_drawn_inputs_are_seeded_and_valid(cli, tmp_path):
    model = FIXTURES / "onnx" / "bert" / "model.onnx"
    assert (
        "drawn from seed 3: x [2, 5]" in cli("record", model, "--seed", 3, "--dim", "s27=5", "-o", "a.repro.zip").stdout
    )
    (feed,) = rk.read_bundle(tmp_path / "a.repro.zip").feeds
    assert feed.expected[0].status == "ok"
    for seed, is_same in ((3, True), (4, False)):
        assert (
            np.array_equal(
                rk.record(model, seed=seed, dimensions={"s27": 5}).bundle.feeds[0].inputs["x"], feed.inputs["x"]
            )
            == is_same
        )
    assert "s27, s77" in cli("record", model, "--dim", "batch=5", "-o", "b.repro.zip", status=2).stderr


def test_bfloat16_passes_through_npz_files(cli, tmp_path):
    program, inputs = node_program("Neg", normal(3).astype(rk.types.bfloat16.numpy))
    rk.save(program, tmp_path / "p.json")
    np.savez(tmp_path / "in.npz", **inputs)
    cli("run", "p.json", "--inputs", "in.npz", "-o", "out.npz")
    assert not rk.record(
        program, tmp_path / "in.npz", expect=tmp_path / "out.npz", policy=rk.Policy(rk.Tolerance(ulps=0))
    ).findings
    assert (
        json.loads((tmp_path / "p.json").read_text())["format"] == "reprokit"
        and to_model(program).graph.input[0].type.tensor_type.elem_type == TensorProto.BFLOAT16
    )
