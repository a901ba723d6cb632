"""Making the kernel of a tiled contraction, with its operands packed as the tiles read them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from reprokit.ir.types import int16, int32
from reprokit.loops import Buffer, Cast, Expr, Select, Store, Var, constant
from reprokit.loops.expressions import make, postorder
from reprokit.loops.simplify import (
    affine,
    bounds,
    constant_divisor,
    floor_divide,
    integer,
    rewrite,
    terms_of,
    unravel,
    within,
)
from reprokit.loops.tensors import loaded_tensors
from reprokit.plan.kernels import Kernel, Options
from reprokit.plan.schedule import Tiling, fits_16_bits, moves_within_pairs, points_in, repacked, stride_in, substituted

_LEAST_COMPRESSION = 3
_MOST_STACKED = 1 << 16


def _is_separable(operand: Expr, depth: Expr, other: Expr) -> bool:
    """Whether the operand is a load whose address is a sum of parts that do not depend on both `depth` and `other`."""
    if operand.op != "load" or not within(operand.args[0], operand.value.size):
        return False
    return not any(term.free >= {depth, other} for term in terms_of(operand.args[0])[0])


def _is_compressed(operand: Expr, elements: int, is_constant: Callable[[Expr], bool]) -> bool:
    """Whether a constant operand is computed from far fewer bytes than it has, as weights of 4 bits are."""
    buffers = set(loaded_tensors([operand]))
    is_decoded = operand.op != "load" and any(buffer.dtype.is_integer for buffer in buffers)
    stored = sum(buffer.size * buffer.dtype.itemsize for buffer in buffers)
    return is_decoded and is_constant(operand) and stored * _LEAST_COMPRESSION <= elements * operand.dtype.itemsize


def _with_loads_in_panels(operand: Expr, axes: Sequence[Var], width: int, add: Callable[[Kernel], None]) -> Expr:
    """Lay out each constant that a compressed operand is decoded from in panels, in its own dtype.

    That is possible where an address follows the depth in steps of several elements, such as a byte's or a block's.
    """
    batch, depth, column = axes

    def repack(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op != "load" or column not in node.free or loaded_tensors(args):
            return None
        parts = [term for term in terms_of(args[0])[0] if depth in term.free]
        steps = [
            1 if x is depth else constant_divisor(x, "floor_divide") * any(arg is depth for arg in x.args)
            for x in parts
        ]
        if not all(steps):
            return None
        step = math.gcd(*steps) or depth.size
        line = Var("line", -(-depth.size // step))
        placed = _in_panels(rewrite(node, {depth: affine([(line, step)])}), (batch, line, column), width, add)
        return rewrite(placed, {line: floor_divide(depth, step)})

    return rewrite(operand, {}, repack)


def _in_panels(operand: Expr, axes: Sequence[Var], width: int, add: Callable[[Kernel], None]) -> Expr:
    """A load from a copy of `operand` in which each panel of columns is contiguous, and padded with zeros."""
    batch, depth, column = axes
    panel, lane = Var("panel", -(-column.size // width)), Var("lane", width)
    inside = affine([(panel, width), (lane, 1)])
    padded = rewrite(Select(inside < column.size, rewrite(operand, {column: inside}), constant(0, operand.dtype)), {})
    panels = (batch, panel, depth, lane)
    number, place = unravel(column, (panel.size, width))
    return repacked(padded, panels, add).load(_live((batch, number, depth, place), panels))


def _live(variables: Sequence[Expr], order: Sequence[Var]) -> list[Expr]:
    return [integer(0) if axis.size == 1 else variable for variable, axis in zip(variables, order, strict=True)]


def _as_stack(operand: Expr, batch: Var, is_constant: Callable[[Expr], bool]) -> tuple[Var, Expr, Expr]:
    """The axis along which the operand's matrices are stacked, which of them a batch takes, and the operand on it.

    That axis is the batch itself, unless data chooses among constant matrices, as in a mixture of experts. Those are
    then packed once, and not gathered in every run.
    """
    addresses = [node.args[0] for node in postorder([operand]) if node.op == "load"]
    choices = {term for address in addresses for term in terms_of(address)[0] if not is_constant(term)}
    if len(choices) == 1 and (choice := choices.pop()).free <= {batch} and within(choice, _MOST_STACKED):
        stack = Var("stack", bounds(choice)[1] + 1)
        stacked = rewrite(operand, {choice: stack})
        if is_constant(stacked) and batch not in stacked.free:
            return stack, choice, stacked
    return batch, batch, operand


def _in_pairs(
    contraction: Sequence[Expr], axes: Sequence[Var], width: int, add: Callable[[Kernel], None]
) -> tuple[Var, Expr, Expr]:
    """The factors as loads of int16 in which two steps lie side by side, for one instruction to multiply and add."""
    (batch, row, column), (depth, left, right) = axes, contraction
    assert isinstance(depth, Var)
    even = Var("k", depth.size + depth.size % 2)

    def narrowed(factor: Expr, step: Expr, is_inside: Any = True) -> Expr:
        stored = factor.args[0] if factor.op == "cast" and factor.args[0].dtype is int16 else Cast(int16, factor)
        return rewrite(Select(is_inside & (step < depth.size), rewrite(stored, {depth: step}), 0), {})

    left = narrowed(left, even)
    if not (_is_separable(left, even, row) and moves_within_pairs(left.args[0], even)):
        rows = (batch, row, even)
        left = repacked(left, rows, add).load(_live(rows, rows))
    panel, pair, lane = Var("panel", -(-column.size // width)), Var("pair", even.size // 2), Var("lane", 2 * width)
    (place, parity), order = unravel(lane, (width, 2)), (batch, panel, pair, lane)
    inside = affine([(panel, width), (place, 1)])
    packed = narrowed(rewrite(right, {column: inside}), affine([(pair, 2), (parity, 1)]), inside < column.size)
    (number, place), (step, parity) = unravel(column, (panel.size, width)), unravel(even, (pair.size, 2))
    right = repacked(packed, order, add).load(_live((batch, number, step, affine([(place, 2), (parity, 1)])), order))
    return even, Cast(int32, left), Cast(int32, right)


def tiled_kernel(
    tiling: Tiling,
    buffer: Buffer,
    position: Expr,
    value: Expr,
    options: Options,
    add: Callable[[Kernel], None],
    is_constant: Callable[[Expr], bool],
) -> Kernel:
    """`add` takes the kernels that pack operands, which must run first."""
    axes = batch, row, column = tuple(Var(name, points_in(part)) for name, part in zip("bmn", tiling[1:], strict=True))
    done: dict[Expr, Expr] = {}
    for part, joined in zip(tiling[1:], axes, strict=True):
        done.update(zip(part, unravel(joined, (axis.size for axis in part)), strict=True))
    depth, left, right = substituted(tiling.contraction.args, done)
    assert isinstance(depth, Var)
    if column in left.free:
        left, right = right, left

    if options.panel_width is not None and fits_16_bits(left) and fits_16_bits(right):
        depth, left, right = _in_pairs((depth, left, right), axes, options.panel_width(int32, column.size), add)
    elif options.panel_width is not None:
        if not _is_separable(left, depth, row):
            order = (batch, row, depth)
            left = repacked(left, order, add).load(_live(order, order))
        width = options.panel_width(left.dtype, column.size)
        stack, choice, right = _as_stack(right, batch, is_constant)
        is_ready = (
            _is_separable(right, depth, column) and stride_in(right.args[0], column) == 1 and column.size % width == 0
        )
        step = stride_in(right.args[0], depth) if is_ready else None
        if _is_compressed(right, stack.size * depth.size * column.size, is_constant):
            right = _with_loads_in_panels(right, (stack, depth, column), width, add)
        # The rows of a wide matrix map to the same cache sets, so packing pays off once they are read several times.
        elif step is None or (step > width and (is_constant(right) or (row.size > 16 and step % 256 == 0))):
            right = _in_panels(right, (stack, depth, column), width, add)
        right = rewrite(right, {stack: choice})
    contraction = done[tiling.contraction] = make("contract", left.dtype, (depth, left, right))
    return Kernel(axes, Store(buffer, *substituted([position, value], done)), contraction=contraction)
