"""Self-contained pages, with no script."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from reprokit.judging.statuses import EXIT_STATUS
from reprokit.replaying.suite import Report
from reprokit.reports.debugging import diagnosis_lines
from reprokit.reports.results import result_parts, status_word, summary
from reprokit.reports.text import message_lines

if TYPE_CHECKING:
    from reprokit.debug.diagnosis import Diagnosis


def _render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: "\n".join(message_lines(value)) if type(value) is str else value,
    )
    return environment.get_template(template).render(**values).encode()


def _bars(histogram: list[int]) -> list[tuple[str, int]]:
    """The lower bound and the count of each bar, without the empty ones at both ends."""
    *magnitudes, nans = histogram
    used = [n for n, count in enumerate(magnitudes) if count]
    labels = [
        (str(1 << n >> 1) if n < 11 else f"2^{n - 1}", magnitudes[n])
        for n in range(min(used, default=0), max(used, default=-1) + 1)
    ]
    return labels + [("NaN, ∞", nans)] * bool(nans)


def replay_page(report: Report) -> bytes:
    grid: dict[str, dict[str, Any]] = {}
    # Bundles that need attention come first.
    for number, result in sorted(enumerate(report.results), key=lambda pair: not EXIT_STATUS[pair[1].status]):
        grid.setdefault(result.bundle, {})[result.backend] = number, result
    backends = list(dict.fromkeys(result.backend for result in report.results))
    return _render(
        "replay.html",
        report=report,
        grid=grid,
        backends=backends,
        summary=summary(report),
        word=status_word,
        parts=result_parts,
        bars=_bars,
    )


def locate_page(diagnosis: Diagnosis, bundle: str) -> bytes:
    # A bar's height counts powers of ten, from a ten-thousandth of the allowance up to 10,000 times it.
    bars = [
        (place, name, share, min(max(math.log10(share) + 4, 0.05), 8) if share else 0)
        for place, (name, share) in enumerate(diagnosis.errors)
    ]
    return _render("locate.html", bundle=bundle, lines=diagnosis_lines(diagnosis), errors=bars)
