import numpy as np

import reprokit as rk
from benchmarks.numba_kernels import is_input, program_of


def by_numba(function, arguments):
    returned = function(*(own.copy() if is_input(own) else own for own in arguments))
    return list(map(np.asarray, returned if isinstance(returned, tuple) else [returned]))


def canonical_bytes(array):
    return (
        np.where(array != array, np.nan, array).astype(array.dtype).tobytes()
        if array.dtype.kind == "f"
        else array.tobytes()
    )


def assert_same(ours, theirs, is_exact=True):
    assert [(x.dtype, x.shape) for x in ours] == [(x.dtype, x.shape) for x in theirs]
    for own, expected in zip(ours, theirs, strict=True):
        if is_exact or own.dtype.kind != "f":
            assert canonical_bytes(own) == canonical_bytes(expected), f"{own!r} is not {expected!r}"
        else:
            np.testing.assert_allclose(own, expected, rtol=256 * np.finfo(own.dtype).eps)


def run(function, *arguments, backend="reference", is_symbolic=False, threads=1):
    program, inputs = program_of(function, arguments, is_symbolic)
    return list(rk.compile(program, backend, threads)(inputs).values())


def check(function, *arguments, is_exact=True, **options):
    assert_same(run(function, *arguments, **options), by_numba(function, arguments), is_exact)
