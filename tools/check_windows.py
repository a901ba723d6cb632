"""Runs reprokit on Windows CPython under Wine, and holds it to the bits of the Linux that runs this script.

    python -m tools.check_windows FOLDER

This needs Wine, GNU ld, micromamba, and conda-forge and a package index to download from. The Windows environment is
kept in FOLDER, so a second run skips the set-up.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from subprocess import DEVNULL

from tools.commands import ROOT, run

PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
MODELS = ROOT / "fixtures" / "onnx"
GPT2, WRONG = "linux/gpt2.repro.zip", ("-b", "mine:wrong")
RUNTIMES = """
import os
import time

import onnxruntime

def wrong(model, inputs):
    for node in model.graph.node:
        if node.op_type == "Tanh":
            node.op_type = "Sin"
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)

def crashing(model, inputs):
    os.abort()

def hanging(model, inputs):
    time.sleep(1000)
"""
HAS_NO_TANH = "import sys, pathlib; sys.exit(b'Tanh' in pathlib.Path(sys.argv[1], 'model.onnx').read_bytes())"
# Rust's standard library takes random numbers from this function, which Wine 8 lacks.
FORWARDER = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


class Windows:
    def __init__(self, home: Path) -> None:
        self.home, self.base = home, home / "python"
        self.python = home / "venv" / "Scripts" / "python.exe"
        self.variables = {
            "WINEPREFIX": str(home / "wine"),
            "WINEDEBUG": "-all",
            # Microsoft's own C runtime. No debugger, which would wait after a crash, and no WMI, whose emulation
            # crashes Python's `platform`. No installers of Mono and Gecko.
            "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe,wbemprox,mscoree,mshtml=",
            "WINEPATH": f"{windows_path(self.base)};{windows_path(self.base / 'Library' / 'bin')}",
        }

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Wine's services would otherwise start with each command, and keep its pipes open after it has ended."""
        quietly = partial(subprocess.run, env=os.environ | self.variables, stdout=DEVNULL, stderr=DEVNULL)
        Path(self.variables["WINEPREFIX"]).mkdir(parents=True, exist_ok=True)
        quietly(["wineserver", "--persistent"])
        try:
            quietly(["wine", "winecfg", "-v", "win10"])
            yield
        finally:
            quietly(["wineserver", "--kill"])

    def run(self, *command: str | Path, folder: Path, status: int = 0, **variables: str) -> str:
        arguments = [windows_path(word) if isinstance(word, Path) else word for word in command]
        cache = {"REPROKIT_CACHE_DIR": windows_path(self.home / "cache")}
        return run("wine", *arguments, folder=folder, status=status, **self.variables | cache | variables)

    def install(self) -> None:
        home, wheels = self.home, self.home / "wheels"
        create = ("create", "--yes", "--prefix", self.base, "--channel", "conda-forge", "--platform", "win-64")
        run("micromamba", *create, f"python={PYTHON_VERSION}", folder=home)
        # Wine 8 has no CopyFile2 either. Where `shutil` does not find it, it copies in the ordinary way.
        module = self.base / "Lib" / "shutil.py"
        source = module.read_bytes()
        module.unlink()
        module.write_bytes(source.replace(b'hasattr(_winapi, "CopyFile2")', b"False"))
        (home / "forwarder.def").write_text(FORWARDER)
        library = self.base / "bcryptprimitives.dll"
        run("ld", "-m", "i386pep", "--shared", "--entry=0", "-o", library, "forwarder.def", folder=home)
        # pip reads markers as they hold on Linux, so it must be told of colorama.
        download = ("download", "--platform", "win_amd64", "--only-binary", ":all:", "--dest", wheels)
        run(sys.executable, "-m", "pip", *download, f"{ROOT}[onnx]", "setuptools", "colorama", folder=home)
        # The two commands of the README, but with no index.
        self.run(self.base / "python.exe", "-m", "venv", "venv", folder=home)
        local = ("--no-index", "--find-links", wheels, "--no-compile")
        self.run(self.python, "-m", "pip", "install", *local, "--editable", f"{windows_path(ROOT)}[onnx]", folder=home)


def require(holds: bool, claim: str) -> None:
    if not holds:
        raise AssertionError(f"This does not hold: {claim}")
    print(claim, flush=True)


