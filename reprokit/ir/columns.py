"""The canonical form of a program: one flat run of rows, with values numbered in definition order.

A region is a row `ir.region` whose results are the region's arguments, then the rows of its ops, then a row
`ir.yield` whose operands are the region's results. An op's row comes straight after its regions.
The whole program is one region, whose first row carries the program's attributes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from reprokit.errors import FormatError, ProgramError, counted
from reprokit.ir.attribute_map import AttributeMap
from reprokit.ir.context import Opaque, freeze
from reprokit.ir.digests import Digest
from reprokit.ir.graph import EMPTY, Op, Region, Value
from reprokit.ir.nodes import brief
from reprokit.ir.table import INDEX, Table, encode, names_in_first_use_order, offsets, require_counts, require_range
from reprokit.ir.types import AnyType, Type

REGION, YIELD = "ir.region", "ir.yield"
STRUCTURE_COLUMNS = (
    "kind", "operand_count", "result_count", "attribute_count", "operands", "attribute_name", "references",
)  # fmt: skip
STRUCTURE_STRINGS = ("kinds", "attribute_names", "output_names", "input_names")
SIDE_COLUMNS = ("noted_rows", "note_references")
SIDE_STRINGS = ("value_names", "labels")


@dataclass(frozen=True, eq=False)
class Columns:
    kinds: list[str]
    attribute_names: list[str]
    input_names: list[str]
    output_names: list[str]
    kind: np.ndarray
    operand_count: np.ndarray
    result_count: np.ndarray
    attribute_count: np.ndarray
    operands: np.ndarray
    """Value numbers; -1 for an operand that is left out."""
    attribute_name: np.ndarray
    references: np.ndarray
    """Entries of `table`: the value of each attribute, then the type of each value."""
    table: Table
    value_names: list[str]
    """One for each value, or empty if none has a name. Likewise `labels`, for rows."""
    labels: list[str]
    noted_rows: np.ndarray
    note_references: np.ndarray
    notes: Table

    def digest(self, structural: bool, map_free_vars: bool) -> bytes:
        table, references = self.table, self.references
        if structural and not table.is_all_structure():
            table, renumbered = encode(
                [table.get(entry) for entry in range(references.max(initial=-1) + 1)],
                structural=True,
                map_free_vars=map_free_vars,
            )
            references = renumbered[references]
        digest = Digest("program" if structural else "program content")
        for name in STRUCTURE_STRINGS:
            digest.strings([] if map_free_vars and name == "input_names" else getattr(self, name))
        for name in STRUCTURE_COLUMNS:
            digest.numbers(references if name == "references" else getattr(self, name), INDEX)
        table.add_to(digest, structural, map_free_vars)
        if not structural:
            for name in SIDE_STRINGS:
                digest.strings(getattr(self, name))
            for name in SIDE_COLUMNS:
                digest.numbers(getattr(self, name), INDEX)
            self.notes.add_to(digest, structural=False)
        return digest.finish()

    def rows_of(self, kind: str) -> np.ndarray:
        return np.array([name == kind for name in self.kinds], bool)[self.kind]

    def validate(self) -> bool:
        """Refuse columns that are not a well-formed program. Return whether they are also canonical."""
        rows, attributes = len(self.kind), len(self.attribute_name)
        values = len(self.references) - attributes
        if not rows == len(self.operand_count) == len(self.result_count) == len(self.attribute_count):
            raise FormatError("the columns of a program differ in length.")
        if len(self.labels) not in (0, rows) or len(self.value_names) not in (0, values):
            raise FormatError("the names of a program do not match its rows and values in number.")
        require_counts(self.operand_count, len(self.operands), "operands")
        require_counts(self.result_count, values, "results")
        require_counts(self.attribute_count, attributes, "attributes")
        require_range(self.kind, len(self.kinds), "an op kind")
        require_range(self.attribute_name, len(self.attribute_names), "an attribute name")
        require_range(self.operands, values, "a value", lowest=-1)
        self._validate_scopes()
        _require_names(self.input_names, int(self.result_count[0]), "input")
        _require_names(self.output_names, int(self.operand_count[-1]), "output")
        canonical = self.table.validate(self.references)
        for entry in np.bincount(self.references[attributes:]).nonzero()[0].tolist():
            if not isinstance(self.table.get(entry), Type | Opaque):
                raise FormatError(f"{brief(self.table.get(entry))} stands where a type should.")
        self._validate_notes()
        for column, names in ((self.kind, self.kinds), (self.attribute_name, self.attribute_names)):
            canonical &= names_in_first_use_order(column, names)
        return canonical and self._attributes_are_sorted()

    def _validate_notes(self) -> None:
        self.notes.validate(self.note_references)
        require_range(self.noted_rows, len(self.kind), "a row")
        if len(self.noted_rows) != len(self.note_references) or not all(
            isinstance(self.notes.get(entry), Mapping) for entry in set(self.note_references.tolist())
        ):
            raise FormatError("each noted row needs one dictionary of notes.")

    def _attributes_are_sorted(self) -> bool:
        ranks = {name: rank for rank, name in enumerate(sorted(set(self.attribute_names)))}
        rank = np.array([ranks[name] for name in self.attribute_names], np.int64)[self.attribute_name]
        keys = np.arange(len(self.kind)).repeat(self.attribute_count) * len(ranks) + rank
        if (keys[1:] > keys[:-1]).all():
            return True
        if len(np.unique(keys)) < len(keys):
            raise FormatError("an op has two attributes of one name.")
        return False

    def _validate_scopes(self) -> None:
        rows = len(self.kind)
        opens, closes = self.rows_of(REGION), self.rows_of(YIELD)
        depth = (opens.astype(np.int32) - closes).cumsum()
        unowned = (closes[:-1] & closes[1:]).any()
        if not rows or not opens[0] or depth[-1] != 0 or depth[:-1].min(initial=1) < 1 or unowned:
            raise FormatError("the regions of a program are not properly nested.")
        if self.operand_count[opens].any() or self.result_count[closes].any():
            raise FormatError("the start of a region has operands, or its end has results.")
        if self.attribute_count[opens | closes][1:].any():
            raise FormatError("the start or end of an inner region has attributes.")
        # All rows between two `ir.region` or `ir.yield` rows are in one region, so Python loops over those rows only.
        markers = (opens | closes).nonzero()[0]
        stack: list[int] = []
        end_of, region_after = {-1: 0}, []
        for row, is_open in zip(markers.tolist(), opens[markers].tolist(), strict=True):
            if is_open:
                stack.append(row)
            else:
                end_of[stack.pop()] = row
            region_after.append(stack[-1] if stack else -1)
        lengths = np.concatenate([markers[1:], [rows]]) - markers
        scope_end = np.array([end_of[start] for start in region_after]).repeat(lengths)
        used_at = np.arange(rows).repeat(self.operand_count)
        present = self.operands >= 0
        if closes[used_at[~present]].any():
            raise FormatError("a region leaves out one of its results.")
        used_at = used_at[present]
        defined_at = np.arange(rows).repeat(self.result_count)[self.operands[present]]
        wrong = (used_at <= defined_at) | (used_at > scope_end[defined_at])
        if wrong.any():
            row = int(used_at[wrong][0])
            raise FormatError(f"row {row} ({self.kinds[self.kind[row]]}) uses a value that is not defined there.")

    def program_attributes(self) -> dict[str, Any]:
        count = self.attribute_count[0]
        pairs = zip(self.attribute_name[:count].tolist(), self.references[:count].tolist(), strict=True)
        return {self.attribute_names[name]: self.table.get(entry) for name, entry in pairs}

    def types_of(self, values: np.ndarray) -> list[AnyType]:
        """The types of the values with these numbers."""
        return list(map(self.table.get, self.references[len(self.attribute_name) + values].tolist()))

    def to_region(self) -> Region:
        """The program's body as objects."""
        objects = self.table.get_all()
        types = [objects[entry] for entry in self.references[len(self.attribute_name) :].tolist()]
        value_names = self.value_names or [""] * len(types)
        values = tuple(map(Value, types, self.input_names + value_names[len(self.input_names) :]))
        results = _runs(values, self.result_count)
        operands = _runs(tuple(map((*values, None).__getitem__, self.operands.tolist())), self.operand_count)
        # An op's operands are often exactly another op's results. Sharing that tuple saves memory.
        shared = dict(zip(results, results, strict=True))
        notes = [EMPTY] * len(results)
        for row, entry in zip(self.noted_rows.tolist(), self.note_references.tolist(), strict=True):
            notes[row] = self.notes.get(entry)
        rows = zip(
            [self.kinds[kind] for kind in self.kind.tolist()],
            map(shared.get, operands, operands),
            results,
            self._attributes_by_row(objects),
            [()] * len(results),
            self.labels or [""] * len(results),
            notes,
            strict=True,
        )
        return _nest(map(Op._make, rows))

    def _attributes_by_row(self, objects: list[Any]) -> Iterator[Mapping[str, Any]]:
        """Rows with the same attributes share one mapping."""
        name_runs = _runs(tuple(self.attribute_name.tolist()), self.attribute_count)
        entry_runs = _runs(tuple(self.references[: len(self.attribute_name)].tolist()), self.attribute_count)
        positions = {
            names: {self.attribute_names[name]: position for position, name in enumerate(names)}
            for names in set(name_runs)
        }
        rows = list(zip(name_runs, entry_runs, strict=True))
        shared = {
            (names, entries): AttributeMap(positions[names], [objects[entry] for entry in entries])
            for names, entries in dict.fromkeys(rows)
        }
        return map(shared.__getitem__, rows)


