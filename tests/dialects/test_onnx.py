import json

import numpy as np
import onnx
import onnx.backend.test
import pytest
import safetensors.numpy
from onnx import TensorProto, helper, numpy_helper

import reprokit as rk
from reprokit import onnx_backend
from reprokit.dialects.onnx import writer
from reprokit.dialects.onnx.reader import from_model
from reprokit.dialects.onnx.writer import to_model
from reprokit.ir.registry import registered_ops
from reprokit.judging.comparison import compare_outputs
from reprokit.version import NUMERICS
from tests.support import FIXTURES, ONNX_MODELS, assert_same_bits, feeds_in, model_of, node_program, normal, run_node
from tools import onnx_cases, onnx_forms

SHARES = 4
GOLDEN = json.loads(onnx_cases.GOLDEN.read_text())
X = normal(2, 3, 4, 5)


def assert_agrees_with_onnx_runtime(program, inputs):
    ours, theirs = (rk.run(program, inputs, backend) for backend in ("reference", "onnxruntime"))
    assert [f"{d.output}: {d.message}" for d in compare_outputs(ours, theirs, rk.Policy())] == []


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
        for other, threads in (("cpu", 3), ("reference", None), ("cuda-emulated", None)):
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
    for case in cases[share :: SHARES * 11]:
        onnx_cases.check_python_code(case)
        status, reason, _ = onnx_cases.run_case(case)
        assert status != "WRONG", (case.name, reason)


@pytest.mark.parametrize("name", onnx_forms.FORMS)
def test_a_form_has_the_bits_that_were_pinned(name, backend):
    assert onnx_cases.digest_of(rk.run(*onnx_forms.FORMS[name], backend)) == GOLDEN["forms"][name]


@pytest.mark.skipif(GOLDEN["onnx"] != onnx.__version__, reason="another release of onnx has other cases")
def test_every_lowering_has_the_bits_that_were_pinned(cases):
    assert GOLDEN["numerics"] == NUMERICS
    covered, moved = {kind for program, _ in onnx_forms.FORMS.values() for kind in program.op_counts()}, []
    for case in cases:
        if case.name in GOLDEN["cases"] and "expanded" not in case.name:
            program = from_model(case.model)
            covered.update(program.op_counts())
            outputs = [rk.run(program, inputs, "reference") for inputs, _ in onnx_cases.feeds_of(case, program)]
            moved += [case.name] * (onnx_cases.digest_of(outputs) != GOLDEN["cases"][case.name])
    assert moved == []
    assert {op.kind for op in registered_ops("onnx") if ".test." not in op.kind} - covered == set()


def test_the_standards_own_runner_can_drive_us():
    runner = onnx.backend.test.BackendTest(onnx_backend, __name__)
    tests = runner.test_cases["OnnxBackendNodeModelTest"]
    for name in ("test_gemm_all_attributes_cpu", "test_loop11_cpu", "test_sequence_insert_at_back_cpu"):
        getattr(tests(name), name)()
    assert onnx_backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [np.ones(2)])["y"].tolist() == [-1, -1]


@pytest.mark.parametrize("name", onnx_forms.DEFINED)
def test_an_op_follows_its_opset_as_onnx_runtime_does(name):
    assert_agrees_with_onnx_runtime(*onnx_forms.DEFINED[name])


@pytest.mark.parametrize("name", onnx_forms.RANDOM)
def test_a_random_op_has_the_distribution_that_onnx_runtime_gives_it(name):
    ours, theirs = (rk.run(*onnx_forms.RANDOM[name], backend)["y0"] for backend in ("reference", "onnxruntime"))
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    # About seven standard errors, as ONNX Runtime seeds itself from the clock.
    np.testing.assert_allclose([ours.mean(), ours.std()], [theirs.mean(), theirs.std()], atol=0.16 * ours.std())


