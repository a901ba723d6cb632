"""The results of a replay as lines of text."""

from collections.abc import Sequence

from reprokit.judging.differences import Difference
from reprokit.judging.statuses import FAILURES, KNOWN_FAILURE, NOT_RUN, PASSED, TIMEOUT, UNCHECKED
from reprokit.replaying.suite import Report
from reprokit.replaying.verdict import Failure, Result
from reprokit.reports.text import message_lines, one_line

_STATUS_WORDS = {UNCHECKED: "could not be checked", KNOWN_FAILURE: "known failure", TIMEOUT: "time-out"}
_MOST_LISTED_PASSES = 40


def status_word(status: str) -> str:
    return _STATUS_WORDS.get(status, status)


def is_worth_listing(result: Result, total: int) -> bool:
    """In a long run of `total` cases, plain passes are only counted."""
    is_routine = result.status == PASSED and not result.notes and total > _MOST_LISTED_PASSES
    return not is_routine and result.status != NOT_RUN


def finding_details(message: str, differences: Sequence[Difference]) -> list[str]:
    lines = message_lines(message) if message else []
    return lines + [one_line(f"output {difference.output!r}: {difference.message}") for difference in differences]


def result_parts(result: Result) -> list[tuple[str, list[Difference]]]:
    """The message and the differences of each feed and expectation that fails, after whatever else the result says."""

    def heading(failure: Failure) -> str:
        # Where the failures are not all alike, each says which kind it is.
        kind = f"{status_word(KNOWN_FAILURE if failure.is_known else failure.status)}: "
        is_alike = result.status == (KNOWN_FAILURE if failure.is_known else failure.status)
        return f"feed {failure.feed}: " * bool(failure.feed) + kind * (not is_alike) + failure.message

    parts = [(heading(failure), failure.differences) for failure in result.failures]
    is_repeated = result.status in (*FAILURES, KNOWN_FAILURE) and any(
        failure.message == result.message for failure in result.failures
    )
    if is_repeated or not (result.message or result.differences):
        return parts
    return [(f"feed {result.feed}: " * bool(result.feed) + result.message, [] if parts else result.differences), *parts]


def result_details(result: Result) -> list[str]:
    lines = [line for part in result_parts(result) for line in finding_details(*part)]
    return lines + [line for note in result.notes for line in message_lines(f"note: {note}")]


def summary(report: Report) -> list[str]:
    ran = dict.fromkeys(result.backend for result in report.results if result.status != UNCHECKED)
    changes = dict.fromkeys(change for result in report.results for change in result.environment_changes)
    counts = [f"{count} {status_word(status)}" for status, count in report.counts.most_common()]
    lines = [
        *(f"Environment: {change}." for change in changes),
        f"Ran: {', '.join(ran) or 'nothing'}.",
        *(f"Did not run: {name}, as {why}" for name, why in report.not_run.items()),
        ", ".join(counts) or "No bundles in this shard.",
    ]
    return list(map(one_line, lines))
