"""Running the shipped programs on this machine's backends, and comparing their bits with the pinned digests."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reprokit.backends import OWN_BACKENDS, executable, own_backend
from reprokit.backends.cuda.presence import NoGpuError
from reprokit.errors import InputError, ReprokitError, SetupError
from reprokit.ir.equality import structural_digest
from reprokit.judging.comparison import compare_outputs
from reprokit.judging.statuses import DIFFERS, ERROR, EXIT_STATUS, NOT_RUN, PASSED, UNCHECKED
from reprokit.processors import available_threads
from reprokit.progress import progress_listener, report_progress
from reprokit.runtimes.workers import Lost, Workers
from reprokit.selfcheck.scalars import scalar_programs
from reprokit.selfcheck.schedules import SCHEDULES

PROGRAMS = scalar_programs() | SCHEDULES
DIGESTS = Path(__file__).with_name("digests.json")
_MOST_WORKERS, _SECONDS_FOR_A_PROGRAM = 4, 120
_THREADS = 3
"""So that work is shared out, and unevenly, on any machine."""


class Verdict(NamedTuple):
    status: str
    message: str = ""


@dataclass
class SelfCheck:
    verdicts: dict[str, dict[str, Verdict]] = field(default_factory=dict)
    """For each backend that started, by program."""
    not_started: dict[str, Verdict] = field(default_factory=dict)

    @property
    def exit_status(self) -> int:
        found = [*self.not_started.values(), *(verdict for own in self.verdicts.values() for verdict in own.values())]
        statuses = {EXIT_STATUS[verdict.status] for verdict in found}
        return 1 if 1 in statuses else max(statuses)


def outputs_of(name: str, backend: str) -> dict[str, np.ndarray]:
    program, feed = PROGRAMS[name]()
    return executable(program, own_backend(backend, _THREADS))(feed)


def digest_of(outputs: dict[str, np.ndarray]) -> str:
    return structural_digest(outputs)[:8].hex()


def _start(task: tuple[str, bool]) -> Verdict:
    """A backend that the machine lacks is left out, unless it was asked for. One that is broken is never left out."""
    backend, is_required = task
    try:
        own_backend(backend)
    except SetupError as error:
        if not is_required and isinstance(error, NoGpuError):
            return Verdict(NOT_RUN, "there is no GPU.")
        if not is_required and backend == "cuda-emulated" and not has_cuda_extra():
            return Verdict(NOT_RUN, "the cuda extra is not installed.")
        return Verdict(UNCHECKED, str(error))
    return Verdict(PASSED)


def has_cuda_extra() -> bool:
    return find_spec("numba_cuda") is not None


def check_program(task: tuple[str, str, str]) -> Verdict:
    name, backend, pinned = task
    # The count of programs is the progress that matters, and that of one program's kernels would hide it.
    token = progress_listener.set(None)
    try:
        outputs = outputs_of(name, backend)
        if (digest := digest_of(outputs)) == pinned:
            return Verdict(PASSED)
        # A digest cannot say where the bits differ. The reference backend can, if it is right on this machine.
        if digest_of(right := outputs_of(name, "reference")) == pinned:
            first = compare_outputs(outputs, right, None)[0]
            return Verdict(DIFFERS, f"output {first.output!r}: {first.message}")
        return Verdict(DIFFERS, f"its digest is {digest}, not {pinned}")
    except ReprokitError as error:
        return Verdict(UNCHECKED if isinstance(error, SetupError) else ERROR, str(error))
    finally:
        progress_listener.reset(token)


def check_machine(backends: Sequence[str] = ()) -> SelfCheck:
    """Without `backends`, each of our own that this machine has. They run in workers, so a crash is a verdict too."""
    for backend in backends:
        if backend not in OWN_BACKENDS:
            raise InputError(f"Only our own backends promise exact bits: {', '.join(OWN_BACKENDS)}. Not {backend!r}.")
    pinned, found = json.loads(DIGESTS.read_text())["digests"], SelfCheck()
    with Workers(min(available_threads(), _MOST_WORKERS), _SECONDS_FOR_A_PROGRAM) as workers:
        for backend in dict.fromkeys(backends or OWN_BACKENDS):
            started = _as_verdict(workers.call(_start, (backend, bool(backends))))
            if started.status == PASSED:
                found.verdicts[backend] = {}
            else:
                found.not_started[backend] = started
        tasks = [(name, backend, pinned[name]) for backend in found.verdicts for name in PROGRAMS]
        results = {}
        for task, result in workers.map(check_program, tasks):
            results[task] = _as_verdict(result)
            report_progress("Checking programs", len(results), len(tasks))
    for task in tasks:
        found.verdicts[task[1]][task[0]] = results[task]
    return found


def _as_verdict(result: Verdict | Lost) -> Verdict:
    return Verdict(result.status, result.message)
