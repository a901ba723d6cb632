"""What a compiled program does when rules change, when shapes do not fit, and when it calls host functions."""

import itertools

import numpy as np
import pytest

import reprokit as rk
from reprokit.backends import executable, own_backend
from reprokit.dialects.onnx.nodes import OPSETS
from reprokit.plan.functions import Functions
from tests.support import assert_same_bits

VECTOR = rk.tensor_type("float32", [None])


def ones(count):
    return {"x": np.ones(count, np.float32)}


@pytest.mark.parametrize("depends_on_data", [False, True])
def test_after_an_override_every_shape_gets_the_new_rule(backend, depends_on_data):
    rk.register_lowering("test.scaled", override=True)(lambda x: x * 2.0)
    builder = rk.Builder()
    x = builder.input("x", VECTOR)
    outputs = {"y": builder.op("test.scaled", [x], {}, [VECTOR]).results[0]}
    if depends_on_data:
        count = builder.call("core.cast", builder.call("core.sum", x), dtype=rk.tensor_type("int64").dtype)
        outputs["positions"] = builder.call("core.arange", count, shape=[None])
    run = rk.compile(builder.finish(outputs), backend)
    assert run(ones(4))["y"][0] == 2
    rk.register_lowering("test.scaled", override=True)(lambda x: x * 3.0)
    assert [run(ones(count))["y"][0] for count in (4, 3)] == [3, 3]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.reshape(2, 2), r"core.reshape.*float32\[6\] cannot be reshaped to \[2, 2\]"),
        (lambda x: x + np.ones(4, np.float32), "do not broadcast"),
        (lambda x: x @ np.ones((4, 2), np.float32), "cannot be contracted"),
        (lambda x: rk.cond(x.sum() > 0, lambda: x.reshape(4), lambda: x), "cannot be reshaped"),
    ],
)
def test_shapes_that_do_not_fit_at_run_time_are_a_failure_of_the_run(backend, function, message):
    run = rk.compile(rk.trace(VECTOR)(function), backend)
    with pytest.raises(rk.ExecutionError, match=message):
        run(ones(6))
    assert run(ones(4))


def test_the_same_misfit_in_fixed_shapes_is_a_malformed_program():
    with pytest.raises(rk.ProgramError, match="cannot be reshaped"):
        rk.trace(np.ones(6))(lambda x: x.reshape(2, 2))


def with_host_calls(function):
    """A program that calls `function` three times on one constant, and a copy of it whose function is gone."""
    host = rk.register_func("test.host_counter", function, override=True, host=True)

    def calls(x):
        zeros = np.zeros_like(x)
        return x + host(zeros), rk.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * 10 + host(zeros)), (0, x))[1]

    return rk.trace(VECTOR)(calls)


def test_equal_calls_of_a_host_function_keep_their_own_results_in_every_feed(monkeypatch):
    counter = itertools.count()
    program = with_host_calls(lambda x: x + next(counter))
    feeds = [ones(2), {"x": np.float32([5, 6])}, ones(2)]
    logging = Functions(is_logging=True)
    recorded = list(map(executable(program, own_backend("cpu"), 0, logging), feeds))
    assert recorded[1]["out0"][0] - 5 != recorded[0]["out0"][0] - 1

    monkeypatch.delitem(rk.ir.functions._registry, "test.host_counter")
    replay = executable(program, own_backend("reference"), 0, Functions(rk.load_json(rk.save_json(logging.log))))
    for position in (1, 1, 2, 0):
        assert_same_bits(replay(feeds[position]), recorded[position])


def test_a_host_function_whose_results_repeat_is_logged_once():
    logging = Functions(is_logging=True)
    executable(with_host_calls(lambda x: x + 1), own_backend("reference"), 0, logging)(ones(2))
    assert len(logging.log) == 1


def test_a_call_with_another_seed_gives_what_a_program_compiled_with_that_seed_gives():
    builder = rk.Builder()
    drawn = builder.op("onnx.RandomUniformLike", [builder.input("x", VECTOR)], {}, [VECTOR]).results[0]
    program = builder.finish({"y": drawn}, attributes={OPSETS: {"": 21}})
    run = executable(program, own_backend("reference"))
    assert_same_bits(run(ones(4), seed=7), rk.compile(program, "reference", seed=7)(ones(4)))
    assert run(ones(4))["y"].tobytes() != run(ones(4), seed=7)["y"].tobytes()
