"""What makes a repeated replay quick must not let anything through that the first one would catch."""

import ctypes
import os
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest

import reprokit as rk
from reprokit.backends.cpu import compiler, machine_code
from reprokit.backends.cpu.target import current_target
from reprokit.bundles import storage
from reprokit.runtimes.workers import Lost, Workers
from tests.support import normal


@pytest.fixture
def bundle(tmp_path):
    """Its weights and its input are large enough to be mapped."""
    weights, x = normal(300, 200), normal(150, 300)
    rk.record(rk.trace(x)(lambda x: np.tanh(x @ weights)), {"x": x}, tmp_path / "a.repro.zip")
    assert rk.replay(tmp_path / "a.repro.zip", "cpu").ok
    return tmp_path / "a.repro.zip"


def test_a_bundle_is_validated_once(bundle, monkeypatch):
    monkeypatch.setattr(rk.Program, "validated", None)
    monkeypatch.setattr(storage, "codec_that_changes", None)
    assert rk.replay(bundle, "cpu").ok


def test_a_program_that_a_codec_changes_fails_every_time(tmp_path, monkeypatch):
    rk.record(rk.trace(normal(3))(lambda x: x + 12.375), {"x": normal(3)}, tmp_path / "a.repro.zip")
    monkeypatch.setattr(storage, "codec_that_changes", lambda program: "JSON")
    assert [rk.replay(tmp_path, "cpu").counts for _ in range(2)] == [{"differs": 1}] * 2


def test_damage_to_any_member_is_found_after_a_replay_that_passed(bundle):
    data = bundle.read_bytes()
    with zipfile.ZipFile(bundle) as archive:
        members = [archive.read(name) for name in archive.namelist() if name != "README.txt"]
    assert len(members) == 5
    for member in members:
        damaged = bytearray(data)
        damaged[data.index(member) + len(member) // 2] ^= 1
        bundle.write_bytes(damaged)
        (result,) = rk.replay(bundle, "cpu").results
        assert result.status == "unchecked" and "damaged" in result.message


@pytest.mark.parametrize(("name", "old", "new"), [("program.json", "tanh", "sinh"), ("manifest.json", '"0"', '"1"')])
def test_an_edit_with_a_right_checksum_is_found_after_a_replay_that_passed(bundle, name, old, new):
    with zipfile.ZipFile(bundle) as archive:
        members = {own: archive.read(own) for own in archive.namelist()}
    members[name] = members[name].replace(old.encode(), new.encode())
    with zipfile.ZipFile(bundle, "w") as archive:
        for own, content in members.items():
            archive.writestr(own, content)
    (result,) = rk.replay(bundle, "cpu").results
    assert result.status == "unchecked" and "digest" in result.message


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


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGINT to send")
def test_an_interrupted_replay_does_not_exit_as_a_failure(bundle):
    runtime = "import time\ndef run(*_):\n    print('started', flush=True)\n    time.sleep(100)"
    (bundle.parent / "slow.py").write_text(runtime)
    command = [sys.executable, "-m", "reprokit", "replay", bundle.name, "-b", "slow:run"]
    with subprocess.Popen(command, cwd=bundle.parent, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "started\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


@pytest.mark.parametrize(("operation", "expected"), [("fmul double %x, 2.5", 17), ("frem double %x, 2.5", 2)])
def test_code_is_loaded_whether_or_not_it_calls_the_c_library(operation, expected):
    symbol = f"loaded_{expected}"
    source = f"""define i64 @{symbol}(i64 %n) nounwind {{
        %x = sitofp i64 %n to double
        %y = {operation}
        %z = fptosi double %y to i64
        ret i64 %z
    }}"""
    code = machine_code.MachineCode(compiler.compile_module(source, symbol, current_target()), symbol)
    (loaded,) = machine_code.load([code])
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(loaded.address)(7) == expected
