"""The faults that `locate` has found, as places for a reduction to start from."""

from typing import NamedTuple

from reprokit.bundles.policy import Policy
from reprokit.debug.blame import OVERFLOW, UNDEFINED, Blame
from reprokit.debug.diagnosis import Diagnosis
from reprokit.debug.oracle import Oracle, Trial, is_ok
from reprokit.judging.judge import Judge


class Fault(NamedTuple):
    """An op that fails alone, or ops that fail only together."""

    blames: list[Blame]
    witness: Trial
    """Those ops cut out of the program, still failing."""

    @property
    def positions(self) -> frozenset[int]:
        return frozenset(blame.position for blame in self.blames)


def is_only_rounding(trial: Trial, oracle: Oracle) -> bool:
    """Whether a trial fails only because the user has set a tolerance that is tighter than its rounding noise."""
    expected, outcome, (program, inputs) = trial.expected, trial.outcome, trial.example
    if oracle.policy == Policy() or expected is None or not is_ok(outcome) or outcome.is_exact:
        return False
    judge = Judge(program, Policy(), oracle.seed, oracle.functions)
    return not judge.compare(outcome.outputs, expected.outputs, inputs).differences


def faults_in(diagnosis: Diagnosis, oracle: Oracle) -> list[Fault]:
    """Plainly wrong ops come first, and last those that a correct runtime could also differ in."""
    faults: dict[int, Fault] = {}
    for blame in diagnosis.ops:
        if witness := diagnosis.witnesses.get(blame.position):
            faults.setdefault(id(witness), Fault([], witness)).blames.append(blame)

    def harmlessness(fault: Fault) -> tuple[bool, ...]:
        verdict, finding = fault.blames[0].verdict, fault.witness.finding
        is_imprecise = bool(finding and finding.precision)
        return is_only_rounding(fault.witness, oracle), verdict == UNDEFINED, verdict == OVERFLOW, is_imprecise

    return sorted(faults.values(), key=harmlessness)
