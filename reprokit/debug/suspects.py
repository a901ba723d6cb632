"""From the ops that `locate` blames to a trial that holds little else."""

from collections.abc import Iterator
from typing import NamedTuple

from reprokit.debug.blame import UNDEFINED, Blame
from reprokit.debug.examples import POSITION, positions_in
from reprokit.debug.locating import Diagnosis
from reprokit.debug.oracle import Oracle, Trial
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter, Example


class Suspects(NamedTuple):
    """One fault: an op that fails alone, or ops that fail only together."""

    blames: list[Blame]

    @property
    def positions(self) -> frozenset[int]:
        return frozenset(blame.position for blame in self.blames)


def suspects_in(diagnosis: Diagnosis) -> Iterator[Suspects]:
    """In program order, but those whose result is merely undefined come last."""
    seen: set[int] = set()
    for blame in sorted(diagnosis.ops, key=lambda blame: blame.verdict == UNDEFINED):
        if blame.position not in seen:
            partners = [x for x in diagnosis.ops if x.name in blame.together_with and blame.name in x.together_with]
            suspects = Suspects([blame, *partners])
            seen |= suspects.positions
            yield suspects


def positions_of(example: Example) -> set[int]:
    return {position for op in example.program.ops for position in positions_in(op)}


def cut_out(trial: Trial, positions: frozenset[int], oracle: Oracle) -> Trial | None:
    """Just the ops at `positions`, on the values that they had, and out of their loop or branch if they fail there.

    None if they do not fail without the rest of the program.
    """
    cutter, values = Cutter(trial.example.program), oracle.observe(trial.example)
    every = surgery.working_ops(cutter.program.ops)
    ops = [op for op in every if not positions.isdisjoint(positions_in(op))]
    if len(ops) == 1 and ops[0].notes.get(POSITION) not in positions:
        for body in oracle.region_examples(cutter, ops[0], values):
            inner = oracle.failing(body) if positions <= positions_of(body) else None
            if found := inner and cut_out(inner, positions, oracle):
                return found
    return trial if len(ops) == len(every) else oracle.failing(cutter.subset(ops, values))
