"""What a reduction asks of a candidate's dialect: its files, its checker and its trivial program."""

import tempfile
from pathlib import Path

import numpy as np

from reprokit.debug.examples import typed_outputs, without_positions
from reprokit.debug.oracle import Trial
from reprokit.errors import ReprokitError, UnsupportedError
from reprokit.formats.arrays import write_npz
from reprokit.ir.dialect import Dialect, dialect_of
from reprokit.ir.program import Program
from reprokit.rewriting.surgery import Example
from reprokit.runtimes.outcome import Outcome


def write_candidate(folder: Path, example: Example, expected: Outcome | None, dialect: Dialect) -> Path:
    """Writes the model, its inputs and our outputs. Returns the model's path."""
    model = dialect.write_model(without_positions(example.program), folder)
    write_npz(folder / "inputs.npz", {name: x for name, x in example.inputs.items() if x is not None})
    if expected is not None:
        write_npz(folder / "expected.npz", expected.outputs)
    return model


def trivial_example(like: Program) -> Example | None:
    """One that any working runtime gets right. A third party's dialect may have none."""
    try:
        return Example(dialect_of(like).trivial_program(like), {"x": np.array([1, 2], np.float32)})
    except UnsupportedError:
        return None


def is_valid_model(trial: Trial) -> bool:
    """Whether the format's own checker accepts the program. Our backends run some models that a format forbids."""
    program = typed_outputs(trial.example, (trial.expected or trial.outcome).outputs).program
    dialect = dialect_of(program)
    with tempfile.TemporaryDirectory(prefix="candidate") as folder:
        try:
            return dialect.is_valid_file(dialect.write_model(without_positions(program), Path(folder)))
        except ReprokitError:
            return False
