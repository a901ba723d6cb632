"""The emulator as a device."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from reprokit.backends.cpu.building import build_module, load_function
from reprokit.backends.cpu.machine_code import LoadedFunction, load
from reprokit.backends.cpu.target import Effort, current_target
from reprokit.backends.cuda.device import Launch
from reprokit.backends.cuda.emulator import layout
from reprokit.backends.cuda.emulator.parser import EmulationError, parse
from reprokit.backends.cuda.emulator.translator import Frames, Translator

_SCHEDULER = "reprokit.backends.cuda.emulator.scheduler"
# Fresh memory on a GPU holds anything. This pattern is a NaN, so a result that depends on it stands out.
_UNWRITTEN = 0xFF
_NO_LOG = np.empty((0, layout.LOG_WORDS), np.int64)


class _Memory:
    def __init__(self, size: int) -> None:
        self.bytes = np.full(size + 256, _UNWRITTEN, np.uint8)
        self.address = -(-self.bytes.ctypes.data // 256) * 256


@lru_cache(maxsize=4096)
def _load(ptx: str) -> tuple[LoadedFunction, Frames]:
    module = parse(ptx)
    code = build_module(f"emulated kernel({ptx})", current_target(), Translator(module).render, Effort.NONE)
    return load([code])[0], Frames.of(module)


class EmulatedKernel:
    def __init__(self, launch: Launch) -> None:
        self.grid, (self._step, self._frames) = launch.grid, _load(launch.ptx)
        self._launch, self._access = load_function(_SCHEDULER, "launch", 1), load_function(_SCHEDULER, "access", 4)
        self._regions = [(*buffer, layout.GLOBAL_SPACE) for buffer in launch.buffers]
        self._regions += [(offset, size, True, space) for offset, size, space in self._frames.regions]

    def run(self, blocks: range, log: np.ndarray = _NO_LOG) -> np.ndarray:
        """Run consecutive blocks. Gives the rows of `log` that their accesses to global memory have filled."""
        frames, threads = self._frames, self.grid.threads
        memories = {
            layout.FRAMES: _Memory(threads * frames.frame_bytes),
            layout.SHARED: _Memory(frames.shared_bytes),
            layout.SHADOW: _Memory(16 * frames.shared_bytes),
            layout.EXCHANGE: _Memory(8 * threads),
            layout.RESUME: _Memory(8 * threads),
        }
        words = {index: memory.address for index, memory in memories.items()} | {
            layout.STEP: self._step.address,
            layout.ACCESS: ctypes.cast(self._access, ctypes.c_void_p).value or 0,
            layout.BLOCK: blocks.start,
            layout.BLOCKS: blocks.stop,
            layout.THREADS: threads,
            layout.FRAME_BYTES: frames.frame_bytes,
            layout.SHARED_BYTES: frames.shared_bytes,
            layout.REGIONS: len(self._regions),
            layout.LOG: log.ctypes.data,
            layout.LOG_ROOM: len(log),
        }
        table = [word for region in self._regions for word in region]
        machine = np.array([words.get(index, 0) for index in range(layout.TABLE)] + table, np.int64)
        if self._launch(machine.ctypes.data):
            fault, block, thread, address = machine[
                [layout.FAULT, layout.BLOCK, layout.FAULT_THREAD, layout.FAULT_ADDRESS]
            ]
            raise EmulationError(
                f"A CUDA kernel has {layout.FAULTS[fault]} (block {block}, thread {thread}, address {address:#x})."
            )
        return log[: len(log) - machine[layout.LOG_ROOM]]


class EmulatedDevice:
    def activate(self) -> None:
        pass

    def has_room(self, size: int) -> bool:
        return True

    def allocate(self, size: int) -> _Memory:
        return _Memory(size)

    def upload(self, address: int, array: np.ndarray) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, address: int, array: np.ndarray) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def bind(self, launches: Sequence[Launch]) -> Callable[[], None]:
        kernels = [EmulatedKernel(launch) for launch in launches]

        def run() -> None:
            for kernel in kernels:
                self.execute(kernel)

        return run

    def execute(self, kernel: EmulatedKernel) -> None:
        kernel.run(range(kernel.grid.blocks))
