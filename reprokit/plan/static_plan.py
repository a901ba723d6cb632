"""A program that comes to one runner. Running it needs neither its ops nor the planner."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
"""From the random key and the inputs to new arrays. No result depends on the float mode that its caller has set."""


class Status(NamedTuple):
    """The outcome of a plan's checks."""

    position: int
    passing: int
    messages: Sequence[Any]


class StaticPlan(NamedTuple):
    runner: Runner
    inputs: Sequence[str]
    """Those that the runner takes. The defaults of the others are part of the plan."""
    outputs: Mapping[str, int]
    """Positions among the runner's results."""
    status: Status | None

    def with_key(self, random_key: np.ndarray) -> Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]:
        runner, names, outputs, status = self.runner, self.inputs, tuple(self.outputs.items()), self.status

        def run(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            # Before Python 3.12, a comprehension costs as much as a small kernel.
            arrays, named = [random_key], {}
            for name in names:
                arrays.append(inputs[name])
            results = runner(arrays)
            if status and results[status.position] != status.passing:
                from reprokit.ops.lowering import Checks

                Checks(status.messages).raise_failure(results[status.position])
            for name, position in outputs:
                named[name] = results[position]
            return named

        return run
