"""Traced functions give the values and dtypes that NumPy gives."""

import itertools
import operator

import numpy as np
import pytest

import reprokit as rk
from reprokit.loops.expressions import SIGNATURES
from tests.support import normal
from tests.tracing.support import arrays_for, assert_like_numpy, traced

FUNCTIONS = [
    lambda x, n: (x + n, n / 2, n // 2, n * 1.5, x > n, np.float16(2) * x, -n % 3, np.sqrt(abs(n)), (x > 0) + (n > 1)),
    lambda x, n: (
        x.sum(),
        x.mean(0),
        n.mean(),
        (x > 0).sum(1, keepdims=True),
        n.prod(-1),
        x.std(1),
        np.any(n > 2, 0),
        x.argmax(),
        np.min(x, (0, 1)),
    ),
    lambda x, n: (
        x.T @ x,
        np.einsum("ij,kj", x, x),
        np.dot(x, x[0]),
        np.outer(x[0], n[1]),
        x.reshape(x.shape[1], -1),
        x.ravel()[::-3],
    ),
    lambda x, n: (
        x[1],
        x[-1, 1:],
        x[..., None, ::2],
        x[n[0] % 2],
        x[:, n[:, 0]],
        np.take_along_axis(x, n[:1], 1),
        np.flip(x),
        np.moveaxis(x[None], 0, 2),
    ),
    lambda x, n: (
        np.concatenate([x, n]),
        np.stack([x, x], -1),
        np.pad(x, ((1, 2), (3, 0)), "reflect"),
        np.pad(n, 1, constant_values=7),
        np.broadcast_to(x, (2, *x.shape)),
    ),
    lambda x, n: (
        np.where(n, x, 1),
        x.clip(-1, 0.5),
        np.sort(x),
        np.cumsum(n, 1),
        np.zeros_like(x),
        x / x.shape[0],
        np.isfinite(x),
        x.astype(np.int32),
        np.logical_not(n),
    ),
    lambda x, n: (
        *(x.std(1, ddof=1), np.linalg.norm(x, axis=0), np.round(x, 2), np.logaddexp(x, x[0]), np.dot(x, 2)),
        *(np.nan_to_num(np.where(n > 1, np.inf, x)), np.count_nonzero(n, 0), np.diff(x, 2), np.add.reduce(x)),
        *(np.hstack([x, n]), np.vstack([x, x[0]]), *np.split(x, 2, 1), np.concatenate([x, n], None), np.sort(x, None)),
        *(np.tile(x, (2, 1, 3)), x.repeat(2, 0), np.roll(x, -5), np.roll(x, 1, 0), np.tril(x, -1), np.triu(n), x.mT),
        *(x[: x.shape[0] // 2], x[:, n[0, 0] - 3 :: 2], x[n[0, 0] + 7 :], x * x.shape[0] ** -0.5, *divmod(n, 3)),
    ),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_traced_function_gives_what_numpy_gives(function):
    program = rk.trace(rk.tensor_type("float32", ["N", 4]), rk.tensor_type("int32", ["N", 4]))(function)
    rk.verify(program)
    for rows in (2, 5):
        x, n = normal(rows, 4), np.random.default_rng(1).integers(0, 4, (rows, 4), np.int32)
        for got, expected in zip(rk.run(program, {"x": x, "n": n}).values(), function(x, n), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        *FUNCTIONS[1:],
        lambda x, n: rk.cond(
            x.sum() > 0, lambda: rk.while_loop(lambda y: y.sum() < 99, lambda y: abs(y) * 2, x), lambda: -x
        ),
    ],
)
def test_a_traced_program_exports_to_onnx_runtime(function):
    program = rk.trace(rk.tensor_type("float32", ["N", 4]), rk.tensor_type("int32", ["N", 4]))(function)
    inputs = {"x": normal(5, 4, seed=3), "n": np.random.default_rng(1).integers(0, 4, (5, 4), np.int32)}
    for theirs, ours in zip(
        rk.run(program, inputs, "onnxruntime").values(), rk.run(program, inputs).values(), strict=True
    ):
        np.testing.assert_allclose(theirs, ours, rtol=1e-5, atol=1e-6, strict=True)


COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def augmented(floats, integers, octets):
    total, wrapped, scalar = floats * 1, octets * 1, octets[3]
    total += integers
    total @= np.eye(4)
    wrapped *= octets.astype(np.uint32)
    scalar += 0.5
    return total, wrapped, scalar


def positional_only(floats, /, integers):
    return [floats + integers]


@rk.register_func("test.first_rows", override=True)
def first_rows(x, count):
    return x[:count] * count


AS_IN_NUMPY = {
    "numbers given to an env function": lambda floats: (first_rows(floats, 2), first_rows(floats, floats.shape[0])),
    "integers of two signs": lambda signed, unsigned: [
        compare(*pair) for compare in COMPARISONS for pair in ((signed, unsigned), (unsigned, signed), (unsigned, -1))
    ],
    "numbers beyond a dtype": lambda octets, signed: [
        compare(*pair) for compare in COMPARISONS for pair in ((octets, 300), (-1, octets), (signed, 2**63))
    ],
    "extents beyond a dtype": lambda long, unsigned: (
        long < long.shape[0],
        np.clip(long, -long.shape[0], long.shape[0]),
        np.clip(long, -5, 300),
        unsigned > -long.shape[0],
        unsigned.clip(max=long.shape[0]),
        long.mean(dtype=np.uint8),
    ),
    "extents are Python numbers": lambda floats: (
        floats * floats.shape[0] ** -1,
        (floats.shape[0] > 1) + (floats.shape[1] > 1),
        floats * ((floats.shape[0] == 3) * 2),
        floats * np.size(floats, 0),
    ),
    "NumPy's results are not": lambda floats: [
        floats * function(floats.shape[0]) for function in (np.copy, np.positive, np.square, np.floor, np.round)
    ],
    "augmented assignment": augmented,
    "positional-only parameters": positional_only,
    "bools": lambda flags: (abs(flags), np.square(flags), np.round(flags), flags + flags, flags // True),
    "no infinity": lambda eight_bits: [np.isfinite(eight_bits)],
    "spellings": lambda floats: (
        floats.astype("f8"),
        floats.astype("int", copy=False),
        floats.transpose(None),
        np.around(floats, 1),
        np.einsum("ij,->ij", floats, 2.0, optimize=True),
        *divmod(7, floats),
        *np.divmod(floats, 2),
    ),
    "indices": lambda floats, integers, unsigned: (
        floats[[]],
        floats[: unsigned[1]],
        floats[unsigned[2] - 4 :: 2**63 - 1],
        np.roll(floats, -(2**63), 0),
        np.roll(floats, unsigned[2], 1),
        np.tile(floats, (floats.shape[0], 1)),
        np.take_along_axis(floats[:1], integers % 4, 1),
        np.take_along_axis(floats, integers[0] % 4, None),
    ),
    "no elements": lambda empty: (
        *(empty.sum(0), empty.max(1), empty.cumsum(0), np.sort(empty, 0), np.roll(empty, 1, 0), np.tile(empty, 2)),
        *(np.repeat(empty, 2, 0), np.pad(empty, 1), np.tril(empty), empty.T @ empty, np.diff(empty, axis=0)),
    ),
    "numbers through control flow": lambda floats, integers: (
        floats * rk.cond(floats.sum() > 0, lambda: 1.0, lambda: 2.0),
        floats * rk.while_loop(lambda step: step < floats.shape[0], lambda step: step + 0.5, 0),
        rk.while_loop(lambda total: total < 3, lambda total: integers[2, 2], 0.0),
    ),
}


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", AS_IN_NUMPY)
def test_extreme_dtypes_ranges_and_shapes_give_what_numpy_gives(name, is_dynamic):
    function = AS_IN_NUMPY[name]
    inputs = arrays_for(function)
    assert_like_numpy(traced(function, inputs, is_dynamic), function(*inputs.values()))


OPERANDS = [np.ones(2, dtype) for dtype in ("bool", "int8", "uint8", "int16", "int64", "uint64", "float16", "float32")]
COMPOSED = ("square", "reciprocal", "fabs", "exp2", "logaddexp", "isfinite", "greater", "logical_xor")


@pytest.mark.parametrize("name", [name for name in (*SIGNATURES, *COMPOSED) if hasattr(np, name)])
def test_a_ufunc_gives_the_dtype_that_numpy_gives(name):
    ufunc = getattr(np, name)

    @rk.trace
    def _():
        nothing = rk.arange(2)
        stand_ins = [(array, nothing.astype(array.dtype)) for array in OPERANDS]
        for first, *others in itertools.product(stand_ins, *[[*stand_ins, (1, 1), (1.0, 1.0)]] * (ufunc.nin - 1)):
            arrays, arguments = zip(first, *others, strict=True)
            try:
                with np.errstate(all="ignore"):
                    expected = ufunc(*arrays).dtype
            except TypeError:
                with pytest.raises(rk.ProgramError):
                    ufunc(*arguments)
            else:
                assert ufunc(*arguments).dtype == expected, arrays
        return nothing
