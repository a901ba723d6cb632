"""The plan of a program whose shapes all follow from those of its inputs. Running it needs no ops and no planner."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reprokit.plan.backend import Runner


class Status(NamedTuple):
    """How to read the outcome of a plan's run-time checks, such as those on indices."""

    position: int
    """Among the runner's results."""
    passing: int
    messages: Sequence[Any]


class StaticPlan(NamedTuple):
    runner: Runner
    """Takes the random key, and then the arrays for `inputs`."""
    inputs: Sequence[str]
    """The program's other inputs took their defaults, which are constants of the plan."""
    outputs: Mapping[str, int]
    """Positions among the runner's results."""
    status: Status | None

    def run(self, random_key: np.ndarray, arguments: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = self.runner([random_key, *(arguments[name] for name in self.inputs)])
        if self.status and results[self.status.position] != self.status.passing:
            # This import loads the compiler, which a cached plan that passes its checks does not need.
            from reprokit.ops.lowering import Checks

            Checks(self.status.messages).raise_failure(results[self.status.position])
        return {name: results[position] for name, position in self.outputs.items()}
