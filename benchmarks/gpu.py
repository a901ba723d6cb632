"""`cuda` beside PyTorch eager, in float32 with TF32 off. A ratio above 1 means that reprokit is faster.

    python -m benchmarks.gpu [WORD...]             needs a GPU; a word keeps the rows whose name has it
    python -m benchmarks.gpu counts [WORD...]      what the emulator counts; needs no GPU
    python -m benchmarks.gpu registers [WORD...]   needs ptxas and no GPU

"Kernels" leaves the inputs and outputs on the GPU, and waits for the last kernel. "With copies" takes and returns host
arrays. MiniLM needs torch, transformers and onnxscript. Its weights are drawn from a seed, which no time depends on.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import reprokit as rk
from benchmarks.timing import milliseconds, print_header, print_row, side_by_side
from benchmarks.workloads import minilm_feed, normal
from reprokit.backends.cuda.backend import CudaBackend
from reprokit.backends.cuda.compiler import ptx_for
from reprokit.backends.cuda.emulator.counting import SECTOR_BYTES, CountingDevice
from reprokit.backends.cuda.schedules import parallel_kernels
from reprokit.plan.executable import Executable
from reprokit.plan.planner import make_plan


def traced(ours, theirs, *shapes):
    def make():
        feed = {name: normal(*shape) for name, shape in zip("xy", shapes, strict=False)}
        return rk.trace(**feed)(ours), feed, lambda: theirs

    return make


def scatter_add(size):
    from onnx import TensorProto, helper

    feed = {
        "x": normal(size, size),
        "i": np.random.default_rng(0).integers(0, size, (size, size)),
        "u": normal(size, size),
    }
    types = [TensorProto.FLOAT, TensorProto.INT64, TensorProto.FLOAT, TensorProto.FLOAT]
    *inputs, output = (helper.make_tensor_value_info(*pair, (size, size)) for pair in zip("xiuy", types, strict=True))
    node = helper.make_node("ScatterElements", list(feed), ["y"], reduction="add")
    model = helper.make_model(helper.make_graph([node], "scatter", inputs, [output]))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(model.SerializeToString())
        return rk.load(Path(folder, "model.onnx")), feed, lambda: lambda x, i, u: x.scatter_add(0, i, u)


def minilm():
    import torch
    from transformers import BertConfig, BertModel

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
            self.bert = BertModel(config, add_pooling_layer=False)

        def forward(self, input_ids, attention_mask, token_type_ids):
            return self.bert(input_ids, attention_mask, token_type_ids).last_hidden_state

    torch.manual_seed(0)
    model, feed = Encoder().eval(), minilm_feed()
    with tempfile.TemporaryDirectory() as folder:
        path, examples = Path(folder, "model.onnx"), tuple(map(torch.from_numpy, feed.values()))
        torch.onnx.export(model, examples, path, input_names=list(feed), external_data=False, verbose=False)
        return rk.load(path), feed, model.cuda


# Each makes a program, a feed, and a function that gives PyTorch's side.
WORK = {
    "row sums of exp(x) - x": traced(lambda x: (np.exp(x) - x).sum(1), lambda x: (x.exp() - x).sum(1), (8191, 1000)),
    "softmax of tanh(2x)": traced(
        lambda x: rk.softmax(np.tanh(x * 2)), lambda x: (x * 2).tanh().softmax(-1), (8191, 768)
    ),
    "matmul, 4096 x 3000 x 4096": traced(lambda x, y: x @ y, lambda x, y: x @ y, (4096, 3000), (3000, 4096)),
    "MiniLM, 128 tokens": minilm,
    "dot product of 4 million": traced(lambda x, y: x @ y, lambda x, y: x @ y, (4_000_000,), (4_000_000,)),
    "x.T @ x, 1 million x 16": traced(lambda x: x.T @ x, lambda x: x.T @ x, (1_000_000, 16)),
    "matrix times vector, 4096 x 4096": traced(lambda x, y: x @ y, lambda x, y: x @ y, (4096, 4096), (4096,)),
    "vector times matrix, 4096 x 4096": traced(lambda x, y: x @ y, lambda x, y: x @ y, (4096,), (4096, 4096)),
    "column sums, 1000 x 512": traced(lambda x: x.sum(0), lambda x: x.sum(0), (1000, 512)),
    "transpose, 3000 x 2000": traced(lambda x: x.T, lambda x: x.T.contiguous(), (3000, 2000)),
    "scatter with addition, 1024 x 1024": lambda: scatter_add(1024),
}


class KeepingRunners(CudaBackend):
    def prepare(self, inputs, outputs):
        self.runner = super().prepare(inputs, outputs)
        return self.runner


def times(program, feed, make_peer):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    peer, backend = make_peer(), KeepingRunners("cuda")
    run = Executable(program, backend)

    def uploaded():
        return {name: torch.from_numpy(array).cuda() for name, array in feed.items()}

    with torch.inference_mode():
        (got,), expected, resident = run(feed).values(), peer(**uploaded()).cpu().numpy(), uploaded()
        np.testing.assert_allclose(got, expected, rtol=1e-2, atol=1e-4 * abs(expected).max())
        assert got.tobytes() == next(iter(rk.run(program, feed, "cpu").values())).tobytes()
        # Both sides use the device's primary context, so one call waits for either.
        return side_by_side(
            [
                lambda: (backend.runner.launch(), torch.cuda.synchronize()),
                lambda: (peer(**resident), torch.cuda.synchronize()),
                lambda: run(feed),
                lambda: peer(**uploaded()).cpu().numpy(),
            ]
        )


def print_times(work):
    print_header("Work", "Kernels, ms", "Ratio", "With copies, ms", "Ratio")
    for name, make in work.items():
        ours, theirs, ours_whole, theirs_whole = times(*make())
        ratios = f"{theirs / ours:.2f}", f"{theirs_whole / ours_whole:.2f}"
        print_row(name, milliseconds(ours), ratios[0], milliseconds(ours_whole), ratios[1])


class Traffic(CountingDevice):
    """Also adds up the bytes that cross to and from the host. Kernels must touch each of those at least once."""

    crossed = 0

    def upload(self, address, array):
        self.crossed += array.nbytes
        super().upload(address, array)

    def download(self, address, array):
        self.crossed += array.nbytes
        super().download(address, array)


def print_counts(work):
    print_header("Work", "Launches", "Blocks", "Warps", "Transactions", "Over the least")
    for name, make in work.items():
        # Only the scatter's addresses depend on computed values.
        (program, feed, _), device = make(), Traffic(runs_all="scatter" in name)
        with contextlib.suppress(rk.ExecutionError):
            Executable(program, CudaBackend("cuda-emulated", device=device))(feed)
        blocks, warps, transactions = map(sum, zip(*device.launches, strict=True))
        cells = (f"{count:,}" for count in (len(device.launches), blocks, warps, transactions))
        print_row(name, *cells, f"{transactions * SECTOR_BYTES / device.crossed:.2f}")


def print_registers(work):
    """For an H100."""
    print_header("Work", "Kernels", "Most registers", "Most bytes spilled")
    for name, make in work.items():
        sources, report = set(), ""

        class Collecting(CudaBackend):
            def prepare(self, inputs, outputs, sources=sources):
                kernels = make_plan(inputs, outputs, self.options).kernels
                sources.update(ptx_for(part) for kernel in kernels for part in parallel_kernels(kernel))
                return rk.backends.own_backend("cpu").prepare(inputs, outputs)

        program, feed, _ = make()
        Executable(program, Collecting("cuda-emulated"))(feed)
        with tempfile.TemporaryDirectory() as folder:
            for ptx in sources:
                # An older ptxas takes the same instructions, and refuses only the version number.
                Path(folder, "k.ptx").write_text(re.sub(r"\.version \S+", ".version 8.0", ptx))
                command = ["ptxas", "-v", "-arch=sm_90", "-fmad=false", "k.ptx"]
                report += subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
        most = (max(map(int, re.findall(rf"(\d+) {what}", report))) for what in ("registers", "bytes spill"))
        print_row(name, len(sources), *most)


def main(*words):
    tables = {"counts": print_counts, "registers": print_registers}
    table, words = (tables[words[0]], words[1:]) if words and words[0] in tables else (print_times, words)
    table({name: make for name, make in WORK.items() if not words or any(word in name for word in words)})


if __name__ == "__main__":
    main(*sys.argv[1:])
