"""Reading a bundle for a replay, behind a memo: checking a small bundle takes longer than running it.

The memo holds what the bundle reader and the round trip gave for a file with these very bytes, under this very code.
It lies in the kernel cache, which only its owner can write to, and which is trusted with machine code already.
"""

import io
import os
import pickle

import msgpack
import numpy as np
import orjson

from reprokit.backends import cache
from reprokit.bundles.bundle import Bundle
from reprokit.bundles.containers import ZipContainer, open_container
from reprokit.bundles.storage import read_container
from reprokit.files import reading
from reprokit.formats.round_trip import codec_that_changes
from reprokit.ir.builder import Builder
from reprokit.ir.nodes import find_node_class
from reprokit.ir.program import Program
from reprokit.ir.types import tensor_type
from reprokit.limits import FILE_LIMIT, JSON_LIMIT
from reprokit.source_files import is_ours

_LARGEST_REMEMBERED_FILE = 1 << 18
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
    if may_remember and os.path.isfile(path) and path.lower().endswith(".zip"):
        with reading(path) as stream:
            if len(data := stream.read(_LARGEST_REMEMBERED_FILE)) < _LARGEST_REMEMBERED_FILE:
                return _read_small_file(data)
    with open_container(path) as container:
        bundle = read_container(container, may_map)
    return bundle, (_remembered_codec if may_remember else codec_that_changes)(bundle.program)


def _read_small_file(data: bytes) -> tuple[Bundle, str | None]:
    key = _key("bundle", data)
    if (entry := cache.find(key)) is not None:
        return pickle.loads(entry), None
    bundle = read_container(ZipContainer(io.BytesIO(data)))
    codec = codec_that_changes(bundle.program)
    if codec is None and not bundle.functions and _has_only_our_nodes(bundle.program):
        cache.store(key, pickle.dumps(bundle, pickle.HIGHEST_PROTOCOL))
    return bundle, codec


def _remembered_codec(program: Program) -> str | None:
    key = _key("round trip", program.digest(structural=False))
    if cache.find(key) is not None:
        return None
    codec = codec_that_changes(program)
    if codec is None and _has_only_our_nodes(program):
        cache.store(key, b"")
    return codec


def _key(purpose: str, content: bytes) -> str:
    limits = [os.environ.get(name) for name in (FILE_LIMIT.variable, JSON_LIMIT.variable, "REPROKIT_MAX_REPEATS")]
    return cache.cache_key(f"{purpose} {_LIBRARIES} {limits}", content)


def _has_only_our_nodes(program: Program) -> bool:
    """A user's types and attributes are checked by the user's code, which no key covers."""
    tables = [table for own in program.with_inner() for table in (own.columns.table, own.columns.notes)]
    keys = {tag.lstrip("*").partition("(")[0] for table in tables for tag in table.tags if tag.endswith(")")}
    return all(is_ours(find_node_class(key)) for key in keys)
