"""Single constructs and random functions against Numba. `tools/` runs more of both."""

import numpy as np
import pytest

import reprokit as rk
from tools.jitted_forms import FORMS, by_numba, by_us, check_form, jitted
from tools.jitted_programs import check_seed

STATEMENTS = [form for form in FORMS if "\n" in form]
SCALARS = [form for form in FORMS if form.startswith(("return u[0]", "return y[0]", "return k[4]", "return x[1:]"))]


@pytest.mark.parametrize("form", [*SCALARS, *STATEMENTS[::3]], ids=lambda form: form[:30])
def test_a_construct_gives_what_numba_gives(form):
    check_form(form)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_function_gives_the_bits_of_numba(seed):
    check_seed(seed, ["reference", "cpu"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return x[n + 3]", r"an index is out of range \(<string>, line 2\)"),
        ("return m[0, 1:3][n - 2]", "an index is out of range"),
        ("out = np.zeros(7)\nout[-n * 2] = 1\nreturn out", "an index is out of range .*line 3"),
        ("return x[0] / k[2]", "division by zero"),
        ("assert n > 4, 'too few'\nreturn n", "it raises AssertionError: too few"),
        ("return x[:n] + x", "do not broadcast"),
    ],
)
def test_a_failure_is_the_same_error_on_every_backend(body, message, backend):
    with pytest.raises(rk.ExecutionError, match=message):
        by_us(*jitted(body), backend)


def test_rounds_that_fail_in_parallel_give_one_error(backend):
    body = "out = np.zeros(600)\nfor i in prange(600):\n    out[i] = x[i // 80]\n    out[i] /= i - 1\nreturn out"
    with pytest.raises(rk.ExecutionError, match=r"an index is out of range .*line 4"):
        by_us(*jitted(body), backend, threads=2)


def test_a_division_by_zero_follows_the_error_model():
    function, arguments = jitted("return x[0] / k[2], k[0] // k[2], k[0] % k[2]", error_model="numpy")
    assert by_us(function, arguments) == by_numba(function, arguments) == [np.inf, 0, 0]
