"""Making a plan from a graph of tensors."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from reprokit import loops
from reprokit.diagnostics import Debug, debug, timed
from reprokit.ir.types import int16
from reprokit.limits import require_memory
from reprokit.loops import Buffer, Cast, Expr, Placeholder, Tensor, Var
from reprokit.loops.control import Body, Branch, Loop, MadeBefore
from reprokit.loops.evaluator import evaluate
from reprokit.loops.expressions import BINDERS, postorder, zero_bits
from reprokit.loops.simplify import affine, integer, rewrite
from reprokit.loops.statements import Procedure
from reprokit.loops.tensors import Computed, Produced, Producer, Step, loaded_tensors
from reprokit.plan.fusion import SMALL, Fusion, Group
from reprokit.plan.kernels import Action, Choose, Kernel, Options, Plan, Repeat, byte_size
from reprokit.plan.memory import assign_offsets, write_outputs_early
from reprokit.plan.outputs import InPlace, canonical_pass, is_only_written, outputs_in_place, with_canonical_stores
from reprokit.plan.packing import tiled_kernel
from reprokit.plan.procedures import procedure_actions
from reprokit.plan.schedule import (
    Placement,
    Tiling,
    find_tiling,
    fits_16_bits,
    is_stored_across,
    map_kernel,
    preferred_order,
    with_constants_transposed,
)
from reprokit.plan.sequential import is_overwritten

_MOST_FOLDED = 16


class Destination(NamedTuple):
    """A row-major place that a value must be stored in."""

    buffer: Buffer
    offset: Expr = integer(0)


def make_plan(inputs: Sequence[Placeholder], outputs: Sequence[Tensor], options: Options) -> Plan:
    with timed("plan"):
        planner = _Planner(options)
        plan = planner.plan
        plan.inputs = [planner.allocate(tensor).buffer for tensor in inputs]
        plan.outputs = [_buffer_for(tensor) for tensor in outputs]
        plan.output_shapes = [tensor.shape for tensor in outputs]
        planner.in_place = outputs_in_place(outputs, plan.outputs)
        plan.actions = planner.scope(outputs, [Destination(buffer) for buffer in plan.outputs], set(inputs))
        write_outputs_early(plan)
        assign_offsets(plan)
        require_memory(
            plan.arena_bytes + sum(map(byte_size, [*plan.outputs, *(kernel.store.buffer for kernel in plan.setup)]))
        )
    debug(Debug.PLAN, plan.describe)
    debug(Debug.LOOPS, lambda: "\n".join(dict.fromkeys(kernel.text for kernel in plan.kernels)))
    return plan


def _buffer_for(tensor: Tensor) -> Buffer:
    return Buffer(tensor.dtype, [tensor.size])


def _storage_order(group: Group, value: Expr, tiling: Tiling | None) -> list[Var]:
    if tiling is not None:
        return [*tiling.batch, *tiling.rows, *tiling.columns]
    if group.rows not in (None, len(group.axes)):
        return group.axes
    return sorted(preferred_order(group.axes, value), key=lambda axis: axis is group.paired_axis)


class _Planner:
    def __init__(self, options: Options) -> None:
        self.plan, self._options, self._fusion = Plan(), options, Fusion(options)
        self._placements: dict[Step, Placement] = {}
        self._produced: dict[Step, list[Placement]] = {}
        self._constant: set[Buffer] = set()
        self._actions: list[Action] = []
        self._folded = 0
        self.in_place: dict[tuple[Step, int], InPlace] = {}

    def allocate(self, tensor: Tensor) -> Placement:
        self._placements[tensor] = Placement.dense(_buffer_for(tensor), tensor.shape)
        return self._placements[tensor]

    def scope(
        self, results: Sequence[Tensor], destinations: Sequence[Destination], outer: Container[Step]
    ) -> list[Action]:
        """Actions that store the results as a parallel assignment: one may read what another overwrites."""
        # Each result is planned as a copy to its destination. The copy fuses with its source unless that must be
        # stored.
        copies: dict[Tensor, Destination] = {
            loops.compute(result.shape, lambda *index, source=result: source[index]): destination
            for result, destination in zip(results, destinations, strict=True)
            if result.size
        }
        enclosing, self._actions = self._actions, []
        final: list[tuple[Group, Expr]] = []
        for item in self._fusion.groups(list(copies), outer):
            if not isinstance(item, Group):
                self._step(item)
            elif item.root in copies:
                if any(own.output is copies[item.root].buffer for own in self.in_place.values()):
                    continue
                final.append((item, self._flat(item.value())))
            else:
                self._store(item, self._flat(item.value()), None)
        reads = (loaded_tensors([value, copies[group.root].offset]) for group, value in final)
        last_reads = {buffer: position for position, buffers in enumerate(reads) for buffer in buffers}
        delayed = []
        for position, (group, value) in enumerate(final):
            destination = copies[group.root]
            if last_reads.get(destination.buffer, -1) >= position + (group.root.size == 1):
                delayed.append((_buffer_for(group.root), destination.buffer))
                destination = Destination(delayed[-1][0])
            self._store(group, value, destination)
        for source, target in delayed:
            self._copy(Placement(source, [1]), target, source.shape)
        actions, self._actions = self._actions, enclosing
        return actions

    def _flat(self, expression: Expr) -> Expr:
        return rewrite(
            expression, {}, lambda node, args: self._placements[node.value].load(args) if node.op == "load" else None
        )

    def _is_constant(self, expression: Expr) -> bool:
        return self._constant.issuperset(loaded_tensors([expression]))

    def _add(self, kernel: Kernel) -> None:
        """Add a kernel that is the only writer of its buffer. If it reads only constants, it runs once, at setup."""
        if self._constant.issuperset(kernel.read):
            self._constant.update(kernel.written)
            if not self._fold(kernel):
                self.plan.setup.append(kernel)
        else:
            self._actions.append(kernel)

    def _fold(self, kernel: Kernel) -> bool:
        """Evaluate a small setup kernel with NumPy, which is faster than compiling it.

        Only the first few are, because in a large model many of them share one compiled kernel.
        """
        (buffer,), constants = kernel.written, self.plan.constants
        is_quick = buffer.size <= SMALL and not any(node.op in BINDERS for node in postorder([kernel.store.value]))
        if not is_quick or self._folded >= _MOST_FOLDED or not constants.keys() >= set(kernel.read):
            return False
        sources: dict[Step, Any] = {source: constants[source].reshape(-1) for source in kernel.read}
        positions, values = evaluate([Computed(kernel.axes, part) for part in kernel.store.parts(Expr)], sources)
        constants[buffer] = np.empty(buffer.size, values.dtype)
        constants[buffer][positions] = values
        self._folded += 1
        return True

    def _store(self, group: Group, value: Expr, destination: Destination | None) -> None:
        if destination is None and value.op == "load" and value.value.size == group.root.size:
            reshaped = Placement.dense(value.value, group.root.shape)
            if value.args[0] is reshaped.position(group.index):
                self._placements[group.root] = reshaped
                return
        tiling = find_tiling(group.axes, value, self._options)
        is_packing = self._options.panel_width is not None
        if (
            destination is not None
            and is_packing
            and group.root.size > SMALL
            and is_stored_across(group.axes, value, tiling)
        ):
            # Storing it in the order that suits the kernel, and then transposing it, is quicker.
            self._store(group, value, None)
            value, tiling = self._placements[group.root].load(group.index), None
        if destination is not None:
            axes, placement = group.axes, Placement.dense(destination.buffer, group.root.shape)
        else:
            axes, places = _storage_order(group, value, tiling), {axis: n for n, axis in enumerate(group.index)}
            is_narrowed = group.is_integer_factor and fits_16_bits(value)
            value = Cast(int16, value) if is_narrowed else value
            buffer = Buffer(value.dtype, [group.root.size])
            placement = Placement.dense(buffer, group.root.shape, [places[axis] for axis in axes])
            self._placements[group.root] = placement._replace(widened=group.root.dtype)
        position = affine(
            [(placement.position(group.index), 1), (destination.offset if destination else integer(0), 1)]
        )
        if tiling is None:
            kernel = map_kernel(
                axes, placement.buffer, position, with_constants_transposed(axes, value, self._add, self._is_constant)
            )
        else:
            kernel = tiled_kernel(
                tiling, placement.buffer, position, value, self._options, self._add, self._is_constant
            )
        (self._add if destination is None else self._actions.append)(kernel)

    def _copy(self, source: Placement | None, target: Buffer, shape: Sequence[int]) -> None:
        if target.size:
            axes = [Var("i", extent) for extent in shape]
            value = zero_bits(target.dtype) if source is None else source.load(axes)
            self._actions.append(map_kernel(axes, target, Placement.dense(target, shape).position(axes), value))

    def _step(self, step: Step) -> None:
        if isinstance(step, Tensor) and (step.size == 0 or step in self._fusion.arrays):
            buffer = self.allocate(step).buffer
            self._constant.add(buffer)
            if step.size:
                self.plan.constants[buffer] = self._fusion.arrays[step]
        elif isinstance(step, Produced):
            self._placements[step] = self._produced[step.producer][step.position]
        elif isinstance(step, Procedure):
            self._procedure(step)
        elif isinstance(step, Loop):
            self._loop(step)
        else:
            assert isinstance(step, Branch), step
            self._branch(step)

    def _results(self, producer: Producer) -> list[Placement]:
        placements = self._produced[producer] = []
        for position, result in enumerate(producer.results()):
            in_place = self.in_place.get((producer, position))
            placements.append(
                Placement.dense(_buffer_for(result) if in_place is None else in_place.output, result.shape)
            )
        return placements

    def _procedure(self, procedure: Procedure) -> None:
        body, last_passes = procedure.body, []
        for position, placement in enumerate(self._results(procedure)):
            buffer, start = procedure.buffers[position], procedure.initial[position]
            self._placements[buffer] = placement
            if not is_overwritten(buffer, body):
                self._copy(None if start is None else self._placements[start], placement.buffer, buffer.shape)
            if (in_place := self.in_place.get((procedure, position))) and in_place.has_canonical_nans:
                if is_only_written(procedure, position):
                    body = with_canonical_stores(body, buffer)
                else:
                    last_passes.append(canonical_pass(in_place.output, self._options.has_vectors))
        final = Procedure(procedure.buffers, body, procedure.initial, procedure.is_checked)
        self._actions += [*procedure_actions(final, self._placements.__getitem__, self._options), *last_passes]

    def _body(
        self, body: Body, pairs: Sequence[tuple[Tensor, Destination]], given: Sequence[Step] = ()
    ) -> list[Action]:
        return self.scope([result for result, _ in pairs], [place for _, place in pairs], _Outside(body, set(given)))

    def _loop(self, loop: Loop) -> None:
        placements, updates = self._results(loop), []
        for position, (start, argument) in enumerate(zip(loop.initial, loop.arguments, strict=True)):
            if loop.body.results[position] is argument:
                placements[position] = self._placements[start]
            else:
                self._copy(self._placements[start], placements[position].buffer, start.shape)
                updates.append((loop.body.results[position], Destination(placements[position].buffer)))
            self._placements[argument] = placements[position]
        stacked = []
        for result, placement in list(zip(loop.body.results, placements, strict=True))[len(loop.initial) :]:
            # Zeroing it first makes it live for the whole loop, and defines the rows of iterations that a failure
            # skips.
            self._copy(None, placement.buffer, placement.buffer.shape)
            if loop.length:
                iteration = loops.clip(placements[1].load([]), 0, loop.length - 1)
                stacked.append((result, Destination(placement.buffer, affine([(iteration, result.size)]))))
        self._actions.append(Repeat(placements[0].buffer, self._body(loop.body, stacked + updates, loop.arguments)))

    def _branch(self, branch: Branch) -> None:
        placements, (then, otherwise) = self._results(branch), branch.bodies
        differing = []
        for position, (first, second) in enumerate(zip(then.results, otherwise.results, strict=True)):
            if first is second:
                placements[position] = self._placements[first]
            else:
                differing.append(position)
        sides = [
            self._body(body, [(body.results[p], Destination(placements[p].buffer)) for p in differing])
            for body in branch.bodies
        ]
        self._actions.append(Choose(self._placements[branch.condition].buffer, *sides))


@dataclass(frozen=True)
class _Outside:
    """The steps that are defined outside a body, and so are not planned inside it."""

    body: Body
    arguments: set[Step]

    def __contains__(self, step: object) -> bool:
        return step in self.arguments or step in MadeBefore(self.body.start)
