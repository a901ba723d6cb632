"""What a case's status may claim, and whom it may blame."""

import os
import shutil

import numpy as np
import pytest

import reprokit as rk
from reprokit.backends.cuda.presence import NoGpuError
from reprokit.judging.judge import Judge
from reprokit.replaying import checking
from reprokit.replaying.suite import run_cases
from reprokit.replaying.verdict import Case
from reprokit.runtimes.spec import BackendSpec
from tests.replaying.scripted import NAME, feeds, raising, scale, tanh_program
from tests.support import node_program, normal


@pytest.fixture
def bundle(tmp_path):
    rk.record(tanh_program(), feeds(3, 4), tmp_path / "a.repro.zip")
    return tmp_path / "a.repro.zip"


def test_every_failing_feed_and_expectation_is_reported(tmp_path, set_fault):
    inputs = feeds(3, 4, 5)
    rk.record(tanh_program(), inputs, tmp_path / "a.repro.zip", expect=[{"y": np.tanh(own["x"])} for own in inputs])
    set_fault(scale(2, size=3), scale(2, size=5))
    (result,) = rk.replay(tmp_path, NAME).results
    assert [failure.feed for failure in result.failures] == [1, 1, 3, 3]
    assert (result.status, result.feed, result.differences) == ("differs", 1, result.failures[0].differences)


def test_a_pass_says_what_error_it_would_have_caught(bundle):
    (result,) = rk.replay(bundle, NAME).results
    assert result.status == "passed" and 0 < result.sensitivity["y"] < 1e-2


def test_a_runtime_that_is_held_only_to_itself_is_unchanged(tmp_path, set_fault):
    rk.record(tanh_program("Unknown", "mine"), feeds(3), tmp_path / "a.repro.zip", backend=NAME)
    report = rk.replay(tmp_path, NAME)
    assert report.counts == {"unchanged": 1} and report.ok
    set_fault(scale(2))
    assert rk.replay(tmp_path, NAME).counts == {"differs": 1}


def test_only_an_absent_gpu_is_a_backend_that_did_not_run(bundle, monkeypatch):
    def status_with(error, is_optional):
        def fail(*arguments):
            raise error

        monkeypatch.setattr(BackendSpec, "runner", fail)
        return next(run_cases([Case(str(bundle), BackendSpec("cuda"), is_optional=is_optional)], None)).status

    assert status_with(NoGpuError("there is none."), True) == "not-run"
    assert status_with(NoGpuError("there is none."), False) == "unchecked"
    assert status_with(rk.SetupError("the launch failed."), True) == "unchecked"


def test_where_our_run_fails_a_missing_module_is_no_pass(tmp_path, set_fault):
    rk.record(*node_program("Gather", normal(3), [7]), tmp_path / "a.repro.zip")
    for name, statement in (("lacking", "import no_such_module"), ("kernelless", "raise NotImplementedError")):
        (tmp_path / f"{name}.py").write_text(f"def run(model, inputs):\n    {statement}\n")
    backends = [f"{tmp_path / name}.py:run" for name in ("lacking", "kernelless")]
    assert rk.replay(tmp_path, [*backends, "onnxruntime"]).counts == {"unchecked": 1, "error": 1, "passed": 1}


def test_a_death_in_an_exposed_run_is_not_a_crash_on_the_users_model(bundle, set_fault, monkeypatch):
    class Exposing(Judge):
        def __init__(self, program, policy, seed, functions, run_on):
            super().__init__(program, policy, seed, functions)
            self.expose = lambda: run_on(program, *feeds(9))

        def check(self, outcome, feed):
            assert self.expose().status == "crash"
            return super().check(outcome, feed)

    monkeypatch.setattr(checking, "Judge", Exposing)
    set_fault(lambda y: y.size == 9 and os.abort())
    assert rk.replay(bundle, NAME).counts == {"passed": 1}


def test_a_death_while_we_judge_is_not_blamed_on_the_runtime(bundle, set_fault, monkeypatch):
    def check_or_die(self, outcome, feed, check=Judge.check):
        return os.abort() if feed.inputs["x"].size == 3 else check(self, outcome, feed)

    monkeypatch.setattr(Judge, "check", check_or_die)
    (result,) = rk.replay(bundle, NAME).results
    assert (result.status, result.feed) == ("unchecked", 1) and "while it judged" in result.message
    set_fault(raising("no"))
    assert rk.replay(bundle, NAME).results[0].feed == 2


def test_a_fault_of_ours_costs_one_verdict(bundle, monkeypatch):
    def read_badly(path, *options):
        return [][0] if path.endswith("a.repro.zip") else (rk.read_bundle(path), None)

    shutil.copy(bundle, bundle.with_name("b.repro.zip"))
    monkeypatch.setattr(checking, "read_for_replay", read_badly)
    assert [result.status for result in rk.replay(bundle.parent, "cpu").results] == ["unchecked", "passed"]


@pytest.mark.parametrize("share", [0, 1])
def test_a_bundle_that_is_overwritten_meanwhile_blames_nobody(tmp_path, set_fault, share):
    """A shorter file kills the worker, and one of the same length changes the values under it."""
    rk.record(tanh_program(), feeds(100_000), path := tmp_path / "a.repro.zip")
    set_fault(lambda y: path.write_bytes(bytes(share * path.stat().st_size)))
    (result,) = rk.replay(path, NAME).results
    assert result.status == "unchecked" and "changed while" in result.message


def test_a_tolerance_for_an_output_that_no_bundle_has_is_refused(bundle):
    rk.record(*node_program("Exp", normal(3)), bundle.with_name("b.repro.zip"))
    assert rk.replay(bundle.parent, "cpu", policy=rk.Policy(outputs={"y0": rk.Tolerance(1)}), shard="1/2").ok
    with pytest.raises(rk.InputError, match="'y1', which is not an output of any bundle"):
        rk.replay(bundle.parent, "cpu", policy=rk.Policy(outputs={"y1": rk.Tolerance(1)}))
