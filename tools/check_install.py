"""Installs the last commit as a user would, with no extras, and uses it outside the checkout.

    python -m tools.check_install [PYTHON...]

Each Python, or else the one that runs this, gets it from a wheel and from a git URL. This needs git and a package
index.
"""

import argparse
import re
import shlex
import sys
import tempfile
from pathlib import Path

from tools.commands import ROOT, run, scripts_of

BERT = ROOT / "fixtures" / "onnx" / "bert"

USE = """
from importlib.resources import files
from importlib.util import find_spec

import numpy as np
import reprokit as rk

assert "site-packages" in rk.__file__ and not find_spec("onnx")
for name in ("py.typed", *(f"schemas/{kind}.schema.json" for kind in ("document", "manifest", "report"))):
    assert files("reprokit").joinpath(name).is_file(), name
x = np.linspace(-3, 3, 12, dtype=np.float32).reshape(3, 4)
rk.record(rk.trace(x)(lambda x: rk.softmax(x @ x.T)), {"x": x}, "traced.repro.zip")
"""


def check(interpreter: str, source: str | Path, bundle: Path, folder: Path) -> None:
    run(interpreter, "-m", "venv", "environment", folder=folder)
    scripts = scripts_of(folder / "environment")
    python, reprokit = scripts / "python", scripts / "reprokit"
    run(python, "-m", "pip", "install", "--no-compile", source, folder=folder)
    run(python, "-c", USE, folder=folder)
    run(reprokit, "replay", "traced.repro.zip", bundle, "--html", "report.html", folder=folder)
    run(reprokit, "convert", ROOT / "fixtures" / "paddle" / "mlp" / "model.json", "mlp.py", folder=folder)
    run(reprokit, "doctor", folder=folder)
    run(reprokit, "doctor", "--check", folder=folder)
    # Not even root can write below a file.
    unwritable = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(bundle / "home"))
    run(reprokit, "replay", "traced.repro.zip", folder=folder, status=0, REPROKIT_CACHE_DIR="", **unwritable)

    with_extra = (reprokit, "replay", bundle, "-b", "onnxruntime")
    (remedy,) = re.findall("Install it with: (.*)", run(*with_extra, folder=folder, status=2))
    run(*shlex.split(remedy.replace("\\", "/")), folder=folder)
    run(*with_extra, folder=folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pythons", nargs="*", default=[sys.executable], metavar="PYTHON")
    pythons = parser.parse_args().pythons
    with tempfile.TemporaryDirectory() as name:
        scratch, url = Path(name), f"git+{ROOT.as_uri()}"
        bundle = scratch / "bert.repro.zip"
        record = ("record", BERT / "model.onnx", "--inputs", BERT / "inputs.npz", "-o", bundle)
        run(sys.executable, "-m", "reprokit", *record, folder=scratch, PYTHONPATH=str(ROOT))
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", url, folder=scratch)
        (wheel,) = scratch.glob("*.whl")
        for python in pythons:
            for kind, source in (("a wheel", wheel), ("a git URL", url)):
                with tempfile.TemporaryDirectory() as folder:
                    check(python, source, bundle, Path(folder))
                print(f"{run(python, '--version', folder=scratch).strip()}, from {kind}: it works", flush=True)


if __name__ == "__main__":
    main()
