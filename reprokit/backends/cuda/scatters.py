"""Running a scatter's updates in parallel: they are sorted by target, and one thread applies each target's in order."""

from __future__ import annotations

import math
from functools import partial

from reprokit.ir.types import int64
from reprokit.loops import Block, Buffer, Expr, For, If, Store, Var, minimum
from reprokit.loops.expressions import postorder
from reprokit.loops.simplify import affine, rewrite, terms_of, unravel
from reprokit.loops.statements import Statement, map_statement
from reprokit.ops.ordering import count_leading
from reprokit.plan.kernels import Kernel
from reprokit.plan.schedule import map_kernel

_LEAST_UPDATES = 64
_NUMBER_BITS = 31
"""An update is sorted as one integer: its target in the high bits, and its number in these."""
_MASK = (1 << _NUMBER_BITS) - 1
_RUNS_MERGED = 4


def _only_target(kernel: Kernel, body: Statement) -> Expr | None:
    """The one place that an iteration writes, if it sees nothing else of what other iterations write.

    A flag that is only ever set to one constant and never read does not count, since the order does not show in it.
    """
    if not all(isinstance(part, Store | If | Block) for part in body.walk()):
        return None
    stores = [part for part in body.walk() if isinstance(part, Store)]

    def is_flag(buffer: Buffer) -> bool:
        values = {store.value for store in stores if store.buffer is buffer}
        return len(values) == 1 and values.pop().op == "const" and buffer not in set(kernel.read)

    targets = {(store.buffer, store.indices[0]) for store in stores if not is_flag(store.buffer)}
    if len(targets) != 1:
        return None
    buffer, index = targets.pop()
    reads = (node for node in postorder(body.expressions()) if node.op == "load" and node.value is buffer)
    return index if all(node.args[0] is index for node in reads) else None


def parallel_scatter(kernel: Kernel) -> list[Kernel]:
    loops, update = [], kernel.body
    while isinstance(update, For) and isinstance(update.variable.extent, int):
        loops.append(update.variable)
        update = update.body
    if (index := _only_target(kernel, update)) is None:
        return [kernel]
    terms = terms_of(index)[0]
    moving = frozenset[Var]().union(*(term.free for term in terms if not term.free.isdisjoint(loops)))
    # An axis that only shifts the target, such as the column of a row, needs no sorting and stays parallel.
    sorted_axes = [*(axis for axis in kernel.axes if axis in moving), *loops]
    count = math.prod(axis.size for axis in sorted_axes)
    if not moving or math.prod(loop.size for loop in loops) < _LEAST_UPDATES or count > _MASK:
        return [kernel]
    target = affine((term, scale) for term, scale in terms.items() if term.free <= moving)

    def at(number: Expr, expression: Expr) -> Expr:
        coordinates = unravel(number, (axis.size for axis in sorted_axes))
        return rewrite(expression, dict(zip(sorted_axes, coordinates, strict=True)))

    place = Var("update", count)
    # Targets that differ only in their dropped high bits share a thread, which is slower and still right.
    updates, kernels = _sorted(place, (at(place, target) & _MASK) << _NUMBER_BITS | place)

    def is_same_target(other: Expr) -> Expr:
        return (other >= 0) & (other < count) & (updates[other] >> _NUMBER_BITS == updates[place] >> _NUMBER_BITS)

    def apply(turn: Var, statement: Statement = update) -> Statement:
        number = updates[place + turn] & _MASK
        return map_statement(
            statement, lambda part: at(number, part) if isinstance(part, Expr) else part, partial(apply, turn)
        )

    body = If(~is_same_target(place - 1), For(count_leading(lambda i: is_same_target(place + i), count), apply))
    return [*kernels, Kernel((place, *(axis for axis in kernel.axes if axis not in moving)), body, is_sequential=True)]


def _sorted(place: Var, key: Expr) -> tuple[Buffer, list[Kernel]]:
    """A merge sort of distinct keys. In each pass a key finds its rank in the neighbouring runs by bisection."""
    count = place.size
    source, merged = Buffer(int64, [count]), Buffer(int64, [count])
    kernels, width = [map_kernel([place], source, place, key)], 1

    def smaller_keys(start: Expr) -> Expr:
        end = minimum(start + width, count)
        return count_leading(lambda i: (start + i < end) & (source[start + i] < source[place]), width)

    while width < count:
        run, first = place // width, place // (_RUNS_MERGED * width) * _RUNS_MERGED
        others = (first + (run + shift) % _RUNS_MERGED for shift in range(1, _RUNS_MERGED))
        rank = sum((smaller_keys(other * width) for other in others), first * width + place % width)
        kernels.append(Kernel((place,), Store(merged, rewrite(rank, {}), source[place])))
        source, merged, width = merged, source, width * _RUNS_MERGED
    return source, kernels
