"""Compiling a plan: its kernels to machine code, and its actions to instructions for the driver."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reprokit.backends.cpu import protocol
from reprokit.backends.cpu.building import build_module
from reprokit.backends.cpu.machine_code import MachineCode
from reprokit.backends.cpu.rows import RowRenderer, row_tasks
from reprokit.backends.cpu.runner import CompiledPlan, DriverCode, Setup
from reprokit.backends.cpu.sequential import SequentialRenderer, sequential_task_extents
from reprokit.backends.cpu.strips import StripRenderer, strip_task_extents
from reprokit.backends.cpu.target import Effort, Target
from reprokit.backends.cpu.tiles import TileRenderer, Tiles
from reprokit.backends.cpu.transposes import TransposeRenderer, Transposition
from reprokit.backends.cpu.vectors import VectorRenderer, task_extents
from reprokit.loops import Buffer
from reprokit.plan.kernels import Action, Kernel, Plan, Repeat, byte_size
from reprokit.progress import report_progress

_LEAST_SHARED_WORK = 200_000


class _Built(NamedTuple):
    number: int
    code: MachineCode
    tasks: int


def _build(number: int, kernel: Kernel, target: Target) -> _Built:
    renderer: type[VectorRenderer]
    if strips := strip_task_extents(kernel):
        renderer, tasks = StripRenderer, math.prod(strips)
    elif kernel.is_sequential:
        renderer, tasks = SequentialRenderer, math.prod(sequential_task_extents(kernel))
    elif kernel.contraction is not None:
        renderer, tasks = TileRenderer, Tiles.of(kernel, target).tasks
    elif transposition := Transposition.of(kernel, target):
        renderer, tasks = TransposeRenderer, math.prod(transposition.task_extents(kernel))
    elif blocks := row_tasks(kernel):
        renderer, tasks = RowRenderer, blocks
    else:
        renderer, tasks = VectorRenderer, math.prod(task_extents(kernel))
    effort = Effort.VECTORIZING if renderer is SequentialRenderer else Effort.TIDYING
    code = build_module(kernel.text, target, lambda symbol: renderer(kernel, target).render(symbol), effort)
    return _Built(number, code, tasks)


def _assemble(actions: Sequence[Action], buffers: Sequence[Buffer], built: dict[str, _Built]) -> DriverCode:
    slots = {buffer: slot for slot, buffer in enumerate(buffers)}
    rows: list[list[int]] = []
    parameters: list[int] = []

    def instruction(opcode: int, kernel: int = 0, arguments: int = 0, tasks: int = 1, target: int = 0) -> list[int]:
        rows.append([opcode, kernel, arguments, tasks, target])
        return rows[-1]

    def add(actions: Sequence[Action], rounds: int) -> int:
        """Returns an estimate of the work that threads can share. A loop is taken to run ten times."""
        shared_work = 0
        for action in actions:
            if isinstance(action, Kernel):
                number, _, tasks = built[action.text]
                is_shared = tasks > 1 and action.work >= _LEAST_SHARED_WORK
                shared_work += action.work * rounds * is_shared
                instruction(protocol.LAUNCH_SHARED if is_shared else protocol.LAUNCH, number, len(parameters), tasks)
                parameters.extend(slots[buffer] for buffer in action.parameters)
                continue
            start = len(rows)
            test = instruction(protocol.JUMP_IF_FALSE, arguments=slots[action.flag])
            shared_work += add(action[1], 10 if isinstance(action, Repeat) else rounds)
            jump = instruction(protocol.JUMP, target=start)
            test[protocol.TARGET] = len(rows)
            if not isinstance(action, Repeat):
                shared_work += add(action.otherwise, 1)
                jump[protocol.TARGET] = len(rows)
        return shared_work

    shared_work = add(actions, 1)
    instruction(protocol.END)
    return DriverCode([word for row in rows for word in row], parameters, float(shared_work))


def compile_plan(plan: Plan, target: Target) -> tuple[CompiledPlan, list[np.ndarray]]:
    """Also returns the plan's constants. Kernels come from the cache where it has them."""
    kernels = {kernel.text: kernel for kernel in plan.kernels}
    built: dict[str, _Built] = {}
    for done, (text, kernel) in enumerate(kernels.items(), start=1):
        built[text] = _build(len(built), kernel, target)
        report_progress("Preparing cpu kernels", done, len(kernels))
    persistent = [*plan.constants, *(kernel.store.buffer for kernel in plan.setup)]
    places = {buffer: place for place, buffer in enumerate(persistent)}
    setup = [
        Setup(_assemble([k], k.parameters, built), [places[buffer] for buffer in k.read], byte_size(k.store.buffer))
        for k in plan.setup
    ]
    code = _assemble(plan.actions, [*plan.inputs, *plan.outputs, *plan.offsets, *persistent], built)
    outputs = [(shape, buffer.dtype.name) for shape, buffer in zip(plan.output_shapes, plan.outputs, strict=True)]
    functions, offsets = [own.code for own in built.values()], list(plan.offsets.values())
    compiled = CompiledPlan(functions, setup, code, len(plan.inputs), outputs, offsets, plan.arena_bytes)
    return compiled, list(plan.constants.values())
