"""Running a compiled plan on the CPU."""

from __future__ import annotations

import threading
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reprokit.backends.cpu import protocol
from reprokit.backends.cpu.frames import Frame, words
from reprokit.backends.cpu.machine_code import LoadedFunction, MachineCode, load
from reprokit.backends.cpu.memory import OutputAllocator, address_of, aligned, arena
from reprokit.backends.cpu.threads import shared_pool
from reprokit.diagnostics import timed
from reprokit.ir.mapped_files import release_mapped_pages
from reprokit.ir.types import as_dtype

_LEAST_WORK_TO_WAKE = 700_000


class DriverCode(NamedTuple):
    instructions: Sequence[int]
    """See `protocol`. Until it is loaded, a launch holds its kernel's number, and where its part of `slots` starts."""
    slots: Sequence[int]
    shared_work: float
    """An estimate of the work in launches that threads can share."""


class Setup(NamedTuple):
    """A launch that runs once, and derives a constant from others, such as packed weights."""

    code: DriverCode
    sources: Sequence[int]
    size: int


class CompiledPlan(NamedTuple):
    """The slots of `code` are the inputs, the outputs, the temporaries and then the constants."""

    kernels: Sequence[MachineCode]
    setup: Sequence[Setup]
    code: DriverCode
    inputs: int
    outputs: Sequence[tuple[tuple[int, ...], str]]
    offsets: Sequence[int]
    arena_bytes: int


class PackedConstant:
    """The result of a setup kernel. It keeps its sources alive, because their addresses are part of its cache key."""

    def __init__(self, memory: np.ndarray, sources: list[np.ndarray]) -> None:
        self.memory, self.sources = memory, sources


class _LoadedCode:
    def __init__(self, code: DriverCode, kernels: Sequence[LoadedFunction], threads: int) -> None:
        self._kernels = kernels
        self._slots, slots_address = words(code.slots)
        self._instructions, self._address = words(code.instructions)
        instructions = self._instructions
        for start in range(0, len(instructions), protocol.INSTRUCTION_WORDS):
            if instructions[start + protocol.OPCODE] <= protocol.LAUNCH_SHARED:
                function, arguments = start + protocol.FUNCTION, start + protocol.ARGUMENTS
                instructions[function] = kernels[instructions[function]].address
                instructions[arguments] = slots_address + 8 * instructions[arguments]
        self._threads = threads if code.shared_work >= _LEAST_WORK_TO_WAKE else 1

    def frame(self, addresses: Sequence[int]) -> Frame:
        return Frame(self._address, addresses)

    def run(self, frame: Frame) -> None:
        if self._threads == 1:
            frame.run()
        else:
            shared_pool(self._threads).run(frame)


class _ThreadState(threading.local):
    arena_address: int | None = None
    frame: Frame


class CpuRunner:
    def __init__(
        self,
        compiled: CompiledPlan,
        constants: list[np.ndarray],
        threads: int,
        known: MutableMapping[Any, PackedConstant],
        reuses_outputs: bool = True,
    ) -> None:
        self.compiled, self.constants = compiled, constants
        kernels = load(compiled.kernels)
        self._allocators = [
            OutputAllocator(shape, as_dtype(name).numpy, reuses_outputs) for shape, name in compiled.outputs
        ]
        self._code = _LoadedCode(compiled.code, kernels, threads)
        self._memory = list(constants)
        self._packed: list[PackedConstant] = []
        with timed("fold and pack constants"):
            for code, places, size in compiled.setup:
                sources = [self._memory[place] for place in places]
                addresses = list(map(address_of, sources))
                key = (compiled.kernels[code.instructions[protocol.FUNCTION]].symbol, *addresses)
                if (packed := known.get(key)) is None:
                    packed, loaded = PackedConstant(aligned(size), sources), _LoadedCode(code, kernels, threads)
                    loaded.run(loaded.frame([address_of(packed.memory), *addresses]))
                    known[key] = packed
                    release_mapped_pages()
                self._packed.append(packed)
                self._memory.append(packed.memory)
        self._state = _ThreadState()

    def _frame(self) -> Frame:
        """This thread's frame. It is made again after another plan has made the thread's arena move."""
        compiled, state = self.compiled, self._state
        base = arena.reserve(compiled.arena_bytes)
        if state.arena_address != base:
            per_call = [0] * (compiled.inputs + len(compiled.outputs))
            persistent = [*(base + offset for offset in compiled.offsets), *map(address_of, self._memory)]
            state.frame, state.arena_address = self._code.frame(per_call + persistent), base
        return state.frame

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        frame, outputs, slot = self._frame(), [], protocol.FIRST_SLOT
        for array in inputs:
            frame.words[slot] = address_of(array)
            slot += 1
        for allocator in self._allocators:
            array, frame.words[slot] = allocator.allocate()
            outputs.append(array)
            slot += 1
        self._code.run(frame)
        return outputs
