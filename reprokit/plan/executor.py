"""Running a program: as few plans as its data-dependent shapes allow, each made once for a set of input shapes.

A *segment* is a run of ops that can be planned ahead of the data. An op that cannot be, even at the start of a
segment, is lowered *eagerly*.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from reprokit.diagnostics import timed
from reprokit.errors import ReprokitError
from reprokit.float_mode import ieee_mode
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.program import Program
from reprokit.ir.tensors import map_tensors
from reprokit.ir.types import as_dtype, string
from reprokit.loops import Constant, Placeholder, Tensor
from reprokit.loops.expressions import is_movable
from reprokit.ops.lowering import Checks, Lowering, NeedsData, State
from reprokit.plan.backend import Backend, Runner
from reprokit.plan.eager import EagerLowering
from reprokit.plan.feeds import bind_inputs
from reprokit.plan.functions import Functions, HostCalls
from reprokit.plan.guarded_plan import Recorder
from reprokit.plan.liveness import Liveness, RunState, RunValue, as_output, is_small
from reprokit.plan.strings import prepare_beside_strings
from reprokit.plan.support import require_support
from reprokit.plan.variation import FOLDABLE_ELEMENTS, Variation

_KEPT_SEGMENTS = 512


def _signature(value: RunValue, arrays: list[np.ndarray]) -> Hashable:
    """The dtypes, shapes and constants that a plan is specialized on. The arrays are appended to `arrays`."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return value.dtype, value.shape
    return tuple(_signature(item, arrays) for item in value) if isinstance(value, list) else value


def _if_movable(array: np.ndarray) -> np.ndarray | None:
    """An input that cannot be computed with, such as one of complex numbers, gets this far only if nothing reads it."""
    return array if is_movable(as_dtype(array.dtype)) else None


def _made_for(values: Mapping[Value, RunValue], folded: Sequence[np.ndarray]) -> dict[Value, Hashable]:
    """What a plan has assumed about each value."""
    return {
        value: (_signature(data, []), *(array.tobytes() for array in folded if array is data))
        for value, data in values.items()
    }


class _Slot(NamedTuple):
    """A position among a segment's input arrays followed by its output arrays."""

    position: int


@dataclass(frozen=True)
class _Hidden:
    """Stands in a plan for a varying value, which the plan passes on but does not read."""

    value: Value


@dataclass
class _Segment:
    end: int
    runner: Runner | None = None
    checks: Checks | None = None
    live: dict[Any, Any] | None = None
    """The values that outlive the segment, with slots for arrays."""
    state: Sequence[Any] = ()
    folded: tuple[int, ...] = ()
    """The inputs for whose values, not just shapes, the plan holds."""


