"""A user's own command as the judge of a candidate."""

from __future__ import annotations

import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reprokit.debug.candidate_files import is_valid_model, trivial_example, write_candidate
from reprokit.debug.examples import typed_outputs
from reprokit.debug.failures import invalid_example
from reprokit.debug.oracle import Oracle, Trial, is_ok, is_valid
from reprokit.errors import InputError, ReprokitError
from reprokit.ir.dialect import dialect_of
from reprokit.ir.program import Program
from reprokit.judging.judge import Finding
from reprokit.judging.statuses import ERROR, TIMEOUT
from reprokit.rewriting.surgery import Example
from reprokit.runtimes.outcome import Outcome
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.watchdog import Watchdog, kill_tree

CANNOT_TELL = 125
_SHOWN_OUTPUT = 2000


class _NoRuntime(BackendSpec):
    @property
    def is_outside(self) -> bool:
        """The oracle hands the ops that we cannot run to an outside runtime, and here there is none."""
        return False


NO_RUNTIME = _NoRuntime("check")
"""For the oracle beside a command, which is asked only for our own results."""


def _finding(status: int | None) -> Finding | None:
    if status is None:
        return Finding(TIMEOUT, "")
    # The signature of a crash keeps its numbers, so another exit status counts as another failure.
    return Finding("crash", f"the check exited with status {status}") if status else None


@dataclass
class CommandCheck:
    command: str
    oracle: Oracle
    original: Program
    _is_strict: bool = False
    _running: set[int] = field(default_factory=set)
    _is_interrupted: bool = False

    def __post_init__(self) -> None:
        if "{}" not in self.command:
            raise InputError("The check command needs {} where the candidate's folder should go.")

    def _execute(self, folder: str) -> tuple[int | None, str]:
        """The exit status, or None after a time-out, and the end of what it printed."""
        quoted = subprocess.list2cmdline([folder]) if sys.platform == "win32" else shlex.quote(folder)
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                self.command.replace("{}", quoted),
                shell=True,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            watchdog = Watchdog(process.pid, folder)
            self._running.add(process.pid)
            try:
                # An interrupt that came before the process was listed would otherwise wait for it.
                status = process.wait(0 if self._is_interrupted else self.oracle.workers.timeout)
            except subprocess.TimeoutExpired:
                status = None
            self._running.discard(process.pid)
            # Also after a normal exit, since the command may have left children in the background.
            kill_tree(process.pid)
            process.wait()
            watchdog.dismiss()
            log.seek(max(log.tell() - _SHOWN_OUTPUT, 0))
            return status, log.read().decode(errors="replace").replace("\r\n", "\n").strip()

    def _trial(self, example: Example, ours: Any) -> Trial | None:
        if not is_valid(ours):
            return None
        expected = ours if is_ok(ours) else None
        example, dialect = typed_outputs(example, ours.outputs) if expected else example, dialect_of(self.original)
        with tempfile.TemporaryDirectory(prefix="candidate") as folder:
            try:
                model = write_candidate(Path(folder), example, expected, dialect)
            except ReprokitError:
                return None
            if self._is_strict and not dialect.is_valid_file(model):
                return None
            self.oracle.checks += 1
            status, output = self._execute(folder)
        if status == CANNOT_TELL:
            return None
        outcome = Outcome("check", "ok" if status == 0 else ERROR, message=output)
        return Trial(example, expected, outcome, _finding(status))

    def trials(self, examples: Sequence[Example]) -> list[Trial | None]:
        with ThreadPoolExecutor(len(examples)) as pool:
            try:
                return list(pool.map(self._trial, examples, self.oracle.expectations(examples)))
            except BaseException:
                self._is_interrupted = True
                for pid in list(self._running):
                    kill_tree(pid)
                raise

    def first_failure(self, examples: Sequence[Example]) -> Trial | None:
        """None only if the command passes every example.

        If the format's checker accepts the failing one, the command sees only such models from then on. It would
        fail on the others for a reason of their own.
        """
        untried = None
        for example in examples:
            (trial,) = self.trials([example])
            if trial is None:
                untried = untried or example
            elif trial.finding is not None:
                self._is_strict = is_valid_model(trial)
                return trial
        if untried is None:
            return None
        (ours,) = self.oracle.ours([untried])
        if not is_valid(ours):
            raise invalid_example(ours)
        raise InputError("The check cannot tell whether the original fails, or the original cannot be written for it.")

    def require_working(self) -> None:
        trivial = trivial_example(self.original)
        trial = trivial and self.trials([trivial])[0]
        if trial is not None and trial.finding is not None:
            how = trial.finding.message or "it timed out"
            raise InputError(
                f"The check is broken: it also fails on a trivial program ({how}). It printed:\n{trial.outcome.message}"
            )
