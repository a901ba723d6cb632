"""A program bound to a backend: it finds the plan for its inputs, and turns to the executor only if there is none."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from reprokit.errors import ExecutionError, InputError, ProgramError, SetupError
from reprokit.float_mode import ieee_mode
from reprokit.ir.program import Program
from reprokit.ir.types import ShapeError, as_dtype
from reprokit.plan.feeds import bind_inputs
from reprokit.plan.functions import Functions
from reprokit.plan.static_plan import Runner, StaticPlan

if TYPE_CHECKING:
    from reprokit.loops import Placeholder, Tensor
    from reprokit.plan.executor import Executor

Run = Callable[[Mapping[str, Any]], dict[str, Any]]
_KEPT_PLANS = 512


class Backend(Protocol):
    name: str

    def prepare(self, inputs: Sequence[Placeholder], outputs: Sequence[Tensor]) -> Runner:
        """A function from arrays for `inputs` to new arrays for `outputs`."""


class PlanStore(Protocol):
    """Keeps one program's plans beyond the process, by a signature of the inputs."""

    def has_plans(self) -> bool: ...

    def load(self, signature: str) -> StaticPlan | None: ...

    def save(self, signature: str, plan: StaticPlan) -> None: ...


def _kinds(inputs: Mapping[str, Any]) -> Hashable:
    """All that checking the inputs and choosing a plan depend on, where they are arrays."""
    kinds: tuple[Any, ...] = ()
    try:
        for name, x in inputs.items():
            kinds += name, type(x), x.dtype, x.shape, x.flags.num
    except AttributeError:
        return None
    return kinds


def _is_plain(value: Any) -> bool:
    """Whether checking would leave it as it is. Bools and narrower types may hold spare bits, which checking clears."""
    if type(value) is not np.ndarray:
        return False
    return (
        value.dtype.char in "efdbBhHiIlLqQ"
        and value.dtype.isnative
        and value.flags.c_contiguous
        and value.flags.aligned
    )


def _signature(given: Mapping[str, np.ndarray]) -> str:
    return repr(sorted(repr((name, as_dtype(x.dtype).name, x.shape)) for name, x in given.items()))


def _keep(kept: dict[Any, Any], key: Hashable, value: Any) -> None:
    if len(kept) >= _KEPT_PLANS:
        kept.clear()
    kept[key] = value


class Executable:
    """Call it with a dictionary of inputs to get a dictionary of outputs."""

    def __init__(
        self,
        program: Program,
        backend: Backend,
        seed: int = 0,
        functions: Functions | None = None,
        store: PlanStore | None = None,
    ) -> None:
        if not 0 <= seed < 2**63:
            raise InputError(f"A seed must be from 0 to 2^63 - 1, not {seed}.")
        self.program, self.backend, self.functions = program, backend, functions or Functions()
        self._random_key, self._store = np.asarray(seed, np.uint64), store
        self._plans: dict[str, StaticPlan | None] = {}
        self._runs: dict[Hashable, Run] = {}
        """For inputs of kinds that have passed the checks as they are."""
        # Making the executor refuses a program that cannot run. One that has been planned before can.
        if store is None or not store.has_plans():
            _ = self.executor

    @cached_property
    def executor(self) -> Executor:
        from reprokit.plan.executor import Executor

        return Executor(self.program, self.backend, self._random_key, self.functions)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        kinds = _kinds(inputs)
        try:
            if (run := self._runs.get(kinds)) is not None:
                return run(inputs)
            with ieee_mode():
                return self._check_and_run(inputs, kinds)
        except ShapeError as error:
            raise ExecutionError(str(error)) from None
        except RecursionError:
            raise ProgramError("The program's regions or calls are nested too deeply to run.") from None
        except MemoryError as error:
            raise SetupError(f"There is not enough memory to run the program: {error}") from None

    def _check_and_run(self, inputs: Mapping[str, Any], kinds: Hashable) -> dict[str, Any]:
        # There is a plan only for inputs of a signature that has passed the checks, in this process or another.
        is_plain = kinds is not None and all(map(_is_plain, inputs.values()))
        plan = self._known_plan(_signature(inputs)) if is_plain else None
        arguments = inputs
        if plan is None or len(plan.inputs) != len(inputs):
            arguments = dict(zip(self.program.input_names, bind_inputs(self.program, inputs), strict=True))
            defaulted = [name for name in self.program.defaults if name not in inputs]
            if (plan := plan or self._static_plan(arguments, defaulted)) is None:
                return dict(zip(self.program.output_names, self.executor.run(arguments, defaulted), strict=True))
        run = plan.with_key(self._random_key)
        if is_plain and len(plan.inputs) == len(inputs):
            _keep(self._runs, kinds, run)
        return run(arguments)

    def _known_plan(self, signature: str) -> StaticPlan | None:
        if signature not in self._plans:
            _keep(self._plans, signature, self._store and self._store.load(signature))
        return self._plans.get(signature)

    def _static_plan(self, arguments: dict[str, Any], defaulted: list[str]) -> StaticPlan | None:
        if self.program.env_functions() or not all(isinstance(x, np.ndarray) for x in arguments.values()):
            return None
        signature = _signature({name: x for name, x in arguments.items() if name not in defaulted})
        if (plan := self._known_plan(signature)) is None and (plan := self.executor.static_plan(arguments, defaulted)):
            self._plans[signature] = plan
            if self._store:
                self._store.save(signature, plan)
        return plan
