"""Results and bundles as plain lines of text."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from reprokit.bundles.bundle import GIVEN, Bundle, Digested, Outcome
from reprokit.bundles.compare import Difference
from reprokit.bundles.suite import Report
from reprokit.bundles.verdict import Result
from reprokit.formats.text import printable
from reprokit.ir.program import Program
from reprokit.ir.types import type_of_array

STATUS_WORDS = {"unchecked": "could not be checked", "known-failure": "known failure", "timeout": "time-out"}
_MOST_LISTED = 12


def status_word(status: str) -> str:
    return STATUS_WORDS.get(status, status)


def finding_details(message: str, differences: Sequence[Difference]) -> list[str]:
    return [message] * bool(message) + [f"output {d.output!r}: {d.message}" for d in differences]


def result_details(result: Result) -> list[str]:
    lines = finding_details(
        f"feed {result.feed}: {result.message}" if result.feed else result.message, result.differences
    )
    return [printable(line) for line in lines + [f"note: {note}" for note in result.notes]]


def summary(report: Report) -> list[str]:
    ran = dict.fromkeys(result.backend for result in report.results if result.status != "unchecked")
    lines = [
        f"Environment: {change}." for change in dict.fromkeys(c for r in report.results for c in r.environment_changes)
    ]
    lines += [
        f"Ran: {', '.join(ran) or 'nothing'}.",
        *(f"Did not run: {name}, as {why}" for name, why in report.not_run.items()),
    ]
    lines.append(
        ", ".join(f"{count} {status_word(status)}" for status, count in report.counts.most_common())
        or "No bundles in this shard."
    )
    return list(map(printable, lines))


def _listed(items: list[str]) -> str:
    return (
        ", ".join(items[:_MOST_LISTED])
        + (f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else "")
        or "none"
    )


def program_facts(program: Program) -> Iterator[tuple[str, str]]:
    counts, defaults = program.op_counts(), program.defaults
    yield "Inputs", _listed([f"{name}: {kind}" for name, kind in program.inputs.items() if name not in defaults])
    yield "Outputs", _listed([f"{name}: {kind}" for name, kind in program.outputs.items()])
    yield "Ops", f"{counts.total()} ({', '.join(f'{count} {kind}' for kind, count in counts.most_common())})"
    if functions := program.env_functions():
        yield "Env functions", _listed([function.name for function in functions])


def _value(value: Any) -> str:
    if value is None or isinstance(value, list):
        return "empty" if value is None else f"a sequence of {len(value)}"
    return f"{value.type} (digest only)" if isinstance(value, Digested) else str(type_of_array(value))


def _outcome(outcome: Outcome) -> str:
    if outcome.status != "ok":
        return f"{status_word(outcome.status)}: {outcome.message}"
    return _listed([f"{name}: {_value(value)}" for name, value in outcome.outputs.items()])


def bundle_facts(bundle: Bundle) -> Iterator[tuple[str, str]]:
    yield from (
        (name, text)
        for name, text in (("Title", bundle.title), ("Notes", bundle.notes), ("Tags", ", ".join(bundle.tags)))
        if text
    )
    yield "Identity", bundle.identity()[:20]
    if bundle.edited:
        yield "Changed after recording", _listed([f"the expected output {name}" for name in bundle.edited])
    yield from program_facts(bundle.program)
    for number, feed in enumerate(bundle.feeds, start=1):
        yield f"Feed {number}", _listed([f"{name}: {_value(value)}" for name, value in feed.inputs.items()])
        for outcome in feed.expected:
            how = "exact" if outcome.is_exact else "tolerant"
            yield (
                f"  expects ({how}, {'as given' if outcome.source == GIVEN else f'from {outcome.source}'})",
                _outcome(outcome),
            )
        yield from ((f"  {outcome.source} gave", _outcome(outcome)) for outcome in feed.observed)
    yield from ((f"Known failure of {name}", signature) for name, signature in bundle.known_failures.items())
    yield from (
        (f"Failed on {name}", signature)
        for name, signature in bundle.failures.items()
        if name not in bundle.known_failures
    )
    tolerances = {"all outputs": bundle.policy.default, **bundle.policy.outputs}
    yield from ((f"Tolerance of {name}", str(own)) for name, own in tolerances.items() if own != type(own)())
    yield from (
        (f"Options of {name}", ", ".join(f"{k} {v}" for k, v in own.items()))
        for name, own in bundle.runtime_options.items()
    )
    yield "Recorded with", "; ".join(f"{key} {value}" for key, value in bundle.environment.items())


def fenced(text: str, language: str = "text") -> str:
    """A Markdown code block that nothing in `text` can close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text)}\n{fence}"
