"""The msgpack encoding: one array with the document and then the data of its tensors, which is read without copying."""

import io
import os
import struct
from dataclasses import replace
from typing import Any, BinaryIO

import msgpack
import numpy as np

from reprokit.errors import FormatError
from reprokit.formats.document import Spelling, expect, from_document, to_document
from reprokit.ir.tensors import tensor_bytes, tensor_from_bytes
from reprokit.ir.types import DType

# A msgpack bin holds at most 4 GiB, so the data of one tensor may take several.
CHUNK_BYTES = 1 << 30
_BIN_32 = struct.Struct(">BI")
_BIN_LENGTHS = {b"\xc4": 1, b"\xc5": 2, b"\xc6": 4}


def _write_column(column: np.ndarray) -> memoryview:
    return column.view(np.uint8).data


def _read_column(data: Any, dtype: str) -> np.ndarray:
    return np.frombuffer(expect(data, bytes, "a column"), dtype)


SPELLING = Spelling(_write_column, _read_column)


def write_msgpack(value: Any, stream: BinaryIO) -> None:
    chunks: list[memoryview] = []

    def write_tensor(array: np.ndarray) -> int:
        data = tensor_bytes(array)
        chunks.extend(data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))
        return len(data)

    document = to_document(value, replace(SPELLING, write_tensor=write_tensor))
    packer = msgpack.Packer()
    head = packer.pack_array_header(1 + len(chunks)) + packer.pack(document)
    if chunks and isinstance(stream, io.BufferedWriter) and hasattr(os, "posix_fallocate"):
        # Preallocating the output is faster than growing it.
        size = len(head) + sum(_BIN_32.size + len(chunk) for chunk in chunks)
        os.posix_fallocate(stream.fileno(), stream.tell(), size)
    stream.write(head)
    for chunk in chunks:
        stream.write(_BIN_32.pack(0xC6, len(chunk)))
        stream.write(chunk)


def read_msgpack(stream: BinaryIO) -> Any:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    try:
        unpacker = msgpack.Unpacker(stream, max_buffer_size=max(size, 1), read_size=min(max(size, 1), 1 << 20))
        unread = unpacker.read_array_header() - 1
        document = unpacker.unpack()
    except msgpack.OutOfData:
        raise FormatError("it is truncated.") from None
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise FormatError(f"it is truncated, or is not a reprokit msgpack file: {error}") from None
    stream.seek(unpacker.tell())

    def read_tensor(dtype: DType, shape: list[int], length: Any) -> np.ndarray:
        nonlocal unread
        if not 0 <= expect(length, int, "a tensor's length") <= size - stream.tell():
            raise FormatError("it is truncated.")
        data, filled = np.empty(length, np.uint8), 0
        while filled < length:
            chunk = int.from_bytes(stream.read(_BIN_LENGTHS.get(stream.read(1), 0)), "big")
            if not 0 < chunk <= length - filled or stream.readinto(data[filled : filled + chunk]) != chunk:  # type: ignore[attr-defined]
                raise FormatError("the data of a tensor is truncated or damaged.")
            filled += chunk
            unread -= 1
        return tensor_from_bytes(dtype, shape, data)

    value = from_document(document, replace(SPELLING, read_tensor=read_tensor))
    if unread or stream.tell() != size:
        raise FormatError("it does not end where its content does.")
    return value


def save_msgpack(value: Any) -> bytes:
    """Any saveable object as msgpack."""
    stream = io.BytesIO()
    write_msgpack(value, stream)
    return stream.getvalue()


def load_msgpack(data: bytes) -> Any:
    return read_msgpack(io.BytesIO(data))
