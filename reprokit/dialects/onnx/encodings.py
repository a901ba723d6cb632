"""How a tensor's elements are stored: in `raw_data`, in a typed field such as `float_data`, or in an external file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from reprokit.dialects.onnx.notes import DATA_FIELDS, Notes, read_notes, write_notes
from reprokit.dialects.onnx.protos import DecodeError, onnx, read_tensor, stored_bytes, write_element
from reprokit.errors import FormatError
from reprokit.files import replacing
from reprokit.formats.varints import varint
from reprokit.ir.tensors import tensor_bytes
from reprokit.ir.types import as_dtype, boolean

_TYPED, _SIGN_EXTENDED = "typed", "sign_extended"
"""Values of the note `encoding`. The standard stores a narrow float's bits unsigned, but some writers do not."""
_EXTERNAL_KEYS = ("location", "offset", "length")
_LEAST_EXTERNAL_BYTES, _ALIGNMENT, _LONGEST_GAP = 1024, 4096, 2**16


def tensor_notes(message: Any, array: np.ndarray, files: dict[str, int], *modelled: str) -> dict[str, Any]:
    """The notes of a TensorProto that was read as `array`. `files` numbers the model's data files as they are met."""
    notes = read_notes(message, *modelled)
    if message.data_location == onnx.TensorProto.EXTERNAL and not array.dtype.hasobject:
        return notes | {"external": _external_note(message, array, files)}
    used = [name for name in DATA_FIELDS[1:] if len(getattr(message, name))]
    is_raw, dtype = message.HasField("raw_data"), as_dtype(array.dtype)
    # Only narrow types have spare bits, in which two encodings of one value can differ.
    if is_raw and not used and dtype.bits >= 8 and dtype is not boolean and not array.dtype.hasobject:
        return notes
    if not is_raw and used in (["float_data"], ["double_data"], ["int64_data"]):
        return notes | {"encoding": _TYPED}
    for encoding in [None] if is_raw or array.dtype.hasobject else [_TYPED, _SIGN_EXTENDED]:
        written = onnx.TensorProto(data_type=message.data_type)
        _write_elements(written, array, encoding)
        if _data_of(written) == _data_of(message):
            return notes | ({"encoding": encoding} if encoding else {})
    return notes | {"irregular_data": _data_of(message)}


def _external_note(message: Any, array: np.ndarray, files: dict[str, int]) -> dict[str, Any]:
    """The file's name is not kept: a bundle must not choose the names of files that are written beside a script."""
    entries = {entry.key: entry.value for entry in message.external_data}
    size = len(stored_bytes(array))
    return {
        "file": files.setdefault(os.path.normpath(entries["location"]), len(files)),
        "keys": [key for key in entries if key in _EXTERNAL_KEYS],
        "offset": int(entries.get("offset") or 0),
        "size": size,
        "length": int(entries.get("length") or size),
    }


def _data_of(message: Any) -> bytes:
    present = [name for name in DATA_FIELDS if name != "raw_data" or message.HasField(name)]
    return onnx.TensorProto(**{name: getattr(message, name) for name in present}).SerializeToString()


def _write_elements(message: Any, array: np.ndarray, encoding: str | None) -> None:
    dtype = as_dtype(array.dtype)
    if array.dtype.hasobject:
        message.string_data.extend(array.flat)
        return
    if encoding not in (_TYPED, _SIGN_EXTENDED):
        message.raw_data = bytes(stored_bytes(array))
        return
    field = onnx.helper.tensor_dtype_to_field(message.data_type)
    # Elements of 6 bits get an entry each, and those of 2 or 4 bits share one as they would a byte.
    data = bytes(tensor_bytes(array) if dtype.bits == 6 else stored_bytes(array))
    if field in ("float_data", "double_data"):
        # A packed field of floats has the layout of raw data, and merging it keeps the bits of every NaN.
        message.MergeFromString(
            varint(message.DESCRIPTOR.fields_by_name[field].number << 3 | 2) + varint(len(data)) + data
        )
        return
    is_signed = (dtype.is_integer and dtype.is_signed and dtype.bits >= 8) or (
        encoding == _SIGN_EXTENDED and field == "int32_data"
    )
    getattr(message, field).extend(np.frombuffer(data, f"<{'i' if is_signed else 'u'}{dtype.itemsize}").tolist())


