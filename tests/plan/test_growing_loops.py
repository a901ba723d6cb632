"""Loops whose values change shape, and strings in loops and branches."""

import numpy as np
import onnx.parser
import pytest

import reprokit as rk
from reprokit.backends import own_backend
from reprokit.dialects.onnx.reader import from_model
from reprokit.plan.executable import Executable
from tests.support import assert_same_bits, normal


def parsed(text):
    return from_model(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]>{text}'))


SEQUENCES = parsed("""
main (float[8] x, int64 n) => (float[?] y, seq(float[8]) all, float[?, 8] rows) {
  empty = SequenceEmpty()
  all = Loop(n, "", empty) <body = grow (int64 i, bool c, seq(float[8]) s) => (bool d, seq(float[8]) t) {
    d = Identity(c)  f = Cast<to = 1>(i)  item = Add(x, f)  t = SequenceInsert(s, item)
  }>
  rows = Loop(n, "") <body = read (int64 i, bool c) => (bool d, float[8] row) {
    d = Identity(c)  item = SequenceAt(all, i)  row = Tanh(item)
  }>
  y = ConcatFromSequence<axis = 0>(all)
}""")
CACHE = parsed("""
main (float[1, 48] x, float[48, 48] w, int64 n) => (float[1, 48] y, float[?, 48] cache) {
  y, cache = Loop(n, "", x, x) <body = step (int64 i, bool c, float[1, 48] q, float[?, 48] past)
      => (bool d, float[1, 48] next, float[?, 48] present) {
    d = Identity(c)  k = MatMul(q, w)  present = Concat<axis = 0>(past, k)
    length = Shape<end = 1>(present)  count = Squeeze(length)
    zero = Constant<value = int64 {0}>()  one = Constant<value = int64 {1}>()
    places = Range(zero, count, one)  bias = Cast<to = 1>(places)
    turned = Transpose(present)  raw = MatMul(q, turned)  scores = Sub(raw, bias)  weights = Softmax(scores)
    mixed = MatMul(weights, present)  projected = MatMul(mixed, w)  next = Tanh(projected)
  }>
}""")
FEEDS = {"sequences": (SEQUENCES, {"x": normal(8)}), "cache": (CACHE, {"x": normal(1, 48), "w": normal(48, 48) / 7})}


class Counting:
    """Counts the plans that it is asked for."""

    name, plans = "counting", 0

    def prepare(self, inputs, outputs):
        self.plans += 1
        return own_backend("reference").prepare(inputs, outputs)


@pytest.mark.parametrize("name", FEEDS)
def test_more_rounds_need_no_more_plans(name):
    (program, inputs), plans = FEEDS[name], []
    for rounds in (15, 40):
        outputs = Executable(program, backend := Counting())({**inputs, "n": rounds})
        plans.append(backend.plans)
    assert plans[0] == plans[1] < 25
    for got, want in zip(outputs.values(), rk.run(program, {**inputs, "n": 40}, "onnxruntime").values(), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("name", FEEDS)
def test_rounds_give_the_same_bits_with_and_without_a_plan(name):
    """Each run plans a few more rounds, so the later ones have plans where the first had none."""
    program, inputs = FEEDS[name]
    run = rk.compile(program)
    first, *later = (run({**inputs, "n": 5}) for _ in range(2))
    for outputs in (*later, rk.run(program, {**inputs, "n": 5}, "reference")):
        assert_same_bits(outputs, first)


def test_a_value_that_one_plan_of_a_body_was_made_for_is_still_an_ordinary_output():
    """Only the third plan of the body reads the value of `wanted`."""
    program = parsed("""
    main (float[1] x, int64[1] wanted, int64 n) => (float[?] y, int64[1] wanted) {
      y = Loop(n, "", x) <body = step (int64 i, bool c, float[?] past) => (bool d, float[?] present) {
        d = Identity(c)  size = Size(past)  two = Constant<value = int64 {2}>()  is_long = Greater(size, two)
        more = If(is_long) <then_branch = a () => (float[?] r) { r = Tile(x, wanted) },
                            else_branch = b () => (float[?] r) { r = Identity(x) }>
        present = Concat<axis = 0>(past, more)
      }>
    }""")
    outputs = rk.run(program, {"x": [1.0], "wanted": [3], "n": 5}, "reference")
    assert (outputs["y"].size, outputs["wanted"].tolist()) == (12, [3])


def test_the_judge_follows_a_growing_cache(tmp_path):
    program, inputs = FEEDS["cache"]
    rk.record(program, {**inputs, "n": np.int64(8)}, path := tmp_path / "a.repro.zip", backend="reference")
    assert rk.replay(path, "onnxruntime").exit_status == 0


def test_strings_pass_through_loops_and_branches(backend):
    program = parsed("""
    main (string[2] x, int64 n, bool flag) => (string[2] y, string[?, 2] all) {
      last, all = Loop(n, "", x) <body = step (int64 i, bool c, string[2] s) => (bool d, string[2] t, string[2] u) {
        d = Identity(c)  digit = Cast<to = 8>(i)  t = StringConcat(s, digit)  u = Identity(s)
      }>
      y = If(flag) <then_branch = a () => (string[2] r) { r = Identity(last) },
                    else_branch = b () => (string[2] r) { r = Identity(x) }>
    }""")
    outputs = rk.run(program, {"x": ["a", "é"], "n": 3, "flag": True}, backend)
    assert outputs["y"].tolist() == ["a012", "é012"] and outputs["all"][:, 0].tolist() == ["a", "a0", "a01"]
