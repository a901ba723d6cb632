"""Running a program: as few plans as its data-dependent shapes allow, each made once for a set of input shapes.

A *segment* is a run of ops that can be planned ahead of the data. An op that cannot be, even at the start of a
segment, is lowered *eagerly*: its rule gets real values as soon as it asks for them.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from reprokit.errors import ProgramError, ReprokitError
from reprokit.ir.functions import EnvFunc
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.program import Program
from reprokit.ir.types import as_dtype
from reprokit.loops import Constant, Placeholder, Tensor
from reprokit.loops.evaluator import evaluate
from reprokit.loops.expressions import canonical, is_computable
from reprokit.loops.tensors import Computed, ancestors
from reprokit.ops.lowering import Checks, LoopBody, Lowered, Lowering, NeedsData, State, as_flag
from reprokit.plan.executable import Backend
from reprokit.plan.feeds import bind_inputs
from reprokit.plan.functions import Functions
from reprokit.plan.support import require_support
from reprokit.plan.whole import Runner, Status, WholePlan
from reprokit.runtime import ieee_mode, paused_collector, timed

Held = Any
"""A value between segments: an array, a `Constant` if it is the same in every run, a list of these, or None."""
_FOLDABLE_ELEMENTS = 64
_KEPT_SEGMENTS = 512


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    return (
        [_map(function, item) for item in value]
        if isinstance(value, list)
        else value
        if value is None
        else function(value)
    )


def _signature(value: Held, arrays: list[np.ndarray]) -> Hashable:
    """What a plan depends on. The arrays themselves are appended to `arrays`."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return value.dtype, value.shape
    return tuple(_signature(item, arrays) for item in value) if isinstance(value, list) else value


def _is_small(tensor: Tensor, known: Any) -> bool:
    steps = ancestors([tensor], known)
    return all(isinstance(step, Constant) or (isinstance(step, Computed) and step.size <= 1024) for step in steps)


class _Block:
    """A region, and where each value is last needed in it."""

    def __init__(self, region: Region) -> None:
        self.region = region

    @cached_property
    def captures(self) -> list[Value]:
        return Op("", (), (), regions=(self.region,)).captures()

    @cached_property
    def last_use(self) -> dict[Any, int]:
        uses = [(*op.operands, *(op.captures() if op.regions else ())) for op in self.region.ops] + [
            self.region.results
        ]
        return {value: position for position, used in enumerate(uses) for value in used if value is not None}

    def live(self, values: Mapping[Any, Any], position: int) -> dict[Any, Any]:
        return {value: held for value, held in values.items() if self.last_use.get(value, -1) >= position}


class _Slot(NamedTuple):
    """A position among a segment's input arrays followed by its output arrays."""

    position: int


@dataclass
class _Segment:
    end: int
    runner: Runner | None = None
    checks: Checks | None = None
    live: dict[Any, Any] | None = None
    """The values that outlive the segment, with slots for arrays."""
    state: Sequence[Any] = ()
    is_folded: bool = False


@dataclass
class _Run:
    random_key: np.ndarray


