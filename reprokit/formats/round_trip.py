"""Whether a program comes back unchanged from the writers and readers that `save` and `load` use."""

import numpy as np

from reprokit.errors import ReprokitError
from reprokit.formats import json_format, msgpack_format
from reprokit.ir.context import freeze
from reprokit.ir.graph import Op
from reprokit.ir.program import Program

_MOST_TENSOR_BYTES, _KEPT_ELEMENTS = 1 << 24, 1 << 10


def codec_that_changes(program: Program) -> str | None:
    """The name of a codec that changes the program, or fails on it."""
    sample = _with_short_weights(program)
    codecs = {
        "JSON": lambda: json_format.load_json(json_format.save_json(sample)),
        "msgpack": lambda: msgpack_format.load_msgpack(msgpack_format.save_msgpack(sample)),
    }
    for name, round_trip in codecs.items():
        try:
            copy = round_trip()
        except ReprokitError:
            return name
        if not isinstance(copy, Program) or copy.digest(structural=False) != sample.digest(structural=False):
            return name
    return None


def _with_short_weights(program: Program) -> Program:
    """Of a large model only the start of each weight is kept, as JSON would take several times its size in memory."""
    if sum(tensor.nbytes for tensor in program.columns.table.tensors) <= _MOST_TENSOR_BYTES:
        return program

    def shortened(op: Op, original: Op) -> Op:
        starts = {
            name: value.reshape(-1)[:_KEPT_ELEMENTS]
            for name, value in op.attributes.items()
            if isinstance(value, np.ndarray) and value.size > _KEPT_ELEMENTS
        }
        return op._replace(attributes=freeze({**op.attributes, **starts})) if starts else op

    return program.map_ops(shortened)
