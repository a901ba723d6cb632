"""What two failures share if they are the same failure."""

from __future__ import annotations

import re
from collections.abc import Sequence

from reprokit.judging.comparison import Difference


def failure_signature(status: str, message: str, differences: Sequence[Difference] = ()) -> str:
    """What two failures share if they are the same failure. Names and numbers are left out of a message."""
    if differences:
        return "differs: " + ", ".join(
            sorted({f"{d.kind.replace('digest', 'values')} of {d.output}" for d in differences})
        )
    if status == "timeout":
        return status
    words = re.sub(
        r"""'[^']*'|"[^"]*"|\([^()]*\)|\[[^][]*\]|\{[^{}]*\}|\b0x\w+|-?\b\d[\d.e+-]*""",
        "_",
        message.strip().partition("\n")[0],
    )
    return f"{status}: {message if status == 'crash' else words[:200]}"
