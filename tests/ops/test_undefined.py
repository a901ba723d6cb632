"""One cause gets one verdict in every dialect, and excuses only the elements that it reaches."""

import numpy as np
import pytest

import reprokit as rk
from reprokit.ir.types import type_of_array
from reprokit.ops.undefined import find_undefined

NAN, LEAST = np.nan, -(2**31)
INT32 = {"dtype": rk.types.int32}


def undefined_in(kind, arrays, attributes=None, result_types=None, opset=21):
    """The cause and the masks, as lists, for one op."""
    builder, inputs = rk.Builder(), {f"x{position}": np.asarray(x) for position, x in enumerate(arrays)}
    operands = [builder.input(name, type_of_array(x)) for name, x in inputs.items()]
    dtypes = result_types or [inputs["x0"].dtype]
    types = None if kind.startswith("core.") else [rk.tensor_type(np.dtype(dtype).name) for dtype in dtypes]
    results = builder.op(kind, operands, attributes or {}, types).results
    program = builder.finish({f"y{position}": y for position, y in enumerate(results)}, {"opsets": {"": opset}})
    outputs = rk.run(program, inputs, "reference")
    found = find_undefined(program, program.ops[0], list(inputs.values()), list(outputs.values()))
    return found and (found.cause, *(mask.astype(int).tolist() for mask in found.masks))


@pytest.mark.parametrize(
    ("kinds", "arrays", "expected"),
    [
        ("core.add onnx.Add pd_op.add", np.int8([[127, 126, -128], [1, 1, -1]]), ("integer overflow", [1, 0, 1])),
        ("core.add onnx.Add pd_op.add", np.int64([[2**63 - 1, 2**63 - 2], [1, 1]]), ("integer overflow", [1, 0])),
        ("core.subtract onnx.Sub pd_op.subtract", np.uint8([[0, 1], [1, 1]]), ("integer overflow", [1, 0])),
        ("core.multiply onnx.Mul pd_op.multiply", np.int32([[2**16, 3], [2**16, 3]]), ("integer overflow", [1, 0])),
        ("core.power onnx.Pow pd_op.elementwise_pow", np.int32([[2, 2], [31, 30]]), ("integer overflow", [1, 0])),
        ("core.absolute onnx.Abs pd_op.abs", np.int32([[LEAST, LEAST + 1]]), ("integer overflow", [1, 0])),
        (
            "core.matmul onnx.MatMul pd_op.matmul",
            np.int32([[[2**30, 2**30], [1, 1]], [[1, 0], [1, 1]]]),
            ("integer overflow", [[1, 0], [0, 0]]),
        ),
        (
            "core.truncate_divide core.floor_divide core.remainder onnx.Div onnx.Mod pd_op.divide pd_op.remainder",
            np.int32([[1, 4, LEAST], [0, 2, -1]]),
            ("integer division by zero and an integer quotient that overflows", [1, 0, 1]),
        ),
        ("core.divide onnx.Div pd_op.divide", np.float32([[1, 0], [0, 0]]), None),
        ("core.add onnx.Add pd_op.add", np.float32([[3e38, NAN], [3e38, 1]]), None),
        (
            "core.maximum onnx.Max pd_op.maximum",
            np.float32([[NAN, 1, 1], [0, 0, NAN]]),
            ("the order of NaN", [1, 0, 1]),
        ),
        ("core.sign onnx.Sign pd_op.sign", np.float16([[NAN, 1]]), ("the order of NaN", [1, 0])),
    ],
)
def test_ops_without_attributes(kinds, arrays, expected):
    assert {kind: undefined_in(kind, arrays) for kind in kinds.split()} == dict.fromkeys(kinds.split(), expected)


