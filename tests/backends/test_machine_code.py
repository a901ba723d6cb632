"""Loading compiled code into the process."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest

import reprokit as rk
from reprokit.backends.cpu import compiler, machine_code
from reprokit.backends.cpu.target import current_target
from tests.support import normal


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


def test_a_plan_keeps_its_code_loaded_after_its_engine_is_full(monkeypatch):
    monkeypatch.setattr(machine_code, "_MOST_FUNCTIONS_IN_AN_ENGINE", 0)
    x = np.arange(3, dtype=np.float32)
    runs = [rk.compile(rk.trace(x)(function)) for function in (lambda x: -x, lambda x: x * x)]
    assert [run({"x": x})["out0"][2] for run in runs * 2] == [-2, 4] * 2


FORBIDDING = """
import ctypes, os, sys

PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if sys.platform != "linux" or ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    sys.exit(77)
os.execv(sys.executable, [sys.executable, "-m", "reprokit", *sys.argv[1:]])
"""


def test_where_executable_memory_is_forbidden_the_message_names_a_backend_that_works(tmp_path):
    """The kernel itself forbids it here, as it does for a service with MemoryDenyWriteExecute."""

    def replay(backend, **environment):
        command = [sys.executable, "-c", FORBIDDING, "replay", bundle, "-b", backend]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
        if done.returncode == 77:
            pytest.skip("this needs Linux 6.3")
        return done.returncode, "forbids executable memory" in done.stderr and "-b reference" in done.stderr

    x, bundle = normal(5000), tmp_path / "a.repro.zip"
    rk.record(rk.trace(x)(lambda x: x * x), {"x": x}, bundle)
    assert replay("cpu") == replay("cpu", REPROKIT_CACHE_DIR=str(tmp_path / "empty")) == (2, True)
    assert replay("reference") == (0, False)
