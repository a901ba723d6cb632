"""The report of `doctor --check`. It is meant for a public issue, so it is short and names no path or user."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from reprokit.judging.statuses import NOT_RUN, PASSED
from reprokit.privacy import anonymous_text
from reprokit.reports.results import status_word
from reprokit.selfcheck.checking import SelfCheck, Verdict

_MOST_LISTED = 8
_CONCLUSIONS = {
    0: "Every backend that ran gives the pinned bits.",
    1: "This machine does NOT give the pinned bits. Please send this report in an issue.",
    2: "The check is incomplete.",
}


def _failure_lines(verdicts: Mapping[str, Verdict]) -> list[str]:
    """Programs that fail alike share a line."""
    alike = defaultdict(list)
    for name, verdict in verdicts.items():
        if verdict.status != PASSED:
            alike[verdict].append(name)
    lines = [
        f"  {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {anonymous_text(verdict.message)}"
        for verdict, names in alike.items()
    ]
    return lines[:_MOST_LISTED] + ["  ..."] * (len(lines) > _MOST_LISTED)


def fact_lines(facts: Mapping[str, str]) -> list[str]:
    return [f"{name:<14} {text}" for name, text in facts.items()]


def check_lines(facts: Mapping[str, str], check: SelfCheck) -> list[str]:
    lines = [*fact_lines({name: anonymous_text(text) for name, text in facts.items()}), ""]
    for backend, verdicts in check.verdicts.items():
        counts = Counter(verdict.status for verdict in verdicts.values())
        summary = ", ".join(f"{count} {status_word(status)}" for status, count in counts.most_common())
        lines += [*fact_lines({backend: summary}), *_failure_lines(verdicts)]
    for backend, (status, reason) in check.not_started.items():
        word = "not run" if status == NOT_RUN else status_word(status)
        lines += fact_lines({backend: f"{word}: {anonymous_text(reason)}"})
    return [*lines, _CONCLUSIONS[check.exit_status]]
