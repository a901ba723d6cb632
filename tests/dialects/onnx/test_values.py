"""Inputs and outputs of ONNX models."""

import json

import numpy as np
import onnx
import onnx.backend.test
import pytest
import safetensors.numpy
from onnx import TensorProto, numpy_helper

import reprokit as rk
from reprokit.dialects.onnx.nodes import ELEMENT_CODES
from reprokit.dialects.onnx.writer import to_model
from reprokit.ir.dialect import find_dialect
from reprokit.ir.types import DTYPES, type_of_array
from tests.support import FIXTURES, assert_same_bits, node_program, normal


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


@pytest.mark.parametrize("shape", [(3, 3), (), (0, 2)])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_onnx_runtime_takes_and_gives_the_types_that_numpy_lacks(name, shape):
    plain = np.asarray(np.arange(1, 10, dtype=np.float32)[: int(np.prod(shape))].reshape(shape) % 7)
    narrow = plain.astype(DTYPES[name].numpy)
    for given, wanted in ((plain, narrow), (narrow, plain)):
        program, inputs = node_program("Cast", given, to=ELEMENT_CODES[type_of_array(wanted).dtype])
        assert_same_bits(rk.run(program, inputs, "onnxruntime")["y0"], wanted)


def test_a_single_pb_file_goes_to_the_name_in_it_or_to_its_number(tmp_path):
    x, dialect = normal(2), find_dialect("onnx")
    declared = {"a": rk.tensor_type("float32"), "b": rk.tensor_type("float32"), "s": rk.SequenceType(rk.UnknownType())}
    for file_name, message, wanted in (
        ("input_0.pb", numpy_helper.from_array(x, "b"), "b"),
        ("input_1.pb", numpy_helper.from_array(x, "other"), "b"),
        ("any.pb", numpy_helper.from_array(x), "a"),
        ("any.pb", numpy_helper.from_list([x], "s"), "s"),
    ):
        (tmp_path / file_name).write_bytes(message.SerializeToString())
        ((name, value),) = dialect.read_arrays(tmp_path / file_name, "input", declared)[0].items()
        assert name == wanted and np.ravel(value).tolist() == x.tolist()
    (tmp_path / "empty.pb").touch()
    with pytest.raises(rk.FormatError, match="not an ONNX tensor"):
        dialect.read_arrays(tmp_path / "empty.pb", "input", declared)
    assert dialect.read_arrays(tmp_path / "inputs.npz", "input", declared) is None
