"""Keeping tensors of strings away from backends: NumPy moves them, on the host.

No number in a loop form is computed from a string, since that takes `Lowering.on_host`. So the backend can run first.
"""

from collections.abc import Sequence

import numpy as np

from reprokit.ir.types import string
from reprokit.loops import Constant, Placeholder, Tensor
from reprokit.loops.evaluator import evaluate
from reprokit.loops.tensors import Step
from reprokit.plan.backend import Backend, Runner


def _numbers_behind(strings: Sequence[Tensor]) -> list[Tensor]:
    """The numeric tensors that decide which strings go where, such as the indices of a gather."""
    seen: dict[Step, None] = {}
    pending: list[Step] = list(strings)
    while pending:
        if (step := pending.pop()) not in seen:
            seen[step] = None
            pending += step.inputs if getattr(step, "dtype", string) is string else ()
    return [step for step in seen if isinstance(step, Tensor) and step.dtype is not string]


def prepare_beside_strings(backend: Backend, inputs: Sequence[Placeholder], outputs: Sequence[Tensor]) -> Runner:
    """As `backend.prepare`, where inputs and outputs may be strings."""
    if all(tensor.dtype is not string for tensor in (*inputs, *outputs)):
        return backend.prepare(inputs, outputs)
    numeric = [position for position, tensor in enumerate(inputs) if tensor.dtype is not string]
    behind = _numbers_behind([tensor for tensor in outputs if tensor.dtype is string])
    wanted = [tensor for tensor in outputs if tensor.dtype is not string]
    wanted = list(dict.fromkeys([*wanted, *(x for x in behind if not isinstance(x, Constant | Placeholder))]))
    runner = backend.prepare([inputs[position] for position in numeric], wanted) if wanted else lambda _: []

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        numbers = runner([arrays[position] for position in numeric])
        return evaluate(outputs, dict(zip([*inputs, *wanted], [*arrays, *numbers], strict=True)))

    return run
