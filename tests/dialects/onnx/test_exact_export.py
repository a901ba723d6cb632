"""A runtime must get the model that the user had, also where that model is unusual or invalid."""

import random

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import reprokit as rk
from reprokit.dialects.onnx.nodes import ELEMENT_CODES
from reprokit.dialects.onnx.reader import from_model
from reprokit.dialects.onnx.writer import to_model
from reprokit.ir.dialect import find_dialect
from reprokit.ir.types import DTYPES
from reprokit.rewriting.surgery import Example, assemble
from tests.support import FIXTURES, ONNX_MODELS, normal

UNKNOWN_FIELDS = b"\xa0\x06\x07" + b"\xaa\x06\x03new" + b"\xb5\x06\x00\x00\x80\xbf" + b"\xbb\x06\x08\x01\xbc\x06"
"""A number, a text, a float and a group, in the fields 100 to 103."""
MOVING = ("unsorted nodes", "attributes reversed", "initializers reversed", "initializer twice")
"""These quirks move what others find by position, so they are applied last."""
INPUTS = {"x": np.float32([-1, 2])}


def info(name, shape=(2,)):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def sparse(name):
    parts = numpy_helper.from_array(np.float32([9]), name), numpy_helper.from_array(np.int64([1]), "at")
    return helper.make_sparse_tensor(*parts, [2])


def plain_model():
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    leak = helper.make_node("LeakyRelu", ["a"], ["b"])
    leak.attribute.add(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT)
    defaults = [helper.make_attribute("slope", 0.5), helper.make_attribute("unused", 1)]
    function = helper.make_function("local", "Leak", ["a"], ["b"], [leak], opsets[:1], attribute_protos=defaults)
    inner = [helper.make_node("Add", ["t", "k"], ["inner"]), helper.make_node("Neg", ["inner"], ["out"])]
    branch = helper.make_graph(inner, "branch", [], [info("out")], [numpy_helper.from_array(normal(2), "k")])
    nodes = [
        helper.make_node("Mul", ["x", "w"], ["s"], "scale"),
        helper.make_node("Leak", ["s"], ["t"], domain="local"),
        helper.make_node("If", ["flag"], ["u"], then_branch=branch, else_branch=branch),
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(normal(2), "own name")),
        helper.make_node("Sum", ["u", "c", "v"], ["total"]),
        helper.make_node("CumSum", ["total", "axis"], ["y"], exclusive=0, reverse=1),
    ]
    arrays = {"w": normal(2), "flag": np.array(True), "v": normal(2, seed=1), "axis": np.array(0)}
    stored = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "main", [info("x")], [info("y")], stored, value_info=[info("s"), info("total")])
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=[function])


def branch_of(model):
    return next(node for node in model.graph.node if node.op_type == "If").attribute[0].g


def reuse_name(model):
    first, second = sorted(branch_of(model).node, key=lambda node: node.op_type)
    first.output[0] = second.input[0] = "s"


def retype_half(model, **data):
    model.graph.initializer.add(name="half", data_type=TensorProto.FLOAT16, dims=[2], **data)


def set_dimension(value_info, **fields):
    value_info.type.tensor_type.shape.dim[0].CopyFrom(onnx.TensorShapeProto.Dimension(**fields))


def as_version_3(model):
    model.ir_version = 3
    branch_of(model).input.append(info("k"))
    model.graph.input.insert(0, info("w"))


