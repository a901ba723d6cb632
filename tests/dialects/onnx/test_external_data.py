"""Weights in files beside the model."""

import onnx
import onnx.backend.test
import pytest
from onnx import TensorProto, helper, numpy_helper

import reprokit as rk
from reprokit.dialects.onnx import writer
from reprokit.dialects.onnx.reader import from_model
from tests.support import assert_same_bits, model_of, normal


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


def with_layout(folder):
    """Small tensors too, in two files: unaligned, with a gap, shared, and with keys that are missing or too large."""
    entries = {
        "a": {"location": "model.onnx.data", "offset": 3, "length": 8},
        "b": {"location": "model.onnx.data", "offset": 3, "length": 8},
        "c": {"offset": 64, "length": 12, "location": "model.onnx.data"},
        "d": {"location": "model.onnx.data.1"},
    }
    model = model_of([helper.make_node("Sum", ["x", *entries], ["y"])], {"x": normal(2)}, ["y"])
    for name, keys in entries.items():
        tensor = model.graph.initializer.add(name=name, data_type=TensorProto.FLOAT, dims=[2], data_location=1)
        for key, value in keys.items():
            tensor.external_data.add(key=key, value=str(value))
    first, second, third = (normal(2, seed=seed).tobytes() for seed in range(3))
    folder.mkdir()
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "model.onnx.data").write_bytes((bytes(3) + first).ljust(64, b"\0") + second + bytes(4))
    (folder / "model.onnx.data.1").write_bytes(third)
    return folder / "model.onnx"


def test_external_tensors_stay_external_at_their_offsets(tmp_path):
    source = with_layout(tmp_path / "source")
    rk.record(source, None, tmp_path / "a.repro.zip", backend="reference")
    (written := tmp_path / "written").mkdir()
    rk.save(rk.load(tmp_path / "a.repro.zip"), written / "model.onnx")
    assert {x.name: x.read_bytes() for x in written.iterdir()} == {
        x.name: x.read_bytes() for x in source.parent.iterdir()
    }


def test_external_tensors_that_have_grown_do_not_overlap(tmp_path):
    def grown(op, _):
        if op.kind != "core.constant":
            return op
        return op.set_attribute("value", normal(2000, seed=ord(op.results[0].name)))

    program = rk.load(with_layout(tmp_path / "source")).map_ops(grown)
    rk.save(program, tmp_path / "out.onnx")
    found = {
        tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(tmp_path / "out.onnx").graph.initializer
    }
    assert_same_bits(found, {op.results[0].name: op.attributes["value"] for op in program.ops[:-1]})


def test_a_failure_that_needs_external_data_reaches_onnx_runtime(tmp_path):
    """It cannot infer a shape from an external tensor."""
    model = model_of(
        [helper.make_node("Reshape", ["x", "s"], ["y"])], {"x": normal(4)}, ["y"], initializers={"s": [2, 2]}
    )
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, location="w.data")
    rk.record(tmp_path / "m.onnx", None, tmp_path / "a.repro.zip", backend="reference")
    assert [result.status for result in rk.replay(tmp_path / "a.repro.zip", "onnxruntime").results] == ["error"]
