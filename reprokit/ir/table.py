"""The canonical table: any set of saveable values as flat columns, with objects made only on demand.

Entries are numbered in order of first reference: first from the roots, then from each entry's children in turn.
That order, and the absence of duplicates, can be checked with a few array operations.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from reprokit.errors import FormatError
from reprokit.ir import entries
from reprokit.ir.context import Digestible, sorted_items
from reprokit.ir.digests import Digest
from reprokit.ir.entries import Payload
from reprokit.ir.tensors import adopt_array, tensor_digest
from reprokit.runtime import paused_collector

INDEX = "<i4"
COLUMNS = {"tag": INDEX, "integers": "<i8", "floats": "<f8", "sizes": INDEX, "children": INDEX}
MAXIMUM_DEPTH = 10_000
_MISSING: Any = object()


@dataclass(eq=False)
class Table:
    tags: list[str]
    tag: np.ndarray
    """For each entry, an index into `tags`. The tag says from which column the entry takes its next item."""
    integers: np.ndarray
    floats: np.ndarray
    strings: list[str]
    sizes: np.ndarray
    children: np.ndarray
    tensors: list[np.ndarray]
    programs: list[Digestible]
    frozen: bool = False
    """Whether dictionaries come back read-only, as they do inside a program."""
    _objects: dict[int, Any] = field(default_factory=dict, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_table, ({f.name: getattr(self, f.name) for f in fields(self) if f.name != "_objects"},)

    def add_to(self, digest: Digest, structural: bool, map_free_vars: bool = False) -> Digest:
        digest.strings(self.tags)
        for name, dtype in COLUMNS.items():
            digest.numbers(getattr(self, name), dtype)
        digest.strings(self.strings).raw(b"".join(map(tensor_digest, self.tensors)))
        return digest.raw(b"".join(p.digest(structural=structural, map_free_vars=map_free_vars) for p in self.programs))

    def is_all_structure(self) -> bool:
        """Whether encoding the same values for their structure alone would give this very table."""
        return not self.programs and not any(re.search(r"[~^]|^list$|^\*", tag) for tag in self.tags)

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each entry its payload column and its position there, and where each run of children starts."""
        payloads = np.array([entries.payload_of(tag) for tag in self.tags], np.int8)[self.tag]
        positions = np.zeros(len(payloads), np.int32)
        columns: tuple[Any, ...] = (self.integers, self.floats, self.strings, self.tensors, self.programs, self.sizes)
        for payload, column in zip(list(Payload)[1:], columns, strict=True):
            where = np.flatnonzero(payloads == payload)
            if len(where) != len(column):
                raise FormatError(f"a table has {len(column)} {payload.name.lower()} for {len(where)} entries.")
            positions[where] = np.arange(len(where), dtype=np.int32)
        return payloads, positions, offsets(self.sizes)

    def get(self, entry: int) -> Any:
        """The object for one entry."""
        made = self._objects
        if entry in made:
            return made[entry]
        payloads, positions, starts = (column.data for column in self._layout)
        tag, children = self.tag.data, self.children.data
        columns = (None, self.integers.data, self.floats.data, self.strings, self.tensors, self.programs)
        pending = [entry]
        while pending:
            current = pending.pop()
            if current in made:
                continue
            payload, position = payloads[current], positions[current]
            if payload == Payload.CHILDREN:
                inner = children[starts[position] : starts[position + 1]]
                if missing := [child for child in inner if child not in made]:
                    pending += [current, *missing]
                    continue
                content: Any = [made[child] for child in inner]
            else:
                content = columns[payload][position] if payload else None  # type: ignore[index]
            made[current] = entries.rebuild(self.tags[tag[current]], content, self.frozen)
        return made[entry]

    def get_all(self) -> list[Any]:
        """The object for every entry. Plain numbers and strings are made in bulk."""
        objects = np.full(len(self.tag), _MISSING, object)
        positions = self._layout[1]
        for number, tag in enumerate(self.tags):
            if tag in entries.BULK:
                where = np.flatnonzero(self.tag == number)
                objects[where] = np.fromiter(entries.BULK[tag](self, positions[where]), object, len(where))
        result: list[Any] = objects.tolist()
        starts, children = self._layout[2].tolist(), self.children.tolist()
        tuples = self.tag == (self.tags.index("tuple") if "tuple" in self.tags else -1)
        # Children mostly come after their parent, so going backwards finds them made.
        for entry, position in zip(
            *(c[::-1].tolist() for c in (np.flatnonzero(tuples), positions[tuples])), strict=True
        ):
            inner = children[starts[position] : starts[position + 1]]
            result[entry] = tuple([self.get(child) if result[child] is _MISSING else result[child] for child in inner])
        return [self.get(entry) if made is _MISSING else made for entry, made in enumerate(result)]

    def validate(self, roots: np.ndarray) -> bool:
        """Refuse a table that is not well formed. Return whether it is also canonical."""
        require_range(self.tag, len(self.tags), "a tag")
        require_range(roots, len(self.tag), "a table entry")
        require_range(self.children, len(self.tag), "a table entry")
        require_counts(self.sizes, len(self.children), "children")
        payloads, positions, _ = self._layout
        self._refuse_cycles(np.flatnonzero(payloads == Payload.CHILDREN))
        canonical = first_use_order(self.tag, len(self.tags)) and len(set(self.tags)) == len(self.tags)
        canonical &= entries.plain_numbers(self.integers, self.floats)
        if "float32" in self.tags:
            narrow = self.floats[positions[self.tag == self.tags.index("float32")]]
            with np.errstate(all="ignore"):
                canonical &= bool((narrow.astype(np.float32) == narrow).all())
        needs_check = np.array([tag not in entries.ALWAYS_VALID for tag in self.tags], bool)
        for entry in np.flatnonzero(needs_check[self.tag]).tolist():
            canonical &= self._is_spelled_canonically(entry)
        in_order = first_use_order(np.concatenate([roots, self.children]), len(self.tag))
        return canonical and in_order and not self._may_have_duplicates()

    def _is_spelled_canonically(self, entry: int) -> bool:
        payloads, positions, starts = self._layout
        tag, _, content = entries.describe(self.get(entry), structural=False)
        position = positions[entry]
        if payloads[entry] == Payload.CHILDREN:
            stored = map(self.get, self.children[starts[position] : starts[position + 1]].tolist())
            same = all(type(a) is type(b) for a, b in zip(content, stored, strict=False))
            if tag == "dict":
                keys = [self.get(key) for key in self.children[starts[position] : starts[position + 1] : 2].tolist()]
                same = keys == [key for key, _ in sorted_items(self.get(entry))]
        else:
            same = payloads[entry] != Payload.STRINGS or content == self.strings[position]
        return same and tag == self.tags[self.tag[entry]]

    def _refuse_cycles(self, composites: np.ndarray) -> None:
        parents, children = np.repeat(composites, self.sizes), self.children
        for _ in range(MAXIMUM_DEPTH):
            # Each round drops the edges into entries that have no edges left.
            is_parent = np.zeros(len(self.tag), bool)
            is_parent[parents] = True
            keep = is_parent[children]
            if not keep.any():
                return
            if keep.all():
                raise FormatError("a table entry contains itself.")
            parents, children = parents[keep], children[keep]
        raise FormatError(f"values are nested more than {MAXIMUM_DEPTH} deep.")

    def _may_have_duplicates(self) -> bool:
        """Compares 64-bit summaries. A false alarm only costs a rebuild."""
        payloads, _, starts = self._layout
        summaries = np.zeros(len(self.tag), np.uint64)
        summaries[payloads == Payload.INTEGERS] = self.integers.view(np.uint64)
        summaries[payloads == Payload.FLOATS] = self.floats.view(np.uint64)
        digests: tuple[Any, Any] = (
            list(map(tensor_digest, self.tensors)),
            [p.digest(structural=False) for p in self.programs],
        )
        for payload, items in zip(list(Payload)[3:6], (self.strings, *digests), strict=True):
            summaries[payloads == payload] = np.fromiter(map(hash, items), np.int64, len(items)).view(np.uint64)
        places = np.arange(len(self.children)) - np.repeat(starts[:-1], self.sizes)
        running = np.zeros(len(places) + 1, np.uint64)
        np.cumsum(_scramble((places << 32 | self.children).view(np.uint64) + np.uint64(1)), out=running[1:])
        summaries[payloads == Payload.CHILDREN] = np.diff(running[starts])
        has_identity = np.array([tag.startswith("*") for tag in self.tags], bool)[self.tag]
        summaries = np.sort((_scramble(summaries) + self.tag.astype(np.uint64))[~has_identity])
        return bool((summaries[1:] == summaries[:-1]).any())


