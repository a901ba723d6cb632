"""Running an exported script where nothing but its runtime is installed."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ONNX_RUNTIME = ("numpy", "onnxruntime")
WITH_ONNX = (*ONNX_RUNTIME, "onnx", "google", "ml_dtypes", "typing_extensions")


def bare_environment(folder, packages):
    """A folder to use in place of site-packages."""
    folder.mkdir()
    for package in packages:
        spec = find_spec(package)
        place = Path(next(iter(spec.submodule_search_locations or [spec.origin])))
        (folder / place.name).symlink_to(place)
    return folder


def run_script(folder, packages, **variables):
    environment = os.environ | {"PYTHONPATH": str(packages)} | variables
    done = subprocess.run(
        [sys.executable, "-S", "-B", "repro.py"],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    done.text = done.stdout + done.stderr
    return done
