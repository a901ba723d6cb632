"""The faults that `locate` has found, as places for a reduction to start from."""

import math
from typing import NamedTuple

from reprokit.bundles.policy import Policy
from reprokit.debug.blame import OVERFLOW, UNDEFINED, Blame
from reprokit.debug.diagnosis import Diagnosis
from reprokit.debug.oracle import Oracle, Trial, is_ok
from reprokit.judging.differences import Difference
from reprokit.judging.judge import Judge
from reprokit.judging.statuses import DIFFERS


class Fault(NamedTuple):
    """An op that fails alone, or ops that fail only together."""

    blames: list[Blame]
    witness: Trial
    """Those ops cut out of the program, still failing."""

    @property
    def positions(self) -> frozenset[int]:
        return frozenset(blame.position for blame in self.blames)


def worst_snr_db(trial: Trial) -> float:
    """Of its worst output. Where errors have no size, as with NaN, each wrong element counts as all noise."""

    def snr_db(own: Difference) -> float:
        if own.snr_db is not None:
            return own.snr_db
        return 10 * math.log10(own.size / own.count) if own.count else -math.inf

    differences = trial.finding.differences if trial.finding else []
    return min(map(snr_db, differences), default=-math.inf)


def is_only_rounding(trial: Trial, oracle: Oracle) -> bool:
    """Whether a trial fails only because the user has set a tolerance that is tighter than its rounding noise."""
    expected, outcome, (program, inputs) = trial.expected, trial.outcome, trial.example
    if oracle.policy == Policy() or expected is None or not is_ok(outcome) or outcome.is_exact:
        return False
    judge = Judge(program, Policy(), oracle.seed, oracle.functions)
    return not judge.compare(outcome.outputs, expected.outputs, inputs).differences


def faults_in(diagnosis: Diagnosis, oracle: Oracle) -> list[Fault]:
    """The fewest ops come first, then the largest error. Last come those that a correct runtime could differ in."""
    faults: dict[int, Fault] = {}
    for blame in diagnosis.ops:
        if witness := diagnosis.witnesses.get(blame.position):
            faults.setdefault(id(witness), Fault([], witness)).blames.append(blame)

    def harmlessness(fault: Fault) -> tuple[float, ...]:
        verdict = fault.blames[0].verdict
        excuses = is_only_rounding(fault.witness, oracle), verdict == UNDEFINED, verdict == OVERFLOW
        return *excuses, len(fault.blames), worst_snr_db(fault.witness)

    return sorted(faults.values(), key=harmlessness)


def fault_behind(diagnosis: Diagnosis, oracle: Oracle) -> Fault | None:
    """The first fault that has the symptom of the whole program.

    An op's wrong values can show as a wrong shape in a later op, so any two differences count as one symptom.
    """
    is_difference = not diagnosis.failure or diagnosis.failure.startswith(DIFFERS)
    for fault in faults_in(diagnosis, oracle):
        finding = fault.witness.finding
        if finding and (finding.status == DIFFERS if is_difference else finding.signature == diagnosis.failure):
            return fault
    return None
