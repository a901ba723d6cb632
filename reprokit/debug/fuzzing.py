"""Searching runtimes for failures with generated programs."""

from __future__ import annotations

import itertools
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reprokit.bundles.bundle import Bundle
from reprokit.bundles.names import SUFFIX
from reprokit.bundles.storage import read_bundle, write_bundle
from reprokit.debug.causes import Cause, find_cause, symptom_of, without_needless_specials
from reprokit.debug.examples import with_positions
from reprokit.debug.locating import locate_failure
from reprokit.debug.oracle import Oracle, Trial
from reprokit.debug.same_fault import SameFault
from reprokit.debug.suspects import faults_in
from reprokit.debug.trial_bundles import failure_bundle, runtime_environment
from reprokit.debug.undefined_results import without_undefined
from reprokit.dialects.filters import Filters
from reprokit.errors import InputError, ReprokitError, SetupError, counted
from reprokit.ir.dialect import Dialect, all_dialects, find_dialect
from reprokit.ir.equality import structural_digest
from reprokit.privacy import anonymous_text
from reprokit.progress import report_progress
from reprokit.rewriting.surgery import Example
from reprokit.runtimes.catalog import find_runtime
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Workers

_SECONDS_TO_REDUCE = 30
_LONGEST_NAME = 80
_MOST_SETUP_ERRORS = 20
_UNSUPPORTED, _NOT_COMPARED = "the runtime does not support it", "could not be compared"


@dataclass
class FuzzReport:
    programs: int = 0
    compared: int = 0
    """The runs that gave a verdict, passing or failing, over all the runtimes."""
    findings: dict[str, Path] = field(default_factory=dict)
    """For each distinct failure, its title and its bundle."""
    occurrences: Counter[str] = field(default_factory=Counter)
    """By title, how many failures had that cause."""
    dismissed: Counter[str] = field(default_factory=Counter)
    """The runs that gave no verdict, by the reason."""


def _generator_for(runtime: BackendSpec) -> Dialect:
    """The first dialect that the runtime takes and that has a generator. Our own backends take every dialect."""
    names, titles = find_runtime(runtime.name).runtime.dialects if runtime.is_outside else ("*",), []
    for dialect in all_dialects() if "*" in names else map(find_dialect, names):
        if dialect.has_generator:
            return dialect
        titles.append(dialect.title)
    raise InputError(f"{runtime.label} takes {' and '.join(titles)} programs, and there is no generator for those.")


def _holds_same_failure(path: Path, bundle: Bundle) -> bool:
    try:
        earlier = read_bundle(path)
    except ReprokitError:
        return False
    return (earlier.identity(), earlier.known_failures) == (bundle.identity(), bundle.known_failures)


def _store(bundle: Bundle, folder: Path) -> Path:
    """Nothing in the folder is replaced. A finding that an earlier run wrote is not written twice."""
    words = re.sub(r"\W+", "-", re.sub(r"\b\w+\.(?=\w)", "", bundle.title))[:_LONGEST_NAME].strip("-")
    stem = f"{words}-{structural_digest(bundle.title)[:3].hex()}"
    paths = (folder / f"{stem}{f'-{number}' if number > 1 else ''}{SUFFIX}" for number in itertools.count(1))
    path = next(path for path in paths if not (path.exists() or path.is_symlink()) or _holds_same_failure(path, bundle))
    if not path.exists():
        write_bundle(bundle, path)
    return path


