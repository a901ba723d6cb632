"""Replaying a large model: the time with an empty and a warm cache, and peak memory beside ONNX Runtime's.

    python -m benchmarks.memory

The peer is a process that loads the same model and runs it once. It needs 8 GB of memory and 5 GB of disk.
"""

import shutil
import sys

import numpy as np
import onnx

from benchmarks import workloads
from benchmarks.processes import command, peak_mebibytes, replay, scratch_folder, script
from benchmarks.timing import milliseconds, print_header, print_row, timed

ONNX_RUNTIME_SCRIPT = """
import numpy, onnxruntime
onnxruntime.InferenceSession("model.onnx").run(None, dict(numpy.load("inputs.npz")))
"""


def save_minilm():
    shutil.copy(workloads.minilm_path(), "model.onnx")
    return workloads.minilm_feed()


def save_decoder():
    model, feed = workloads.decoder(100, 0, layers=17, width=1600, heads=25)
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.bin")
    return feed


if __name__ == "__main__":
    print_header("Model", "empty cache: ms", "warm: ms", "empty cache: MiB", "warm: MiB", "ONNX Runtime: MiB")
    for name, save in (("MiniLM, 128 tokens", save_minilm), ("2 GB decoder, prompt of 100", save_decoder)):
        with scratch_folder():
            np.savez("inputs.npz", **save())
            command(script("reprokit"), "record", "model.onnx", "--inputs", "inputs.npz", "-o", "a.repro.zip")()
            shutil.rmtree("cache")
            (cold, cold_peak), (warm, warm_peak) = (
                timed(lambda: peak_mebibytes(*replay("a.repro.zip"))) for _ in range(2)
            )
            peaks = cold_peak, warm_peak, peak_mebibytes(sys.executable, "-c", ONNX_RUNTIME_SCRIPT)
            print_row(name, milliseconds(cold), milliseconds(warm), *(f"{peak:,.0f}" for peak in peaks))
