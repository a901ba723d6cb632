"""Matrix products and convolutions."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from reprokit import loops
from reprokit.errors import ProgramError
from reprokit.loops import Expr, Select, Tensor, Var, compute
from reprokit.loops.tensors import broadcast_index, broadcast_shapes, may_equal, same_extent
from reprokit.ops.lowering import value_of
from reprokit.ops.pooling import Window
from reprokit.ops.reduction import sum_
from reprokit.ops.rules import Ints, core_op
from reprokit.ops.shapes import broadcast_to, flip, is_inside, pad, reshape, transpose


@core_op
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if not a.ndim or not b.ndim or not may_equal(a.shape[-1], b.shape[-2:][0]):
        raise ProgramError(f"{a!r} cannot be contracted with {b!r}. Transpose or reshape an operand.")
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


@core_op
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
    """Where `is_real` is false for a position of `x`, a weight that is not finite is left out."""
    fits = x.ndim == weights.ndim > 2 and groups > 0 and may_equal(x.shape[1], weights.shape[1] * groups)
    if not fits or not may_equal(weights.shape[0] % groups, 0):
        raise ProgramError(f"{x!r} cannot be convolved with {weights!r} in {groups} groups.")
    window = Window.of(x.shape[2:], weights.shape[2:], *geometry)
    padded = pad(x, before=(0, 0, *window.before), after=(0, 0, *window.after))
    filters, channels = weights.shape[0] // groups, weights.shape[1]

    def element(n: Var, group: Var, f: Var, *position: Var) -> Expr:
        kernel, c = window.axes(), loops.reduce_axis(channels)
        if same_extent(filters, 1):
            # With one filter to a group, each element is used too few times to repay a padded copy.
            index = window.index(position, kernel)
            value = Select(is_inside(index, window.space), x[[n, group * channels + c, *index]], 0)
        else:
            value = padded[[n, group * channels + c, *window.padded_index(position, kernel)]]
        weight = weights[[group * filters + f, c, *kernel]]
        if is_real is not None:
            weight = Select(is_real(window.index(position, kernel)) | (abs(weight) < math.inf), weight, 0)
        return loops.contract(value, weight, [*kernel, c])

    grouped = compute((x.shape[0], groups, filters, *window.output), element)
    shape = (x.shape[0], weights.shape[0], *window.output)
    return compute(shape, lambda n, f, *position: grouped[[n, f // filters, f % filters, *position]])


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
        offsets = [p - extra + low for p, extra, low in zip(position, reach, before, strict=True)]
        source = [offset // stride for offset, stride in zip(offsets, strides, strict=True)]
        present = is_inside(source, x.shape[2:])
        for offset, stride in zip(offsets, strides, strict=True):
            present &= offset % stride == 0
        return present, source

    def spread(n: Var, c: Var, *position: Var) -> Expr:
        present, source = source_of(position)
        return Select(present, x[[n, c, *source]], 0)

    dense = compute((*x.shape[:2], *(size + extra for size, extra in zip(output, reach, strict=True))), spread)
    grouped = reshape(flip(weights, range(2, weights.ndim)), (groups, channels // groups, filters, *kernel))
    swapped = transpose(grouped, axes=(0, 2, 1, *range(3, grouped.ndim)))
    # The zeros are no part of the op's definition, so an infinite weight must not turn them into NaN.
    is_finite = not weights.dtype.is_float or (weights.is_constant and np.isfinite(value_of(weights)).all())
    turned = reshape(swapped, (groups * filters, channels // groups, *kernel))
    return _convolve(dense, turned, ((), (), (), dilations), groups, None if is_finite else lambda at: source_of(at)[0])


def _letters(term: str, rank: int) -> list[str]:
    """The axes of one einsum term. Those under an ellipsis are numbered from the last."""
    head, ellipsis, tail = term.partition("...")
    count = rank - len(head) - len(tail)
    if count < 0 or (count and not ellipsis) or not (head + tail + "a").isalpha():
        raise ProgramError(f"The einsum term {term!r} does not fit a tensor of rank {rank}.")
    return [*head, *(f".{n}" for n in reversed(range(count))), *tail]


@core_op
def einsum(*operands: Tensor, equation: str) -> Tensor:
    """Contracts left to right. An axis is summed as soon as no later operand and no output has it."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [_letters(term, x.ndim) for term, x in zip(inputs.split(","), operands, strict=True)]
    everything = [letter for term in terms for letter in term]
    extents = {
        letter: broadcast_shapes(
            *(
                (n,)
                for term, x in zip(terms, operands, strict=True)
                for own, n in zip(term, x.shape, strict=True)
                if own == letter
            )
        )[0]
        for letter in everything
    }
    if not arrow:
        output = "..." + "".join(
            sorted(letter for letter in extents if everything.count(letter) == 1 and len(letter) == 1)
        )
    hidden = sum(len(letter) > 1 for letter in extents) * ("..." in output)
    wanted = _letters(output, len(output.replace("...", "")) + hidden)
    if not set(wanted) <= extents.keys() or len(set(wanted)) < len(wanted):
        raise ProgramError(f"The output of the einsum {equation!r} repeats an axis, or has one that no operand has.")

    def over(letters: list[str], factors: list[tuple[Tensor, list[str]]], summed: list[str]) -> Tensor:
        def element(*index: Var) -> Expr:
            at = dict(zip(letters, index, strict=True)) | {
                letter: loops.reduce_axis(extents[letter]) for letter in summed
            }
            values = [x[[at[letter] for letter in term]] for x, term in factors]
            return (
                loops.contract(values[0], values[1], [at[letter] for letter in summed])
                if len(values) == 2
                else values[0]
            )

        return compute([extents[letter] for letter in letters], element)

    full = [
        (broadcast_to(x, [extents[letter] for letter in term]), term) for x, term in zip(operands, terms, strict=True)
    ]
    if len(full) == 1:
        letters = wanted + [letter for letter in extents if letter not in wanted]
        gathered = over(letters, full, [])
        return sum_(gathered, axes=tuple(range(len(wanted), len(letters)))) if len(letters) > len(wanted) else gathered
    result = full[0]
    for position, factor in enumerate(full[1:], start=2):
        present = list(dict.fromkeys(result[1] + factor[1]))
        later = {letter for term in (*terms[position:], wanted) for letter in term}
        kept = wanted if position == len(full) else [letter for letter in present if letter in later]
        result = over(kept, [result, factor], [letter for letter in present if letter not in later]), kept
    return result[0]
