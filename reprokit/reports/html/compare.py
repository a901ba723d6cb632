"""The page of `compare`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from reprokit.ir.types import format_shape
from reprokit.reports.html import plots
from reprokit.reports.html.page import render_page

if TYPE_CHECKING:
    from reprokit.debug.comparing.result import ModelComparison, TensorPair

_MOST_SOURCES, _MOST_PLOTS, _STEP_DB, _RANGE_DB = 5, 3, 10, (-60, 340)


def _decibels(ratio: float | None) -> str:
    if ratio is None:
        return "not measured"
    return f"{ratio:.1f} dB" if math.isfinite(ratio) else "no error" if ratio > 0 else "total loss"


def _status(pair: TensorPair, is_source: bool) -> str:
    return "adds-error" if is_source else "equal" if pair.snr_db == math.inf else "inherits-or-rounds"


def _axis(tensors: Sequence[TensorPair]) -> tuple[int, int, int]:
    """In decibels: its worst end, its best end and its step. Rounding far below every source would flatten the rest."""
    added = [pair.added_snr_db for pair in tensors if math.isfinite(pair.added_snr_db)]
    finite = [*added, *(pair.snr_db for pair in tensors if math.isfinite(pair.snr_db))]
    least = min(max(min(finite, default=0), _RANGE_DB[0]), _RANGE_DB[1])
    most = min(max(max(added or finite, default=0), least), _RANGE_DB[1]) + 2 * _STEP_DB
    step = _STEP_DB * math.ceil((most - least) / (5 * _STEP_DB))
    return math.floor(least / step) * step, math.ceil(most / step) * step, step


def compare_page(comparison: ModelComparison) -> bytes:
    tensors = comparison.tensors
    ranks = {source.tensor: rank for rank, source in reversed(list(enumerate(comparison.sources, start=1)))}
    worst, best, stride = _axis(tensors)

    def height(ratio: float | None) -> float:
        """More error is higher."""
        return 0 if ratio is None or ratio == math.inf else min(max((best - ratio) / (best - worst), 0.015), 1)

    def point(position: int, pair: TensorPair) -> plots.Point:
        text = f"{pair.name} ({pair.op}): {_decibels(pair.snr_db)} in all, {_decibels(pair.added_snr_db)} added"
        name = f"{ranks[position]}. {pair.name}" if position in ranks else pair.name
        style = "broken" if pair.added_snr_db == -math.inf else "beyond3"
        # Ops on shapes are exact, and would pull the line down between any two layers.
        level = height(pair.snr_db) or None
        return plots.Point(name, text, style, height(pair.added_snr_db), level, ranks.get(position))

    statuses = [_status(pair, position in ranks) for position, pair in enumerate(tensors)]
    return render_page(
        "compare.html",
        comparison.exit_status,
        headline=comparison.verdict,
        comparison=comparison,
        outputs=sorted((pair for pair in tensors if pair.is_output), key=lambda pair: pair.snr_db),
        most_outputs=_MOST_PLOTS,
        order=sorted(range(len(tensors)), key=lambda number: ranks.get(number, math.inf)),
        ranks=ranks,
        statuses=statuses,
        counts=Counter(statuses).most_common(),
        most_sources=_MOST_SOURCES,
        profile=plots.profile([point(*pair) for pair in enumerate(tensors)]) if tensors else None,
        levels=[(0, f"≥ {best} dB", False), *((height(x), f"{x} dB", False) for x in range(worst, best, stride))],
        height=height,
        decibels=_decibels,
        shape=format_shape,
        word=lambda status: status.replace("-", " "),
    )
