"""Elements that only fill a result's shape, such as the unused rows of a cache, may hold anything."""

import itertools

import numpy as np
import pytest

import reprokit as rk
from tests.faulty_runtimes import healthy
from tests.judging.verdicts import passes, program_of, verdict_for, verdict_on
from tools.contrib_forms import FORMS, floats

WINDOWED = FORMS["GroupQueryAttention in a windowed cache, 1 of 6"]
"""Three of its five rows are in use."""
_runs = itertools.count()


def with_rows(rows, value):
    def change(x):
        if x.ndim == 4:
            x[:, :, rows] = value
        return x

    return change


def leaves_memory_uninitialized(model, inputs):
    return list(map(with_rows(slice(3, None), next(_runs)), healthy(model, inputs)))


def is_unsteady_in_a_used_row(model, inputs):
    y, keys, values = healthy(model, inputs)
    keys[0, 0, 2, 0] *= 1 + 1e-6 * (next(_runs) % 2)
    return y, keys, values


@pytest.mark.parametrize("policy", [rk.Policy(), rk.Policy(rk.Tolerance(atol=1e-5))])
@pytest.mark.parametrize("junk", [np.nan, 1e30])
def test_unused_rows_of_a_cache_may_hold_anything_and_used_ones_may_not(junk, policy):
    verdict = verdict_for(WINDOWED, with_rows(slice(3, None), junk), policy)
    assert passes(verdict) and verdict.notes == ["padding, and what is computed from it, was left out of 'y1', 'y2'"]
    (finding,) = verdict_for(WINDOWED, with_rows(slice(2, None), junk), policy).findings
    assert [(d.output, d.count) for d in finding.differences] == [("y1", 32), ("y2", 32)]


def test_unused_rows_of_a_quantized_cache_may_hold_anything():
    example = FORMS["GroupQueryAttention on a prompt in 4 bits"]

    def change(row):
        return lambda x: x ^ np.uint8(0x55) * (np.arange(2) == row).reshape(2, 1, 1, 1) * (np.arange(3) == 2)[:, None]

    assert passes(verdict_for(example, lambda x: change(1)(x) if x.ndim == 4 else x))
    assert verdict_for(example, lambda x: change(0)(x) if x.ndim == 4 else x).findings


def two_layers(outputs, *more):
    """The second sequence of the prompt has two tokens of padding."""
    heads = {"domain": "com.microsoft", "num_heads": 1, "kv_num_heads": 1}
    nodes = [
        ("GroupQueryAttention", ["x", "x", "x", "", "", "last", "total"], "a k v", heads),
        ("GroupQueryAttention", ["a", "a", "a", "", "", "last", "total"], "b k2 v2", heads),
        ("Tanh", "b", "y"),
    ]
    inputs = {"x": floats(2, 4, 8), "last": np.int32([3, 1]), "total": np.array(4, np.int32)}
    return program_of([*nodes, *more], inputs, outputs)


@pytest.mark.parametrize(("row", "token", "is_padding"), [(1, 2, True), (1, 3, True), (1, 1, False), (0, 3, False)])
def test_what_later_ops_compute_from_padding_is_left_out_and_nothing_else(row, token, is_padding):
    def change(y):
        y[row, token] += 0.01
        return y

    assert passes(verdict_for(two_layers(["y"]), change)) == is_padding


def test_an_output_that_is_all_computed_from_padding_is_no_pass_by_itself():
    example = two_layers(["sum"], ("ReduceSum", "y", "sum"))
    assert "no output's values could be compared" in verdict_for(example, lambda x: x + 1).unchecked
    assert passes(verdict_on(example))


def test_repeated_runs_may_differ_in_their_padding_alone(tmp_path):
    rk.record(*WINDOWED, path := tmp_path / "cache.repro.zip")
    assert rk.replay(path, f"{__name__}:leaves_memory_uninitialized", repeat=2).counts == {"passed": 1}
    assert rk.replay(path, f"{__name__}:is_unsteady_in_a_used_row", repeat=2).counts == {"differs": 1}
