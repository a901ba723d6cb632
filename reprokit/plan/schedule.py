"""Scheduling one kernel: the order of its loops, which loop is vectorized, and whether it is tiled."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from reprokit.ir.types import DType, int16, int32
from reprokit.loops import Buffer, Cast, Expr, Store, Var, clip
from reprokit.loops.expressions import BINDERS, postorder, zero_bits
from reprokit.loops.reductions import LANES
from reprokit.loops.simplify import (
    affine,
    bounds,
    constant_divisor,
    integer,
    rewrite,
    terms_of,
    within,
)
from reprokit.loops.tensors import loaded_tensors
from reprokit.plan.chunking import unroll
from reprokit.plan.kernels import Kernel, Options

_LEAST_VECTOR = 8
_LEAST_TILED_WORK = 2048
_MOST_UNROLLED_PRODUCTS = 64
MOST_TRANSPOSED = 4
"""The most loads that a kernel transposes in registers."""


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


def substituted(expressions: Sequence[Expr], replacements: dict[Any, Expr]) -> list[Expr]:
    return [rewrite(expression, replacements) for expression in expressions]


class Tiling(NamedTuple):
    contraction: Expr
    batch: list[Var]
    rows: list[Var]
    columns: list[Var]


def points_in(axes: Sequence[Var]) -> int:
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
    is_sliding = points_in(columns) < _LEAST_VECTOR and _is_sliding(left)
    is_depthwise = points_in(batch) > 1 or depth.size <= _MOST_UNROLLED_PRODUCTS  # type: ignore[attr-defined]
    if points_in(columns) == 1 and ("select" in (left.op, right.op) or (is_sliding and is_depthwise)):
        return None
    # Idle lanes cost less than packing the windows would.
    keeps_sides = is_sliding and options.panel_width is not None
    if points_in(columns) < _LEAST_VECTOR and points_in(rows) > points_in(columns) and not keeps_sides:
        rows, columns = columns, rows
    is_large = keeps_sides or (points_in(rows) >= options.least_tile[0] and points_in(columns) >= options.least_tile[1])
    if not is_large or points_in(axes) * depth.size < _LEAST_TILED_WORK:  # type: ignore[attr-defined]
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
        return min(points_in(tiling.rows), points_in(tiling.columns)) >= _LEAST_VECTOR and axes[-1] not in set(
            tiling.columns
        )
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
                replaced = substituted(parts, {axis: affine(zip(pair, (inner, 1), strict=True))})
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
    merged = [Var("i", points_in(run)) for run in runs]
    replacements = {
        axis: joined if axis is run[-1] else integer(0)
        for run, joined in zip(runs, merged, strict=True)
        for axis in run
    }
    return merged, substituted(parts, replacements)


def _runs_along_memory(node: Expr) -> bool:
    axis = node.args[0]
    accesses = (inner for inner in postorder(node.args[1:]) if inner.op in ("load", "element") and axis in inner.free)
    return all(stride_in(access.args[-1], axis) == 1 for access in accesses)


def with_rows_clamped(value: Expr, lane: Var) -> Expr:
    """Where a row is either all inside its buffer or all outside, clamp its number once, so that loads need no mask."""

    def clamp(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op != "load" or not stride_in(args[0], lane) or within(args[0], node.value.size):
            return None
        terms, offset = terms_of(args[0])
        step, size = terms.pop(lane), node.value.size
        length = math.gcd(size, *terms.values())
        row = affine([(term, scale // length) for term, scale in terms.items()], offset // length)
        if not within(place := affine([(lane, step)], offset % length), length):
            return None
        return node.value[rewrite(clip(row, 0, size // length - 1) * length + place, {})]

    return rewrite(value, {}, clamp)


def repacked(operand: Expr, order: Sequence[Var], add: Callable[[Kernel], None]) -> Placement:
    placement = Placement.dense(Buffer(operand.dtype, [points_in(order)]), [axis.size for axis in order])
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
        is_worth_packing = len(order) == len(node.free) and points_in(order) <= node.value.size < points_in(axes)
        return repacked(node, order, add).load(order) if is_worth_packing else None

    return rewrite(value, {}, transpose) if axes and axes[-1].size >= _LEAST_VECTOR else value


def map_kernel(axes: Sequence[Var], buffer: Buffer, position: Expr, value: Expr) -> Kernel:
    parts = substituted([position, value], {axis: integer(0) for axis in axes if axis.size == 1})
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
