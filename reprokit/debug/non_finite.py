"""Finding where NaN or infinity first arises in our own run."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from reprokit.debug.examples import name_of
from reprokit.debug.oracle import Oracle, Trial, is_small
from reprokit.ir.graph import Value
from reprokit.ir.types import as_dtype
from reprokit.judging.allowances import tensors_in
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter, Example, Values

_TESTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"NaN": np.isnan, "infinity": lambda x: ~np.isfinite(x)}


def _count(word: str, among: Iterable[Value], values: Values) -> int:
    return _count_in(word, {str(position): values.get(value) for position, value in enumerate(among)})


def _count_in(word: str, named: Mapping[str, Any]) -> int:
    return sum(int(_TESTS[word](x).sum()) for x in tensors_in(named).values() if as_dtype(x.dtype).is_float)


def _first_in(example: Example, oracle: Oracle) -> str:
    values = oracle.observe(example)
    for word in _TESTS:
        for op in surgery.working_ops(example.program.ops):
            count = _count(word, op.results, values)
            if not count or _count(word, surgery.used_by(op), values):
                continue
            if inner := _first_among(oracle.region_examples(Cutter(example.program), op, values), oracle):
                return f"{inner}, inside {name_of(op)}"
            return f"the first {word} arises in {name_of(op)} ({op.kind}), in {count} elements"
    return ""


def _first_among(examples: Iterable[Example], oracle: Oracle) -> str:
    return next(filter(None, (_first_in(example, oracle) for example in examples)), "")


def first_non_finite(trial: Trial, oracle: Oracle) -> str:
    """Names the first op that makes a NaN out of none, or else the first that so makes an infinity.

    Seeing every value of a large model is slow, so that is done only if a NaN or an infinity reaches an output.
    """
    shows = any(outcome and _count_in("infinity", outcome.outputs) for outcome in (trial.expected, trial.outcome))
    return _first_in(trial.example, oracle) if shows or is_small(trial.example) else ""
