"""Finding where NaN or infinity first arises in our own run."""

from collections.abc import Callable, Iterable

import numpy as np

from reprokit.debug.examples import name_of
from reprokit.debug.oracle import Oracle
from reprokit.debug.tensors import is_float_tensor
from reprokit.ir.graph import Value
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter, Example, Values

_TESTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"NaN": np.isnan, "infinity": lambda x: ~np.isfinite(x)}


def _count(word: str, among: Iterable[Value], values: Values) -> int:
    floats = (values[value] for value in among if is_float_tensor(values.get(value)))
    return sum(int(_TESTS[word](x.astype(np.float64)).sum()) for x in floats)


def _first_in(example: Example, oracle: Oracle) -> str:
    values = oracle.observe(example)
    for word in _TESTS:
        for op in surgery.working_ops(example.program.ops):
            count = _count(word, op.results, values)
            if not count or _count(word, surgery.used_by(op), values):
                continue
            if inner := first_non_finite(oracle.region_examples(Cutter(example.program), op, values), oracle):
                return f"{inner}, inside {name_of(op)}"
            return f"the first {word} arises in {name_of(op)} ({op.kind}), in {count} elements"
    return ""


def first_non_finite(examples: Iterable[Example], oracle: Oracle) -> str:
    """Names the first op that makes a NaN out of none, or else the first that so makes an infinity."""
    return next(filter(None, (_first_in(example, oracle) for example in examples)), "")
