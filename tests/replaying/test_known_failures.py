"""A known failure must hold across machines, and must not hide a new one."""

import os
import time

import numpy as np
import pytest

import reprokit as rk
from tests.replaying.scripted import NAME, feeds, raising, scale, tanh_program
from tests.support import node_program


@pytest.fixture
def known(tmp_path, set_fault):
    """`known(fault, sizes)` records a known failure, and gives a function that replays it with other faults."""

    def record(fault, sizes=(1000,), change=lambda bundle: None, **options):
        set_fault(fault)
        bundle = rk.record(tanh_program(), feeds(*sizes), backend=NAME, known_failure=True, **options).bundle
        change(bundle)
        rk.write_bundle(bundle, tmp_path / "a.repro.zip")
        return replay

    def replay(*faults, **options):
        set_fault(*faults)
        return rk.replay(tmp_path / "a.repro.zip", NAME, **options).results[0]

    return record


def aborting_on(size):
    return lambda y: y.size == size and os.abort()


@pytest.mark.parametrize("digest_only", [False, True])
def test_an_error_holds_within_ten_times_the_recorded_one(known, digest_only):
    replay = known(scale(1.01), digest_only=digest_only)
    holding = [scale(1.01), scale(1.05), scale(0.997), scale(1.01, slice(5, 8))]
    new = [scale(1.5), scale(1.0005), scale(1.01, slice(None)), scale(np.nan, slice(None)), scale(np.inf)]
    assert [replay(fault).status for fault in holding] == ["known-failure"] * len(holding)
    assert [replay(fault).status for fault in new] == ["differs"] * len(new)
    assert replay(scale(1.01), scale(np.nan, slice(7, 8))).status == "differs"


def test_a_known_nan_hides_neither_more_of_them_nor_a_wrong_number(known):
    replay = known(scale(np.nan), sizes=[4])
    assert replay(scale(np.nan), scale(1 + 2e-7, slice(1, 4))).status == "known-failure"
    assert replay(scale(np.nan, slice(None))).status == "differs"
    assert replay(scale(np.nan), scale(1.1, slice(1, 2))).status == "differs"


def test_every_feed_is_checked_beside_a_known_one(known):
    replay = known(fault := scale(2, size=1), sizes=[1, 4, 5])
    result = replay(fault, aborting_on(4), scale(2, size=5))
    assert (result.status, result.feed) == ("crash", 2)
    assert [(own.feed, own.status, own.is_known) for own in result.failures] == [
        (1, "differs", True),
        (2, "crash", False),
        (3, "differs", False),
    ]


def test_the_feeds_after_a_known_crash_or_hang_are_checked(known):
    replay = known(aborting_on(1), sizes=[1, 4])
    assert replay(aborting_on(1)).status == "known-failure"
    assert [(own.feed, own.is_known) for own in replay(aborting_on(1), scale(2)).failures] == [(1, True), (2, False)]
    result = replay(lambda y: time.sleep(100 * (y.size == 1)), scale(2), timeout=1)
    assert [(own.status, own.is_known) for own in result.failures] == [("timeout", False), ("differs", False)]


def test_a_failure_that_is_gone_from_one_feed_is_reported(known):
    result = known(scale(2), sizes=[1, 4])(scale(2, size=4))
    assert result.status == "fixed" and "feed 1 now passes" in result.message


def test_an_error_is_compared_beyond_its_first_line(known):
    replay = known(raising("Compilation failed\nno kernel for 'Tanh' at 0x7f00 in /src/a/tanh.cc:10"))
    same = "Compilation failed\nno kernel for 'Tanh' at 0x1234 in /build/b/tanh.cc:121"
    assert replay(raising(same)).status == "known-failure"
    assert replay(raising("Compilation failed\nthe heap is corrupt")).status == "error"


def test_a_long_error_holds_wherever_it_was_cut(known):
    assert known(raising("line 1 " * 999))(raising("line 1000 " * 999)).status == "known-failure"


def test_without_stored_values_the_signature_decides(known):
    def forget(bundle):
        bundle.feeds[0].observed.clear()

    replay = known(scale(1.01), change=forget)
    assert [replay(fault).status for fault in (scale(5), raising("no"))] == ["known-failure", "error"]


def test_for_an_undefined_result_the_signature_decides(tmp_path):
    program, inputs = node_program("Cast", np.float32([1e20, 1]), to=6)
    bundle = rk.record(program, inputs, backend="onnxruntime", known_failure=True).bundle
    ours = bundle.feeds[0].expected[0].outputs["y0"]
    bundle.feeds[0].observed[0].outputs["y0"] = ours - np.int32([1, 0])
    rk.write_bundle(bundle, tmp_path / "a.repro.zip")
    assert rk.replay(tmp_path, "onnxruntime").counts == {"known-failure": 1}


def test_a_known_failure_of_ours_does_not_hide_a_change_in_our_bits(tmp_path):
    (feed,) = feeds(4)
    bundle = rk.record(tanh_program(), feed, expect={"y": feed["x"]}, known_failure=True).bundle
    rk.write_bundle(bundle, tmp_path / "a.repro.zip")
    exact = bundle.feeds[0].expected[0].outputs
    exact["y"] = np.nextafter(exact["y"], np.float32(0))
    rk.write_bundle(bundle, tmp_path / "b.repro.zip")
    assert [result.status for result in rk.replay(tmp_path, "cpu").results] == ["known-failure", "differs"]


def test_a_known_failure_belongs_to_a_name_with_its_options(tmp_path):
    program, inputs = node_program("Div", np.int32([1]), np.int32([0]))
    plain, optimized = "onnxruntime,optimization=none", "onnxruntime,optimization=all"
    rk.record(program, inputs, tmp_path / "a.repro.zip", backend=plain, known_failure=True)
    results = rk.replay(tmp_path, [plain, optimized]).results
    assert [(own.backend, own.status) for own in results] == [(plain, "known-failure"), (optimized, "error")]
    rk.record(program, inputs, tmp_path / "a.repro.zip", backend="onnxruntime", known_failure=True)
    assert rk.replay(tmp_path, [plain, optimized]).counts == {"known-failure": 2}
