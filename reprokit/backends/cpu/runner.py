"""Running a linked plan on the CPU."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reprokit.backends.cpu import protocol
from reprokit.backends.cpu.loader import load_cached
from reprokit.backends.cpu.memory import OutputMemory, aligned, arena
from reprokit.backends.cpu.threads import driver, shared_pool
from reprokit.ir.types import as_dtype
from reprokit.runtime import timed

_LEAST_WORK_TO_WAKE = 2_000_000
_read_pointer = ctypes.c_void_p.from_address


class Code(NamedTuple):
    rows: Sequence[Sequence[int]]
    """Instructions for the driver, with no addresses in them yet."""
    calls: Sequence[tuple[int, str, Sequence[int]]]
    """For each launch: its row, its kernel's key, and the slots of its buffers."""
    shared_work: float


class Setup(NamedTuple):
    """One launch that makes a further constant."""

    code: Code
    sources: Sequence[int]
    size: int


class Linked(NamedTuple):
    """The slots of `code` are the inputs, the outputs, the temporaries and then the constants."""

    setup: Sequence[Setup]
    code: Code
    outputs: Sequence[tuple[tuple[int, ...], str]]
    offsets: Sequence[int]
    arena_bytes: int


class Prepared:
    """The result of a setup kernel. It keeps its sources alive, because their addresses are part of its key."""

    def __init__(self, memory: np.ndarray, sources: list[np.ndarray]) -> None:
        self.memory, self.sources = memory, sources


def _words(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def address_of(array: np.ndarray) -> int:
    """The data pointer is the first field of NumPy's array object. `ctypes.data` takes longer than a small kernel."""
    return _read_pointer(id(array) + object.__basicsize__).value or 0


class _LoadedCode:
    def __init__(self, code: Code, threads: int) -> None:
        rows, calls, shared_work = code
        self._words = np.array(rows, np.int64)
        self._slots = [_words(slots) for _, _, slots in calls]
        for (row, key, _), slots in zip(calls, self._slots, strict=True):
            self._words[row, protocol.FUNCTION] = load_cached(key)
            self._words[row, protocol.ARGUMENTS] = ctypes.addressof(slots)
        self._address, self._run = address_of(self._words), driver()
        self._threads = threads if shared_work >= _LEAST_WORK_TO_WAKE else 1

    def run(self, addresses: Any) -> None:
        pool = shared_pool(self._threads) if self._threads > 1 else None
        # A caller on another thread may have the pool. This run then has its own thread alone.
        if pool is None or not pool.in_use.acquire(blocking=False):
            return self._walk(addresses, 0)
        try:
            pool.start()
            return self._walk(addresses, pool.address)
        finally:
            pool.stop()
            pool.in_use.release()

    def _walk(self, addresses: Any, pool: int) -> None:
        position, slots = 0, ctypes.addressof(addresses)
        while position >= 0:
            position = self._run(self._address, position, slots, pool, 0)


class CpuRunner:
    def __init__(
        self, linked: Linked, constants: list[np.ndarray], threads: int, known: MutableMapping[Any, Prepared]
    ) -> None:
        self.linked, self.constants = linked, constants
        self._code = _LoadedCode(linked.code, threads)
        self._memory = list(constants)
        self._prepared: list[Prepared] = []
        with timed("fold and pack constants"):
            for code, places, size in linked.setup:
                sources = [self._memory[place] for place in places]
                key = (code.calls[0][1], *map(address_of, sources))
                if (prepared := known.get(key)) is None:
                    prepared = Prepared(aligned(size), sources)
                    _LoadedCode(code, threads).run(_words([address_of(x) for x in (prepared.memory, *sources)]))
                    known[key] = prepared
                self._prepared.append(prepared)
                self._memory.append(prepared.memory)
        self._outputs = [OutputMemory(shape, as_dtype(name).numpy) for shape, name in linked.outputs]
        self._tables = threading.local()

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs, table = [memory.take() for memory in self._outputs], self._tables
        base = arena.reserve(self.linked.arena_bytes)
        given = list(map(address_of, (*inputs, *outputs)))
        if getattr(table, "base", None) != base:
            lasting = [*(base + offset for offset in self.linked.offsets), *map(address_of, self._memory)]
            table.base, table.addresses = base, _words(given + lasting)
        table.addresses[: len(given)] = given
        self._code.run(table.addresses)
        return outputs
