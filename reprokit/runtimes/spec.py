"""A backend with its options, and running a program on it for an outcome."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from reprokit.backends import OWN_BACKENDS, executable, own_backend
from reprokit.errors import ExecutionError, InputError, suggestion
from reprokit.ir.program import Program
from reprokit.plan.functions import Functions
from reprokit.privacy import anonymous_text, without_paths
from reprokit.runtimes.catalog import backend_names, built_in_options, find_runtime, is_backend_name
from reprokit.runtimes.environment import describe_environment
from reprokit.runtimes.failures import RuntimeFailure
from reprokit.runtimes.hosts import Host, host_of, runtime_version
from reprokit.runtimes.options import PYTHON, THREADS, checked_option, default_of, join_options, split_options
from reprokit.runtimes.outcome import Outcome
from reprokit.runtimes.outside import compile_outside
from reprokit.runtimes.workers import Lost, Workers

DEFAULT_TIMEOUT = 600.0
DEBUG_TIMEOUT = 60.0
"""Shorter, since a search may meet the same hang many times."""
_MOST_THREADS = 1024
LONGEST_MESSAGE = 2000
"""The characters of a runtime's message that an outcome keeps."""


@dataclass(frozen=True)
class BackendSpec:
    """A backend, and how to run it. Make one with `parse`."""

    name: str
    threads: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """All that the user gave. Of those for a whole command, such as `--optimization`, it takes what it declares."""
    own_options: Mapping[str, str] = field(default_factory=dict)
    """The part of them that is written after the name."""
    remembered: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The set-ups of this runtime that a bundle was recorded with, by their recorded names."""

    @classmethod
    def parse(cls, text: str, threads: int | None = None, options: Mapping[str, Any] | None = None) -> BackendSpec:
        """`NAME[,KEY=VALUE]...` or `MODULE:OBJECT`. Nothing of the user's is imported yet."""
        name, pairs = split_options(text, is_backend_name)
        if ":" not in name and not is_backend_name(name):
            known = [*backend_names(), "MODULE:FUNCTION"]
            if name.partition(",")[0] in known:
                raise InputError(f"In {text!r}, each option must be written as KEY=VALUE, after a comma.")
            raise InputError(f"There is no backend {name!r}.{suggestion(name, known)} There are: {', '.join(known)}.")
        if pairs and name in OWN_BACKENDS:
            raise InputError(f"The {name} backend takes no options, and {text!r} gives it {pairs[0][0]!r}.")
        if len(dict(pairs)) < len(pairs):
            raise InputError(f"{text!r} gives an option twice.")
        return cls(name, threads, {**(options or {}), **dict(pairs)}, dict(pairs))

    @property
    def is_outside(self) -> bool:
        """Whether it is a runtime under test, and not one of our own backends."""
        return self.name not in OWN_BACKENDS

    @property
    def label(self) -> str:
        """What reports call it: the text that the user gave."""
        return join_options(self.name, self.own_options)

    @property
    def resolved_options(self) -> dict[str, Any]:
        """A checked value for each option that the runtime declares."""
        if not self._declared and not self.own_options:
            return {}
        inherited = self._inherited_name()
        threads = {THREADS: self.threads} if self.threads else {}
        given = {**threads, **self.options} if THREADS in self.own_options else {**self.options, **threads}
        # An option for the whole command may be meant for another runtime. One that no runtime has is a mistake.
        for_others = built_in_options() - {*self._declared, *self.own_options}
        given = {key: value for key, value in given.items() if key != PYTHON and key not in for_others}
        checked = {key: checked_option(self.name, self._declared, key, value) for key, value in given.items()}
        return self._options_recorded_as(inherited) | checked

    @property
    def recorded_name(self) -> str:
        """What a bundle calls it. That names no path: `some/folder/mine.py:run` is `mine:run`."""
        written = {key: value for key, value in sorted(self.own_options.items()) if self._is_storable(key)}
        if not written and (inherited := self._inherited_name()) != self._bare_name and self._is_setup(inherited):
            return inherited
        return join_options(self._bare_name, written)

    @property
    def recorded_options(self) -> dict[str, Any]:
        """What a bundle stores in `runtime_options`, under `recorded_name`."""
        return {key: value for key, value in self.resolved_options.items() if self._is_storable(key)}

    def with_recorded(self, runtime_options: Mapping[str, Mapping[str, Any]]) -> BackendSpec:
        """With the options that a bundle remembers, wherever the user gave none."""
        own = {key: options for key, options in runtime_options.items() if split_options(key)[0] == self._bare_name}
        return replace(self, remembered=own)

    def find_recorded(self, mapping: Mapping[str, Any], exactly: bool = False) -> str | None:
        """The key of a bundle's table, such as its known failures, that applies to this set-up.

        The bare name also stands for a set-up that the bundle has not seen, unless `exactly` is given.
        """
        keys = [key for key in mapping if split_options(key)[0] == self._bare_name]
        if same := [key for key in keys if self._is_setup(key)]:
            return self.recorded_name if self.recorded_name in same else same[0]
        if exactly or self._bare_name not in keys or any(map(self._is_setup, self.remembered)):
            return None
        return self._bare_name

    @property
    def _bare_name(self) -> str:
        module, _, attribute = self.name.rpartition(":")
        return f"{PurePath(module).stem}:{attribute}" if module.endswith(".py") else self.name

    @property
    def _declared(self) -> Mapping[str, Any]:
        return find_runtime(self.name).runtime.options if self.is_outside else {}

    def _is_storable(self, key: str) -> bool:
        return key != PYTHON and key in self._declared and key not in find_runtime(self.name).runtime.local_options

    def _inherited_name(self) -> str:
        """The remembered set-up that fills in the options that were not given."""
        written = {key: value for key, value in self.own_options.items() if self._is_storable(key)}
        for key in self.remembered:
            if dict(split_options(key)[1]) == written:
                return key
        return next(iter(self.remembered)) if len(self.remembered) == 1 else self._bare_name

    def _options_recorded_as(self, name: str) -> dict[str, Any]:
        stored = {**self.remembered.get(name, {}), **dict(split_options(name)[1])}
        return {key: default_of(declaration) for key, declaration in self._declared.items()} | {
            key: checked_option(self.name, self._declared, key, value)
            for key, value in stored.items()
            if self._is_storable(key)
        }

    def _is_setup(self, name: str) -> bool:
        """Whether this is the set-up that a bundle calls `name`. Threads count only where the name states them."""
        if name == self._bare_name and not (self.options or self.remembered):
            return True
        ours, theirs = self.recorded_options, self._options_recorded_as(name)
        stated = dict(split_options(name)[1])
        return all(value == theirs[key] for key, value in ours.items() if key != THREADS or key in stated)

    @property
    def compiles_slowly(self) -> bool:
        return self.is_outside and self._host.runtime.compiles_slowly

    @property
    def _host(self) -> Host:
        python = self.options.get(PYTHON)
        return host_of(self.name, None if python is None else str(python))

    def require_installed(self) -> None:
        """Raises if the runtime is missing or an option is wrong, so that no work starts in vain."""
        if self.is_outside:
            _ = self.resolved_options
            self._host.require_installed()

    def environment(self) -> dict[str, str]:
        """This machine, with the backend's version or device."""
        facts = describe_environment([self.name])
        if self.is_outside and (version := runtime_version(self._host)):
            facts[self._bare_name] = anonymous_text(version)
        return facts

    def compile(
        self, program: Program, seed: int = 0, functions: Functions | None = None, fusion: bool = True
    ) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        """A function from inputs to outputs, in this process. An outside runtime's error is a `RuntimeFailure`."""
        if self.threads is not None and not 1 <= self.threads <= _MOST_THREADS:
            raise InputError(f"The number of threads must be from 1 to {_MOST_THREADS}, not {self.threads}.")
        if self.is_outside:
            return compile_outside(self._host, program, self.resolved_options)
        return executable(program, own_backend(self.name, self.threads, fusion), seed, functions)

    def runner(
        self, program: Program, seed: int = 0, functions: Functions | None = None
    ) -> Callable[[Mapping[str, Any]], Outcome]:
        """A failure of the program or of the runtime is an outcome. A fault in the input or the set-up is raised."""
        run, source = self.compile(program, seed, functions), self.recorded_name

        def outcome(inputs: Mapping[str, Any]) -> Outcome:
            try:
                return Outcome(source, outputs=run(inputs), is_exact=not self.is_outside)
            except RuntimeFailure as error:
                message, headline = (
                    anonymous_text(text, program)[:LONGEST_MESSAGE] for text in (str(error), error.headline)
                )
                return Outcome(
                    source, error.status, message=message, is_unsupported=error.is_unsupported, headline=headline
                )
            except ExecutionError as error:
                return Outcome(source, "error", message=without_paths(str(error), program), is_exact=True)

        return outcome

    def isolated(
        self, workers: Workers, program: Program, inputs: Mapping[str, Any], seed: int = 0
    ) -> tuple[Outcome, dict[str, str]]:
        """The outcome in a worker, and the environment there."""
        return self.outcome_of(workers.call(run_task, (self, program, inputs, seed)))

    def outcome_of(self, result: Any) -> tuple[Outcome, dict[str, str]]:
        """What `run_task` gave in a worker, which may have crashed or run out of time."""
        if isinstance(result, Lost):
            return Outcome(self.recorded_name, result.status, message=result.message), self.environment()
        return result


def run_task(task: tuple[BackendSpec, Program, Mapping[str, Any], int]) -> tuple[Outcome, dict[str, str]]:
    runtime, program, inputs, seed = task
    return runtime.runner(program, seed)(inputs), runtime.environment()
