"""What ONNX models from elsewhere bring, and core ops that ONNX has no node for."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import reprokit as rk
from reprokit import onnx_backend
from reprokit.dialects.onnx.nodes import ELEMENT_CODES
from reprokit.dialects.onnx.reader import from_model
from reprokit.dialects.onnx.writer import to_model
from reprokit.ir.builder import Builder
from reprokit.ir.types import DTYPES, type_of_array
from tests.dialects.test_onnx import assert_agrees_with_onnx_runtime
from tests.support import assert_same_bits, model_of, node_program, normal

X = normal(2, 3, 4, 5)


@pytest.mark.parametrize("opset", [6, 99])
def test_an_opset_that_cannot_run_is_refused_in_one_line_before_anything_runs(opset):
    nodes = [helper.make_node("Relu", ["x"], ["a"]), helper.make_node("Add", ["a", "a"], ["y"], broadcast=1)]
    model = model_of(nodes, {"x": X}, ["y"], opset)
    with pytest.raises(rk.UnsupportedError, match=rf"\AOpset {opset} cannot run\. Opsets 7 to 29 can[^\n]*\Z"):
        rk.compile(from_model(model))
    assert not onnx_backend.is_compatible(model)


def test_strings_are_refused_before_anything_runs():
    nodes = [
        helper.make_node("Cast", ["x"], ["text"], "spell", to=TensorProto.STRING),
        helper.make_node("Concat", ["text", "word", "stored"], ["y"], axis=0),
    ]
    words = np.array([b"a"], object)
    model = model_of(nodes, {"x": normal(2), "word": words}, ["y"], initializers={"stored": words})
    with pytest.raises(rk.UnsupportedError, match=r"(?s)constant: tensors of string.*'spell'.*the input 'word'"):
        rk.compile(from_model(model))


def test_an_output_may_be_listed_twice():
    model = model_of([helper.make_node("Neg", ["x"], ["y"])], {"x": X}, ["y", "x", "y"])
    assert_agrees_with_onnx_runtime(from_model(model), {"x": X})
    assert [output[0, 0, 0, 0] for output in onnx_backend.run_model(model, [X])] == [-X.flat[0], X.flat[0], -X.flat[0]]


def test_a_standard_function_runs_after_an_op_whose_type_cannot_be_inferred():
    rk.register_lowering("onnx.test.Twice", override=True)(lambda x: x + x)
    nodes = [helper.make_node("Twice", ["x"], ["a"], domain="test"), helper.make_node("Attention", ["a"] * 3, ["y"])]
    model = model_of(nodes, {"x": X}, ["y"], 23)
    with pytest.raises(rk.UnsupportedError, match=r"onnx\.Attention: .* value_info"):
        rk.compile(from_model(model))
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    expected = rk.run(*node_program("Attention", X + X, X + X, X + X, opset=23), "reference")["y0"]
    assert_same_bits(rk.run(from_model(model), {"x": X}, "reference")["y"], expected)


@pytest.mark.parametrize("shape", [(3, 3), (), (0, 2)])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_onnx_runtime_takes_and_gives_the_types_that_numpy_lacks(name, shape):
    plain = np.asarray(np.arange(1, 10, dtype=np.float32)[: int(np.prod(shape))].reshape(shape) % 7)
    narrow = plain.astype(DTYPES[name].numpy)
    for given, wanted in ((plain, narrow), (narrow, plain)):
        program, inputs = node_program("Cast", given, to=ELEMENT_CODES[type_of_array(wanted).dtype])
        assert_same_bits(rk.run(program, inputs, "onnxruntime")["y0"], wanted)


def pairs(numbers, dtype):
    return np.array(list(itertools.product(numbers, repeat=2)), dtype).T


FLOATS = pairs([0.0, -0.0, 1, -1, 0.1, -7.5, 3e-20, np.inf, -np.inf, np.nan], np.float32)
CORE_OPS = [
    *((name, FLOATS, {}) for name in ("arctan2", "copysign", "floor_divide")),
    ("arctan2", FLOATS.astype(np.float16), {}),
    ("fma", [np.float32([1e4 + 1]), np.float32([1e4 + 1]), np.float32([-1.0002e8])], {}),
    *(
        (name, pairs([0, 1, 3, 7, 8, 31, 63, 64, 100, -1, -100], np.int64).astype(dtype), {})
        for name in ("left_shift", "right_shift")
        for dtype in (np.int8, np.uint16, np.int32, np.int64, np.uint64)
    ),
    *(
        (name, [X], {"axes": axes, "keepdims": keepdims})
        for name, axes in (("argmax", (0, -1)), ("argmin", (2, 1)), ("argmax", None), ("argmin", ()))
        for keepdims in (False, True)
    ),
    ("cumprod", [X], {"axis": 1}),
    ("cumprod", [X], {"axis": -1, "exclusive": True, "reverse": True}),
    ("cumprod", [np.int8([3, 50, -2, 7])], {"axis": 0}),
]


@pytest.mark.parametrize(("name", "arrays", "attributes"), CORE_OPS, ids=[case[0] for case in CORE_OPS])
def test_a_core_op_that_onnx_lacks_exports(name, arrays, attributes):
    builder, inputs = Builder(), {f"x{position}": np.array(x) for position, x in enumerate(arrays)}
    operands = [builder.input(key, type_of_array(x)) for key, x in inputs.items()]
    program = builder.finish({"y": builder.call(f"core.{name}", *operands, **attributes)})
    onnx.checker.check_model(model := to_model(program), full_check=True)
    assert_agrees_with_onnx_runtime(program, inputs)
    assert_agrees_with_onnx_runtime(from_model(model), inputs)


def test_a_program_with_opsets_that_are_no_numbers_gets_a_clear_error():
    program, _ = node_program("Neg", X)
    broken = rk.Program(program.body, program.output_names, {"opsets": {"": "new"}})
    for use in (rk.compile, to_model):
        with pytest.raises(rk.ProgramError, match=r"whole numbers|not well formed"):
            use(broken)
