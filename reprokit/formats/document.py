"""The document: the plain data that both the JSON and the msgpack codec encode. `docs/format.md` describes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from reprokit.errors import FormatError, ProgramError
from reprokit.ir import columns as program_columns
from reprokit.ir import table as table_columns
from reprokit.ir.columns import Columns
from reprokit.ir.digests import Digest
from reprokit.ir.nodes import brief
from reprokit.ir.program import Program
from reprokit.ir.table import INDEX, Table, encode
from reprokit.ir.tensors import tensor_digest
from reprokit.ir.types import DType, as_dtype

FORMAT, VERSION = "reprokit", 1
MAXIMUM_PROGRAM_NESTING = 64
_TABLE_STRINGS = ("tags", "strings")
_PROGRAM_STRINGS = program_columns.STRUCTURE_STRINGS + program_columns.SIDE_STRINGS
_PROGRAM_COLUMNS = dict.fromkeys(program_columns.STRUCTURE_COLUMNS + program_columns.SIDE_COLUMNS, INDEX)


@dataclass(frozen=True)
class Spelling:
    """What differs between the codecs: how a column of numbers and the data of a tensor are written and read."""

    write_column: Callable[[np.ndarray], Any]
    read_column: Callable[[Any, str], np.ndarray]
    write_tensor: Any = None
    """Encodes an array's data."""
    read_tensor: Any = None
    """Decodes an array from its dtype, its shape and its encoded data."""


def expect(value: Any, kind: Any, place: str) -> Any:
    """`value`, if it has exactly the type `kind`. A list of one type, such as `[str]`, stands for lists of it."""
    if isinstance(kind, list):
        if type(value) is list and set(map(type, value)) <= set(kind):
            return value
        raise FormatError(f"{place} should be a list of {kind[0].__name__}, but it is {brief(value)}.")
    if type(value) is not kind:
        raise FormatError(f"{place} should be a {kind.__name__}, but it is {brief(value)}.")
    return value


def expect_keys(value: Any, place: str, required: Any, optional: Any = ()) -> dict[str, Any]:
    record: dict[str, Any] = expect(value, dict, place)
    for key in required:
        if key not in record:
            raise FormatError(f"{place} lacks {key!r}.")
    for key in record:
        if key not in required and key not in optional:
            raise FormatError(f"{place} has an unknown key, {brief(key)}.")
    return record


def check_format(record: Any, name: str, version: int) -> None:
    if not isinstance(record, dict) or record.get("format") != name:
        raise FormatError(f'it is not a reprokit file: it lacks "format": "{name}".')
    found = expect(record.get("version"), int, "the format version")
    if found > version:
        raise FormatError(f"it has format version {found}, and this reprokit reads up to {version}. Upgrade reprokit.")
    if found < 1:
        raise FormatError(f"there is no format version {found}.")


def describe_tensor(array: np.ndarray) -> dict[str, Any]:
    return {"dtype": as_dtype(array.dtype).name, "shape": list(array.shape)}


def tensor_header(record: dict[str, Any]) -> tuple[DType, list[int]]:
    shape = expect(record["shape"], [int], "a tensor's shape")
    if min(shape, default=0) < 0 or len(shape) > 64:
        raise FormatError(f"{brief(shape)} is not a shape.")
    try:
        return as_dtype(expect(record["dtype"], str, "a tensor's dtype")), shape
    except ProgramError as error:
        raise FormatError(str(error)) from None


def _digest(root: Table) -> str:
    return root.add_to(Digest("document"), structural=False).finish().hex()


