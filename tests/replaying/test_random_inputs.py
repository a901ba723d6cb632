"""Drawn inputs exercise the program."""

import numpy as np
import onnx.parser
import pytest

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from reprokit.replaying.random_inputs import draw_inputs
from tests.support import FIXTURES, normal


def program_of(inputs, body, constants=""):
    text = f'<ir_version: 10, opset_import: ["": 21, "own": 1]> main ({inputs}) => (y) <{constants}> {{ {body} }}'
    return from_model(onnx.parser.parse_model(text))


def drawn(inputs, body, constants="", seed=0):
    program = program_of(inputs, body, constants)
    feed = draw_inputs(program, seed, {})
    return *feed.values(), rk.run(program, feed, "reference")["y"]


def test_integers_go_beyond_one_and_divisors_are_not_zero():
    a, b, _ = drawn("int64[999] a, int64[999] b", "y = Div (a, b)")
    assert a.min() < -50 and a.max() > 50 and 0 in a
    assert b.min() < -50 and b.max() > 50 and 0 not in b


def test_indices_span_their_table_through_casts_and_reshapes():
    body = "wide = Cast <to = 7> (i) flat = Flatten (wide) y = Gather (table, flat)"
    _, indices, _ = drawn("float[300, 2] table, int32[50, 60] i", body)
    assert (indices.min(), indices.max()) == (0, 299)


def test_an_offset_index_is_narrowed_and_other_inputs_are_not():
    body = "j = Add (i, offset) picked = Gather (table, j) y = Mul (picked, factor)"
    _, indices, factor, _ = drawn("int64[40] table, int64[99] i, int64[99] factor", body, "int64 offset = {10}")
    assert 1 < indices.max() < 30 and factor.min() < -50


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("keep", "flags = Cast <to = 9> (keep) y = Where (flags, x, one)"),
        ("keep", "real = Cast <to = 1> (keep) hidden = Sub (one, real) y = Mul (x, hidden)"),
        ("input_mask", "real = Cast <to = 1> (input_mask) y = Mul (x, real)"),
    ],
)
def test_a_mask_pads_the_ends_of_rows(name, body):
    _, mask, _ = drawn(f"float[3, 8] x, int64[3, 8] {name}", body, "float one = {1}")
    assert set(mask.flat) == {0, 1} and mask[0].all() and mask[:, 0].all() and (np.diff(mask) <= 0).all()


def test_lengths_stay_within_the_sequence():
    body = "y = ReverseSequence <batch_axis = 0, time_axis = 1> (x, lengths)"
    _, lengths, _ = drawn("float[30, 12] x, int64[30] lengths", body)
    assert lengths.min() > 1 and lengths.max() == 12


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[3, 7] x, int64[2] shape", "y = Reshape (x, shape)"),
        ("float[3, 7] x, int64[1] k", "y, places = TopK (x, k)"),
        ("float[9] x, int64[1] start, int64[1] end", "y = Slice (x, start, end)"),
        ("float[3, 7] x, int64[2] axes", "y = ReduceSum (x, axes)"),
        ("int64[3] shape", "y = ConstantOfShape (shape)"),
    ],
)
def test_inputs_that_set_shapes_give_a_small_result_that_is_not_empty(inputs, body):
    assert 0 < drawn(inputs, body)[-1].size <= 64


def test_no_integer_result_is_undefined():
    x, product = drawn("int32[50] x", "y = ReduceProd (x)")
    assert np.prod(x.astype(object)) == product
    base, exponent, power = drawn("int32[50] x, int32[50] n", "y = Pow (x, n)")
    assert exponent.max() > 1 and (base.astype(object) ** exponent.astype(object) == power).all()
    _, places, _, _ = drawn("float[20] x, int64[15] i, float[15] new", "y = ScatterElements (x, i, new)")
    assert len(set(places)) == 15


@pytest.mark.parametrize(
    "body", ["y = Log (x)", "l = Log (x) y = Cast <to = 16> (l)", "y = Acosh (x)", "n = Neg (x) y = Sqrt (n)"]
)
def test_floats_are_drawn_again_until_the_outputs_are_finite(body):
    _, other, y = drawn("float[64] x, float[64] other", body)
    assert np.isfinite(y).all() and other.min() < -0.5 < 0.5 < other.max()


@pytest.mark.parametrize(
    ("inputs", "body", "message"),
    [
        ("float[8] x", "a = Abs (x) n = Neg (a) y = Log (n)", "mostly NaN"),
        ("float[n] x, float[5] w", "y = Add (x, w)", "do not broadcast.*--dim"),
    ],
)
def test_no_usable_draw_is_an_error_and_nothing_is_recorded(tmp_path, inputs, body, message):
    with pytest.raises(rk.InputError, match=message):
        rk.record(program_of(inputs, body), None, tmp_path / "a.repro.zip")
    assert not list(tmp_path.iterdir())


def test_integers_of_an_op_that_we_cannot_run_fit_any_table():
    feed = draw_inputs(program_of("int64[64] ids", "y = own.Embed (ids)"), 0, {})
    assert set(feed["ids"]) == {0, 1}


def test_traced_and_paddle_programs_get_indices_too():
    table = normal(50, 2)
    traced = rk.trace(np.zeros(400, np.int64))(lambda i: np.take(table + 0 * i[0].astype(np.float32), i, axis=0))
    assert draw_inputs(traced, 0, {})["i"].max() == 49
    feed = draw_inputs(rk.load(FIXTURES / "paddle" / "embedding" / "model.json"), 0, {})
    assert any(array.dtype.kind == "i" and array.max() > 1 for array in feed.values())


def test_the_seed_decides_the_draw():
    first, again, other = (drawn("int64[20] x", "y = Neg (x)", seed=seed)[0].tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_inputs_are_drawn_for_a_program_that_lacks_its_weights():
    program = rk.load(FIXTURES / "paddle" / "mlp" / "program.pir")
    with pytest.raises(rk.UnsupportedError, match="--weights"):
        rk.run(program, draw_inputs(program, 0, {}))
