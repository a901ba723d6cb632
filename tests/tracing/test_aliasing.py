"""An in-place operator gives what it gives in NumPy, or the trace is refused."""

import operator

import numpy as np
import pytest

import reprokit as rk
from tests.support import normal
from tests.tracing.support import assert_like_numpy, traced

MATRIX = normal(4, 4)


def numpy_and_traced(function):
    expected = function(MATRIX.copy())
    return traced(lambda x: function(x), {"x": MATRIX}), expected


@rk.register_func("test.top_rows", override=True)
def top_rows(x):
    return x[:2]


@rk.register_func("test.top_rows_on_host", override=True, host=True)
def top_rows_on_host(x):
    return x[:2]


def doubled_in_place(x):
    x *= 2
    return x


registered_doubling = rk.register_func("test.doubled_in_place", doubled_in_place, override=True)
host_doubling = rk.register_func("test.doubled_on_host", doubled_in_place, override=True, host=True)


def repeated(count, body, *values):
    return rk.while_loop(lambda i, *_: i < count, lambda i, *own: (i + 1, *body(*own)), (0, *values))[1:]


DERIVED = {
    "the same array": lambda y: y,
    "slice": lambda y: y[:2],
    "row": lambda y: y[1],
    "element": lambda y: y[1, 1],
    "element as a view": lambda y: y[1, 1, ...],
    "index array": lambda y: y[[0, 1]],
    "everything": lambda y: y[...],
    "transpose": lambda y: y.T,
    "reshape": lambda y: y.reshape(2, 8),
    "ravel": lambda y: y.ravel(),
    "flatten": lambda y: y.flatten(),
    "moveaxis": lambda y: np.moveaxis(y, 0, 1),
    "expand_dims": lambda y: np.expand_dims(a=y, axis=0),
    "squeeze": lambda y: y[:1, :1].squeeze(),
    "flip": np.flip,
    "split": lambda y: np.split(y, 2)[1],
    "einsum": lambda y: np.einsum("ij->ji", y),
    "difference of order 0": lambda y: np.diff(y, 0),
    "astype": lambda y: y.astype(np.float32),
    "astype without a copy": lambda y: y.astype(np.float32, copy=False),
    "copy": lambda y: y.copy(),
    "plus": operator.pos,
    "tile": lambda y: np.tile(y, 1),
    "env function": top_rows,
    "host function": top_rows_on_host,
    "branch": lambda y: rk.cond(y.max() > 0, lambda: y, lambda: -y),
    "loop that does not run": lambda y: repeated(0, lambda a: [-a], y)[0],
    "loop that rotates": lambda y: repeated(2, lambda a, b, c: (b, c, a), -y, -y, y)[0],
}


@pytest.mark.parametrize("is_base_written", [False, True])
@pytest.mark.parametrize("name", DERIVED)
def test_reading_is_refused_exactly_where_numpy_shares_the_memory(name, is_base_written):
    def function(x):
        base = x + 1
        derived = DERIVED[name](base)
        written, other = (base, derived) if is_base_written else (derived, base)
        written *= 0
        return written, other

    if np.shares_memory(DERIVED[name](MATRIX), MATRIX):
        with pytest.raises(rk.ProgramError, match="in-place operator"):
            numpy_and_traced(function)
    else:
        assert_like_numpy(*numpy_and_traced(function))


def add_to_first(a, b):
    a += b
    return a, b


def accumulating(x):
    total, view = x * 2, x[:2] + 1
    total += x
    view = view.reshape(-1)
    view -= 1
    swapped = repeated(3, lambda a, b: add_to_first(a, b)[::-1], x + 1, x + 2)
    chosen = rk.cond(x.max() > 0, doubled_in_place, lambda a: -a, x + 3)
    return (
        total,
        view,
        *swapped,
        chosen,
        repeated(3, add_to_first, np.zeros_like(MATRIX), x)[0],
        registered_doubling(-x),
    )


def test_writes_that_no_other_name_sees_give_what_numpy_gives():
    assert_like_numpy(*numpy_and_traced(accumulating))


def constant_read_after_a_loop(x):
    start = np.zeros_like(MATRIX)
    return [repeated(2, add_to_first, start, x)[0] + start]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [registered_doubling(x), x],
        lambda x: [host_doubling(x), x],
        lambda x: [rk.cond(x.max() > 0, doubled_in_place, operator.neg, x), x],
        lambda x: [*repeated(2, lambda a: [doubled_in_place(a)], x), x],
        lambda x: repeated(2, add_to_first, x, x),
        lambda x: repeated(2, lambda a: add_to_first(a, -x)[:1], x),
        lambda x: repeated(2, lambda a: [a + doubled_in_place(x)], -x),
        lambda x: repeated(3, lambda a, b: [sum(add_to_first(a, b))] * 2, -x, -x),
        constant_read_after_a_loop,
    ],
)
def test_a_write_in_a_call_a_branch_or_a_loop_reaches_the_caller(function):
    with pytest.raises(rk.ProgramError, match="in-place operator"):
        numpy_and_traced(function)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: operator.setitem(x, 0, 1), "cannot be changed in place"),
        (lambda x: np.add(x, 1, out=x), "'out'"),
        (lambda x: np.add(x, 1, x), "'out'"),
        (lambda x: np.clip(x, 0, 1, x), "too many positional"),
        (lambda x: x.cumsum(0, out=x), "'out'"),
        (lambda x: operator.iadd(MATRIX.copy(), x), "'out'"),
        (lambda x: np.nan_to_num(x, copy=False), "'copy'"),
        (lambda x: np.add.at(x, [0], 1), "add.at cannot be traced"),
        (lambda x: np.copyto(x, 1), "copyto cannot be traced"),
        (lambda x: operator.iadd(x[:1] + 1, x), "cannot be assigned"),
    ],
)
def test_other_ways_to_write_are_refused(function, message):
    with pytest.raises(rk.ReprokitError, match=message):
        traced(lambda x: function(x), {"x": MATRIX})
