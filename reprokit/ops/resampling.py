"""Interpolation. Positions that follow from shapes are found while planning, with basic float64 operations."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np

from reprokit import loops
from reprokit.ir.types import ShapeError, float32, int64
from reprokit.loops import Cast, Constant, Expr, Select, Tensor, Var, compute
from reprokit.loops.expressions import arithmetic_type
from reprokit.ops.rules import replaced
from reprokit.ops.shapes import is_inside


def cubic_weight(distance: Any, a: float, where: Callable[..., Any] = Select) -> Any:
    """Keys' kernel with the coefficient `a`, for a distance that is not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _table_of(positions: np.ndarray, extent: int) -> Tensor:
    return Constant(np.clip(positions, 0, extent - 1).astype(np.int64))


def _read_at(x: Tensor, index: Sequence[Var], axis: int, position: Expr) -> Expr:
    """The position is already in range, but comes from a table. Clipping it gives the planner a provable bound."""
    return x[replaced(index, axis, loops.clip(position, 0, x.shape[axis] - 1))]


def pick(x: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    table = _table_of(positions, x.shape[axis])
    shape = replaced(x.shape, axis, len(positions))
    return compute(shape, lambda *index: _read_at(x, index, axis, table[index[axis]]))


def interpolate(
    x: Tensor,
    axis: int,
    positions: np.ndarray,
    cubic: float | None = None,
    stretch: float = 1,
    exclude_outside: bool = False,
) -> Tensor:
    """Linear, or cubic with the given coefficient. `stretch` widens the kernel against aliasing. Edges repeat."""
    reach, extent = math.ceil((1 if cubic is None else 2) * stretch), x.shape[axis]
    taps = np.floor(positions)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(taps - positions[:, None]) / stretch
    weights = np.maximum(1 - distance, 0) if cubic is None else cubic_weight(distance, cubic, np.where)
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < extent))
    if exclude_outside or stretch != 1:
        weights = weights / np.array([math.fsum(row) or 1 for row in weights]).reshape(-1, 1)
    dtype = arithmetic_type(x.dtype) if x.dtype.is_float else float32
    sources, factors = _table_of(taps.T, extent), Constant(weights.astype(dtype.numpy).T)

    def element(*index: Var) -> Expr:
        tap = loops.reduce_axis(2 * reach)
        value = Cast(dtype, _read_at(x, index, axis, sources[tap, index[axis]]))
        # A neighbour that has no weight must not pass on its infinity as a NaN.
        return loops.sum(Select(factors[tap, index[axis]] == 0, -0.0, value * factors[tap, index[axis]]), tap)

    return compute(replaced(x.shape, axis, len(positions)), element)


def sample_terms(
    read: Callable[[list[Expr]], Expr], position: Sequence[Expr], cubic: float | None = None
) -> list[Expr]:
    """The weighted neighbours of a position that is data. `read` takes whole coordinates, which may lie outside."""
    taps = []
    for coordinate in position:
        below = loops.floor(coordinate)
        fraction, whole = coordinate - below, loops.clip(Cast(int64, below), -(2**40), 2**40)
        if cubic is None:
            taps.append([(whole, 1 - fraction), (whole + 1, fraction)])
        else:
            taps.append([(whole + offset, cubic_weight(abs(fraction - offset), cubic)) for offset in range(-1, 3)])
    return [
        math.prod((weight for _, weight in corner), start=read([index for index, _ in corner]))
        for corner in product(*taps)
    ]


def sample(read: Callable[[list[Expr]], Expr], position: Sequence[Expr], cubic: float | None = None) -> Expr:
    first, *others = sample_terms(read, position, cubic)
    return sum(others, first)


def _brought_inside(coordinate: Expr, extent: int, padding: str, align_corners: bool) -> Expr:
    if padding == "reflection":
        low, span = (0, extent - 1) if align_corners else (-0.5, extent)
        coordinate = low + span - abs(abs(coordinate - low) % (2 * span) - span) if span else coordinate * 0
    return coordinate if padding == "zeros" else loops.clip(coordinate, 0, extent - 1)


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    """`x` is [batch, channels, *space]. The last axis of `grid` holds coordinates from -1 to 1, the last axis first."""
    space = x.shape[2:]
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], len(space)):
        raise ShapeError(f"The grid {grid!r} does not fit {x!r}.")

    def position(batch: Var, *at: Var, axis: int) -> Expr:
        extent, relative = space[axis], grid[[batch, *at, len(space) - 1 - axis]] + 1
        coordinate = relative / 2 * (extent - 1) if align_corners else (relative * extent - 1) / 2
        # In cubic mode the padding is applied to each tap, not to the coordinate.
        return coordinate if mode == "cubic" else _brought_inside(coordinate, extent, padding, align_corners)

    positions = [compute(grid.shape[:-1], functools.partial(position, axis=axis)) for axis in range(len(space))]

    def element(batch: Var, channel: Var, *at: Var) -> Expr:
        def read(index: list[Expr]) -> Expr:
            if mode == "cubic" and padding != "zeros":
                pairs = zip(index, space, strict=True)
                index = [_index_brought_inside(i, extent, padding, align_corners) for i, extent in pairs]
            return Select(is_inside(index, space), x[[batch, channel, *index]], 0)

        here = [coordinates[[batch, *at]] for coordinates in positions]
        if mode == "nearest":
            return read([Cast(int64, loops.rint(coordinate)) for coordinate in here])
        return sample(read, here, -0.75 if mode == "cubic" else None)

    return compute((*x.shape[:2], *grid.shape[1:-1]), element)


def _index_brought_inside(index: Expr, extent: int, padding: str, align_corners: bool) -> Expr:
    if padding == "border":
        return loops.clip(index, 0, extent - 1)
    period = max(2 * extent - 2 * align_corners, 1)
    return loops.minimum(index % period, period - (not align_corners) - index % period)
