"""PyTorch behind the `Dialect` interface. The methods import their modules when called, which keeps start-up short."""

import io
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from reprokit.errors import missing_extra
from reprokit.files import reading, replacing
from reprokit.ir.dialect import Captured, Dialect, Obstacle, register_dialect
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.program import Program
from reprokit.ir.types import AnyType, tensor_type


@register_dialect
class TorchDialect(Dialect):
    name, title = "torch", "PyTorch"
    prefixes = ("aten", "prims", "torch")
    suffix = ".pt2"

    def read(self, path: Path) -> Program:
        return self.read_part(path, "")

    def read_part(self, path: Path, part: str) -> Program:
        from reprokit.dialects.torch.reader import read_program

        with reading(path) as stream:
            return read_program(stream, part)

    def sample_inputs(self, path: Path, part: str) -> dict[str, Any] | None:
        from reprokit.dialects.torch.reader import read_sample_inputs

        with reading(path) as stream:
            return read_sample_inputs(stream, part)

    def read_arrays(self, path: Path, role: str, declared: Mapping[str, AnyType]) -> list[dict[str, Any]] | None:
        if path.suffix.lower() not in (".pt", ".pth"):
            return None
        from reprokit.dialects.torch.tensor_files import read_tensor_sets

        with reading(path) as stream:
            return read_tensor_sets(stream)

    def can_express(self, program: Program) -> bool:
        """A cut may leave nothing but inputs and our own constants."""
        return super().can_express(program) or program.op_counts().keys() <= {"core.constant"}

    def write(self, program: Program, path: Path, keeps_names: bool = True) -> None:
        from reprokit.dialects.torch.writer import write_program

        with replacing(path, sync=keeps_names) as stream:
            write_program(program, stream, keeps_names)

    def write_model(self, program: Program, folder: Path) -> Path:
        path = folder / f"{self.file_stem}{self.suffix}"
        self.write(program, path, keeps_names=False)
        return path

    def to_model(self, program: Program) -> Any:
        from reprokit.dialects.torch.writer import write_program

        try:
            import torch
        except ImportError:
            raise missing_extra("A function under test that takes a PyTorch program", "torch") from None
        write_program(program, stream := io.BytesIO(), keeps_names=False)
        stream.seek(0)
        return torch.export.load(stream)

    def model_source(self, program: Program, array_source: Callable[[Any], str]) -> str:
        from reprokit.dialects.torch.script import model_source

        return model_source(program, array_source)

    def is_called_plainly(self, program: Program) -> bool:
        from reprokit.dialects.torch.placement import as_module

        return as_module(program).is_called_plainly

    def from_model(self, model: Any) -> Program | None:
        if type(model).__name__ != "ExportedProgram":
            return None
        from reprokit.dialects.torch.capture import from_exported

        return from_exported(model)

    def capture(self, model: Any, inputs: Any) -> Captured | None:
        # Whoever has one of its objects has imported it.
        if "torch" not in sys.modules:
            return None
        from reprokit.dialects.torch.capture import capture

        return capture(model, inputs)

    def obstacle(self, op: Op, program: Program) -> Obstacle | None:
        from reprokit.dialects.torch.obstacles import obstacle

        return obstacle(op)

    def generate(
        self, seed: int, portable: bool = False, filters: Any = None, scale: float = 1.0
    ) -> tuple[Program, dict[str, Any]]:
        from reprokit.dialects.filters import NO_FILTERS
        from reprokit.dialects.torch.generator import generate

        return generate(seed, portable, filters or NO_FILTERS, scale)

    def trivial_program(self, like: Program) -> Program:
        from reprokit.dialects.torch.arguments import make_op

        x = Value(tensor_type("float32", [2]), "x")
        op = make_op("aten.clone.default", {"self": x}, [x.type])
        return Program(Region((x,), (op,), op.results), ["y"])
