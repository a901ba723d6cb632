"""Whether a program survives both codecs."""

from dataclasses import replace
from typing import Any

import msgpack
import numpy as np

from reprokit.formats import json_format, msgpack_format
from reprokit.formats.document import from_document, to_document
from reprokit.ir.program import Program


def codec_that_changes(program: Program) -> str | None:
    """Tensor data is passed by reference: its digests guard it, and copying weights would double a replay."""
    arrays: list[np.ndarray] = []

    def keep(array: np.ndarray) -> int:
        arrays.append(array)
        return len(arrays) - 1

    by_reference: dict[str, Any] = {"write_tensor": keep, "read_tensor": lambda dtype, shape, number: arrays[number]}
    text, binary = (replace(codec.SPELLING, **by_reference) for codec in (json_format, msgpack_format))
    if from_document(json_format.parse_json(b"".join(json_format.json_pieces(program, text))), text) != program:
        return "JSON"
    return (
        "msgpack"
        if from_document(msgpack.unpackb(msgpack.packb(to_document(program, binary))), binary) != program
        else None
    )
