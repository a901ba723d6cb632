"""Writing a file in the format that its suffix names."""

from __future__ import annotations

from typing import Any

from reprokit.api.arguments import as_path
from reprokit.api.loading import is_bundle
from reprokit.bundles.storage import read_bundle
from reprokit.errors import InputError, counted
from reprokit.files import PathLike, replacing
from reprokit.formats.arrays import write_npz
from reprokit.formats.json_format import json_pieces
from reprokit.formats.msgpack_format import write_msgpack
from reprokit.ir.dialect import all_dialects
from reprokit.ir.program import Program
from reprokit.judging.judge import Judge


def save(value: Any, path: PathLike) -> None:
    """Write any saveable object as `.json` or `.msgpack`, or a program as a dialect's file, such as `.onnx`."""
    location = as_path(path)
    suffix = location.suffix.lower()
    if suffix in (".json", ".msgpack"):
        with replacing(path) as stream:
            if suffix == ".json":
                stream.writelines(json_pieces(value))
            else:
                write_msgpack(value, stream)
        return
    dialect = next((dialect for dialect in all_dialects() if suffix and dialect.suffix == suffix), None)
    if dialect is None:
        *suffixes, last = dict.fromkeys((".json", ".msgpack", *filter(None, (x.suffix for x in all_dialects()))))
        hint = " A bundle is made by record." if suffix == ".zip" else ""
        raise InputError(f"{path}: the suffix must be {', '.join(suffixes)} or {last}.{hint}")
    if not isinstance(value, Program):
        raise InputError(f"Only a program can be saved as {suffix}, not a {type(value).__name__}.")
    dialect.write(value, location)


def save_feed(source: PathLike, path: PathLike, number: int, expected: bool) -> str:
    """Write the inputs, or the expected outputs, of one of a bundle's feeds as `.npz`. Returns what was written."""
    if not is_bundle(source):
        raise InputError(f"{source}: only a bundle has arrays to write as .npz. Make one with record.")
    bundle = read_bundle(source)
    if number > len(bundle.feeds):
        raise InputError(f"{source}: it has {counted(len(bundle.feeds), 'feed')}, so there is no feed {number}.")
    feed = bundle.feeds[number - 1]
    arrays = {name: value for name, value in feed.inputs.items() if value is not None}
    if expected:
        outcome = next((own for own in feed.expected if own.status == "ok"), None)
        if outcome is None:
            raise InputError(f"{source}: feed {number} expects no outputs.")
        arrays = Judge(bundle.program, bundle.policy, bundle.seed, bundle.functions).values_of(outcome, feed.inputs)
    write_npz(path, arrays)
    return f"the {'expected outputs' if expected else 'inputs'} of feed {number} of {len(bundle.feeds)}"
