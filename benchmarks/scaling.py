"""Whether each command's time grows with its work: a model of 1,000 ops beside one of 10,000.

    python -m benchmarks.scaling

The figures are CPU time, with that of workers, and with kernels already compiled.
"""

import contextlib
import os
import tempfile
import time

import onnx

import reprokit as rk
from benchmarks import workloads
from benchmarks.timing import milliseconds, print_header, print_row


def processor_seconds():
    return time.process_time() + os.times().children_user + os.times().children_system


def times(count):
    model, feed = workloads.tiny_ops(count)
    onnx.save(model, "model.onnx")
    program = rk.load("model.onnx")
    changed = program.replace(program.ops[-1], program.ops[-1]._replace(kind="onnx.Cos"))
    steps = {
        "import ONNX": lambda: rk.load("model.onnx"),
        "export ONNX": lambda: rk.save(program, "back.onnx"),
        "write Python": lambda: rk.save(program, "code.py"),
        "read Python": lambda: rk.load("code.py"),
        "show": lambda: rk.to_text(program),
        "diff": lambda: rk.first_mismatch(program, changed),
        "record": lambda: rk.record(program, feed, "a.repro.zip"),
        "replay": lambda: rk.replay("a.repro.zip", "cpu"),
        "locate": lambda: rk.locate("a.repro.zip", "onnxruntime", always_measure=True, threads=1),
        "archive add": lambda: rk.Archive(f"archive-{count}", create=True).add(rk.read_bundle("a.repro.zip"), "a"),
    }
    found = {}
    for name, step in steps.items():
        start = processor_seconds()
        step()
        found[name] = processor_seconds() - start
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _, small, large = map(times, (200, 1000, 10_000))
    print_header("Work", "1,000 ops: ms", "10,000 ops: ms", "growth")
    for name in small:
        print_row(name, milliseconds(small[name]), milliseconds(large[name]), f"{large[name] / small[name]:.1f}")
