"""Finding the distinct items of a tensor, which are its slices along the first axis."""

from typing import NamedTuple

from reprokit import loops
from reprokit.ir.types import int64
from reprokit.loops import Cast, Select, Tensor, compute
from reprokit.loops.reducers import order_key
from reprokit.loops.reductions import coordinates
from reprokit.ops import indexing, ordering, shapes


class Groups(NamedTuple):
    firsts: Tensor
    """For each group, the position of its first item."""
    inverse: Tensor
    """For each item, the number of its group."""
    counts: Tensor


def rows_at(x: Tensor, positions: Tensor) -> Tensor:
    """The items at positions that are known to be in range."""
    return compute((*positions.shape, *x.shape[1:]), lambda i, *rest: x[[positions[i], *rest]])


def runs(is_new: Tensor) -> Groups:
    """The groups of neighbours, given which items start one."""
    starts = ordering.true_positions(is_new)
    counts = compute(starts.shape, lambda g: Select(g + 1 < starts.size, starts[g + 1], is_new.size) - starts[g])
    return Groups(starts, ordering.cumsum(Cast(int64, is_new), axis=0) - 1, counts)


def distinct_items(items: Tensor) -> Groups:
    """The groups of equal items, in rising order. All NaNs are equal."""
    count, rest = items.shape[0], items.shape[1:]
    width = items.size // max(count, 1)
    keys = compute((count, width), lambda i, c: order_key(items[[i, *coordinates(c, rest)]]))
    # Stable sorts from the last column to the first put the items in lexicographic order.
    order = shapes.arange(count)
    for column in reversed(range(width)):
        order = rows_at(order, ordering.argsort(compute((count,), lambda i, c=column, o=order: keys[o[i], c])))
    c = loops.reduce_axis(width)
    found = runs(compute((count,), lambda i: (i == 0) | loops.any(keys[order[i], c] != keys[order[i - 1], c], c)))
    inverse = indexing.scatter_rows(found.inverse, order, found.inverse, 1, "none")
    return Groups(rows_at(order, found.firsts), inverse, found.counts)
