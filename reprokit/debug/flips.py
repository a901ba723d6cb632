"""Telling flips from faults.

A *step* is an op whose result jumps, as Floor's or a quantizer's does. Where an operand lies next to a jump, an allowed
difference *flips* the result, and all that follows then differs too. A quantized model flips in every layer, so cutting
it down would find one flip after another. A few runs that treat every step at once settle them all.
"""

from typing import Any, NamedTuple

import numpy as np

from reprokit.debug.fixed_tolerance import DEFAULT_TOLERANCES, compare_values
from reprokit.debug.oracle import Oracle, Trial, is_ok
from reprokit.debug.tensors import is_float_tensor
from reprokit.ir.graph import Op, Value
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter

# Each is monotonic, so its results for the two ends of the tolerance bound those for all between.
_STEPS = {
    *(f"onnx.{name}" for name in ("Floor", "Ceil", "Round", "Sign", "QuantizeLinear", "DynamicQuantizeLinear")),
    *(f"onnx.{name}" for name in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")),
    *(f"core.{name}" for name in ("floor", "ceil", "rint", "trunc", "sign", "less", "less_equal")),
    *(f"pd_op.{name}" for name in ("floor", "ceil", "round", "sign")),
    *(f"pd_op.{name}" for name in ("less_than", "less_equal", "greater_than", "greater_equal")),
}
_CASTS = {"onnx.Cast", "core.cast", "pd_op.cast"}


class Flip(NamedTuple):
    op: Op
    message: str


class _Step(NamedTuple):
    op: Op
    operands: list[Value]
    """The floats that earlier ops compute from the inputs."""


class _Steps:
    """Those at the top level of a failing trial."""

    def __init__(self, trial: Trial, oracle: Oracle) -> None:
        self._trial, self._oracle = trial, oracle
        self._cutter, self._values = Cutter(trial.example.program), oracle.observe(trial.example)
        computed = surgery.made_by(trial.example.program.ops) - self._cutter.constants
        self._steps = []
        for op in filter(self._is_step, trial.example.program.ops):
            floats = [x for x in surgery.used_by(op) if self._values[x].dtype.name in DEFAULT_TOLERANCES]
            if operands := [x for x in floats if x in computed]:
                self._steps.append(_Step(op, operands))
        self._operands = list(dict.fromkeys(x for step in self._steps for x in step.operands))

    def _is_step(self, op: Op) -> bool:
        is_step = op.kind in _STEPS or (op.kind in _CASTS and not is_float_tensor(self._values.get(op.results[0])))
        return is_step and all(x in self._values for x in (*surgery.used_by(op), *self._cutter.results_of(op)))

    def explain(self) -> list[Flip] | Trial:
        if not self._steps:
            return self._trial
        program = self._cutter.program
        # With our operands for every step nothing can flip, and a step can still be fused with the ops after it.
        before = self._oracle.trial(surgery.severed(program, self._operands, self._values))
        if before is None or before.finding is not None:
            return before or self._trial
        # With our results no flip can spread, and a step can still be fused with the ops before it.
        makers = {result: step for step in self._steps for result in self._cutter.results_of(step.op)}
        after = self._oracle.trial(surgery.severed(program, list(makers), self._values))
        if after is None or not is_ok(after.outcome):
            return self._trial
        return (self._flips_in(after, makers) if after.finding else self._first_flip()) or self._trial

    def _results_for(self, step: _Step, operands: dict[Value, np.ndarray]) -> dict[Value, Any]:
        """Ours, with these operands in the place of its own. Nothing if that run fails."""
        given = {x: self._values[x] for x in surgery.used_by(step.op)} | operands
        single = self._cutter.subset([step.op], given)
        outcome: Any = single and self._oracle.ours([single])[0]
        outputs = outcome.outputs.values() if is_ok(outcome) else ()
        return dict(zip(self._cutter.results_of(step.op), outputs, strict=False))

    def _is_within_reach(self, step: _Step, result: Value, theirs: np.ndarray) -> bool:
        """Whether each element is one that the step gives for some operand within the tolerance of ours."""
        operand, ours = self._values[step.operands[0]], self._values[result]
        tolerance = self._oracle.policy.default.over(DEFAULT_TOLERANCES[operand.dtype.name])
        with np.errstate(all="ignore"):
            wide = operand.astype(np.float64)
            allowed = (tolerance.atol or 0) + (tolerance.rtol or 0) * np.nan_to_num(abs(wide))
            ends = [np.asarray(end).astype(operand.dtype) for end in (wide - allowed, wide + allowed)]
        reached = [self._results_for(step, {step.operands[0]: end}).get(result, ours) for end in ends]
        bounds, got = np.stack([ours, *reached]).astype(np.float64), theirs.astype(np.float64)
        is_between = (bounds.min(axis=0) <= got) & (got <= bounds.max(axis=0))
        return bool((is_between | (np.isnan(got) & np.isnan(bounds[0]))).all())

    def _flips_in(self, after: Trial, makers: dict[Value, _Step]) -> list[Flip] | Trial | None:
        """If an output differs for another reason, a trial of just that output."""
        assert after.finding is not None
        program, flips = after.example.program, []
        step_results = dict(zip(program.output_names, makers, strict=False))
        for difference in after.finding.differences:
            name = difference.output
            result = step_results.get(name) if difference.kind == "values" else None
            if result is None or not self._is_within_reach(makers[result], result, after.outcome.outputs[name]):
                outputs = dict(zip(program.output_names, program.body.results, strict=True))
                narrowed = surgery.with_outputs(after.example, [outputs[name]]) if name in outputs else None
                return self._oracle.failing(narrowed)
            flips.append(Flip(makers[result].op, difference.message))
        return flips

    def _first_flip(self) -> list[Flip]:
        """Flips can be so rare that the severed program has none. This looks in the whole one."""
        example = self._trial.example
        exposed = self._oracle.failing(surgery.with_outputs(example, [*self._operands, *example.program.body.results]))
        if exposed is None or exposed.finding is None or not is_ok(exposed.outcome):
            return []
        names = dict(zip(self._operands, exposed.example.program.output_names, strict=False))
        differing = {difference.output for difference in exposed.finding.differences}
        for step in self._steps:
            if any(names[x] in differing for x in step.operands):
                break
            theirs = {x: exposed.outcome.outputs[names[x]] for x in step.operands}
            for result, flipped in self._results_for(step, theirs).items():
                if differences := compare_values("", flipped, self._values[result], [self._oracle.policy.default]):
                    return [Flip(step.op, differences[0].message)]
        return []


def flips_or_fault(trial: Trial, oracle: Oracle) -> list[Flip] | Trial:
    """The flips that account for a failure, or else a trial that fails for another reason: at worst the same one."""
    may_flip = trial.finding is not None and trial.finding.differences and not trial.outcome.is_exact
    return _Steps(trial, oracle).explain() if may_flip else trial
