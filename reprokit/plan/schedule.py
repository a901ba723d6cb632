"""Scheduling one kernel: the order of its loops, which loop is vectorized, and which operands are packed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from reprokit.ir.types import DType, int16, int32
from reprokit.loops import Buffer, Cast, Expr, Select, Store, Var, clip, constant
from reprokit.loops.expressions import BINDERS, make, postorder, zero_bits
from reprokit.loops.reductions import LANES
from reprokit.loops.simplify import (
    affine,
    bounds,
    constant_divisor,
    floor_divide,
    integer,
    remainder,
    rewrite,
    terms_of,
    unravel,
    within,
)
from reprokit.loops.tensors import loaded_tensors
from reprokit.plan.chunking import unroll
from reprokit.plan.kernels import Kernel, Options

_LEAST_VECTOR = 8
_LEAST_TILED_WORK = 2048
_LEAST_COMPRESSION = 3
_MOST_UNROLLED_PRODUCTS = 64
MOST_TRANSPOSED = 4
"""The most loads that a kernel transposes in registers."""
_MOST_STACKED = 1 << 16


class Placement(NamedTuple):
    """Where a stored tensor's elements lie in a flat buffer."""

    buffer: Buffer
    strides: Sequence[int]
    widened: DType | None = None
    """The tensor's dtype, if the buffer has a narrower one."""

    @classmethod
    def dense(cls, buffer: Buffer, shape: Sequence[int], order: Sequence[int] | None = None) -> Placement:
        """`order` lists the axes from the outermost in memory to the innermost."""
        order = range(len(shape)) if order is None else order
        strides = {axis: math.prod(shape[inner] for inner in order[place + 1 :]) for place, axis in enumerate(order)}
        return cls(buffer, [strides.get(axis, 0) for axis in range(len(shape))])

    def position(self, index: Sequence[Expr]) -> Expr:
        return affine(zip(index, self.strides, strict=True))

    def load(self, index: Sequence[Expr]) -> Expr:
        stored = self.buffer[self.position(index)] if self.buffer.size else zero_bits(self.buffer.dtype)
        return Cast(self.widened or stored.dtype, stored)


def stride_in(position: Expr, axis: Expr) -> int | None:
    """How far `position` moves with each step of `axis`; None if that is not constant."""
    terms = terms_of(position)[0]
    return None if any(axis in term.free and term is not axis for term in terms) else terms.get(axis, 0)


def _substituted(expressions: Sequence[Expr], replacements: dict[Any, Expr]) -> list[Expr]:
    return [rewrite(expression, replacements) for expression in expressions]


class Tiling(NamedTuple):
    contraction: Expr
    batch: list[Var]
    rows: list[Var]
    columns: list[Var]


def _size(axes: Sequence[Var]) -> int:
    return math.prod(axis.size for axis in axes)


def _is_sliding(operand: Expr) -> bool:
    """Whether it is a window over a buffer, as in a convolution. Packing it would copy every window."""
    stored = sum(buffer.size for buffer in loaded_tensors([operand]))
    return 2 * stored <= math.prod(variable.size for variable in operand.free)


def find_tiling(axes: Sequence[Var], value: Expr, options: Options) -> Tiling | None:
    binders = [node for node in postorder([value]) if node.op in BINDERS]
    if len(binders) != 1 or binders[0].op != "contract":
        return None
    depth, left, right = binders[0].args
    rows, columns = (
        [axis for axis in axes if axis in a.free and axis not in b.free] for a, b in ((left, right), (right, left))
    )
    batch = [axis for axis in axes if axis not in {*rows, *columns}]
    is_sliding = _size(columns) < _LEAST_VECTOR and _is_sliding(left)
    is_depthwise = _size(batch) > 1 or depth.size <= _MOST_UNROLLED_PRODUCTS  # type: ignore[attr-defined]
    if _size(columns) == 1 and ("select" in (left.op, right.op) or (is_sliding and is_depthwise)):
        return None
    # Idle lanes cost less than packing the windows would.
    keeps_sides = is_sliding and options.panel_width is not None
    if _size(columns) < _LEAST_VECTOR and _size(rows) > _size(columns) and not keeps_sides:
        rows, columns = columns, rows
    is_large = keeps_sides or (_size(rows) >= options.least_tile[0] and _size(columns) >= options.least_tile[1])
    if not is_large or _size(axes) * depth.size < _LEAST_TILED_WORK:  # type: ignore[attr-defined]
        return None
    return Tiling(binders[0], batch, rows, columns)


