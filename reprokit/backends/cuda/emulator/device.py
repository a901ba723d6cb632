"""The emulator as a device."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from reprokit.backends.cpu.building import build_module, load_function
from reprokit.backends.cpu.machine_code import LoadedFunction, load
from reprokit.backends.cpu.target import current_target
from reprokit.backends.cuda.emulator import layout
from reprokit.backends.cuda.emulator.parser import EmulationError, parse
from reprokit.backends.cuda.emulator.translator import Frames, Translator
from reprokit.backends.cuda.kernels import Grid

_SCHEDULER = "reprokit.backends.cuda.emulator.scheduler"
# Fresh memory on a GPU holds anything. This pattern is a NaN, so a result that depends on it stands out.
_UNWRITTEN = 0xFF


class _Memory:
    def __init__(self, size: int) -> None:
        self.bytes = np.full(size + 256, _UNWRITTEN, np.uint8)
        self.address = -(-self.bytes.ctypes.data // 256) * 256


@lru_cache(maxsize=4096)
def _load(ptx: str) -> tuple[LoadedFunction, Frames]:
    module = parse(ptx)
    code = build_module(f"emulated kernel({ptx})", current_target(), Translator(module).render, optimize=False)
    return load([code])[0], Frames.of(module)


class EmulatedDevice:
    def activate(self) -> None:
        pass

    def allocate(self, size: int) -> _Memory:
        return _Memory(size)

    def upload(self, address: int, array: np.ndarray) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, address: int, array: np.ndarray) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def bind(self, ptx: str, grid: Grid, buffers: Sequence[tuple[int, int, bool]]) -> Callable[[], None]:
        step, frames = _load(ptx)
        launch, access = load_function(_SCHEDULER, "launch", 1), load_function(_SCHEDULER, "access", 4)
        regions = [(*buffer, layout.GLOBAL_SPACE) for buffer in buffers]
        regions += [(offset, size, True, space) for offset, size, space in frames.regions]

        def run() -> None:
            memories = {
                layout.FRAMES: _Memory(grid.threads * frames.frame_bytes),
                layout.SHARED: _Memory(frames.shared_bytes),
                layout.SHADOW: _Memory(16 * frames.shared_bytes),
                layout.EXCHANGE: _Memory(8 * grid.threads),
                layout.RESUME: _Memory(8 * grid.threads),
            }
            words = {index: memory.address for index, memory in memories.items()} | {
                layout.STEP: step.address,
                layout.ACCESS: ctypes.cast(access, ctypes.c_void_p).value or 0,
                layout.BLOCKS: grid.blocks,
                layout.THREADS: grid.threads,
                layout.FRAME_BYTES: frames.frame_bytes,
                layout.SHARED_BYTES: frames.shared_bytes,
                layout.REGIONS: len(regions),
            }
            machine = np.array(
                [words.get(index, 0) for index in range(layout.TABLE)] + [x for region in regions for x in region],
                np.int64,
            )
            if launch(machine.ctypes.data):
                fault, block, thread, address = machine[
                    [layout.FAULT, layout.BLOCK, layout.FAULT_THREAD, layout.FAULT_ADDRESS]
                ]
                raise EmulationError(
                    f"A CUDA kernel has {layout.FAULTS[fault]} (block {block}, thread {thread}, address {address:#x})."
                )

        return run
