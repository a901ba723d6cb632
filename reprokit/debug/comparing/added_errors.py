"""Both programs side by side on one feed: the error of each matched tensor, and the part of it that its ops add."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from reprokit.bundles.policy import Policy
from reprokit.debug.comparing.causes import Cause, cause_of
from reprokit.debug.comparing.engines import Engine, OutsideEngine, Run, example_of
from reprokit.debug.comparing.figures import Figures, figures_of
from reprokit.debug.comparing.links import Link
from reprokit.debug.comparing.matching import Matching
from reprokit.debug.comparing.views import form_of, number_class
from reprokit.debug.oracle import Oracle
from reprokit.errors import ExecutionError
from reprokit.ir.graph import Value
from reprokit.judging.allowances import size_in_bytes
from reprokit.judging.comparison import differing_tensors
from reprokit.judging.measuring import MeasuringJudge
from reprokit.judging.nudges import HALF_PRECISION
from reprokit.judging.op_checks import plainly_right
from reprokit.ops.traits import draws_random_numbers
from reprokit.progress import report_progress
from reprokit.runtimes.failures import RuntimeFailure

_ENOUGH_CONFIRMED, _SIMILAR_DB = 3, 20
_TINY_BYTES = 4096


class Pair(NamedTuple):
    """The two sides of a comparison."""

    left: Engine
    right: Engine
    matching: Matching
    oracle: Oracle
    """The left side's."""
    policy: Policy
    """For inner values."""
    deadline: float
    """A time of `time.monotonic`, after which no op is run on A's values any more."""

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    @property
    def is_one_program(self) -> bool:
        return self.left.graph is self.right.graph


class Added(NamedTuple):
    link: Link
    figures: Figures
    cause: Cause


@dataclass
class Measurement:
    """Each table is by the tensor of B."""

    figures: dict[Value, Figures] = field(default_factory=dict)
    added: dict[Value, Added] = field(default_factory=dict)
    """Only where it is beyond A's rounding."""
    forms: dict[Value, Any] = field(default_factory=dict)
    """B's own value where that is tiny or an input, and otherwise just its dtype and shape."""
    unchecked: list[Link] = field(default_factory=list)


class _Rounding:
    """Tells whether the rounding of A's ops explains a result."""

    def __init__(self, pair: Pair, left: Run) -> None:
        self._pair, self._left = pair, left
        self._confirmed: dict[tuple[str, ...], list[float]] = defaultdict(list)

    def is_plain(self, got: Any, want: Any) -> bool:
        return not differing_tensors({"": got}, {"": want}, plainly_right(self._pair.policy))

    def explains(self, link: Link, got: Any, want: Any, snr_db: float, operands: Mapping[Value, Any]) -> bool:
        """Measuring takes several runs. That is spared where many ops of one kind are all off by about as much."""
        pair, confirmed = self._pair, self._confirmed[tuple(op.kind for op in link.ops)]
        if not (link.left_ops and link.origins) or (link.precision and not pair.policy.precision):
            return False
        if len(confirmed) >= _ENOUGH_CONFIRMED and snr_db <= np.median(confirmed) + _SIMILAR_DB:
            return False
        known = {x: operands[x] if x in operands else self._left[x] for x in pair.left.graph.origins(link.left_ops)}
        example = example_of(pair.left.graph, link.left_ops, known, [link.match.left])
        # A runtime that computes float16 ops in float32 rounds a value to show it, but goes on with the precise one.
        halves = [name for name, x in example.inputs.items() if number_class(x) and x.dtype.name in HALF_PRECISION]
        rounded = frozenset(halves if isinstance(pair.left, OutsideEngine) else ())
        judge = MeasuringJudge(example, pair.oracle.seed, pair.oracle.functions, rounded)
        (name,) = example.program.output_names
        if judge.compare({name: got}, {name: want}, pair.policy, names_precision=False).differences:
            confirmed.append(snr_db)
            return False
        return True


class _Held(NamedTuple):
    """A matched tensor that later links start from."""

    left: Any
    forced: Any
    """A's value in B's form."""
    is_same: bool
    """Whether that is B's own value too."""


