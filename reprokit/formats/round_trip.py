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
    documents = {
        "JSON": (json_format.parse_json(b"".join(json_format.json_pieces(program, text))), text),
        "msgpack": (msgpack.unpackb(msgpack.packb(to_document(program, binary))), binary),
    }
    # A copy with the digest of a valid program is valid.
    digest = program.digest(structural=False)
    copies = {name: from_document(*document, validate=False) for name, document in documents.items()}
    return next((name for name, copy in copies.items() if copy.digest(structural=False) != digest), None)
