"""Making a user's text safe to print. It must not drive the terminal, or start a line that passes for ours."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from reprokit.formats.text import printable


def one_line(text: str) -> str:
    """`text` with line breaks and all other control characters spelled out."""
    return text if text.isprintable() else printable(text).replace("\n", r"\n")


def message_lines(text: str) -> list[str]:
    """For text that is meant to have several lines. Each after the first is marked as a continuation."""
    first, *rest = map(one_line, text.rstrip("\n").split("\n"))
    return [first, *(f"  | {line}" for line in rest)]


def listed(items: Sequence[str], most: int = 12) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more or "none"


def strict_json(value: Any) -> Any:
    """JSON has no NaN and no infinity, so those become null."""
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(strict_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_text(document: Any) -> str:
    """In ASCII, so that every name arrives unchanged whatever the terminal's encoding. orjson cannot write that."""
    return json.dumps(strict_json(document), indent=2, allow_nan=False)
