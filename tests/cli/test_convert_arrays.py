"""`convert BUNDLE FILE.npz`."""

import pytest

import reprokit as rk
from tests.support import arrays_in, assert_same_bits, node_program, normal

FEEDS = [{"x0": normal(2, 3, seed=seed)} for seed in range(2)]


@pytest.fixture(autouse=True)
def bundle(tmp_path):
    rk.record(node_program("Neg", normal(2, 3))[0], FEEDS, tmp_path / "a.repro.zip", digest_only=True)


def test_any_feed_is_written(command):
    assert "the inputs of feed 1 of 2" in command("convert", "a.repro.zip", "inputs.npz").stdout
    assert_same_bits(arrays_in("inputs.npz"), FEEDS[0])
    command("convert", "a.repro.zip", "expected.npz", "--feed", 2, "--expected")
    assert_same_bits(arrays_in("expected.npz"), {"y0": -FEEDS[1]["x0"]})


def test_what_has_no_such_arrays_is_refused(command):
    assert "there is no feed 3" in command("convert", "a.repro.zip", "b.npz", "--feed", 3, status=2).text
    assert "are for writing" in command("convert", "a.repro.zip", "b.json", "--expected", status=2).text
    command("convert", "a.repro.zip", "a.json")
    assert "only a bundle" in command("convert", "a.json", "b.npz", status=2).text
