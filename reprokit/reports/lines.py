"""Results and bundles as plain lines of text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reprokit.bundles.bundle import GIVEN, Bundle, Feed
from reprokit.bundles.policy import Tolerance
from reprokit.formats.text import printable
from reprokit.ir.program import Program
from reprokit.ir.types import type_of_array
from reprokit.judging.comparison import Difference
from reprokit.replaying.suite import Report
from reprokit.replaying.verdict import Result
from reprokit.runtimes.outcome import Digested, Outcome

STATUS_WORDS = {"unchecked": "could not be checked", "known-failure": "known failure", "timeout": "time-out"}
_MOST_LISTED = 12


def status_word(status: str) -> str:
    return STATUS_WORDS.get(status, status)


def finding_details(message: str, differences: Sequence[Difference]) -> list[str]:
    return [message] * bool(message) + [f"output {d.output!r}: {d.message}" for d in differences]


def result_details(result: Result) -> list[str]:
    message = f"feed {result.feed}: {result.message}" if result.feed else result.message
    lines = finding_details(message, result.differences) + [f"note: {note}" for note in result.notes]
    return list(map(printable, lines))


def summary(report: Report) -> list[str]:
    ran = dict.fromkeys(result.backend for result in report.results if result.status != "unchecked")
    changes = dict.fromkeys(change for result in report.results for change in result.environment_changes)
    counts = [f"{count} {status_word(status)}" for status, count in report.counts.most_common()]
    lines = [
        *(f"Environment: {change}." for change in changes),
        f"Ran: {', '.join(ran) or 'nothing'}.",
        *(f"Did not run: {name}, as {why}" for name, why in report.not_run.items()),
        ", ".join(counts) or "No bundles in this shard.",
    ]
    # A line break in what a bundle says of its environment could forge the line of counts.
    return [printable(line).replace("\n", r"\n") for line in lines]


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + more or "none"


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


def _values(values: Mapping[str, Any]) -> str:
    return _listed([f"{name}: {_value(value)}" for name, value in values.items()])


def _outcome(outcome: Outcome) -> str:
    return _values(outcome.outputs) if outcome.status == "ok" else f"{status_word(outcome.status)}: {outcome.message}"


def _feed_facts(number: int, feed: Feed) -> Iterator[tuple[str, str]]:
    yield f"Feed {number}", _values(feed.inputs)
    for outcome in feed.expected:
        how = "exact" if outcome.is_exact else "tolerant"
        origin = "as given" if outcome.source == GIVEN else f"from {outcome.source}"
        yield f"  expects ({how}, {origin})", _outcome(outcome)
    for outcome in feed.observed:
        yield f"  {outcome.source} gave", _outcome(outcome)


def bundle_facts(bundle: Bundle) -> Iterator[tuple[str, str]]:
    for name, text in (("Title", bundle.title), ("Notes", bundle.notes), ("Tags", ", ".join(bundle.tags))):
        if text:
            yield name, text
    yield "Identity", bundle.identity()[:20]
    if bundle.edited:
        yield "Changed after recording", _listed([f"the expected output {name}" for name in bundle.edited])
    yield from program_facts(bundle.program)
    for number, feed in enumerate(bundle.feeds, start=1):
        yield from _feed_facts(number, feed)
    for name, signature in bundle.known_failures.items():
        yield f"Known failure of {name}", signature
    for name, signature in bundle.failures.items():
        if name not in bundle.known_failures:
            yield f"Failed on {name}", signature
    for name, tolerance in {"all outputs": bundle.policy.default, **bundle.policy.outputs}.items():
        if tolerance != Tolerance():
            yield f"Tolerance of {name}", str(tolerance)
    for name, options in bundle.runtime_options.items():
        yield f"Options of {name}", ", ".join(f"{key} {value}" for key, value in options.items())
    yield "Recorded with", "; ".join(f"{key} {value}" for key, value in bundle.environment.items())


def fenced(text: str, language: str = "text") -> str:
    """A Markdown code block that nothing in `text` can close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text)}\n{fence}"