def _unpickle_table(columns: dict[str, Any]) -> Table:
    columns["tensors"] = list(map(adopt_array, columns["tensors"]))
    return Table(**columns)


def _scramble(values: np.ndarray) -> np.ndarray:
    values = values * np.uint64(0x9E3779B97F4A7C15)
    return (values ^ values >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)


def offsets(counts: np.ndarray) -> np.ndarray:
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def require_range(column: np.ndarray, limit: int, what: str, lowest: int = 0) -> None:
    if len(column) and (column.min() < lowest or column.max() >= limit):
        wrong = column[(column < lowest) | (column >= limit)][0]
        raise FormatError(f"it refers to {what} numbered {wrong}, and there are {limit}.")


def require_counts(counts: np.ndarray, total: int, what: str) -> None:
    if counts.min(initial=0) < 0 or counts.sum(dtype=np.int64) != total:
        raise FormatError(f"the counts of {what} do not add up to the {total} that are stored.")


def first_use_order(references: np.ndarray, count: int) -> bool:
    """Whether `references` reaches 0, 1, 2 and so on in that order, and leaves none out."""
    if not len(references):
        return count == 0
    highest = np.maximum.accumulate(references)
    return bool(highest[0] == 0 and highest[-1] == count - 1 and np.diff(highest).max(initial=0) <= 1)


def encode(
    values: Sequence[Any], *, structural: bool = False, map_free_vars: bool = False, frozen: bool = False
) -> tuple[Table, np.ndarray]:
    """A table of `values`, and the entry of each. With `structural`, all that is not structure is left out."""
    with paused_collector():
        records, roots = entries.collect(values, structural, map_free_vars)
        order = list(dict.fromkeys(roots))
        numbers = {record: number for number, record in enumerate(order)}
        tags: dict[str, int] = {}
        tag_column, children = [], []
        columns: list[list[Any]] = [[] for _ in Payload]
        for record in order:
            tag, payload, content = records[record]
            tag_column.append(tags.setdefault(tag, len(tags)))
            if payload == Payload.CHILDREN:
                for child in content:
                    if child not in numbers:
                        numbers[child] = len(order)
                        order.append(child)
                    children.append(numbers[child])
                content = len(content)
            columns[payload].append(content)
        _, integers, floats, strings, tensors, programs, sizes = columns
        table = Table(
            list(tags), np.array(tag_column, INDEX), np.array(integers, "<i8"), np.array(floats, "<f8"), strings,
            np.array(sizes, INDEX), np.array(children, INDEX), tensors, programs, frozen,
        )  # fmt: skip
        return table, np.array([numbers[root] for root in roots], INDEX)
