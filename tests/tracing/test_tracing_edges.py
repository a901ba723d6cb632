"""Traced NumPy functions against NumPy itself, where dtypes, ranges and shapes are at their edges."""

import inspect
import itertools
import operator

import ml_dtypes
import numpy as np
import pytest

import reprokit as rk
from reprokit.loops.expressions import SIGNATURES
from tests.support import normal

ARRAYS = {
    "floats": normal(3, 4),
    "integers": np.arange(-3, 9, dtype=np.int32).reshape(3, 4),
    "flags": np.array([True, False, True, True]),
    "octets": np.uint8([0, 1, 100, 255]),
    "long": np.full(300, 100, np.uint8),
    "signed": np.int64([2**62 + 1, -1, 5]),
    "unsigned": np.uint64([2**62, 2**64 - 1, 5]),
    "empty": np.zeros((0, 4), np.float32),
    "eight_bits": np.float32([1, 448, np.nan]).astype(ml_dtypes.float8_e4m3fn),
}
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def traced(function, inputs, is_dynamic=False):
    types = [rk.tensor_type(x.dtype, [None] * x.ndim if is_dynamic else x.shape) for x in inputs.values()]
    program = rk.trace(*types)(function)
    rk.verify(program)
    return list(rk.run(program, inputs, "reference").values())


def arrays_for(function):
    return {name: ARRAYS[name] for name in inspect.signature(function).parameters}


def assert_like_numpy(got, expected):
    for ours, theirs in zip(got, map(np.asarray, expected), strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=8 * np.finfo(theirs.dtype).eps, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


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
def test_a_traced_function_gives_what_numpy_gives(name, is_dynamic):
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


def lossy_assignment(integers):
    integers += 0.5
    return integers


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda floats: floats.swapaxes(0, 5), "axis 5 is out of range"),
        (lambda floats: np.moveaxis(floats, 0, 5), "axis 5 is out of bounds"),
        (lambda floats: np.repeat(floats, 2, 5), "axis 5 is out of range"),
        (lambda floats: np.roll(floats, 1, 5), "axis 5 is out of range"),
        (lambda floats: np.split(floats, 2, 5), "axis 5 is out of range"),
        (lambda floats: np.pad(floats, -1), "padding cannot be negative"),
        (lambda floats: np.tile(floats, -1), "repeats cannot be negative"),
        (lambda floats: np.repeat(floats, -1), "repeats cannot be negative"),
        (lambda floats: np.diff(floats, -1), "difference cannot be negative"),
        (lambda floats: floats[1.5:], "interpreted as an integer"),
        (lambda floats: floats.reshape(2.5, -1), "interpreted as an integer"),
        (lambda floats, integers: np.take_along_axis(floats, integers[0], 1), "as many axes"),
        (lossy_assignment, "cannot be assigned to int32"),
    ],
)
def test_what_numpy_refuses_is_refused(function, message):
    inputs = arrays_for(function)
    with pytest.raises((ValueError, TypeError, IndexError)):
        function(*(array.copy() for array in inputs.values()))
    with pytest.raises(rk.ProgramError, match=message):
        traced(function, inputs)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda floats: np.emath.sqrt(floats), "scimath.sqrt cannot be traced"),
        (lambda floats: floats.var(dtype=float), "numpy.var cannot be traced with these arguments: got an unexpected"),
        (lambda integers: rk.while_loop(lambda t: t < 0.3, lambda t: integers[2, 2], 0.5), "starts as 0.5"),
        (lambda floats: rk.cond(floats.sum() > 0, lambda: {"y": floats}, lambda: {"y": floats}), "not a dictionary"),
        (lambda floats: {1: floats}, "must be strings"),
    ],
)
def test_what_would_differ_from_numpy_is_refused(function, message):
    with pytest.raises(rk.ReprokitError, match=message):
        traced(function, arrays_for(function))
