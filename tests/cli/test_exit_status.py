"""Status 1 is a verdict on the program, and nothing else gives it."""

import os
import re
import subprocess
import sys
import warnings

import pytest

import reprokit as rk
from reprokit.cli.exit_status import run_command_line
from tests.support import normal


@pytest.fixture
def program(tmp_path):
    rk.save(rk.trace(normal(2))(lambda x: -x), tmp_path / "p.json")
    return tmp_path / "p.json"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("", "Commands:"), ("replya", "replay"), ("archive", "Missing command"), ("replay", "reprokit replay --help")],
)
def test_a_usage_error_is_status_2(command, arguments, message):
    assert message in command(*arguments.split(), status=2).stderr


def test_the_version_is_printed(command):
    assert command("--version").stdout == f"reprokit {rk.__version__}\n"


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (SystemExit(1), 2), (SystemExit("no"), 2)])
def test_an_interruption_is_no_verdict(command, program, monkeypatch, error, status):
    def interrupted(*_):
        raise error

    monkeypatch.setattr("reprokit.api.loading.load", interrupted)
    assert command("show", program, status=status).stdout == ""


def test_a_fault_of_ours_is_status_2(program, monkeypatch, capsys):
    monkeypatch.setattr("reprokit.api.loading.load", None)
    monkeypatch.setattr(sys, "argv", ["reprokit", "show", str(program)])
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    assert run_command_line() == 2
    assert re.search(r"(?s)a fault in reprokit.*TypeError", capsys.readouterr().err)


@pytest.mark.parametrize("arguments", ["show p.json", "show missing.json"])
def test_a_closed_pipe_is_status_2(program, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "reprokit", *arguments.split()], cwd=program.parent, stdout=writer, stderr=writer
    )
    os.close(writer)
    assert done.returncode == 2


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("reprokit replay a -b cu", ["cuda", "cuda-emulated"]),
        ("reprokit locate a -b onnx", ["onnxruntime"]),
        ("reprokit replay --precision b", ["bfloat16"]),
        ("reprokit archive ex", ["extract"]),
    ],
)
def test_the_shell_completes_commands_and_backends(command, monkeypatch, typed, offered):
    monkeypatch.setenv("_REPROKIT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", typed)
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
    assert command().stdout.split() == offered
