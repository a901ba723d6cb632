"""Reading a bundle for a replay, behind a memo: checking a small bundle takes longer than running it.

The memo holds what the bundle reader and the round trip gave for these very bytes, under this very code.
It lies in the kernel cache, which only its owner can write to, and which is trusted with machine code already.
"""

import io
import os
import pickle
from contextlib import suppress
from typing import Any

import msgpack
import numpy as np
import orjson

from reprokit.backends import cache
from reprokit.bundles.bundle import Bundle
from reprokit.bundles.containers import ZipContainer, open_container
from reprokit.bundles.names import MANIFEST, PROGRAM
from reprokit.bundles.storage import BundleReader, TensorReader
from reprokit.errors import FormatError
from reprokit.files import reading
from reprokit.formats.round_trip import codec_that_changes
from reprokit.ir.builder import Builder
from reprokit.ir.nodes import find_node_class
from reprokit.ir.types import as_dtype, tensor_type
from reprokit.limits import FILE_LIMIT, JSON_LIMIT, REPEATS_VARIABLE
from reprokit.source_files import is_ours

_LARGEST_SMALL_FILE = 1 << 18
_LIBRARIES = f"{orjson.__version__} {msgpack.version} {np.__version__}"


def codecs_work() -> bool:
    """Whether a small program survives both codecs. A key cannot show that a library is broken or has been patched."""
    builder = Builder()
    x = builder.input("x", tensor_type("float32", ["n", 3]))
    tensor = np.array([-0.0, np.nan, 0.1], np.float32)
    attributes = {"tensor": tensor, "numbers": (1, -(2**63), 0.1, -0.0), "text": 'é\n"'}
    op = builder.op("probe.op", [x], attributes, [x.type], label="label", notes={"note": b"\xff"})
    return codec_that_changes(builder.finish({"y": op.results[0]})) is None


def read_for_replay(path: str, may_map: bool, may_remember: bool) -> tuple[Bundle, str | None]:
    """The bundle, and any codec that its program does not survive."""
    if may_remember and path.lower().endswith(".zip") and os.path.isfile(path):
        with reading(path) as stream:
            if len(data := stream.read(_LARGEST_SMALL_FILE)) < _LARGEST_SMALL_FILE:
                return _read_small_file(data)
    with open_container(path) as container:
        tensors = TensorReader(container, may_map)
        return _read_beside_tensors(tensors) if may_remember else _read(tensors)


def _read(tensors: TensorReader) -> tuple[Bundle, str | None]:
    bundle = BundleReader(tensors).bundle()
    # Every run asks for the types of the inputs, and a program pickles them once they are known.
    _ = bundle.program.inputs
    return bundle, codec_that_changes(bundle.program)


def _read_small_file(data: bytes) -> tuple[Bundle, str | None]:
    """The memo is keyed by the whole file, and holds the whole bundle."""
    key = _key(data)
    if (entry := cache.find(key)) is not None:
        return pickle.loads(entry), None
    bundle, codec = _read(TensorReader(ZipContainer(io.BytesIO(data))))
    if codec is None and _can_be_remembered(bundle):
        cache.store(key, pickle.dumps(bundle, pickle.HIGHEST_PROTOCOL))
    return bundle, codec


def _read_beside_tensors(tensors: TensorReader) -> tuple[Bundle, str | None]:
    """The memo is keyed by the JSON, and only names the tensors, which are read and held to their digests each time."""

    def current_key() -> str:
        return _key(*(tensors.container.read(name).tobytes() for name in (MANIFEST, PROGRAM)))

    key = None
    # The reader has the better account of what is damaged, and can tell an edited output from damage.
    with suppress(FormatError):
        if (entry := cache.find(key := current_key())) is not None:
            return _TensorUnpickler(entry, tensors).load(), None
    bundle, codec = _read(tensors)
    if codec is None and _can_be_remembered(bundle) and key == current_key():
        _TensorPickler(stream := io.BytesIO(), tensors).dump(bundle)
        cache.store(key, stream.getvalue())
    return bundle, codec


class _TensorPickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, tensors: TensorReader) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._references = {id(array): reference for reference, array in tensors.arrays.items()}

    def persistent_id(self, value: object) -> object:
        return self._references.get(id(value))


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, entry: bytes, tensors: TensorReader) -> None:
        super().__init__(io.BytesIO(entry))
        self._tensors = tensors

    def persistent_load(self, reference: Any) -> np.ndarray:
        dtype, shape, digest = reference
        return self._tensors.read(as_dtype(dtype), shape, digest)


def _key(*contents: bytes) -> str:
    limits = [os.environ.get(name) for name in (FILE_LIMIT.variable, JSON_LIMIT.variable, REPEATS_VARIABLE)]
    return cache.cache_key(f"bundle {_LIBRARIES} {limits}", *contents)


def _can_be_remembered(bundle: Bundle) -> bool:
    """No key covers a user's code, which is what checks a user's types and attributes."""
    tables = [table for own in bundle.program.with_inner() for table in (own.columns.table, own.columns.notes)]
    keys = {tag.lstrip("*").partition("(")[0] for table in tables for tag in table.tags if tag.endswith(")")}
    return not bundle.edited and not bundle.functions and all(is_ours(find_node_class(key)) for key in keys)
