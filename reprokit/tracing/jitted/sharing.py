"""Keeping copies honest, where an array is copied although Numba would share its memory.

A variable that holds different arrays on different paths has a buffer of its own, and each path copies its array there.
That is right as long as nothing writes to one of the two while the other can still be read.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from reprokit.loops import Buffer
from reprokit.tracing.jitted.values import Untranslatable

_REMEDY = "Assign a .copy() where the variable gets another array, or copy into it with a[:] = b."


class Sharing:
    def __init__(self) -> None:
        self._clock = itertools.count()
        self._loop_starts: list[int] = []
        self._made: dict[Buffer, int] = {}
        self._last_writes: dict[Buffer, int] = {}
        self._frozen: set[Buffer] = set()
        self._copies: dict[Buffer, set[Buffer]] = defaultdict(set)

    @property
    def is_in_loop(self) -> bool:
        return bool(self._loop_starts)

    @contextmanager
    def in_loop(self) -> Iterator[None]:
        self._loop_starts.append(next(self._clock))
        yield
        self._loop_starts.pop()

    def note_allocation(self, buffer: Buffer) -> None:
        self._made[buffer] = next(self._clock)

    def note_write(self, buffer: Buffer) -> None:
        if buffer in self._frozen:
            raise Untranslatable("A write to an array that two variables share on some paths only", _REMEDY)
        self._last_writes[buffer] = next(self._clock)

    def note_copy(self, source: Buffer, target: Buffer, is_source_live: bool) -> None:
        self._copies[source].add(target)
        if is_source_live or source in self._frozen:
            self._freeze(source)
            self._freeze(target)

    def _freeze(self, buffer: Buffer) -> None:
        self._frozen.add(buffer)
        # A write that stands earlier in an open loop comes later in that loop's next round.
        starts = [start for start in self._loop_starts if start > self._made.get(buffer, -1)]
        if starts and self._last_writes.get(buffer, -1) > starts[0]:
            self.note_write(buffer)

    def is_made_here(self, buffer: Buffer) -> bool:
        return buffer in self._made

    def is_written(self, buffer: Buffer) -> bool:
        return buffer in self._last_writes

    def copies_of(self, buffer: Buffer) -> set[Buffer]:
        """The buffers that may stand for this one."""
        found, pending = set[Buffer](), [buffer]
        while pending:
            new = self._copies[pending.pop()] - found
            found |= new
            pending += new
        return found
