"""A bundle as the body of an issue. Whatever comes from the bundle goes in code blocks, so it stays text."""

import shlex

from reprokit.bundles.bundle import Bundle
from reprokit.bundles.reports.lines import bundle_facts, fenced, finding_details
from reprokit.bundles.verdict import judge
from reprokit.formats.text import to_text

_MOST_SHOWN_OPS = 40


def issue_body(bundle: Bundle, file_name: str) -> str:
    backends = dict.fromkeys([*bundle.failures, *bundle.known_failures])
    command = ["reprokit", "replay", f"./{file_name}" if file_name.startswith("-") else file_name]
    parts = [
        "### To reproduce",
        "With the attached bundle:",
        fenced(shlex.join(command + [w for name in backends for w in ("-b", name)]), "sh"),
    ]
    lines = []
    for number, feed in enumerate(bundle.feeds, start=1):
        for outcome in feed.observed:
            if finding := next(
                filter(
                    None,
                    (judge(outcome, expected, bundle.policy) for expected in feed.expected if not expected.has_digests),
                ),
                None,
            ):
                lines += finding_details(f"{outcome.source}, feed {number}: {finding.message}", finding.differences)
    if lines:
        parts += ["### What went wrong", fenced("\n".join(lines))]
    parts += ["### The bundle", fenced("\n".join(f"{name}: {text}" for name, text in bundle_facts(bundle)))]
    if bundle.program.op_counts().total() <= _MOST_SHOWN_OPS:
        parts += ["### The program", fenced(to_text(bundle.program))]
    return "\n\n".join(parts)
