"""The `cpu` backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from reprokit.backends.cpu.runner import CompiledPlan, CpuRunner, PackedConstant
from reprokit.backends.cpu.target import Target, current_target
from reprokit.processors import available_threads

if TYPE_CHECKING:
    from reprokit.loops import Placeholder, Tensor


class CpuBackend:
    name = "cpu"

    def __init__(
        self, threads: int | None = None, fusion: bool = True, target: Target | None = None, reuses_outputs: bool = True
    ) -> None:
        """With `reuses_outputs`, each plan keeps the memory of its outputs, which adds up where plans are many."""
        self._reuses_outputs = reuses_outputs
        self.threads, self.fusion, self.target = threads or available_threads(), fusion, target or current_target()
        self._packed: WeakValueDictionary[Any, PackedConstant] = WeakValueDictionary()
        """Plans for different input shapes share their packed weights through this."""

    def prepare(self, inputs: Sequence[Placeholder], outputs: Sequence[Tensor]) -> CpuRunner:
        # These imports load the planner and the renderers, which a run from a stored plan does not need.
        from reprokit.backends.cpu.plan_compiler import compile_plan
        from reprokit.plan.kernels import Options
        from reprokit.plan.planner import make_plan

        options = Options(
            fusion=self.fusion, staging=True, panel_width=self.target.panel_width, stack_bytes=1 << 16, has_vectors=True
        )
        return self.runner(*compile_plan(make_plan(inputs, outputs, options), self.target))

    def runner(self, compiled: CompiledPlan, constants: list[np.ndarray]) -> CpuRunner:
        return CpuRunner(compiled, constants, self.threads, self._packed, self._reuses_outputs)
