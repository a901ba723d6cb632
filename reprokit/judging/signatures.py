"""A failure's signature: a short text that is the same for two failures of one kind."""

from __future__ import annotations

import re
from collections.abc import Sequence

from reprokit.judging.differences import Difference
from reprokit.judging.statuses import CRASH, TIMEOUT

# Bundles store signatures, so a change to this pattern would turn their known failures into new ones.
_NAME_OR_NUMBER = re.compile(r"""'[^']*'|"[^"]*"|\([^()]*\)|\[[^][]*\]|\{[^{}]*\}|\b0x\w+|-?\b\d[\d.e+-]*""")
_LONGEST_ERROR = 200


def failure_signature(status: str, message: str, differences: Sequence[Difference] = ()) -> str:
    """Which outputs differ and how, or the first line of the message without its names and numbers."""
    if differences:
        kinds = {f"{difference.kind.replace('digest', 'values')} of {difference.output}" for difference in differences}
        return "differs: " + ", ".join(sorted(kinds))
    if status == TIMEOUT:
        return status
    if status == CRASH:
        return f"{status}: {message}"
    first_line = message.strip().partition("\n")[0]
    return f"{status}: {_NAME_OR_NUMBER.sub('_', first_line)[:_LONGEST_ERROR]}"


def without_particulars(message: str) -> str:
    """A whole message without the names, numbers and paths that vary between machines and between builds."""
    words = (word for line in message.splitlines() for word in _NAME_OR_NUMBER.sub("_", line).split())
    return " ".join("_" if "/" in word or "\\" in word or word == "..." else word for word in words)
