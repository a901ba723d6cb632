"""How PyTorch names axes, and gives a value for each of them."""

from collections.abc import Sequence

from reprokit.ir.types import ShapeError
from reprokit.loops import Tensor
from reprokit.ops.rules import Ints, normalize_axes, normalize_axis
from reprokit.ops.shapes import reshape

Dims = int | Sequence[int] | None
PerAxis = int | Sequence[int]


def axis_of(x: Tensor, dim: int) -> int:
    """A tensor without axes takes the dims 0 and -1, as if it were a vector."""
    return normalize_axis(dim, max(x.ndim, 1))


def as_vector(x: Tensor) -> Tensor:
    """`x` with at least one axis."""
    return x if x.ndim else reshape(x, (1,))


def flat(x: Tensor) -> Tensor:
    return reshape(x, (x.size,))


def listed_axes(x: Tensor, dim: Dims) -> Ints:
    """None stands for all the axes, and an empty list for none."""
    axes = normalize_axes([dim] if isinstance(dim, int) else dim, max(x.ndim, 1))
    return tuple(axes) if x.ndim else ()


def reduced_axes(x: Tensor, dim: Dims) -> Ints:
    """To most reductions an empty list means all the axes too."""
    return listed_axes(x, dim if isinstance(dim, int) else dim or None)


def per_axis(value: PerAxis, rank: int) -> Ints:
    """One number holds for every axis."""
    values = (value,) if isinstance(value, int) else tuple(value)
    if len(values) not in (1, rank):
        raise ShapeError(f"{list(values)} should have one number, or one for each of {rank} axes.")
    return values * rank if len(values) == 1 else values


def batched(x: Tensor, rank: int) -> Tensor:
    """As [batch, channels, *space] with `rank` spatial axes. The batch axis may be missing."""
    if x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(f"It needs an operand of rank {rank + 1} or {rank + 2}, not {x!r}.")
    return x if x.ndim == rank + 2 else reshape(x, (1, *x.shape))


def batched_like(y: Tensor, x: Tensor, rank: int) -> Tensor:
    """`y` without its batch axis, if `x` came without one."""
    return y if x.ndim == rank + 2 else reshape(y, y.shape[1:])
