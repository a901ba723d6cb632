"""Files of named arrays: `.npz`, `.npy`, safetensors, and the JSON that Polygraphy saves. Nothing is unpickled."""

import base64
import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np

from reprokit.errors import FormatError, ProgramError, UnsupportedError
from reprokit.files import PathLike, reading, replacing, require_size
from reprokit.formats.json_format import parse_json
from reprokit.ir.tensors import tensor_from_bytes
from reprokit.ir.types import as_dtype

Arrays = dict[str, Any]
UNNAMED = "arr_0"
_SAFETENSORS_TYPES = {
    "BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
}  # fmt: skip
ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    NotImplementedError,
    RuntimeError,
    ValueError,
    OverflowError,
    OSError,
)


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except (
        *ZIP_ERRORS,
        KeyError,
        TypeError,
        AttributeError,
        SyntaxError,
        TokenError,
        MemoryError,
        ProgramError,
    ) as error:
        raise FormatError(f"it is truncated, or is not {what}: {error}") from None


def _read_npy(stream: Any) -> np.ndarray:
    return np.lib.format.read_array(stream, allow_pickle=False)


def _read_npz(stream: BinaryIO) -> list[Arrays]:
    with _parsing("an .npz file of plain arrays"), zipfile.ZipFile(stream) as archive:
        require_size(sum(entry.file_size for entry in archive.infolist()), "it unpacks to")
        return [{name.removesuffix(".npy"): _read_npy(archive.open(name)) for name in archive.namelist()}]


def _read_safetensors(stream: BinaryIO) -> list[Arrays]:
    import safetensors

    try:
        tensors = safetensors.deserialize(stream.read())
    except safetensors.SafetensorError as error:
        raise FormatError(f"it is truncated, or is not a safetensors file: {error}") from None
    with _parsing("a safetensors file of known dtypes"):
        return [
            {
                name: tensor_from_bytes(as_dtype(_SAFETENSORS_TYPES[t["dtype"]]), t["shape"], t["data"])
                for name, t in tensors
            }
        ]


def _read_polygraphy(stream: BinaryIO) -> list[Arrays]:
    """`--save-inputs` writes a list of feeds. `--save-outputs` writes one such list for each runner."""

    def array(record: Any) -> np.ndarray:
        return _read_npy(io.BytesIO(base64.b64decode(record.get("values", record)["array"], validate=True)))

    document = parse_json(stream.read())
    with _parsing("a file of inputs or outputs that Polygraphy saved"):
        if isinstance(document, dict):
            if len(document["lst"]) != 1:
                raise FormatError(f"it holds the outputs of {len(document['lst'])} runners. Save those of one.")
            document = [iteration["outputs"] for iteration in document["lst"][0][1]]
        return [{name: array(record) for name, record in feed.items()} for feed in document]


def read_arrays(path: PathLike) -> list[Arrays]:
    """Each set of arrays in a file. Only Polygraphy's files hold more than one."""
    suffix = Path(path).suffix.lower()
    with reading(path) as stream:
        if suffix == ".npy":
            with _parsing("an .npy file of a plain array"):
                return [{UNNAMED: _read_npy(stream)}]
        return {".safetensors": _read_safetensors, ".json": _read_polygraphy}.get(suffix, _read_npz)(stream)


def write_npz(path: PathLike, arrays: Mapping[str, Any]) -> None:
    """`numpy.savez` cannot take every name. NumPy reads bfloat16 and its kin back as raw bytes."""
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray):
                raise UnsupportedError(f"The output {name!r} is not a tensor, so it cannot go in an .npz file.")
            raw = array if array.dtype.type.__module__ == "numpy" else array.view(f"V{array.itemsize}")
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, raw.astype(bytes) if raw.dtype == object else raw, allow_pickle=False)
