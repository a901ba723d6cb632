"""Memory-mapped tensor data, so that a model's weights are not in memory twice once they are packed."""

import mmap
from typing import BinaryIO
from weakref import WeakSet

import numpy as np

_mappings: WeakSet[mmap.mmap] = WeakSet()


def map_file(stream: BinaryIO) -> np.ndarray:
    """The file's bytes, which must not change while any view of them lives."""
    _mappings.add(mapping := mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    return np.frombuffer(mapping, np.uint8)


def release_mapped_pages() -> None:
    """Drop the mapped pages from this process's resident memory. The system reads them in again on demand."""
    if _mappings and hasattr(mmap, "MADV_DONTNEED"):
        for mapping in list(_mappings):
            mapping.madvise(mmap.MADV_DONTNEED)