class Executor:
    """`run` must be called in `ieee_mode`."""

    def __init__(self, program: Program, backend: Backend, random_key: np.ndarray, functions: Functions) -> None:
        require_support(program)
        functions.require([op.attributes["function"] for op in program.walk() if op.kind == "core.call"])
        self.program, self.backend, self.functions, self._random_key = program, backend, functions, random_key
        # Old exporters list every weight as an input. As constants, they are still folded and packed.
        self._defaults = {
            name: Constant(array) for name, array in program.defaults.items() if is_movable(as_dtype(array.dtype))
        }
        self._liveness: dict[int, Liveness] = {}
        self._folded: dict[Hashable, dict[tuple[int, ...], None]] = {}
        self._segments: OrderedDict[Hashable, _Segment] = OrderedDict()
        self._lock = threading.RLock()

    def _values(self, arguments: Mapping[str, Any], defaulted: Collection[str]) -> dict[Any, RunValue]:
        values = {name: map_tensors(_if_movable, argument) for name, argument in arguments.items()}
        values |= {name: self._defaults[name] for name in defaulted if name in self._defaults}
        return {value: values[value.name] for value in self.program.body.arguments}

    def run(
        self, arguments: Mapping[str, Any], defaulted: Collection[str], random_key: np.ndarray, recorder: Recorder
    ) -> list[RunValue]:
        """`defaulted` names the arguments that the caller left out."""
        if self.functions.have_changed():
            self._segments.clear()
        values, run = self._values(arguments, defaulted), RunState(random_key, HostCalls(arguments), recorder)
        return self.run_region(self.program.body, values, self.program.attributes, run)

    def watch_regions(self, inputs: Mapping[str, Any], watcher: Callable[[Region, dict[Any, Any]], None]) -> None:
        """Run op by op, and show `watcher` each call of a region of a top-level op, with the values that it gets."""
        body = self.program.body
        with ieee_mode():
            arguments = dict(zip(self.program.input_names, bind_inputs(self.program, inputs), strict=True))
            values, run = self._values(arguments, ()), RunState(self._random_key, HostCalls(arguments))
            for position, op in enumerate(body.ops):
                eager = EagerLowering(self, self.program.attributes, run, watcher)
                values = eager.run_op(op, values, self.liveness(body), position)

    def liveness(self, region: Region) -> Liveness:
        return self._liveness.get(id(region)) or self._liveness.setdefault(id(region), Liveness(region))

    def run_region(
        self, region: Region, values: dict[Any, RunValue], attributes: Mapping[str, Any], run: RunState
    ) -> list[RunValue]:
        liveness, position = self.liveness(region), 0
        # One step past the last op gathers the results, under the key None.
        while position <= len(region.ops):
            if region is self.program.body:
                # What varied inside one top-level op says nothing about the ops after it, which run once.
                run.variation = Variation()
            arrays, varying = [run.random_key], run.variation.among(values)
            visible = values | {value: _Hidden(value) for value in varying}
            segment = self._segment(liveness, position, arrays, visible, attributes, run.variation)
            for folded in segment.folded:
                run.recorder.guard(arrays[folded])
            if segment.live is None:
                values = EagerLowering(self, attributes, run).run_op(region.ops[position], values, liveness, position)
                position += 1
                continue
            if segment.runner is not None:
                arrays += run.recorder.launch(segment.runner, arrays)

            def fill(data: Any, arrays: list[np.ndarray] = arrays, varying: Any = varying) -> RunValue:
                if isinstance(data, _Hidden):
                    return varying[data.value]
                return arrays[data.position] if isinstance(data, _Slot) else data

            status, run.random_key = map(fill, segment.state)
            if segment.checks is not None:
                segment.checks.raise_failure(status)
                run.recorder.check(status, segment.checks.messages)
            values, position = {value: map_tensors(fill, data) for value, data in segment.live.items()}, segment.end
        return values[None]

    def _segment(
        self,
        liveness: Liveness,
        start: int,
        arrays: list[np.ndarray],
        values: dict[Any, RunValue],
        attributes: Mapping[str, Any],
        variation: Variation,
    ) -> _Segment:
        """The segment that starts at op `start`, planned on first use. The arrays in `values` are added to `arrays`."""
        key = (liveness, start, *(_signature(data, arrays) for data in values.values()))

        def full_key(folded: tuple[int, ...]) -> Hashable:
            return key, folded, *(arrays[position].tobytes() for position in folded)

        with self._lock:
            for folded in self._folded.get(key, ()):
                if (segment := self._segments.get(found := full_key(folded))) is not None:
                    self._segments.move_to_end(found)
                    return segment
            segment = self._plan_segment(liveness, start, arrays, values, attributes)
            folded = segment.folded
            variation.note_plan((liveness, start), _made_for(values, [arrays[position] for position in folded]))
            self._folded.setdefault(key, {})[folded] = None
            self._segments[full_key(folded)] = segment
            if len(self._segments) > _KEPT_SEGMENTS:
                self._folded.pop(self._segments.popitem(last=False)[0][0], None)  # type: ignore[index]
            return segment

    def _plan_segment(
        self,
        liveness: Liveness,
        start: int,
        arrays: list[np.ndarray],
        values: dict[Any, RunValue],
        attributes: Mapping[str, Any],
    ) -> _Segment:
        inputs = [Placeholder(array.dtype, array.shape) for array in arrays]
        unused = iter(inputs[1:])
        passing = Constant(Checks.PASSING)
        lowering = Lowering(attributes, self.functions, State(passing, inputs[0]))
        # A shape that is folded from floats would not follow a backend that changes their arithmetic.
        folds_floats = not getattr(self.backend, "needs_every_step", False)
        lowering.foldable = {
            x: array
            for x, array in zip(inputs[1:], arrays[1:], strict=True)
            if array.size <= FOLDABLE_ELEMENTS and x.dtype is not string and (folds_floats or not x.dtype.is_float)
        }
        for value, data in values.items():
            lowering.values[value] = map_tensors(
                lambda item: next(unused) if isinstance(item, np.ndarray) else item, data
            )
        ops, hidden = liveness.region.ops, {value for value, data in values.items() if isinstance(data, _Hidden)}
        readers = (position for position in range(start, len(ops)) if not hidden.isdisjoint(liveness.uses[position]))
        with timed("lower"):
            end = _lower_while_possible(lowering, ops[: next(readers, len(ops))], start)
        folded = tuple(position for position, tensor in enumerate(inputs) if tensor in lowering.folded)
        if end == start < len(liveness.region.ops):
            return _Segment(end, folded=folded)
        slots: dict[Tensor, _Slot] = {tensor: _Slot(position) for position, tensor in enumerate(inputs)}

        def slot(tensor: Tensor) -> _Slot:
            return slots.setdefault(tensor, _Slot(len(slots)))

        def carry_over(tensor: Tensor | _Hidden) -> Any:
            if isinstance(tensor, _Hidden):
                return tensor
            if tensor.is_constant and is_small(tensor, ()):
                return tensor if isinstance(tensor, Constant) else Constant(lowering.value_of(tensor))
            return slot(tensor)

        live: dict[Any, Any]
        if end < len(liveness.region.ops):
            live = {
                value: map_tensors(carry_over, lowered)
                for value, lowered in liveness.live(lowering.values, end).items()
            }
        else:
            results, end = [lowering.values[result] for result in liveness.region.results], end + 1
            live = {
                None: map_tensors(
                    (lambda x: slot(as_output(x))) if liveness.region is self.program.body else carry_over, results
                )
            }
        is_checked = lowering.state.status is not passing
        state = (slot(lowering.state.status) if is_checked else None, slot(lowering.state.random_key))
        outputs = list(slots)[len(inputs) :]
        runner = prepare_beside_strings(self.backend, inputs, outputs) if outputs else None
        return _Segment(end, runner, lowering.checks if is_checked else None, live, state, folded)


def _lower_while_possible(lowering: Lowering, ops: Sequence[Op], start: int) -> int:
    for position in range(start, len(ops)):
        state = lowering.state
        try:
            lowering.lower(ops[position])
        except (NeedsData, ReprokitError) as error:
            # End the segment here. An earlier op's pending check may fail when it runs, and that failure takes
            # precedence.
            if isinstance(error, ReprokitError) and isinstance(state.status, Constant) and lowering.state is state:
                raise
            lowering.state = state
            for result in ops[position].results:
                lowering.values.pop(result, None)
            return position
    return len(ops)
