"""`cuda` beside PyTorch eager, in float32 with TF32 off. Both sides take and return host arrays.

    python -m benchmarks.gpu [DEVICE]     needs torch and transformers; DEVICE is cuda, or cpu to try the script
    python -m benchmarks.gpu registers    needs ptxas and no GPU

A ratio above 1 means that reprokit is faster.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import reprokit as rk
from benchmarks import workloads
from benchmarks.timing import milliseconds, print_header, print_row, side_by_side
from benchmarks.workloads import normal


def traced(ours, theirs, *shapes):
    feed = {name: normal(*shape) for name, shape in zip("xy", shapes, strict=False)}
    return lambda device: (rk.trace(**feed)(ours), feed, theirs)


def minilm(device):
    def load():
        from transformers import AutoModel

        model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").to(device)
        return lambda **feed: model(**feed).last_hidden_state

    return rk.load(workloads.minilm_path()), workloads.minilm_feed(), device and load()


WORK = {
    "row sums of exp(x) - x": traced(lambda x: (np.exp(x) - x).sum(1), lambda x: (x.exp() - x).sum(1), (8191, 1000)),
    "softmax of tanh(2x)": traced(
        lambda x: rk.softmax(np.tanh(x * 2)), lambda x: (x * 2).tanh().softmax(-1), (8191, 768)
    ),
    "matmul, 4096 x 3000 x 4096": traced(lambda x, y: x @ y, lambda x, y: x @ y, (4096, 3000), (3000, 4096)),
    "MiniLM, 128 tokens": minilm,
}


def compare(device, program, feed, peer):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False

    @torch.inference_mode()
    def theirs():
        return peer(**{name: torch.from_numpy(array).to(device) for name, array in feed.items()}).cpu().numpy()

    run, expected = rk.compile(program, device), theirs()
    np.testing.assert_allclose(next(iter(run(feed).values())), expected, rtol=1e-2, atol=1e-4 * abs(expected).max())
    return side_by_side([lambda: run(feed), theirs])


def registers(program, feed):
    """The number of kernels, the most registers that one uses, and the most bytes that one spills, for an H100."""
    from reprokit.backends.cuda.backend import CudaBackend
    from reprokit.backends.cuda.compiler import ptx_for
    from reprokit.plan.executable import Executable
    from reprokit.plan.planner import make_plan

    kernels = set()

    class Collecting(CudaBackend):
        def prepare(self, inputs, outputs):
            kernels.update(map(ptx_for, make_plan(inputs, outputs, self.options).kernels))
            return rk.backends.own_backend("cpu").prepare(inputs, outputs)

    Executable(program, Collecting("cuda-emulated"))(feed)
    with tempfile.TemporaryDirectory() as folder:
        report = ""
        for ptx in kernels:
            # An older ptxas takes the same instructions, and refuses only the version number.
            Path(folder, "k.ptx").write_text(re.sub(r"\.version \S+", ".version 8.0", ptx))
            command = ["ptxas", "-v", "-arch=sm_90", "-fmad=false", "k.ptx"]
            report += subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
    return len(kernels), *(max(map(int, re.findall(rf"(\d+) {what}", report))) for what in ("registers", "bytes spill"))


def main(device="cuda"):
    if device == "registers":
        print_header("Work", "Kernels", "Most registers", "Most bytes spilled")
        for name, make in WORK.items():
            print_row(name, *registers(*make(None)[:2]))
        return
    print_header("Work", "ms", "ratio")
    for name, make in WORK.items():
        ours, theirs = compare(device, *make(device))
        print_row(name, milliseconds(ours), f"{theirs / ours:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
