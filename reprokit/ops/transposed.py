"""Transposed convolution.

Its bits are those of a convolution of the input, spread out with zeros, with the flipped kernel. Where the strides
allow, they are reached without multiplying those zeros.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reprokit import loops
from reprokit.loops import Constant, Expr, Select, Tensor, Var, compute
from reprokit.loops.reductions import CONTRACTION_BLOCK, coordinates
from reprokit.ops.shapes import linear_index, pad

_ABSENT = -1


class Geometry(NamedTuple):
    """For each spatial axis. `offsets` are those of the first input in the spread-out one."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    offsets: Sequence[int]


class _Term(NamedTuple):
    """One product of a contraction, for the outputs at one *phase*: their position modulo the strides."""

    channel: int
    """Absent for a factor of +0.0."""
    shifts: Sequence[int]
    """From the output's position divided by the strides to the input's."""
    steps: range
    """Those of the whole contraction that it stands for: one, a run of inserted zeros, or none for padding."""


def _blocks(geometry: Geometry, channels: int, phase: Sequence[int]) -> list[list[_Term]]:
    """The blocks of the contraction that have an input in them.

    Products with zeros change a sum only from -0.0 to +0.0, and do so if any of them is +0.0. So one term can stand for
    a whole run of them, and a run at the start of a block needs none.
    """
    shifts: list[list[int] | None] = []
    for tap in itertools.product(*map(range, geometry.kernel)):
        parts = zip(phase, tap, *geometry[1:], strict=True)
        pairs = [divmod(own + place * dilation - offset, stride) for own, place, stride, dilation, offset in parts]
        shifts.append(None if any(rest for _, rest in pairs) else [shift for shift, _ in pairs])
    blocks, length = [], len(shifts) * channels
    for start in range(0, length, CONTRACTION_BLOCK):
        terms: list[_Term] = []
        every = range(start, min(start + CONTRACTION_BLOCK, length))
        for shift, grouped in itertools.groupby(every, lambda step: shifts[step // channels]):
            steps = list(grouped)
            if shift is not None:
                terms += [_Term(step % channels, shift, range(step, step + 1)) for step in steps]
            elif terms:
                terms.append(_Term(_ABSENT, terms[-1].shifts, range(steps[0], steps[-1] + 1)))
        blocks += [terms] if terms else []
    return blocks


def _lookup(table: Sequence[Sequence[int]], row: Expr, column: Expr) -> Expr:
    """The clip changes nothing, but shows the planner the range of the values."""
    array = np.array(table, np.int64)
    return loops.clip(Constant(array)[row, column], int(array.min()), int(array.max()))


def _factors(weights: Tensor, signs: np.ndarray, blocks: Sequence[Sequence[_Term]]) -> Tensor:
    """[groups, blocks, terms, filters]. A run of zeros takes -1 if all its weights are negative, and 1 otherwise."""
    groups, length, filters = weights.shape
    runs = list(dict.fromkeys([range(0), *(t.steps for terms in blocks for t in terms if t.channel == _ABSENT)]))
    are_negative = Constant(np.stack([signs[:, run.start : run.stop].all(1) for run in runs], 1))
    places = {run: length + place for place, run in enumerate(runs)}
    table = [[places[t.steps] if t.channel == _ABSENT else t.steps.start for t in terms] for terms in blocks]

    def element(group: Var, block: Var, term: Var, filter_: Var) -> Expr:
        step = _lookup(table, block, term)
        sign = Select(are_negative[group, step - length, filter_], loops.constant(-1, weights.dtype), 1)
        return Select(step < length, weights[group, step, filter_], sign)

    return compute((groups, len(blocks), len(blocks[0]), filters), element)


def by_phases(
    x: Tensor, weights: Tensor, signs: np.ndarray, geometry: Geometry, output: Sequence[int]
) -> Tensor | None:
    """Each block of each phase as a contraction of its own, or None where that would save little.

    `weights` is [groups, steps of the contraction, filters], finite and constant. `signs` has its sign bits.
    """
    (groups, length, filters), strides = weights.shape, geometry.strides
    channels = x.shape[1] // groups
    of_phases = [_blocks(geometry, channels, phase) for phase in itertools.product(*map(range, strides))]
    blocks = [terms for own in of_phases for terms in own]
    longest = max(map(len, blocks))
    if 3 * len(blocks) * longest > 2 * len(of_phases) * length:
        return None
    blocks = [[*terms, *[_Term(_ABSENT, terms[0].shifts, range(0))] * (longest - len(terms))] for terms in blocks]
    shifts = np.array([[term.shifts for term in terms] for terms in blocks])
    counts = [-(-extent // stride) for extent, stride in zip(output, strides, strict=True)]
    before = -shifts.min((0, 1))
    after = shifts.max((0, 1)) + counts - x.shape[2:]
    # The further channel holds the factors of +0.0.
    padded = pad(x, before=(0, 0, *before.tolist()), after=(0, 1, *after.tolist()))
    factors = _factors(weights, signs, blocks)
    sources = [[term.channel for term in terms] for terms in blocks]

    def block_sum(batch: Var, group: Var, block: Var, filter_: Var, *position: Var) -> Expr:
        term = loops.reduce_axis(longest)
        moved = [i + _lookup(shifts[..., axis] + before[axis], block, term) for axis, i in enumerate(position)]
        channel = _lookup(sources, block, term)
        channel = loops.clip(Select(channel == _ABSENT, x.shape[1], group * channels + channel), 0, x.shape[1])
        value = padded[[batch, channel, *moved]]
        return loops.contract(value, factors[group, block, term, filter_], term)

    sums = compute((x.shape[0], groups, len(blocks), filters, *counts), block_sum)
    most, numbers = max(map(len, of_phases)), itertools.count()
    table = [[*(next(numbers) for _ in own), *[_ABSENT] * (most - len(own))] for own in of_phases]

    def element(batch: Var, filter_: Var, *position: Var) -> Expr:
        phase = linear_index([i % stride for i, stride in zip(position, strides, strict=True)], tuple(strides))
        place = [i // stride for i, stride in zip(position, strides, strict=True)]
        group, own = coordinates(filter_, (groups, filters))
        terms = []
        for block in (_lookup(table, phase, loops.constant(column, "int64")) for column in range(most)):
            terms.append(Select(block >= 0, sums[[batch, group, loops.maximum(block, 0), own, *place]], 0))
        total = sum(terms[1:], terms[0])
        # A block of zeros sums to +0.0, which changes the total in the same way wherever it comes.
        return total + 0.0 if most < math.ceil(length / CONTRACTION_BLOCK) else total

    return compute((x.shape[0], groups * filters, *output), element)