@pytest.mark.parametrize(
    ("kind", "attributes"), [("core.cast", INT32), ("onnx.Cast", {"to": 6}), ("pd_op.cast", INT32)]
)
def test_a_cast_is_undefined_exactly_outside_the_range(kind, attributes):
    x = np.float64([2**31 - 0.5, 2**31, LEAST - 0.5, LEAST - 1, NAN, np.inf])
    expected = ("a float that the integer type cannot hold", [0, 1, 0, 1, 1, 1])
    assert undefined_in(kind, [x], attributes, [np.int32]) == expected
    assert undefined_in(kind, [np.int64([2**40])], attributes, [np.int32]) is None


def test_a_shift_by_the_whole_width_is_undefined_until_onnx_defines_it():
    arrays, left = np.uint8([[1, 1], [7, 8]]), {"direction": "LEFT"}
    for kind, attributes in (("core.left_shift", {}), ("onnx.BitShift", left), ("pd_op.bitwise_left_shift", {})):
        assert undefined_in(kind, arrays, attributes)[1] == [0, 1]
    assert undefined_in("onnx.BitShift", arrays, left, opset=28) is None


@pytest.mark.parametrize(
    ("kinds", "x", "cause"),
    [
        ("core.sum onnx.ReduceSum pd_op.sum", np.int64([[2**62, 2**62], [2**62, 2**62 - 1]]), "integer overflow"),
        ("core.mean onnx.ReduceMean pd_op.mean", np.int32([[2**30, 2**30], [2**30, 2**30 - 1]]), "integer overflow"),
        ("core.min onnx.ReduceMin pd_op.min", np.float32([[1, NAN], [1, 2]]), "the order of NaN"),
    ],
)
def test_a_reduction_is_undefined_only_in_the_rows_at_fault(kinds, x, cause):
    core, onnx, paddle = kinds.split()
    assert undefined_in(core, [x], {"axes": (1,)}) == (cause, [1, 0])
    assert undefined_in(onnx, [x, [1]], {"keepdims": 0}) == (cause, [1, 0])
    assert undefined_in(paddle, [x, [1]]) == (cause, [1, 0])


def test_a_search_is_undefined_only_in_the_rows_with_nan():
    x, expected = np.float32([[1, 2], [NAN, 2], [0, 1]]), ("the order of NaN", [0, 1, 0])
    assert undefined_in("core.argmax", [x], {"axes": (-1,)}) == expected
    assert undefined_in("onnx.ArgMax", [x], {"axis": 1, "keepdims": 0}, [np.int64]) == expected
    assert undefined_in("pd_op.argmax", [x, [1]], {}, [np.int64]) == expected
    assert undefined_in("onnx.ArgMin", [x], {}, [np.int64])[1] == [[1, 0]]
    assert undefined_in("core.argsort", [x])[1] == [[0, 0], [1, 1], [0, 0]]
    assert undefined_in("onnx.Hardmax", [x[None]])[1] == [[[0, 0], [1, 1], [0, 0]]]
    assert undefined_in("onnx.Hardmax", [x[None]], opset=11)[1] == [[[1, 1]] * 3]


def test_ties_have_an_order_in_onnx_and_none_in_paddle():
    x, types = np.float32([[3, 9, 3, 1], [4, 3, 2, 2]]), [np.float32, np.int64]
    assert undefined_in("onnx.TopK", [x, [2]], {}, types) is None
    expected = ("the order of equal elements", [[0, 0], [0, 0]], [[0, 1], [0, 0]])
    assert undefined_in("pd_op.topk", [x, [2]], {}, types) == expected
    assert undefined_in("pd_op.argsort", [x], {"stable": True}, types) is None
    x[1, 3] = NAN
    assert undefined_in("onnx.TopK", [x, [1]], {}, types) == ("the order of NaN", [[0], [1]], [[0], [1]])


@pytest.mark.parametrize(
    ("kind", "attributes", "is_column"),
    [
        ("onnx.ScatterElements", {}, False),
        ("onnx.ScatterND", {}, True),
        ("pd_op.scatter", {}, False),
        ("pd_op.put_along_axis", {"axis": 0}, False),
    ],
)
def test_a_scatter_is_undefined_only_where_unequal_updates_meet(kind, attributes, is_column):
    indices, updates = np.int64([0, 0, 1, 3, -1]), np.float32([5, 5, 6, 7, 8])
    arrays = [np.zeros(4, np.float32), indices[:, None] if is_column else indices, updates]
    assert undefined_in(kind, arrays, attributes) == ("two updates of one element", [0, 0, 0, 1])


