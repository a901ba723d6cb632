"""Running a linked plan on the CPU."""

from __future__ import annotations

import threading
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reprokit.backends.cpu import protocol
from reprokit.backends.cpu.frames import Frame, words
from reprokit.backends.cpu.machine_code import MachineCode, load
from reprokit.backends.cpu.memory import address_of, aligned, arena, output_maker
from reprokit.backends.cpu.threads import shared_pool
from reprokit.diagnostics import timed
from reprokit.ir.mapped_files import release_mapped_pages
from reprokit.ir.types import as_dtype

_LEAST_WORK_TO_WAKE = 700_000


class Code(NamedTuple):
    instructions: Sequence[int]
    """For the driver. A launch names its kernel by number, and its slots by where they start in `slots`."""
    slots: Sequence[int]
    shared_work: float


class Setup(NamedTuple):
    """One launch that makes a further constant."""

    code: Code
    sources: Sequence[int]
    size: int


class Linked(NamedTuple):
    """The slots of `code` are the inputs, the outputs, the temporaries and then the constants."""

    kernels: Sequence[MachineCode]
    setup: Sequence[Setup]
    code: Code
    inputs: int
    outputs: Sequence[tuple[tuple[int, ...], str]]
    offsets: Sequence[int]
    arena_bytes: int


class Prepared:
    """The result of a setup kernel. It keeps its sources alive, because their addresses are part of its key."""

    def __init__(self, memory: np.ndarray, sources: list[np.ndarray]) -> None:
        self.memory, self.sources = memory, sources


class _LoadedCode:
    def __init__(self, code: Code, kernels: Sequence[int], threads: int) -> None:
        self._slots, slots_address = words(code.slots)
        self._instructions, self._address = words(code.instructions)
        instructions = self._instructions
        for start in range(0, len(instructions), protocol.INSTRUCTION_WORDS):
            if instructions[start + protocol.OPCODE] <= protocol.LAUNCH_SHARED:
                function, arguments = start + protocol.FUNCTION, start + protocol.ARGUMENTS
                instructions[function] = kernels[instructions[function]]
                instructions[arguments] = slots_address + 8 * instructions[arguments]
        self._threads = threads if code.shared_work >= _LEAST_WORK_TO_WAKE else 1

    def bound(self, slots: Sequence[int]) -> Any:
        """A function, for one thread, that runs this code with a tuple of arrays in the first slots."""
        frame = Frame(self._address, slots)
        return frame.run if self._threads == 1 else lambda arrays: shared_pool(self._threads).run(frame, arrays)


class _ThreadState(threading.local):
    arena: int | None = None
    run: Any
    makers: list[Any]


class CpuRunner:
    def __init__(
        self, linked: Linked, constants: list[np.ndarray], threads: int, known: MutableMapping[Any, Prepared]
    ) -> None:
        self.linked, self.constants = linked, constants
        kernels = load(linked.kernels)
        self._code = _LoadedCode(linked.code, kernels, threads)
        self._memory = list(constants)
        self._prepared: list[Prepared] = []
        with timed("fold and pack constants"):
            for code, places, size in linked.setup:
                sources = [self._memory[place] for place in places]
                key = (kernels[code.instructions[protocol.FUNCTION]], *map(address_of, sources))
                if (prepared := known.get(key)) is None:
                    prepared, loaded = Prepared(aligned(size), sources), _LoadedCode(code, kernels, threads)
                    loaded.bound([address_of(prepared.memory), *key[1:]])(())
                    known[key] = prepared
                    release_mapped_pages()
                self._prepared.append(prepared)
                self._memory.append(prepared.memory)
        self._state = _ThreadState()

    def _bind(self, state: _ThreadState) -> None:
        linked, base = self.linked, arena.reserve(self.linked.arena_bytes)
        given = [0] * (linked.inputs + len(linked.outputs))
        lasting = [*(base + offset for offset in linked.offsets), *map(address_of, self._memory)]
        state.makers = [output_maker(shape, as_dtype(name).numpy) for shape, name in linked.outputs]
        state.run, state.arena = self._code.bound(given + lasting), base

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        state = self._state
        if state.arena != arena.address:
            self._bind(state)
        outputs = [make() for make in state.makers]
        state.run((*inputs, *outputs))
        return outputs
