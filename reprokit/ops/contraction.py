"""Sums of products: matmul, convolution and einsum."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from reprokit import loops
from reprokit.errors import ProgramError
from reprokit.ir.types import ShapeError
from reprokit.loops import Expr, Select, Tensor, Var, compute
from reprokit.loops.expressions import Extent
from reprokit.loops.reductions import product_of
from reprokit.loops.tensors import broadcast_index, broadcast_shapes, may_equal, same_extent
from reprokit.ops.lowering import value_of
from reprokit.ops.pooling import Window
from reprokit.ops.reduction import sum_
from reprokit.ops.rules import Ints, core_op
from reprokit.ops.shapes import broadcast_to, flip, is_inside, move_axis, pad, reshape, transpose
from reprokit.ops.transposed import Geometry, by_phases
from reprokit.ops.undefined import ARITHMETIC

_MOST_CHECKED_TAPS = 9
_LEAST_WORK_FOR_PHASES = 1 << 16


@core_op(traits=ARITHMETIC)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if not a.ndim or not b.ndim or not may_equal(a.shape[-1], b.shape[-2:][0]):
        raise ShapeError(f"{a!r} cannot be contracted with {b!r}. Transpose or reshape an operand.")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()

    def element(*index: Var) -> Expr:
        k, outer = loops.reduce_axis(a.shape[-1]), index[: len(batch)]
        row, column = index[len(batch) : len(batch) + len(rows)], index[len(batch) + len(rows) :]
        left = a[[*broadcast_index(a.shape[:-2], outer), *row, k]]
        return loops.contract(left, b[[*broadcast_index(b.shape[:-2], outer), k, *column]], k)

    return compute((*batch, *rows, *columns), element)


def swap_last_axes(x: Tensor) -> Tensor:
    return transpose(x, axes=(*range(x.ndim - 2), -1, -2))


@core_op(traits=ARITHMETIC)
def conv(
    x: Tensor,
    weights: Tensor,
    *,
    strides: Ints = (),
    before: Ints = (),
    after: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
) -> Tensor:
    """`x` is [batch, channels, *space] and `weights` is [filters, channels / groups, *kernel].

    The contraction runs over the kernel's positions in row-major order, with channels innermost.
    """
    return _convolve(x, weights, (strides, before, after, dilations), groups)


def _convolve(
    x: Tensor,
    weights: Tensor,
    geometry: tuple[Ints, Ints, Ints, Ints],
    groups: int,
    is_real: Callable[[Sequence[Expr]], Expr] | None = None,
) -> Tensor:
    """`is_real` is false at zeros that were inserted into `x`. There an infinite or NaN weight adds nothing."""
    fits = x.ndim == weights.ndim > 2 and groups > 0 and may_equal(x.shape[1], weights.shape[1] * groups)
    if not fits or not may_equal(weights.shape[0] % groups, 0):
        raise ShapeError(f"{x!r} cannot be convolved with {weights!r} in {groups} groups.")
    window = Window.of(x.shape[2:], weights.shape[2:], *geometry)
    padded = pad(x, before=(0, 0, *window.before), after=(0, 0, *window.after))
    filters, channels = weights.shape[0] // groups, weights.shape[1]
    # With one small filter for each group, a bounds check costs less than a padded copy of the input.
    taps = product_of(weights.shape[1:])
    is_checked_in_place = same_extent(filters, 1) and isinstance(taps, int) and taps <= _MOST_CHECKED_TAPS

    def element(batch: Var, group: Var, filter_: Var, *position: Var) -> Expr:
        kernel, channel = window.axes(), loops.reduce_axis(channels)
        plane = (batch, group * channels + channel)
        if is_checked_in_place:
            index = window.index(position, kernel)
            value = Select(is_inside(index, window.space), x[[*plane, *index]], 0)
        else:
            value = padded[[*plane, *window.padded_index(position, kernel)]]
        weight = weights[[group * filters + filter_, channel, *kernel]]
        if is_real is not None:
            weight = Select(is_real(window.index(position, kernel)) | (abs(weight) < math.inf), weight, 0)
        return loops.contract(value, weight, [*kernel, channel])

    grouped = compute((x.shape[0], groups, filters, *window.output), element)

    def ungrouped(batch: Var, filter_: Var, *position: Var) -> Expr:
        return grouped[[batch, filter_ // filters, filter_ % filters, *position]]

    return compute((x.shape[0], weights.shape[0], *window.output), ungrouped)


def transposed_extents(space: Ints, kernel: Ints, strides: Ints, dilations: Ints, extra: Ints) -> list[int]:
    """The extents of a transposed convolution's result, before any padding is taken off."""
    parts = zip(space, kernel, strides, dilations, extra or (0,) * len(space), strict=True)
    return [(extent - 1) * stride + (size - 1) * dilation + 1 + more for extent, size, stride, dilation, more in parts]


