"""Registering, calling, saving and refusing jitted functions."""

import math

import numba
import numpy as np
import pytest

import reprokit as rk
from tests.support import FIXTURES
from tools.jitted_forms import by_us, jitted

VECTOR = rk.tensor_type("float32", ["N"])
X = np.float32([3, -1, 2])


@rk.register_func("test.scale_in_place")
@numba.njit
def scale_in_place(x, factor=2, shift=None):
    for i in range(x.size):
        x[i] *= factor
        if shift is not None:
            x[i] += shift[i]


@rk.register_func("test.halved")
@numba.vectorize
def halved(value):
    return value / 2


def outputs(function, x=X):
    return [own.tolist() for own in rk.run(rk.trace(VECTOR)(function), {"x": x}, "reference").values()]


def test_called_directly_it_is_the_jitted_function_and_other_kernels_can_call_it():
    @rk.register_func("test.caller")
    @numba.njit
    def caller(x):
        y = halved(x)
        scale_in_place(y, 4)
        return y

    assert caller(X).tolist() == outputs(lambda x: caller(x))[0] == [6, -2, 4]
    assert caller.signatures == [(numba.float32[::1],)] and caller.py_func.__name__ == "caller"


def test_a_write_to_an_argument_shows_in_the_traced_array_and_not_in_the_input():
    def program(x):
        before = x.copy()
        assert scale_in_place(x, shift=before) is None
        return x, before

    given = X.copy()
    assert outputs(program, given) == [[9, -3, 6], [3, -1, 2]] and np.array_equal(given, X)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: (view := x[1:], scale_in_place(x), view + 1)[2], "is read after"),
        (lambda x: scale_in_place(x, 2, x), "shares memory with another"),
        (lambda x: scale_in_place(np.ones(3), 2, x), "a NumPy array and not a traced one"),
        (lambda x: scale_in_place(x, [1]), "The argument 'factor' .* is a list"),
        (lambda x: scale_in_place(x.astype(np.float16)), "does not compute in float16"),
        (lambda x: scale_in_place(x, "two"), "Numba cannot compile scale_in_place"),
    ],
)
def test_a_call_that_cannot_be_followed_is_refused(program, message):
    with pytest.raises(rk.ReprokitError, match=message):
        outputs(program)


def test_declared_signatures_convert_arguments_and_results():
    @rk.register_func("test.declared")
    @numba.njit("int8(float32[:], float32)", locals={"total": numba.int32})
    def declared(x, factor):
        total = x[0] * factor
        return total

    @rk.register_func("test.threaded")
    @numba.vectorize(["float32(float32, float32)"], target="parallel")
    def threaded(value, floor):
        return max(value, floor)

    program = rk.trace(VECTOR)(lambda x: (declared(x, 100.5), threaded(x, 0.5)))
    first, second = rk.run(program, {"x": X}, "reference").values()
    assert (first.dtype, first, second.dtype, second.tolist()) == ("int8", declared(X, 100.5), "float32", [3, 0.5, 2])


def test_a_changed_kernel_has_another_fingerprint():
    rk.register_func("test.changing_kernel", numba.njit(lambda x: math.sin(x)))
    saved = rk.save_json(rk.EnvFunc.get("test.changing_kernel"))
    rk.register_func("test.changing_kernel", numba.njit(lambda x: math.cos(x)), override=True)
    with pytest.warns(rk.FingerprintWarning):
        rk.load_json(saved)


def test_a_stored_bundle_replays_without_its_code(backend):
    assert rk.replay(FIXTURES / "numba" / "kernels.repro.zip", [backend]).ok


def test_a_refusal_gives_the_file_the_line_and_a_remedy():
    @numba.njit
    def noisy(x):
        return x[0] + np.random.random()

    with pytest.raises(rk.UnsupportedError) as caught:
        by_us(numba.njit(lambda x: noisy(x)), [X])
    line = noisy.py_func.__code__.co_firstlineno + 2
    assert str(caught.value).startswith(f"{__file__}:{line}: numpy.random.random cannot be translated. Draw the")
    assert str(caught.value).endswith("return x[0] + np.random.random()")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("found = [x]\nfound.append(x)\nreturn len(found)", r":3: A list's append .* return array\[:count\]"),
        ("queue = [n]\nfor v in queue:\n    if v: queue.append(v - 1)\nreturn len(queue)", ":4: Resizing a list"),
        ("print(n)\nreturn n", ":2: A call of print .* host=True"),
        ("if n > 2:\n    return n", "None on some paths"),
        ("try:\n    return 1 / n\nexcept Exception:\n    return 0.0", ":3: A try statement"),
        ("return complex(n)", "Return real numbers"),
        ("a, b = x.copy(), x.copy()\nc = a if n else b\nc[0] = 1\nreturn a", ":4: A write to an array that two"),
        (
            "a = x.copy()\nb = a * 2\nfor i in range(n):\n    a[i] = b[0]\n    b = a\nreturn b",
            "A write to an array that",
        ),
    ],
)
def test_what_cannot_be_translated_is_refused(body, message):
    with pytest.raises(rk.UnsupportedError, match=message):
        by_us(*jitted(body))
