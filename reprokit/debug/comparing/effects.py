"""What some of B's ops do to the outputs: A runs with just those in the place of its own."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from reprokit.debug.comparing.added_errors import Measurement, Pair
from reprokit.debug.comparing.engines import Engine, OutsideEngine, OwnEngine, input_values
from reprokit.debug.comparing.figures import figures_of, worst
from reprokit.debug.comparing.links import Link
from reprokit.debug.comparing.views import number_class
from reprokit.errors import ExecutionError, InputError, ProgramError
from reprokit.ir.graph import Value
from reprokit.progress import report_progress
from reprokit.runtimes.failures import RuntimeFailure

_BEFORE_ALL = -1


class Hybrids:
    """For one feed. `engine` runs A, and `links` are all that may be put in."""

    def __init__(
        self, pair: Pair, engine: OwnEngine, links: Iterable[Link], feed: Mapping[str, Any], measured: Measurement
    ) -> None:
        self._pair, self._engine, self._graph, self._feed = pair, engine, engine.graph, feed
        self._forms, self._matches = measured.forms, pair.matching.matches
        self._steps = {self._graph.position(op): step for step, op in enumerate(self._graph.ops)}
        last = {x: step for step, op in enumerate(self._graph.ops) for x in self._graph.varying_operands(op)}
        for link in filter(self.fits, links):
            for value in self._left_origins(link):
                last[value] = max(last.get(value, _BEFORE_ALL), self._step_of(link.match.left))
        self._endings: dict[int, list[Value]] = defaultdict(list)
        for value, step in last.items():
            if not self._graph.is_output(value):
                self._endings[step].append(value)
        self._outputs = [value for value in self._graph.outputs.values() if value not in self._graph.constants]
        self._baseline = self._run(input_values(self._graph, feed), _BEFORE_ALL, len(self._graph.ops))

    def _step_of(self, value: Value) -> int:
        return self._steps.get(self._graph.made_at(value), _BEFORE_ALL)

    def _left_origins(self, link: Link) -> list[Value]:
        """B's inputs are taken as they are, since nothing before them can have changed."""
        made = [origin for origin in link.origins if origin in self._pair.right.graph.makers]
        return [self._matches[origin].left for origin in made]

    def fits(self, link: Link) -> bool:
        """Whether A has the link's operands by the time that it makes the link's result."""
        values = [link.match.left, *self._left_origins(link)]
        return self._graph.constants.isdisjoint(values) and max(map(self._step_of, values)) == self._step_of(values[0])

    def _patch(self, link: Link, values: dict[Value, Any], engine: Engine) -> None:
        match, is_made = link.match, self._pair.right.graph.makers.__contains__
        known = {
            x: self._matches[x].as_right(values[self._matches[x].left], self._forms[x])
            if is_made(x)
            else self._forms[x]
            for x in link.origins
        }
        current = values[match.left]
        patched = match.as_left(engine.evaluate(link.ops, known, [match.right])[match.right], current)
        left = self._pair.left
        if self._pair.is_one_program and isinstance(left, OutsideEngine) and number_class(current) == "float":
            # Either runtime may be the one that leaves our own result, so it is their difference that is passed on.
            theirs = left.evaluate(link.ops, known, [match.left])[match.left]
            if figures_of(theirs, current).snr_db > -math.inf and patched.shape == current.shape:
                patched = match.as_left(patched + (current - theirs), current)
        values[match.left] = patched

    def _run(
        self, values: dict[Value, Any], start: int, end: int, links: Sequence[Link] = (), engine: Engine | None = None
    ) -> dict[Value, Any]:
        """From just after the op at `start` has run, to just after the one at `end` has."""
        patches = defaultdict(list)
        for link in links:
            patches[self._step_of(link.match.left)].append(link)
        for step in range(start, end):
            for link in patches.get(step, ()):
                self._patch(link, values, engine or self._pair.right)
            for value in self._endings.get(step, ()):
                values.pop(value, None)
            if step + 1 < len(self._graph.ops):
                values |= self._engine.step(self._graph.ops[step + 1], values)
        return values

    def _snr_db(self, values: dict[Value, Any], start: int, links: Sequence[Link], engine: Engine | None) -> float:
        try:
            values = self._run(dict(values), start, len(self._graph.ops), links, engine)
        except (ExecutionError, InputError, ProgramError, RuntimeFailure):
            # The rest of A cannot even run on this result, as when it has another shape.
            return -math.inf
        return worst(figures_of(values[output], self._baseline[output]) for output in self._outputs).snr_db

    def snr_db(self, links: Sequence[Link], engine: Engine) -> float:
        """Of the worst output, with all these links run on `engine`."""
        return self._snr_db(input_values(self._graph, self._feed), _BEFORE_ALL, links, engine)

    def each_snr_db(self, groups: Sequence[Sequence[Link]]) -> Iterator[tuple[int, float]]:
        """The same for each group by itself, with its number. They share the run up to their first link."""
        starts = [min(self._step_of(link.match.left) for link in group) for group in groups]
        values, reached = input_values(self._graph, self._feed), _BEFORE_ALL
        for done, number in enumerate(sorted(range(len(groups)), key=starts.__getitem__)):
            report_progress("Measuring effects on the outputs", done, len(groups))
            values, reached = self._run(values, reached, starts[number]), starts[number]
            yield number, self._snr_db(values, reached, groups[number], None)
