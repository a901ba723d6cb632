"""Running a plan on a device. Within a plan, only inputs, outputs and the flags of loops and branches cross over."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from reprokit.backends.cuda.compiler import ptx_for, toolchain
from reprokit.backends.cuda.gpu import find_gpu
from reprokit.backends.cuda.kernels import Grid, grid_of
from reprokit.backends.cuda.presence import NoGpuError
from reprokit.float_mode import ieee_mode
from reprokit.loops import Buffer, Placeholder, Tensor
from reprokit.plan.backend import Runner
from reprokit.plan.kernels import Action, Kernel, Options, Plan, Repeat, byte_size
from reprokit.plan.planner import make_plan
from reprokit.progress import report_progress


class Device(Protocol):
    def activate(self) -> None: ...

    def allocate(self, size: int) -> Any:
        """An object with an `address`. The memory is freed with it."""

    def upload(self, address: int, array: np.ndarray) -> None: ...

    def download(self, address: int, array: np.ndarray) -> None: ...

    def bind(self, ptx: str, grid: Grid, buffers: Sequence[tuple[int, int, bool]]) -> Callable[[], None]:
        """A launch with fixed arguments: for each buffer its address, its size, and whether it is written."""


def _device(name: str) -> Device:
    if name == "cuda-emulated":
        from reprokit.backends.cuda.emulator.device import EmulatedDevice

        toolchain()
        return EmulatedDevice()
    gpu = find_gpu()
    if isinstance(gpu, str):
        raise NoGpuError(
            f"The cuda backend has no GPU: {gpu} The cuda-emulated backend runs the same kernels on the CPU."
        )
    return gpu


class CudaBackend:
    def __init__(self, name: str, fusion: bool = True, device: Device | None = None) -> None:
        self.name, self.device = name, device or _device(name)
        self.options = Options(fusion=fusion, least_rows=32, least_tile=(8, 8))

    def prepare(self, inputs: Sequence[Placeholder], outputs: Sequence[Tensor]) -> Runner:
        return _DeviceRunner(make_plan(inputs, outputs, self.options), self.device, self.name)


class _DeviceRunner:
    def __init__(self, plan: Plan, device: Device, name: str) -> None:
        self._plan, self._device, self._lock = plan, device, threading.Lock()
        device.activate()
        persistent = [*plan.inputs, *plan.outputs, *plan.constants, *(kernel.store.buffer for kernel in plan.setup)]
        self._allocations = [device.allocate(size) for size in (*map(byte_size, persistent), plan.arena_bytes)]
        self._addresses = {
            buffer: memory.address for buffer, memory in zip(persistent, self._allocations, strict=False)
        }
        self._addresses |= {buffer: self._allocations[-1].address + offset for buffer, offset in plan.offsets.items()}
        self._launches: dict[Kernel, Callable[[], None]] = {}
        kernels, ptx = plan.kernels, {}
        for done, kernel in enumerate(kernels, start=1):
            if kernel.text not in ptx:
                ptx[kernel.text] = ptx_for(kernel)
            buffers = [(self._addresses[b], byte_size(b), b in kernel.written) for b in kernel.parameters]
            self._launches[kernel] = device.bind(ptx[kernel.text], grid_of(kernel), buffers)
            report_progress(f"Preparing {name} kernels", done, len(kernels))
        for buffer, array in plan.constants.items():
            device.upload(self._addresses[buffer], array)
        self._run(plan.setup)

    def _download(self, buffer: Buffer, shape: tuple[int, ...]) -> np.ndarray:
        array = np.empty(shape, buffer.dtype.numpy)
        if array.size:
            self._device.download(self._addresses[buffer], array)
        return array

    def _run(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if isinstance(action, Kernel):
                self._launches[action]()
            elif isinstance(action, Repeat):
                while self._download(action.flag, ()):
                    self._run(action.body)
            else:
                self._run(action.then if self._download(action.flag, ()) else action.otherwise)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._lock, ieee_mode():
            self._device.activate()
            for buffer, array in zip(self._plan.inputs, inputs, strict=True):
                if array.size:
                    self._device.upload(self._addresses[buffer], array)
            self._run(self._plan.actions)
            return list(map(self._download, self._plan.outputs, self._plan.output_shapes))
