"""Program code behind the `Dialect` interface. It is a file format for ops of any dialect, and has none of its own."""

from pathlib import Path

from reprokit.dialects.text_files import read_text_file
from reprokit.files import naming
from reprokit.ir.dialect import Dialect, register_dialect
from reprokit.ir.program import Program


@register_dialect
class PythonDialect(Dialect):
    name, title = "python", "Python"
    suffix = ".py"

    def recognises(self, path: Path) -> bool:
        """Paddle dumps its programs as code into logs of any name."""
        if super().recognises(path):
            return True
        text = read_text_file(path)
        return "self.Op(" in text and "def __call__" in text

    def read(self, path: Path) -> Program:
        return self.read_part(path, "")

    def read_part(self, path: Path, part: str) -> Program:
        from reprokit.dialects.python.reader import parse_code

        with naming(path):
            return parse_code(read_text_file(path), path, part)

    def can_express(self, program: Program) -> bool:
        return True

    def write(self, program: Program, path: Path) -> None:
        from reprokit.dialects.python.writer import write_code

        write_code(program, path)
