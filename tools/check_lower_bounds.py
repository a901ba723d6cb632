"""Installs the oldest release that `pyproject.toml` admits of each library, and runs the tests with those.

    python -m tools.check_lower_bounds FOLDER [--extras onnx,cuda,cluster] [-- PYTEST ARGUMENTS]

The environment is kept in FOLDER. This needs a package index.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tools.commands import ROOT, run, scripts_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--extras", default="onnx,cuda,cluster")
    parser.add_argument("tests", nargs="*", metavar="PYTEST ARGUMENTS")
    options = parser.parse_args()
    folder = options.folder.resolve()
    python = scripts_of(folder) / "python"
    if not python.parent.exists():
        run(sys.executable, "-m", "venv", folder, folder=ROOT)
    run(python, "-m", "pip", "install", "uv", folder=ROOT)
    # Only uv can resolve to the lowest releases. One with no wheel for this Python is one that no user has.
    extras = [f"--extra={extra}" for extra in options.extras.split(",")]
    resolve = ("compile", "pyproject.toml", *extras, "--resolution=lowest-direct", "--only-binary=:all:", "--quiet")
    oldest = run(python, "-m", "uv", "pip", *resolve, "--no-annotate", "--no-header", folder=ROOT).split()
    run(python, "-m", "uv", "pip", "install", "--editable", ".[dev]", *oldest, folder=ROOT)
    print("Installed", ", ".join(oldest), flush=True)
    environment = os.environ | {"REPROKIT_CACHE_DIR": str(folder / "cache")}
    sys.exit(subprocess.run([python, "-m", "pytest", "--quiet", *options.tests], cwd=ROOT, env=environment).returncode)


if __name__ == "__main__":
    main()
