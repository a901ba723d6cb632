"""The verdict on an op that takes part in a failing trial."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from reprokit.debug.examples import POSITION, name_of
from reprokit.debug.float64_runs import distances_from_float64, float64_outputs
from reprokit.debug.oracle import Oracle, Trial, is_ok
from reprokit.ir.graph import Op
from reprokit.ir.types import as_dtype
from reprokit.judging.judge import PRECISION_NAMES
from reprokit.judging.statuses import DIFFERS
from reprokit.ops.undefined import find_undefined
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter

WRONG, UNDEFINED, OVERFLOW = "wrong", "undefined", "overflow"


@dataclass
class Blame:
    name: str
    """The op's label, or else the name of its first result."""
    op: str
    verdict: str
    """`wrong`, `undefined`, `overflow`, `error`, `crash` or `timeout`."""
    message: str
    position: int
    """In a walk of the program that takes each op before those inside it."""
    closer: str | None = None
    """To the float64 result: `reprokit`, `runtime` or `neither`."""
    inside: list[str] = field(default_factory=list)
    together_with: list[str] = field(default_factory=list)
    """The ops without which this one does not fail."""
    cause: str = ""
    """What it may share with other ops, such as `computes in bfloat16`."""


def blame_on(op: Op, verdict: str, message: str, cause: str = "") -> Blame:
    return Blame(name_of(op), op.kind, verdict, message, op.notes[POSITION], cause=cause)


def _undefined_cause(trial: Trial, oracle: Oracle) -> str:
    """For a trial of one op: why the result is undefined, unless it also differs in elements that are defined."""
    program, values = trial.example.program, oracle.observe(trial.example)
    (op,) = surgery.working_ops(program.ops)
    if not all(result in values for result in op.results):
        # A result that nothing reads has not been observed.
        outcome = oracle.ours([surgery.assemble(program, [op], op.results, values)])[0]
        values = values | dict(zip(op.results, outcome.outputs.values() if is_ok(outcome) else (), strict=False))
    operands = [None if operand is None else values.get(operand) for operand in op.operands]
    results = [values.get(result) for result in op.results]
    found = find_undefined(program, op, operands, results) if results and results[0] is not None else None
    if found is None or trial.expected is None or not is_ok(trial.outcome):
        return found.message if found else ""
    masks, excused = dict(zip(op.results, found.masks, strict=True)), dict(trial.outcome.outputs)
    for name, result in zip(program.output_names, program.body.results, strict=True):
        ours, theirs = trial.expected.outputs[name], excused[name]
        is_alike = all(isinstance(x, np.ndarray) for x in (ours, theirs)) and ours.dtype == theirs.dtype
        if is_alike and ours.shape == theirs.shape:
            excused[name] = np.where(masks[result], ours, theirs)
        elif masks[result].all():
            excused[name] = ours
    rest = oracle.judged(trial.example, trial.expected, replace(trial.outcome, outputs=excused))
    return "" if rest.finding else found.message


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and as_dtype(value.dtype).is_float


def find_overflow(trial: Trial, oracle: Oracle) -> Blame | None:
    """The first op whose result is too large for its type. A runtime that keeps more precision goes on from there."""
    if trial.finding is None or trial.finding.status != DIFFERS or trial.outcome.is_exact:
        return None
    cutter, values = Cutter(trial.example.program), oracle.observe(trial.example)
    for op in surgery.working_ops(cutter.program.ops):
        operands = [values.get(operand) for operand in surgery.used_by(op)]
        result: Any = values.get(op.results[0]) if op.results else None
        if not _is_float(result) or not np.isinf(result).any() or op.regions:
            continue
        if all(np.isfinite(x).all() for x in operands if _is_float(x)) and (single := cutter.subset([op], values)):
            wide = float64_outputs(single, oracle).get(single.program.output_names[0])
            # A cast names its type, so it has no float64 form. Its operand is its exact result.
            exact = operands[0] if wide is None and operands and _is_float(operands[0]) else wide
            if (
                exact is not None
                and exact.shape == result.shape
                and (lost := np.isinf(result) & np.isfinite(exact)).any()
            ):
                cause = f"{result.dtype.name} overflow"
                fact = f"{np.count_nonzero(lost)} elements reach up to {np.abs(exact[lost]).max():.3g}"
                message = f"{cause}: {fact}, which {result.dtype.name} cannot hold, so a runtime that computes more precisely differs"
                return blame_on(op, OVERFLOW, message, cause)
    return None


def verdict_on(op: Op, trial: Trial, oracle: Oracle, is_alone: bool) -> Blame:
    finding = trial.finding
    assert finding is not None
    is_different = finding.status == DIFFERS
    message = finding.differences[0].message if finding.differences else finding.message
    blame = blame_on(op, WRONG if is_different else finding.status, message, "" if is_different else finding.signature)
    if trial.expected is None or trial.outcome.is_exact:
        return blame
    if is_alone and (cause := _undefined_cause(trial, oracle)):
        verdict = UNDEFINED if is_different else blame.verdict
        return replace(blame, verdict=verdict, message=f"{cause}; {message}", cause=cause)
    if finding.precision:
        cause = f"computed in {PRECISION_NAMES[finding.precision]}"
        blame = replace(blame, cause=cause, message=f"{cause}, which --precision {finding.precision} allows; {message}")
    if distances := distances_from_float64(trial, oracle):
        detail = f"Against float64, the runtime is off by {distances.theirs:.3g} and reprokit by {distances.ours:.3g}"
        blame = replace(blame, closer=distances.closer, message=f"{blame.message}. {detail}")
    return blame
