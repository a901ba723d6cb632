"""Sending objects between a worker and its parent. A run with every value exposed gives gigabytes of arrays."""

import pickle
from typing import Any

import numpy as np

_LEAST_SEPARATE_BYTES, _PIECE_BYTES = 1 << 16, 1 << 18


def send(connection: Any, message: Any) -> None:
    """Large arrays follow the pickle in pieces, so that neither side holds a second copy of them."""
    separate: list[memoryview] = []

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _LEAST_SEPARATE_BYTES:
            separate.append(buffer.raw())
        return not is_large

    pickled = pickle.dumps(message, protocol=5, buffer_callback=is_inline)
    connection.send((pickled, [view.nbytes for view in separate]))
    for view in separate:
        for start in range(0, view.nbytes, _PIECE_BYTES):
            connection.send_bytes(view[start : start + _PIECE_BYTES])


def receive(connection: Any) -> Any:
    pickled, sizes = connection.recv()
    buffers = [np.empty(size, np.uint8) for size in sizes]
    for buffer in buffers:
        for start in range(0, buffer.size, _PIECE_BYTES):
            connection.recv_bytes_into(buffer, start)
    return pickle.loads(pickled, buffers=buffers)
