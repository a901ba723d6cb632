import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import reprokit as rk
from reprokit.runtimes.in_worker import checkpoint
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Lost, Workers, cause_of_death
from tests.support import assert_same_bits, normal

STUCK = """
import ctypes, os, signal, subprocess, sys
from reprokit.runtimes.workers import Workers

# A shell starts a job in the background with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

def stuck(_):
    children = [subprocess.Popen(["sleep", "100"], start_new_session=escapes) for escapes in (False, True)]
    print(os.getpid(), *(child.pid for child in children), flush=True)
    ctypes.PyDLL(None).sleep(100)

with Workers(2, timeout=float(sys.argv[1])) as workers:
    list(workers.map(stuck, [1, 2]))
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", ["timeout", "SIGINT", "SIGTERM", "SIGKILL"])
def test_no_process_or_file_outlives_the_run(ending, tmp_path):
    command = [sys.executable, "-c", STUCK, "2" if ending == "timeout" else "100"]
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "start_new_session": True, "text": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as parent:
        pids = []
        while len(pids) < 6:
            pids += map(int, parent.stderr.readline().split() or ["the script has ended"])
        if ending != "timeout":
            assert all(map(is_running, pids))
            os.killpg(parent.pid, signal.Signals[ending])
        parent.wait(30)
    deadline = time.monotonic() + 20
    while (any(map(is_running, pids)) or any(tmp_path.iterdir())) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert list(filter(is_running, pids)) == [] and list(tmp_path.iterdir()) == []


def test_a_crash_on_windows_is_named():
    assert cause_of_death(3221225477).endswith("an access violation")
    assert cause_of_death(3221226356).endswith("0xC0000374")


def quick_or_fatal(number):
    if number % 50 == 49:
        os._exit(3)
    time.sleep(60 * (number == 120))
    return number


def test_a_worker_that_dies_with_tasks_in_hand_loses_only_the_one_it_was_at():
    with Workers(2, timeout=3) as workers:
        results = list(workers.map(quick_or_fatal, range(200), may_batch=True))
    assert sorted(task for task, _ in results) == list(range(200))
    lost = {task: result.status for task, result in results if isinstance(result, Lost)}
    assert lost == {49: "crash", 99: "crash", 120: "timeout", 149: "crash", 199: "crash"}
    assert all(task == result for task, result in results if task not in lost)


def test_a_worker_that_cannot_start_is_no_verdict():
    with Workers(imports=["no_such_module"]) as workers, pytest.raises(rk.ReprokitError, match="did not start"):
        workers.call(abs, 1)


def dying_with_a_child(_):
    if os.fork() == 0:
        time.sleep(100)
    os._exit(3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_crash_is_seen_although_a_child_holds_the_pipe():
    with Workers(timeout=30) as workers:
        assert workers.call(dying_with_a_child, None) == Lost("crash", "the process exited with status 3")


def in_steps(steps):
    for state, is_own_work, seconds in steps:
        checkpoint(state, is_own_work)
        time.sleep(seconds)
    os._exit(1)


def test_a_checkpoint_restarts_the_clock_and_is_reported_with_a_loss():
    with Workers(timeout=1) as workers:
        lost = workers.call(in_steps, [("ours", True, 1.2), ("theirs", False, 100)])
        assert (lost.status, lost.checkpoint) == ("timeout", "theirs")
        assert workers.call(in_steps, []).checkpoint is None


@pytest.mark.parametrize(
    "name",
    ["cpu", "onnxruntime", *(pytest.param(name, marks=pytest.mark.outside_runtime) for name in ("openvino", "tvm"))],
)
def test_a_worker_runs_after_the_parent_has_run_on_threads(name):
    x = normal(256, 256)
    program, spec = rk.trace(x)(lambda x: np.tanh(x @ x)), BackendSpec.parse(name, threads=2)
    run = spec.compile(program)
    outputs = run({"x": x})
    with Workers(timeout=60) as workers:
        assert_same_bits(spec.isolated(workers, program, {"x": x})[0].outputs, outputs)