QUIRKS = {
    "none": lambda m: None,
    "unsorted nodes": lambda m: m.graph.node.reverse(),
    "unsorted branch": lambda m: branch_of(m).node.reverse(),
    "reused name": reuse_name,
    "no ir version": lambda m: m.ClearField("ir_version"),
    "ir version 3": as_version_3,
    "no graph name": lambda m: branch_of(m).ClearField("name"),
    "opsets reversed": lambda m: m.opset_import.reverse(),
    "opset twice": lambda m: m.opset_import.insert(0, onnx.OperatorSetIdProto(domain="ai.onnx", version=13)),
    "opset without domain": lambda m: m.opset_import[0].ClearField("domain"),
    "long domain": lambda m: setattr(m.graph.node[0], "domain", "ai.onnx"),
    "empty texts": lambda m: m.graph.node[4].MergeFrom(onnx.NodeProto(name="", domain="", doc_string="", overload="")),
    "attributes reversed": lambda m: [node.attribute.reverse() for node in m.graph.node],
    "attribute twice": lambda m: m.graph.node[5].attribute.insert(0, helper.make_attribute("reverse", 0)),
    "attribute without type": lambda m: m.graph.node[5].attribute[1].ClearField("type"),
    "attribute without its zero": lambda m: m.graph.node[5].attribute[0].ClearField("i"),
    "attribute with two values": lambda m: setattr(m.graph.node[5].attribute[0], "f", 2.0),
    "initializers reversed": lambda m: m.graph.initializer.reverse(),
    "initializer twice": lambda m: m.graph.initializer.insert(0, numpy_helper.from_array(normal(3), "w")),
    "initializer as input": lambda m: m.graph.input.insert(0, info("v")),
    "sign extended halves": lambda m: retype_half(m, int32_data=[-17408, 15360]),
    "spare bits": lambda m: retype_half(m, int32_data=[0x13C00, 0]),
    "raw and typed data": lambda m: retype_half(m, int32_data=[1, 2], raw_data=b"\0<\0<"),
    "true as 2": lambda m: setattr(m.graph.initializer[1], "raw_data", b"\2"),
    "default location": lambda m: setattr(m.graph.initializer[0], "data_location", TensorProto.DEFAULT),
    "sparse initializer": lambda m: m.graph.sparse_initializer.extend([sparse("b"), sparse("a")]),
    "sparse input": lambda m: m.graph.sparse_initializer.append(sparse("x")),
    "value_info reversed": lambda m: m.graph.value_info.reverse(),
    "value_info twice": lambda m: m.graph.value_info.insert(0, info("s", [7])),
    "value_info of others": lambda m: m.graph.value_info.extend([info("y"), info("x", [3]), info("w"), info("gone")]),
    "value_info without type": lambda m: m.graph.value_info.add(name="u"),
    "value_info of the outer graph": lambda m: branch_of(m).value_info.append(info("t")),
    "negative extent": lambda m: set_dimension(m.graph.input[0], dim_value=-1, denotation="DATA_BATCH"),
    "output twice": lambda m: m.graph.output.extend([info("s"), info("y", ["n"])]),
    "function twice": lambda m: m.functions.append(m.functions[0]),
    "function without opsets": lambda m: m.functions[0].ClearField("opset_import"),
    "function defaults reversed": lambda m: m.functions[0].attribute_proto.reverse(),
    "function value_info": lambda m: m.functions[0].value_info.extend([info("b"), info("a", [-1])]),
    "unknown fields": lambda m: [
        part.MergeFromString(UNKNOWN_FIELDS)
        for part in (m, m.graph, m.graph.node[0], m.graph.initializer[0], m.graph.input[0], m.graph.input[0].type)
    ],
}


def stored_again(program):
    return rk.load_json(rk.save_json(program))


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_quirk_survives_a_bundle_and_changes_no_result(quirk, tmp_path):
    QUIRKS[quirk](model := plain_model())
    rk.record(model, INPUTS, tmp_path / "a.repro.zip", backend="reference")
    program = rk.load(tmp_path / "a.repro.zip")
    assert find_dialect("onnx").write_model(program, tmp_path).read_bytes() == model.SerializeToString()
    plain = rk.run(from_model(plain_model()), INPUTS, "reference")
    assert rk.run(program, INPUTS, "reference")["y"].tolist() == plain["y"].tolist()


def test_quirks_survive_together():
    for seed in range(60):
        model = plain_model()
        for quirk in sorted(random.Random(seed).sample(sorted(QUIRKS), 8), key=MOVING.__contains__):
            QUIRKS[quirk](model)
        assert to_model(stored_again(from_model(model))).SerializeToString() == model.SerializeToString(), seed