class Executor:
    """`run` and `whole_plan` must be called in `ieee_mode`."""

    def __init__(self, program: Program, backend: Backend, random_key: np.ndarray, functions: Functions) -> None:
        require_support(program)
        functions.require([op.attributes["function"] for op in program.walk() if op.kind == "core.call"])
        self.program, self.backend, self.functions, self._random_key = program, backend, functions, random_key
        # Old exporters list every weight as an input. As constants, they are still folded and packed.
        self._defaults = {
            name: Constant(array) for name, array in program.defaults.items() if is_computable(as_dtype(array.dtype))
        }
        self._blocks: dict[int, _Block] = {}
        self._folded: dict[Hashable, dict[tuple[int, ...], None]] = {}
        self._segments: OrderedDict[Hashable, _Segment] = OrderedDict()
        self._lock = threading.RLock()

    def _values(self, arguments: Mapping[str, Any], defaulted: Sequence[str]) -> dict[Any, Held]:
        held = {**arguments, **{name: self._defaults[name] for name in defaulted if name in self._defaults}}
        return {value: held[value.name] for value in self.program.body.arguments}

    def run(self, arguments: Mapping[str, Any], defaulted: Sequence[str]) -> list[Held]:
        """`defaulted` names the arguments that the caller left out."""
        if self.functions.have_changed():
            self._segments.clear()
        values = self._values(arguments, defaulted)
        return self.run_region(self.program.body, values, self.program.attributes, _Run(self._random_key))

    def whole_plan(self, arguments: Mapping[str, np.ndarray], defaulted: Sequence[str]) -> WholePlan | None:
        """The plan that gives all results, whatever values these arguments have, if there is one."""
        values, arrays = self._values(arguments, defaulted), [self._random_key]
        segment = self._segment(self.block(self.program.body), 0, arrays, values, self.program.attributes)
        results = (segment.live or {}).get(None, [None])
        if segment.runner is None or segment.is_folded or not all(isinstance(result, _Slot) for result in results):
            return None
        status = None
        if segment.checks is not None:
            status = Status(segment.state[0].position - len(arrays), int(Checks.PASSING), segment.checks.messages)
        inputs = [value.name for value, held in values.items() if not isinstance(held, Constant)]
        positions = [slot.position - len(arrays) for slot in results]
        return WholePlan(segment.runner, inputs, dict(zip(self.program.output_names, positions, strict=True)), status)

    def watch_regions(self, inputs: Mapping[str, Any], watcher: Callable[[Region, dict[Any, Any]], None]) -> None:
        """Run op by op, and show `watcher` each call of a region of a top-level op, with the values that it gets."""
        body, run = self.program.body, _Run(self._random_key)
        with ieee_mode():
            values = dict(zip(body.arguments, bind_inputs(self.program, inputs), strict=True))
            for position, op in enumerate(body.ops):
                eager = _Eager(self, self.program.attributes, run, watcher)
                values = eager.run_op(op, values, self.block(body), position)

    def block(self, region: Region) -> _Block:
        return self._blocks.get(id(region)) or self._blocks.setdefault(id(region), _Block(region))

    def run_region(
        self, region: Region, values: dict[Any, Held], attributes: Mapping[str, Any], run: _Run
    ) -> list[Held]:
        block, position = self.block(region), 0
        # One step past the last op gathers the results, under the key None.
        while position <= len(region.ops):
            arrays = [run.random_key]
            segment = self._segment(block, position, arrays, values, attributes)
            if segment.live is None:
                values = _Eager(self, attributes, run).run_op(region.ops[position], values, block, position)
                position += 1
                continue
            if segment.runner is not None:
                arrays += segment.runner(arrays)

            def fill(held: Any, arrays: list[np.ndarray] = arrays) -> Held:
                return arrays[held.position] if isinstance(held, _Slot) else held

            status, run.random_key = map(fill, segment.state)
            if segment.checks is not None:
                segment.checks.raise_failure(status)
            values, position = {value: _map(fill, held) for value, held in segment.live.items()}, segment.end
        return values[None]

    def _segment(
        self,
        block: _Block,
        start: int,
        arrays: list[np.ndarray],
        values: dict[Any, Held],
        attributes: Mapping[str, Any],
    ) -> _Segment:
        """The arrays among `values` are appended to `arrays`."""
        key = (block, start, *(_signature(held, arrays) for held in values.values()))

        def full_key(folded: tuple[int, ...]) -> Hashable:
            return key, folded, *(arrays[position].tobytes() for position in folded)

        with self._lock:
            for folded in self._folded.get(key, ()):
                if (segment := self._segments.get(found := full_key(folded))) is not None:
                    self._segments.move_to_end(found)
                    return segment
            segment, folded = self._plan_segment(block, start, arrays, values, attributes)
            self._folded.setdefault(key, {})[folded] = None
            self._segments[full_key(folded)] = segment
            if len(self._segments) > _KEPT_SEGMENTS:
                self._folded.pop(self._segments.popitem(last=False)[0][0], None)  # type: ignore[index]
            return segment

    def _plan_segment(
        self,
        block: _Block,
        start: int,
        arrays: list[np.ndarray],
        values: dict[Any, Held],
        attributes: Mapping[str, Any],
    ) -> tuple[_Segment, tuple[int, ...]]:
        inputs = [Placeholder(array.dtype, array.shape) for array in arrays]
        unused = iter(inputs[1:])
        passing = Constant(Checks.PASSING)
        lowering = Lowering(attributes, self.functions, State(passing, inputs[0]))
        lowering.foldable = {
            x: array for x, array in zip(inputs[1:], arrays[1:], strict=True) if array.size <= _FOLDABLE_ELEMENTS
        }
        for value, held in values.items():
            lowering.values[value] = _map(lambda item: next(unused) if isinstance(item, np.ndarray) else item, held)
        with timed("lower"), paused_collector():
            end = _lower_while_possible(lowering, block.region.ops, start)
        folded = tuple(position for position, tensor in enumerate(inputs) if tensor in lowering.folded)
        if end == start < len(block.region.ops):
            return _Segment(end), folded
        slots: dict[Tensor, _Slot] = {tensor: _Slot(position) for position, tensor in enumerate(inputs)}

        def slot(tensor: Tensor) -> _Slot:
            return slots.setdefault(tensor, _Slot(len(slots)))

        def hold(tensor: Tensor) -> Any:
            if tensor.is_constant and _is_small(tensor, ()):
                return tensor if isinstance(tensor, Constant) else Constant(lowering.value_of(tensor))
            return slot(tensor)

        live: dict[Any, Any]
        if end < len(block.region.ops):
            live = {value: _map(hold, lowered) for value, lowered in block.live(lowering.values, end).items()}
        else:
            results, end = [lowering.values[result] for result in block.region.results], end + 1
            live = {None: _map((lambda x: slot(_as_output(x))) if block.region is self.program.body else hold, results)}
        is_checked = lowering.state.status is not passing
        state = (slot(lowering.state.status) if is_checked else None, slot(lowering.state.random_key))
        outputs = list(slots)[len(inputs) :]
        runner = self.backend.prepare(inputs, outputs) if outputs else None
        return _Segment(end, runner, lowering.checks if is_checked else None, live, state, bool(folded)), folded


