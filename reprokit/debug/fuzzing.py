"""Hunting for failures with generated programs."""

from __future__ import annotations

import itertools
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reprokit.backends.outside import is_outside
from reprokit.bundles.bundle import Bundle
from reprokit.bundles.running import Runtime
from reprokit.bundles.storage import SUFFIX, write_bundle
from reprokit.bundles.workers import Workers
from reprokit.debug import surgery
from reprokit.debug.generator import generate
from reprokit.debug.location import UNDEFINED, WRONG, Blame, locate_failure
from reprokit.debug.oracle import Oracle, Trial, failure_kind
from reprokit.debug.reduction import bundle_of
from reprokit.debug.shrinking import Shrinker
from reprokit.debug.surgery import Example
from reprokit.errors import SetupError
from reprokit.ir.equality import structural_digest
from reprokit.runtime import report_progress

_SECONDS_TO_REDUCE = 30
_NO_KERNEL = "NOT_IMPLEMENTED"


@dataclass
class Hunt:
    programs: int = 0
    findings: dict[str, Path] = field(default_factory=dict)
    """For each distinct failure, its description and its bundle."""
    dismissed: Counter[str] = field(default_factory=Counter)
    """Runs that were no finding, by the reason."""


def _describe(blame: Blame, trial: Trial, ops: Sequence[str]) -> str:
    """Failures with the same description count as one."""
    if cause := re.match(r"undefined in [^;]*", blame.message):
        how = cause[0] if blame.verdict == UNDEFINED else f"{blame.verdict}, {cause[0]}"
    else:
        how = WRONG if blame.verdict == WRONG else str(failure_kind(trial.finding))
    return f"{' + '.join(sorted(set(ops)))}: {how}"


def _examine(
    trial: Trial, oracle: Oracle, seed: int, hunt: Hunt, folder: Path, announce: Callable[[str, Path], None]
) -> None:
    location, program = locate_failure(trial, oracle), trial.example.program
    if not location.ops:
        hunt.dismissed["only rounding" if location.rounding else "no op could be named"] += 1
    for blame in location.ops:
        if _NO_KERNEL in blame.message:
            continue
        group = {other.position for other in location.ops if other is blame or other.name in blame.together_with}
        ops = [op for op in program.ops if not group.isdisjoint(surgery.positions_in(op))]
        cut = surgery.subset(program, ops, oracle.observe(trial.example))
        start = cut and oracle.trials([cut])[0]
        start = start if start and start.finding else trial
        kinds = [other.op for other in location.ops if other.position in group]
        description = f"{oracle.runtime.recorded_name}, {_describe(blame, start, kinds)}"
        if description not in hunt.findings:
            shrinker = Shrinker(oracle, start, oracle.trials, time.monotonic() + _SECONDS_TO_REDUCE)
            least = shrinker.run(shrinker.all_passes())
            draft = Bundle(program, [], title=description, notes=f"Found by fuzzing, from seed {seed}.", tags=["fuzz"])
            name = re.sub(r"\W+", "-", f"{oracle.runtime.recorded_name} {blame.op.rpartition('.')[2]} {blame.verdict}")
            hunt.findings[description] = path = folder / f"{name}-{structural_digest(description)[:3].hex()}{SUFFIX}"
            write_bundle(bundle_of(least, draft, oracle, is_known=True), path)
            announce(description, path)


def hunt_failures(
    runtimes: Sequence[Runtime],
    workers: Workers,
    folder: Path,
    first_seed: int,
    count: int | None,
    budget: float | None,
    announce: Callable[[str, Path], None],
) -> Hunt:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"{folder}: cannot be made: {error.strerror}.") from None
    hunt, deadline = Hunt(), time.monotonic() + (budget or float("inf"))
    oracles = [Oracle(runtime, workers) for runtime in runtimes]
    seeds = itertools.islice(itertools.count(first_seed), count)
    while time.monotonic() < deadline and (batch := list(itertools.islice(seeds, workers.count))):
        generated = [generate(seed, portable=any(is_outside(runtime.name) for runtime in runtimes)) for seed in batch]
        examples = [Example(surgery.with_positions(program), inputs) for program, inputs in generated]
        for oracle in oracles:
            for seed, example, trial in zip(batch, examples, oracle.trials(examples), strict=True):
                if trial is None:
                    (outcome,) = oracle.theirs([example])
                    if isinstance(outcome, SetupError) and not is_outside(oracle.runtime.name):
                        raise outcome
                    hunt.dismissed["could not be compared"] += 1
                elif _NO_KERNEL in trial.outcome.message:
                    hunt.dismissed["the runtime has no kernel"] += 1
                elif trial.finding is not None:
                    _examine(trial, oracle, seed, hunt, folder, announce)
        hunt.programs += len(batch)
        report_progress(f"Fuzzing ({len(hunt.findings)} findings), programs", hunt.programs, count or 0)
    return hunt
