"""Lowering an op that cannot be planned ahead of its data: its rule gets real values as soon as it asks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from reprokit.ir.functions import EnvFunc
from reprokit.ir.graph import Op, Region
from reprokit.ir.tensors import map_tensors
from reprokit.ir.types import ShapeError
from reprokit.loops import Constant, Placeholder, Tensor
from reprokit.loops.evaluator import evaluate
from reprokit.loops.tensors import Produced, ancestors, serials
from reprokit.ops.lowering import Checks, LoopBody, Lowered, Lowering, State, as_flag
from reprokit.plan.backend import Backend
from reprokit.plan.functions import Functions
from reprokit.plan.liveness import Liveness, RunState, RunValue, as_output, is_small
from reprokit.plan.strings import prepare_beside_strings
from reprokit.plan.variation import LongSequence, is_cheaper_to_interpret

_PASSING = Constant(Checks.PASSING)
_LONGEST_PLANNED = 8
"""A longer sequence is hidden from the plans of a loop's body, each of which would list all its items."""


class RegionRunner(Protocol):
    """The executor, as far as an eagerly lowered op calls back into it."""

    backend: Backend
    functions: Functions

    def liveness(self, region: Region) -> Liveness: ...

    def run_region(
        self, region: Region, values: dict[Any, RunValue], attributes: Mapping[str, Any], run: RunState
    ) -> list[RunValue]: ...


class _Given(Placeholder):
    """A tensor whose elements are at hand."""

    array: ClassVar[np.ndarray]

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array.dtype, array.shape)
        self.__dict__["array"] = array


def _wrap(data: RunValue) -> Lowered:
    if type(data) is LongSequence:
        return data
    if isinstance(data, list):
        return list(map(_wrap, data))
    return _Given(data) if isinstance(data, np.ndarray) else data


def _is_long(value: Lowered) -> bool:
    return isinstance(value, list) and len(value) > _LONGEST_PLANNED


def _as_long_if_given(value: Lowered) -> Lowered:
    """A sequence that grows is looked through in every round, so this is done without a loop in Python."""
    is_new = type(value) is list and _is_long(value) and set(map(type, value)) == {_Given}
    return LongSequence(value) if is_new else value


def _as_array(data: RunValue) -> Any:
    return getattr(data, "array", data)


