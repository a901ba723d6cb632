"""Naming the ops at fault."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from reprokit.bundles.bundle import Bundle, Outcome
from reprokit.bundles.compare import beyond_tolerance, compare_outputs
from reprokit.bundles.verdict import DIFFERS
from reprokit.debug import surgery
from reprokit.debug.oracle import Oracle, Trial
from reprokit.debug.reduction import examples_of, first_failure
from reprokit.debug.rounding import exact_outputs, is_rounding, worst_errors
from reprokit.debug.shrinking import Shrinker
from reprokit.debug.surgery import POSITION, Example, Values
from reprokit.debug.undefined import undefined_behaviour
from reprokit.ir.graph import Op
from reprokit.ir.types import as_dtype
from reprokit.runtime import report_progress

WRONG, UNDEFINED, ROUNDING = "wrong", "undefined", "rounding"


@dataclass
class Blame:
    name: str
    """The op's label, or else the name of its first result."""
    op: str
    verdict: str
    """`wrong`, `undefined`, `rounding`, `error`, `crash` or `timeout`."""
    message: str
    position: int
    """In a walk of the program that takes each op before those inside it."""
    closer: str | None = None
    """To the float64 result: `reprokit`, `runtime` or `neither`."""
    inside: list[str] = field(default_factory=list)
    together_with: list[str] = field(default_factory=list)
    """The ops without which this one does not fail."""


@dataclass
class Location:
    backend: str
    failure: str = ""
    """How the whole bundle fails; empty if it holds."""
    ops: list[Blame] = field(default_factory=list)
    rounding: list[Blame] = field(default_factory=list)
    """Ops that differ beyond the tolerance by rounding alone."""
    is_only_rounding: bool = False
    """Whether those account for the whole failure."""
    first_non_finite: str = ""
    errors: list[tuple[str, float]] = field(default_factory=list)
    """For each top-level op on our inputs, its largest error as a share of the tolerance."""

    @property
    def exit_status(self) -> int:
        """A difference that rounding accounts for is no fault. One that nothing accounts for is."""
        return int(bool(self.ops or (self.failure and not self.is_only_rounding)))


def name_of(op: Op) -> str:
    return op.label or next((result.name for result in op.results if result.name), "") or f"#{op.notes.get(POSITION)}"


def _floats(value: Any) -> np.ndarray | None:
    return value.astype(np.float64) if isinstance(value, np.ndarray) and as_dtype(value.dtype).is_float else None


def _count_non_finite(values: Sequence[Any], test: Any) -> int:
    return sum(int(test(x).sum()) for x in map(_floats, values) if x is not None)