@pytest.mark.parametrize("name", ONNX_MODELS)
def test_an_exported_model_is_written_back_byte_for_byte(name, tmp_path):
    source = FIXTURES / "onnx" / name / "model.onnx"
    rk.save(stored_again(rk.load(source)), tmp_path / "back.onnx")
    assert (tmp_path / "back.onnx").read_bytes() == source.read_bytes()


@pytest.mark.parametrize("dtype", [dtype for dtype in ELEMENT_CODES if dtype is not DTYPES["string"]], ids=str)
def test_typed_fields_are_kept_without_a_second_copy(dtype):
    model, values = plain_model(), np.float32([1, 0, -1, 1, -2] * 40)
    array = (values if dtype.is_signed else abs(values)).astype(dtype.numpy)
    model.graph.initializer.append(helper.make_tensor("typed", ELEMENT_CODES[dtype], array.shape, array))
    program = from_model(model)
    assert to_model(program) == model
    assert [dict(op.notes) for op in program.ops if op.results[0].name == "typed"] == [{"encoding": "typed"}]


def cut_at(model, name):
    program = from_model(model)
    (value,) = [op.results[0] for op in program.ops if op.results[0].name == name]
    typed = {value: np.zeros(2, np.float32)}
    return to_model(assemble(program, program.ops, [value], Example(program, INPUTS).input_values() | typed).program)


@pytest.mark.parametrize("quirk", ["initializers reversed", "value_info twice", "output twice", "initializer twice"])
def test_a_cut_is_a_valid_model(quirk):
    QUIRKS[quirk](model := plain_model())
    cut = cut_at(model, "u")
    assert [output.name for output in cut.graph.output] == ["u"]
    onnx.checker.check_model(cut, full_check=True)


def test_a_cut_keeps_the_quirks_of_its_ops():
    model = plain_model()
    reuse_name(model)
    model.graph.initializer[0].CopyFrom(helper.make_tensor("w", TensorProto.FLOAT, [2], [3, 4]))
    model.graph.node.reverse()
    cut = cut_at(model, "u")
    assert [node.op_type for node in cut.graph.node] == ["If", "Leak", "Mul"]
    assert cut.graph.node[0] == model.graph.node[3] and cut.graph.initializer[0] == model.graph.initializer[0]


def test_a_cut_of_an_old_model_lists_its_initializers_as_inputs():
    model = plain_model()
    model.ir_version = 3
    cut = cut_at(model, "s")
    assert [value.name for value in cut.graph.input] == ["x", "w"]
    onnx.checker.check_model(cut, full_check=True)


def test_a_note_gives_way_to_an_edit():
    model = plain_model()
    for quirk in ("true as 2", "attribute without its zero", "attribute twice"):
        QUIRKS[quirk](model)

    def edited(op, _):
        if op.kind == "onnx.CumSum":
            return op.set_attribute("exclusive", 1).remove_attribute("reverse")
        return op.set_attribute("value", np.array(False)) if op.results[0].name == "flag" else op

    program = from_model(model).map_ops(edited)
    assert from_model(to_model(program)) == program


def test_a_runtime_that_gives_a_repeated_output_twice_is_understood():
    QUIRKS["output twice"](model := plain_model())
    assert find_dialect("onnx").program_outputs(from_model(model), ["y", "s", "y"]) == ["y", "s"]


def test_private_text_goes_and_the_rest_of_the_model_stays(tmp_path):
    model = plain_model()
    model.producer_name, model.graph.name = "/home/ada/export.py", "/home/ada/net"
    rk.record(model, INPUTS, tmp_path / "a.repro.zip", backend="reference")
    written = to_model(rk.load(tmp_path / "a.repro.zip"))
    assert b"ada" not in written.SerializeToString()
    written.producer_name, written.graph.name = model.producer_name, model.graph.name
    assert written == model