def preferred_order(axes: Sequence[Var], value: Expr) -> list[Var]:
    """The order in which the kernel's largest operand lies in memory."""
    best: tuple[int, list[Var]] = (0, list(axes))
    for node in postorder([value]):
        if node.op == "load" and node.value.size > best[0]:
            strides = {axis: abs(stride_in(node.args[0], axis) or 0) for axis in axes}
            if all(strides.values()):
                best = node.value.size, sorted(axes, key=lambda axis: -strides[axis])
            elif 1 in strides.values() and all(axis in node.free for axis in axes):
                best = node.value.size, sorted(axes, key=lambda axis: strides[axis] == 1)
    return best[1] if best[1] and best[1][-1].size >= _LEAST_VECTOR else list(axes)


def is_stored_across(axes: Sequence[Var], value: Expr, tiling: Tiling | None) -> bool:
    """Whether a kernel that stores in the order of `axes` would have to scatter or gather most of its elements."""
    if tiling is not None:
        return min(_size(tiling.rows), _size(tiling.columns)) >= _LEAST_VECTOR and axes[-1] not in set(tiling.columns)
    nodes = list(postorder([value]))
    if (lane := preferred_order(axes, value)[-1]) is axes[-1] or any(node.op in BINDERS for node in nodes):
        return False
    across = [x for x in nodes if x.op == "load" and axes[-1] in x.free and stride_in(x.args[0], lane) == 1]
    is_regular = all(stride_in(x.args[0], axes[-1]) and within(x.args[0], x.value.size) for x in across)
    return not is_regular or len(across) > MOST_TRANSPOSED


def fits_16_bits(value: Expr) -> bool:
    return value.dtype is int32 and int16.limits[0] <= bounds(value)[0] and bounds(value)[1] <= int16.limits[1]


