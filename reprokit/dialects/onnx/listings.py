"""Notes on the order and the repeats in a file's lists of nodes, attributes, initializers and values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from reprokit.ir.graph import EMPTY
from reprokit.ir.program import Program

Listing = Sequence[str | tuple[str, Any]]
"""The names in a repeated field, in the file's order. An entry that a later one of its name hides is (name, entry)."""
LISTED = "listed"
"""On a region: a `Listing` for each repeated field whose order is not the writer's own."""
REUSED_NAMES = "reused_names"
"""On a region: the names of its own values that a graph around it has too."""
FILE_POSITION = "file_position"
"""On each op of a graph whose nodes were not sorted."""
ATTRIBUTE_ORDER, ATTRIBUTE_NOTES = "attribute_order", "attributes"
"""On an op, or on a function's body for its defaults: a `Listing`, and the notes of each attribute by name."""


def lists_initializers_as_inputs(model: Any) -> bool:
    """Up to IR version 3, the standard requires that."""
    return bool(0 < model.ir_version < 4)


def listing_of(messages: Sequence[Any], names: Sequence[str], read_hidden: Callable[[Any], Any]) -> list[Any]:
    """The `Listing` of `messages`, which have these names. `read_hidden(message)` gives the entry for a hidden one."""
    last = {name: position for position, name in enumerate(names)}
    return [
        name if last[name] == position else (name, read_hidden(message))
        for position, (name, message) in enumerate(zip(names, messages, strict=True))
    ]


def names_in(listing: Listing) -> list[str]:
    return [entry if isinstance(entry, str) else entry[0] for entry in listing]


def in_listed_order[Item](items: Mapping[str, Item], listing: Listing) -> Iterator[tuple[str, Item, Any]]:
    """Each name with its item and None, and each hidden entry with its name and the item that hides it.

    Entries whose item is gone are left out, and items that are not listed come last.
    """
    for entry in listing:
        name, hidden = (entry, None) if isinstance(entry, str) else entry
        if name in items:
            yield name, items[name], hidden
    listed = {entry for entry in listing if isinstance(entry, str)}
    yield from ((name, item, None) for name, item in items.items() if name not in listed)


def listed_outputs(program: Program) -> list[str]:
    """The names of the written model's outputs, which repeat where the user's file repeated them."""
    names = names_in(program.body.notes.get(LISTED, EMPTY).get("output", ()))
    return names if tuple(dict.fromkeys(names)) == program.output_names else list(program.output_names)
