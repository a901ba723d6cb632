"""`doctor --check` as a user runs it, on a machine that is right and on ones that are not."""

import os
import re
import sys
from pathlib import Path

import pytest

PREAMBLE = """
import os
from reprokit.backends.cpu.runner import CpuRunner
from reprokit.errors import SetupError
from reprokit.selfcheck import checking

checking.PROGRAMS = {name: checking.PROGRAMS[name] for name in ("broadcast", "transpose")}
run = CpuRunner.__call__

def faulty(self, inputs):
    outputs = run(self, inputs)
    for output in outputs:
        if output.shape == (517, 523):
            FAULT
    return outputs

CpuRunner.__call__ = faulty
"""


@pytest.fixture
def check_with(cli, tmp_path):
    """Python imports `sitecustomize` as it starts, so the fault is in a worker too, whether forked or spawned."""

    def check(fault, *arguments, status):
        (tmp_path / "sitecustomize.py").write_text(PREAMBLE.replace("FAULT", fault))
        path = f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"
        return cli("doctor", "--check", *arguments, status=status, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="").stdout

    return check


def test_the_report_of_a_right_machine_is_short_and_names_no_path(check_with):
    report = check_with("pass", "-b", "cpu", status=0)
    assert re.search(r"(?m)^cpu +2 passed$", report) and "gives the pinned bits" in report
    assert len(report.splitlines()) < 20 and str(Path.home()) not in report and sys.prefix not in report


def test_one_wrong_bit_is_found_and_placed(check_with):
    report = check_with("output.view('u4')[300, 7] ^= 1", status=1)
    assert re.search(r"(?m)^reference +2 passed\ncpu +1 passed, 1 differs\n  transpose: .*\[300, 7\]", report)
    assert re.search(r"(?m)^cuda +not run", report) and "does NOT give" in report


def test_a_crash_costs_one_program(check_with):
    assert "1 passed, 1 crash\n  transpose: the process exited" in check_with("os._exit(9)", "-b", "cpu", status=1)


def test_what_could_not_run_is_no_pass(check_with):
    assert "transpose: no room" in check_with("raise SetupError('no room')", "-b", "cpu", status=2)
    assert re.search(r"(?m)^cuda +could not be checked", check_with("pass", "-b", "cuda", status=2))


def test_a_backend_that_cannot_be_checked_is_refused(cli):
    assert "Only our own backends" in cli("doctor", "--check", "-b", "onnxruntime", status=2).stderr
    assert "is for --check" in cli("doctor", "-b", "cpu", status=2).stderr
