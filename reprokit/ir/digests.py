"""The byte encoding that digests cover. `docs/format.md` specifies it; no codec's output is ever hashed."""

import struct
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from blake3 import blake3

from reprokit.errors import ProgramError
from reprokit.processors import available_threads

_THREADED_BYTES = 1 << 22


class Digest:
    """BLAKE3 over a run of items, each preceded by its length in bytes."""

    def __init__(self, purpose: str, expected_bytes: int = 0) -> None:
        # With an explicit thread count the hasher has its own pool. The shared pool of `blake3.AUTO` hangs after a
        # fork.
        self._state = blake3(max_threads=available_threads() if expected_bytes >= _THREADED_BYTES else 1)
        self.raw(purpose.encode())

    def raw(self, data: Any) -> Self:
        self._state.update(len(data).to_bytes(8, "little")).update(data)
        return self

    def numbers(self, values: Any, dtype: str) -> Self:
        return self.raw(np.asarray(values, dtype).tobytes())

    def strings(self, values: Sequence[str]) -> Self:
        try:
            text = "".join(values).encode()
        except UnicodeEncodeError as error:
            culprit = next(value for value in values if error.object[error.start] in value)
            position = culprit.index(error.object[error.start])
            around = culprit[max(0, position - 40) : position + 40]
            raise ProgramError(f"The text {around!r} is not valid Unicode. Use bytes for it.") from None
        return self.raw(struct.pack(f"<{len(values)}i", *map(len, values))).raw(text)

    def finish(self) -> bytes:
        return self._state.digest()
