"""A bundle as the body of an issue. Whatever comes from the bundle goes in code blocks, so it stays text."""

import re
import shlex
from collections.abc import Iterator

from reprokit.bundles.bundle import Bundle
from reprokit.judging.judge import judge
from reprokit.reports.contents import bundle_facts, fact_lines, listing
from reprokit.reports.results import finding_details
from reprokit.reports.text import one_line

_MOST_SHOWN_OPS = 40


def _fenced(lines: list[str], language: str = "text") -> str:
    """A code block that nothing in `lines` can close."""
    text = "\n".join(map(one_line, lines))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"


def _command(bundle: Bundle, file_name: str) -> str:
    words = ["reprokit", "replay", f"./{file_name}" if file_name.startswith("-") else file_name]
    for backend in dict.fromkeys([*bundle.failures, *bundle.known_failures]):
        words += ["-b", backend]
    return shlex.join(words)


def _findings(bundle: Bundle) -> Iterator[str]:
    """For each outcome that was observed, the first expectation that it fails."""
    for number, feed in enumerate(bundle.feeds, start=1):
        with_values = [expected for expected in feed.expected if not expected.has_digests]
        for outcome in feed.observed:
            findings = (judge(outcome, expected, bundle.policy) for expected in with_values)
            if finding := next(filter(None, findings), None):
                yield from finding_details(f"{outcome.source}, feed {number}: {finding.message}", finding.differences)


def issue_body(bundle: Bundle, file_name: str) -> str:
    parts = ["### To reproduce", "With the attached bundle:", _fenced([_command(bundle, file_name)], "sh")]
    if findings := list(_findings(bundle)):
        parts += ["### What went wrong", _fenced(findings)]
    parts += ["### The bundle", _fenced(fact_lines(bundle_facts(bundle)))]
    if bundle.program.op_counts().total() <= _MOST_SHOWN_OPS:
        parts += ["### The program", _fenced(listing(bundle.program))]
    return "\n\n".join(parts)
