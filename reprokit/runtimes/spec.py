"""Running a program on a backend for its outcome, whatever that is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from reprokit.errors import ExecutionError
from reprokit.ir.program import Program
from reprokit.plan.functions import Functions
from reprokit.privacy import without_paths
from reprokit.runtimes.compiling import compile_program
from reprokit.runtimes.environment import describe_environment
from reprokit.runtimes.outcome import Outcome
from reprokit.runtimes.outside import RuntimeFailure, is_outside
from reprokit.runtimes.workers import Lost, Workers

DEFAULT_TIMEOUT = 600.0
DEBUG_TIMEOUT = 60.0
"""Shorter, since a search may meet the same hang many times."""
_LONGEST_MESSAGE = 2000


@dataclass(frozen=True)
class BackendSpec:
    """A backend, and how to run it."""

    name: str
    threads: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def recorded_name(self) -> str:
        """What a bundle calls this backend. `some/folder/mine.py:run` is `mine:run`, which names no path."""
        module, _, function = self.name.rpartition(":")
        return f"{PurePath(module).stem}:{function}" if module.endswith(".py") else self.name

    def runner(
        self, program: Program, seed: int = 0, functions: Functions | None = None
    ) -> Callable[[Mapping[str, Any]], Outcome]:
        """A failure of the program or of the runtime is an outcome. A fault in the input or the set-up is raised."""
        run = compile_program(program, self.name, self.threads, seed=seed, options=self.options, functions=functions)

        def outcome(inputs: Mapping[str, Any]) -> Outcome:
            try:
                return Outcome(self.recorded_name, outputs=run(inputs), is_exact=not is_outside(self.name))
            except RuntimeFailure as error:
                return Outcome(self.recorded_name, "error", message=without_paths(str(error))[:_LONGEST_MESSAGE])
            except ExecutionError as error:
                return Outcome(self.recorded_name, "error", message=without_paths(str(error)), is_exact=True)

        return outcome

    def isolated(
        self, workers: Workers, program: Program, inputs: Mapping[str, Any], seed: int = 0
    ) -> tuple[Outcome, dict[str, str]]:
        """The outcome in a worker, and the environment there."""
        return self.outcome_of(workers.call(run_task, (self, program, inputs, seed)))

    def outcome_of(self, result: Any) -> tuple[Outcome, dict[str, str]]:
        if isinstance(result, Lost):
            return Outcome(self.recorded_name, result.status, message=result.message), describe_environment([self.name])
        return result


def run_task(task: tuple[BackendSpec, Program, Mapping[str, Any], int]) -> tuple[Outcome, dict[str, str]]:
    runtime, program, inputs, seed = task
    return runtime.runner(program, seed)(inputs), describe_environment([runtime.name])
