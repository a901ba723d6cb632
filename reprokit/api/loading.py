"""Reading a file of any format, chosen by its suffix and content."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from reprokit.api.arguments import as_path
from reprokit.bundles.bundle import Bundle
from reprokit.bundles.names import MANIFEST, PROGRAM, has_our_manifest, innermost, is_bundle_folder
from reprokit.bundles.storage import read_bundle, read_program
from reprokit.errors import FormatError, InputError
from reprokit.files import PathLike, file_beside, naming, reading
from reprokit.formats.json_format import from_json, parse_any_json
from reprokit.formats.msgpack_format import read_msgpack
from reprokit.ir.program import Program

_READABLE = ".json, .msgpack, .onnx, .repro.zip, .py, and Paddle's printed text"


def is_bundle(path: PathLike) -> bool:
    location = Path(path)
    return location.suffix.lower() == ".zip" or location.name == MANIFEST or is_bundle_folder(innermost(location))


def load(path: PathLike, weights: PathLike | None = None) -> Any:
    """The object or program in a file of any readable format. A bundle loads as its program.

    `weights` is a file of the parameters of a Paddle program.
    """
    name, _, class_name = str(as_path(path)).partition("::")
    location = Path(name if class_name and not os.path.exists(path) else path)
    value = _load(location, class_name)
    if weights and not isinstance(value, Program):
        raise InputError(f"{path}: it holds no program, so it takes no weights.")
    return _with_weights(value, weights or _weights_beside(location, value))


def load_with_bundle(source: Program | PathLike, weights: PathLike | None = None) -> tuple[Program, Bundle | None]:
    """A program, and the bundle that it is in, if it is in one."""
    if isinstance(source, Program):
        return _with_weights(source, weights), None
    if type(source).__name__ == "ModelProto":
        from reprokit.dialects.onnx.reader import from_model

        return _with_weights(from_model(source), weights), None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A {type(source).__name__} is not a program. Give a file's path, or use reprokit.trace.")
    if is_bundle(source):
        bundle = read_bundle(source)
        return _with_weights(bundle.program, weights), bundle
    value = load(source, weights)
    if not isinstance(value, Program):
        raise FormatError(f"{source}: it holds a {type(value).__name__}, not a program.")
    return value, None


def _with_weights(program: Program, weights: PathLike | None) -> Program:
    if not weights:
        return program
    from reprokit.dialects.paddle.weights import attach_weights

    return attach_weights(program, weights)


def _weights_beside(path: Path, value: Any) -> Path | None:
    """Paddle saves a model as NAME.json and NAME.pdiparams."""
    if path.suffix.lower() != ".json" or not isinstance(value, Program):
        return None
    beside = next(filter(Path.exists, map(path.with_suffix, (".pdiparams", ".PDIPARAMS"))), None)
    if beside and any(op.kind == "builtin.parameter" and "value" not in op.attributes for op in value.walk()):
        with naming(path):
            return file_beside(path, beside.name)
    return None


def _load(path: Path, class_name: str) -> Any:
    suffix = path.suffix.lower()
    if is_bundle(path):
        return read_program(path)
    if path.name == PROGRAM and has_our_manifest(path.parent):
        # Its tensors are in the bundle's other files.
        return read_program(path.parent)
    with reading(path) as stream:
        if suffix == ".onnx":
            from reprokit.dialects.onnx.reader import read_model

            return read_model(stream, path)
        if suffix == ".msgpack":
            return read_msgpack(stream)
        if suffix == ".json":
            document = parse_any_json(stream.read())
            if not (isinstance(document, dict) and "base_code" in document):
                return from_json(document)
            from reprokit.dialects.paddle.saved_model import from_saved_model

            return from_saved_model(document)
        return _load_text(stream.read(), path, class_name)


def _load_text(data: bytes, path: Path, class_name: str) -> Program:
    from reprokit.dialects.paddle.text import OP_START, parse_text
    from reprokit.dialects.python.reader import parse_code

    # A log may hold any bytes outside the program.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if path.suffix.lower() == ".py" or ("self.Op(" in text and "def __call__" in text):
        return parse_code(text, path, class_name)
    if OP_START.search(text) or path.suffix.lower() == ".pir":
        return parse_text(text)
    raise FormatError(f"its format is not known. These can be read: {_READABLE}.")
