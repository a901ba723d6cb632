"""Models that we cannot run."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import reprokit as rk
from reprokit import onnx_backend
from reprokit.dialects.onnx.reader import from_model
from reprokit.dialects.onnx.writer import to_model
from tests.dialects.onnx.support import X
from tests.support import assert_same_bits, model_of, node_program, normal, run_node


def unsupported_model():
    nodes = [
        helper.make_node("Inverse", ["x"], ["a"], "theirs", domain="com.microsoft"),
        helper.make_node("Relu", ["a"], ["b"], "fine"),
        helper.make_node("Trilu", ["b"], ["y"], "upper", domain="com.microsoft"),
    ]
    return model_of(nodes, {"x": normal(4, 4)}, ["y"])


def test_all_ops_that_cannot_run_are_listed_and_the_model_can_still_be_recorded(tmp_path):
    program = from_model(unsupported_model())
    with pytest.raises(rk.UnsupportedError, match=r"(?s)Inverse \('theirs'\).*Trilu \('upper'\)"):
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
    assert rk.reduce(path, "tests.faulty_runtimes:crash|upper").ops == (3, 1)
    assert [blame.name for blame in rk.locate(path, "tests.faulty_runtimes:op|fine").ops] == ["fine"]
    with pytest.raises(rk.UnsupportedError, match="no attribute 'broadcast'"):
        run_node("Add", X, X, broadcast=1)


def test_a_refusal_lists_each_kind_of_op_once_with_a_count():
    nodes = [helper.make_node("Own", [f"v{n}"], [f"v{n + 1}"], f"n{n}", domain="test") for n in range(40)]
    nodes += [helper.make_node("Relu", ["v40"], [name], name, **{name: 1}) for name in "ab"]
    with pytest.raises(rk.UnsupportedError) as refusal:
        rk.compile(from_model(model_of(nodes, {"v0": X}, ["a", "b"])))
    _, own, relu, _ = str(refusal.value).splitlines()
    assert own.startswith("  onnx.test.Own (40 times: 'n0', 'n1', 'n2', ...): it has no lowering rule.")
    assert relu.startswith("  onnx.Relu (2 times: 'a', 'b'):") and "attribute 'a'" in relu and "attribute 'b'" in relu


def test_a_user_can_register_a_lowering(backend):
    @rk.register_lowering("onnx.test.Scale", override=True)
    def scale(x, *, factor: float = 2.0):
        return x * factor

    assert_same_bits(run_node("Scale", X, domain="test", factor=3.0, backend=backend), X * 3)


@pytest.mark.parametrize("opset", [0, 99])
def test_an_opset_that_cannot_run_is_refused_in_one_line_before_anything_runs(opset):
    nodes = [helper.make_node("Relu", ["x"], ["a"]), helper.make_node("Add", ["a", "a"], ["y"], broadcast=1)]
    model = model_of(nodes, {"x": X}, ["y"], opset)
    with pytest.raises(rk.UnsupportedError, match=rf"\AOpset {opset} cannot run\. Opsets 1 to 29 can[^\n]*\Z"):
        rk.compile(from_model(model))
    assert not onnx_backend.is_compatible(model)


def test_complex_numbers_are_refused_before_anything_runs():
    nodes = [
        helper.make_node("Cast", ["x"], ["text"], "spell", to=TensorProto.COMPLEX64),
        helper.make_node("Concat", ["text", "word", "stored"], ["y"], axis=0),
    ]
    words = np.complex64([1j])
    model = model_of(nodes, {"x": normal(2), "word": words}, ["y"], initializers={"stored": words})
    with pytest.raises(rk.UnsupportedError, match=r"(?s)constant: tensors of complex64.*'spell'.*the input 'word'"):
        rk.compile(from_model(model))


def test_a_program_with_opsets_that_are_no_numbers_gets_a_clear_error():
    program, _ = node_program("Neg", X)
    broken = rk.Program(program.body, program.output_names, {"opsets": {"": "new"}})
    for use in (rk.compile, to_model):
        with pytest.raises(rk.ProgramError, match=r"whole numbers|not well formed"):
            use(broken)
