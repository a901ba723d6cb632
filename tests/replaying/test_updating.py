"""Recording again, and `replay --update`, must lose nothing that cannot be made again."""

import numpy as np
import pytest

import reprokit as rk
from reprokit.api.replaying import update
from tests.replaying.scripted import NAME, feeds, raising, scale, tanh_program
from tests.support import node_program, normal

UNKNOWN = tanh_program("Unknown", "mine")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sources(bundle):
    return [[outcome.source for outcome in feed.expected] for feed in bundle.feeds]


def test_exact_outputs_that_cannot_be_computed_again_are_never_replaced(tmp_path, set_fault):
    rk.record(tanh_program(), feeds(3), tmp_path / "a.repro.zip")
    bundle = rk.read_bundle(tmp_path / "a.repro.zip")
    # As if the module with this op's lowering had been imported at recording.
    bundle.program = UNKNOWN
    rk.write_bundle(bundle, path := tmp_path / "b.repro.zip")
    set_fault(scale(2))
    before = contents(tmp_path)
    with pytest.raises(rk.InputError, match="exact outputs cannot be computed again"):
        update(tmp_path, NAME)
    with pytest.raises(rk.InputError, match="would lose the exact outputs"):
        rk.record(path, path=path, backend=NAME, seed=1)
    assert contents(tmp_path) == before
    assert sources(rk.record(path, path=path, backend=NAME, known_failure=True).bundle) == [["cpu"]]
    assert rk.replay(path, NAME).counts == {"known-failure": 1}


def test_exact_outputs_are_not_replaced_by_a_failure_of_ours(tmp_path):
    bundle = rk.record(*node_program("Gather", normal(3), [1])).bundle
    bundle.feeds[0].inputs["x1"] = np.int64([7])
    rk.write_bundle(bundle, tmp_path / "a.repro.zip")
    before = contents(tmp_path)
    with pytest.raises(rk.InputError, match="would lose the exact outputs of feed 1"):
        update(tmp_path)
    assert contents(tmp_path) == before


def test_the_only_expectation_is_renewed_but_never_erased(tmp_path, set_fault):
    rk.record(UNKNOWN, feeds(3), tmp_path / "a.repro.zip", backend=NAME)
    set_fault(raising("no"))
    before = contents(tmp_path)
    with pytest.raises(rk.InputError, match="expects only the earlier outputs"):
        update(tmp_path, NAME)
    assert contents(tmp_path) == before
    set_fault(scale(2))
    update(tmp_path, NAME)
    assert rk.replay(tmp_path, NAME).counts == {"unchanged": 1}


def test_an_update_never_merges_two_entries(tmp_path):
    archive = rk.Archive(tmp_path, create=True)
    for name, rtol in (("loose", 0.1), ("tight", 0.01)):
        archive.add(rk.record(tanh_program(), feeds(3), policy=rk.Policy(rk.Tolerance(rtol))).bundle, name)
    before = contents(tmp_path)
    for keyword, rtol in (("", 0.5), ("tight", 0.1)):
        with pytest.raises(rk.InputError, match="would make it the same as"):
            update(tmp_path, keyword=keyword, policy=rk.Policy(rk.Tolerance(rtol)))
    assert contents(tmp_path) == before


def test_recording_again_keeps_given_outputs(tmp_path):
    program, inputs = node_program("Split", normal(4), outputs=2, num_outputs=2)
    first, second = np.split(inputs["x0"], 2)
    rk.record(program, inputs, path := tmp_path / "a.repro.zip", expect={"y0": first})
    other = {"x0": normal(4, seed=1)}
    assert sources(rk.record(path, [other, inputs]).bundle) == [["cpu"], ["cpu", "given"]]
    assert list(rk.record(path, expect={"y1": second}).bundle.feeds[0].expected[1].outputs) == ["y0", "y1"]
    assert "lacks the outputs that were given for feed 1" in rk.record(path, other).notes[-1]
    before = contents(tmp_path)
    with pytest.raises(rk.InputError, match="would lose the outputs that were given"):
        rk.record(path, other, path)
    assert contents(tmp_path) == before
