"""`reprokit reduce` beside `polygraphy debug reduce`, on a 300-op model whose runtime gets one op wrong.

    python -m benchmarks.reducing

Both run as commands, from start to exit, and reprokit starts with an empty kernel cache. Polygraphy can only call a
check command, so reprokit is timed with that same command too. It needs polygraphy and onnx-graphsurgeon.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import reprokit as rk
from benchmarks.timing import print_header, print_row, timed
from benchmarks.workloads import Graph, normal

BLOCKS, WIDTH = 30, 128
FAULTY_BLOCKS = (4, 17, 28)
RUNTIME = Path(__file__).with_name("faulty_runtime.py")


def write_case(folder, faulty_block):
    graph = Graph()
    x = graph.input(normal(8, WIDTH))
    for block in range(BLOCKS):
        hidden = graph.LayerNormalization(x, 1 + normal(WIDTH, scale=0.1), normal(WIDTH, scale=0.1))
        hidden = graph.Add(graph.MatMul(hidden, normal(WIDTH, WIDTH, scale=0.12)), normal(WIDTH))
        hidden = graph.Mul(hidden, graph.Sigmoid(hidden))
        hidden = graph.Cos(hidden) if block == faulty_block else graph.Tanh(hidden)
        hidden = graph.Add(graph.MatMul(hidden, normal(WIDTH, WIDTH, scale=0.12)), normal(WIDTH))
        x = graph.Add(x, graph.Mul(hidden, 0.5))
    model, feed = graph.finish(x)
    onnx.save(model, folder / "model.onnx")
    rk.record(folder / "model.onnx", feed, folder / "case.repro.zip")


def measure(folder, *command):
    """The seconds that a command takes, and how often it ran the faulty runtime."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch) / "checks"
        environment = os.environ | {"REPROKIT_CACHE_DIR": str(Path(scratch) / "cache"), "CHECK_LOG": str(log)}
        seconds, done = timed(lambda: subprocess.run(command, cwd=folder, env=environment, capture_output=True))
        if done.returncode:
            sys.exit((done.stdout + done.stderr).decode())
        return seconds, len(log.read_text())


def with_polygraphy(folder):
    tool = Path(sys.executable).with_name("polygraphy")
    check = [sys.executable, RUNTIME, "polygraphy_debug.onnx"]
    seconds, checks = measure(folder, tool, "debug", "reduce", "model.onnx", "-o", "small.onnx", "--check", *check)
    return seconds, checks, rk.load(folder / "small.onnx")


def with_reprokit(folder, *judge):
    command = [sys.executable, "-m", "reprokit", "reduce", "case.repro.zip", "-o", "small.repro.zip", *judge]
    return *measure(folder, *command), rk.load(folder / "small.repro.zip")


def main():
    check = f"{shlex.join([sys.executable, str(RUNTIME)])} {{}}/model.onnx"
    print_header("Faulty block", "Reducer", "Ops left", "Input elements", "Checks", "Seconds", "Times less")
    for faulty_block in FAULTY_BLOCKS:
        with tempfile.TemporaryDirectory() as name:
            write_case(folder := Path(name), faulty_block)
            results = {
                "polygraphy debug reduce": with_polygraphy(folder),
                "reprokit reduce -b": with_reprokit(folder, "-b", f"{RUNTIME}:run"),
                "reprokit reduce --check": with_reprokit(folder, "--check", check),
            }
        baseline = results["polygraphy debug reduce"][0]
        for reducer, (seconds, checks, program) in results.items():
            ops = [op.kind for op in program.ops if op.kind != "core.constant"]
            assert "onnx.Cos" in ops, f"{reducer} lost the fault"
            elements = sum(int(np.prod(declared.shape)) for declared in program.inputs.values())
            print_row(faulty_block, reducer, len(ops), elements, checks, f"{seconds:.2f}", f"{baseline / seconds:.1f}")


if __name__ == "__main__":
    main()
