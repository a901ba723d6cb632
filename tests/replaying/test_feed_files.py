"""Inputs and expected outputs from JSON lists, single tensors and raw data."""

import json

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from reprokit.replaying.feed_files import read_expected, read_inputs
from tests.support import assert_same_bits


def identity(kind):
    text = f'<ir_version: 10, opset_import: ["": 21]> main ({kind} x) => ({kind} y) {{ y = Identity (x) }}'
    return from_model(onnx.parser.parse_model(text))


def written(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [path]


@pytest.mark.parametrize(
    ("kind", "array"),
    [
        ("float[2, 2]", np.array([[0.1, -0.0], [np.nan, -np.inf]], np.float32)),
        ("float16[2]", np.array([0.1, 65504], np.float16)),
        ("int64[2]", np.array([2**63 - 1, -(2**53) - 1])),
        ("uint64[2]", np.array([2**64 - 1, 1], np.uint64)),
        ("bool[2]", np.array([True, False])),
        ("double", np.array(1.5)),
    ],
)
def test_json_lists_take_the_declared_dtype(tmp_path, kind, array):
    program, path = identity(kind), tmp_path / "a.json"
    for document in ({"x": array.tolist()}, [{"x": array.tolist()}], array.tolist()):
        (feed,) = read_inputs(program, written(path, json.dumps(document)))
        assert_same_bits(feed, {"x": array})
    (expected,) = read_expected(program, written(path, json.dumps({"y": array.tolist()})))
    assert_same_bits(expected, {"y": array})


def test_json_holds_several_feeds_sequences_and_strings(tmp_path):
    feeds = read_inputs(identity("seq(int8[n])"), written(tmp_path / "a.json", '[{"x": [[1], [2.0, 3]]}, {"x": []}]'))
    assert [[(x.dtype, x.tolist()) for x in feed["x"]] for feed in feeds] == [[(np.int8, [1]), (np.int8, [2, 3])], []]
    (feed,) = read_inputs(identity("string[2]"), written(tmp_path / "a.json", '{"x": ["a", "bé"]}'))
    assert feed["x"].tolist() == ["a", "bé"]


@pytest.mark.parametrize(
    ("kind", "name", "content", "message"),
    [
        ("int32[2]", "a.json", '{"x": [1, 1.5]}', "holds 1.5, which is no value of int32"),
        ("int8[2]", "a.json", '{"x": [1, 128]}', "holds 128"),
        ("float[2]", "a.json", '{"x": [1, null]}', "holds null"),
        ("float[2]", "a.json", '{"x": [1, "2"]}', "no value of float32"),
        ("float[2]", "a.json", '{"x": [1, 1e39]}', "too large for float32"),
        ("float[2, 2]", "a.json", '{"x": [[1, 2], [3]]}', "not all of one length"),
        ("float[2]", "a.json", '{"x": {"data": [1, 2]}}', "Write them as"),
        ("float[2]", "a.json", '{"x": [1, 2', "not valid JSON"),
        ("float[2]", "a.bin", bytes(8), "raw data, it lacks a name, a dtype and a shape"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_the_cause(tmp_path, kind, name, content, message):
    with pytest.raises(rk.FormatError, match=f"{name}: .*{message}"):
        read_inputs(identity(kind), written(tmp_path / name, content))


@pytest.mark.parametrize("is_named", [True, False])
def test_a_single_tensor_is_an_input_or_an_expected_output(tmp_path, is_named):
    array, program = np.array([1, 2], np.float32), identity("float[2]")
    for name, read in (("x", read_inputs), ("y", read_expected)):
        content = numpy_helper.from_array(array, name * is_named).SerializeToString()
        assert_same_bits(read(program, written(tmp_path / "a.pb", content))[0], {name: array})
