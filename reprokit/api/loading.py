"""Reading a file of any format, chosen by its suffix and content."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reprokit.api.arguments import as_path
from reprokit.bundles.bundle import Bundle
from reprokit.bundles.names import MANIFEST, PROGRAM, has_our_manifest, innermost, is_bundle_folder
from reprokit.bundles.storage import read_bundle, read_program
from reprokit.errors import FormatError, InputError
from reprokit.files import PathLike, reading
from reprokit.formats import tvm
from reprokit.formats.document import FORMAT
from reprokit.formats.json_format import from_json, parse_any_json
from reprokit.formats.msgpack_format import read_msgpack
from reprokit.ir.dialect import Captured, Dialect, all_dialects, dialect_of
from reprokit.ir.program import Program


def is_bundle(path: PathLike) -> bool:
    location = Path(path)
    return location.suffix.lower() == ".zip" or location.name == MANIFEST or is_bundle_folder(innermost(location))


def load(path: PathLike, weights: PathLike | None = None) -> Any:
    """The object or program in a file of any readable format. A bundle loads as its program.

    `weights` is a file of the program's parameters, for a source that keeps them apart, as Paddle does.
    """
    location, part = _file_and_part(path)
    value = _load(location, part)
    if isinstance(value, Program):
        return _with_weights(value, weights or dialect_of(value).weights_beside(value, location))
    if weights:
        raise InputError(f"{path}: it holds no program, so it takes no weights.")
    return value


def _file_and_part(path: PathLike) -> tuple[Path, str]:
    name, _, part = str(as_path(path)).partition("::")
    return (Path(name), part) if part and not os.path.exists(path) else (Path(path), "")


def with_inputs(source: Any, inputs: Any, dimensions: Mapping[str, int] | None, notes: list[str]) -> Captured:
    """A model and its inputs as `load_with_bundle` and `as_sources` take them.

    A module is captured on its inputs. Without inputs or `dimensions`, a model that has samples gives those.
    """
    given = Captured(source, inputs)
    if isinstance(source, Program | Bundle):
        return given
    if not isinstance(source, str | os.PathLike):
        captured = Captured(*next(filter(None, (own.capture(source, inputs) for own in all_dialects())), given))
        return captured._replace(inputs=None) if dimensions and inputs is None else captured
    location, part = _file_and_part(source)
    if dimensions or not (inputs is None or (isinstance(inputs, list | tuple) and not inputs)) or is_bundle(location):
        return given
    dialect = next((dialect for dialect in all_dialects() if dialect.suffix == location.suffix.lower()), None)
    try:
        samples = dialect and dialect.sample_inputs(location, part)
    except FormatError as error:
        notes.append(f"The sample inputs cannot be read. {error}")
        return given
    notes += ["No inputs were given, so the file's sample inputs are used."] * bool(samples)
    return Captured(source, samples or inputs)


def load_with_bundle(source: Program | PathLike, weights: PathLike | None = None) -> tuple[Program, Bundle | None]:
    """A program, and the bundle that it is in, if it is in one. `source` may also be a model object of a dialect."""
    if not isinstance(source, str | os.PathLike):
        return _with_weights(_as_program(source), weights), None
    if is_bundle(source):
        bundle = read_bundle(source)
        return _with_weights(bundle.program, weights), bundle
    value = load(source, weights)
    if not isinstance(value, Program):
        raise FormatError(f"{source}: it holds a {type(value).__name__}, not a program.")
    return value, None


def _as_program(model: Any) -> Program:
    if isinstance(model, Program):
        return model
    for dialect in all_dialects():
        if (program := dialect.from_model(model)) is not None:
            return program
    raise InputError(f"A {type(model).__name__} is not a program. Give a file's path, or use reprokit.trace.")


def _with_weights(program: Program, weights: PathLike | None) -> Program:
    return dialect_of(program).attach_weights(program, Path(weights)) if weights else program


def _load(path: Path, part: str) -> Any:
    suffix = path.suffix.lower()
    if is_bundle(path):
        return read_program(path)
    if path.name == PROGRAM and has_our_manifest(path.parent):
        # Its tensors are in the bundle's other files.
        return read_program(path.parent)
    with reading(path) as stream:
        if suffix == ".msgpack":
            return read_msgpack(stream)
        document = parse_any_json(stream.read()) if suffix == ".json" else None
        is_ours = isinstance(document, dict) and (document.get("format") == FORMAT or tvm.is_graph(document))
        if not is_ours and (dialect := _dialect_of_file(path)):
            return dialect.read_part(path, part) if part else dialect.read(path)
        if suffix == ".json":
            return from_json(document)
        readable = filter(None, (".json", ".msgpack", ".repro.zip", *(x.describe_files() for x in all_dialects())))
        raise FormatError(f"its format is not known. These can be read: {', '.join(dict.fromkeys(readable))}.")


def _dialect_of_file(path: Path) -> Dialect | None:
    """Some dialects recognise a file of any name by its content. One that has the file's suffix is asked first."""
    for has_suffix in (True, False):
        for dialect in all_dialects():
            if (dialect.suffix == path.suffix.lower()) is has_suffix and dialect.recognises(path):
                return dialect
    return None
