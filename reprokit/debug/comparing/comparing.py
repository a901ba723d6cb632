"""The steps of a comparison: judge the outputs, match the tensors, and find the sources of error."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reprokit.debug.comparing.added_errors import Pair
from reprokit.debug.comparing.contenders import Contender
from reprokit.debug.comparing.graphs import Graph
from reprokit.debug.comparing.interfaces import Interface
from reprokit.debug.comparing.matching import Matching, match_tensors, same_tensors
from reprokit.debug.comparing.result import ModelComparison, Side
from reprokit.debug.comparing.sources import SourceSearch
from reprokit.debug.comparing.verdicts import OutputVerdict, judge_outputs
from reprokit.debug.oracle import Oracle
from reprokit.errors import ReprokitError, SetupError, counted
from reprokit.ir.program import Program
from reprokit.judging.differences import Difference
from reprokit.judging.op_checks import policy_for_ops

_BLIND = "The outputs are random, all NaN or mostly noise"
Feeds = Sequence[Mapping[str, Any]]


def _search(
    left: Contender, right: Contender, interface: Interface, feeds: Feeds, verdict: OutputVerdict, deadline: float
) -> SourceSearch:
    order = list(dict.fromkeys([verdict.feed, *verdict.order])) if verdict.differences else verdict.order
    own, policy = (left.own, right.own), policy_for_ops(left.oracle.policy)

    def search_with(matching: Matching) -> SourceSearch:
        search = SourceSearch(Pair(left.engine, right.engine, matching, left.oracle, policy, deadline), own)
        for number in order:
            differs = bool(verdict.differences) and number == verdict.feed
            search.add_feed(number, (feeds[number], interface.right_feed(feeds[number])), differs)
        return search

    if left.graph is right.graph:
        return search_with(same_tensors(left.graph))
    search = search_with(matching := match_tensors(*own, interface, feeds[order[0]]))
    # Two tensors may be equal on one feed only, as before and after a mask that hides nothing.
    matches = matching.matches
    for number in sorted(search.feeds_with_sources() - {order[0]}):
        again = match_tensors(*own, interface, feeds[number]).matches
        matches = {x: match for x, match in matches.items() if x in again and again[x].left is match.left}
    return search if len(matches) == len(matching.matches) else search_with(replace(matching, matches=matches))


def _conclude(found: ModelComparison, verdict: OutputVerdict, is_complete: bool) -> tuple[int, str]:
    if verdict.failure:
        return 1, verdict.failure
    if found.differences:
        on_feed = f" on feed {verdict.feed + 1}" * (found.feeds > 1)
        return 1, f"The outputs of B differ from those of A by more than A's rounding{on_feed}."
    reaching = [source for source in found.sources if source.effect_snr_db != math.inf or verdict.is_blind]
    if verdict.is_doubtful and reaching:
        return 1, "The outputs cannot tell B from A, but some ops of B add more error than A's rounding."
    has_inner = any(math.isfinite(own.max_error) and not own.is_output for own in found.tensors)
    if verdict.is_blind and not (has_inner and is_complete):
        return 2, f"{_BLIND}, and the ops could not all be compared one by one."
    if verdict.is_blind:
        return 0, f"{_BLIND}, but no op of B adds more error than A's rounding."
    return 0, "The outputs of B agree with those of A within A's rounding."


def compare_programs(
    programs: Sequence[Program],
    oracles: Sequence[Oracle],
    names: Sequence[str],
    feeds: Feeds,
    budget: float | None = None,
) -> ModelComparison:
    """The first three have A's and then B's. The feeds are A's."""
    deadline = math.inf if budget is None else time.monotonic() + budget
    interface, graph = Interface(*programs), Graph(programs[0], {name for feed in feeds for name in feed})
    fed = {name for feed in feeds for name in interface.right_feed(feed)}
    left = Contender(graph, oracles[0])
    right = Contender(graph if programs[1] is programs[0] else Graph(programs[1], fed), oracles[1])
    sides = [Side(name, oracle.runtime.label) for name, oracle in zip(names, oracles, strict=True)]
    found = ModelComparison(sides[0], sides[1], len(feeds))
    verdict = judge_outputs(left, right, interface, feeds)
    found.differences = verdict.differences + [
        Difference(x, "shape", "B has no such output") for x in interface.missing_outputs
    ]
    found.notes = verdict.notes + [f"A has no output for {name!r} of B" for name in interface.further_outputs]
    try:
        search = _search(left, right, interface, feeds, verdict, deadline) if verdict.order else None
    except SetupError:
        raise
    except ReprokitError as error:
        # The verdict on the outputs stands, though a runtime may refuse a part of a model that it runs whole.
        found.notes.append(f"the inner tensors could not be compared: {error}")
        search = None
    if search is not None:
        found.tensors, found.sources, found.advice = search.tensors(), search.sources(), search.advice
        if unchecked := [search.pair.right.graph.name(link.ops[-1]) for link in search.unchecked.values()]:
            found.notes.append(f"{counted(len(unchecked), 'op')} did not run on A's values, such as {unchecked[0]}")
        if search.pair.is_out_of_time:
            found.notes.append("the time ran out, so sources, effects or advice may be missing. Give a larger --budget")
        elif verdict.differences and not found.sources:
            found.notes.append("no op adds more error than A's rounding when it runs apart from the rest of B")
    is_complete = search is not None and not (search.unchecked or search.pair.is_out_of_time)
    found.exit_status, found.verdict = _conclude(found, verdict, is_complete)
    return found
