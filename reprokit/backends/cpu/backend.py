"""Running a plan on the CPU."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from reprokit.backends.cpu import protocol
from reprokit.backends.cpu.loader import load_module
from reprokit.backends.cpu.memory import OutputMemory, aligned, arena
from reprokit.backends.cpu.target import Target, current_target
from reprokit.backends.cpu.threads import available_threads, driver, shared_pool
from reprokit.backends.cpu.tiles import TileRenderer, Tiles
from reprokit.backends.cpu.transposes import TransposeRenderer, Turn
from reprokit.backends.cpu.vectors import VectorRenderer, task_extents
from reprokit.loops import Buffer, Placeholder, Tensor
from reprokit.plan.executor import Runner
from reprokit.plan.kernels import Action, Kernel, Options, Plan, Repeat, byte_size
from reprokit.plan.planner import make_plan
from reprokit.runtime import report_progress, timed

_LEAST_SHARED_WORK = 200_000
_LEAST_WORK_TO_WAKE = 2_000_000
_read_pointer = ctypes.c_void_p.from_address


class _Loaded(NamedTuple):
    address: int
    tasks: int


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

    def load(self, kernel: Kernel) -> _Loaded:
        renderer: type[VectorRenderer]
        if kernel.contraction is not None:
            renderer, tasks = TileRenderer, Tiles.of(kernel, self.target).tasks
        elif turn := Turn.of(kernel, self.target):
            renderer, tasks = TransposeRenderer, math.prod(turn.task_extents(kernel))
        else:
            renderer, tasks = VectorRenderer, math.prod(task_extents(kernel))
        return _Loaded(
            load_module(kernel.text, self.target, lambda symbol: renderer(kernel, self.target).render(symbol)), tasks
        )


def _words(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def _address_of(array: np.ndarray) -> int:
    """The data pointer is the first field of NumPy's array object. `ctypes.data` takes longer than a small kernel."""
    return _read_pointer(id(array) + object.__basicsize__).value or 0


class _Code:
    """Actions as instructions for the driver."""

    def __init__(
        self, actions: Sequence[Action], slots: dict[Buffer, int], functions: dict[str, _Loaded], threads: int
    ) -> None:
        self._slots, self._functions = slots, functions
        self._rows: list[list[int]] = []
        self._numbers: list[np.ndarray] = []
        self._shared_work = 0
        self._add(actions)
        self._instruction(protocol.END)
        self._words = np.array(self._rows, np.int64)
        self._address, self._run = self._words.ctypes.data, driver()
        is_shared = self._shared_work >= _LEAST_WORK_TO_WAKE
        self._threads = threads if is_shared else 1

    def _instruction(
        self, opcode: int, function: int = 0, arguments: int = 0, tasks: int = 1, target: int = 0
    ) -> list[int]:
        self._rows.append([opcode, function, arguments, tasks, target])
        return self._rows[-1]

    def _add(self, actions: Sequence[Action], rounds: int = 1) -> None:
        for action in actions:
            if isinstance(action, Kernel):
                self._numbers.append(np.array([self._slots[buffer] for buffer in action.parameters], np.int64))
                function, tasks = self._functions[action.text]
                opcode = protocol.LAUNCH_SHARED if tasks > 1 and action.work >= _LEAST_SHARED_WORK else protocol.LAUNCH
                self._shared_work += action.work * rounds * (opcode == protocol.LAUNCH_SHARED)
                self._instruction(opcode, function, self._numbers[-1].ctypes.data, tasks)
                continue
            start = len(self._rows)
            test = self._instruction(protocol.JUMP_IF_FALSE, arguments=self._slots[action.flag])
            self._add(action[1], 10 if isinstance(action, Repeat) else rounds)
            jump = self._instruction(protocol.JUMP, target=start)
            test[protocol.TARGET] = len(self._rows)
            if not isinstance(action, Repeat):
                self._add(action.otherwise)
                jump[protocol.TARGET] = len(self._rows)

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
        self._code = _Code(
            plan.actions, {buffer: slot for slot, buffer in enumerate(order)}, functions, backend.threads
        )
        self._outputs = [
            OutputMemory(shape, buffer.dtype.numpy)
            for shape, buffer in zip(plan.output_shapes, plan.outputs, strict=True)
        ]
        self._offsets, self._arena_bytes = list(plan.offsets.values()), plan.arena_bytes
        self._tables = threading.local()

    def _set_up(self, kernel: Kernel, functions: dict[str, _Loaded], backend: CpuBackend) -> None:
        sources = [self._memory[buffer] for buffer in kernel.read]
        key = (kernel.text, *(source.ctypes.data for source in sources))
        prepared = backend.prepared.get(key)
        if prepared is None:
            prepared = _Prepared(aligned(byte_size(kernel.store.buffer)), sources)
            slots = {buffer: slot for slot, buffer in enumerate(kernel.parameters)}
            _Code([kernel], slots, functions, backend.threads).run(
                _words([x.ctypes.data for x in (prepared.memory, *sources)])
            )
            backend.prepared[key] = prepared
        self._prepared.append(prepared)
        self._memory[kernel.store.buffer] = prepared.memory

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs, base, table = (
            [memory.take() for memory in self._outputs],
            arena.reserve(self._arena_bytes),
            self._tables,
        )
        given = list(map(_address_of, (*inputs, *outputs)))
        if getattr(table, "base", None) != base:
            lasting = [*(base + offset for offset in self._offsets), *map(_address_of, self._memory.values())]
            table.base, table.addresses = base, _words(given + lasting)
        table.addresses[: len(given)] = given
        self._code.run(table.addresses)
        return outputs