def _require_names(names: list[str], count: int, noun: str) -> None:
    if not len(names) == len(set(names)) == count:
        raise FormatError(f"each {noun} needs its own name, and it has {brief(names)} for {counted(count, noun)}.")


def _runs(items: tuple[Any, ...], counts: np.ndarray) -> list[tuple[Any, ...]]:
    starts = offsets(counts).tolist()
    return [items[start:end] for start, end in pairwise(starts)]


def _nest(rows: Iterator[Op]) -> Region:
    stack: list[tuple[Op, list[Op], list[Region]]] = []
    ops: list[Op] = []
    finished: list[Region] = []
    for row in rows:
        if row.kind == REGION:
            stack.append((row, ops, finished))
            ops, finished = [], []
        elif row.kind == YIELD:
            start, outer, finished = stack.pop()
            finished.append(Region(start.results, tuple(ops), row.operands, start.notes))  # type: ignore[arg-type]
            ops = outer
        elif finished:
            ops.append(row._replace(regions=tuple(finished)))
            finished = []
        else:
            ops.append(row)
    return finished[0]


def rows_in_order(body: Region, attributes: Mapping[str, Any] = EMPTY) -> Iterator[Op]:
    """The rows of the canonical form, as ops."""
    pending: list[tuple[Any, bool]] = [(body, False)]
    while pending:
        item, expanded = pending.pop()
        if expanded:
            yield item
        elif isinstance(item, Region):
            yield Op(REGION, (), item.arguments, attributes if item is body else EMPTY, notes=item.notes)
            pending.append((Op(YIELD, item.results, ()), True))
            pending += [(op, False) for op in reversed(item.ops)]
        elif item.kind in (REGION, YIELD):
            raise ProgramError(f"{item.kind} is reserved, and cannot be the kind of an op.")
        else:
            pending.append((item, True))
            pending += [(region, False) for region in reversed(item.regions)]