def test_a_scatter_that_reduces_is_undefined_only_where_nan_is_compared():
    arrays = [np.float32([NAN, 0, NAN, 0]), np.int64([0, 1, 3, 3]), np.float32([1, NAN, 2, 3])]
    assert undefined_in("onnx.ScatterElements", arrays, {"reduction": "max"}) == ("the order of NaN", [1, 1, 0, 0])
    assert undefined_in("onnx.ScatterElements", arrays, {"reduction": "add"}) is None


def test_the_mean_of_nothing_and_random_numbers_are_undefined_as_a_whole():
    assert undefined_in("onnx.ReduceMean", [np.zeros((0, 2), np.float32), [0]]) == ("the mean of no elements", [[1, 1]])
    x, random = np.ones(2, np.float32), ("which random numbers are drawn", [1, 1])
    assert undefined_in("onnx.Bernoulli", [x]) == random
    for rate, is_training, expected in ((0.5, True, random), (0.5, False, None), (0, True, None)):
        assert undefined_in("onnx.Dropout", [x, np.float32(rate), is_training]) == expected


def test_a_user_declares_what_is_undefined():
    def negative(op, operands, results):
        return rk.Undefined("a negative operand", [operands[0] < 0])

    rk.register_lowering("test.root", traits=rk.Traits(undefined=negative), override=True)(lambda x: x * x)
    assert undefined_in("test.root", [np.float32([-1, 1])]) == ("a negative operand", [1, 0])
    assert undefined_in("test.root", [np.float32([1, 1])]) is None
    with pytest.raises(rk.RegistryError, match="must be a Traits"):
        rk.register_lowering("test.root", traits={"undefined": negative})


def test_the_mask_of_a_dropout_is_undefined_until_onnx_defines_it():
    arrays, types = [np.float32([1, 2])], [np.float32, bool]
    assert undefined_in("onnx.Dropout", arrays, {}, types, opset=11)[1:] == ([0, 0], [1, 1])
    assert undefined_in("onnx.Dropout", arrays, {}, types, opset=12) is None
    assert undefined_in("onnx.Dropout", arrays, opset=11) is None


@pytest.mark.parametrize(("layout", "expected"), [(0, [[[1], [0]]]), (1, [[[1]], [[0]]])])
def test_the_last_state_of_an_empty_sequence_is_undefined(layout, expected):
    arrays = [np.ones(shape, np.float32) for shape in ((2, 2, 1), (1, 1, 1), (1, 1, 1), (1, 2))]
    settings = {"hidden_size": 1, "layout": layout}, [np.float32] * 2
    _, outputs, last = undefined_in("onnx.RNN", [*arrays, np.int32([0, 2])], *settings)
    assert not np.any(outputs) and last == expected
    assert undefined_in("onnx.RNN", [*arrays, np.int32([1, 2])], *settings) is None


def test_an_integer_norm_is_undefined_if_its_squares_overflow():
    assert undefined_in("onnx.ReduceL2", [np.int32([[3, 4], [2**16, 1]])], {"axes": [1]}, opset=13)[1] == [[0], [1]]
    assert undefined_in("onnx.ReduceL2", [np.float32([2**16, 1])]) is None


def test_an_integer_scale_overflows_by_its_factor_cut_to_an_integer():
    assert undefined_in("pd_op.scale", [np.int8([63, 64]), np.float32([2.9])], {"bias": 1.9})[1] == [0, 1]


def test_unpooling_two_values_into_one_element_is_undefined():
    arrays = [np.float32([[[1, 2, 3, 3]]]), np.int64([[[1, 1, 2, 2]]])]
    assert undefined_in("onnx.MaxUnpool", arrays, {"kernel_shape": [1]})[1] == [[[0, 1, 0, 0]]]
