"""Plans on disk, because planning takes far longer than running once."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgpack
import numpy as np

from reprokit.backends import cache
from reprokit.backends.cpu.backend import CpuBackend
from reprokit.backends.cpu.machine_code import MachineCode
from reprokit.backends.cpu.memory import address_of
from reprokit.backends.cpu.runner import CompiledPlan, CpuRunner, DriverCode, Setup
from reprokit.backends.cpu.target import toolchain
from reprokit.diagnostics import Debug, is_logged
from reprokit.ir.program import Program
from reprokit.ir.tensors import plain_array
from reprokit.limits import MEMORY_LIMIT
from reprokit.plan.executable import PlanKey
from reprokit.plan.guarded_plan import GuardedPlan, Launch

_MOST_COPIED_BYTES = 1 << 22


class PlanCache:
    """An entry refers to the program's own tensors by position, and holds only those that planning computed."""

    def __init__(self, program: Program, backend: CpuBackend) -> None:
        self._program, self._backend = program, backend
        self._tensors = [tensor for own in program.with_inner() for tensor in own.columns.table.tensors]

    @cached_property
    def _common_key(self) -> str:
        # The labels of ops are not structure, but the messages of failed checks quote them.
        content = self._program.digest(structural=False)
        settings = f"{self._backend.fusion} {np.__version__} {toolchain()} {' '.join(self._backend.target)}"
        return cache.cache_key(content, settings)

    def _key(self, plan_key: PlanKey | None) -> str | None:
        """Without a plan's key, the key of a marker which says that the program has plans.

        There is no key if the plan depends on a user's code, which no key could cover, or if it is to be logged.
        """
        if not cache.uses_only_our_code(self._program) or is_logged(Debug.PLAN):
            return None
        return cache.cache_key(f"{self._common_key} {MEMORY_LIMIT.bytes} {plan_key}")

    def has_plans(self) -> bool:
        key = self._key(None)
        return key is not None and cache.find(key) is not None

    def load(self, plan_key: PlanKey) -> GuardedPlan | None:
        key = self._key(plan_key)
        if key is None or (entry := cache.find(key)) is None:
            return None
        launches, inputs, outputs = msgpack.unpackb(entry, use_list=False)
        return GuardedPlan([Launch(self._runner(*runner), *rest) for runner, *rest in launches], inputs, outputs)

    def _runner(self, fields: Sequence[Any], stored: Sequence[int | bytes]) -> CpuRunner:
        kernels, setup, code, *layout = fields
        compiled = CompiledPlan(
            [MachineCode(*kernel) for kernel in kernels],
            [Setup(DriverCode(*own), *rest) for own, *rest in setup],
            DriverCode(*code),
            *layout,
        )
        constants = [
            plain_array(self._tensors[item]) if isinstance(item, int) else np.frombuffer(item, np.uint8).copy()
            for item in stored
        ]
        return self._backend.runner(compiled, constants)

    def save(self, plan_key: PlanKey, plan: GuardedPlan) -> None:
        places = {(address_of(x), x.nbytes): place for place, x in enumerate(self._tensors) if x.flags.c_contiguous}
        launches, copied_bytes = [], 0
        for runner, *rest in plan.launches:
            if not isinstance(runner, CpuRunner):
                # NumPy does a part of this plan: it moves the strings.
                return
            found = [(places.get((address_of(x), x.nbytes)), x) for x in runner.constants]
            copied_bytes += sum(x.nbytes for place, x in found if place is None)
            if copied_bytes > _MOST_COPIED_BYTES:
                return
            launches.append(((runner.compiled, [x.tobytes() if place is None else place for place, x in found]), *rest))
        if (key := self._key(plan_key)) and (marker := self._key(None)):
            cache.store(key, msgpack.packb((launches, plan.inputs, plan.outputs)))
            cache.store(marker, b"")
