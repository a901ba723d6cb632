"""Joining, repeating, padding and shuffling, and the gradients of views."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

from reprokit.dialects.torch.rules import views
from reprokit.dialects.torch.rules.axes import Dims, PerAxis, as_vector, flat, listed_axes
from reprokit.dialects.torch.rules.creation import Size, full
from reprokit.dialects.torch.rules.narrow_steps import added_up
from reprokit.dialects.torch.rules.promotion import Operand, as_tensor, cast, promote_types
from reprokit.dialects.torch.rules.registration import aten
from reprokit.ir.types import ShapeError, int64
from reprokit.loops import Cast, Select, Tensor, compute
from reprokit.ops import indexing, ordering, reduction, shapes
from reprokit.ops.lowering import check, integers
from reprokit.ops.rules import normalize_axis, replaced
from reprokit.ops.shapes import PadMode

Tensors = Sequence[Tensor]
_PAD_MODES: dict[str, PadMode] = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _promoted(tensors: Tensors) -> list[Tensor]:
    dtype = functools.reduce(promote_types, (x.dtype for x in tensors))
    return [cast(x, dtype) for x in tensors]


@aten("cat concat concatenate")
def concatenate(tensors: Tensors, dim: int = 0) -> Tensor:
    """An empty vector joins a tensor of any shape."""
    promoted = _promoted(tensors)
    parts = [x for x in promoted if x.shape != (0,)]
    return shapes.concatenate(*parts, axis=dim) if parts else promoted[0]


@aten("stack")
def stack(tensors: Tensors, dim: int = 0) -> Tensor:
    return shapes.stack(_promoted(tensors), dim)


aten("hstack")(lambda tensors: concatenate([as_vector(x) for x in tensors], int(tensors[0].ndim > 1)))
aten("vstack row_stack")(lambda tensors: concatenate([views.at_least(x, 2) for x in tensors]))
aten("dstack")(lambda tensors: concatenate([views.at_least(x, 3) for x in tensors], 2))
aten("column_stack")(lambda tensors: concatenate([x if x.ndim > 1 else views.view(x, (x.size, 1)) for x in tensors], 1))


@aten("block_diag")
def block_diagonal(tensors: Tensors) -> Tensor:
    blocks = [views.at_least(x, 2) for x in tensors]
    widths = [block.shape[1] for block in blocks]
    return concatenate([constant_pad(x, (sum(widths[:at]), sum(widths[at + 1 :]))) for at, x in enumerate(blocks)])


@aten("cartesian_prod")
def cartesian_product(tensors: Tensors) -> Tensor:
    return tensors[0] if len(tensors) == 1 else stack([flat(grid) for grid in views.meshgrid(tensors)], 1)


@aten("repeat")
def repeat(x: Tensor, repeats: Size) -> Tensor:
    return shapes.tile(shapes.reshape(x, (*[1] * (len(repeats) - x.ndim), *x.shape)), repeats)


@aten("tile")
def tile(x: Tensor, dims: Size) -> Tensor:
    return repeat(x, (*[1] * (x.ndim - len(dims)), *dims))


@aten("repeat_interleave.Tensor")
def repeated_positions(repeats: Tensor, output_size: int | None = None) -> Tensor:
    counts = Cast(int64, repeats)
    check(counts < 0, "the count at position {position} is negative.")
    ends, total = ordering.cumsum(counts, axis=0), reduction.sum_(counts)
    if output_size is None:
        (output_size,) = integers(total)
    check(total - output_size < 0, "the counts add up to less than the size of the output.")
    found = compute(
        (output_size,), lambda at: ordering.count_leading(lambda i: (i < ends.size) & (ends[i] <= at), ends.size)
    )
    return Cast(repeats.dtype, found)


@aten("repeat_interleave.{self_int,self_Tensor}")
def repeat_interleave(
    x: Tensor, repeats: int | Tensor, dim: int | None = None, output_size: int | None = None
) -> Tensor:
    source = flat(x) if dim is None else x
    axis = normalize_axis(dim or 0, source.ndim)
    if isinstance(repeats, Tensor):
        counts = shapes.broadcast_to(repeats, (source.shape[axis],))
        return indexing.take(source, repeated_positions(counts, output_size), axis=axis)
    shape = replaced(source.shape, axis, source.shape[axis] * repeats)
    return compute(shape, lambda *index: source[replaced(index, axis, index[axis] // max(repeats, 1))])


@aten("flip")
def flip(x: Tensor, dims: Dims) -> Tensor:
    return shapes.flip(x, listed_axes(x, dims))


aten("flipud")(lambda x: flip(x, 0))
aten("fliplr")(lambda x: flip(x, 1))


@aten("rot90")
def rotate(x: Tensor, k: int = 1, dims: Size = (0, 1)) -> Tensor:
    for _ in range(k % 4):
        x = views.transpose(flip(x, dims[1]), *dims)
    return x


@aten("roll")
def roll(x: Tensor, shifts: PerAxis, dims: PerAxis = ()) -> Tensor:
    amounts, axes = ([given] if isinstance(given, int) else given for given in (shifts, dims))
    if not axes:
        return shapes.reshape(roll(flat(x), amounts, 0), x.shape)
    for amount, dim in zip(amounts, axes, strict=True) if x.size and x.ndim else ():
        cut = -amount % x.shape[dim]
        x = shapes.concatenate(views.slice_(x, dim, cut), views.slice_(x, dim, 0, cut), axis=dim)
    return x


@aten("triu{,_}")
def upper_triangle(x: Tensor, diagonal: int = 0) -> Tensor:
    return shapes.triangle(x, diagonal, upper=True)


@aten("tril{,_}")
def lower_triangle(x: Tensor, diagonal: int = 0) -> Tensor:
    return shapes.triangle(x, diagonal, upper=False)


@aten("diag_embed")
def embed_diagonal(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    side, along = x.shape[-1] + abs(offset), -2 if offset >= 0 else -1
    matrices = compute(
        (*x.shape[:-1], side, side), lambda *i: Select(i[-1] - i[-2] == offset, x[[*i[:-2], i[along]]], 0)
    )
    return views.move_axes(matrices, (-2, -1), (dim1, dim2))


aten("diag")(lambda x, diagonal=0: embed_diagonal(x, diagonal) if x.ndim == 1 else views.diagonal(x, diagonal))
aten("diagflat")(lambda x, offset=0: embed_diagonal(flat(x), offset))


def _padded(x: Tensor, amounts: Size, mode: PadMode, value: Tensor | None = None) -> Tensor:
    """`amounts` has a pair for each of the last axes, starting from the last."""
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ShapeError(f"The padding {list(amounts)} does not fit {x!r}.")
    before, after = ((*[0] * (x.ndim - len(amounts) // 2), *reversed(amounts[side::2])) for side in (0, 1))
    if mode in ("constant", "wrap"):
        return shapes.pad(x, value, before=before, after=after, mode=mode)
    # Unlike ONNX, PyTorch reflects and repeats elements that it crops on the other side.
    grown = shapes.pad(x, before=shapes.without_cropping(before), after=shapes.without_cropping(after), mode=mode)
    return shapes.crop(grown, before, after)


@aten("constant_pad_nd")
def constant_pad(x: Tensor, pad: Size, value: Operand = 0) -> Tensor:
    return _padded(x, pad, "constant", as_tensor(value, x.dtype))


@aten("pad")
def pad(
    x: Tensor,
    pad: Size,
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    value: float | None = None,
) -> Tensor:
    return _padded(x, pad, _PAD_MODES[mode], as_tensor(0 if value is None else value, x.dtype))


def positions_of(shape: Size) -> Tensor:
    return shapes.reshape(shapes.arange(math.prod(shape)), shape)


def gathered_back(grad: Tensor, shape: Size, move: Callable[[Tensor], Tensor]) -> Tensor:
    """The gradient of an op that only moves the elements of a tensor of `shape`. It is run on their positions."""
    positions = move(positions_of(shape))
    if positions.shape != grad.shape:
        raise ShapeError(f"The gradient {grad!r} should have the shape {list(positions.shape)}.")
    return added_up(lambda terms: indexing.scatter_rows(full(shape, 0, terms.dtype), positions, terms, 1, "add"), grad)


def _register_padding(name: str, mode: PadMode) -> None:
    def forward(x: Tensor, padding: Size) -> Tensor:
        return _padded(x, padding, mode)

    def backward(grad_output: Tensor, x: Tensor, padding: Size) -> Tensor:
        return gathered_back(grad_output, x.shape, lambda positions: forward(positions, padding))

    aten(name + "_pad{1,2,3}d")(forward)
    aten(name + "_pad{1,2,3}d_backward")(backward)


_register_padding("reflection", "reflect")
_register_padding("replication", "edge")


@aten("unfold_backward")
def unfold_backward(grad_in: Tensor, input_sizes: Size, dim: int, size: int, step: int) -> Tensor:
    return gathered_back(grad_in, input_sizes, lambda positions: views.unfold(positions, dim, size, step))


@aten("pixel_shuffle")
def pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    y = shapes.depth_to_space(shapes.reshape(x, (math.prod(x.shape[:-3]), *x.shape[-3:])), upscale_factor, True)
    return shapes.reshape(y, (*x.shape[:-3], *y.shape[1:]))


@aten("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    block, rows, columns = downscale_factor, height // downscale_factor, width // downscale_factor
    blocks = shapes.reshape(x, (math.prod(x.shape[:-2]), rows, block, columns, block))
    return shapes.reshape(views.permute(blocks, (0, 2, 4, 1, 3)), (*batch, channels * block * block, rows, columns))


@aten("channel_shuffle native_channel_shuffle")
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return shapes.reshape(views.transpose(views.unflatten(x, 1, (groups, x.shape[1] // groups)), 1, 2), x.shape)
