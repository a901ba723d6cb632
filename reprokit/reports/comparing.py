"""What `compare` says."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from reprokit.debug.comparing.result import Advice, ModelComparison, Source
from reprokit.errors import counted
from reprokit.judging.differences import ONLY_FOR_PLOTS
from reprokit.reports.text import listed, one_line

_MOST_SOURCES, _MOST_OUTPUTS, _MOST_NAMED = 10, 5, 5
_LARGEST_DECIBELS = 999.0


def _decibels(ratio: float | None) -> str:
    if ratio is None:
        return "not measured"
    return f"{ratio:.1f} dB" if math.isfinite(ratio) else "no error" if ratio > 0 else "no signal"


def _output_lines(comparison: ModelComparison) -> Iterator[str]:
    outputs = sorted((own for own in comparison.tensors if own.is_output), key=lambda own: own.snr_db)
    measured = {own.left for own in outputs if own.snr_db > -math.inf}
    lines = [f"output {own.output!r}: {own.message}" for own in comparison.differences if own.output not in measured]
    for own in outputs:
        if own.snr_db == math.inf:
            lines.append(f"output {own.left!r}: equal")
        elif own.left in measured:
            figures = f"SNR {own.snr_db:.1f} dB, largest error {own.max_error:.3g}, cosine similarity {own.cosine:.7f}"
            lines.append(f"output {own.left!r}: {figures}")
    yield from (f"  {line}" for line in lines[:_MOST_OUTPUTS])
    if len(lines) > _MOST_OUTPUTS:
        yield f"  and {counted(len(lines) - _MOST_OUTPUTS, 'output')} more"


def _source_row(source: Source) -> Iterator[str]:
    others = f", with {counted(len(source.ops) - 1, 'op')} around it" * (len(source.ops) > 1)
    cause = f": {source.cause}" * bool(source.cause)
    ratios = f"{_decibels(source.effect_snr_db):>14}  {_decibels(source.snr_db):>10}"
    yield f"  {ratios}  {source.name} ({source.op}{others}){cause}"
    if source.detail:
        yield f"  {'':{len(ratios)}}    {source.detail}"


def _source_lines(sources: Sequence[Source]) -> Iterator[str]:
    """An op that overflows or underflows is shown even if others matter more on these inputs."""
    later = sources[_MOST_SOURCES:]
    shown = [*sources[:_MOST_SOURCES], *[own for own in later if own.cause.endswith("flow")][:_MOST_SOURCES]]
    yield ""
    yield f"{counted(len(sources), 'source')} of error in B, with the SNR that each alone would leave:"
    yield f"  {'at the outputs':>14}  {'at the op':>10}  op"
    for source in shown:
        yield from _source_row(source)
    if rest := Counter(own.op for own in later if not any(own is other for other in shown)):
        kinds = [f"{count} {kind}" for kind, count in rest.most_common()]
        yield f"  and {rest.total()} more: {listed(kinds, _MOST_NAMED)}"


def _advice_lines(advice: Advice) -> Iterator[str]:
    before = f"from {advice.snr_db_before:.1f} dB" if math.isfinite(advice.snr_db_before) else "from no signal"
    after = f"to {advice.snr_db_after:.1f} dB" if math.isfinite(advice.snr_db_after) else "to no error"
    yield ""
    yield f"Keeping {counted(len(advice.keep), 'op')} in A's precision takes the outputs {before} {after}."
    yield from (advice.usage, f"  {advice.argument}") if advice.argument else (f"  {name}" for name in advice.keep)


def comparison_lines(comparison: ModelComparison) -> list[str]:
    left, right = comparison.left, comparison.right
    counts = f"{counted(len(comparison.tensors), 'tensor')} matched, on {counted(comparison.feeds, 'feed')}."
    lines = [comparison.verdict, f"  A: {left.name} on {left.backend}", f"  B: {right.name} on {right.backend}"]
    lines += [*_output_lines(comparison), f"  {counts}"]
    if comparison.sources:
        lines += _source_lines(comparison.sources)
    if comparison.advice:
        lines += _advice_lines(comparison.advice)
    return list(map(one_line, lines + [f"Note: {note.rstrip('.')}." for note in comparison.notes]))


def _bounded(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no infinity, and null would not tell equal tensors from the worst. So the figures stay sortable."""

    def bounded(name: str, value: Any) -> Any:
        if not isinstance(value, float) or not math.isinf(value):
            return value
        return math.copysign(_LARGEST_DECIBELS if "snr_db" in name else sys.float_info.max, value)

    left_out = ONLY_FOR_PLOTS if ONLY_FOR_PLOTS[0] in dict(fields) else ()
    return {name: bounded(name, value) for name, value in fields if name not in left_out}


def comparison_document(comparison: ModelComparison) -> dict[str, Any]:
    return {"format": "reprokit-comparison", "version": 1} | asdict(comparison, dict_factory=_bounded)