def _as_output(tensor: Tensor) -> Tensor:
    """A new tensor, so that no output is an input or another output."""
    return tensor.lift(canonical, (tensor,))


def _lower_while_possible(lowering: Lowering, ops: Sequence[Op], start: int) -> int:
    for position in range(start, len(ops)):
        state = lowering.state
        try:
            lowering.lower(ops[position])
        except (NeedsData, ReprokitError) as error:
            # The ops before this one run first, since a failure among them is the one to report.
            if isinstance(error, ReprokitError) and isinstance(state.status, Constant) and lowering.state is state:
                raise
            lowering.state = state
            for result in ops[position].results:
                lowering.values.pop(result, None)
            return position
    return len(ops)


class _Eager(Lowering):
    """Lowers one op with its data at hand, and runs what the rule needs as it goes."""

    def __init__(self, executor: Executor, attributes: Mapping[str, Any], run: _Run, watcher: Any = None) -> None:
        self._executor, self._run, self._watcher = executor, run, watcher
        self._arrays: dict[Any, np.ndarray] = {}
        super().__init__(attributes, executor.functions, State(Constant(Checks.PASSING), self._wrap(run.random_key)))

    def _wrap(self, held: Held) -> Lowered:
        def wrap(item: Any) -> Tensor:
            if isinstance(item, Constant):
                return item
            tensor = Placeholder(item.dtype, item.shape)
            self._arrays[tensor] = item
            return tensor

        return _map(wrap, held)

    def _realize(self, lowered: list[Lowered]) -> list[Held]:
        """Also runs the checks so far, and brings the random key up to date."""
        wanted: dict[Tensor, None] = {}
        _map(lambda tensor: wanted.setdefault(tensor), [lowered, list(self.state)])
        missing = [tensor for tensor in wanted if tensor not in self._arrays and not isinstance(tensor, Constant)]
        if all(_is_small(tensor, self._arrays) for tensor in missing):
            arrays = evaluate(missing, self._arrays) if missing else []
        else:
            inputs = [step for step in ancestors(missing) if isinstance(step, Placeholder)]
            arrays = self._executor.backend.prepare(inputs, missing)([self._arrays[tensor] for tensor in inputs])
        self._arrays.update(zip(missing, arrays, strict=True))
        if not isinstance(self.state.status, Constant):
            self.checks.raise_failure(self._arrays[self.state.status])
        self._run.random_key = self._arrays[self.state.random_key]
        return _map(lambda tensor: self._arrays.get(tensor, tensor), lowered)

    def _restart_state(self) -> None:
        self.state = State(Constant(Checks.PASSING), self._wrap(self._run.random_key))

    def run_op(self, op: Op, values: dict[Any, Held], block: _Block, position: int) -> dict[Any, Held]:
        used = {*op.operands, *op.captures()}
        self.values.update({value: self._wrap(held) for value, held in values.items() if value in used})
        self.lower(op)
        made = [result for result in op.results if result in self.values]
        return block.live(
            values | dict(zip(made, self._realize([self.values[result] for result in made]), strict=True)), position + 1
        )

    def value_of(self, tensor: Tensor) -> np.ndarray:
        (held,) = self._realize([tensor])
        return held.array if isinstance(held, Constant) else held

    def _run_region(self, region: Region, arguments: Sequence[Lowered]) -> list[Lowered]:
        captures = self._executor.block(region).captures
        held = self._realize([*arguments, *(self.values[value] for value in captures)])
        values = dict(zip([*region.arguments, *captures], held, strict=True))
        if self._watcher is not None:
            self._watcher(region, {value: _map(lambda x: getattr(x, "array", x), own) for value, own in values.items()})
        results = self._executor.run_region(region, values, self.attributes, self._run)
        self._restart_state()
        return self._wrap(results)

    def loop(
        self, going: Tensor | None, carried: Sequence[Lowered], body: LoopBody, length: int | None = None
    ) -> tuple[list[Lowered], list[Tensor] | None]:
        rounds: list[list[Any]] = []
        current, outer = list(carried), dict(self._arrays)
        while len(rounds) < length if length is not None else self.value_of(as_flag(going)):  # type: ignore[arg-type]
            going, updated, stacked = body(self._wrap(np.asarray(len(rounds), np.int64)), current)
            held = self._realize([going, list(updated), list(stacked)])
            rounds.append([item.array if isinstance(item, Constant) else item for item in held[2]])
            # Without this, every round's values would be kept until the loop ends.
            self._arrays = dict(outer)
            self._restart_state()
            going, current = self._wrap(held[:2])
        if any(len({row.shape for row in rows}) > 1 for rows in zip(*rounds, strict=True)):
            raise ProgramError("A value that is stacked over the rounds of a loop changes its shape.")
        return current, self._wrap([np.stack(rows) for rows in zip(*rounds, strict=True)]) if rounds else None

    def branch(
        self, condition: Tensor, then: Callable[[], Sequence[Lowered]], otherwise: Callable[[], Sequence[Lowered]]
    ) -> list[Lowered]:
        return list((then if self.value_of(as_flag(condition)) else otherwise)())

    def call_host(self, function: EnvFunc, operands: Sequence[Tensor], keywords: Mapping[str, Any]) -> list[Tensor]:
        arrays = self._realize([_as_output(operand) for operand in operands])
        return self._wrap(self.functions.call_host(function, arrays, keywords))
