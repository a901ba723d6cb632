"""A program bound to a backend. It runs a static plan where the inputs allow one, and the executor otherwise."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from reprokit.errors import ExecutionError, InputError, ProgramError, SetupError
from reprokit.float_mode import ieee_mode
from reprokit.ir.program import Program
from reprokit.ir.registry import registry_version
from reprokit.ir.types import ShapeError, as_dtype
from reprokit.plan.backend import Backend
from reprokit.plan.feeds import bind_inputs
from reprokit.plan.functions import Functions
from reprokit.plan.static_plan import StaticPlan

if TYPE_CHECKING:
    from reprokit.plan.executor import Executor

InputSignature = tuple[tuple[str, str, tuple[int, ...]], ...]
"""The name, dtype and shape of each input that is given, in the program's order."""
_MOST_KEPT_PLANS = 512


class PlanStore(Protocol):
    """Keeps one program's static plans beyond the process."""

    def has_plans(self) -> bool: ...

    def load(self, signature: InputSignature) -> StaticPlan | None: ...

    def save(self, signature: InputSignature, plan: StaticPlan) -> None: ...


def _random_key(seed: int) -> np.ndarray:
    if not 0 <= seed < 2**63:
        raise InputError(f"A seed must be from 0 to 2^63 - 1, not {seed}.")
    return np.asarray(seed, np.uint64)


class Executable:
    """Call it with a dictionary of inputs to get a dictionary of outputs.

    It always computes with the lowering rules that are registered at the time of the call.
    """

    def __init__(
        self,
        program: Program,
        backend: Backend,
        seed: int = 0,
        functions: Functions | None = None,
        store: PlanStore | None = None,
    ) -> None:
        self.program, self.backend, self.functions = program, backend, functions or Functions()
        self._random_key, self._store = _random_key(seed), store
        self._calls_env_functions = bool(program.env_functions())
        self._plans: dict[InputSignature, StaticPlan | None] = {}
        self._executor: Executor | None = None
        self._registry_version = registry_version()
        # Making the executor refuses a program that cannot run. A stored plan shows that this one can.
        if store is None or not store.has_plans():
            _ = self.executor

    @property
    def executor(self) -> Executor:
        if self._executor is None:
            # This import loads the compiler, which takes longer than replaying a model from a stored plan.
            from reprokit.plan.executor import Executor

            self._executor = Executor(self.program, self.backend, self._random_key, self.functions)
        return self._executor

    def __call__(self, inputs: Mapping[str, Any], seed: int | None = None) -> dict[str, Any]:
        """`seed` replaces the executable's own for this call. No plan depends on it."""
        if self._registry_version != registry_version():
            self._plans, self._executor, self._registry_version = {}, None, registry_version()
        try:
            with ieee_mode():
                return self._run(inputs, self._random_key if seed is None else _random_key(seed))
        except ShapeError as error:
            raise ExecutionError(str(error)) from None
        except RecursionError:
            raise ProgramError("The program's regions or calls are nested too deeply to run.") from None
        except MemoryError as error:
            raise SetupError(f"There is not enough memory to run the program: {error}") from None

    def _run(self, inputs: Mapping[str, Any], random_key: np.ndarray) -> dict[str, Any]:
        arguments = dict(zip(self.program.input_names, bind_inputs(self.program, inputs), strict=True))
        defaulted = [name for name in self.program.defaults if name not in inputs]
        if plan := self._static_plan(arguments, defaulted):
            return plan.run(random_key, arguments)
        return dict(zip(self.program.output_names, self.executor.run(arguments, defaulted, random_key), strict=True))

    def _static_plan(self, arguments: dict[str, Any], defaulted: list[str]) -> StaticPlan | None:
        """From memory, from the store or from the planner, whichever has it first."""
        if self._calls_env_functions or not all(isinstance(x, np.ndarray) for x in arguments.values()):
            return None
        left_out, plans = set(defaulted), self._plans
        signature = tuple(
            (name, as_dtype(x.dtype).name, x.shape) for name, x in arguments.items() if name not in left_out
        )
        if signature in plans:
            return plans.get(signature)
        plan = self._store.load(signature) if self._store else None
        if plan is None and (plan := self.executor.static_plan(arguments, defaulted)) and self._store:
            self._store.save(signature, plan)
        if len(plans) >= _MOST_KEPT_PLANS:
            plans.clear()
        plans[signature] = plan
        return plan
