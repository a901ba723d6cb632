"""What `locate`, `reduce` and `fuzz` say."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from reprokit.errors import counted
from reprokit.files import PathLike
from reprokit.reports.text import listed, message_lines, one_line

if TYPE_CHECKING:
    from reprokit.debug.diagnosis import Diagnosis, Group
    from reprokit.debug.fuzzing import FuzzReport
    from reprokit.debug.reduction import Reduction

_MOST_NAMED = 5


def group_lines(group: Group) -> list[str]:
    """One finding of `locate`: a heading that names its ops, and what is wrong with the first."""
    count = len(group.names)
    if count == 1:
        parts = [f"{group.verdict}: {group.names[0]} ({group.op})"]
    else:
        parts = [f"{group.verdict}: {count} {group.op} ops"]
    if group.cause and (count > 1 or group.cause not in group.message):
        parts.append(group.cause)
    if group.inside:
        parts.append(f"inside {' > '.join(group.inside)}")
    if group.together_with:
        parts.append(f"only together with {', '.join(group.together_with)}")
    details = message_lines(group.message)
    if count > 1:
        details.insert(0, listed(group.names, _MOST_NAMED))
    return [one_line(line) for line in (", ".join(parts), *(f"  {detail}" for detail in details))]


def conclusion(diagnosis: Diagnosis) -> Iterator[str]:
    backend, on_feed = diagnosis.backend, f" on feed {diagnosis.feed}" * bool(diagnosis.feed)
    if diagnosis.failure:
        yield f"{backend} fails this bundle ({diagnosis.failure}){on_feed}."
    elif diagnosis.ops:
        yield f"{backend} gets {counted(len(diagnosis.ops), 'op')} wrong{on_feed}, though no output shows it."
    elif diagnosis.exit_status == 0:
        yield f"{backend} agrees with our outputs. No op is at fault."
    else:
        yield f"No fault of {backend} was found, but the search is not complete."
    if diagnosis.first_non_finite:
        yield f"Note: {diagnosis.first_non_finite}."
    yield from (f"Note: {change}." for change in diagnosis.changes)
    yield from (f"Could not check {what.rstrip('.')}." for what in diagnosis.unchecked)
    if diagnosis.is_out_of_time:
        yield "The time ran out before every op was checked. Give a larger --budget."
    elif diagnosis.failure and not (diagnosis.ops or diagnosis.unchecked):
        yield "No op could be named: none is wrong when it is cut out. Try reprokit reduce."


def diagnosis_lines(diagnosis: Diagnosis, already_shown: Iterable[Group] = ()) -> list[str]:
    """A finding that was shown during the search is repeated only if more ops have joined it since."""
    shown = {(group.op, group.verdict, group.cause, *sorted(group.names)) for group in already_shown}
    groups = [own for own in diagnosis.groups if (own.op, own.verdict, own.cause, *sorted(own.names)) not in shown]
    return [*(line for group in groups for line in group_lines(group)), *map(one_line, conclusion(diagnosis))]


def diagnosis_document(diagnosis: Diagnosis) -> dict[str, Any]:
    # The witnesses hold whole programs and arrays, and the errors are for the HTML page's plot.
    document = asdict(replace(diagnosis, witnesses={}))
    del document["witnesses"], document["errors"], document["shares"]
    return document | {"groups": list(map(asdict, diagnosis.groups)), "exit_status": diagnosis.exit_status}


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