def conv_transpose(
    x: Tensor,
    weights: Tensor,
    strides: Ints,
    before: Sequence[int],
    output: Sequence[int],
    dilations: Ints,
    groups: int,
) -> Tensor:
    """A convolution of `x`, spread out with zeros, with the flipped kernel.

    `weights` is [channels, filters / groups, *kernel].
    """
    channels, filters, *kernel = weights.shape
    reach = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]

    def source_of(position: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
        offsets = [place - extra + low for place, extra, low in zip(position, reach, before, strict=True)]
        source = [offset // stride for offset, stride in zip(offsets, strides, strict=True)]
        present = is_inside(source, x.shape[2:])
        for offset, stride in zip(offsets, strides, strict=True):
            present &= offset % stride == 0
        return present, source

    def spread(batch: Var, channel: Var, *position: Var) -> Expr:
        present, source = source_of(position)
        return Select(present, x[[batch, channel, *source]], 0)

    dense = compute((*x.shape[:2], *(size + extra for size, extra in zip(output, reach, strict=True))), spread)
    grouped = reshape(flip(weights, range(2, weights.ndim)), (groups, channels // groups, filters, *kernel))
    swapped = transpose(grouped, axes=(0, 2, 1, *range(3, grouped.ndim)))
    # The zeros are no part of the op's definition, so an infinite weight must not turn them into NaN.
    is_finite = not weights.dtype.is_float or (weights.is_constant and np.isfinite(value_of(weights)).all())
    turned = reshape(swapped, (groups * filters, channels // groups, *kernel))
    is_large = turned.size * math.prod(output) * x.shape[0] >= _LEAST_WORK_FOR_PHASES and channels >= 4 * groups
    if is_large and is_finite and weights.dtype.is_float and max(strides) > 1 and x.shape[1] == channels:
        offsets = [extra - low for extra, low in zip(reach, before, strict=True)]
        steps = reshape(move_axis(move_axis(grouped, 1, -1), 1, -1), (groups, -1, filters))
        signs = np.flip(np.signbit(value_of(weights)), tuple(range(2, weights.ndim))).reshape(grouped.shape)
        signs = np.moveaxis(signs, (1, 2), (-2, -1)).reshape(steps.shape)
        if (result := by_phases(x, steps, signs, Geometry(kernel, strides, dilations, offsets), output)) is not None:
            return result
    return _convolve(dense, turned, ((), (), (), dilations), groups, None if is_finite else lambda at: source_of(at)[0])


class _Term(NamedTuple):
    """A tensor in an einsum, and the letter of each of its axes."""

    tensor: Tensor
    letters: list[str]


def _letters(subscripts: str, rank: int) -> list[str]:
    """The axes under an ellipsis get names that no letter has, numbered from the last."""
    head, ellipsis, tail = subscripts.partition("...")
    count = rank - len(head) - len(tail)
    if count < 0 or (count and not ellipsis) or not all(map(str.isalpha, head + tail)):
        raise ShapeError(f"The einsum term {subscripts!r} does not fit a tensor of rank {rank}.")
    return [*head, *(f".{number}" for number in reversed(range(count))), *tail]


def _parse_einsum(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Term], list[str]]:
    """The operands as terms, and the letters of the output."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    pairs = zip(operands, inputs.split(","), strict=True)
    terms = [_Term(operand, _letters(subscripts, operand.ndim)) for operand, subscripts in pairs]
    uses = [letter for term in terms for letter in term.letters]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in uses if letter.isalpha() and uses.count(letter) == 1))
    under_ellipsis = len({letter for letter in uses if not letter.isalpha()}) if "..." in output else 0
    wanted = _letters(output, len(output.replace("...", "")) + under_ellipsis)
    if not set(wanted) <= set(uses) or len(set(wanted)) < len(wanted):
        raise ProgramError(f"The output of the einsum {equation!r} repeats an axis, or has one that no operand has.")
    return terms, wanted


def _extents_of(terms: Sequence[_Term]) -> dict[str, Extent]:
    """The axes of one letter broadcast against each other."""
    shapes: dict[str, list[tuple[Extent]]] = {}
    for tensor, letters in terms:
        for letter, extent in zip(letters, tensor.shape, strict=True):
            shapes.setdefault(letter, []).append((extent,))
    return {letter: broadcast_shapes(*found)[0] for letter, found in shapes.items()}


def _combine(terms: Sequence[_Term], kept: list[str], summed: list[str], extents: Mapping[str, Extent]) -> _Term:
    """One term with its axes in another order, or the contraction of two."""

    def element(*index: Var) -> Expr:
        inner = [loops.reduce_axis(extents[letter]) for letter in summed]
        variables = dict(zip(kept + summed, (*index, *inner), strict=True))
        values = [tensor[[variables[letter] for letter in letters]] for tensor, letters in terms]
        return loops.contract(values[0], values[1], inner) if len(values) == 2 else values[0]

    return _Term(compute([extents[letter] for letter in kept], element), kept)


@core_op(traits=ARITHMETIC)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    """Contracts left to right. An axis is summed as soon as no later operand and no output has it."""
    terms, wanted = _parse_einsum(equation, operands)
    extents = _extents_of(terms)
    result, *pending = (
        _Term(broadcast_to(tensor, [extents[letter] for letter in letters]), letters) for tensor, letters in terms
    )
    if not pending:
        summed = [letter for letter in extents if letter not in wanted]
        gathered = _combine([result], wanted + summed, [], extents).tensor
        return sum_(gathered, axes=tuple(range(len(wanted), gathered.ndim))) if summed else gathered
    while pending:
        factor = pending.pop(0)
        present = list(dict.fromkeys(result.letters + factor.letters))
        needed = set(wanted).union(*(term.letters for term in pending))
        kept = [letter for letter in present if letter in needed] if pending else wanted
        result = _combine([result, factor], kept, [letter for letter in present if letter not in needed], extents)
    return result.tensor