ROWS = rk.types.tensor_type("float32", ["N", 5])
TRACED = {
    "input": lambda x: {"x": x, "again": x},
    "slices": lambda x: (x[::-1, -9::-1], x[2:0:-1, ::-2], x[1, None, ..., 1:], x[np.array([0, -1])]),
    "shapes": lambda x: (x.reshape(x.shape[0], 5, 1).T, np.broadcast_to(x[0], (x.shape[0], 5)), np.stack([x, x], -1)),
    "orders": lambda x: (np.sort(x), x.argmax(), np.cumsum(x, 0), np.pad(x, 1, "reflect")),
    "reductions": lambda x: (np.std(x, 1), (x > 0).any(0), (x > 0).max(1), x @ x.T),
    "near zero": lambda x: (np.log1p(x * x * 1e-6) * 1e6, np.expm1(x * 1e-6) * 1e6, np.expm1(x)),
    "formulas": lambda x: (np.log2(x * x), np.log10(x * x), np.trunc(x * 3), x % -0.75),
    "integers": lambda x: ((x * 999).astype(np.int32).astype(np.int8) // 3, -(x * x).astype(np.uint8)),
    "least integer": lambda x: np.full_like(x, -(2**31), np.int32) // 3,
    "control": lambda x: rk.while_loop(
        lambda a: a.shape[0] < 9, lambda a: np.concatenate([a, rk.cond(a.sum() > 0, lambda: -x, lambda: x[:1])]), x
    ),
}


@pytest.mark.parametrize("name", TRACED)
def test_a_traced_program_exports(name):
    program = rk.trace(ROWS)(TRACED[name])
    onnx.checker.check_model(to_model(program), full_check=True)
    assert_agrees_with_onnx_runtime(program, {"x": normal(4, 5)})


def test_what_cannot_be_exported_is_named(tmp_path):
    builder = rk.Builder()
    x = builder.input("x", rk.tensor_type("float64", [2]))
    bits = builder.call("core.bitcast", builder.call("core.fma", x, x, x), dtype=rk.types.int64)
    with pytest.raises(rk.UnsupportedError, match=r"core\.fma, core\.bitcast"):
        rk.save(builder.finish({"y": bits}), tmp_path / "a.onnx")
    with pytest.raises(rk.UnsupportedError, match="both named 'x'"):
        rk.save(rk.trace(ROWS)(lambda x: {"x": -x}), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_an_op_in_a_local_function_gets_the_body_for_each_call():
    attention = helper.make_node("Attention", ["a", "a", "a"], ["b"])
    attention.attribute.add(name="is_causal", ref_attr_name="causal", type=onnx.AttributeProto.INT)
    opsets = [helper.make_opsetid("", 23)]
    function = helper.make_function("local", "Attend", ["a"], ["b"], [attention], opsets, ["causal"])
    nodes = [helper.make_node("Attend", ["x"], [f"y{n}"], domain="local", causal=n) for n in (0, 1)]
    program = from_model(model_of(nodes, {"x": X}, ["y0", "y1"], 23, functions=[function]))
    assert from_model(to_model(program)) == program
    assert_agrees_with_onnx_runtime(program, {"x": X})


def test_any_name_may_be_other_than_utf_8():
    opsets = [helper.make_opsetid("", 21)]
    function = helper.make_function("QQ", "FQQ", ["aQQ"], ["bQQ"], [helper.make_node("Neg", ["aQQ"], ["bQQ"])], opsets)
    nodes = [
        helper.make_node("FQQ", ["x"], ["negatedQQ"], domain="QQ"),
        helper.make_node("CenterCropPad", ["negatedQQ", "sizeQQ"], ["y"]),
    ]
    model = model_of(nodes, {"x": normal(3)}, ["y"], initializers={"sizeQQ": [1]}, functions=[function])
    model.graph.name = "QQ"
    model = onnx.ModelProto.FromString(model.SerializeToString().replace(b"QQ", b"\xff\xfe"))
    program = rk.load_json(rk.save_json(from_model(model)))
    assert to_model(program) == model
    assert rk.run(program, {"x": np.float32([1, 2, 3])}, "reference")["y"].tolist() == [-2]


def test_a_sparse_initializer_may_be_an_input_too():
    model = model_of([helper.make_node("Neg", ["x"], ["y"])], {"x": normal(2, 2)}, ["y"])
    parts = numpy_helper.from_array(np.float32([9]), "x"), numpy_helper.from_array(np.array([[1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert rk.run(from_model(model), {}, "reference")["y"].tolist() == [[0, 0], [-9, 0]]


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
    assert rk.reduce(path, "tests.faulty_runtimes:crash|biased").ops == (3, 1)
    assert [blame.name for blame in rk.locate(path, "tests.faulty_runtimes:op|fine").ops] == ["fine"]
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
    assert "s77, s27" in cli("record", model, "--dim", "batch=5", "-o", "b.repro.zip", status=2).stderr


def test_bfloat16_passes_through_npz_files(cli, tmp_path):
    program, inputs = rk.trace(x := normal(3).astype(rk.types.bfloat16.numpy))(lambda x: -x), {"x": x}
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
