"""Replaying many bundles."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from stat import S_ISREG

from reprokit.backends.cuda.presence import missing_driver
from reprokit.judging.statuses import EXIT_STATUS, NOT_RUN, UNCHECKED
from reprokit.replaying.checking import Attempt, check_case
from reprokit.replaying.reading import codecs_work
from reprokit.replaying.verdict import Case, Result
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Lost, Workers


@dataclass
class Report:
    results: list[Result] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)
    """The default backends that this machine lacks, each with the reason."""

    def add(self, result: Result) -> None:
        if result.status == NOT_RUN:
            self.not_run[result.backend] = result.message
        else:
            self.results.append(result)

    @property
    def counts(self) -> Counter[str]:
        return Counter(result.status for result in self.results)

    @property
    def exit_status(self) -> int:
        """0 if all holds, 1 if anything differs or fails, else 2 if anything could not be checked."""
        statuses = {EXIT_STATUS[status] for status in self.counts}
        return 1 if 1 in statuses else max(statuses, default=0)

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    def __bool__(self) -> bool:
        return self.ok


def choose_backends(names: Sequence[str], report: Report, is_local: bool = True) -> dict[str, bool]:
    """Each backend, and whether it is optional. The default is `cpu`, and `cuda` where there is a GPU."""
    for name in names:
        runtime = BackendSpec.parse(name)
        if is_local:
            runtime.require_installed()
    if names:
        return dict.fromkeys(names, False)
    if is_local and (reason := missing_driver()):
        report.not_run["cuda"] = reason
        return {"cpu": False}
    return {"cpu": False, "cuda": True}


def run_cases(cases: Iterable[Case], workers: Workers | None) -> Iterator[Result]:
    """One result for each case, in the order in which they end."""
    may_remember = codecs_work()
    if workers is None:
        # Nothing is mapped here, because a file that shrinks under its mapping kills the process.
        return (check_case(Attempt(case, may_remember)) for case in cases)
    return _run_in_workers((Attempt(case, may_remember, True, _stamp(case.path)) for case in cases), workers)


def _run_in_workers(attempts: Iterable[Attempt], workers: Workers) -> Iterator[Result]:
    while attempts:
        resumed = []
        for attempt, returned in workers.map(check_case, attempts, may_batch=True):
            case, sequel = attempt.case, attempt.after(returned) if isinstance(returned, Lost) else returned
            # The worker maps large tensors. If their file was written to, it may have died or seen other values.
            if _stamp(case.path) != attempt.stamp:
                sequel = Result(case.path, case.runtime.label, UNCHECKED, "the file changed while it was replayed.")
            if isinstance(sequel, Attempt):
                resumed.append(sequel)
            else:
                yield sequel
        attempts = resumed


def _stamp(path: str) -> tuple[int, ...] | None:
    """What changes when a file is written to or replaced. A folder has none, as nothing in one is mapped."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) if S_ISREG(status.st_mode) else None
