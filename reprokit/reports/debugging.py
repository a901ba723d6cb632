"""What `locate`, `reduce` and `fuzz` say."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from reprokit.errors import counted
from reprokit.files import PathLike
from reprokit.reports.text import message_lines, one_line

if TYPE_CHECKING:
    from reprokit.debug.blame import Blame
    from reprokit.debug.fuzzing import FuzzReport
    from reprokit.debug.locating import Diagnosis
    from reprokit.debug.reduction import Reduction

_MOST_ROUNDING = 5


def blame_lines(blame: Blame) -> list[str]:
    parts = [f"{blame.verdict}: {blame.name} ({blame.op})"]
    if blame.inside:
        parts.append(f"inside {' > '.join(blame.inside)}")
    if blame.together_with:
        parts.append(f"only together with {', '.join(blame.together_with)}")
    return [one_line(", ".join(parts)), *(f"  {line}" for line in message_lines(blame.message))]


def diagnosis_lines(diagnosis: Diagnosis) -> list[str]:
    if diagnosis.failure:
        lines = [f"{diagnosis.backend} fails this bundle ({diagnosis.failure})."]
    else:
        lines = [f"{diagnosis.backend} agrees with our outputs. No op is at fault."]
    lines += [line for blame in (*diagnosis.ops, *diagnosis.rounding[:_MOST_ROUNDING]) for line in blame_lines(blame)]
    if diagnosis.is_only_rounding:
        lines.append("No op is wrong: the difference is rounding. If it is acceptable, raise --rtol or --atol.")
    elif diagnosis.failure and not diagnosis.ops:
        lines.append("No op could be named: none is wrong when it is cut out. Try reprokit reduce.")
    if diagnosis.first_non_finite:
        lines.append(f"Note: {diagnosis.first_non_finite}.")
    return list(map(one_line, lines))


def diagnosis_document(diagnosis: Diagnosis) -> dict[str, Any]:
    """All but the data of the HTML page's plot."""
    return {key: value for key, value in asdict(diagnosis).items() if key != "errors"}


def reduction_lines(reduction: Reduction, path: PathLike) -> list[str]:
    sizes = "ops {} -> {}, elements {} -> {}".format(*reduction.ops, *reduction.elements)
    lines = [f"Wrote {path}: {sizes}, checks {reduction.checks}. It still fails ({reduction.signature})."]
    lines += [line for note in reduction.notes for line in message_lines(note)]
    return lines + ["The time ran out. Reduce this result again to go on."] * reduction.is_out_of_time


def fuzz_summary(report: FuzzReport) -> list[str]:
    repeated = [f"Seen {count} times: {finding}" for finding, count in report.occurrences.most_common() if count > 1]
    dismissed = "".join(f" {count} dismissed: {reason}." for reason, count in report.dismissed.items())
    totals = f"{counted(report.programs, 'program')}, {counted(len(report.findings), 'distinct failure')}."
    return [*repeated, f"{totals} {counted(report.compared, 'run')} compared.{dismissed}"]