class _Search:
    def __init__(self, oracle: Oracle, location: Location) -> None:
        self._oracle, self._location = oracle, location
        self._named: set[int] = set()

    def _add(self, blame: Blame) -> None:
        if blame.position not in self._named:
            self._named.add(blame.position)
            (self._location.rounding if blame.verdict == ROUNDING else self._location.ops).append(blame)

    def _singles(self, example: Example, values: Values, ops: Sequence[Op]) -> Iterator[tuple[Op, Trial]]:
        """Each op alone on our values, so that an error cannot spread to the next."""
        for start in range(0, len(ops), 16):
            report_progress("Trying ops one by one", start, len(ops))
            cut = [
                (op, single)
                for op in ops[start : start + 16]
                if (single := surgery.subset(example.program, [op], values))
            ]
            for (op, single), outcome in zip(cut, self._oracle.theirs([single for _, single in cut]), strict=True):
                results = [result for result in op.results if result in values][: len(single.program.output_names)]
                expected = Outcome(
                    "cpu",
                    outputs=dict(zip(single.program.output_names, (values[x] for x in results), strict=False)),
                    is_exact=True,
                )
                if isinstance(outcome, Outcome):
                    yield op, self._oracle.judged(single, expected if results else None, outcome)

    def _measure(self, op: Op, trial: Trial) -> None:
        self._location.errors.append((f"{name_of(op)} ({op.kind})", self._largest_error(trial)))

    def measure_errors(self, example: Example) -> None:
        for op, trial in self._singles(
            example, self._oracle.observe(example), surgery.working_ops(example.program.ops)
        ):
            self._measure(op, trial)

    def search(self, failing: Trial, inside: Sequence[str] = ()) -> None:
        example = failing.example
        values, ops = self._oracle.observe(example), surgery.working_ops(example.program.ops)
        innocent = []
        for op, trial in self._singles(example, values, [op for op in ops if op.notes[POSITION] not in self._named]):
            if not inside:
                self._measure(op, trial)
            if trial.finding is None:
                innocent.append(op)
            elif op.regions:
                self._search_inside(op, example, values, trial, inside)
            else:
                self._add(self._blame(op, trial, [values.get(x) for x in op.operands if x], inside))
        while innocent:
            is_whole = len(innocent) == len(ops)
            rest = failing if is_whole else self._trial(surgery.subset(example.program, innocent, values))
            if rest is None or rest.finding is None:
                break
            guilty = self._blame_together(rest, inside)
            innocent = [op for op in innocent if guilty.isdisjoint(surgery.positions_in(op))]

    def _trial(self, example: Example | None) -> Trial | None:
        return example and self._oracle.trials([example])[0]

    def _search_inside(self, op: Op, example: Example, values: Values, trial: Trial, inside: Sequence[str]) -> None:
        for body in self._oracle.region_examples(example.program, op, values):
            if (inner := self._trial(body)) and inner.finding:
                self.search(inner, [*inside, name_of(op)])
        if self._named.isdisjoint(surgery.positions_in(op)):
            self._blame_together(trial, inside)

    def _blame_together(self, trial: Trial, inside: Sequence[str]) -> set[int]:
        """The fewest ops that still fail, found by cutting. Returns their positions."""
        shrinker = Shrinker(self._oracle, trial, self._oracle.trials)
        least = shrinker.run(shrinker.structure_passes())
        assert least.finding is not None
        ops = surgery.working_ops(least.example.program.walk())
        # A loop or branch that only holds the guilty ops is where they are, not one of them.
        holders = [op for op in ops if any(surgery.working_ops(region.ops) for region in op.regions)]
        guilty = [op for op in ops if not any(op is holder for holder in holders)]
        is_amplified = least.finding.status == DIFFERS and self._is_amplified(least)
        for op in guilty:
            blame = self._blame(op, least, None, [*inside, *map(name_of, holders)])
            others = [name_of(other) for other in guilty if other is not op]
            self._add(replace(blame, verdict=ROUNDING if is_amplified else blame.verdict, together_with=others))
        return {op.notes[POSITION] for op in ops}

    def _is_amplified(self, trial: Trial) -> bool:
        """Whether each op is right on the runtime's own values: an allowed difference has only grown, as in Floor."""
        program, values = trial.example.program, self._oracle.observe(trial.example)
        ops = surgery.working_ops(program.ops)
        exposed = surgery.subset(program, ops, values, expose=True)
        inner = self._trial(exposed) if len(ops) > 1 else None
        if exposed is None or inner is None or inner.finding is None or inner.outcome.status != "ok":
            return False
        theirs = (
            surgery.inputs_of(exposed)
            | self._oracle.observe(exposed)
            | dict(zip(exposed.program.body.results, inner.outcome.outputs.values(), strict=True))
        )
        for op in surgery.working_ops(exposed.program.ops):
            single = surgery.subset(exposed.program, [op], theirs)
            ours = single and self._oracle.ours([single])[0]
            if not isinstance(ours, Outcome):
                return False
            given = dict(zip(ours.outputs, (theirs[x] for x in op.results if x in theirs), strict=False))
            if compare_outputs(given, ours.outputs, self._oracle.policy):
                return False
        return True

    def _blame(self, op: Op, trial: Trial, operands: Sequence[Any] | None, inside: Sequence[str]) -> Blame:
        finding = trial.finding
        assert finding is not None
        message = finding.differences[0].message if finding.differences else finding.message
        blame = Blame(
            name_of(op),
            op.kind,
            WRONG if finding.status == DIFFERS else finding.status,
            message,
            op.notes[POSITION],
            inside=list(inside),
        )
        if trial.expected is None or trial.outcome.is_exact:
            return blame
        if operands is not None:
            name, result = next(iter(trial.expected.outputs.items()))
            is_integer = isinstance(result, np.ndarray) and result.dtype.kind in "iu"
            exact = exact_outputs(self._oracle, trial.example, with_integers=True).get(name) if is_integer else None
            if reason := undefined_behaviour(op, operands, result, exact):
                return replace(
                    blame,
                    verdict=UNDEFINED if finding.status == DIFFERS else blame.verdict,
                    message=f"{reason}; {message}",
                )
        if errors := worst_errors(trial, self._oracle):
            detail = f"against float64, the runtime is off by {errors.theirs:.3g} and reprokit by {errors.ours:.3g}"
            blame = replace(blame, closer=errors.closer, message=f"{message}; {detail}")
        return replace(blame, verdict=ROUNDING) if is_rounding(trial, self._oracle, errors) else blame

    def _largest_error(self, trial: Trial) -> float:
        if trial.expected is None or trial.outcome.status != "ok":
            return float("inf") if trial.finding else 0.0
        shares = [float("inf") if trial.finding else 0.0]
        for name, ours in trial.expected.outputs.items():
            theirs = trial.outcome.outputs[name]
            if (
                _floats(ours) is not None
                and isinstance(theirs, np.ndarray)
                and (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            ):
                shares.append(
                    float(beyond_tolerance(theirs, ours, self._oracle.policy.tolerance(name))[1].max(initial=0))
                )
        return max(shares[1:]) if max(shares[1:], default=0) > 0 else shares[0]

    def first_non_finite(self, example: Example) -> str:
        """The first op that makes a NaN out of none in our run, or else the first that so makes an infinity."""
        values = self._oracle.observe(example)
        for word, test in (("NaN", np.isnan), ("infinity", lambda x: ~np.isfinite(x))):
            for op in surgery.working_ops(example.program.ops):
                made = _count_non_finite([values.get(result) for result in op.results], test)
                if made and not _count_non_finite([values.get(value) for value in surgery.used_by(op)], test):
                    inner = next(
                        filter(
                            None, map(self.first_non_finite, self._oracle.region_examples(example.program, op, values))
                        ),
                        "",
                    )
                    return (
                        f"{inner}, inside {name_of(op)}"
                        if inner
                        else f"the first {word} arises in {name_of(op)} ({op.kind}), in {made} elements"
                    )
        return ""


def locate_failure(trial: Trial, oracle: Oracle) -> Location:
    assert trial.finding is not None
    location = Location(oracle.runtime.name, trial.finding.signature)
    _Search(oracle, location).search(trial)
    location.ops.sort(key=lambda blame: blame.position)
    if location.rounding and not location.ops:
        # An op that rounds badly alone was left out of the cuts, where it might have shown a fault as well.
        were_all_cut = all(blame.together_with for blame in location.rounding)
        location.is_only_rounding = were_all_cut or is_rounding(trial, oracle, worst_errors(trial, oracle))
    return location


def locate_in_bundle(bundle: Bundle, oracle: Oracle, always_measure: bool = False) -> Location:
    trial = first_failure(bundle, oracle, oracle.trials)
    location = Location(oracle.runtime.name) if trial is None else locate_failure(trial, oracle)
    search, examples = _Search(oracle, location), [trial.example] if trial else examples_of(bundle)
    location.first_non_finite = next(filter(None, map(search.first_non_finite, examples)), "")
    if always_measure and trial is None:
        search.measure_errors(examples[0])
    return location
