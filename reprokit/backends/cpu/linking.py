"""From a plan to plain data that names its compiled kernels by key: what a runner takes, and the cache keeps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reprokit.backends.cpu import protocol
from reprokit.backends.cpu.loader import load_module, module_key
from reprokit.backends.cpu.runner import Code, Linked, Setup
from reprokit.backends.cpu.target import Target
from reprokit.backends.cpu.tiles import TileRenderer, Tiles
from reprokit.backends.cpu.transposes import TransposeRenderer, Turn
from reprokit.backends.cpu.vectors import VectorRenderer, task_extents
from reprokit.loops import Buffer
from reprokit.plan.kernels import Action, Kernel, Plan, Repeat, byte_size
from reprokit.runtime import report_progress

_LEAST_SHARED_WORK = 200_000


class _Loaded(NamedTuple):
    key: str
    tasks: int


def _load(kernel: Kernel, target: Target) -> _Loaded:
    renderer: type[VectorRenderer]
    if kernel.contraction is not None:
        renderer, tasks = TileRenderer, Tiles.of(kernel, target).tasks
    elif turn := Turn.of(kernel, target):
        renderer, tasks = TransposeRenderer, math.prod(turn.task_extents(kernel))
    else:
        renderer, tasks = VectorRenderer, math.prod(task_extents(kernel))
    load_module(kernel.text, target, lambda symbol: renderer(kernel, target).render(symbol))
    return _Loaded(module_key(kernel.text, target), tasks)


def _assemble(actions: Sequence[Action], buffers: Sequence[Buffer], loaded: dict[str, _Loaded]) -> Code:
    slots = {buffer: slot for slot, buffer in enumerate(buffers)}
    rows: list[list[int]] = []
    calls: list[tuple[int, str, list[int]]] = []

    def instruction(opcode: int, flag: int = 0, tasks: int = 1, target: int = 0) -> list[int]:
        rows.append([opcode, 0, flag, tasks, target])
        return rows[-1]

    def add(actions: Sequence[Action], rounds: int) -> int:
        shared_work = 0
        for action in actions:
            if isinstance(action, Kernel):
                key, tasks = loaded[action.text]
                is_shared = tasks > 1 and action.work >= _LEAST_SHARED_WORK
                shared_work += action.work * rounds * is_shared
                calls.append((len(rows), key, [slots[buffer] for buffer in action.parameters]))
                instruction(protocol.LAUNCH_SHARED if is_shared else protocol.LAUNCH, tasks=tasks)
                continue
            start = len(rows)
            test = instruction(protocol.JUMP_IF_FALSE, slots[action.flag])
            shared_work += add(action[1], 10 if isinstance(action, Repeat) else rounds)
            jump = instruction(protocol.JUMP, target=start)
            test[protocol.TARGET] = len(rows)
            if not isinstance(action, Repeat):
                shared_work += add(action.otherwise, 1)
                jump[protocol.TARGET] = len(rows)
        return shared_work

    shared_work = add(actions, 1)
    instruction(protocol.END)
    return Code(rows, calls, float(shared_work))


def link(plan: Plan, target: Target) -> tuple[Linked, list[np.ndarray]]:
    """Compiles the kernels that the cache lacks. Also returns the constants."""
    kernels, loaded = {kernel.text: kernel for kernel in plan.kernels}, {}
    for done, (text, kernel) in enumerate(kernels.items(), start=1):
        loaded[text] = _load(kernel, target)
        report_progress("Preparing cpu kernels", done, len(kernels))
    lasting = [*plan.constants, *(kernel.store.buffer for kernel in plan.setup)]
    places = {buffer: place for place, buffer in enumerate(lasting)}
    setup = [
        Setup(_assemble([k], k.parameters, loaded), [places[buffer] for buffer in k.read], byte_size(k.store.buffer))
        for k in plan.setup
    ]
    code = _assemble(plan.actions, [*plan.inputs, *plan.outputs, *plan.offsets, *lasting], loaded)
    outputs = [(shape, buffer.dtype.name) for shape, buffer in zip(plan.output_shapes, plan.outputs, strict=True)]
    return Linked(setup, code, outputs, list(plan.offsets.values()), plan.arena_bytes), list(plan.constants.values())
