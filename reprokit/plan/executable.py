"""A program bound to a backend. It runs a kept plan where one fits the inputs, and the executor otherwise."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from reprokit.errors import ExecutionError, InputError, ProgramError, SetupError
from reprokit.float_mode import ieee_mode
from reprokit.ir.digests import Digest
from reprokit.ir.program import Program
from reprokit.ir.registry import registry_version
from reprokit.ir.tensors import plain_array, tensor_digest
from reprokit.ir.types import ShapeError, as_dtype
from reprokit.plan.backend import Backend
from reprokit.plan.feeds import bind_inputs
from reprokit.plan.functions import Functions
from reprokit.plan.guarded_plan import GuardedPlan, Recorder

if TYPE_CHECKING:
    from reprokit.plan.executor import Executor

InputSignature = tuple[tuple[str, str, tuple[int, ...]], ...]
"""The name, dtype and shape of each input that is given, in the program's order."""
PlanKey = tuple[InputSignature, str]
"""A plan with guards is kept under a digest of the inputs that it was recorded on. For any other, that is empty."""
_MOST_KEPT_PLANS = 512


class PlanStore(Protocol):
    """Keeps one program's plans beyond the process."""

    def has_plans(self) -> bool: ...

    def load(self, key: PlanKey) -> GuardedPlan | None: ...

    def save(self, key: PlanKey, plan: GuardedPlan) -> None: ...


class _Latest(NamedTuple):
    """The plan that last served inputs of one layout. Inputs of that layout are known to fit the program."""

    plan: GuardedPlan
    narrow: Sequence[str]
    """The inputs with spare bits, which must be cleared in each call."""


class _PlanKeys:
    def __init__(self, inputs: Mapping[str, np.ndarray], random_key: np.ndarray) -> None:
        self._arrays = [random_key, *inputs.values()]
        self.general: PlanKey = tuple((name, as_dtype(x.dtype).name, x.shape) for name, x in inputs.items()), ""

    @cached_property
    def particular(self) -> PlanKey:
        return self.general[0], Digest("inputs").raw(b"".join(map(tensor_digest, self._arrays))).finish().hex()


def _layout(inputs: Any) -> Hashable:
    """The names, dtypes and shapes, if all inputs are arrays that a kernel can read where they lie."""
    if type(inputs) is not dict:
        return None
    layout = []
    for name, array in inputs.items():
        if type(array) is not np.ndarray or not ((flags := array.flags).c_contiguous and flags.aligned):
            return None
        layout.append((name, array.dtype, array.shape))
    return tuple(layout)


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
        self._plans: dict[PlanKey, GuardedPlan] = {}
        self._latest: dict[Hashable, _Latest] = {}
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
            self._plans, self._latest, self._executor, self._registry_version = {}, {}, None, registry_version()
        random_key, layout = self._random_key if seed is None else _random_key(seed), _layout(inputs)
        plan, narrow = self._latest.get(layout, (None, ()))
        try:
            if narrow:
                inputs = {**inputs, **{name: plain_array(inputs[name]) for name in narrow}}
            if plan and (outputs := plan.run(random_key, inputs)) is not None:
                return outputs
            with ieee_mode():
                return self._run(inputs, random_key, layout, plan)
        except ShapeError as error:
            raise ExecutionError(str(error)) from None
        except RecursionError:
            raise ProgramError("The program's regions or calls are nested too deeply to run.") from None
        except MemoryError as error:
            raise SetupError(f"There is not enough memory to run the program: {error}") from None

    def _run(
        self, inputs: Mapping[str, Any], random_key: np.ndarray, layout: Hashable, tried: GuardedPlan | None
    ) -> dict[str, Any]:
        arguments = dict(zip(self.program.input_names, bind_inputs(self.program, inputs), strict=True))
        defaulted = {name for name in self.program.defaults if name not in inputs}
        if self._calls_env_functions or not all(isinstance(x, np.ndarray) for x in arguments.values()):
            return self._execute(arguments, defaulted, random_key, Recorder())
        # A recorder tells arrays apart by identity, and the caller may give one array for two inputs.
        given = {name: array.view() for name, array in arguments.items() if name not in defaulted}
        keys = _PlanKeys(given, random_key)
        plan = self._find(keys.general) or self._find(keys.particular)
        if plan is None or plan is tried or (outputs := plan.run(random_key, given)) is None:
            # A backend that changes the arithmetic from call to call would seldom meet the same values again.
            takes_guards = not getattr(self.backend, "needs_every_step", False)
            recorder = Recorder([random_key, *given.values()], takes_guards)
            outputs = self._execute(arguments | given, defaulted, random_key, recorder)
            if (plan := recorder.plan(list(given), outputs)) is None:
                return outputs
            key = keys.particular if plan.has_guards else keys.general
            self._plans[key] = plan
            if self._store:
                self._store.save(key, plan)
        if len(self._plans) > _MOST_KEPT_PLANS:
            self._plans, self._latest = {}, {}
        elif layout is not None and all(inputs.get(name) is arguments[name] for name in given):
            self._latest[layout] = _Latest(plan, [name for name, x in given.items() if as_dtype(x.dtype).bits < 8])
        return outputs

    def _execute(
        self, arguments: Mapping[str, Any], defaulted: Collection[str], random_key: np.ndarray, recorder: Recorder
    ) -> dict[str, Any]:
        results = self.executor.run(arguments, defaulted, random_key, recorder)
        return dict(zip(self.program.output_names, results, strict=True))

    def _find(self, key: PlanKey) -> GuardedPlan | None:
        if key not in self._plans and self._store and (plan := self._store.load(key)):
            self._plans[key] = plan
        return self._plans.get(key)
