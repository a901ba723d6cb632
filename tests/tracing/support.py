"""Named example arrays, which a test function asks for by the names of its parameters."""

import inspect

import ml_dtypes
import numpy as np

import reprokit as rk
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
