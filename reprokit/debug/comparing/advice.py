"""Choosing the few ops to keep in A's precision, by measuring what keeping them gains."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from reprokit.debug.comparing.effects import Hybrids
from reprokit.debug.comparing.engines import OwnEngine
from reprokit.debug.comparing.graphs import Graph
from reprokit.debug.comparing.links import QUANTIZATION, Link
from reprokit.debug.comparing.result import Advice
from reprokit.ir.dialect import dialect_of
from reprokit.ir.graph import Op, Value
from reprokit.progress import report_progress

_COUNTS = (1, 2, 4, 8)
_LEAST_GAIN_DB, _ENOUGH_OF_BEST_GAIN = 0.5, 0.8


class _Choices:
    """A set of links to keep is named by their results."""

    def __init__(self, links: Sequence[Link], added: Collection[Value]) -> None:
        self._links, self._added = {link.match.right: link for link in links}, added
        self._users: dict[Value, list[Link]] = defaultdict(list)
        for link in links:
            for origin in link.origins:
                self._users[origin].append(link)

    def _producer(self, link: Link) -> Link | None:
        """The link whose result this one converts, or this one if it is no conversion."""
        while link.is_conversion:
            if link.origins[0] not in self._links:
                return None
            link = self._links[link.origins[0]]
        return link

    def _consumers(self, link: Link) -> list[Link]:
        users = self._users[link.match.right]
        return [found for user in users for found in (self._consumers(user) if user.is_conversion else [user])]

    def _is_removed(self, link: Link, kept: Collection[Value]) -> bool:
        """Tools convert a tensor as long as any op next to it has the lower precision."""
        if not link.is_conversion:
            return link.match.right in kept
        return all(own.match.right in kept for own in filter(None, [self._producer(link), *self._consumers(link)]))

    def remaining(self, kept: Collection[Value]) -> list[Link]:
        return [
            link
            for link in self._links.values()
            if link.match.right in self._added and not self._is_removed(link, kept)
        ]

    def for_groups(self, groups: Sequence[Sequence[Link]]) -> Iterator[frozenset[Value]]:
        """Their own ops, and then also those after them, without which their results are still converted."""
        links = [link for group in groups for link in group]
        own = frozenset(found.match.right for link in links if (found := self._producer(link)))
        yield own
        yield own.union(found.match.right for link in links if link.is_conversion for found in self._consumers(link))

    def left_ops(self, kept: Collection[Value]) -> list[Op]:
        """A quantizer takes the place of a Relu after the op, so that is kept too."""
        producers = ((link, self._producer(link)) for link in self._links.values())
        return [op for link, own in producers if own and own.match.right in kept for op in link.left_ops]


def advise(
    left: Graph,
    right: OwnEngine,
    links: Sequence[Link],
    ranked: Sequence[tuple[Sequence[Link], bool]],
    hybrids: Hybrids,
) -> Advice | None:
    """`ranked` has the links of each source, and whether it ruins the outputs by itself."""
    lowered = [(group, is_fatal) for group, is_fatal in ranked if any(link.precision for link in group)]
    added = {link.match.right for group, _ in ranked for link in group}
    if not lowered or not all(hybrids.fits(link) for group, _ in ranked for link in group):
        return None
    choices, groups = _Choices(links, added), [group for group, _ in lowered]
    # Keeping some of the ops that lose everything gains nothing while others are left.
    fatal = max((number for number, (_, is_fatal) in enumerate(lowered, 1) if is_fatal), default=0)
    counts = [fatal + count for count in (0, *_COUNTS) if 0 < fatal + count <= max(len(groups) // 2, fatal, 1)]
    options = list(dict.fromkeys(kept for count in counts for kept in choices.for_groups(groups[:count]) if kept))
    before, results = hybrids.snr_db(choices.remaining(()), right), {}
    for done, kept in enumerate(options):
        report_progress("Measuring the gain of keeping ops", done, len(options))
        results[kept] = hybrids.snr_db(choices.remaining(kept), right)
    if not (best := max(results.values(), default=before)) > before + _LEAST_GAIN_DB:
        return None
    floor = max(before, min(best, 0)) if math.isfinite(best) else before
    enough = best if math.isinf(best) or best <= 0 else floor + _ENOUGH_OF_BEST_GAIN * (best - floor)
    kept = min((own for own, after in results.items() if after >= enough), key=len)
    ops = sorted({left.position(op): op for op in choices.left_ops(kept)}.items())
    if not ops:
        return None
    is_quantized = any(link.precision == QUANTIZATION for group in groups for link in group)
    usage, argument = dialect_of(left.program).keeping_precision([op for _, op in ops], is_quantized)
    return Advice([left.name(op) for _, op in ops], before, results[kept], usage, argument)