def moves_within_pairs(position: Expr, depth: Var) -> bool:
    """Whether `position` grows by one from each even step of `depth` to the next step."""
    pair = Var("pair", -(-depth.size // 2))
    even, odd = (rewrite(position, {depth: affine([(pair, 2)], parity)}) for parity in (0, 1))
    return affine([(odd, 1), (even, -1)]) is integer(1)


def _split_axes(axes: list[Var], parts: list[Expr]) -> tuple[list[Var], list[Expr]]:
    """Turn a division of a loop variable into two loops."""
    for node in postorder(parts):
        divisor = constant_divisor(node, "floor_divide") or constant_divisor(node, "remainder")
        for place, axis in enumerate(axes if divisor else ()):
            step = terms_of(node.args[0])[0].get(axis, 0)
            inner = divisor // step if step > 0 and divisor % step == 0 else 0
            if (_LEAST_VECTOR if place == len(axes) - 1 else 2) <= inner < axis.size and axis.size % inner == 0:
                pair = [Var("i", axis.size // inner), Var("i", inner)]
                replaced = _substituted(parts, {axis: affine(zip(pair, (inner, 1), strict=True))})
                return _split_axes([*axes[:place], *pair, *axes[place + 1 :]], replaced)
    return axes, parts


def _merge_axes(axes: list[Var], parts: list[Expr]) -> tuple[list[Var], list[Expr]]:
    """Collapse adjacent loops over which every access is contiguous."""
    sums = [terms_of(node)[0] for node in postorder(parts) if node.op == "affine"]
    alone = {*parts, *(argument for node in postorder(parts) if node.op != "affine" for argument in node.args)}
    runs: list[list[Var]] = []
    for axis in axes:
        outer = runs[-1][-1] if runs else axis
        if runs and not {outer, axis} & alone and all(s.get(outer, 0) == s.get(axis, 0) * axis.size for s in sums):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    merged = [Var("i", _size(run)) for run in runs]
    replacements = {
        axis: joined if axis is run[-1] else integer(0)
        for run, joined in zip(runs, merged, strict=True)
        for axis in run
    }
    return merged, _substituted(parts, replacements)


def _runs_along_memory(node: Expr) -> bool:
    axis = node.args[0]
    accesses = (inner for inner in postorder(node.args[1:]) if inner.op in ("load", "element") and axis in inner.free)
    return all(stride_in(access.args[-1], axis) == 1 for access in accesses)


def with_rows_clamped(value: Expr, lane: Var) -> Expr:
    """Where a row is either all inside its buffer or all outside, clamp its number once, so that loads need no mask."""

    def clamp(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op != "load" or not stride_in(args[0], lane) or within(args[0], node.value.size):
            return None
        length = math.gcd(node.value.size, *(step for term, step in terms_of(args[0])[0].items() if term is not lane))
        row = floor_divide(args[0], length)
        if lane in row.free:
            return None
        return node.value[
            rewrite(clip(row, 0, node.value.size // length - 1) * length + remainder(args[0], length), {})
        ]

    return rewrite(value, {}, clamp)


def _repacked(operand: Expr, order: Sequence[Var], add: Callable[[Kernel], None]) -> Placement:
    placement = Placement.dense(Buffer(operand.dtype, [_size(order)]), [axis.size for axis in order])
    add(map_kernel(order, placement.buffer, placement.position(order), operand))
    return placement


def with_constants_transposed(
    axes: Sequence[Var], value: Expr, add: Callable[[Kernel], None], is_constant: Callable[[Expr], bool]
) -> Expr:
    """Transpose constants at setup where a vector would have to gather them, as in a depthwise convolution."""

    def transpose(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op != "load" or (stride_in(args[0], axes[-1]) or 0) < 2 or not is_constant(node):
            return None
        order = [v for v in postorder(args) if isinstance(v, Var) and v is not axes[-1] and v.size > 1] + [axes[-1]]
        is_worth_packing = len(order) == len(node.free) and _size(order) <= node.value.size < _size(axes)
        return _repacked(node, order, add).load(order) if is_worth_packing else None

    return rewrite(value, {}, transpose) if axes and axes[-1].size >= _LEAST_VECTOR else value


def map_kernel(axes: Sequence[Var], buffer: Buffer, position: Expr, value: Expr) -> Kernel:
    parts = _substituted([position, value], {axis: integer(0) for axis in axes if axis.size == 1})
    kept = [axis for axis in axes if axis.size > 1]

    def is_short(node: Expr) -> bool:
        size = node.args[0].size  # type: ignore[attr-defined]
        most = _MOST_UNROLLED_PRODUCTS if node.op == "contract" else LANES
        if size > most or size * sum(1 for _ in postorder(node.args[1:])) > 32 * most:
            return False
        is_per_row = not kept or kept[-1] not in node.free
        return node.op == "contract" or size < _LEAST_VECTOR or not (is_per_row or _runs_along_memory(node))

    if any(node.op in BINDERS for node in postorder([value])):
        parts[1] = unroll(parts[1], is_short)
    kept, (position, value) = _merge_axes(*_split_axes(kept, parts))
    value = with_rows_clamped(value, kept[-1]) if kept else value
    outer = [node for node in postorder([value]) if node.op in ("reduce", "stage") and node.free <= set(kept)]
    depths = [max((place + 1 for place, axis in enumerate(kept) if axis in node.free), default=0) for node in outer]
    rows = max((depth for depth in depths if depth < len(kept)), default=None)
    if rows is None and outer and (not kept or kept[-1].size < _LEAST_VECTOR or all(map(_runs_along_memory, outer))):
        rows = len(kept)
    return Kernel(tuple(kept), Store(buffer, position, value), rows=rows)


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
    return _repacked(padded, panels, add).load(_live((batch, number, depth, place), panels))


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
        order = (batch, row, even)
        left = _repacked(left, order, add).load(_live(order, order))
    panel, pair, lane = Var("panel", -(-column.size // width)), Var("pair", even.size // 2), Var("lane", 2 * width)
    (place, parity), order = unravel(lane, (width, 2)), (batch, panel, pair, lane)
    inside = affine([(panel, width), (place, 1)])
    packed = narrowed(rewrite(right, {column: inside}), affine([(pair, 2), (parity, 1)]), inside < column.size)
    (number, place), (step, parity) = unravel(column, (panel.size, width)), unravel(even, (pair.size, 2))
    right = _repacked(packed, order, add).load(_live((batch, number, step, affine([(place, 2), (parity, 1)])), order))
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
    axes = batch, row, column = tuple(Var(name, _size(part)) for name, part in zip("bmn", tiling[1:], strict=True))
    done: dict[Expr, Expr] = {}
    for part, joined in zip(tiling[1:], axes, strict=True):
        done.update(zip(part, unravel(joined, (axis.size for axis in part)), strict=True))
    depth, left, right = _substituted(tiling.contraction.args, done)
    assert isinstance(depth, Var)
    if column in left.free:
        left, right = right, left

    if options.panel_width is not None and fits_16_bits(left) and fits_16_bits(right):
        depth, left, right = _in_pairs((depth, left, right), axes, options.panel_width(int32, column.size), add)
    elif options.panel_width is not None:
        if not _is_separable(left, depth, row):
            order = (batch, row, depth)
            left = _repacked(left, order, add).load(_live(order, order))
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
    return Kernel(axes, Store(buffer, *_substituted([position, value], done)), contraction=contraction)
