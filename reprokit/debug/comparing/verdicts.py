"""Running both programs whole, and judging B's outputs by A's rounding."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reprokit.debug.comparing.contenders import Contender
from reprokit.debug.comparing.figures import figures_of, worst
from reprokit.debug.comparing.interfaces import Interface
from reprokit.debug.comparing.views import in_dtype_of
from reprokit.errors import InputError
from reprokit.judging.differences import Difference
from reprokit.judging.judge import BLIND, PRECISION_NAMES, Judge, is_all_nan, notes_on


@dataclass
class OutputVerdict:
    order: list[int]
    """The feeds on which both sides ran, the one with the worst outputs first."""
    failure: str = ""
    """How B failed on a feed."""
    differences: list[Difference] = field(default_factory=list)
    feed: int = 0
    """The position of the feed that has the failure or the differences."""
    is_doubtful: bool = False
    """Whether a changed op could hide in the outputs, because they are noisy, random or all NaN."""
    is_blind: bool = False
    """Whether no change at all would have shown in them."""
    notes: list[str] = field(default_factory=list)


def judge_outputs(
    left: Contender, right: Contender, interface: Interface, feeds: Sequence[Mapping[str, Any]]
) -> OutputVerdict:
    verdict, runs = OutputVerdict([]), {}
    for number, feed in enumerate(feeds):
        on_feed = f" on feed {number + 1}" * (len(feeds) > 1)
        if (expected := left.run(feed)).status != "ok":
            raise InputError(f"A fails{on_feed}, so there is nothing to compare B with: {expected.message}")
        if (outcome := right.run(interface.right_feed(feed))).status != "ok":
            verdict.failure = verdict.failure or f"B fails{on_feed} ({outcome.status}): {outcome.headline}"
            continue
        want = {name: expected.outputs[name] for name in interface.output_names.values()}
        got = {name: in_dtype_of(outcome.outputs[own], want[name]) for own, name in interface.output_names.items()}
        runs[number] = got, want
    ratios = {n: worst(figures_of(got[x], want[x]) for x in want).snr_db for n, (got, want) in runs.items()}
    verdict.order = sorted(runs, key=ratios.__getitem__)
    judge = Judge(left.program, left.oracle.policy, left.oracle.seed, left.oracle.functions)
    judge.names_precision = left.program is right.program
    blind = []
    for number in verdict.order:
        got, want = runs.pop(number)
        comparison = judge.compare(got, want, feeds[number])
        verdict.notes += [note for note in notes_on([comparison], "the output") if note not in verdict.notes]
        if comparison.differences:
            verdict.differences, verdict.feed = comparison.differences, number
            if precision := comparison.precision:
                allowed = f"--precision {precision} allows them"
                verdict.notes.append(f"the errors are no larger than {PRECISION_NAMES[precision]} gives: {allowed}")
            return verdict
        blind.append(is_all_nan(want) or min(comparison.sensitivity.values(), default=math.inf) > BLIND)
        verdict.is_doubtful |= blind[-1] or comparison.is_noisy or bool(comparison.left_out)
    verdict.is_blind = all(blind)
    return verdict
