"""Files of named arrays: `.npz`, `.npy`, safetensors and JSON. Nothing is unpickled."""

import base64
import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np

from reprokit.errors import FormatError, UnsupportedError
from reprokit.files import PathLike, reading, replacing
from reprokit.formats.json_arrays import JsonValue
from reprokit.formats.zips import ZIP_ERRORS, is_content, open_zip
from reprokit.ir.tensors import tensor_from_bytes
from reprokit.ir.types import as_dtype
from reprokit.ir.values import is_map

Arrays = dict[str, Any]
UNNAMED = "arr_0"
_SAFETENSORS_TYPES = {
    "BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
}  # fmt: skip
# NumPy parses a header as a Python literal, and a short file may declare an array of any size.
_FAULTS = (*ZIP_ERRORS, LookupError, TypeError, AttributeError, SyntaxError, TokenError, MemoryError)


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except _FAULTS as error:
        reason = str(error).partition("\n")[0]
        raise FormatError(f"it is truncated, or is not {what}: {reason}") from None


def _read_array(stream: Any) -> np.ndarray:
    array = np.lib.format.read_array(stream, allow_pickle=False)
    if not array.itemsize:
        raise FormatError(f"it holds an array of {array.dtype}, whose elements have no size.")
    if array.dtype.kind == "U":
        # NumPy accepts any 32 bits as a character. Decoding refuses those that are not Unicode.
        array.astype(array.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
    return array


def _read_npy(stream: BinaryIO) -> list[Arrays]:
    with _parsing("an .npy file of a plain array"):
        return [{UNNAMED: _read_array(stream)}]


def _read_npz(stream: BinaryIO) -> list[Arrays]:
    with open_zip(stream, "an .npz file") as archive, _parsing("an .npz file of plain arrays"):
        # Of two members with one name, the last counts, as in NumPy.
        members = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist() if is_content(entry)}
        return [{name: _read_array(archive.open(entry)) for name, entry in members.items()}]


def _read_safetensors(stream: BinaryIO) -> list[Arrays]:
    import safetensors

    try:
        tensors = safetensors.deserialize(stream.read())
    except safetensors.SafetensorError as error:
        raise FormatError(f"it is truncated, or is not a safetensors file: {error}") from None

    def array(record: Any) -> np.ndarray:
        return tensor_from_bytes(as_dtype(_SAFETENSORS_TYPES[record["dtype"]]), record["shape"], record["data"])

    with _parsing("a safetensors file of known dtypes"):
        return [{name: array(record) for name, record in tensors}]


def _from_polygraphy(document: Any) -> list[Arrays]:
    """`--save-inputs` writes a list of feeds. `--save-outputs` writes one such list for each runner."""

    def array(record: Any) -> np.ndarray:
        return _read_array(io.BytesIO(base64.b64decode(record.get("values", record)["array"], validate=True)))

    try:
        if isinstance(document, dict):
            if len(document["lst"]) != 1:
                raise FormatError(f"it holds the outputs of {len(document['lst'])} runners. Save those of one.")
            document = [iteration["outputs"] for iteration in document["lst"][0][1]]
        return [{name: array(record) for name, record in feed.items()} for feed in document]
    except FormatError:
        raise
    except _FAULTS:
        raise FormatError(
            'it holds no arrays that can be read. Write them as {"NAME": [[1, 2], [3, 4]]}, '
            "or as Polygraphy saves them."
        ) from None


def _is_polygraphy_array(value: Any) -> bool:
    """Any other object is a map, whose values are numbers or strings."""
    if not isinstance(value, dict):
        return False
    is_encoded = str(value.get("array")).startswith(base64.b64encode(np.lib.format.MAGIC_PREFIX).decode())
    return is_encoded or "polygraphy_class" in value or any(isinstance(x, dict | list) for x in value.values())


def _read_json(stream: BinaryIO) -> list[Arrays]:
    """Lists by name, a list of such sets, one array's bare list, or what Polygraphy saves."""
    try:
        # Unlike orjson, this takes the NaN and Infinity that Python's own `json.dump` writes.
        document = json.loads(stream.read())
    except ValueError as error:
        raise FormatError(f"it is not valid JSON, and may be truncated: {error}.") from None
    is_list_of_sets = isinstance(document, list) and all(isinstance(item, dict) for item in document)
    sets = document if is_list_of_sets else [document if isinstance(document, dict) else {UNNAMED: document}]
    if any("polygraphy_class" in own or any(map(_is_polygraphy_array, own.values())) for own in sets):
        sets = _from_polygraphy(document)
    else:
        sets = [{name: JsonValue(value) for name, value in own.items()} for own in sets]
    if not sets:
        raise FormatError("it holds no set of arrays.")
    return sets


def _read_by_content(stream: BinaryIO) -> list[Arrays]:
    start = stream.read(len(np.lib.format.MAGIC_PREFIX))
    stream.seek(0)
    if start == np.lib.format.MAGIC_PREFIX:
        return _read_npy(stream)
    if start.startswith(b"PK"):
        return _read_npz(stream)
    raise FormatError(
        f"it is in no known format ({', '.join(ARRAY_SUFFIXES)}). If it is raw data, it lacks a name, a dtype and a "
        "shape. Add them with numpy.savez('arrays.npz', NAME=numpy.fromfile(PATH, DTYPE).reshape(SHAPE))."
    )


_READERS = {".npz": _read_npz, ".npy": _read_npy, ".safetensors": _read_safetensors, ".json": _read_json}
ARRAY_SUFFIXES = tuple(_READERS)


def read_arrays(path: PathLike) -> list[Arrays]:
    """Each set of arrays in a file. There is at least one, and only JSON files hold more."""
    with reading(path) as stream:
        return _READERS.get(Path(path).suffix.lower(), _read_by_content)(stream)


def _with_maps_apart(arrays: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in arrays.items():
        yield from zip((f"{name}.keys", f"{name}.values"), value, strict=True) if is_map(value) else [(name, value)]


def write_npz(path: PathLike, arrays: Mapping[str, Any]) -> None:
    """`numpy.savez` cannot take every name. NumPy reads bfloat16 and its kin back as raw bytes."""
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in _with_maps_apart(arrays):
            if not isinstance(array, np.ndarray):
                raise UnsupportedError(f"The value {name!r} is not a tensor, so it cannot go in an .npz file.")
            raw = array if array.dtype.type.__module__ == "numpy" else array.view(f"V{array.itemsize}")
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, raw.astype(bytes) if raw.dtype == object else raw, allow_pickle=False)
