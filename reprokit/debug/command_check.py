"""A user's own command as the judge of a candidate."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from reprokit.debug.examples import typed_outputs
from reprokit.debug.failures import invalid_example
from reprokit.debug.oracle import Oracle, Trial, is_ok, is_valid
from reprokit.errors import InputError, ReprokitError
from reprokit.files import replacing
from reprokit.formats.arrays import write_npz
from reprokit.formats.json_format import json_pieces
from reprokit.ir.builder import Builder
from reprokit.ir.program import Program
from reprokit.ir.types import tensor_type
from reprokit.judging.judge import Finding
from reprokit.judging.statuses import ERROR, TIMEOUT
from reprokit.rewriting.surgery import Example, model_notes
from reprokit.runtimes.outcome import Outcome

CANNOT_TELL = 125
_SHOWN_OUTPUT = 2000


def _dialect(program: Program) -> str:
    prefixes = {kind.partition(".")[0] for kind in program.op_counts()}
    return next((prefix for prefix in ("onnx", "pd_op") if prefix in prefixes), "core")


def _trivial_like(program: Program) -> Example:
    builder, declared = Builder(), tensor_type("float32", [2])
    kind = {"onnx": "onnx.Identity", "pd_op": "pd_op.assign", "core": "core.absolute"}[_dialect(program)]
    (y,) = builder.op(kind, [builder.input("x", declared)], result_types=[declared]).results
    attributes = {name: value for name, value in program.attributes.items() if name == "opsets"}
    return Example(builder.finish({"y": y}, attributes, model_notes(program)), {"x": np.array([1, 2], np.float32)})


def _write_candidate(folder: Path, example: Example, expected: Outcome | None, dialect: str) -> None:
    program = typed_outputs(example, expected.outputs).program if expected else example.program
    if dialect == "onnx":
        from reprokit.dialects.onnx.writer import write_model

        write_model(program, folder / "model.onnx")
    elif dialect == "pd_op":
        from reprokit.dialects.paddle.saved_model import save_paddle_model

        save_paddle_model(program, folder / "model.json")
    else:
        with replacing(folder / "program.json") as stream:
            stream.writelines(json_pieces(program))
    write_npz(folder / "inputs.npz", example.inputs)
    if expected is not None:
        write_npz(folder / "expected.npz", expected.outputs)


def _passes_checker(folder: Path) -> bool:
    """Our backends accept some models that ONNX forbids, and a check would fail on those for a reason of its own."""
    if not (path := folder / "model.onnx").exists():
        return True
    from onnx import checker, shape_inference

    try:
        checker.check_model(path, full_check=True)
    except (checker.ValidationError, shape_inference.InferenceError):
        return False
    return True


def _finding(status: int | None) -> Finding | None:
    if status is None:
        return Finding(TIMEOUT, "")
    # As a crash, whose signature keeps its numbers: another exit status is another failure.
    return Finding("crash", f"the check exited with status {status}") if status else None


@dataclass
class CommandCheck:
    command: str
    oracle: Oracle
    original: Program
    _is_strict: bool = False
    _running: set[subprocess.Popen[bytes]] = field(default_factory=set)

    def __post_init__(self) -> None:
        if "{}" not in self.command:
            raise InputError("The check command needs {} where the candidate's folder should go.")

    def _execute(self, folder: Path) -> tuple[int | None, str]:
        """The exit status, or None after a time-out, and the end of what it printed."""
        quoted = subprocess.list2cmdline([str(folder)]) if sys.platform == "win32" else shlex.quote(str(folder))
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                self.command.replace("{}", quoted),
                shell=True,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self._running.add(process)
            try:
                status = process.wait(self.oracle.workers.timeout)
            except subprocess.TimeoutExpired:
                status = None
            self._stop(process)
            log.seek(max(log.tell() - _SHOWN_OUTPUT, 0))
            return status, log.read().decode(errors="replace").strip()

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        self._running.discard(process)
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def _trial(self, example: Example, ours: Any) -> Trial | None:
        if not is_valid(ours):
            return None
        expected = ours if is_ok(ours) else None
        with tempfile.TemporaryDirectory(prefix="candidate") as folder:
            try:
                _write_candidate(Path(folder), example, expected, _dialect(self.original))
            except ReprokitError:
                return None
            if self._is_strict and not _passes_checker(Path(folder)):
                return None
            self.oracle.checks += 1
            status, output = self._execute(Path(folder))
        if status == CANNOT_TELL:
            return None
        return Trial(
            example, expected, Outcome("check", "ok" if status == 0 else ERROR, message=output), _finding(status)
        )

    def trials(self, examples: Sequence[Example]) -> list[Trial | None]:
        with ThreadPoolExecutor(len(examples)) as pool:
            try:
                return list(pool.map(self._trial, examples, self.oracle.expectations(examples)))
            finally:
                for process in list(self._running):
                    self._stop(process)

    def first_failure(self, examples: Sequence[Example]) -> Trial | None:
        """None only if the command passes every example."""
        untried = None
        for example in examples:
            (trial,) = self.trials([example])
            if trial is None:
                untried = untried or example
            elif trial.finding is not None:
                return trial
        if untried is None:
            return None
        (ours,) = self.oracle.ours([untried])
        if not is_valid(ours):
            raise invalid_example(ours)
        raise InputError("The check cannot tell whether the original fails, or the original cannot be written for it.")

    def keep_as_valid_as(self, first: Trial) -> None:
        """From now on the command sees only models that pass the standard's checker, if this one does."""
        with tempfile.TemporaryDirectory(prefix="candidate") as folder:
            _write_candidate(Path(folder), first.example, first.expected, _dialect(self.original))
            self._is_strict = _passes_checker(Path(folder))

    def require_working(self) -> None:
        (trial,) = self.trials([_trivial_like(self.original)])
        if trial is not None and trial.finding is not None:
            how = trial.finding.message or "it timed out"
            raise InputError(
                f"The check is broken: it also fails on a trivial program ({how}). It printed:\n{trial.outcome.message}"
            )
