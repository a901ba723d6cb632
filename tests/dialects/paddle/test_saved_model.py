"""Writing `model.json`."""

import json

import pytest

import reprokit as rk
from reprokit.dialects.paddle.text import parse_text
from tests.dialects.paddle.support import MLP
from tests.support import FIXTURES, PADDLE_CASES, assert_same_bits, normal

pytestmark = pytest.mark.filterwarnings("ignore::reprokit.ReadingWarning")


def test_a_model_is_written_in_the_current_form_or_not_at_all(tmp_path):
    text = """(%0) = "pd_op.data" () {name:"x"} : () -> pd_op.tensor<2x3xf32>
    (%1) = "pd_op.mean" (%0) {axis:(pd_op.IntArray)[1],keepdim:false} : (pd_op.tensor<2x3xf32>) -> pd_op.tensor<2xf32>
    """
    old, inputs = parse_text(text), {"x": normal(2, 3)}
    rk.save_paddle_model(old, tmp_path / "model.json")
    current = rk.load(tmp_path / "model.json")
    assert [(op.kind, len(op.operands)) for op in current.ops] == [("pd_op.full_int_array", 0), ("pd_op.mean", 2)]
    assert_same_bits(rk.run(current, inputs, "reference"), rk.run(old, inputs, "reference"))
    with pytest.raises(rk.UnsupportedError, match=r"how Paddle 3\.3 saves its attribute 'axis'"):
        rk.save_paddle_model(parse_text(text.replace("mean", "novel")), tmp_path / "novel.json")
    assert not (tmp_path / "novel.json").exists()


def test_a_vec_goes_in_and_out_of_a_saved_model_as_its_tensors(tmp_path):
    builder = rk.Builder()
    element = rk.TensorType(rk.DType("float32"), (2,))
    rk.save_paddle_model(builder.finish({"y": builder.input("x", rk.TupleType((element,) * 2))}), tmp_path / "m.json")
    saved = rk.load(tmp_path / "m.json")
    assert (saved.inputs, saved.outputs) == ({"x[0]": element, "x[1]": element}, {"y[0]": element, "y[1]": element})


def test_notes_of_another_form_are_not_written_to_a_saved_model(tmp_path):
    program = rk.load(MLP / "model.json")
    noted = program.map_ops(lambda op, _: op._replace(notes={"attribute_tags": dict.fromkeys(op.attributes, True)}))
    noted = noted.map_ops(lambda op, _: op._replace(attributes=dict.fromkeys(op.attributes, (1,))))
    with pytest.raises(rk.UnsupportedError, match="cannot hold"):
        rk.save_paddle_model(noted, tmp_path / "model.json")


@pytest.mark.parametrize("name", PADDLE_CASES)
def test_a_saved_model_is_written_back_as_paddle_wrote_it(name, tmp_path):
    source = FIXTURES / "paddle" / name
    rk.save_paddle_model(rk.load_json(rk.save_json(rk.load(source / "model.json"))), tmp_path / "model.json")
    assert json.loads((tmp_path / "model.json").read_text()) == json.loads((source / "model.json").read_text())
    for weights in source.glob("model.pdiparams"):
        assert (tmp_path / weights.name).read_bytes() == weights.read_bytes()


def test_a_layout_and_a_use_after_an_op_in_place_are_written_back(tmp_path):
    document = json.loads((MLP / "model.json").read_text())
    ops = document["program"]["regions"][0]["blocks"][0]["ops"]
    position = next(position for position, op in enumerate(ops) if op["#"] == "1.relu")
    relu, user = ops[position : position + 2]
    relu["#"], user["I"][0], relu["O"][0]["TT"]["D"][2] = "1.relu_", relu["I"][0], "NHWC"
    (tmp_path / "given.json").write_text(json.dumps(document))
    rk.save_paddle_model(rk.load(tmp_path / "given.json"), tmp_path / "written.json")
    assert json.loads((tmp_path / "written.json").read_text()) == document
