"""The results in an example that their source leaves undefined, on which two correct runtimes may differ."""

from dataclasses import replace

import numpy as np

from reprokit.debug.examples import POSITION
from reprokit.debug.observed import ObservedValues
from reprokit.debug.oracle import Oracle, Trial, failure_kind, is_ok
from reprokit.debug.shrinking import Tester
from reprokit.debug.special_values import with_plainer_data
from reprokit.ir.graph import Op
from reprokit.ops.undefined import UndefinedElements, find_undefined
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example


def _undefined_ops(example: Example, oracle: Oracle) -> list[tuple[Op, UndefinedElements]]:
    values, found = ObservedValues(oracle, example), []
    for op in surgery.working_ops(example.program.walk()):
        is_known = all(x in values for x in op.operands if x) and any(x in values for x in op.results)
        if is_known and not op.regions:
            operands = [None if x is None else values[x] for x in op.operands]
            results = [values.get(x) for x in op.results]
            if any(result is None for result in results):
                # A result that nothing reads has not been observed.
                (outcome,) = oracle.ours([surgery.assemble(example.program, [op], op.results, values)])
                results = list(outcome.outputs.values()) if is_ok(outcome) else []
            if results and (elements := find_undefined(example.program, op, operands, results)):
                found.append((op, elements))
    return found


def undefined_results(example: Example, oracle: Oracle) -> set[tuple[int, str]]:
    """The position of each op that has an undefined result, with a message that gives the cause."""
    return {(op.notes.get(POSITION, -1), elements.message) for op, elements in _undefined_ops(example, oracle)}


def undefined_cause(trial: Trial, oracle: Oracle) -> str:
    """The message of an undefined result that may account for the whole failure, or nothing."""
    if trial.outcome.is_exact:
        return ""  # Our own backends specify every result.
    found, program = _undefined_ops(trial.example, oracle), trial.example.program
    if not found:
        return ""
    masks = {result: mask for op, elements in found for result, mask in zip(op.results, elements.masks, strict=True)}
    is_passed_on = any(x in masks for op in program.walk() for x in op.operands) or not (
        masks.keys() & set(program.body.results)
    )
    if is_passed_on or trial.expected is None or not is_ok(trial.outcome):
        return found[0][1].message
    excused = dict(trial.outcome.outputs)
    for name, result in zip(program.output_names, program.body.results, strict=True):
        ours, theirs = trial.expected.outputs.get(name), excused.get(name)
        if result in masks and isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
            is_alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if is_alike or masks[result].all():
                excused[name] = np.where(masks[result], ours, theirs) if is_alike else ours
    rest = oracle.judged(trial.example, trial.expected, replace(trial.outcome, outputs=excused))
    return "" if rest.finding else found[0][1].message


def without_undefined(trial: Trial, oracle: Oracle, test: Tester) -> Trial:
    """An op can be wrong and also be given undefined operands. If it still fails without those, that is the fault."""
    undefined = undefined_results(trial.example, oracle)
    for candidate in with_plainer_data(trial.example) if undefined else ():
        if is_ok(oracle.expectations([candidate])[0]) and undefined_results(candidate, oracle) < undefined:
            (plainer,) = test([candidate])
            if plainer is not None and failure_kind(plainer.finding) == failure_kind(trial.finding):
                return without_undefined(plainer, oracle, test)
    return trial
