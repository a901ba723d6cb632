"""The JSON encoding of a document."""

import binascii
import json
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from reprokit.errors import FormatError
from reprokit.formats import tvm
from reprokit.formats.document import Spelling, expect, from_document, to_document
from reprokit.ir.tensors import tensor_bytes, tensor_from_bytes
from reprokit.ir.types import DType

_TYPE_CODES = {"<i4": "i", "<i8": "q", "<f8": "d"}


def _read_column(numbers: Any, dtype: str) -> np.ndarray:
    # Unlike NumPy, `array` refuses strings, nested lists, and floats where integers belong.
    return np.asarray(array(_TYPE_CODES[dtype], expect(numbers, list, "a column")), dtype)


def _read_tensor(dtype: DType, shape: list[int], data: Any) -> np.ndarray:
    try:
        raw = binascii.a2b_base64(expect(data, str, "a tensor's data"), strict_mode=True)
    except ValueError as error:
        raise FormatError(f"the data of a tensor is not base64: {error}") from None
    return tensor_from_bytes(dtype, shape, raw)


def _write_tensor(tensor: np.ndarray) -> orjson.Fragment:
    return orjson.Fragment(b'"%b"' % binascii.b2a_base64(tensor_bytes(tensor), newline=False))


SPELLING = Spelling(lambda column: column, _read_column, _write_tensor, _read_tensor)


def _lines(value: Any, indent: bytes) -> Iterator[bytes]:
    """One key to a line, with each column on the line of its key: readable, and little larger than compact JSON."""
    is_mapping = isinstance(value, dict)
    if not (is_mapping or (isinstance(value, list) and value and isinstance(value[0], dict))):
        yield orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
        return
    yield b"{" if is_mapping else b"["
    for position, item in enumerate(value):
        yield (b",\n" if position else b"\n") + indent + (b' "%b": ' % item.encode() if is_mapping else b" ")
        yield from _lines(value[item] if is_mapping else item, indent + b" ")
    yield b"\n" + indent + (b"}" if is_mapping else b"]")


def json_pieces(value: Any, spelling: Spelling = SPELLING) -> Iterator[bytes]:
    yield from _lines(to_document(value, spelling), b"")
    yield b"\n"


def save_json(value: Any) -> str:
    """Any saveable object as strict JSON text."""
    return b"".join(json_pieces(value)).decode()


def as_text(data: str | bytes) -> str:
    try:
        return data.removeprefix("\ufeff") if isinstance(data, str) else data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise FormatError(f"it is not text: byte {error.start} is not valid {error.encoding}.") from None


def parse_json(data: str | bytes) -> Any:
    try:
        return orjson.loads(as_text(data))
    except orjson.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise FormatError(f"it is not valid JSON, and may be truncated: {error.msg} at {place}.") from None


def parse_any_json(data: str | bytes) -> Any:
    try:
        return parse_json(data)
    except FormatError:
        # TVM writes bare NaN and Infinity, which strict JSON does not allow.
        if (document := tvm.parse_leniently(as_text(data))) is None:
            raise
        return document


def from_json(document: Any) -> Any:
    return tvm.from_graph(document) if tvm.is_graph(document) else from_document(document, SPELLING)


def load_json(data: str | bytes) -> Any:
    """The object in the output of `save_json`, ours or TVM's."""
    return from_json(parse_any_json(data))
