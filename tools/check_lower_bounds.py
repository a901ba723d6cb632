"""Installs the oldest release that `pyproject.toml` admits of each library, and runs the tests with those.

    python -m tools.check_lower_bounds FOLDER [--extras onnx,cuda,cluster] [-- PYTEST ARGUMENTS]

The environment is kept in FOLDER. This needs a package index.
"""

import argparse
import os
import subprocess
import sys
import tomllib
from pathlib import Path

from tools.commands import ROOT, run, scripts_of


def oldest_releases(extras: list[str]) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *(line for e in extras for line in project["optional-dependencies"][e])]
    return [requirement.replace(">=", "==", 1) for requirement in requirements]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--extras", default="onnx,cuda,cluster")
    parser.add_argument("tests", nargs="*", metavar="PYTEST ARGUMENTS")
    options = parser.parse_args()
    folder, oldest = options.folder.resolve(), oldest_releases(options.extras.split(","))
    python = scripts_of(folder) / "python"
    if not python.parent.exists():
        run(sys.executable, "-m", "venv", folder, folder=ROOT)
    # A release with no wheel for this Python would need a compiler, so a bound that names one is not true.
    install = ("install", "--only-binary", ":all:", "--editable", f".[{options.extras},dev]")
    run(python, "-m", "pip", *install, *oldest, folder=ROOT)
    print("Installed", ", ".join(oldest), flush=True)
    environment = os.environ | {"REPROKIT_CACHE_DIR": str(folder / "cache")}
    sys.exit(subprocess.run([python, "-m", "pytest", "--quiet", *options.tests], cwd=ROOT, env=environment).returncode)


if __name__ == "__main__":
    main()
