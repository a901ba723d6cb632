"""Running a plan on the CPU."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np

from reprokit.backends.cpu import protocol
from reprokit.backends.cpu.loader import load_module
from reprokit.backends.cpu.target import Target, current_target
from reprokit.backends.cpu.threads import available_threads, driver, shared_pool
from reprokit.backends.cpu.tiles import TileRenderer, Tiles
from reprokit.backends.cpu.vectors import VectorRenderer, count_tasks
from reprokit.loops import Buffer, Placeholder, Tensor
from reprokit.plan.executor import Runner
from reprokit.plan.kernels import Action, Kernel, Options, Plan, Repeat, byte_size
from reprokit.plan.planner import make_plan
from reprokit.runtime import report_progress, timed

_LEAST_SHARED_WORK = 200_000
_CACHE_LINE = 64


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size]


class _Arena(threading.local):
    """Temporaries do not outlive a run, so all plans of one thread share their memory."""

    memory = _aligned(0)
    address = 0

    def reserve(self, size: int) -> int:
        if size > len(self.memory):
            self.memory = _aligned(size)
            self.address = self.memory.ctypes.data
        return self.address


_arena = _Arena()


class _Prepared:
    """The result of a setup kernel. It keeps its sources alive, because their addresses are part of its key."""

    def __init__(self, memory: np.ndarray, sources: list[np.ndarray]) -> None:
        self.memory, self.sources = memory, sources


class CpuBackend:
    name = "cpu"

    def __init__(self, threads: int | None = None, fusion: bool = True, target: Target | None = None) -> None:
        self.threads, self.target = threads or available_threads(), target or current_target()
        self.options = Options(fusion=fusion, staging=True, panel_width=self.target.panel_width)
        self.prepared: WeakValueDictionary[tuple[object, ...], _Prepared] = WeakValueDictionary()
        """So that plans for different input shapes share their packed weights."""

    def prepare(self, inputs: Sequence[Placeholder], outputs: Sequence[Tensor]) -> Runner:
        return _CpuRunner(make_plan(inputs, outputs, self.options), self)

    def load(self, kernel: Kernel) -> int:
        renderer = VectorRenderer if kernel.contraction is None else TileRenderer
        return load_module(kernel.text, self.target, lambda symbol: renderer(kernel, self.target).render(symbol))

    def tasks(self, kernel: Kernel) -> int:
        return count_tasks(kernel) if kernel.contraction is None else Tiles.of(kernel, self.target).tasks


class _Code:
    """Actions as instructions for the driver."""

    def __init__(self, actions: Sequence[Action], slots: dict[Buffer, int], functions: dict[str, int], backend: CpuBackend) -> None:
        self._slots, self._functions, self._backend = slots, functions, backend
        self._rows: list[list[int]] = []
        self._numbers: list[np.ndarray] = []
        self._add(actions)
        self._instruction(protocol.END)
        self._words = np.array(self._rows, np.int64)
        self._address, self._run = self._words.ctypes.data, driver()
        is_shared = backend.threads > 1 and (self._words[:, protocol.OPCODE] == protocol.LAUNCH_SHARED).any()
        self._threads = backend.threads if is_shared else 1

    def _instruction(self, opcode: int, function: int = 0, arguments: int = 0, tasks: int = 1, target: int = 0) -> list[int]:
        self._rows.append([opcode, function, arguments, tasks, target])
        return self._rows[-1]

    def _add(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if isinstance(action, Kernel):
                self._numbers.append(np.array([self._slots[buffer] for buffer in action.parameters], np.int64))
                tasks = self._backend.tasks(action)
                opcode = protocol.LAUNCH_SHARED if tasks > 1 and action.work >= _LEAST_SHARED_WORK else protocol.LAUNCH
                self._instruction(opcode, self._functions[action.text], self._numbers[-1].ctypes.data, tasks)
                continue
            start = len(self._rows)
            test = self._instruction(protocol.JUMP_IF_FALSE, arguments=self._slots[action.flag])
            self._add(action[1])
            jump = self._instruction(protocol.JUMP, target=start)
            test[protocol.TARGET] = len(self._rows)
            if not isinstance(action, Repeat):
                self._add(action.otherwise)
                jump[protocol.TARGET] = len(self._rows)

    def run(self, addresses: np.ndarray) -> None:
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

    def _walk(self, addresses: np.ndarray, pool: int) -> None:
        position, slots = 0, addresses.ctypes.data
        while position >= 0:
            position = self._run(self._address, position, slots, pool, 0)


class _CpuRunner:
    def __init__(self, plan: Plan, backend: CpuBackend) -> None:
        kernels = {kernel.text: kernel for kernel in plan.kernels}
        functions = {}
        for done, (text, kernel) in enumerate(kernels.items(), start=1):
            functions[text] = backend.load(kernel)
            report_progress("Preparing cpu kernels", done, len(kernels))
        self._memory = dict(plan.constants)
        self._prepared: list[_Prepared] = []
        with timed("fold and pack constants"):
            for kernel in plan.setup:
                self._set_up(kernel, functions, backend)
        order = [*plan.inputs, *plan.outputs, *plan.offsets, *self._memory]
        self._code = _Code(plan.actions, {buffer: slot for slot, buffer in enumerate(order)}, functions, backend)
        self._outputs = [(shape, buffer.dtype.numpy) for shape, buffer in zip(plan.output_shapes, plan.outputs, strict=True)]
        self._given, self._arena_bytes = len(plan.inputs) + len(plan.outputs), plan.arena_bytes
        fixed = [*[0] * self._given, *plan.offsets.values(), *(array.ctypes.data for array in self._memory.values())]
        self._addresses = np.array(fixed, np.int64)
        self._in_arena = np.array([buffer in plan.offsets for buffer in order], np.int64)

    def _set_up(self, kernel: Kernel, functions: dict[str, int], backend: CpuBackend) -> None:
        sources = [self._memory[buffer] for buffer in kernel.read]
        key = (kernel.text, *(source.ctypes.data for source in sources))
        prepared = backend.prepared.get(key)
        if prepared is None:
            prepared = _Prepared(_aligned(byte_size(kernel.store.buffer)), sources)
            slots = {buffer: slot for slot, buffer in enumerate(kernel.parameters)}
            _Code([kernel], slots, functions, backend).run(np.array([x.ctypes.data for x in (prepared.memory, *sources)], np.int64))
            backend.prepared[key] = prepared
        self._prepared.append(prepared)
        self._memory[kernel.store.buffer] = prepared.memory

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs]
        addresses = self._addresses + self._in_arena * _arena.reserve(self._arena_bytes)
        addresses[: self._given] = [array.ctypes.data for array in (*inputs, *outputs)]
        self._code.run(addresses)
        return outputs
