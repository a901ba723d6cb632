"""Whole `reprokit replay` processes, beside Polygraphy and a script for ONNX Runtime.

    python -m benchmarks.replaying [one] [many] [scale]

A ratio above 1 means that reprokit is faster. Every command must exit with 0, so each verdict is checked.
"""

import random
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import reprokit as rk
from benchmarks.processes import command, peak_mebibytes, replay, scratch_folder, script
from benchmarks.timing import milliseconds, print_header, print_row, side_by_side, timed

OPS, DISTINCT = 12, 500
UNARY = ("Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "Softmax", "Transpose")
WEIGHTED = ("Add", "Sub", "Mul", "MatMul")
ONNX_RUNTIME_SCRIPT = """
import pathlib, numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
for model in sorted(pathlib.Path("models").glob("*.onnx")):
    arrays = np.load(model.with_suffix(".npz"))
    (got,) = onnxruntime.InferenceSession(model, options).run(None, {"x": arrays["x"]})
    assert np.allclose(got, arrays["y"], rtol=1e-4, atol=1e-5)
"""


def small_model(seed):
    """A chain of ops with shapes and weights of its own, and an input for it."""
    chooser, numbers = random.Random(seed), np.random.default_rng(seed)
    shape = [chooser.randint(2, 32), chooser.randint(2, 32)]
    x, nodes, weights = numbers.standard_normal(shape, np.float32), [], []
    names = ["x", *(f"t{step}" for step in range(1, OPS)), "y"]
    for step in range(OPS):
        kind, operands = chooser.choice(UNARY + 2 * WEIGHTED), [names[step]]
        if kind in WEIGHTED:
            size = [shape[1], chooser.randint(2, 32)] if kind == "MatMul" else shape[1:]
            weights.append(numpy_helper.from_array(numbers.standard_normal(size, np.float32) / 4, f"w{step}"))
            operands, shape = [*operands, f"w{step}"], [shape[0], size[-1]]
        shape = shape[::-1] if kind == "Transpose" else shape
        nodes.append(helper.make_node(kind, operands, [names[step + 1]]))
    ends = [[helper.make_tensor_value_info(*end)] for end in (("x", 1, x.shape), ("y", 1, shape))]
    graph = helper.make_graph(nodes, "small", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), x


def record_cases(count):
    for folder in ("models", "bundles"):
        Path(folder).mkdir()
    for seed in range(count):
        model, x = small_model(seed)
        onnx.save(model, f"models/{seed}.onnx")
        recording = rk.record(f"models/{seed}.onnx", {"x": x}, f"bundles/{seed}.repro.zip", backend="reference")
        np.savez(f"models/{seed}.npz", x=x, **recording.bundle.feeds[0].expected[0].outputs)


def repeated_cases(count):
    """A folder of that many bundles: the distinct ones, over and over."""
    folder = Path(f"{count}-bundles")
    folder.mkdir()
    for number in range(count):
        shutil.copy(f"bundles/{number % DISTINCT}.repro.zip", folder / f"{number}.repro.zip")
    return folder


def print_comparison(name, ours, theirs, seconds):
    times = side_by_side([command(*ours), command(*theirs)], seconds, turns=3)
    print_row(name, *map(milliseconds, times), f"{times[1] / times[0]:.2f}")


def one():
    polygraphy = script("polygraphy"), "run", "models/0.onnx", "--onnxrt"
    command(*polygraphy, "--save-inputs", "inputs.json", "--save-outputs", "outputs.json")()
    loading = "--load-inputs", "inputs.json", "--load-outputs", "outputs.json"
    print_header("One bundle", "reprokit ms", "Polygraphy ms", "ratio")
    print_comparison("Warm cache", replay("bundles/0.repro.zip"), (*polygraphy, *loading), 6)


def many():
    shutil.rmtree("cache", ignore_errors=True)
    print_header(f"{DISTINCT} distinct bundles", "reprokit ms", "ONNX Runtime ms", "ratio")
    print_row("Empty cache", milliseconds(timed(command(*replay("bundles")))[0]), "", "")
    print_comparison("Warm cache", replay("bundles"), (sys.executable, "-c", ONNX_RUNTIME_SCRIPT), 12)


def scale():
    command(*replay("bundles"))()
    print_header("Bundles", "jobs", "ms", "ms for each", "peak MiB of a process")
    for count, choices in ((1000, [1]), (5000, [1, 2]), (10_000, [1])):
        folder = repeated_cases(count)
        for jobs in choices:
            seconds, peak = timed(partial(peak_mebibytes, *replay(folder, jobs)))
            print_row(f"{count:,}", jobs, milliseconds(seconds), milliseconds(seconds / count), f"{peak:.0f}")


def main(names):
    parts = [{part.__name__: part for part in (one, many, scale)}[name] for name in names] or [one, many, scale]
    with scratch_folder():
        record_cases(1 if parts == [one] else DISTINCT)
        for part in parts:
            part()


if __name__ == "__main__":
    main(sys.argv[1:])
