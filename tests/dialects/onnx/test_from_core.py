"""Exporting traced and built programs."""

import itertools

import numpy as np
import onnx
import onnx.backend.test
import pytest

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from reprokit.dialects.onnx.writer import to_model
from reprokit.ir.builder import Builder
from reprokit.ir.types import type_of_array
from tests.dialects.onnx.support import X, assert_agrees_with_onnx_runtime
from tests.support import normal

ROWS = rk.types.tensor_type("float32", ["N", 5])
TRACED = {
    "input": lambda x: {"x": x, "again": x},
    "slices": lambda x: (x[::-1, -9::-1], x[2:0:-1, ::-2], x[1, None, ..., 1:], x[np.array([0, -1])]),
    "shapes": lambda x: (x.reshape(x.shape[0], 5, 1).T, np.broadcast_to(x[0], (x.shape[0], 5)), np.stack([x, x], -1)),
    "orders": lambda x: (np.sort(x), x.argmax(), np.cumsum(x, 0), np.pad(x, 1, "reflect")),
    "reductions": lambda x: (np.std(x, 1), (x > 0).any(0), (x > 0).max(1), x @ x.T),
    "near zero": lambda x: (np.log1p(x * x * 1e-6) * 1e6, np.expm1(x * 1e-6) * 1e6, np.expm1(x)),
    "formulas": lambda x: (np.log2(x * x), np.log10(x * x), np.trunc(x * 3), x % -0.75),
    "integers": lambda x: ((x * 999).astype(np.int32).astype(np.int8) // 3, -(x * x).astype(np.uint8)),
    "least integer": lambda x: np.full_like(x, -(2**31), np.int32) // 3,
    "control": lambda x: rk.while_loop(
        lambda a: a.shape[0] < 9, lambda a: np.concatenate([a, rk.cond(a.sum() > 0, lambda: -x, lambda: x[:1])]), x
    ),
}


@pytest.mark.parametrize("name", TRACED)
def test_a_traced_program_exports(name):
    program = rk.trace(ROWS)(TRACED[name])
    onnx.checker.check_model(to_model(program), full_check=True)
    assert_agrees_with_onnx_runtime(program, {"x": normal(4, 5)})


def test_what_cannot_be_exported_is_named(tmp_path):
    builder = rk.Builder()
    x = builder.input("x", rk.tensor_type("float64", [2]))
    bits = builder.call("core.bitcast", builder.call("core.fma", x, x, x), dtype=rk.types.int64)
    with pytest.raises(rk.UnsupportedError, match=r"core\.fma, core\.bitcast"):
        rk.save(builder.finish({"y": bits}), tmp_path / "a.onnx")
    with pytest.raises(rk.UnsupportedError, match="both named 'x'"):
        rk.save(rk.trace(ROWS)(lambda x: {"x": -x}), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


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
