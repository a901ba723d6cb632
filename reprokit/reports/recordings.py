"""What `record` and `run` say."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from reprokit.errors import counted
from reprokit.files import PathLike
from reprokit.ir.values import as_python, with_text
from reprokit.reports.contents import describe_value
from reprokit.reports.results import finding_details, status_word
from reprokit.reports.text import message_lines

if TYPE_CHECKING:
    from reprokit.replaying.recording import Recording


def recording_lines(recording: Recording, what_was_done: str) -> list[str]:
    feeds = recording.bundle.feeds
    sources = dict.fromkeys(outcome.source for feed in feeds for outcome in (*feed.expected, *feed.observed))
    lines = [line for note in recording.notes for line in message_lines(note)]
    lines.append(f"{what_was_done}: {counted(len(feeds), 'feed')}, with outputs: {', '.join(sources)}.")
    for name, finding in recording.findings.items():
        known = ", and is marked as a known failure" * (name in recording.bundle.known_failures)
        lines.append(f"{name} fails this bundle{known} ({status_word(finding.status)}):")
        lines += [f"  {line}" for line in finding_details(finding.message, finding.differences)]
    return lines


def output_lines(outputs: Mapping[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        # `str` would print a single string without quotes or escapes.
        return np.array2string(with_text(value)) if isinstance(value, np.ndarray) else str(as_python(value, None))

    return [line for name, value in outputs.items() for line in (f"{name}:", *shown(value).split("\n"))]


def written_outputs(outputs: Mapping[str, Any], path: PathLike) -> str:
    return f"Wrote {path}: " + ", ".join(f"{name} {describe_value(value)}" for name, value in outputs.items())
