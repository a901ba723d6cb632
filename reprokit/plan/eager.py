"""Lowering an op that cannot be planned ahead of its data: its rule gets real values as soon as it asks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from reprokit.ir.functions import EnvFunc
from reprokit.ir.graph import Op, Region
from reprokit.ir.tensors import map_tensors
from reprokit.ir.types import ShapeError
from reprokit.loops import Constant, Placeholder, Tensor
from reprokit.loops.evaluator import evaluate
from reprokit.loops.tensors import ancestors
from reprokit.ops.lowering import Checks, LoopBody, Lowered, Lowering, State, as_flag
from reprokit.plan.backend import Backend
from reprokit.plan.functions import Functions
from reprokit.plan.liveness import Liveness, RunState, RunValue, as_output, is_small


class RegionRunner(Protocol):
    """The executor, as far as an eagerly lowered op calls back into it."""

    backend: Backend
    functions: Functions

    def liveness(self, region: Region) -> Liveness: ...

    def run_region(
        self, region: Region, values: dict[Any, RunValue], attributes: Mapping[str, Any], run: RunState
    ) -> list[RunValue]: ...


class EagerLowering(Lowering):
    def __init__(
        self, executor: RegionRunner, attributes: Mapping[str, Any], run: RunState, watcher: Any = None
    ) -> None:
        self._executor, self._run, self._watcher = executor, run, watcher
        self._arrays: dict[Any, np.ndarray] = {}
        super().__init__(attributes, executor.functions, State(Constant(Checks.PASSING), self._wrap(run.random_key)))

    def _wrap(self, data: RunValue) -> Lowered:
        def wrap(item: Any) -> Tensor:
            if isinstance(item, Constant):
                return item
            tensor = Placeholder(item.dtype, item.shape)
            self._arrays[tensor] = item
            return tensor

        return map_tensors(wrap, data)

    def _realize(self, lowered: list[Lowered]) -> list[RunValue]:
        """Compute the tensors. This also runs the pending checks, and advances the random key."""
        wanted: dict[Tensor, None] = {}
        map_tensors(lambda tensor: wanted.setdefault(tensor), [lowered, list(self.state)])
        missing = [tensor for tensor in wanted if tensor not in self._arrays and not isinstance(tensor, Constant)]
        needs_every_step = getattr(self._executor.backend, "needs_every_step", False)
        if all(is_small(x, self._arrays) and (x.is_constant or not needs_every_step) for x in missing):
            arrays = evaluate(missing, self._arrays) if missing else []
        else:
            inputs = [step for step in ancestors(missing) if isinstance(step, Placeholder)]
            arrays = self._executor.backend.prepare(inputs, missing)([self._arrays[tensor] for tensor in inputs])
        self._arrays.update(zip(missing, arrays, strict=True))
        if not isinstance(self.state.status, Constant):
            self.checks.raise_failure(self._arrays[self.state.status])
        self._run.random_key = self._arrays[self.state.random_key]
        return map_tensors(lambda tensor: self._arrays.get(tensor, tensor), lowered)

    def _restart_state(self) -> None:
        self.state = State(Constant(Checks.PASSING), self._wrap(self._run.random_key))

    def run_op(self, op: Op, values: dict[Any, RunValue], liveness: Liveness, position: int) -> dict[Any, RunValue]:
        used = {*op.operands, *op.captures()}
        self.values.update({value: self._wrap(data) for value, data in values.items() if value in used})
        self.lower(op)
        made = [result for result in op.results if result in self.values]
        return liveness.live(
            values | dict(zip(made, self._realize([self.values[result] for result in made]), strict=True)), position + 1
        )

    def value_of(self, tensor: Tensor) -> np.ndarray:
        (data,) = self._realize([tensor])
        return data.array if isinstance(data, Constant) else data

    def _run_region(self, region: Region, arguments: Sequence[Lowered]) -> list[Lowered]:
        captures = self._executor.liveness(region).captures
        data = self._realize([*arguments, *(self.values[value] for value in captures)])
        values = dict(zip([*region.arguments, *captures], data, strict=True))
        if self._watcher is not None:
            self._watcher(
                region, {value: map_tensors(lambda x: getattr(x, "array", x), own) for value, own in values.items()}
            )
        results = self._executor.run_region(region, values, self.attributes, self._run)
        self._restart_state()
        return self._wrap(results)

    def loop(
        self, going: Tensor | None, carried: Sequence[Lowered], body: LoopBody, length: int | None = None
    ) -> tuple[list[Lowered], list[Tensor] | None]:
        iterations: list[list[Any]] = []
        current, outer = list(carried), dict(self._arrays)
        while len(iterations) < length if length is not None else self.value_of(as_flag(going)):  # type: ignore[arg-type]
            going, updated, stacked = body(self._wrap(np.asarray(len(iterations), np.int64)), current)
            data = self._realize([going, list(updated), list(stacked)])
            iterations.append([item.array if isinstance(item, Constant) else item for item in data[2]])
            # Without this, every iteration's values would be kept until the loop ends.
            self._arrays = dict(outer)
            self._restart_state()
            going, current = self._wrap(data[:2])
        if any(len({row.shape for row in rows}) > 1 for rows in zip(*iterations, strict=True)):
            raise ShapeError("A value that is stacked over the rounds of a loop changes its shape.")
        return current, self._wrap([np.stack(rows) for rows in zip(*iterations, strict=True)]) if iterations else None

    def branch(
        self, condition: Tensor, then: Callable[[], Sequence[Lowered]], otherwise: Callable[[], Sequence[Lowered]]
    ) -> list[Lowered]:
        return list((then if self.value_of(as_flag(condition)) else otherwise)())

    def call_host(self, function: EnvFunc, operands: Sequence[Tensor], keywords: Mapping[str, Any]) -> list[Tensor]:
        arrays = self._realize([as_output(operand) for operand in operands])
        return self._wrap(self._executor.functions.call_host(function, arrays, keywords, self._run.host_calls))
