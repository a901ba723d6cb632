"""The dialect of our own ops, which tracing and the builder make. Its file is our JSON."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reprokit.files import reading, replacing
from reprokit.formats.json_format import json_pieces, load_json
from reprokit.ir.dialect import CORE, Dialect, register_dialect
from reprokit.ir.graph import EMPTY, Op, Region, Value
from reprokit.ir.program import Program
from reprokit.ir.types import tensor_type


def one_op_program(kind: str, attributes: Mapping[str, Any] = EMPTY, notes: Mapping[str, Any] = EMPTY) -> Program:
    """`y = kind(x)` on two floats. `attributes` and `notes` are the program's."""
    x, y = (Value(tensor_type("float32", [2]), name) for name in "xy")
    return Program(Region((x,), (Op(kind, (x,), (y,)),), (y,), notes), ["y"], attributes)


@register_dialect
class CoreDialect(Dialect):
    name, title = CORE, "reprokit"
    prefixes = ("core", "loops")
    suffix, file_stem = ".json", "program"

    def recognises(self, path: Path) -> bool:
        """Our files hold other objects besides programs, so `load` reads them before it asks any dialect."""
        return False

    def read(self, path: Path) -> Program:
        with reading(path) as stream:
            return load_json(stream.read())

    def can_express(self, program: Program) -> bool:
        return True

    def write(self, program: Program, path: Path) -> None:
        with replacing(path) as stream:
            stream.writelines(json_pieces(program))

    def trivial_program(self, like: Program) -> Program:
        return one_op_program("core.absolute")
