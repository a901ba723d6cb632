"""Corners of Paddle's ops. In each, Paddle 3.3.1 gives what the NumPy expression gives."""

import numpy as np
import pytest

import reprokit as rk
from reprokit.ir.types import type_of_array
from tests.support import assert_same_bits, normal


def assert_gives(expected, name, *arrays, **attributes):
    builder, inputs = rk.Builder(), {f"x{number}": np.asarray(array) for number, array in enumerate(arrays)}
    operands = [builder.input(key, type_of_array(array)) for key, array in inputs.items()]
    op = builder.op(f"pd_op.{name}", operands, attributes, [type_of_array(expected)])
    assert_same_bits(rk.run(builder.finish({"y": op.results[0]}), inputs, "reference")["y"], expected)


@pytest.mark.parametrize(
    ("subscript", "shape", "none_axes"),
    [
        (np.s_[:, :, :, None], (3, 1), (3,)),
        (np.s_[:, None], (3, 1, 1, 3), (1,)),
        (np.s_[1, None, :, None], (3, 1, 1), (1, 2)),
        (np.s_[1, ..., None], (3, 3, 1), (5,)),
    ],
)
def test_an_assigned_value_broadcasts_against_the_new_axes_too(subscript, shape, none_axes):
    x, value = normal(3, 3, 3), normal(*shape, seed=1)
    expected = x.copy()
    expected[subscript] = value
    is_row = subscript[0] == 1
    bounds = np.int64([[1], [2], [1]] if is_row else [[0], [3], [1]])
    attributes = {"axes": (0,), "decrease_axes": (0,) if is_row else (), "none_axes": none_axes}
    assert_gives(expected, "set_value_with_tensor", x, value, *bounds, **attributes)


@pytest.mark.parametrize(("mode", "numpy_mode"), [("circular", "wrap"), ("reflect", "reflect"), ("replicate", "edge")])
def test_padding_repeats_elements_that_are_cropped_on_the_other_side(mode, numpy_mode):
    x = normal(1, 1, 1, 2, 6)
    expected = np.pad(x, [(0, 0)] * 4 + [(0, 3)], numpy_mode)[..., 6:]
    assert_gives(expected, "pad3d", x, np.int64([-6, 3, 0, 0, 0, 0]), mode=mode)


def test_an_axis_that_is_named_twice_is_flipped_once():
    x = normal(2, 3)
    assert_gives(x[:, ::-1].copy(), "flip", x, axis=(-1, 1))


def test_copysign_takes_integers():
    x, y = np.int64([[3, -3, 3, -3, 0], [-1, -1, 0, 5, -2]])
    assert_gives(np.copysign(x, y).astype(np.int64), "copysign", x, y)


def test_cumprod_takes_a_scalar():
    x = np.asarray(np.float32(2.5))
    assert_gives(x, "cumprod", x, dim=0)


def test_a_convolution_takes_only_the_rank_in_its_name():
    x = normal(1, 1, 3)
    with pytest.raises(rk.ReprokitError, match="needs an operand of rank 4"):
        assert_gives(x, "conv2d", x, normal(1, 1, 1), strides=(1,), paddings=(0,), dilations=(1,))