class EagerLowering(Lowering):
    def __init__(
        self, executor: RegionRunner, attributes: Mapping[str, Any], run: RunState, watcher: Any = None
    ) -> None:
        self._executor, self._run, self._watcher = executor, run, watcher
        self._computed: dict[Any, np.ndarray] = {}
        self._reads_varying = False
        super().__init__(attributes, executor.functions, self._fresh_state())

    def _fresh_state(self) -> State:
        return State(_PASSING, _Given(self._run.random_key))

    def _compute(self, tensors: Sequence[Tensor], is_partial: bool) -> None:
        """`is_partial` says that the op's results are yet to be computed."""
        missing = [
            x for x in dict.fromkeys(tensors) if not isinstance(x, _Given | Constant) and x not in self._computed
        ]
        if not missing:
            return
        backend, recorder = self._executor.backend, self._run.recorder
        needs_every_step = getattr(backend, "needs_every_step", False)
        # The results of loops are stored anyway. Keeping them spares a rule that asks for a count from sorting twice.
        kept = {x: array for x, array in self._computed.items() if isinstance(x, Produced) and not needs_every_step}
        steps = ancestors(missing, kept)
        given: dict[Any, np.ndarray] = {step: step.array for step in steps if isinstance(step, _Given)} | kept
        known = given | self._computed
        if self._reads_varying:
            recorder.stop()
        if needs_every_step or recorder.is_recording:
            # A recorded plan can use only the arrays that its launches give.
            is_quick = (needs_every_step or is_partial) and all(x.is_constant and is_small(x, known) for x in missing)
        elif self._reads_varying:
            is_quick = is_cheaper_to_interpret(missing, known)
        else:
            is_quick = all(is_small(x, known) for x in missing)
        if is_quick:
            arrays = evaluate(missing, known)
        else:
            if is_partial and not needs_every_step:
                missing = list(dict.fromkeys([*missing, *(step for step in steps if isinstance(step, Produced))]))
            arrays = recorder.launch(prepare_beside_strings(backend, list(given), missing), list(given.values()))
        self._computed.update(zip(missing, arrays, strict=True))

    def _data(self, tensor: Tensor) -> RunValue:
        return tensor.array if isinstance(tensor, _Given) else self._computed.get(tensor, tensor)

    def _realize(
        self, lowered: Sequence[Lowered], is_in_loop: bool = False, is_partial: bool = False
    ) -> list[RunValue]:
        """Compute the tensors. This also runs the pending checks, and advances the random key."""
        lowered = [_as_long_if_given(value) for value in lowered] if is_in_loop else lowered
        is_long = [is_in_loop and _is_long(value) for value in lowered]
        wanted = list(self.state)
        for value, long in zip(lowered, is_long, strict=True):
            if type(value) is not LongSequence:
                map_tensors(wanted.append, [x for x in value if type(x) is not _Given] if long else value)
        self._compute(wanted, is_partial)
        if not isinstance(self.state.status, Constant):
            self.checks.raise_failure(status := self._data(self.state.status))
            self._run.recorder.check(status, self.checks.messages)
        self._run.random_key = self._data(self.state.random_key)
        return [
            self._long_sequence(value) if long else map_tensors(self._data, value)
            for value, long in zip(lowered, is_long, strict=True)
        ]

    def _long_sequence(self, items: list[Lowered]) -> LongSequence:
        if isinstance(items, LongSequence):
            return items
        return LongSequence([x if type(x) is _Given else _wrap(map_tensors(self._data, x)) for x in items])

    def run_op(self, op: Op, values: dict[Any, RunValue], liveness: Liveness, position: int) -> dict[Any, RunValue]:
        used = {value: values[value] for value in liveness.uses[position] if value in values}
        self._reads_varying = bool(self._run.variation.among(used))
        self.values.update({value: _wrap(data) for value, data in used.items()})
        self.lower(op)
        made = [result for result in op.results if result in self.values]
        results = dict(zip(made, self._realize([self.values[x] for x in made], self._reads_varying), strict=True))
        for result, data in results.items() if self._reads_varying else ():
            # What follows from a varying value, such as its shape, is no constant for the plans after it.
            results[result] = _as_array(data)
            self._run.variation.note_result(result, results[result])
        return liveness.live(values | results, position + 1)

    def value_of(self, tensor: Tensor) -> np.ndarray:
        array = _as_array(self._realize([tensor], is_partial=True)[0])
        if not tensor.is_constant:
            self._run.recorder.guard(array)
        return array

    def _run_region(self, region: Region, arguments: Sequence[Lowered]) -> list[Lowered]:
        captures = self._executor.liveness(region).captures
        data = self._realize([*arguments, *(self.values[value] for value in captures)], is_in_loop=True)
        values = dict(zip([*region.arguments, *captures], data, strict=True))
        self.values.update({value: values[value] for value in captures if type(values[value]) is LongSequence})
        if self._watcher is not None:
            self._watcher(region, {value: map_tensors(_as_array, own) for value, own in values.items()})
        results = self._executor.run_region(region, values, self.attributes, self._run)
        self.state = self._fresh_state()
        return _wrap(results)

    def loop(
        self,
        going: Tensor | None,
        carried: Sequence[Lowered],
        body: LoopBody,
        length: int | None = None,
        limit: Tensor | None = None,
    ) -> tuple[list[Lowered], list[Tensor] | None]:
        self._run.recorder.stop()
        iterations: list[list[Any]] = []
        most = length if length is not None else math.inf if limit is None else int(self.value_of(limit))
        current, start = list(carried), next(serials)
        while len(iterations) < most and (length is not None or self.value_of(as_flag(going))):  # type: ignore[arg-type]
            going, updated, stacked = body(_Given(np.asarray(len(iterations), np.int64)), current)
            data = self._realize([going, *updated, *stacked], is_in_loop=True)
            iterations.append(list(map(_as_array, data[1 + len(updated) :])))
            # What was made before the loop is computed once. The values of a round must not outlive it.
            self._computed = {tensor: array for tensor, array in self._computed.items() if tensor.serial < start}
            self.state = self._fresh_state()
            going, *current = _wrap(data[: 1 + len(updated)])
        if any(len({row.shape for row in rows}) > 1 for rows in zip(*iterations, strict=True)):
            raise ShapeError("A value that is stacked over the rounds of a loop changes its shape.")
        return current, _wrap([np.stack(rows) for rows in zip(*iterations, strict=True)]) if iterations else None

    def on_host(self, function: Callable[..., Any], operands: Sequence[Tensor]) -> Any:
        self._run.recorder.stop()
        return _wrap(function(*map(_as_array, self._realize(operands))))

    def branch(
        self, condition: Tensor, then: Callable[[], Sequence[Lowered]], otherwise: Callable[[], Sequence[Lowered]]
    ) -> list[Lowered]:
        return list((then if self.value_of(as_flag(condition)) else otherwise)())

    def call_host(self, function: EnvFunc, operands: Sequence[Tensor], keywords: Mapping[str, Any]) -> list[Tensor]:
        arrays = self._realize([as_output(operand) for operand in operands])
        return _wrap(self._executor.functions.call_host(function, arrays, keywords, self._run.host_calls))
