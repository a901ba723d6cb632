"""From the errors that links add to a ranked list of sources."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from reprokit.debug.comparing.added_errors import Added, Measurement, Pair, measure
from reprokit.debug.comparing.advice import advise
from reprokit.debug.comparing.effects import Hybrids
from reprokit.debug.comparing.engines import OutsideEngine, OwnEngine
from reprokit.debug.comparing.figures import Figures, worst
from reprokit.debug.comparing.links import Link, links_of
from reprokit.debug.comparing.naming import Namer
from reprokit.debug.comparing.result import Advice, Source, TensorPair
from reprokit.ir.graph import Value
from reprokit.judging.allowances import size_in_bytes
from reprokit.rewriting import exposing

_WORK_FOR_EFFECTS, _WORK_OF_ANY_OP, _FEWEST_EFFECTS = 32 << 30, 64 << 10, 32
"""Each effect takes a run of the rest of A. Work is counted in bytes, not timed, so every machine measures the same."""
_HARMFUL_DB = 40
_WINDOWS = ((2, 0), (2, 1), (4, 0), (4, 2), (8, 0), (8, 4))
"""Sizes and offsets. The shortest come first, so that a bad fusion is named by few ops."""


@dataclass
class _Group:
    """The links of one source: some ops, and the conversions of their result."""

    parts: list[Added]
    feed: int
    effect: float | None = None

    @property
    def links(self) -> list[Link]:
        return [part.link for part in self.parts]

    @property
    def is_fatal(self) -> bool:
        is_out_of_range = any(part.cause.detail for part in self.parts)
        return self.effect is not None and self.effect <= (_HARMFUL_DB if is_out_of_range else 0)

    @cached_property
    def figures(self) -> Figures:
        return worst(part.figures for part in self.parts)


def _grouped(added: Mapping[Value, Added], feed: int) -> list[_Group]:
    groups: dict[Value, _Group] = {}
    for value, part in added.items():
        link = part.link
        if link.is_conversion and link.precision and link.origins[0] in groups:
            groups[value] = groups[link.origins[0]]
            groups[value].parts.append(part)
        else:
            groups[value] = _Group([part], feed)
    return list({id(group): group for group in groups.values()}.values())


@dataclass
class SourceSearch:
    """Give it the feeds in turn, the worst first. A source's figures are those of the first feed that shows it."""

    pair: Pair
    own_engines: tuple[OwnEngine, OwnEngine]
    advice: Advice | None = None
    unchecked: dict[Value, Link] = field(default_factory=dict)
    _groups: dict[Value, _Group] = field(default_factory=dict)
    _figures: dict[Value, Figures] = field(default_factory=dict)
    _added: dict[Value, float] = field(default_factory=dict)
    _forms: dict[Value, Any] = field(default_factory=dict)

    @cached_property
    def links(self) -> list[Link]:
        return links_of(self.pair.left.graph, self.pair.right.graph, self.pair.matching)

    def add_feed(self, number: int, feeds: Sequence[Mapping[str, Any]], differs: bool) -> None:
        """`feeds` has A's and B's."""
        measured, is_first = measure(self.pair, self.links, feeds), not self._figures
        if differs and not measured.added:
            measured.added = self._bad_fusions(feeds)
        for value, figures in measured.figures.items():
            self._figures[value] = worst([figures, self._figures.get(value, figures)])
            self._forms.setdefault(value, measured.forms[value])
        for value, part in measured.added.items():
            self._added[value] = min(part.figures.snr_db, self._added.get(value, math.inf))
        self.unchecked |= {link.match.right: link for link in measured.unchecked}
        fresh = [own for own in _grouped(measured.added, number) if own.links[0].match.right not in self._groups]
        self._groups |= {group.links[0].match.right: group for group in fresh}
        if fresh:
            self._measure_effects(fresh, feeds[0], measured, advises=is_first and differs)

    def feeds_with_sources(self) -> set[int]:
        return {group.feed for group in self._groups.values()}

    def _bad_fusions(self, feeds: Sequence[Mapping[str, Any]]) -> dict[Value, Added]:
        """A runtime does not fuse ops whose results it must show. So ever longer chains of ops run whole."""
        pair = self.pair
        for size, offset in _WINDOWS if any(isinstance(engine, OutsideEngine) for engine in pair[:2]) else ():
            if pair.is_out_of_time:
                break
            borders = exposing.window_borders(pair.right.graph.program, size, offset)
            links = links_of(pair.left.graph, pair.right.graph, pair.matching, borders)
            if added := measure(pair, links, feeds, keeps_fusions=True).added:
                return added
        return {}

    def _measure_effects(
        self, groups: list[_Group], feed: Mapping[str, Any], measured: Measurement, advises: bool
    ) -> None:
        left, right = self.own_engines
        hybrids = Hybrids(self.pair, left, [part.link for part in measured.added.values()], feed, measured)
        fitting = [group for group in groups if all(map(hybrids.fits, group.links))]
        work = sum(map(size_in_bytes, measured.forms.values())) + _WORK_OF_ANY_OP * (len(left.graph.ops) + 1)
        work += sum(map(size_in_bytes, left.graph.stored.values())) // 4
        chosen = sorted(fitting, key=lambda own: own.figures.snr_db)[: max(_WORK_FOR_EFFECTS // work, _FEWEST_EFFECTS)]
        for number, effect in hybrids.each_snr_db([group.links for group in chosen]):
            chosen[number].effect = effect
            if self.pair.is_out_of_time:
                return
        if advises:
            ranked = [(group.links, group.is_fatal) for group in self._ranked()]
            self.advice = advise(left.graph, right, self.links, ranked, hybrids)

    def _ranked(self) -> list[_Group]:
        def rank(group: _Group) -> tuple[Any, ...]:
            """One whose effect is not known comes before those that are known to have none."""
            if group.effect is None:
                return 1, group.figures.snr_db
            return (2, group.figures.snr_db) if group.effect == math.inf else (0, group.effect)

        return sorted(self._groups.values(), key=rank)

    @cached_property
    def _namer(self) -> Namer:
        harmless = (op for link in self.links if link.match.right not in self._added for op in link.ops)
        return Namer(self.pair.left.graph, self.pair.right.graph, self.pair.matching, harmless)

    def tensors(self) -> list[TensorPair]:
        left, right, found = self.pair.left.graph, self.pair.right.graph, []
        for link in self.links:
            value = link.match.right
            is_source = value in self._added and link.ops
            op = self._namer.principal(link.ops, link.left_ops) if is_source else right.makers.get(value)
            names = left.tensor_name(link.match.left), right.tensor_name(value)
            maker = (right.name(op), op.kind) if op else (names[1], "input")
            shape = list(getattr(self._forms[value], "shape", ()))
            matched_by = link.match.matched_by if names[0] == names[1] or not right.is_output(value) else "structure"
            figures = (*self._figures[value], self._added.get(value, math.inf))
            found.append(TensorPair(*names, *maker, shape, matched_by, right.is_output(value), *figures))
        return found

    def sources(self) -> list[Source]:
        left, right, found = self.pair.left.graph, self.pair.right.graph, []
        places = {link.match.right: place for place, link in enumerate(self.links)}
        for group in self._ranked():
            ops = [op for link in group.links for op in link.ops]
            left_ops = [op for link in group.links for op in link.left_ops]
            op = self._namer.principal(ops, left_ops)
            cause = max((part.cause for part in group.parts), key=lambda own: (bool(own.detail), bool(own.name)))
            source = Source(
                name=right.name(op),
                op=op.kind,
                tensor=places[group.links[0].match.right],
                ops=list(map(right.name, ops)),
                replaces=list(map(left.name, left_ops)),
                cause=cause.name,
                feed=group.feed + 1,
                max_error=group.figures.max_error,
                snr_db=group.figures.snr_db,
                effect_snr_db=group.effect,
                detail=cause.detail,
            )
            found.append(source)
        return found
