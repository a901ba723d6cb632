"""Running commands for the scripts that install reprokit somewhere else and try it there."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command: str | Path, folder: Path, status: int = 0, **variables: str) -> str:
    """What it printed. Any other exit status ends the script."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"REPROKIT_CACHE_DIR": str(folder / "cache"), **variables}
    done = subprocess.run(command, cwd=folder, env=environment, input="", capture_output=True, errors="replace")
    if done.returncode != status:
        sys.exit(f"{shlex.join(map(str, command))} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def scripts_of(environment: Path) -> Path:
    return environment / ("Scripts" if sys.platform == "win32" else "bin")
