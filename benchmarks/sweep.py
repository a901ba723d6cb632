"""Warm runs of every family of ops on `cpu`, beside ONNX Runtime with all its optimisations and OpenVINO.

    python -m benchmarks.sweep [--seed N] [--threads N] [--models FOLDER] [--cpu-time] [--no-openvino] [TEXT ...]

The seed draws shapes and dtypes. With a TEXT, only the rows that have it in their name are run. With a FOLDER of
`tools.make_real_models`, its models are the rows. `--cpu-time` is for one thread on a busy machine: it gives the least
processor time of a call, not the median time.

A ratio above 1 means that reprokit is faster. Each result is first checked against ONNX Runtime's. OpenVINO has no
figure where it refuses a model or gives another result.
"""

import argparse
import contextlib
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import reprokit as rk
from benchmarks import sweep_cases
from benchmarks.timing import least_processor_times, milliseconds, print_header, print_row, side_by_side
from reprokit.runtimes.adapters import open_vino


def assert_close(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        is_quantized = other.dtype == np.uint8
        slack = 1e-4 * np.abs(other).max(initial=0) if other.dtype.kind == "f" else is_quantized
        np.testing.assert_allclose(own.astype(float), other, rtol=2e-2 * (other.dtype.kind == "f"), atol=slack)


def runners(path, feed, options):
    """Ours, ONNX Runtime's, and OpenVINO's if it has one."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    found = [partial(rk.compile(rk.load(path), threads=options.threads), feed), partial(session.run, None, feed)]
    # Rounding moves the outputs of a whole model by more than a fixed tolerance. `benchmarks.verdicts` judges those.
    check = (lambda *_: None) if options.models else assert_close
    check(found[0]().values(), wanted := found[1]())
    if options.openvino:
        core = open_vino._runtime().Core()
        hints = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_NUM_THREADS": options.threads}
        with contextlib.suppress(RuntimeError, AssertionError):
            request = core.compile_model(path, "CPU", hints).create_infer_request()
            run = partial(request.infer, feed, share_inputs=True, share_outputs=True)
            check(run().to_tuple(), wanted)
            found.append(run)
    return found


def drawn_rows(seed, is_chosen, folder):
    for family in sweep_cases.FAMILIES:
        for size in sweep_cases.SIZES:
            if is_chosen(name := f"{family}, {size}"):
                model, feed = sweep_cases.drawn_case(seed, family, size)
                onnx.save(model, path := folder / "model.onnx")
                yield name, path, feed


def model_rows(is_chosen, folder):
    for path in sorted(folder.glob("*/model.onnx")):
        if is_chosen(path.parent.name):
            yield path.parent.name, path, dict(np.load(path.with_name("inputs.npz")))


def print_table(rows, options):
    print_header("Work", "First input", "ms", "Against ONNX Runtime", "Against the faster peer")
    measure = least_processor_times if options.cpu_time else side_by_side
    ratios = []
    for name, path, feed in rows:
        ours, *peers = measure(runners(path, feed, options), seconds=3 if options.models else 0.15, turns=3)
        ratios.append((peers[0] / ours, min(peers) / ours))
        first = next(iter(feed.values()))
        cells = (f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.1g}" for ratio in ratios[-1])
        print_row(name, f"{first.dtype}{list(first.shape)}", milliseconds(ours), *cells)
    for name, summary in (("Geometric mean", statistics.geometric_mean), ("Least", min)):
        print_row(name, "", "", *(f"{summary(column):.2f}" for column in zip(*ratios, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--models", type=Path)
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--no-openvino", dest="openvino", action="store_false")
    parser.add_argument("texts", nargs="*", default=[""])
    options = parser.parse_args()

    def is_chosen(name):
        return any(text in name for text in options.texts)

    with tempfile.TemporaryDirectory() as folder:
        drawn = drawn_rows(options.seed, is_chosen, Path(folder))
        print_table(model_rows(is_chosen, options.models) if options.models else drawn, options)


if __name__ == "__main__":
    main()
