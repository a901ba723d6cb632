"""A bundle as the body of an issue. Whatever comes from the bundle goes in code blocks, so it stays text."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from reprokit.bundles.bundle import Bundle, Feed
from reprokit.errors import ReprokitError
from reprokit.judging.judge import Judge
from reprokit.privacy import anonymous_text
from reprokit.replaying.anonymizing import anonymous_bundle
from reprokit.reports.contents import fact_lines, listing, recorded_facts, written_facts
from reprokit.reports.results import finding_details
from reprokit.reports.standalone.exporting import failing_runtimes, script_for_issue
from reprokit.reports.text import one_line
from reprokit.runtimes.spec import DEBUG_TIMEOUT
from reprokit.runtimes.workers import Lost, Workers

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


def _findings(bundle: Bundle, backend: str) -> Iterator[str]:
    """Each expectation that a backend's recorded outcomes fail. The judge may run the program to find out."""
    judge = Judge(bundle.program, bundle.policy, bundle.seed, bundle.functions)
    for number, feed in enumerate(bundle.feeds, start=1):
        for outcome in (own for own in (*feed.observed, *feed.expected) if own.source == backend):
            others = [expected for expected in feed.expected if expected is not outcome]
            if outcome.has_digests:
                outcome = replace(outcome, outputs=judge.values_of(outcome, feed.inputs))
            for finding in judge.check(outcome, Feed(feed.inputs, others)).findings:
                message = anonymous_text(finding.message, bundle.program)
                yield from finding_details(f"{backend}, feed {number}: {message}", finding.differences)


def _details(bundle: Bundle) -> dict[str, list[str]]:
    """By backend. One whose findings cannot be worked out on this machine is left out."""
    details = {}
    for backend in bundle.failures | bundle.known_failures:
        with suppress(ReprokitError):
            details[backend] = list(_findings(bundle, backend))
    return details


def _script(task: tuple[Bundle, float | None]) -> str | None:
    """For the first failure that can have one."""
    bundle, timeout = task
    for name in failing_runtimes(bundle):
        with suppress(ReprokitError):
            if script := script_for_issue(bundle, name, timeout):
                return script
    return None


def _what_went_wrong(bundle: Bundle, answer: dict[str, list[str]] | Lost) -> Iterator[str]:
    """Where there are no details, the recorded signature still says what failed."""
    signatures = bundle.failures | bundle.known_failures
    details = {} if isinstance(answer, Lost) else answer
    for backend, signature in signatures.items():
        yield from details.get(backend) or [f"{backend}: {anonymous_text(signature, bundle.program)}"]
    if isinstance(answer, Lost):
        yield f"The details need a run of the program, but {answer.message}."


def issue_body(
    bundle: Bundle, file_name: str, timeout: float | None = DEBUG_TIMEOUT, imports: Sequence[str] = ()
) -> str:
    """Paths and user names are left out, also if the bundle was stored with them. The user's own words stay."""
    bundle = anonymous_bundle(bundle)
    details: dict[str, list[str]] | Lost = {}
    script = None
    if bundle.failures or bundle.known_failures:
        # The program may be a stranger's, and may loop for ever or use all the memory.
        with Workers(1, timeout, imports) as workers:
            details = workers.call(_details, bundle)
            script = None if isinstance(details, Lost) else workers.call(_script, (bundle, timeout))
    parts, command = ["### To reproduce"], _fenced([_command(bundle, file_name)], "sh")
    if isinstance(script, str):
        parts += ["This script needs only the runtime and NumPy:", _fenced(script.rstrip().split("\n"), "python")]
    parts += ["Or, with reprokit and the attached bundle:" if parts[1:] else "With the attached bundle:", command]
    if findings := list(_what_went_wrong(bundle, details)):
        parts += ["### What went wrong", _fenced(findings)]
    facts = [(name, anonymous_text(text, bundle.program)) for name, text in recorded_facts(bundle)]
    parts += ["### The bundle", _fenced(fact_lines([*written_facts(bundle), *facts]))]
    if bundle.program.op_counts().total() <= _MOST_SHOWN_OPS:
        parts += ["### The program", _fenced(listing(bundle.program))]
    return "\n\n".join(parts)
