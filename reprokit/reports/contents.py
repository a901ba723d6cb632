"""What a program or a bundle holds, as lines of text."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from reprokit.bundles.bundle import GIVEN, Bundle, Feed
from reprokit.bundles.policy import Tolerance
from reprokit.errors import counted, refusing_deep_nesting
from reprokit.formats.alignment import aligned_lines
from reprokit.formats.text import program_lines
from reprokit.ir.equality import Mismatch
from reprokit.ir.program import Program
from reprokit.ir.types import type_of_array
from reprokit.ir.values import is_map
from reprokit.reports.results import status_word
from reprokit.reports.text import listed, message_lines, one_line
from reprokit.runtimes.outcome import Digested, Outcome


@refusing_deep_nesting("printed")
def listing(program: Program) -> list[str]:
    return [one_line(line.text) for line in program_lines(program)]


def diff_lines(left: Program, right: Program, mismatch: Mismatch) -> list[str]:
    """Each line starts with `-`, `+` or a space, or with `...` where lines are left out."""
    return [line if mark == "@" else mark + line for mark, line in aligned_lines(left, right, mismatch)]


def fact_lines(facts: Iterable[tuple[str, str]]) -> list[str]:
    return [line for name, text in facts for line in message_lines(f"{one_line(name)}: {text}")]


def program_facts(program: Program) -> Iterator[tuple[str, str]]:
    counts, defaults = program.op_counts(), program.defaults
    yield "Inputs", listed([f"{name}: {kind}" for name, kind in program.inputs.items() if name not in defaults])
    yield "Outputs", listed([f"{name}: {kind}" for name, kind in program.outputs.items()])
    yield "Ops", f"{counts.total()} ({', '.join(f'{count} {kind}' for kind, count in counts.most_common())})"
    if functions := program.env_functions():
        yield "Env functions", listed([function.name for function in functions])


def describe_value(value: Any) -> str:
    if is_map(value):
        keys, values = value
        maps = "a map" if values.ndim == 1 else counted(len(values), "map")
        return f"{maps} of {counted(len(keys), 'key')}"
    if value is None or isinstance(value, list):
        return "empty" if value is None else f"a sequence of {len(value)}"
    return f"{value.type} (digest only)" if isinstance(value, Digested) else str(type_of_array(value))


def _values(values: Mapping[str, Any]) -> str:
    return listed([f"{name}: {describe_value(value)}" for name, value in values.items()])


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


def written_facts(bundle: Bundle) -> list[tuple[str, str]]:
    """What its author wrote."""
    facts = {"Title": bundle.title, "Notes": bundle.notes, "Tags": ", ".join(bundle.tags)}
    return [(name, text) for name, text in facts.items() if text]


def bundle_facts(bundle: Bundle) -> list[tuple[str, str]]:
    return [*written_facts(bundle), *recorded_facts(bundle)]


def recorded_facts(bundle: Bundle) -> Iterator[tuple[str, str]]:
    yield "Identity", bundle.identity()[:20]
    if bundle.edited:
        yield "Changed after recording", listed([f"the expected output {name}" for name in bundle.edited])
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
    if bundle.policy.precision:
        yield "Precision allowed", bundle.policy.precision
    for name, options in bundle.runtime_options.items():
        yield f"Options of {name}", ", ".join(f"{key} {value}" for key, value in options.items())
    yield "Recorded with", "; ".join(f"{key} {value}" for key, value in bundle.environment.items())
