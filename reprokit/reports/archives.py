"""An archive's entries as lines of text."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from reprokit.bundles.archive import Entry


def counted_entries(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"


def _entry_line(entry: Entry) -> str:
    cells = [entry.identity[:12], Path(entry.path).name, entry.status, entry.title, *(f"#{tag}" for tag in entry.tags)]
    return "  " + "  ".join(filter(None, cells))


def entry_groups(entries: Iterable[Entry]) -> list[tuple[str, list[str]]]:
    """A heading for each way of failing, with a line for each entry. The largest group comes first."""
    groups = defaultdict(list)
    for entry in entries:
        groups["; ".join(entry.signatures) or "no failure recorded"].append(_entry_line(entry))
    return [(f"{name} ({len(lines)})", lines) for name, lines in sorted(groups.items(), key=lambda own: -len(own[1]))]