def flatten(body: Region, attributes: Mapping[str, Any], output_names: list[str]) -> Columns:
    rows = list(rows_in_order(body, attributes))
    values = [value for row in rows for value in row.results]
    numbers: dict[Value | None, int] = {value: number for number, value in enumerate(values)}
    if len(numbers) < len(values):
        raise ProgramError("A value is defined twice. Each op needs result values of its own.")
    numbers[None] = -1
    try:
        operands = [numbers[operand] for row in rows for operand in row.operands]
    except (KeyError, TypeError):
        # Compared by id, because a malformed op may have an unhashable object as an operand.
        known = set(map(id, numbers))
        row, stray = next((row, operand) for row in rows for operand in row.operands if id(operand) not in known)
        raise ProgramError(f"{row.describe()} uses {brief(stray)}, which this program does not define.") from None
    pairs = [pair for row in rows if row.attributes for pair in sorted(row.attributes.items())]
    referred = [freeze(value) for _, value in pairs] + [value.type for value in values]
    table, references = encode(referred, frozen=True)
    noted = [number for number, row in enumerate(rows) if row.notes]
    notes, note_references = encode([freeze(rows[number].notes) for number in noted], frozen=True)
    kinds, kind = _number([row.kind for row in rows])
    attribute_names, attribute_name = _number([name for name, _ in pairs])
    value_names, labels = [value.name for value in values], [row.label for row in rows]
    _require_strings([*kinds, *attribute_names, *value_names, *labels, *output_names])
    inputs = len(body.arguments)
    return Columns(
        kinds=kinds,
        attribute_names=attribute_names,
        input_names=value_names[:inputs],
        output_names=output_names,
        kind=kind,
        operand_count=np.array([len(row.operands) for row in rows], INDEX),
        result_count=np.array([len(row.results) for row in rows], INDEX),
        attribute_count=np.array([len(row.attributes) for row in rows], INDEX),
        operands=np.array(operands, INDEX),
        attribute_name=attribute_name,
        references=references,
        table=table,
        value_names=value_names if any(value_names[inputs:]) else [],
        labels=labels if any(labels) else [],
        noted_rows=np.array(noted, INDEX),
        note_references=note_references,
        notes=notes,
    )


def _require_strings(names: list[Any]) -> None:
    """A name that is not a string would let the program be built, but neither compared nor saved."""
    if not all(issubclass(kind, str) for kind in set(map(type, names))):
        wrong = next(name for name in names if not isinstance(name, str))
        raise ProgramError(f"A name, a label or an op's kind must be a string, not {brief(wrong)}.")


def _number(names: list[str]) -> tuple[list[str], np.ndarray]:
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return list(numbers), np.array([numbers[name] for name in names], INDEX)
