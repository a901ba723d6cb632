"""ONNX behind the `Dialect` interface.

The methods import their modules when called: those need the `onnx` package or the rules, and a replay needs neither.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reprokit.dialects.core import one_op_program
from reprokit.dialects.filters import NO_FILTERS
from reprokit.dialects.onnx.listings import listed_outputs
from reprokit.files import reading
from reprokit.ir.dialect import CORE, Dialect, Obstacle, dialect_of, register_dialect
from reprokit.ir.graph import Op
from reprokit.ir.program import Program
from reprokit.ir.types import AnyType


@register_dialect
class OnnxDialect(Dialect):
    name, title = "onnx", "ONNX"
    prefixes = ("onnx",)
    suffix = ".onnx"
    model_loader = "onnx:load"

    def read(self, path: Path) -> Program:
        with reading(path) as stream:
            from reprokit.dialects.onnx.reader import read_model

            return read_model(stream, path)

    def can_express(self, program: Program) -> bool:
        return dialect_of(program).name in (self.name, CORE)

    def write(self, program: Program, path: Path) -> None:
        from reprokit.dialects.onnx.writer import write_model

        write_model(program, path)

    def program_outputs(self, program: Program, outputs: Sequence[Any]) -> list[Any]:
        names = listed_outputs(program)
        return list(dict(zip(names, outputs, strict=True)).values() if len(names) == len(outputs) else outputs)

    def model_output_names(self, program: Program) -> list[str]:
        return listed_outputs(program)

    def is_valid_file(self, path: Path) -> bool:
        from reprokit.dialects.onnx.protos import onnx

        try:
            onnx.checker.check_model(path, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            return False
        return True

    def to_model(self, program: Program) -> Any:
        from reprokit.dialects.onnx.writer import to_model

        return to_model(program)

    def from_model(self, model: Any) -> Program | None:
        if type(model).__name__ != "ModelProto":
            return None
        from reprokit.dialects.onnx.reader import from_model

        return from_model(model)

    def model_text(self, path: Path) -> str | None:
        from reprokit.dialects.onnx.protos import onnx

        try:
            text = str(onnx.printer.to_text(onnx.load(path)))
        except UnicodeDecodeError:
            return None
        # The header takes a line for each field.
        return re.sub(r"(?s)\A<\n(.*?)\n>", lambda header: f"<{' '.join(header[1].split())}>", text)

    def write_test_data(
        self, program: Program, folder: Path, feeds: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]]
    ) -> None:
        from reprokit.dialects.onnx.test_data import write_test_data

        write_test_data(program, folder, feeds)

    def read_arrays(self, path: Path, role: str, declared: Mapping[str, AnyType]) -> list[dict[str, Any]] | None:
        if not path.is_dir() and path.suffix.lower() != ".pb":
            return None
        from reprokit.dialects.onnx.test_data import read_test_data, read_value_file

        return read_test_data(path, role, declared) if path.is_dir() else [read_value_file(path, role, declared)]

    def obstacle(self, op: Op, program: Program) -> Obstacle | None:
        from reprokit.dialects.onnx.obstacles import obstacle

        return obstacle(op, program)

    def keeping_precision(self, ops: Sequence[Op], is_quantized: bool) -> tuple[str, str]:
        from reprokit.dialects.onnx.precision import keeping_precision

        return keeping_precision(ops, is_quantized)

    def trivial_program(self, like: Program) -> Program:
        attributes = {name: value for name, value in like.attributes.items() if name == "opsets"}
        notes = {name: note for name, note in like.body.notes.items() if name == "model"}
        return one_op_program("onnx.Identity", attributes, notes)

    def generate(
        self, seed: int, portable: bool = False, filters: Any = None, scale: float = 1.0
    ) -> tuple[Program, dict[str, Any]]:
        from reprokit.dialects.onnx.generator import generate

        return generate(seed, portable, filters or NO_FILTERS, scale)
