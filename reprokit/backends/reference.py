"""The `reference` backend: NumPy on the loop form, with no plan and no compiler."""

from collections.abc import Sequence

import numpy as np

from reprokit.float_mode import ieee_mode
from reprokit.loops import Expr, Placeholder, Tensor
from reprokit.loops.evaluator import evaluate
from reprokit.plan.backend import Runner


class ReferenceBackend:
    name = "reference"

    def prepare(self, inputs: Sequence[Placeholder], outputs: Sequence[Tensor]) -> Runner:
        expanded: dict[Expr, Expr] = {}

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            with ieee_mode():
                return evaluate(outputs, dict(zip(inputs, arrays, strict=True)), expanded=expanded)

        return run
