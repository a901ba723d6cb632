"""Paddle behind the `Dialect` interface. The methods import their modules when called, which keeps start-up short."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reprokit.dialects.core import one_op_program
from reprokit.dialects.text_files import read_text_file
from reprokit.errors import InputError
from reprokit.files import file_beside, naming, reading
from reprokit.formats.json_format import parse_any_json
from reprokit.ir.dialect import Dialect, register_dialect
from reprokit.ir.program import Program


def _read_json(path: Path) -> Any:
    with reading(path) as stream:
        return parse_any_json(stream.read())


@register_dialect
class PaddleDialect(Dialect):
    name, title = "paddle", "Paddle"
    prefixes = ("pd_op", "cinn_op", "builtin", "cf")
    suffix = ".json"

    def recognises(self, path: Path) -> bool:
        """A saved model, or printed text, which may stand in the middle of a log of any name."""
        if super().recognises(path):
            return isinstance(document := _read_json(path), dict) and "base_code" in document
        from reprokit.dialects.paddle.text import OP_START

        return path.suffix.lower() == ".pir" or bool(OP_START.search(read_text_file(path)))

    def describe_files(self) -> str:
        return "Paddle's printed text"

    def read(self, path: Path) -> Program:
        from reprokit.dialects.paddle.saved_model import from_saved_model
        from reprokit.dialects.paddle.text import parse_text

        with naming(path):
            if path.suffix.lower() == self.suffix:
                return from_saved_model(_read_json(path))
            return parse_text(read_text_file(path))

    def write(self, program: Program, path: Path) -> None:
        from reprokit.dialects.paddle.saved_model import save_paddle_model

        save_paddle_model(program, path)

    def write_model(self, program: Program, folder: Path) -> Path:
        from reprokit.dialects.paddle.weights import missing_weights

        if missing := ", ".join(missing_weights(program)):
            raise InputError(f"These parameters have no value: {missing}. Give the weights with --weights FILE.")
        return super().write_model(program, folder)

    def model_inputs(self, program: Program, feed: Mapping[str, Any]) -> dict[str, Any]:
        from reprokit.dialects.paddle.saved_model import flatten_inputs

        return flatten_inputs(program, feed)

    def program_outputs(self, program: Program, outputs: Sequence[Any]) -> list[Any]:
        from reprokit.dialects.paddle.saved_model import group_outputs

        return group_outputs(program, outputs)

    def model_output_names(self, program: Program) -> list[str]:
        from reprokit.dialects.paddle.saved_model import fetched_names

        return fetched_names(program)

    def attach_weights(self, program: Program, path: Path) -> Program:
        from reprokit.dialects.paddle.weights import attach_weights

        return attach_weights(program, path)

    def weights_beside(self, program: Program, path: Path) -> Path | None:
        """Paddle saves a model as NAME.json and NAME.pdiparams."""
        beside = next(filter(Path.exists, map(path.with_suffix, (".pdiparams", ".PDIPARAMS"))), None)
        if beside is None or path.suffix.lower() != self.suffix:
            return None
        from reprokit.dialects.paddle.weights import missing_weights

        with naming(path):
            return file_beside(path, beside.name) if missing_weights(program) else None

    def trivial_program(self, like: Program) -> Program:
        return one_op_program("pd_op.assign")
