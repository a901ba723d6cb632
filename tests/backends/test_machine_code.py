"""Loading compiled code into the process."""

import ctypes

import numpy as np
import pytest

import reprokit as rk
from reprokit.backends.cpu import compiler, machine_code
from reprokit.backends.cpu.target import current_target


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
