"""Whole kernels give Numba's dtypes and values, with the same bits on every backend."""

from functools import cache

import pytest

import reprokit as rk
from benchmarks.numba_kernels import EXAMPLES, arguments_of, program_of
from reprokit.backends import executable, own_backend
from reprokit.plan.functions import Functions
from tools.jitted_forms import assert_same, by_numba


@cache
def recorded(name):
    """The program, its inputs, its outputs on `reference`, and the body that a bundle would hold."""
    program, inputs = program_of(EXAMPLES[name].function, arguments_of(name, is_large=False), is_symbolic=True)
    functions = Functions(is_logging=True)
    outputs = executable(program, own_backend("reference"), functions=functions)(inputs)
    (body,) = functions.log.values()
    return program, inputs, list(outputs.values()), body


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_kernel_gives_the_dtypes_and_values_of_numba(name):
    example = EXAMPLES[name]
    assert_same(recorded(name)[2], by_numba(example.function, arguments_of(name, is_large=False)), example.is_exact)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_kernel_survives_both_formats_and_then_has_the_same_bits_on_every_backend(name, backend):
    program, inputs, outputs, body = recorded(name)
    for save, load in ((rk.save_json, rk.load_json), (rk.save_msgpack, rk.load_msgpack)):
        loaded = load(save([program, body]))
        rk.assert_structural_equal(loaded, [program, body])
    ours = rk.run(loaded[1], dict(zip(body.input_names, inputs.values(), strict=True)), backend)
    assert [x.tobytes() for x in ours.values()] == [x.tobytes() for x in outputs]
