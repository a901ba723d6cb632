"""What a program remembers of the export that it came from.

Whether a view is possible, and whether a reshape copies, depends on strides that only torch works out. They are known
to fit as long as the ops are those that were read. After a cut, the writer has to be more careful.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from reprokit.ir.context import freeze
from reprokit.ir.graph import EMPTY, Region
from reprokit.ir.program import Program

MUTATED = ".mutated"
"""The end of the name of an output that is the last value of an input or a weight."""
_NOTE = "model"


def _digest(body: Region) -> str:
    """The outputs do not count, because looking at inner values changes no strides."""
    return Program(body._replace(results=()), []).digest().hex()


def with_origin(body: Region, names: Sequence[str], attributes: Mapping[str, Any], note: Mapping[str, Any]) -> Program:
    return Program(body._replace(notes=freeze({_NOTE: {**note, "digest": _digest(body)}})), names, attributes)


def noted(program: Program, name: str) -> Mapping[str, Any]:
    """One of the dictionaries in the note. A stored file may have anything there."""
    note = program.body.notes.get(_NOTE)
    found = note.get(name) if isinstance(note, Mapping) else None
    return found if isinstance(found, Mapping) else EMPTY


def is_as_exported(program: Program) -> bool:
    note = program.body.notes.get(_NOTE)
    return isinstance(note, Mapping) and str(note.get("digest")) == _digest(program.body)
