"""The canonical table: any set of saveable values as flat columns, with objects made only on demand.

Entries are numbered in order of first reference: first from the roots, then from each entry's children in turn.
That order, and the absence of duplicates, can be checked with a few array operations.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from reprokit.errors import FormatError
from reprokit.ir import entries
from reprokit.ir.context import Digestible, sorted_items
from reprokit.ir.digests import Digest
from reprokit.ir.entries import CHILDREN, FLOATS, INTEGERS, NOTHING, PAYLOAD_NAMES, PROGRAMS, STRINGS, TENSORS
from reprokit.ir.tensors import adopt_array, tensor_digest
from reprokit.limits import require_few_repeats

INDEX = "<i4"
COLUMNS = {"tag": INDEX, "integers": "<i8", "floats": "<f8", "sizes": INDEX, "children": INDEX}
MAXIMUM_DEPTH = 10_000
_FAR_TOO_MANY = 2.0**100
_MISSING: Any = object()
_NOT_ONLY_STRUCTURE = re.compile(r"[~^]|^list$|^\*")
# Loop expressions and variables are walked once however often they are shared. Anything else is walked as a tree.
_WALKED_ONCE = ("loops.Expr(", "loops.Binder(", "*loops.")
_MADE_IN_BULK: dict[str, Callable[[Table, np.ndarray], Iterable[Any]]] = {
    "int": lambda table, positions: table.integers[positions].tolist(),
    "float": lambda table, positions: table.floats[positions].tolist(),
    "float32": lambda table, positions: iter(table.floats[positions].astype(np.float32)),
    "string": lambda table, positions: map(table.strings.__getitem__, positions.tolist()),
}


class _Layout(NamedTuple):
    payloads: np.ndarray
    positions: np.ndarray
    """For each entry, its place in the column of its payload."""
    starts: np.ndarray
    """Where each run of children starts, and then where the last one ends."""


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
        names = [declared.name for declared in fields(self) if declared.name != "_objects"]
        return _unpickle_table, ({name: getattr(self, name) for name in names},)

    def add_to(self, digest: Digest, structural: bool, map_free_vars: bool = False) -> Digest:
        digest.strings(self.tags)
        for name, dtype in COLUMNS.items():
            digest.numbers(getattr(self, name), dtype)
        digest.strings(self.strings).raw(b"".join(map(tensor_digest, self.tensors)))
        inner = [program.digest(structural=structural, map_free_vars=map_free_vars) for program in self.programs]
        return digest.raw(b"".join(inner))

    def is_all_structure(self) -> bool:
        """Whether the table has nothing that structural equality ignores, so that it can be digested as it is."""
        return not self.programs and not any(map(_NOT_ONLY_STRUCTURE.search, self.tags))

    def is_tagged(self, *prefixes: str) -> np.ndarray:
        """For each entry, whether its tag starts with one of `prefixes`."""
        return np.array([tag.startswith(prefixes) for tag in self.tags], bool)[self.tag]

    def _entries_of(self, tag: str) -> np.ndarray:
        return (self.tag == (self.tags.index(tag) if tag in self.tags else -1)).nonzero()[0]

    @cached_property
    def _layout(self) -> _Layout:
        payloads = np.array(list(map(entries.payload_of, self.tags)), np.int8)[self.tag]
        positions = np.zeros(len(payloads), np.int32)
        counts = np.bincount(payloads, minlength=len(PAYLOAD_NAMES)).tolist()
        columns: tuple[Any, ...] = (self.integers, self.floats, self.strings, self.tensors, self.programs, self.sizes)
        for payload, stored in enumerate(map(len, columns), start=INTEGERS):
            if stored != counts[payload]:
                raise FormatError(f"a table has {stored} {PAYLOAD_NAMES[payload]} for {counts[payload]} entries.")
            if stored:
                positions[payloads == payload] = np.arange(stored, dtype=np.int32)
        return _Layout(payloads, positions, offsets(self.sizes))

    def get(self, entry: int) -> Any:
        """The object for one entry."""
        made = self._objects
        if entry in made:
            return made[entry]
        # Indexing a memoryview gives a Python number, and is faster than indexing an array.
        layout = self._layout
        payloads, positions, starts = layout.payloads.data, layout.positions.data, layout.starts.data
        tag, children = self.tag.data, self.children.data
        columns: tuple[Any, ...] = (
            None,
            self.integers.data,
            self.floats.data,
            self.strings,
            self.tensors,
            self.programs,
        )
        pending = [entry]
        while pending:
            current = pending.pop()
            if current in made:
                continue
            payload, position = payloads[current], positions[current]
            if payload == CHILDREN:
                inner = children[starts[position] : starts[position + 1]]
                if missing := [child for child in inner if child not in made]:
                    pending += [current, *missing]
                    continue
                content: Any = [made[child] for child in inner]
            else:
                content = None if payload == NOTHING else columns[payload][position]
            made[current] = entries.rebuild(self.tags[tag[current]], content, self.frozen)
        return made[entry]

    def get_all(self) -> list[Any]:
        """The object for every entry. Plain numbers and strings are made in bulk."""
        objects = np.full(len(self.tag), _MISSING, object)
        positions = self._layout.positions
        for tag in _MADE_IN_BULK.keys() & self.tags:
            where = self._entries_of(tag)
            objects[where] = np.fromiter(_MADE_IN_BULK[tag](self, positions[where]), object, len(where))
        result: list[Any] = objects.tolist()
        starts, children = self._layout.starts.tolist(), self.children.tolist()
        # Children mostly come after their parent, so in reverse order they are already built when it needs them.
        tuples = self._entries_of("tuple")[::-1]
        for entry, position in zip(tuples.tolist(), positions[tuples].tolist(), strict=True):
            inner = children[starts[position] : starts[position + 1]]
            result[entry] = tuple([self.get(child) if result[child] is _MISSING else result[child] for child in inner])
        return [self.get(entry) if made is _MISSING else made for entry, made in enumerate(result)]

    def validate(self, roots: np.ndarray) -> bool:
        """Refuse a table that is not well formed. Return whether it is also canonical."""
        count = len(self.tag)
        references = np.concatenate([roots, self.children])
        require_range(self.tag, len(self.tags), "a tag")
        require_range(references, count, "a table entry")
        require_counts(self.sizes, len(self.children), "children")
        positions = self._layout.positions
        if not count:
            return not self.tags
        if len(self.children):
            self._validate_nesting()
        canonical = names_in_first_use_order(self.tag, self.tags) and entries.plain_numbers(self.integers, self.floats)
        if "float32" in self.tags:
            narrow = self.floats[positions[self._entries_of("float32")]]
            with np.errstate(all="ignore"):
                canonical &= bool((narrow.astype(np.float32) == narrow).all())
        needs_check = np.array([tag not in entries.ALWAYS_VALID for tag in self.tags], bool)
        for entry in needs_check[self.tag].nonzero()[0].tolist():
            canonical &= self._is_spelled_canonically(entry)
        if not (canonical and first_use_order(references, count)):
            return False
        # If every entry has a different tag, there can be no duplicates.
        return count == len(self.tags) or not self._may_have_duplicates()

    def _is_spelled_canonically(self, entry: int) -> bool:
        payloads, positions, starts = self._layout
        tag, _, content = entries.describe(self.get(entry), structural=False)
        position = positions[entry]
        if tag != self.tags[self.tag[entry]]:
            return False
        if payloads[entry] != CHILDREN:
            return bool(payloads[entry] != STRINGS or content == self.strings[position])
        stored = list(map(self.get, self.children[starts[position] : starts[position + 1]].tolist()))
        if tag == "dict":
            return stored[::2] == [key for key, _ in sorted_items(self.get(entry))]
        # A class may convert a field as it is restored, such as an int to a float.
        return list(map(type, content)) == list(map(type, stored))

    def _validate_nesting(self) -> None:
        """Refuse entries that contain themselves, are nested too deeply, or unfold to too many repeats."""
        count = len(self.tag)
        parents, children = (self._layout.payloads == CHILDREN).nonzero()[0].repeat(self.sizes), self.children
        is_walked_once = self.is_tagged(*_WALKED_ONCE)
        unfolded = np.ones(count)
        for _ in range(MAXIMUM_DEPTH):
            # A topological sort from the leaves: once all children of an entry are done, its size as a tree is known.
            is_parent = np.zeros(count, bool)
            is_parent[parents] = True
            keep = is_parent[children]
            finished = children[~keep]
            if not len(finished):
                raise FormatError("a table entry contains itself.")
            unfolded += np.bincount(parents[~keep], np.minimum(unfolded[finished], _FAR_TOO_MANY), count)
            unfolded[is_walked_once] = 1
            if len(finished) == len(children):
                require_few_repeats(unfolded.max() - 1 - len(self.children))
                return
            parents, children = parents[keep], children[keep]
        raise FormatError(f"values are nested more than {MAXIMUM_DEPTH} deep.")

    def _may_have_duplicates(self) -> bool:
        """Compares 64-bit hashes of the entries. A collision only costs an unnecessary rebuild."""
        payloads, _, starts = self._layout
        summaries = np.zeros(len(self.tag), np.uint64)
        summaries[payloads == INTEGERS] = self.integers.view(np.uint64)
        summaries[payloads == FLOATS] = self.floats.view(np.uint64)
        hashed: dict[int, list[Any]] = {
            STRINGS: self.strings,
            TENSORS: list(map(tensor_digest, self.tensors)),
            PROGRAMS: [program.digest(structural=False) for program in self.programs],
        }
        for payload, items in hashed.items():
            if items:
                summaries[payloads == payload] = np.fromiter(map(hash, items), np.int64, len(items)).view(np.uint64)
        places = np.arange(len(self.children)) - starts[:-1].repeat(self.sizes)
        running = np.zeros(len(places) + 1, np.uint64)
        _scramble((places << 32 | self.children).view(np.uint64) + 1).cumsum(out=running[1:])
        summaries[payloads == CHILDREN] = running[starts[1:]] - running[starts[:-1]]
        # Variables have identity, so two with equal fields are not duplicates.
        summaries = (_scramble(summaries) + self.tag.astype(np.uint64))[~self.is_tagged("*")]
        summaries.sort()
        return bool((summaries[1:] == summaries[:-1]).any())


def _unpickle_table(columns: dict[str, Any]) -> Table:
    columns["tensors"] = list(map(adopt_array, columns["tensors"]))
    return Table(**columns)


def _scramble(values: np.ndarray) -> np.ndarray:
    values = values * np.uint64(0x9E3779B97F4A7C15)
    return (values ^ values >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)


def offsets(counts: np.ndarray) -> np.ndarray:
    starts = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=starts[1:])
    return starts


def require_range(column: np.ndarray, limit: int, what: str, lowest: int = 0) -> None:
    wrong = column[(column < lowest) | (column >= limit)]
    if wrong.size:
        raise FormatError(f"it refers to {what} numbered {wrong[0]}, and there are {limit}.")


def require_counts(counts: np.ndarray, total: int, what: str) -> None:
    if counts[counts < 0].size or counts.sum(dtype=np.int64) != total:
        raise FormatError(f"the counts of {what} do not add up to the {total} that are stored.")


def first_use_order(references: np.ndarray, count: int) -> bool:
    """Whether `references` reaches 0, 1, 2 and so on in that order, and leaves none out."""
    if not len(references):
        return count == 0
    highest = np.maximum.accumulate(references)
    return bool(highest[0] == 0 and highest[-1] == count - 1 and not (highest[1:] - highest[:-1] > 1).any())


def names_in_first_use_order(references: np.ndarray, names: Sequence[str]) -> bool:
    return first_use_order(references, len(names)) and len(set(names)) == len(names)


def encode(
    values: Sequence[Any], *, structural: bool = False, map_free_vars: bool = False, frozen: bool = False
) -> tuple[Table, np.ndarray]:
    """A table of `values`, and the entry of each. With `structural`, what structural equality ignores is left out."""
    records, roots = entries.collect(values, structural, map_free_vars, frozen)
    order = list(dict.fromkeys(roots))
    numbers = {record: number for number, record in enumerate(order)}
    tags: dict[str, int] = {}
    tag_column, children = [], list[int]()
    columns: list[list[Any]] = [[] for _ in PAYLOAD_NAMES]
    for record in order:
        tag, payload, content = records[record]
        tag_column.append(tags.setdefault(tag, len(tags)))
        if payload == CHILDREN:
            for child in content if len(content) < entries.LONG else dict.fromkeys(content):
                if child not in numbers:
                    numbers[child] = len(order)
                    order.append(child)
            children += map(numbers.__getitem__, content)
            content = len(content)
        columns[payload].append(content)
    _, integers, floats, strings, tensors, programs, sizes = columns
    table = Table(
        tags=list(tags),
        tag=np.array(tag_column, INDEX),
        integers=np.array(integers, COLUMNS["integers"]),
        floats=np.array(floats, COLUMNS["floats"]),
        strings=strings,
        sizes=np.array(sizes, INDEX),
        children=np.array(children, INDEX),
        tensors=tensors,
        programs=programs,
        frozen=frozen,
    )
    return table, np.array([numbers[root] for root in roots], INDEX)
