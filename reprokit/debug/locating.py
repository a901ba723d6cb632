"""Naming the ops at fault in a bundle, and saying what could not be checked."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from reprokit.bundles.bundle import GIVEN, Bundle, Feed
from reprokit.debug.blame import WRONG, blame_on
from reprokit.debug.diagnosis import Diagnosis, Group
from reprokit.debug.examples import POSITION, examples_of, name_of
from reprokit.debug.failures import reason_untried, stored_failure
from reprokit.debug.non_finite import first_non_finite
from reprokit.debug.oracle import Oracle, Trial, is_ok, is_small
from reprokit.debug.searching import Search
from reprokit.debug.switches import changes_by_switches
from reprokit.errors import ReprokitError, UnsupportedError
from reprokit.ir.graph import Op
from reprokit.judging.comparison import compare_within, differing_tensors
from reprokit.judging.differences import Difference
from reprokit.judging.op_checks import Inspection, plainly_right, policy_for_ops
from reprokit.judging.outputs import output_of, scaled
from reprokit.judging.signatures import failure_signature
from reprokit.judging.statuses import DIFFERS
from reprokit.plan.support import obstacles
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example
from reprokit.runtimes.outcome import Outcome

_MUCH_WORSE_DB = 10


def _unchecked_lines(ops: Iterable[tuple[Op, str]]) -> list[str]:
    """One for each kind of op."""
    firsts, counts = dict[str, tuple[Op, str]](), Counter[str]()
    for op, reason in ops:
        firsts.setdefault(op.kind, (op, reason))
        counts[op.kind] += 1
    return [
        f"{name_of(op)} ({kind}){f' and {counts[kind] - 1} more' * (counts[kind] > 1)}: {reason}"
        for kind, (op, reason) in firsts.items()
    ]


def _conclude(diagnosis: Diagnosis, search: Search) -> Diagnosis:
    search.report()
    diagnosis.ops, diagnosis.witnesses = [blame for _, blame in sorted(search.blames.items())], search.witnesses
    diagnosis.unchecked += _unchecked_lines(own for at, own in search.unchecked.items() if at not in search.blames)
    diagnosis.errors = [(f"{name_of(op)} ({op.kind})", share) for op, share in search.errors]
    diagnosis.shares = {op.notes[POSITION]: share for op, share in search.errors if POSITION in op.notes}
    diagnosis.is_out_of_time = search.is_out_of_time
    return diagnosis


def locate_failure(trial: Trial, oracle: Oracle, deadline: float = math.inf, first_only: bool = False) -> Diagnosis:
    """`deadline` is a time of `time.monotonic`. With `first_only`, a wrong op ends the search for bad fusions."""
    assert trial.finding is not None
    search = Search(oracle, deadline, first_only)
    search.search(trial)
    return _conclude(Diagnosis(oracle.runtime.label, trial.finding.signature), search)


def locate_among_kinds(example: Example, oracle: Oracle, signature: str, deadline: float) -> Diagnosis:
    """Checks only the first op of each kind. Models repeat their ops, and a wrong kernel is often wrong every time."""
    ops, search = surgery.working_ops(example.program.ops), Search(oracle, deadline, first_only=True)
    firsts = {op.kind: op for op in reversed(ops) if op.results and not op.regions}
    if 0 < 2 * len(firsts) <= len(ops):
        search.search_sample(example, [op for op in ops if firsts.get(op.kind) is op])
    return _conclude(Diagnosis(oracle.runtime.label, signature), search)


def _blame_by_elimination(failing: Trial, inspection: Inspection, search: Search, oracle: Oracle) -> None:
    """If a single op on the way to the wrong outputs could not be checked, and all others are right, it is wrong."""
    assert failing.finding is not None
    program, differences = failing.example.program, failing.finding.differences
    # A fusion may be at fault instead if the exposed run, which was checked, gave other outputs.
    if differing_tensors(inspection.outputs, failing.outcome.outputs, plainly_right(policy_for_ops(oracle.policy))):
        return
    results = dict(zip(program.output_names, program.body.results, strict=True))
    for difference in differences:
        needed = program.body._replace(results=(results[output_of(difference.output, results)],))
        ops = surgery.without_dead_ops(needed, at_any_depth=False).ops
        candidates = [op for op in ops if op.notes[POSITION] in search.unchecked]
        if len(candidates) == 1 and not candidates[0].regions:
            reason = f"reprokit cannot run it, but every other op before the output {difference.output!r} is right"
            message = f"{reason}, and that output is not the expected one: {difference.message}"
            search.add(blame_on(candidates[0], WRONG, message), witness=None)


def _examine_with_obstacles(feed: Feed, example: Example, diagnosis: Diagnosis, search: Search, oracle: Oracle) -> None:
    """We cannot run the whole program, but can check most ops on the values that the runtime shows."""
    (outcome,) = oracle.theirs([example])
    if isinstance(outcome, ReprokitError):
        raise outcome
    if not is_ok(outcome):
        trial = oracle.judged(example, None, outcome)
        assert trial.finding is not None
        diagnosis.failure = trial.finding.signature
        return search.search(trial)
    failing = stored_failure(feed, example, outcome, oracle)
    inspection = search.check_each_op(example, outputs_hold=failing is None)
    blocked = {id(op): obstacle.reason for op, obstacle in obstacles(example.program)}
    for op in example.program.ops:
        inner = (each for region in op.regions for each in region.walk())
        if reason := next((blocked[id(each)] for each in (op, *inner) if id(each) in blocked), None):
            search.unchecked[op.notes[POSITION]] = op, reason
    if failing is not None and failing.finding is not None:
        diagnosis.failure = failing.finding.signature
        if inspection is not None and not (search.blames or inspection.wrong or search.is_out_of_time):
            _blame_by_elimination(failing, inspection, search, oracle)
    return None


def _examine(feed: Feed, example: Example, trial: Trial, diagnosis: Diagnosis, search: Search, oracle: Oracle) -> None:
    """For a feed on which the runtime gives our outputs."""
    failing = stored_failure(feed, example, trial.outcome, oracle)
    search.check_each_op(example, outputs_hold=failing is None)
    if failing is not None and failing.finding is not None and failing.expected is not None:
        diagnosis.failure = failing.finding.signature
        if not search.blames:
            origin = "were given" if failing.expected.source == GIVEN else f"{failing.expected.source} gave earlier"
            diagnosis.unchecked.append(
                f"the outputs that {origin}: the runtime differs from them, but agrees with our own. They come "
                "with no inner values, so the op in which they part from the program cannot be named"
            )


def _is_much_worse(plain: Difference, exposed: Sequence[Difference]) -> bool:
    """Whether an output is further off than in the run whose ops were checked, as after a bad fusion besides."""
    same = next((own for own in exposed if own.output == plain.output and own.kind == plain.kind), None)
    if same is None or (plain.passing_atol is None) > (same.passing_atol is None):
        return True
    return plain.snr_db is not None and same.snr_db is not None and plain.snr_db < same.snr_db - _MUCH_WORSE_DB


def _found_in_large(
    feed: Feed, example: Example, diagnosis: Diagnosis, search: Search, oracle: Oracle, first_only: bool
) -> bool:
    """Looks for wrong ops before the outputs are judged, since a large model's noise is slow to measure.

    Once an op is known to be wrong, an output that is plainly off needs no measured noise to count as failing.
    """
    outcome = oracle.theirs([example])[0] if oracle.runtime.is_outside else None
    inspection = (
        search.search_exposed_only(example, outcome) if isinstance(outcome, Outcome) and is_ok(outcome) else None
    )
    if inspection is None or not isinstance(outcome, Outcome) or not search.blames:
        return search.is_out_of_time
    stored = (own for own in feed.expected if own.is_exact and not own.has_digests)
    expected = next(stored, None) or oracle.ours([example])[0]
    if not is_ok(expected):
        return False
    differences = compare_within(outcome.outputs, expected.outputs, scaled(oracle.policy))
    exposed = compare_within(inspection.outputs, expected.outputs, None)
    if not (first_only or search.is_out_of_time) and any(_is_much_worse(own, exposed) for own in differences):
        return False
    diagnosis.failure = failure_signature(DIFFERS, "", differences) if differences else ""
    diagnosis.first_non_finite = first_non_finite(Trial(example, expected, outcome, None), oracle)
    return True


def locate_in_bundle(
    bundle: Bundle,
    oracle: Oracle,
    always_measure: bool = False,
    budget: float | None = None,
    on_finding: Callable[[Group], None] | None = None,
    first_only: bool = False,
) -> Diagnosis:
    """Searches the first feed that fails. If none does, every op is checked on each feed all the same."""
    deadline = time.monotonic() + (budget or math.inf)
    diagnosis = _search_feeds(
        bundle, oracle, Search(oracle, deadline, first_only, always_measure, on_finding), first_only
    )
    if not first_only:
        diagnosis.changes = list(changes_by_switches(examples_of(bundle)[(diagnosis.feed or 1) - 1], oracle, deadline))
    return diagnosis


def _search_feeds(bundle: Bundle, oracle: Oracle, search: Search, first_only: bool) -> Diagnosis:
    examples, diagnosis = examples_of(bundle), Diagnosis(oracle.runtime.label)
    has_obstacles = oracle.runtime.is_outside and any(obstacles(examples[0].program))
    trials: list[Trial | None] = []
    for number, example in enumerate(examples, start=1):
        if (
            not has_obstacles
            and not is_small(example)
            and _found_in_large(bundle.feeds[number - 1], example, diagnosis, search, oracle, first_only)
        ):
            diagnosis.feed = number
            return _conclude(diagnosis, search)
        trials.append(trial := None if has_obstacles else oracle.trial(example))
        if trial is not None and trial.finding is not None:
            diagnosis.failure, diagnosis.feed = trial.finding.signature, number
            search.search(trial)
            diagnosis.first_non_finite = first_non_finite(trial, oracle)
            return _conclude(diagnosis, search)
    for number, (feed, example, trial) in enumerate(zip(bundle.feeds, examples, trials, strict=True), start=1):
        if has_obstacles:
            _examine_with_obstacles(feed, example, diagnosis, search, oracle)
        elif trial is None:
            error = reason_untried(example, oracle)
            if len(examples) == 1 or isinstance(error, UnsupportedError):
                raise error
            diagnosis.unchecked.append(f"feed {number}: {error}")
        else:
            _examine(feed, example, trial, diagnosis, search, oracle)
            if trial.unchecked:
                diagnosis.unchecked.append(f"feed {number}: {trial.unchecked}")
            diagnosis.first_non_finite = diagnosis.first_non_finite or first_non_finite(trial, oracle)
        if diagnosis.failure or search.blames or search.is_out_of_time:
            diagnosis.feed = number
            break
        # The chart of errors shows one feed.
        search.stop_measuring()
    return _conclude(diagnosis, search)
