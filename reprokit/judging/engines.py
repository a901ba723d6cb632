"""The backends on which the judge runs programs: one that is quickest to a first result, and one that nudges."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from reprokit.backends import own_backend
from reprokit.errors import ExecutionError
from reprokit.judging.nudged_graph import GraphFacts, NudgedGraph
from reprokit.judging.nudges import Controls
from reprokit.loops import Placeholder, Tensor
from reprokit.loops.expressions import BINDERS, postorder
from reprokit.loops.tensors import Computed, Producer, ancestors
from reprokit.plan.backend import Backend, Runner

_MOST_INTERPRETED_WORK = 40_000
"""Elements for each tensor, on average, up to which NumPy has done all its runs before a kernel would compile."""
NO_NUDGES = Controls(0, 0, 0, 0, 0, 0)
NO_LIMIT = 1 << 62


def _is_small(outputs: Sequence[Tensor]) -> bool:
    steps = ancestors(outputs)
    if any(isinstance(step, Producer) for step in steps):
        return False
    computed = [step for step in steps if isinstance(step, Computed)]
    work = 0
    for tensor in computed:
        inner = [node for node in postorder([tensor.body]) if node.op in BINDERS]
        extents = [(node.op, getattr(node.args[0], "extent", 1)) for node in inner]
        # NumPy takes a contraction's terms one at a time, so each costs as much as a thousand elements.
        work += tensor.size + sum((tensor.size + 1000 * (op == "contract")) * extent for op, extent in extents)
    return work <= _MOST_INTERPRETED_WORK * max(len(computed), 1) // 4


class QuickestBackend:
    """`reference` for small graphs and `cpu` for the others. They give the same bits."""

    name = "quickest"

    def __init__(self, cpu: Backend | None = None) -> None:
        self._cpu = cpu or own_backend("cpu")

    def prepare(self, inputs: Sequence[Placeholder], outputs: Sequence[Tensor]) -> Runner:
        return (own_backend("reference") if _is_small(outputs) else self._cpu).prepare(inputs, outputs)


class NudgingBackend:
    """Runs each plan with the nudges that `controls` says. Setting them anew needs no new plan."""

    name = "nudging"
    needs_every_step = True

    def __init__(self) -> None:
        self._inner, self.facts = QuickestBackend(), GraphFacts()
        self.controls, self.most_rounds = NO_NUDGES, NO_LIMIT
        self.calls, self.most_calls = 0, NO_LIMIT
        """Of plans. A loop whose shapes change is not part of a plan, but calls one in each round."""

    def prepare(self, inputs: Sequence[Placeholder], outputs: Sequence[Tensor]) -> Runner:
        graph = NudgedGraph(self.facts)
        runner = self._inner.prepare([*inputs, *graph.inputs], graph.rewrite(outputs))

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            self.calls += 1
            if self.calls > self.most_calls:
                raise ExecutionError("A loop does not end once its values are nudged.")
            seed = (self.controls.seed + self.calls * 0x7F4A7C15) & 0xFFFFFFFF
            settings = zip((seed, *self.controls[1:], self.most_rounds), graph.inputs, strict=True)
            return runner([*arrays, *(np.asarray(value, scalar.dtype.numpy) for value, scalar in settings)])

        return run
