"""Running a plan on a device. Within a plan, only inputs, outputs and the flags of loops and branches cross over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate, groupby

import numpy as np

from reprokit.backends.cuda.compiler import ptx_for, toolchain
from reprokit.backends.cuda.device import Allocation, Device, Launch
from reprokit.backends.cuda.gpu import find_gpu
from reprokit.backends.cuda.memory import Memory
from reprokit.backends.cuda.presence import NoGpuError
from reprokit.backends.cuda.renderer import Grid
from reprokit.backends.cuda.schedules import parallel_kernels, planner_options, renderer_for
from reprokit.float_mode import ieee_mode
from reprokit.ir.digests import Digest
from reprokit.loops import Buffer, Placeholder, Tensor
from reprokit.plan.kernels import Action, Kernel, Plan, Repeat, byte_size
from reprokit.plan.memory import ALIGNMENT
from reprokit.plan.planner import make_plan
from reprokit.progress import report_progress

_memory_of = cache(Memory)


def _memory_for(name: str) -> Memory:
    if name == "cuda-emulated":
        from reprokit.backends.cuda.emulator.device import EmulatedDevice

        toolchain()
        return Memory(EmulatedDevice())
    gpu = find_gpu()
    if isinstance(gpu, str):
        raise NoGpuError(
            f"The cuda backend has no GPU: {gpu} The cuda-emulated backend runs the same kernels on the CPU."
        )
    return _memory_of(gpu)


class CudaBackend:
    def __init__(self, name: str, fusion: bool = True, device: Device | None = None) -> None:
        self.name, self.options = name, planner_options(fusion)
        self._memory = Memory(device) if device else _memory_for(name)

    def prepare(self, inputs: Sequence[Placeholder], outputs: Sequence[Tensor]) -> DeviceRunner:
        return DeviceRunner(_Compiled(make_plan(inputs, outputs, self.options), self.name), self._memory)


class _Compiled:
    """A plan with the code of its kernels: all that stays on the host when it is evicted."""

    def __init__(self, plan: Plan, name: str) -> None:
        self.plan = plan
        self.parts = {kernel: parallel_kernels(kernel) for kernel in plan.kernels}
        self.code: dict[str, tuple[str, Grid]] = {}
        self.offsets, self.arena_bytes = dict(plan.offsets), plan.arena_bytes
        for done, (kernel, parts) in enumerate(self.parts.items(), start=1):
            for part in parts:
                if part.text not in self.code:
                    self.code[part.text] = ptx_for(part), renderer_for(part).grid
            # Scratch buffers last for one kernel of the plan, so those of all kernels share the end of the arena.
            scratch = dict.fromkeys(b for part in parts for b in part.parameters if b not in set(kernel.parameters))
            sizes = (-(-byte_size(buffer) // ALIGNMENT) * ALIGNMENT for buffer in scratch)
            *starts, end = accumulate(sizes, initial=plan.arena_bytes)
            self.offsets.update(zip(scratch, starts, strict=True))
            self.arena_bytes = max(self.arena_bytes, end)
            report_progress(f"Preparing {name} kernels", done, len(self.parts))
        self.digests = {
            buffer: Digest("constant", array.nbytes).raw(array.reshape(-1).view(np.uint8).data).finish()
            for buffer, array in plan.constants.items()
        }
        for kernel in plan.setup:
            digest = Digest("setup").strings([kernel.text]).raw(b"".join(map(self.digests.__getitem__, kernel.read)))
            self.digests[kernel.store.buffer] = digest.finish()


class _Loaded:
    """A plan in a device's memory."""

    def __init__(self, compiled: _Compiled, memory: Memory) -> None:
        self._compiled, self._device, plan = compiled, memory.device, compiled.plan
        self._allocations: list[Allocation] = []
        self.addresses: dict[Buffer, int] = {}
        # Constants come first, so that those which an idle plan shares are held before it can be evicted.
        for buffer, array in plan.constants.items():
            upload = partial(self._device.upload, array=array)
            self._hold(buffer, memory.constant(compiled.digests[buffer], array.nbytes, upload))
        for buffer in (*plan.inputs, *plan.outputs):
            self._hold(buffer, memory.allocate(byte_size(buffer)))
        self._allocations.append(arena := memory.allocate(compiled.arena_bytes))
        self.addresses |= {buffer: arena.address + offset for buffer, offset in compiled.offsets.items()}
        for kernel in plan.setup:
            buffer = kernel.store.buffer
            self._hold(
                buffer, memory.constant(compiled.digests[buffer], byte_size(buffer), partial(self._set_up, kernel))
            )
        self.steps = self._bind(plan.actions)

    def _hold(self, buffer: Buffer, allocation: Allocation) -> None:
        self._allocations.append(allocation)
        self.addresses[buffer] = allocation.address

    def _set_up(self, kernel: Kernel, address: int) -> None:
        self.addresses[kernel.store.buffer] = address
        self._device.bind(self._launches(kernel))()

    def _launches(self, kernel: Kernel) -> list[Launch]:
        return [
            Launch(
                *self._compiled.code[part.text],
                [(self.addresses[buffer], byte_size(buffer), buffer in part.written) for buffer in part.parameters],
            )
            for part in self._compiled.parts[kernel]
        ]

    def _bind(self, actions: Sequence[Action]) -> list[Callable[[], None]]:
        """The steps hold no reference to this object, so that dropping it frees the memory at once."""
        steps: list[Callable[[], None]] = []
        for _, run in groupby(actions, type):
            launches = []
            for action in run:
                if isinstance(action, Kernel):
                    launches += self._launches(action)
                    continue
                flag = partial(_download, self._device, self.addresses[action.flag], action.flag, ())
                if isinstance(action, Repeat):
                    steps.append(partial(_repeat, flag, self._bind(action.body)))
                else:
                    steps.append(partial(_choose, flag, self._bind(action.then), self._bind(action.otherwise)))
            if launches:
                steps.append(self._device.bind(launches))
        return steps


def _download(device: Device, address: int, buffer: Buffer, shape: tuple[int, ...]) -> np.ndarray:
    array = np.empty(shape, buffer.dtype.numpy)
    if array.size:
        device.download(address, array)
    return array


def _run(steps: Sequence[Callable[[], None]]) -> None:
    for step in steps:
        step()


def _repeat(flag: Callable[[], np.ndarray], body: Sequence[Callable[[], None]]) -> None:
    while flag():
        _run(body)


def _choose(
    flag: Callable[[], np.ndarray], then: Sequence[Callable[[], None]], otherwise: Sequence[Callable[[], None]]
) -> None:
    _run(then if flag() else otherwise)


class DeviceRunner:
    def __init__(self, compiled: _Compiled, memory: Memory) -> None:
        self._compiled, self._memory = compiled, memory
        self._loaded: _Loaded | None = None

    def evict(self) -> None:
        self._loaded = None

    def launch(self) -> None:
        """Start the kernels on the inputs that the device holds, which are those of the last call."""
        assert self._loaded is not None
        _run(self._loaded.steps)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        plan, device = self._compiled.plan, self._memory.device
        with self._memory.lock, ieee_mode():
            device.activate()
            self._loaded = self._loaded or _Loaded(self._compiled, self._memory)
            self._memory.note_use(self)
            addresses = self._loaded.addresses
            for buffer, array in zip(plan.inputs, inputs, strict=True):
                if array.size:
                    device.upload(addresses[buffer], array)
            self.launch()
            outputs = zip(plan.outputs, plan.output_shapes, strict=True)
            return [_download(device, addresses[buffer], buffer, shape) for buffer, shape in outputs]
