"""Warm runs on `cpu` beside ONNX Runtime with all its optimisations and the same threads.

    python -m benchmarks.execution [--seed N] [TEXT ...]

The seed draws shapes. With a TEXT, only the rows that have it in their name or their table's are run.
A ratio above 1 means that reprokit is faster. Each result is first checked against ONNX Runtime's.
"""

import argparse
import statistics

import numpy as np
import onnxruntime

import reprokit as rk
from benchmarks import workloads
from benchmarks.timing import milliseconds, print_header, print_row, side_by_side
from reprokit.dialects.onnx.reader import from_model

THREADS = (1, 2)


def compare(model, feed, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    run = rk.compile(from_model(model), threads=threads)
    for ours, theirs in zip(run(feed).values(), session.run(None, feed), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-2, atol=1e-4 * np.abs(theirs).max())
    return side_by_side([lambda: run(feed), lambda: session.run(None, feed)])


def print_table(title, table):
    print_header(title, *(f"{n} thread{'s' * (n > 1)}: {column}" for n in THREADS for column in ("ms", "ratio")))
    ratios = {threads: [] for threads in THREADS}
    for name, make in table.items():
        (model, feed), cells = make(), []
        for threads in THREADS:
            ours, theirs = compare(model, feed, threads)
            ratios[threads].append(theirs / ours)
            cells += milliseconds(ours), f"{theirs / ours:.2f}"
        print_row(name, *cells)
    for name, measure in (("Geometric mean", statistics.geometric_mean), ("Least", min)):
        print_row(name, *(cell for own in ratios.values() for cell in ("", f"{measure(own):.2f}")))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("texts", nargs="*", default=[""])
    arguments = parser.parse_args()
    for title, table in {
        "Models": workloads.MODELS,
        "Memory-bound": workloads.MEMORY_BOUND,
        f"Drawn shapes, seed {arguments.seed}": workloads.drawn_memory_bound(arguments.seed),
        "Control flow": workloads.CONTROL_FLOW,
    }.items():
        chosen = {name: make for name, make in table.items() if any(t in f"{title} {name}" for t in arguments.texts)}
        if chosen:
            print_table(title, chosen)


if __name__ == "__main__":
    main()
