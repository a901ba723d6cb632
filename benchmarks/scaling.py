"""Whether each command's time grows with its work: for many ops, many inputs and outputs, and a large archive.

    python -m benchmarks.scaling [ops | values | entries ...]

The figures are CPU time, with that of workers, and with kernels already compiled.
"""

import contextlib
import os
import sys
import tempfile
import time

import numpy as np
import onnx

import reprokit as rk
from benchmarks import workloads
from benchmarks.timing import milliseconds, print_header, print_row


def processor_seconds():
    return time.process_time() + os.times().children_user + os.times().children_system


def measured(steps):
    found = {}
    for name, step in steps.items():
        start = processor_seconds()
        step()
        found[name] = processor_seconds() - start
    return found


def with_many_ops(count):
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
    return measured(steps)


def with_many_values(count):
    graph = workloads.Graph()
    model, feed = graph.finish(*(graph.Relu(graph.input(workloads.normal(4))) for _ in range(count)))
    onnx.save(model, "model.onnx")
    program = rk.load("model.onnx")
    steps = {
        "import ONNX": lambda: rk.load("model.onnx"),
        "record": lambda: rk.record(program, feed, "a.repro.zip"),
        "replay": lambda: rk.replay("a.repro.zip", "cpu"),
        "replay on ONNX Runtime": lambda: rk.replay("a.repro.zip", "onnxruntime", threads=1),
    }
    return measured(steps)


def with_many_entries(count):
    program, folder = rk.trace(np.float32([0]))(lambda x: x + 1), f"entries-{count}"
    bundles = [rk.record(program, {"x": np.float32([number])}).bundle for number in range(count)]
    archive = rk.Archive(folder, create=True)
    steps = {
        "archive add": lambda: [archive.add(bundle, "a") for bundle in bundles],
        "archive list": lambda: list(archive.entries()),
        "archive verify": lambda: list(archive.faults()),
        "replay": lambda: rk.replay(folder, "cpu"),
    }
    return measured(steps)


TABLES = {"ops": (with_many_ops, 10_000), "values": (with_many_values, 10_000), "entries": (with_many_entries, 5000)}


if __name__ == "__main__":
    for unit in sys.argv[1:] or TABLES:
        times, most = TABLES[unit]
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            _, small, large = map(times, (most // 50, most // 10, most))
        print_header("Work", f"{most // 10:,} {unit}: ms", f"{most:,} {unit}: ms", "growth")
        for name in small:
            print_row(name, milliseconds(small[name]), milliseconds(large[name]), f"{large[name] / small[name]:.1f}")