class Checks:
    def __init__(self, wine: Windows, folder: Path) -> None:
        self.wine, self.folder = wine, folder
        (folder / "mine.py").write_text(RUNTIMES)
        self.record(self.linux)

    def linux(self, *arguments: str | Path, status: int = 0) -> str:
        command = (sys.executable, "-m", "reprokit", *arguments)
        return run(*command, folder=self.folder, status=status, PYTHONPATH=str(ROOT))

    def windows(self, *arguments: str | Path, status: int = 0, **variables: str) -> str:
        command = (self.wine.python.with_name("reprokit.exe"), *arguments)
        return self.wine.run(*command, folder=self.folder, status=status, **variables)

    def on_both(self, *arguments: str | Path, status: int = 0) -> list[dict]:
        printed = [system(*arguments, "--json", status=status) for system in (self.linux, self.windows)]
        return [json.JSONDecoder().raw_decode(text)[0] for text in printed]

    def record(self, system: Callable[..., str]) -> None:
        (self.folder / system.__name__).mkdir()
        for name in ("bert", "gpt2", "lstm", "resnet"):
            inputs = ("--inputs", MODELS / name / "inputs.npz", "--inputs", MODELS / name / "inputs_2.npz")
            system("record", MODELS / name / "model.onnx", *inputs, "-o", f"{system.__name__}/{name}.repro.zip")

    def recording(self) -> None:
        linux, windows = self.linux, self.windows
        self.record(windows)
        require("4 passed" in linux("replay", "windows", "-b", "cpu"), "What Windows records has Linux's bits.")
        windows("archive", "add", "archive", "windows")
        require(linux("archive", "add", "archive", "linux").count("Already there") == 4, "Both give the same entries.")
        windows("archive", "verify", "archive")
        windows("archive", "extract", "archive", "lstm", "-o", "extracted.repro.zip")
        require("5 passed" in windows("replay", "archive", "extracted.repro.zip", "-b", "cpu"), "The archive replays.")

    def replaying(self) -> None:
        windows, everywhere = self.windows, ("replay", "linux", "-b", "cpu", "-b", "reference", "-b", "onnxruntime")
        require("12 passed" in windows(*everywhere), "What Linux records replays on Windows.")
        require("12 passed" in windows(*everywhere, "-j", "2", "--html", "a.html"), "It does with -j 2.")
        # Without FMA and SSE4, kernels call the C runtime.
        baseline = windows("replay", "linux/bert.repro.zip", "-b", "cpu", NUMBA_CPU_NAME="generic")
        require("1 passed" in baseline, "It does with code for the baseline CPU.")

    def failing(self) -> None:
        replay = partial(self.windows, "replay", "linux/lstm.repro.zip", status=1)
        require("ended by an abort" in replay("-b", "mine:crashing"), "A crash is named.")
        require("1 time-out" in replay("-b", "mine:hanging", "--timeout", "1"), "A hang is ended.")
        # Windows cannot replace a file that any process has open or mapped.
        shutil.copy(self.folder / GPT2, self.folder / "updated.repro.zip")
        self.windows("replay", "updated.repro.zip", *WRONG, "--update")
        require("mine:wrong" in self.linux("show", "updated.repro.zip"), "replay --update rewrites a bundle.")

    def debugging(self) -> None:
        linux, windows = self.linux, self.windows
        ours, theirs = ([op["name"] for op in found["ops"]] for found in self.on_both("locate", GPT2, *WRONG, status=1))
        require(ours == theirs and len(ours) == 2, "locate names the same ops.")
        for system in (linux, windows):
            system("reduce", GPT2, *WRONG, "-o", f"small-{system.__name__}.repro.zip")
        linux("replay", "small-windows.repro.zip", "-b", "cpu")
        same = linux("diff", "small-linux.repro.zip", "small-windows.repro.zip")
        require("equal" in same, "reduce gives the same program.")
        (self.folder / "check.py").write_text(HAS_NO_TANH)
        command = f"{windows_path(self.wine.python)} check.py {{}}"
        windows("reduce", "small-linux.repro.zip", "--check", command, "-o", "checked.repro.zip")
        require("Tanh" in linux("show", "checked.repro.zip", "--program"), "reduce --check runs its command.")

    def reporting(self) -> None:
        model, inputs = MODELS / "lstm" / "model.onnx", MODELS / "lstm" / "inputs.npz"
        ours, theirs = self.on_both("compare", model, "--inputs", inputs, "-b", "cpu", "-b", "reference")
        require(ours["tensors"] == theirs["tensors"] != [], "compare gives the same figures.")
        self.windows("export", "linux/lstm.repro.zip", "-b", "onnxruntime", "-o", "report")
        printed = self.wine.run(self.wine.python, "repro.py", folder=self.folder / "report")
        require("onnxruntime" in printed, "An exported script runs.")

    def doctor(self) -> None:
        report = self.windows("doctor", "--check").partition("Checking programs")[0]
        require("Windows" in report, f"doctor --check passes:\n{report}")

    def failures(self) -> list[str]:
        """The parts run at once, since Wine spends most of its time waiting."""
        parts = (self.recording, self.replaying, self.failing, self.debugging, self.reporting, self.doctor)
        with ThreadPoolExecutor(len(parts)) as pool:
            return [str(error) for future in [pool.submit(part) for part in parts] if (error := future.exception())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    wine = Windows(parser.parse_args().folder.resolve())
    if missing := [program for program in ("wine", "ld", "micromamba") if not shutil.which(program)]:
        sys.exit(f"Install these first: {', '.join(missing)}")
    # A space and an accent, as users' folders have.
    with wine.serving(), tempfile.TemporaryDirectory(prefix="reprokit é ") as folder:
        if not wine.python.with_name("reprokit.exe").exists():
            wine.install()
        failures = Checks(wine, Path(folder)).failures()
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
