"""The page of `locate`."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from reprokit.debug.blame import OVERFLOW, UNDEFINED, WRONG, Blame
from reprokit.debug.diagnosis import Diagnosis, Group
from reprokit.debug.examples import POSITION, positions_in
from reprokit.errors import counted
from reprokit.ir.program import Program
from reprokit.judging.differences import Difference
from reprokit.judging.statuses import CRASH, ERROR, TIMEOUT
from reprokit.reports.debugging import conclusion
from reprokit.reports.html import plots
from reprokit.reports.html.page import render_page
from reprokit.reports.html.surroundings import Card, Graph, Surroundings
from reprokit.reports.results import status_word
from reprokit.rewriting.surgery import working_ops

_MOST_FINDINGS, _LEAST_POWER, _MOST_POWER = 12, -4, 8
_RIGHT, _NOT_MEASURED, _HOLDS_FAULT, _NOT_CONFIRMED = "right", "not-measured", "holds-a-fault", "right-when-alone"
_HEADLINES = {
    WRONG: "gets {} wrong",
    UNDEFINED: "differs in {}, where the standard gives no answer",
    OVERFLOW: "differs where {} overflows in our run",
    ERROR: "raises an error in {}",
    CRASH: "crashes in {}",
    TIMEOUT: "hangs in {}",
}


class Row(NamedTuple):
    card: Card
    status: str
    ratio: float | None
    blame: Blame | None

    @property
    def is_at_fault(self) -> bool:
        return self.blame is not None or self.status == _HOLDS_FAULT


class Finding(NamedTuple):
    group: Group
    surroundings: Surroundings
    difference: Difference | None


def _rows(diagnosis: Diagnosis, graph: Graph) -> list[Row]:
    """For the top-level ops that do work, and for those at fault inside them."""
    blames, rows = {blame.position: blame for blame in diagnosis.ops}, []
    for position in sorted({op.notes[POSITION] for op in working_ops(graph.program.ops)} | blames.keys()):
        op, ratio, blame = graph.ops[position], diagnosis.shares.get(position), blames.get(position)
        if blame:
            status = blame.verdict
        elif not blames.keys().isdisjoint(positions_in(op)):
            status = _HOLDS_FAULT
        else:
            status = _NOT_MEASURED if ratio is None else _RIGHT if ratio <= 1 else _NOT_CONFIRMED
        rows.append(Row(graph.card(op), status, ratio, blame))
    return rows


def _findings(diagnosis: Diagnosis, graph: Graph) -> list[Finding]:
    """Ops that fail only together are one finding."""
    findings, shown = list[Finding](), set[int]()
    for group in diagnosis.groups:
        names = {group.names[0], *group.together_with}
        blames = [own for own in diagnosis.ops if own.name in names and own.message == group.message]
        positions = [blame.position for blame in blames][: len(names)]
        if not shown.issuperset(positions):
            shown.update(positions)
            witness = diagnosis.witnesses.get(positions[0])
            differences = witness.finding.differences if witness and witness.finding else []
            findings.append(Finding(group, graph.around(positions), next(iter(differences), None)))
    return findings


def _subject(finding: Finding) -> str:
    group = finding.group
    if group.together_with:
        return " with ".join(card.kind for card in finding.surroundings.ops)
    return f"{len(group.names)} {group.op} ops" if len(group.names) > 1 else f"{group.names[0]} ({group.op})"


def _word(status: str) -> str:
    return status_word(status) if status == TIMEOUT else status.replace("-", " ")


def _point(row: Row, powers: tuple[int, int]) -> plots.Point:
    measure = "" if row.ratio is None else f", {plots.figure(row.ratio)} times its allowance"
    text = f"{row.card.name} ({row.card.kind}): {_word(row.status)}{measure}"
    is_beyond = row.ratio is not None and row.ratio > 1
    if row.is_at_fault and not is_beyond:
        # It crashed, or is wrong only together with others, so no error of its own says how much.
        return plots.Point(row.card.name, text, "marked", 1, rank=0)
    style = "broken" if row.ratio == math.inf else "beyond3" if is_beyond else "within2"
    height = plots.log_share(row.ratio or 0, powers)
    return plots.Point(row.card.name, text, style, height, rank=-height if row.is_at_fault else None)


def locate_page(diagnosis: Diagnosis, bundle: str, program: Program) -> bytes:
    graph = Graph(program)
    rows, findings, facts = _rows(diagnosis, graph), _findings(diagnosis, graph), list(conclusion(diagnosis))
    if findings:
        what = _HEADLINES.get(findings[0].group.verdict, "fails in {}").format(_subject(findings[0]))
        others = f", and there {'is' if len(findings) == 2 else 'are'} {counted(len(findings) - 1, 'more finding')}"
        headline = f"{diagnosis.backend} {what}{others * (len(findings) > 1)}"
    else:
        headline = facts.pop(0)
    largest = max((row.ratio for row in rows if row.ratio and row.ratio < math.inf), default=1)
    powers = _LEAST_POWER, min(max(2 * math.ceil(math.log10(largest) / 2), 2), _MOST_POWER)
    levels = [(plots.log_share(10.0**n, powers) * (n > powers[0]), n) for n in range(powers[0], powers[1] + 1, 2)]
    return render_page(
        "locate.html",
        diagnosis.exit_status,
        headline=headline,
        bundle=bundle,
        facts=facts,
        findings=findings[:_MOST_FINDINGS],
        more_findings=max(len(findings) - _MOST_FINDINGS, 0),
        rows=rows,
        order=sorted(range(len(rows)), key=lambda n: (not rows[n].is_at_fault, -(rows[n].ratio or 0))),
        by_position={row.card.position: row for row in rows},
        counts=Counter(row.status for row in rows).most_common(),
        profile=plots.profile([_point(row, powers) for row in rows]) if rows else None,
        levels=[(height, plots.times(10.0**n) if n else "allowance", n == 0) for height, n in levels],
        subject=_subject,
        word=_word,
    )
