"""The interface of a dialect: a family of ops, and the files that hold programs made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reprokit.errors import InputError, RegistryError, UnsupportedError, suggestion
from reprokit.ir.graph import Op
from reprokit.ir.plugins import load_built_in_dialect, load_dialect_modules, prefix_of
from reprokit.ir.program import Program
from reprokit.ir.types import AnyType

CORE = "core"
"""The dialect of our own ops, and of every program whose ops belong to no other dialect."""


class Obstacle(NamedTuple):
    """Why an op cannot run."""

    reason: str
    is_program_wide: bool = False
    """The reason holds for the whole program, so it is reported alone, without a list of ops."""


class Captured(NamedTuple):
    """A model and its inputs, in the forms that `record` takes."""

    model: Any
    inputs: Any


class Dialect:
    """Subclass it, set the names, and override what the dialect can do. `register_dialect` makes it known."""

    name: str
    title: str
    """The name as messages spell it, such as `ONNX`."""
    prefixes: tuple[str, ...] = ()
    """The parts before the first dot in the kinds of its ops."""
    suffix: str = ""
    """The suffix of its files, in lower case and with the dot."""
    file_stem: str = "model"
    """The name that `write_model` gives the file, without the suffix."""
    model_loader: str = ""
    """`MODULE:FUNCTION` of the source's own library, which reads a file into the object that `to_model` gives."""

    def recognises(self, path: Path) -> bool:
        return bool(self.suffix) and path.suffix.lower() == self.suffix

    def describe_files(self) -> str:
        """What it reads, for a list of the readable formats."""
        return self.suffix

    def read(self, path: Path) -> Program:
        """The program in a file that it recognises. A malformed file raises `FormatError`."""
        raise UnsupportedError(f"The {self.title} dialect cannot read files.")

    def read_part(self, path: Path, part: str) -> Program:
        """One of several programs in a file, which the user names as `FILE::PART`."""
        raise InputError(f"{path}: a {self.title} file holds one program, so '::{part}' selects nothing.")

    def can_express(self, program: Program) -> bool:
        """Whether it writes programs of this one's dialect. Writing may still refuse a single op."""
        return dialect_of(program) is self

    def write(self, program: Program, path: Path) -> None:
        """Write a file that `read` takes back. Data that does not fit in it goes into files beside it."""
        raise UnsupportedError(f"The {self.title} dialect cannot write files.")

    def write_model(self, program: Program, folder: Path) -> Path:
        """Write the program into `folder` for a runtime, and return the path of the file that the runtime opens."""
        path = folder / f"{self.file_stem}{self.suffix}"
        self.write(program, path)
        return path

    def model_inputs(self, program: Program, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The feed as the written model takes it, where that model's inputs are not exactly the program's."""
        return dict(feed)

    def program_outputs(self, program: Program, outputs: Sequence[Any]) -> list[Any]:
        """The program's outputs from those of the written model. A list of the wrong length comes back as it is."""
        return list(outputs)

    def model_output_names(self, program: Program) -> list[str]:
        """For each output of the written model, the program's output that it is: `y`, or `y[2]` for a part of one."""
        return list(program.output_names)

    def is_valid_file(self, path: Path) -> bool:
        """Whether the source's own checker accepts a file that we wrote. Our backends are more lenient than some."""
        return True

    def to_model(self, program: Program) -> Any:
        """A new object of the source's own library that holds the program, or the program if there is no such class."""
        return program

    def from_model(self, model: Any) -> Program | None:
        """The program in an object of the source's own library, or None if `model` is not one."""
        return None

    def capture(self, model: Any, inputs: Any) -> Captured | None:
        """A `(model, inputs)` pair for an object that needs example inputs or brings its own. None for any other."""
        return None

    def sample_inputs(self, path: Path, part: str) -> dict[str, Any] | None:
        """The inputs that one of its files holds beside the program. `part` is that of `read_part`, or empty."""
        return None

    def model_source(self, program: Program, array_source: Callable[[Any], str]) -> str | None:
        """For an exported script: Python, with its imports, that builds the program in the source's own library.

        It defines `model`, which goes to the adapter's `prepare_object`. `np` is imported, and `array_source` gives the
        expression for a NumPy array. Nothing of the program may get into it as code. With None, the script opens
        the file of `write_model`, or holds that file's bytes.
        """
        return None

    def is_called_plainly(self, program: Program) -> bool:
        """False if a call needs more than each array as a tensor, so that a script must have the whole adapter."""
        return True

    def model_text(self, path: Path) -> str | None:
        """A small file of `write_model` in the source's own readable syntax, which a script shows beside its bytes."""
        return None

    def write_test_data(
        self, program: Program, folder: Path, feeds: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]]
    ) -> None:
        """Write pairs of inputs and expected outputs beside the model, if the source has a layout for those."""

    def attach_weights(self, program: Program, path: Path) -> Program:
        """The program with the values of its parameters, for a source that keeps them in a separate file."""
        raise InputError(f"Weights are given, but a program of the {self.title} dialect holds its own.")

    def weights_beside(self, program: Program, path: Path) -> Path | None:
        """The file next to `path` that has the weights which `program`, as read from `path`, still lacks."""
        return None

    def read_arrays(self, path: Path, role: str, declared: Mapping[str, AnyType]) -> list[dict[str, Any]] | None:
        """The sets of values in a file or folder of the source's own test data, or None if `path` is not one.

        `role` is `input` or `output`, and `declared` has the program's values of that role.
        """
        return None

    def obstacle(self, op: Op, program: Program) -> Obstacle | None:
        """What keeps one of its ops from running, if the dialect knows more than that it has no rule or a bad dtype."""
        return None

    def keeping_precision(self, ops: Sequence[Op], is_quantized: bool) -> tuple[str, str]:
        """How to tell its usual quantizer, or else its float16 converter, to leave these ops as they are: a sentence
        that names the tool, and the text to paste. Both are empty if there is no such way."""
        return "", ""

    def trivial_program(self, like: Program) -> Program:
        """The simplest program from a float32 input `x` of shape [2] to an output `y`, in the version of `like`.

        Any working runtime can run it, so a check that fails on it is itself broken.
        """
        raise UnsupportedError(f"The {self.title} dialect has no trivial program.")

    def generate(
        self, seed: int, portable: bool = False, filters: Any = None, scale: float = 1.0
    ) -> tuple[Program, dict[str, Any]]:
        """A valid program and its inputs, for `fuzz`. With `portable`, it keeps to what other runtimes support.

        `filters` is a `Filters` of `dialects/filters.py`, and `scale` multiplies the floats that it draws.
        """
        raise UnsupportedError(f"The {self.title} dialect has no program generator.")

    @property
    def has_generator(self) -> bool:
        return type(self).generate is not Dialect.generate


