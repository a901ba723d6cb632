"""Splitting a contraction with few results over its blocks of 256 steps, which the numerics contract keeps apart."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce

from reprokit.backends.cuda.renderer import BLOCK_THREADS, BUSY_BLOCKS
from reprokit.backends.cuda.tiles import LEAST_SPAN
from reprokit.loops import Block, Buffer, Expr, For, Select, Store, Var, constant
from reprokit.loops.expressions import make, postorder
from reprokit.loops.reductions import CONTRACTION_BLOCK
from reprokit.loops.simplify import affine, integer, rewrite, unravel
from reprokit.plan.kernels import Kernel
from reprokit.plan.schedule import Placement, map_kernel

_MOST_PARTIAL_SUMS = 1 << 26
_ADDED_AT_ONCE = 32


def _size(axes: Sequence[Var]) -> int:
    return math.prod(axis.size for axis in axes)


def _is_busy(kernel: Kernel) -> bool:
    if kernel.contraction is None:
        return _size(kernel.axes) >= BUSY_BLOCKS * BLOCK_THREADS
    batch, row, column = (axis.size for axis in kernel.axes)
    return batch * -(-row // LEAST_SPAN) * -(-column // LEAST_SPAN) >= 2 * BUSY_BLOCKS


def split_contractions(kernel: Kernel) -> list[Kernel]:
    """Kernels that compute each block's sum in parallel, and then ones that add those sums in order."""
    if kernel.is_sequential or _is_busy(kernel):
        return [kernel]
    kernels: list[Kernel] = []
    sums: dict[Expr, Expr] = {}
    for node in postorder([kernel.store.value], enter_binders=False):
        if node.op != "contract":
            continue
        is_tiled = node is kernel.contraction
        axes = [axis for axis in kernel.axes if is_tiled or axis in node.free]
        block = Var("block", -(-node.args[0].size // CONTRACTION_BLOCK))  # type: ignore[attr-defined]
        if block.size > 1 and block.size * _size(axes) <= _MOST_PARTIAL_SUMS:
            partials = Placement.dense(
                Buffer(node.dtype, [block.size * _size(axes)]), [axis.size for axis in (block, *axes)]
            )
            kernels.append(_block_sums(node, block, axes, partials, is_tiled))
            sums[node] = _in_order(partials, block.size, axes, kernels)
    if not kernels:
        return [kernel]
    position, value = kernel.store.parts(Expr)
    return [*kernels, map_kernel(kernel.axes, kernel.store.buffer, position, rewrite(value, sums))]


def _block_sums(node: Expr, block: Var, axes: Sequence[Var], partials: Placement, is_tiled: bool) -> Kernel:
    depth, *factors = node.args
    step = Var("k", CONTRACTION_BLOCK)
    k = affine([(block, CONTRACTION_BLOCK), (step, 1)])
    done: dict[Expr, Expr] = {depth: k}
    # Past the end of the contraction, -0.0 times +0.0 leaves every sum as it is.
    left, right = (
        Select(k < depth.size, rewrite(factor, done), constant(zero, node.dtype))  # type: ignore[attr-defined]
        for factor, zero in zip(factors, (-0.0, 0.0), strict=True)
    )
    position, value = partials.position([block, *axes]), make("contract", node.dtype, (step, left, right))
    if not is_tiled:
        return map_kernel([block, *axes], partials.buffer, position, value)
    batch, row, column = axes
    batches = Var("b", block.size * batch.size)
    joined: dict[Expr, Expr] = dict(zip((block, batch), unravel(batches, (block.size, batch.size)), strict=True))
    position, value = rewrite(position, joined), rewrite(value, joined)
    return Kernel((batches, row, column), Store(partials.buffer, position, value), contraction=value)


def _in_order(partials: Placement, count: int, axes: Sequence[Var], kernels: list[Kernel]) -> Expr:
    """The sum of the blocks' sums, from the first. All but the last few are added by a loop, in a new kernel."""

    def plus(total: Expr, first: Expr, many: int) -> Expr:
        return reduce(operator.add, (partials.load([first + block, *axes]) for block in range(many)), total)

    total = partials.load([integer(0), *axes])
    rounds, rest = divmod(count - 1, _ADDED_AT_ONCE)
    if rounds:
        totals = Placement.dense(Buffer(total.dtype, [_size(axes)]), [axis.size for axis in axes])

        def store(value: Expr) -> Store:
            return Store(totals.buffer, totals.position(axes), rewrite(value, {}))

        loop = For(rounds, lambda i: store(plus(totals.load(axes), i * _ADDED_AT_ONCE + 1, _ADDED_AT_ONCE)))
        kernels.append(Kernel(tuple(axes), Block(store(total), loop), is_sequential=True))
        total = totals.load(axes)
    return plus(total, integer(count - rest), rest)
