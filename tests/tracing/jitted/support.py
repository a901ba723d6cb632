import itertools

import numpy as np

import reprokit as rk

_numbers = itertools.count()


def is_input(argument):
    return isinstance(argument, np.ndarray | np.generic)


def program_of(function, arguments, is_symbolic=False):
    """A program that calls the jitted function, and its inputs. Arguments that are not arrays are constants of it."""
    entry = rk.register_func(f"test.{function.__name__}.{next(_numbers)}", function)
    inputs = {f"x{n}": np.asarray(own) for n, own in enumerate(arguments) if is_input(own)}
    types = {name: rk.tensor_type(x.dtype, [None] * x.ndim if is_symbolic else x.shape) for name, x in inputs.items()}

    def call(x0=None, x1=None, x2=None, x3=None, x4=None):
        traced = (x0, x1, x2, x3, x4)
        return entry(*(traced[n] if is_input(own) else own for n, own in enumerate(arguments)))

    return rk.trace(**types)(call), inputs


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
