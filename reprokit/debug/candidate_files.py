"""A candidate as files of its own dialect."""

import tempfile
from pathlib import Path

from reprokit.debug.examples import typed_outputs, without_positions
from reprokit.debug.oracle import Trial
from reprokit.errors import ReprokitError
from reprokit.formats.arrays import write_npz
from reprokit.ir.dialect import Dialect, dialect_of
from reprokit.rewriting.surgery import Example
from reprokit.runtimes.outcome import Outcome


def write_candidate(folder: Path, example: Example, expected: Outcome | None, dialect: Dialect) -> Path:
    """Writes the model, its inputs and our outputs. Returns the model's path."""
    model = dialect.write_model(without_positions(example.program), folder)
    write_npz(folder / "inputs.npz", example.inputs)
    if expected is not None:
        write_npz(folder / "expected.npz", expected.outputs)
    return model


def is_valid_model(trial: Trial) -> bool:
    """Whether the format's own checker accepts the program. Our backends run some models that a format forbids."""
    program = typed_outputs(trial.example, (trial.expected or trial.outcome).outputs).program
    dialect = dialect_of(program)
    with tempfile.TemporaryDirectory(prefix="candidate") as folder:
        try:
            return dialect.is_valid_file(dialect.write_model(without_positions(program), Path(folder)))
        except ReprokitError:
            return False