class _Campaign:
    """The search of one runtime."""

    def __init__(self, oracle: Oracle, report: FuzzReport, keep: Callable[[Bundle], None]) -> None:
        self.oracle, self.dialect, self._report, self._keep = oracle, _generator_for(oracle.runtime), report, keep
        self.compared, self.last_obstacle = 0, ""
        self._setup_errors = 0
        self._titles: list[tuple[Cause, str]] = []
        """Each cause met so far, with the title of the finding that stands for it."""

    def try_all(self, seeds: Sequence[int], examples: Sequence[Example]) -> None:
        for seed, example, trial in zip(seeds, examples, self.oracle.trials(examples, checks_ops=True), strict=True):
            if trial is None:
                self._dismiss_untried(example)
                continue
            self._setup_errors = 0
            if trial.outcome.is_unsupported:
                self._dismiss(_UNSUPPORTED, trial.outcome.headline)
            elif trial.finding is None and (trial.unchecked or trial.expected is None):
                self._dismiss(_NOT_COMPARED, trial.unchecked)
            else:
                self.compared += 1
                self._report.compared += 1
                self._report.occurrences.update(self._titles_of(trial, seed) if trial.finding else ())

    def _dismiss_untried(self, example: Example) -> None:
        """An outside runtime's set-up may not suit one program. If it suits none of many in a row, it is broken."""
        (outcome,) = self.oracle.theirs([example])
        if isinstance(outcome, SetupError):
            self._setup_errors += 1
            if self._setup_errors >= _MOST_SETUP_ERRORS or not self.oracle.runtime.is_outside:
                raise outcome
        self._dismiss(_NOT_COMPARED, str(outcome) if isinstance(outcome, ReprokitError) else "")

    def _dismiss(self, reason: str, message: str) -> None:
        self._report.dismissed[reason] += 1
        self.last_obstacle = message or self.last_obstacle

    def _titles_of(self, failing: Trial, seed: int) -> list[str]:
        """An error that is known by its message needs no search for its op."""
        if title := self._known_title(Cause("", symptom_of(failing))):
            return [title]
        return [self._title_of(fault, suspects, seed) for fault, suspects in self._faults(failing)]

    def _faults(self, trial: Trial) -> list[tuple[Trial, frozenset[int]]]:
        """Each fault cut out, with the positions of its ops. A failure for which no op can be named stays whole."""
        faults = faults_in(locate_failure(trial, self.oracle), self.oracle)
        # An op that the runtime lacks may be one that it optimises away in the whole program.
        named = [(fault.witness, fault.positions) for fault in faults if not fault.witness.outcome.is_unsupported]
        return named or [(trial, frozenset())]

    def _isolated(self, trial: Trial) -> tuple[Trial, Cause]:
        trial = without_needless_specials(without_undefined(trial, self.oracle, self.oracle.trials), self.oracle)
        return trial, find_cause(trial, self.oracle)

    def _known_title(self, cause: Cause) -> str | None:
        return next((title for known, title in self._titles if known.covers(cause)), None)

    def _title_of(self, trial: Trial, suspects: frozenset[int], seed: int) -> str:
        """The title of the finding with this cause. A new one is reduced and kept."""
        trial, first_cause = self._isolated(trial)
        if title := self._known_title(first_cause):
            return title

        def has_symptom(candidate: Trial) -> bool:
            return find_cause(candidate, self.oracle).symptom == first_cause.symptom

        # Where no op was named, the symptom may come from ops that have no part in the failure.
        guard = SameFault(trial, self.oracle, self.oracle.trials, suspects, has_symptom if suspects else None)
        trial, cause = self._isolated(guard.shrink(time.monotonic() + _SECONDS_TO_REDUCE)[0])
        title = self._known_title(cause)
        if title is None:
            title = anonymous_text(f"{self.oracle.runtime.recorded_name}, {cause.title}", trial.example.program)
            notes = f"Found by fuzzing, from seed {seed}."
            draft = Bundle(trial.example.program, [], title=title, notes=notes, tags=["fuzz"])
            self._keep(failure_bundle(trial, draft, self.oracle, runtime_environment(self.oracle), is_known=True))
        self._titles += [(cause, title), (first_cause, title)] if suspects else [(cause, title)]
        return title


def find_failures(
    runtimes: Sequence[BackendSpec],
    workers: Workers,
    folder: Path,
    first_seed: int,
    count: int | None,
    budget: float | None,
    announce: Callable[[str, Path], None],
    filters: Filters,
) -> FuzzReport:
    """Raises if a runtime gave no verdict on any program, since finding nothing then says nothing about it."""
    report, deadline = FuzzReport(), time.monotonic() + (budget or math.inf)

    def keep(bundle: Bundle) -> None:
        report.findings[bundle.title] = _store(bundle, folder)
        announce(bundle.title, report.findings[bundle.title])

    campaigns = [_Campaign(Oracle(runtime, workers), report, keep) for runtime in runtimes]
    if not campaigns:
        raise InputError("Give at least one backend to fuzz.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"{folder}: cannot be made: {error.strerror}.") from None
    seeds, portable = itertools.islice(itertools.count(first_seed), count), any(x.is_outside for x in runtimes)
    while time.monotonic() < deadline and (batch := list(itertools.islice(seeds, workers.count))):
        for campaign in campaigns:
            generated = (campaign.dialect.generate(seed, portable, filters) for seed in batch)
            campaign.try_all(batch, [Example(with_positions(program), inputs) for program, inputs in generated])
        report.programs += len(batch)
        report_progress(f"Fuzzing ({len(report.findings)} findings), programs", report.programs, count or 0)
    for campaign in campaigns:
        if not campaign.compared:
            reason = campaign.last_obstacle and f" The last reason was: {campaign.last_obstacle}"
            programs = counted(report.programs, "program")
            raise InputError(f"Nothing was compared on {campaign.oracle.runtime.label}, out of {programs}.{reason}")
    return report
