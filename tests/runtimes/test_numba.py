"""`-b numba`. The docs' example covers `fastmath`."""

import numba
import numpy as np
import pytest

import reprokit as rk

VECTOR = rk.tensor_type("float64", ["N"])


@rk.register_func("test.running_total")
@numba.njit(parallel=True)
def running_total(x, out):
    for i in numba.prange(1, x.size):
        out[i] = out[i - 1] + x[i]


def record(path):
    def program(x):
        running_total(x, out := np.zeros_like(x))
        return out

    rk.record(rk.trace(VECTOR)(program), {"x": np.ones(8)}, path)
    return path


def test_locate_says_what_the_parallel_flag_changed_even_after_this_process_has_used_threads(tmp_path):
    if numba.config.NUMBA_NUM_THREADS < 2:
        pytest.skip("A race takes two threads.")

    @rk.register_func("test.carried")
    @numba.njit(parallel=True)
    def carried(x):
        out, last = np.zeros_like(x), 0.0
        for i in numba.prange(x.size):
            out[i] = last
            last = x[i]
        return out

    carried(np.ones(8))
    rk.record(rk.trace(VECTOR)(lambda x: carried(x + 1)), {"x": np.ones(8)}, tmp_path / "a.repro.zip")
    diagnosis = rk.locate(tmp_path / "a.repro.zip", "numba")
    assert [blame.name for blame in diagnosis.ops] == ["test.carried"]
    (change,) = diagnosis.changes
    assert change.startswith("parallel=True changes test.carried") and change.endswith("Without that it is right")


def test_a_write_to_an_argument_is_a_result(tmp_path):
    (result,) = rk.replay(record(tmp_path / "a.repro.zip"), ["numba,parallel=off"]).results
    assert (result.status, result.message) == ("passed", "")


def test_a_program_without_a_jitted_function_cannot_pass():
    with pytest.raises(rk.SetupError, match="calls no jitted function"):
        rk.run(rk.trace(VECTOR)(lambda x: x + 1), {"x": np.ones(2)}, "numba")


def test_it_runs_in_no_other_environment():
    with pytest.raises(rk.InputError, match="takes no python="):
        rk.run(rk.trace(VECTOR)(lambda x: x + 1), {"x": np.ones(2)}, "numba,python=python")
