"""Planning for the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from reprokit.backends.cpu.runner import CpuRunner, Linked, Prepared
from reprokit.backends.cpu.target import Target, current_target
from reprokit.backends.cpu.threads import available_threads

if TYPE_CHECKING:
    from reprokit.loops import Placeholder, Tensor


class CpuBackend:
    name = "cpu"

    def __init__(self, threads: int | None = None, fusion: bool = True, target: Target | None = None) -> None:
        self.threads, self.fusion, self.target = threads or available_threads(), fusion, target or current_target()
        self._prepared: WeakValueDictionary[Any, Prepared] = WeakValueDictionary()
        """So that plans for different input shapes share their packed weights."""

    def prepare(self, inputs: Sequence[Placeholder], outputs: Sequence[Tensor]) -> CpuRunner:
        # A run whose plan is cached needs neither the planner nor the renderers.
        from reprokit.backends.cpu.linking import link
        from reprokit.plan.kernels import Options
        from reprokit.plan.planner import make_plan

        options = Options(fusion=self.fusion, staging=True, panel_width=self.target.panel_width)
        return self.runner(*link(make_plan(inputs, outputs, options), self.target))

    def runner(self, linked: Linked, constants: list[np.ndarray]) -> CpuRunner:
        return CpuRunner(linked, constants, self.threads, self._prepared)
