"""One self-contained page, with no script."""

from pathlib import Path
from typing import Any

import jinja2

from reprokit.formats.text import printable
from reprokit.judging.statuses import EXIT_STATUS
from reprokit.replaying.suite import Report
from reprokit.reports.lines import status_word, summary


def render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template(template).render(**values).encode()


def _bars(histogram: list[int]) -> list[tuple[str, int]]:
    *magnitudes, nans = histogram
    used = [n for n, count in enumerate(magnitudes) if count]
    labels = [
        (str(1 << n >> 1) if n < 11 else f"2^{n - 1}", magnitudes[n])
        for n in range(min(used, default=0), max(used, default=-1) + 1)
    ]
    return labels + [("NaN", nans)] * bool(nans)


def as_html(report: Report) -> bytes:
    grid: dict[str, dict[str, Any]] = {}
    # Bundles that need attention come first.
    for number, result in sorted(enumerate(report.results), key=lambda pair: not EXIT_STATUS[pair[1].status]):
        grid.setdefault(result.bundle, {})[result.backend] = number, result
    backends = list(dict.fromkeys(result.backend for result in report.results))
    return render(
        "replay.html",
        report=report,
        grid=grid,
        backends=backends,
        summary=summary(report),
        word=status_word,
        bars=_bars,
    )
