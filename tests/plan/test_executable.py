"""What a compiled program does when rules change, when shapes do not fit, and when it calls host functions."""

import itertools

import numpy as np
import pytest
from onnx import helper

import reprokit as rk
from reprokit.backends import executable, own_backend
from reprokit.dialects.onnx.nodes import OPSETS
from reprokit.dialects.onnx.reader import from_model
from reprokit.plan.functions import Functions
from tests.support import assert_same_bits, model_of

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


def positions_of_positives():
    """Its shapes depend on data, and its gather may fail."""
    nodes = [
        helper.make_node("Greater", ["x", "y"], ["mask"]),
        helper.make_node("NonZero", ["mask"], ["positions"]),
        helper.make_node("Gather", ["table", "positions"], ["z"], "lookup"),
    ]
    inputs = dict.fromkeys("xy", np.zeros(6, np.float32))
    return from_model(model_of(nodes, inputs, ["z"], initializers={"table": np.arange(5) * 10}))


def test_a_kept_plan_serves_only_the_data_that_fits_its_guards(backend):
    run, zeros = rk.compile(positions_of_positives(), backend), np.zeros(6, np.float32)
    # The first call gives one array for both inputs, which must not become one input of the plan.
    assert run({"x": zeros, "y": zeros})["z"].size == 0
    for places in ([1, 3], [0, 4], [2], [], [1, 3], [0, 1, 2]):
        x = np.float32(np.isin(range(6), places))
        assert run({"x": x, "y": zeros})["z"].tolist() == [[10 * place for place in places]]
    with pytest.raises(rk.ExecutionError, match=r"lookup.*position \[0, 2\]"):
        run({"x": np.float32([1, 1, 0, 0, 0, 1]), "y": zeros})


def test_a_plan_whose_shapes_depend_on_data_is_kept_on_disk():
    feed = {"x": np.float32([1, 0, 1, 0, 0, 0]), "y": np.zeros(6, np.float32)}
    first, second = (executable(positions_of_positives(), own_backend("cpu")) for _ in range(2))
    want = first(feed)
    second._executor = "would fail if it were used"
    assert_same_bits(second(feed), want)


def test_inputs_are_cleaned_also_in_a_call_that_repeats_a_layout():
    run = rk.compile(rk.trace(np.ones(2, bool))(lambda x: x.astype("int32")))
    assert [run({"x": np.uint8([0, byte]).view(bool)})["out0"].tolist() for byte in (1, 2)] == [[0, 1]] * 2
    run = rk.compile(rk.trace(VECTOR)(lambda x: x + 1))
    for x in (np.float32([1, 2]), np.float32([1, 9, 2, 9])[::2], np.array([1, 2], ">f4"), np.array([1, 2], ">f4")):
        assert run({"x": x})["out0"].tolist() == [2, 3]