_dialects: dict[str, Dialect] = {}


def register_dialect[DialectClass: type[Dialect]](dialect_class: DialectClass) -> DialectClass:
    """A class decorator. A class that an entry point in the group `reprokit.dialects` names does not need it."""
    if not (isinstance(dialect_class, type) and issubclass(dialect_class, Dialect)):
        raise RegistryError(f"A dialect must be a subclass of Dialect, not {dialect_class!r}.")
    dialect = dialect_class()
    if not isinstance(getattr(dialect, "name", None), str) or isinstance(dialect.prefixes, str):
        raise RegistryError(f"{dialect_class.__name__} needs a string as its name, and a tuple as its prefixes.")
    dialect.title = getattr(dialect, "title", dialect.name)
    for claimed in (dialect.name, *dialect.prefixes):
        load_built_in_dialect(claimed)
        if other := _registered(claimed):
            raise RegistryError(f"The name or prefix {claimed!r} already belongs to the {other.title} dialect.")
    _dialects[dialect.name] = dialect
    return dialect_class


def _registered(name: str) -> Dialect | None:
    return next((dialect for dialect in _dialects.values() if name in (dialect.name, *dialect.prefixes)), None)


def _adopt(loaded: Any) -> None:
    """An entry point names a dialect's class, or a module that does its own registering."""
    if isinstance(loaded, type) and issubclass(loaded, Dialect) and loaded not in map(type, _dialects.values()):
        register_dialect(loaded)


def _by_name_or_prefix(name: str) -> Dialect | None:
    if _registered(name) is None:
        for loaded in load_dialect_modules(name):
            _adopt(loaded)
    return _registered(name)


def all_dialects() -> Iterator[Dialect]:
    """Each is loaded when the iteration reaches it, so a search that ends early imports no installed plugin."""
    seen: set[str] = set()
    for loaded in load_dialect_modules():
        _adopt(loaded)
        unseen = [dialect for name, dialect in _dialects.items() if name not in seen]
        seen.update(dialect.name for dialect in unseen)
        yield from unseen


def find_dialect(name: str) -> Dialect:
    if (dialect := _by_name_or_prefix(name)) is not None:
        return dialect
    known = {dialect.name: dialect for dialect in all_dialects()}
    if name not in known:
        raise InputError(f"There is no dialect {name!r}.{suggestion(name, known)} There are: {', '.join(known)}.")
    return known[name]


def dialect_of_kind(kind: str) -> Dialect:
    return _by_name_or_prefix(prefix_of(kind)) or find_dialect(CORE)


def dialect_of(program: Program) -> Dialect:
    """That of its first op which is not a core op. Readers use core ops too, for constants."""
    dialects = map(dialect_of_kind, program.op_counts())
    return next((dialect for dialect in dialects if dialect.name != CORE), None) or find_dialect(CORE)