def _write_irregular(message: Any, array: np.ndarray, encoded: bytes) -> bool:
    """Write the data fields as the file had them, if they still hold `array`."""
    try:
        data = _data_of(onnx.TensorProto.FromString(encoded))
        candidate = onnx.TensorProto(dims=message.dims, data_type=message.data_type)
        candidate.MergeFromString(data)
        found = read_tensor(candidate)
    except (DecodeError, FormatError):
        return False
    is_same = found.tolist() == array.tolist() if array.dtype.hasobject else found.tobytes() == array.tobytes()
    if is_same:
        message.MergeFromString(data)
    return is_same


class _External(NamedTuple):
    message: Any
    array: np.ndarray
    note: Notes


class TensorWriter:
    """Writes tensors as their notes say. Those for external files wait until `write_data_files` lays them out."""

    def __init__(self, allows_external: bool = False, is_large: bool = False) -> None:
        """With `is_large`, all but the small tensors go to an external file, because the model could not hold them."""
        self._allows_external, self._is_large = allows_external, is_large
        self._files: dict[int, list[_External]] = {}

    def write(self, message: Any, array: np.ndarray, notes: Notes) -> None:
        message.dims.extend(array.shape)
        message.data_type = write_element(as_dtype(array.dtype))
        external = notes.get("external") if self._allows_external else None
        if external is None and self._is_large and array.nbytes >= _LEAST_EXTERNAL_BYTES:
            external = {"file": 0, "keys": _EXTERNAL_KEYS}
        if external is not None and not array.dtype.hasobject:
            message.data_location = onnx.TensorProto.EXTERNAL
            self._files.setdefault(external["file"], []).append(_External(message, array, external))
        elif "irregular_data" not in notes or not _write_irregular(message, array, notes["irregular_data"]):
            _write_elements(message, array, notes.get("encoding"))
        write_notes(message, notes)

    def write_data_files(self, first: Path) -> None:
        """Further files add `.1`, `.2` and so on to the name of `first`. Tensors that shared a file share one again."""
        for position, number in enumerate(sorted(self._files)):
            location = f"{first.name}.{position}" if position else first.name
            with replacing(first.with_name(location)) as stream:
                _write_data_file(stream, location, self._files[number])


def _offset_after(end: int, wanted: int | None) -> int:
    """A tensor's old offset if that is free and near, and otherwise the next one with the same alignment."""
    if wanted is not None and 0 <= wanted - end <= _LONGEST_GAP:
        return wanted
    return end + ((wanted or 0) - end) % _ALIGNMENT


def _declared_length(note: Notes, size: int) -> int:
    """A file may declare more bytes than a tensor has. That is kept for as long as the tensor's size is."""
    return min(max(note["length"], size), size + _LONGEST_GAP) if note.get("size") == size else size


def _write_data_file(stream: BinaryIO, location: str, tensors: list[_External]) -> None:
    end = file_size = offset = 0
    previous: tuple[int | None, Any] = None, b""
    for message, array, note in sorted(tensors, key=lambda own: (own.note.get("offset", 2**64), own.array.size)):
        wanted, data = note.get("offset"), stored_bytes(array)
        # Tensors that shared their bytes do so again.
        if wanted is None or (wanted, data) != previous:
            offset, previous = _offset_after(end, wanted), (wanted, data)
            stream.writelines([bytes(offset - end), data])
            end = offset + len(data)
        length = _declared_length(note, len(data))
        file_size, entries = max(file_size, offset + length), {"location": location, "offset": offset, "length": length}
        for key in dict.fromkeys([*note["keys"], *(["location"] if offset == wanted else _EXTERNAL_KEYS)]):
            message.external_data.add(key=key, value=str(entries[key]))
    stream.write(bytes(file_size - end))
