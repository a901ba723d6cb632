"""The page of `replay`."""

from __future__ import annotations

import math
from typing import NamedTuple

from reprokit.errors import counted
from reprokit.judging.differences import Difference
from reprokit.judging.statuses import EXIT_STATUS, FAILURES, FIXED, KNOWN_FAILURE, PASSED, UNCHECKED
from reprokit.replaying.suite import Report
from reprokit.replaying.verdict import Result
from reprokit.reports.html.page import render_page
from reprokit.reports.results import result_parts, status_word, summary

_MOST_PLOTS, _MOST_OPEN, _LONGEST_GIST = 100, 3, 140


class Row(NamedTuple):
    bundle: str
    cases: dict[str, Result]
    urgency: int
    ratio: float | None
    """Of the largest error to its allowance."""
    gist: str
    detailed: list[Result]


def _urgency(result: Result) -> int:
    if EXIT_STATUS[result.status]:
        return 4 if result.status in FAILURES else 3 if result.status == FIXED else 2
    return int(result.status != PASSED)


def _differences(result: Result) -> list[Difference]:
    return [difference for _, differences in result_parts(result) for difference in differences]


def _ratio(difference: Difference) -> float | None:
    if difference.kind != "values" or difference.is_in_ulps:
        return None
    return difference.allowance_ratio or math.inf


def _gist(result: Result) -> str:
    if result.differences and result.status in (*FAILURES, KNOWN_FAILURE):
        first, others = result.differences[0], len(result.differences) - 1
        what = first.message.partition(". ")[0]
        if first.count:
            what = f"got {first.got}, expected {first.want}"
            what = f"{first.count:,} of {first.size:,} elements; at worst {what}" if first.size > 1 else what
        return f"{first.output}: {what}" + f", and {counted(others, 'more output')}" * bool(others)
    if result.status == PASSED and result.sensitivity:
        least = max(result.sensitivity.values())
        return "" if least == math.inf else f"would catch an error of {least:.2g}" if least else "would catch any error"
    return result.message.partition("\n")[0]


def _has_details(result: Result) -> bool:
    return bool(result.message or result.failures or result.notes or any(result.sensitivity.values()))


def _row(bundle: str, cases: dict[str, Result]) -> Row:
    ratios = [ratio for result in cases.values() for own in _differences(result) if (ratio := _ratio(own))]
    worst = max(cases.values(), key=lambda result: (_urgency(result), max(result.sensitivity.values(), default=0)))
    gist = _gist(worst)
    gist = gist if len(gist) <= _LONGEST_GIST else f"{gist[:_LONGEST_GIST]}…"
    detailed = sorted(filter(_has_details, cases.values()), key=_urgency, reverse=True)
    return Row(bundle, cases, _urgency(worst), max(ratios, default=None), gist, detailed)


def _headline(report: Report) -> str:
    counts, total = report.counts, len(report.results)
    if total == 1:
        (result,) = report.results
        return f"{result.bundle} on {result.backend}: {status_word(result.status)}"
    if failing := sum(counts[status] for status in FAILURES):
        return f"{failing:,} of {total:,} cases {'fails' if failing == 1 else 'fail'}"
    if counts[FIXED]:
        return f"{counted(counts[FIXED], 'known failure')} now {'passes' if counts[FIXED] == 1 else 'pass'}"
    if counts[UNCHECKED]:
        return f"{counts[UNCHECKED]:,} of {total:,} cases could not be checked"
    if total and counts[PASSED] == total:
        return f"All {total:,} cases pass"
    return f"No new failure in {total:,} cases" if total else summary(report)[-1]


def replay_page(report: Report) -> bytes:
    grid: dict[str, dict[str, Result]] = {}
    for result in report.results:
        grid.setdefault(result.bundle, {})[result.backend] = result
    rows = sorted((_row(*pair) for pair in grid.items()), key=lambda row: (-row.urgency, -(row.ratio or 0)))
    pairs = ((case, own) for row in rows for case in row.detailed for own in _differences(case))
    # A plot takes up to 25 KB.
    plotted = set([(id(case), id(own)) for case, own in pairs if own.heat_map and own.size > 1][:_MOST_PLOTS])
    urgent = sum(row.urgency > 1 for row in rows)
    return render_page(
        "replay.html",
        report.exit_status,
        headline=_headline(report),
        facts=summary(report)[:-1],
        counts=report.counts.most_common(),
        rows=rows,
        backends=list(dict.fromkeys(result.backend for result in report.results)),
        open_rows=max(urgent * (urgent <= _MOST_OPEN), len(rows) == 1),
        is_plotted=lambda case, difference: (id(case), id(difference)) in plotted,
        most_plots=_MOST_PLOTS,
        urgency=_urgency,
        word=status_word,
        parts=result_parts,
    )
