"""Remembering the checks that depend only on a file's bytes and on our code, which cost more than a small run."""

import msgpack
import numpy as np
import orjson

from reprokit.backends import cache
from reprokit.ir.program import Program

_LAYERS = ("formats", "bundles", *cache.PLANNING_LAYERS)
_LIBRARIES = f"{orjson.__version__} {msgpack.version} {np.__version__}"
_OWN_NODES = ("ir.", "loops.", "onnx.", "paddle.")


class Receipt:
    """Says that a manifest and a program with these very bytes have passed all checks, and both codecs."""

    def __init__(self, manifest: bytes, program: bytes) -> None:
        self._key = cache.cache_key("receipt", _LIBRARIES, manifest, program, layers=_LAYERS)
        self.program_digest = cache.find(self._key)
        """With the side tables. None if there is no such receipt."""

    def issue(self, program: Program) -> None:
        """Not for a program with a user's nodes, whose checks are the user's code."""
        tables = [table for own in program.with_inner() for table in (own.columns.table, own.columns.notes)]
        node_tags = [tag.lstrip("*") for table in tables for tag in table.tags if tag.endswith(")")]
        if all(tag.startswith(_OWN_NODES) for tag in node_tags):
            cache.store(self._key, program.digest(structural=False))
