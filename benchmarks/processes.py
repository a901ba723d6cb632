"""Whole processes, in a scratch folder with a cache of its own."""

import compileall
import contextlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import reprokit

# A process starts with its parent's peak as its own, so a small one stands between us and what is measured.
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:]).returncode
print("", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)
"""


def script(name):
    return Path(sysconfig.get_path("scripts")) / name


def command(*words):
    return lambda: subprocess.run(list(map(str, words)), check=True, capture_output=True)


def replay(path, jobs=1):
    return script("reprokit"), "replay", path, "-b", "cpu", "-j", jobs


def with_peak_memory(*words):
    """The finished command, and the most resident memory that any one of its processes had, in MiB."""
    done = subprocess.run([sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *map(str, words)], capture_output=True)
    return done, int(done.stderr.split()[-1]) / (2**20 if sys.platform == "darwin" else 2**10)


def peak_mebibytes(*words):
    done, peak = with_peak_memory(*words)
    done.check_returncode()
    return peak


@contextlib.contextmanager
def scratch_folder():
    # As pip does when it installs. A clone with PYTHONDONTWRITEBYTECODE set would be compiled in every process.
    compileall.compile_dir(Path(reprokit.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["REPROKIT_CACHE_DIR"] = str(Path(folder) / "cache")
        yield