def measure(
    pair: Pair, links: Sequence[Link], feeds: Sequence[Mapping[str, Any]], keeps_fusions: bool = False
) -> Measurement:
    """`feeds` has A's and B's. With `keeps_fusions`, each link runs as one model, whatever its exposed result shows."""
    return _SideBySide(pair, feeds, keeps_fusions).measure(links)


class _SideBySide:
    def __init__(self, pair: Pair, feeds: Sequence[Mapping[str, Any]], keeps_fusions: bool) -> None:
        self._pair, self._keeps_fusions = pair, keeps_fusions
        self._left, self._right = Run(pair.left, feeds[0]), Run(pair.right, feeds[1])
        self._rounding, self._found = _Rounding(pair, self._left), Measurement()
        self._held: dict[Value, _Held] = {}

    def measure(self, links: Sequence[Link]) -> Measurement:
        uses = Counter(origin for link in links for origin in link.origins)
        for value in uses.keys() & set(self._pair.right.graph.program.body.arguments):
            own = self._found.forms[value] = self._right[value]
            match = self._pair.matching.matches.get(value)
            self._held[value] = _Held(match and self._left[match.left], own, True)
        for done, link in enumerate(links):
            report_progress("Comparing tensors", done, len(links))
            match = link.match
            want, own = self._left[match.left], self._right[match.right]
            got = match.as_left(own, want)
            figures = self._found.figures[match.right] = figures_of(got, want)
            is_tiny = size_in_bytes(own) <= _TINY_BYTES
            self._found.forms.setdefault(match.right, own if is_tiny or isinstance(own, list) else form_of(own))
            if (
                link.ops
                and not self._pair.is_out_of_time
                and (self._keeps_fusions or not (figures == Figures() or self._rounding.is_plain(got, want)))
            ):
                self._measure_added(link, own, want)
            uses.subtract(link.origins)
            for origin in link.origins:
                if not uses[origin]:
                    del self._held[origin]
            if uses[match.right]:
                self._held[match.right] = _Held(want, match.as_right(want, own), figures == Figures())
        return self._found

    def _operands(self, link: Link) -> Iterator[tuple[Value, Any]]:
        matches = self._pair.matching.matches
        return ((matches[origin].left, self._held[origin].left) for origin in link.origins if origin in matches)

    def _measure_added(self, link: Link, own: Any, want: Any) -> None:
        pair, match, operands = self._pair, link.match, dict(self._operands(link))
        forced = {origin: self._held[origin].forced for origin in link.origins}
        if any(draws_random_numbers(op, [forced.get(x) if x else None for x in op.operands]) for op in link.ops):
            return
        runs_whole = self._keeps_fusions and bool(link.origins)
        try:
            if runs_whole or not all(self._held[origin].is_same for origin in link.origins):
                own = pair.right.evaluate(link.ops, forced, [match.right])[match.right]
            if runs_whole and pair.is_one_program:
                want = pair.left.evaluate(link.ops, forced, [match.left])[match.left]
        except (ExecutionError, RuntimeFailure):
            self._found.unchecked.append(link)
            return
        if self._rounding.is_plain(got := match.as_left(own, want), want):
            return
        narrowed = [(self._held[origin].forced, self._held[origin].left) for origin in link.origins]
        figures, cause = figures_of(got, want), cause_of(link, own, got, want, narrowed)
        if not cause.detail and self._only_passes_on(link, own, want):
            return
        if not self._rounding.explains(link, got, want, figures.snr_db, operands):
            self._found.added[match.right] = Added(link, figures, cause)

    def _only_passes_on(self, link: Link, own: Any, want: Any) -> bool:
        """A's values are rounded to become operands of B. An op that just moves them adds nothing to that."""
        held = [self._held[origin] for origin in link.origins]
        is_narrowed = any(
            number_class(x.left) and number_class(x.forced) and x.forced.dtype != x.left.dtype for x in held
        )
        return is_narrowed and np.shape(own) == np.shape(want) and np.array_equal(own, link.match.as_right(want, own))
