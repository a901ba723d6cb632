"""Warm runs on `cpu` beside ONNX Runtime with all its optimisations and the same threads.

    python -m benchmarks.execution [TEXT ...]

A ratio above 1 means that reprokit is faster. Each result is first checked against ONNX Runtime's.
"""

import statistics
import sys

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


def main(texts):
    for title, table in (
        ("Models", workloads.MODELS),
        ("Memory-bound", workloads.MEMORY_BOUND),
        ("Control flow", workloads.CONTROL_FLOW),
    ):
        chosen = {
            name: make for name, make in table.items() if any(text in f"{title} {name}" for text in texts or [""])
        }
        if chosen:
            print_header(
                title, *(f"{n} thread{'s' * (n > 1)}: {column}" for n in THREADS for column in ("ms", "ratio"))
            )
            ratios = []
            for name, make in chosen.items():
                model, feed = make()
                times = [compare(model, feed, threads) for threads in THREADS]
                ratios.append([theirs / ours for ours, theirs in times])
                print_row(
                    name,
                    *(
                        cell
                        for (ours, _), ratio in zip(times, ratios[-1], strict=True)
                        for cell in (milliseconds(ours), f"{ratio:.2f}")
                    ),
                )
            print_row(
                "Geometric mean",
                *(cell for own in zip(*ratios, strict=True) for cell in ("", f"{statistics.geometric_mean(own):.2f}")),
            )


if __name__ == "__main__":
    main(sys.argv[1:])
