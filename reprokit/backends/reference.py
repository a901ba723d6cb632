"""The `reference` backend: NumPy on the loop form, with no plan and no compiler."""

from collections.abc import Sequence

from reprokit.loops import Placeholder, Tensor
from reprokit.loops.evaluator import evaluate
from reprokit.plan.executor import Runner


class ReferenceBackend:
    name = "reference"

    def prepare(self, inputs: Sequence[Placeholder], outputs: Sequence[Tensor]) -> Runner:
        return lambda arrays: evaluate(outputs, dict(zip(inputs, arrays, strict=True)))
