"""Cutting a program down while its error stays large, which needs no noise measured for each candidate."""

import math
from collections.abc import Sequence

from reprokit.debug.oracle import Oracle, Trial, is_ok
from reprokit.debug.shrinking import Shrinker
from reprokit.debug.suspects import worst_snr_db
from reprokit.judging.comparison import compare_within
from reprokit.judging.judge import Finding
from reprokit.judging.outputs import scaled
from reprokit.judging.statuses import DIFFERS
from reprokit.rewriting.surgery import Example

_MARGIN_DB = 10


def roughly_cut(trial: Trial, oracle: Oracle, deadline: float) -> Trial:
    """A part with an error about as large as the whole's. The judge has the last word on it: else it is the whole."""
    limit = worst_snr_db(trial) + _MARGIN_DB
    if not math.isfinite(limit) or trial.outcome.is_exact:
        return trial

    def roughly_judged(candidate: Trial | None) -> Trial | None:
        if candidate is None or candidate.expected is None or not is_ok(candidate.outcome):
            return None
        differences = compare_within(candidate.outcome.outputs, candidate.expected.outputs, scaled(oracle.policy))
        candidate = candidate._replace(finding=Finding(DIFFERS, "", differences))
        return candidate if differences and worst_snr_db(candidate) <= limit else None

    def test(examples: Sequence[Example]) -> list[Trial | None]:
        return list(map(roughly_judged, oracle.unjudged_trials(examples)))

    least = Shrinker(oracle, trial, test, deadline).shrink_ops()
    judged = trial if least is trial else oracle.judged(least.example, least.expected, least.outcome)
    return judged if judged.finding else trial
