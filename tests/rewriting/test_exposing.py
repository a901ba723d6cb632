"""Exposing inner values, and the slices between them."""

import numpy as np

import reprokit as rk
from reprokit.rewriting import exposing
from tests.support import FIXTURES, arrays_in, assert_same_bits, normal


def test_every_chain_of_five_ops_is_whole_in_one_of_the_two_windows():
    def chain(x):
        for _ in range(30):
            x = np.exp(x)
        return x

    program = rk.trace(normal(2))(chain)
    values = exposing.inner_values(program)
    borders = [set(exposing.window_borders(program, 8, offset)) for offset in (0, 4)]
    assert all(3 < len(own) < 7 for own in borders)
    for start in range(len(values) - 4):
        assert any(own.isdisjoint(values[start : start + 4]) for own in borders)


def test_slices_give_the_values_that_the_whole_program_does():
    program, inputs = rk.load(FIXTURES / "onnx/bert/model.onnx"), arrays_in(FIXTURES / "onnx/bert/inputs.npz")
    borders = exposing.window_borders(program, 8, 0)
    shown, names = exposing.exposed(program, borders)
    outputs = rk.run(shown, inputs, "reference")
    assert shown.output_names[: len(program.output_names)] == program.output_names
    known = {value: outputs[names[value]] for value in borders} | {x: inputs[x.name] for x in program.body.arguments}
    slicer = exposing.Slicer(program, borders, known)
    assert max(len(slicer.ops_for([value])) for value in borders) < len(program.ops) / 3
    for got, value in zip(rk.run(*slicer.slice(borders), "reference").values(), borders, strict=True):
        assert_same_bits(got, known[value])
