"""The geometry of the pages' plots. The templates turn it into SVG, so a page shows them without any script."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from reprokit.ir.types import format_shape
from reprokit.judging.differences import Difference

_SHADES, _LEAST_STEP = 5, 1.5
_WITHIN_EDGES = (1e-2, 1e-1)
_MOST_COLUMNS, _MOST_LABELS, _LONGEST_LABEL, _LONGEST_TICK = 330, 5, 64, 24
_METER_POWERS = (-3, 5)
_CHARACTER_WIDTH = 0.0075
"""Of a label, as a share of the plot's width."""


def figure(number: float) -> str:
    if not math.isfinite(number):
        return "∞"
    if number < 1e5 and number == int(number):
        return f"{int(number):,}"
    if 0.01 <= number < 1e5:
        return f"{float(f'{number:.3g}' if number >= 1 else f'{number:.2g}'):,g}"
    mantissa, _, power = f"{number:.1e}".partition("e")
    return f"{mantissa.removesuffix('.0')}e{int(power)}"


def times(ratio: float) -> str:
    return figure(ratio) + "\N{MULTIPLICATION SIGN}" * (0 < ratio < math.inf)


def log_share(ratio: float, powers: tuple[int, int] = _METER_POWERS) -> float:
    """Where it lies, from 0 to 1, on a scale between two powers of ten."""
    return min(max((math.log10(ratio) - powers[0]) / (powers[1] - powers[0]), 0.015), 1) if ratio > 0 else 0


def shortened(name: str, length: int) -> str:
    """Names of ops differ most at their ends."""
    return name if len(name) <= length else f"…{name[1 - length :]}"


class Shade(NamedTuple):
    style: str
    label: str
    path: str


class HeatMap(NamedTuple):
    rows: int
    columns: int
    shades: list[Shade]
    across: str
    down: str


def heat_map(difference: Difference) -> HeatMap:
    """The shades span the errors that there are, so an output that is wrong all over still shows where it is worst."""
    cells, shape = difference.heat_map or [[]], difference.shape or []
    beyond = [cell for row in cells for cell in row if 1 <= cell < math.inf]
    least, most = min(beyond, default=1), max(beyond, default=1)
    steps = min(1 + int(math.log(most / least, _LEAST_STEP)), _SHADES)
    first = (_SHADES - steps + 1) // 2
    edges = [least * (most / least) ** (step / steps) for step in range(steps)]
    labels = {
        "within0": "equal" if difference.is_in_ulps else "under 0.01",
        "within1": "under 0.1",
        "within2": "allowed" if difference.is_in_ulps else "under 1",
    }
    labels |= {f"beyond{first + n}": f"from {figure(edge)}" for n, edge in enumerate(edges)}
    labels["broken"] = "NaN, ∞ or must be equal"

    def style(cell: float) -> str:
        if cell < 1:
            return f"within{bisect_right(_WITHIN_EDGES, cell)}"
        return f"beyond{first + max(bisect_right(edges, cell), 1) - 1}" if cell < math.inf else "broken"

    paths = dict.fromkeys(labels, "")
    for y, row in enumerate(cells):
        x = 0
        for name, run in groupby(map(style, row)):
            length = len(list(run))
            paths[name] += f"M{x} {y}h{length}v1h-{length}z"
            x += length
    shades = [Shade(name, labels[name], path) for name, path in paths.items() if path]
    across = f"last axis, 0 to {shape[-1] - 1}" if shape else "a scalar"
    down = f"{format_shape(shape[:-1])} down" if len(shape) > 1 else ""
    return HeatMap(len(cells), len(cells[0]), shades, across, down)


class Bar(NamedTuple):
    style: str
    start: str
    """The label of its left edge."""
    elements: int
    height: float


def histogram(difference: Difference) -> list[Bar]:
    """From the elements that are within their allowance to those furthest beyond it. The heights are logarithmic."""
    *beyond, broken = difference.histogram or [0]
    within = difference.within or [0]
    if difference.is_in_ulps:
        columns = [("within2", "0", sum(within))]
    else:
        columns = [("within2", f"1/{1 << len(within) - n}" if n else "0", count) for n, count in enumerate(within)]
    beyond = [sum(beyond[:2]), *beyond[2:]]
    used = max((n + 1 for n, count in enumerate(beyond) if count), default=0)
    width = 1 + max(used - 1, 0) // 16
    columns += [("beyond3", figure(2.0**n), sum(beyond[n : n + width])) for n in range(0, used, width)]
    columns += [("broken", "∞", broken)] * bool(broken)
    tallest = math.log1p(max(count for *_, count in columns) or 1)
    return [Bar(style, start, count, math.log1p(count) / tallest) for style, start, count in columns]


class Point(NamedTuple):
    """One op along a program. Heights go from 0 to 1."""

    name: str
    text: str
    style: str
    height: float
    level: float | None = None
    """For a line through all points."""
    rank: float | None = None
    """The lowest few are labelled."""


class Column(NamedTuple):
    x: float
    row: int
    point: Point


class Label(NamedTuple):
    x: float
    start: float
    lane: int
    text: str
    point: Point


class Profile(NamedTuple):
    """`x` goes from 0 to 1."""

    columns: list[Column]
    width: float
    line: list[tuple[float, float]]
    labels: list[Label]
    ticks: list[tuple[float, int, str]]
    ops_per_column: int


def _labels(placed: Sequence[tuple[float, Point]]) -> list[Label]:
    """Each has a lane, with a line down to its op. All run one way, so that each passes above the others' lines."""
    runs_left = sum(x - 0.5 for x, _ in placed) > 0
    labels = []
    for lane, (x, point) in enumerate(sorted(placed, key=lambda pair: pair[0], reverse=runs_left)):
        text = shortened(point.name, _LONGEST_LABEL)
        width = len(text) * _CHARACTER_WIDTH
        start = x - width + _CHARACTER_WIDTH if runs_left else x - _CHARACTER_WIDTH
        labels.append(Label(x, min(max(start, 0), 1 - width), lane, text, point))
    return labels


def profile(points: Sequence[Point]) -> Profile:
    """Where there are more ops than columns, each column stands for the worst of its ops."""
    count = min(len(points), _MOST_COLUMNS)
    borders = [len(points) * n // count for n in range(count + 1)]
    columns, line, places = [], [], dict[int, float]()
    for n, (start, end) in enumerate(pairwise(borders)):
        x, rows = (n + 0.5) / count, range(start, end)
        row = max(rows, key=lambda own: (points[own].rank is not None, points[own].height, points[own].level or 0))
        columns.append(Column(x, row, points[row]))
        places |= dict.fromkeys(rows, x)
        if levels := [level for own in rows if (level := points[own].level) is not None]:
            line.append((x, max(levels)))
    ranked = sorted((point.rank, row) for row, point in enumerate(points) if point.rank is not None)[:_MOST_LABELS]
    labels = _labels([(places[row], points[row]) for _, row in ranked])
    ticked = sorted({(len(points) - 1) * n // 4 for n in range(5)})
    ticks = [(places[row], row + 1, shortened(points[row].name, _LONGEST_TICK)) for row in ticked]
    return Profile(columns, 1 / count, line, labels, ticks, math.ceil(len(points) / count))