class _Writer:
    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self._numbers: dict[bytes, int] = {}
        self.programs: list[dict[str, Any]] = []
        self.tensors: list[dict[str, Any]] = []

    def _columns(self, source: Any, strings: Any, columns: Any) -> dict[str, Any]:
        written = {name: self._spelling.write_column(getattr(source, name)) for name in columns}
        return {name: getattr(source, name) for name in strings} | written

    def table(self, table: Table, depth: int = 0) -> dict[str, Any]:
        return self._columns(table, _TABLE_STRINGS, table_columns.COLUMNS) | {
            "tensors": [self._tensor(array) for array in table.tensors],
            "programs": [self._program(program, depth + 1) for program in table.programs],
        }

    def _tensor(self, array: np.ndarray) -> int:
        number = self._numbers.setdefault(tensor_digest(array), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(describe_tensor(array) | {"data": self._spelling.write_tensor(array)})
        return number

    def _program(self, program: Any, depth: int) -> int:
        if depth > MAXIMUM_PROGRAM_NESTING:
            raise ProgramError(f"Programs are nested in attributes more than {MAXIMUM_PROGRAM_NESTING} deep.")
        key = program.digest(structural=False)
        if key not in self._numbers:
            tables = {name: self.table(getattr(program.columns, name), depth) for name in ("table", "notes")}
            self._numbers[key] = len(self.programs)
            self.programs.append(self._columns(program.columns, _PROGRAM_STRINGS, _PROGRAM_COLUMNS) | tables)
        return self._numbers[key]


def to_document(value: Any, spelling: Spelling) -> dict[str, Any]:
    root, _ = encode([value])
    writer = _Writer(spelling)
    header = {"format": FORMAT, "version": VERSION, "digest": _digest(root)}
    return header | {"root": writer.table(root), "programs": writer.programs, "tensors": writer.tensors}


class _Reader:
    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self.tensors: list[np.ndarray] = []
        self.programs: list[Program] = []
        self._depths: dict[int, int] = {}

    def _columns(self, record: Any, place: str, strings: Any, columns: Any, others: Any) -> dict[str, Any]:
        expect_keys(record, place, (*strings, *columns, *others))
        read = {name: expect(record[name], [str], f"{name!r} of {place}") for name in strings}
        for name, dtype in columns.items():
            try:
                read[name] = self._spelling.read_column(record[name], dtype)
            except (TypeError, ValueError, OverflowError):
                raise FormatError(f"{name!r} of {place} is not a column of {np.dtype(dtype).name} numbers.") from None
        return read

    def table(self, record: Any, frozen: bool) -> Table:
        pools: dict[str, list[Any]] = {"tensors": self.tensors, "programs": self.programs}
        read = self._columns(record, "a table", _TABLE_STRINGS, table_columns.COLUMNS, pools)
        for name, pool in pools.items():
            numbers = expect(record[name], [int], f"{name!r} of a table")
            if not all(0 <= number < len(pool) for number in numbers):
                raise FormatError(f"a table refers to {name} that are not stored before it.")
            read[name] = [pool[number] for number in numbers]
        return Table(**read, frozen=frozen)

    def add_tensor(self, record: Any) -> None:
        expect_keys(record, "a tensor", ("dtype", "shape", "data"))
        self.tensors.append(self._spelling.read_tensor(*tensor_header(record), record["data"]))

    def add_program(self, record: Any) -> None:
        read = self._columns(record, "a program", _PROGRAM_STRINGS, _PROGRAM_COLUMNS, ("table", "notes"))
        tables: dict[str, Any] = {name: self.table(record[name], frozen=True) for name in ("table", "notes")}
        program = Program.from_columns(Columns(**read, **tables))
        inner = (self._depths[id(other)] for table in tables.values() for other in table.programs)
        self._depths[id(program)] = 1 + max(inner, default=0)
        if self._depths[id(program)] > MAXIMUM_PROGRAM_NESTING:
            raise FormatError(f"programs are nested in attributes more than {MAXIMUM_PROGRAM_NESTING} deep.")
        self.programs.append(program)

    def validated(self, root: Table) -> Any:
        checked: dict[int, Program] = {}

        def relink(table: Table) -> bool:
            before, table.programs = table.programs, [checked[id(program)] for program in table.programs]
            return any(a is not b for a, b in zip(before, table.programs, strict=True))

        for program in self.programs:
            # Rebuilding an inner program in canonical form makes the digests of the outer one stale.
            outdated = relink(program.columns.table) | relink(program.columns.notes)
            checked[id(program)] = (Program.from_columns(program.columns) if outdated else program).validated()
        relink(root)
        root.validate(np.zeros(1, INDEX))
        return root.get(0)


def from_document(document: Any, spelling: Spelling) -> Any:
    check_format(document, FORMAT, VERSION)
    expect_keys(document, "the file", ("format", "version", "root", "programs", "tensors"), ("digest",))
    reader = _Reader(spelling)
    try:
        for record in expect(document["tensors"], list, "'tensors'"):
            reader.add_tensor(record)
        for record in expect(document["programs"], list, "'programs'"):
            reader.add_program(record)
        root = reader.table(document["root"], frozen=False)
        if "digest" in document and document["digest"] != _digest(root):
            raise FormatError(
                "its content does not match its digest, so it is damaged or was edited. "
                'If you edited it on purpose, delete the "digest" entry.'
            )
        return reader.validated(root)
    except ProgramError as error:
        raise FormatError(f"its content is inconsistent. {error}") from None
    except RecursionError:
        raise FormatError("its types or attributes are nested too deeply.") from None
