"""A bundle as the body of an issue. Whatever comes from the bundle goes in code blocks, so it stays text."""

import shlex
from collections.abc import Iterator

from reprokit.bundles.bundle import Bundle
from reprokit.formats.text import to_text
from reprokit.judging.judge import judge
from reprokit.reports.lines import bundle_facts, fenced, finding_details

_MOST_SHOWN_OPS = 40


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
    parts = ["### To reproduce", "With the attached bundle:", fenced(_command(bundle, file_name), "sh")]
    if findings := "\n".join(_findings(bundle)):
        parts += ["### What went wrong", fenced(findings)]
    parts += ["### The bundle", fenced("\n".join(f"{name}: {text}" for name, text in bundle_facts(bundle)))]
    if bundle.program.op_counts().total() <= _MOST_SHOWN_OPS:
        parts += ["### The program", fenced(to_text(bundle.program))]
    return "\n\n".join(parts)
