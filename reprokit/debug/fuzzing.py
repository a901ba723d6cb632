"""Hunting for failures with generated programs."""

from __future__ import annotations

import itertools
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reprokit.bundles.bundle import Bundle
from reprokit.bundles.names import SUFFIX
from reprokit.bundles.storage import write_bundle
from reprokit.debug.blame import UNDEFINED, WRONG, Blame
from reprokit.debug.examples import positions_in, with_positions
from reprokit.debug.locating import Diagnosis, locate_failure
from reprokit.debug.oracle import Oracle, Trial, failure_kind
from reprokit.debug.reduction import bundle_of
from reprokit.debug.shrinking import Shrinker
from reprokit.dialects.filters import Filters
from reprokit.dialects.onnx.generator import generate
from reprokit.errors import SetupError
from reprokit.ir.equality import structural_digest
from reprokit.judging.judge import Finding
from reprokit.progress import report_progress
from reprokit.rewriting.surgery import Cutter, Example, working_ops
from reprokit.runtimes.outside import is_outside
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Workers

_SECONDS_TO_REDUCE = 30
_NO_KERNEL = "NOT_IMPLEMENTED"


@dataclass
class FuzzReport:
    programs: int = 0
    compared: int = 0
    occurrences: Counter[str] = field(default_factory=Counter)
    findings: dict[str, Path] = field(default_factory=dict)
    """For each distinct failure, its description and its bundle."""
    dismissed: Counter[str] = field(default_factory=Counter)
    """Runs that were no finding, by the reason."""


def _describe(blame: Blame, location: Diagnosis) -> str:
    """Failures with the same description count as one."""
    if cause := re.match(r"undefined in [^;]*", blame.message):
        how = cause[0] if blame.verdict == UNDEFINED else f"{blame.verdict}, {cause[0]}"
    else:
        how = WRONG if blame.verdict == WRONG else str(failure_kind(Finding(blame.verdict, blame.message)))
    return f"{' + '.join(sorted({other.op for other in _group_of(blame, location)}))}: {how}"


def _group_of(blame: Blame, location: Diagnosis) -> list[Blame]:
    return [other for other in location.ops if other is blame or other.name in blame.together_with]


def _reduced(trial: Trial, blame: Blame, location: Diagnosis, oracle: Oracle) -> Trial:
    """It keeps its description: an undefined result must not turn into a wrong one, or the other way round."""

    def is_alike(other: Trial | None) -> bool:
        if other is None or other.finding is None:
            return False
        found = locate_failure(other, oracle)
        return _describe(blame, location) in (_describe(other_blame, found) for other_blame in found.ops)

    def judge(examples: Sequence[Example]) -> list[Trial | None]:
        return [other if is_alike(other) else None for other in oracle.trials(examples)]

    program, group = trial.example.program, {other.position for other in _group_of(blame, location)}
    ops = [op for op in working_ops(program.ops) if not group.isdisjoint(positions_in(op))]
    cut = Cutter(program).subset(ops, oracle.observe(trial.example))
    shrinker = Shrinker(oracle, (cut and judge([cut])[0]) or trial, judge, time.monotonic() + _SECONDS_TO_REDUCE)
    return shrinker.shrink()


def _examine(
    trial: Trial, oracle: Oracle, seed: int, report: FuzzReport, folder: Path, announce: Callable[[str, Path], None]
) -> None:
    location, backend = locate_failure(trial, oracle), oracle.runtime.recorded_name
    if not location.ops:
        report.dismissed["only rounding" if location.is_only_rounding else "no op could be named"] += 1
    for blame in location.ops:
        description = f"{backend}, {_describe(blame, location)}"
        if description not in report.findings and _NO_KERNEL not in blame.message:
            notes = f"Found by fuzzing, from seed {seed}."
            draft = Bundle(trial.example.program, [], title=description, notes=notes, tags=["fuzz"])
            name = re.sub(r"\W+", "-", f"{backend} {blame.op.rpartition('.')[2]} {blame.verdict}")
            report.findings[description] = path = folder / f"{name}-{structural_digest(description)[:3].hex()}{SUFFIX}"
            write_bundle(bundle_of(_reduced(trial, blame, location, oracle), draft, oracle, is_known=True), path)
            announce(description, path)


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
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"{folder}: cannot be made: {error.strerror}.") from None
    report, deadline = FuzzReport(), time.monotonic() + (budget or float("inf"))
    oracles = [Oracle(runtime, workers) for runtime in runtimes]
    seeds = itertools.islice(itertools.count(first_seed), count)
    while time.monotonic() < deadline and (batch := list(itertools.islice(seeds, workers.count))):
        generated = [
            generate(seed, portable=any(is_outside(runtime.name) for runtime in runtimes), filters=filters)
            for seed in batch
        ]
        examples = [Example(with_positions(program), inputs) for program, inputs in generated]
        for oracle in oracles:
            for seed, example, trial in zip(batch, examples, oracle.trials(examples), strict=True):
                if trial is None:
                    (outcome,) = oracle.theirs([example])
                    if isinstance(outcome, SetupError) and not is_outside(oracle.runtime.name):
                        raise outcome
                    report.dismissed["could not be compared"] += 1
                elif _NO_KERNEL in trial.outcome.message:
                    report.dismissed["the runtime has no kernel"] += 1
                elif trial.finding is not None:
                    _examine(trial, oracle, seed, report, folder, announce)
        report.programs += len(batch)
        report_progress(f"Fuzzing ({len(report.findings)} findings), programs", report.programs, count or 0)
    return report
