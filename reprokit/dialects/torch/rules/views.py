"""Ops that give another view of a tensor's elements. Strides are invisible here, so a view is like its copy."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal

from reprokit import loops
from reprokit.dialects.torch.rules.axes import Dims, as_vector, axis_of, flat, listed_axes
from reprokit.dialects.torch.rules.creation import Size
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.traits import Arguments, fitted_by
from reprokit.errors import UnsupportedError
from reprokit.ir.graph import Op
from reprokit.ir.types import DType, ShapeError, format_shape
from reprokit.loops import Tensor, Var, compute
from reprokit.loops.tensors import broadcast_shapes
from reprokit.ops import shapes
from reprokit.ops.lowering import integers
from reprokit.ops.rules import normalize_axis, replaced

_MOST_PARTS = 1 << 16


def _shared_out(count: int, extents: Sequence[int]) -> list[int]:
    """Extents whose product is `count`, as near to the given ones as it allows. The first takes what is left."""
    result = []
    for extent in reversed(extents[1:]):
        result.append(math.gcd(extent, count) or 1)
        count //= result[-1]
    return [count, *reversed(result)][: len(extents)]


def refitted_shape(old: Sequence[int], new: Sequence[int], target: Sequence[int]) -> list[int]:
    """What `target` becomes when the shape that is viewed as it changes from `old` to `new`.

    Axes that split or merge into each other form a group, and each group is fitted on its own.
    """
    target = [math.prod(old) // max(-math.prod(target), 1) if extent == -1 else extent for extent in target]
    if len(old) != len(new) or not math.prod(old) or math.prod(old) != math.prod(target):
        return _shared_out(math.prod(new), target)
    ends = [{size: axis for axis, size in enumerate(accumulate(shape, int.__mul__), 1)} for shape in (old, target)]
    cuts = [(0, 0), *((axis, ends[1][size]) for size, axis in ends[0].items() if size in ends[1])]
    groups = [(new[low:high], target[first:last]) for (low, first), (high, last) in pairwise(cuts)]
    return [extent for source, extents in groups for extent in _shared_out(math.prod(source), extents)]


def _declared_shape(op: Op) -> Sequence[int] | None:
    shape = getattr(op.operands[0] and op.operands[0].type, "shape", None)
    return shape if shape is not None and all(isinstance(extent, int) for extent in shape) else None


def _fit_view(op: Op, arguments: Arguments) -> Arguments:
    name = "size" if "size" in op.attributes else "shape"
    if name not in op.attributes:
        return {}
    return {name: tuple(refitted_shape(_declared_shape(op) or (), arguments["x"].shape, arguments[name]))}


@aten("view{,_copy} _unsafe_view", fitted_by(_fit_view))
def view(x: Tensor, size: Size) -> Tensor:
    return shapes.reshape(x, size)


@aten("reshape", fitted_by(_fit_view))
def reshape(x: Tensor, shape: Size) -> Tensor:
    return shapes.reshape(x, shape)


@aten("view_as reshape_as")
def view_as(x: Tensor, other: Tensor) -> Tensor:
    return shapes.reshape(x, other.shape)


@aten("view{,_copy}.dtype")
def reinterpret(x: Tensor, dtype: DType) -> Tensor:
    if dtype.itemsize != x.dtype.itemsize:
        raise UnsupportedError(f"Viewing {x.dtype} as {dtype}, which has another width, is not supported.")
    return loops.bitcast(dtype, x)


@aten("flatten.using_ints ravel")
def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    first, end = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    return shapes.reshape(x, (*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]))


@aten("unflatten.int")
def unflatten(x: Tensor, dim: int, sizes: Size) -> Tensor:
    axis = normalize_axis(dim, x.ndim)
    return shapes.reshape(x, replaced(x.shape, axis, *shapes.reshape(shapes.arange(x.shape[axis]), sizes).shape))


@aten("unsqueeze{,_,_copy}")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    return shapes.expand_dims(x, axes=(dim,))


@aten("squeeze{,_,_copy}.{default,dim,dims}")
def squeeze(x: Tensor, dim: Dims = None) -> Tensor:
    """An axis whose extent is not 1 stays."""
    return shapes.squeeze(x, axes=tuple(axis for axis in listed_axes(x, dim) if x.shape[axis] == 1))


def _fit_expansion(op: Op, arguments: Arguments) -> Arguments:
    shape, size = arguments["x"].shape, list(op.attributes.get("size", ()))
    old = _declared_shape(op) or shape
    for axis in range(-min(len(shape), len(old), len(size)), 0):
        size[axis] = size[axis] if old[axis] == shape[axis] == 1 else shape[axis]
    return {"size": tuple(size)}


@aten("expand{,_copy} broadcast_to", fitted_by(_fit_expansion), ignored=["implicit"])
def expand(x: Tensor, size: Size) -> Tensor:
    kept = [-1] * (len(size) - x.ndim) + list(x.shape)
    return shapes.broadcast_to(x, [own if extent == -1 else extent for extent, own in zip(size, kept, strict=True)])


@aten("expand_as")
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return shapes.broadcast_to(x, other.shape)


@aten("permute{,_copy}")
def permute(x: Tensor, dims: Size) -> Tensor:
    return shapes.transpose(x, axes=tuple(dims))


@aten("transpose{,_copy}.int transpose_ swapdims")
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    first, second = axis_of(x, dim0), axis_of(x, dim1)
    return permute(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


@aten("swapaxes")
def swap_axes(x: Tensor, axis0: int, axis1: int) -> Tensor:
    return transpose(x, axis0, axis1)


@aten("t{,_,_copy} numpy_T matrix_H")
def reverse_axes(x: Tensor) -> Tensor:
    return permute(x, range(x.ndim)[::-1])


@aten("mT mH adjoint")
def transpose_matrices(x: Tensor) -> Tensor:
    return transpose(x, -2, -1) if x.ndim else x


@aten("{movedim,moveaxis}.{int,intlist}")
def move_axes(x: Tensor, source: int | Size, destination: int | Size) -> Tensor:
    old, new = (
        [axis_of(x, dim) for dim in ([dims] if isinstance(dims, int) else dims)] for dims in (source, destination)
    )
    moved, others = dict(zip(new, old, strict=True)), (axis for axis in range(x.ndim) if axis not in old)
    return permute(x, [moved[axis] if axis in moved else next(others, -1) for axis in range(x.ndim)])


@aten("slice{,_copy}.Tensor")
def slice_(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    if step < 1:
        raise ShapeError("A slice's step must be positive.")
    return shapes.slice_(x, axis=dim, start=start, stop=end, step=step)


def position_in(x: Tensor, dim: int, index: int) -> int:
    extent = x.shape[normalize_axis(dim, x.ndim)]
    if not -extent <= index < extent:
        raise ShapeError(f"The index {index} is out of range for axis {dim} of {x!r}.")
    return index % extent


@aten("select{,_copy}.int")
def select(x: Tensor, dim: int, index: int) -> Tensor:
    return shapes.squeeze(shapes.strided(x, dim, position_in(x, dim, index), 1), axes=(dim,))


@aten("narrow{,_copy} narrow.Tensor")
def narrow(x: Tensor, dim: int, start: int | Tensor, length: int) -> Tensor:
    extent = x.shape[normalize_axis(dim, x.ndim)]
    first = integers(start)[0] if isinstance(start, Tensor) else start
    first += extent * (first < 0)
    if first < 0 or first + length > extent:
        raise ShapeError(f"Axis {dim} of {x!r} does not have {length} elements from {first} on.")
    return shapes.strided(x, dim, first, length)


@aten("diagonal{,_copy}")
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    matrices, row, column = move_axes(x, (dim1, dim2), (-2, -1)), max(-offset, 0), max(offset, 0)
    count = max(min(matrices.shape[-2] - row, matrices.shape[-1] - column), 0)
    return compute((*matrices.shape[:-2], count), lambda *i: matrices[[*i[:-1], i[-1] + row, i[-1] + column]])


@aten("linalg_diagonal")
def diagonal_of_matrices(A: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return diagonal(A, offset, dim1, dim2)


@aten("unfold{,_copy}")
def unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    source, axis = as_vector(x), axis_of(x, dimension)
    if size > source.shape[axis] or step < 1:
        raise ShapeError(f"Axis {dimension} of {x!r} has no windows of {size} elements at steps of {step}.")
    shape = (*replaced(source.shape, axis, (source.shape[axis] - size) // step + 1), size)
    windows = compute(shape, lambda *i: source[replaced(i[:-1], axis, i[axis] * step + i[-1])])
    return windows if x.ndim else select(windows, 0, 0)


@aten("as_strided{,_copy}")
def as_strided(x: Tensor, size: Size, stride: Size, storage_offset: int | None = None) -> Tensor:
    """The strides count in `x` laid out in row-major order. The reader rearranges an `x` that is not."""

    def position(index: Sequence[Var | int]) -> Any:
        return sum((i * step for i, step in zip(index, stride, strict=True)), storage_offset or 0)

    last = position([extent - 1 for extent in size])
    if math.prod(size) and (min((*stride, storage_offset or 0)) < 0 or last >= x.size):
        raise UnsupportedError(f"A view of the shape {format_shape(size)} reaches memory outside {x!r}.")
    storage = flat(x)
    return compute(size, lambda *index: storage[position(index)])


def _parts(count: int) -> range:
    if count > _MOST_PARTS:
        raise UnsupportedError(f"It splits a tensor into more than {_MOST_PARTS:,} parts.")
    return range(count)


@aten("split_with_sizes{,_copy} unsafe_split_with_sizes")
def split_with_sizes(x: Tensor, split_sizes: Size, dim: int = 0) -> list[Tensor]:
    return shapes.split(x, dim, split_sizes)


@aten("{split,split_copy,unsafe_split}.Tensor split.sizes")
def split(x: Tensor, split_size: int | Size, dim: int = 0) -> list[Tensor]:
    if not isinstance(split_size, int):
        return shapes.split(x, dim, split_size)
    extent = x.shape[normalize_axis(dim, x.ndim)]
    sizes = [min(split_size, extent - part * split_size) for part in _parts(-(-extent // max(split_size, 1)))]
    return shapes.split(x, dim, sizes or [0])


@aten("chunk unsafe_chunk")
def chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    extent = x.shape[normalize_axis(dim, x.ndim)]
    return split(x, -(-extent // chunks) if extent else [0 for _ in _parts(chunks)], dim)


@aten("tensor_split.{sections,indices}")
def tensor_split(x: Tensor, sections: int | None = None, indices: Size = (), dim: int = 0) -> list[Tensor]:
    if sections is not None:
        size, longer = divmod(x.shape[normalize_axis(dim, x.ndim)], sections)
        indices = [part * size + min(part, longer) for part in _parts(sections)[1:]]
    return [slice_(x, dim, start, end) for start, end in pairwise([None, *indices, None])]


aten("vsplit.{int,array}")(lambda x, sections=None, indices=(): tensor_split(x, sections, indices, 0))
aten("hsplit.{int,array}")(lambda x, sections=None, indices=(): tensor_split(x, sections, indices, int(x.ndim > 1)))
aten("dsplit.{int,array}")(lambda x, sections=None, indices=(): tensor_split(x, sections, indices, 2))


@aten("unbind{,_copy}.int")
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [select(x, dim, index) for index in _parts(x.shape[normalize_axis(dim, x.ndim)])]


def at_least(x: Tensor, rank: int) -> Tensor:
    """As NumPy's `atleast_2d` and `atleast_3d`: a vector lies along the second axis."""
    shape = (*[1] * (min(rank, 2) - x.ndim), *x.shape)
    return shapes.reshape(x, (*shape, *[1] * (rank - len(shape))))


def _register_at_least(rank: int) -> None:
    aten(f"atleast_{rank}d")(lambda x: at_least(x, rank))
    aten(f"atleast_{rank}d.Sequence")(lambda tensors: [at_least(x, rank) for x in tensors])


for _rank in (1, 2, 3):
    _register_at_least(_rank)


@aten("broadcast_tensors")
def broadcast_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return [shapes.broadcast_to(x, shape) for x in tensors]


@aten("meshgrid meshgrid.indexing")
def meshgrid(tensors: Sequence[Tensor], indexing: Literal["ij", "xy"] = "ij") -> list[Tensor]:
    rank = len(tensors)
    grids = broadcast_tensors([shapes.reshape(x, (x.size, *[1] * (rank - 1 - axis))) for axis, x in enumerate(tensors)])
    return [transpose(grid, 0, 1) for grid in grids] if indexing == "xy" and rank > 1 else grids
