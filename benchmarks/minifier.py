"""`reprokit reduce -b inductor` beside PyTorch's minifier with `--no-isolate`, on a model with one wrong ReLU.

    python -m benchmarks.minifier

Each tool first captures the failure, which is not timed, and then reduces it as a command, from start to exit. Each
starts its capture with an empty Inductor cache of its own, and reprokit's kernel cache starts empty too.
"""

import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import reprokit as rk
from benchmarks.timing import print_header, print_row, timed

PLANT = Path(__file__).with_name("planted_relu.py")
MODEL = """
import runpy, torch

runpy.run_path({plant!r})

class Block(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.norm, self.activation = torch.nn.LayerNorm(64), activation
        self.first, self.second = torch.nn.Linear(64, 128), torch.nn.Linear(128, 64)

    def forward(self, x):
        hidden = self.first(self.norm(x))
        return x + 0.5 * self.second(self.activation(hidden * torch.sigmoid(hidden)))

torch.manual_seed(0)
model = torch.nn.Sequential(*(Block(torch.relu if number == 4 else torch.tanh) for number in range(7)))
model, x = model.requires_grad_(False), torch.randn(8, 64)
""".format(plant=str(PLANT))  # noqa: UP032


def run(folder, *arguments, **variables):
    """The seconds that Python takes with these arguments, and the CPU seconds."""
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "REPROKIT_CACHE_DIR": str(folder / "reprokit")}
    command, environment = [sys.executable, *arguments], os.environ | caches | variables
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    seconds, done = timed(lambda: subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True))
    return seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, done.stdout + done.stderr


def with_minifier(folder):
    run(folder, "-c", MODEL + "torch.compile(model)(x)", TORCHDYNAMO_REPRO_AFTER="aot", TORCHDYNAMO_REPRO_LEVEL="4")
    (launcher,) = folder.rglob("minifier_launcher.py")
    seconds, _, output = run(folder, launcher, "minify", "--no-isolate")
    assert (folder / "repro.py").exists(), output
    source = (folder / "repro.py").read_text()
    ops = re.findall(r"= torch\.ops\.(\w+\.\w+\.\w+)", source)
    shapes = re.findall(r"reader\.tensor\(\w+, (\(.*?\))", source)
    return ops, " ".join(shapes), seconds


def with_reprokit(folder):
    run(folder, "-c", MODEL + "import reprokit; reprokit.record(model, x, 'case.repro.zip', backend='inductor')")
    arguments = ["reduce", "case.repro.zip", "-b", "inductor", "--import", PLANT, "-o", "small.repro.zip"]
    seconds, _, output = run(folder, "-m", "reprokit", *arguments)
    assert (folder / "small.repro.zip").exists(), output
    program = rk.load(folder / "small.repro.zip")
    return list(program.op_counts().elements()), " ".join(str(own.shape) for own in program.inputs.values()), seconds


def main():
    results = {}
    for name, reducer in (("PyTorch's minifier", with_minifier), ("reprokit reduce", with_reprokit)):
        with tempfile.TemporaryDirectory() as folder:
            results[name] = reducer(Path(folder))
    print_header("Reducer", "Ops left", "Input shapes", "Seconds", "Times less")
    for name, (ops, shapes, seconds) in results.items():
        assert "aten.relu.default" in ops, f"{name} lost the fault"
        print_row(name, len(ops), shapes, f"{seconds:.1f}", f"{results["PyTorch's minifier"][2] / seconds:.1f}")


if __name__ == "__main__":
    main()
