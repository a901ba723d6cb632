"""Constants, shapes and rearrangements."""

import math
from typing import Any, Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.onnx.nodes import SparseTensor, element_type
from reprokit.dialects.onnx.rules.common import Text, Texts, listed, onnx_op, strings_of
from reprokit.errors import ProgramError, UnsupportedError
from reprokit.ir.types import ShapeError, as_dtype, float64, int64, string
from reprokit.loops import Cast, Constant, Select, Tensor, compute
from reprokit.loops.tensors import broadcast_shapes
from reprokit.ops import shapes
from reprokit.ops.lowering import Lowered, check, current, integers, value_of
from reprokit.ops.rules import Floats, Ints, normalize_axis, only, replaced, wide
from reprokit.ops.traits import STORED_CONSTANT


@onnx_op("Identity")
def identity(x: Lowered) -> tuple[Lowered]:
    return (x,)


@onnx_op("Constant", traits=STORED_CONSTANT)
def constant(
    *,
    value: np.ndarray | None = None,
    sparse_value: SparseTensor | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_string: Text | None = None,
    value_strings: Texts | None = None,
) -> Tensor:
    numbers = ((value_float, np.float32), (value_floats, np.float32), (value_int, np.int64), (value_ints, np.int64))
    given = [np.array(number, dtype) for number, dtype in numbers if number is not None]
    if value is not None:
        given.append(value)
    if value_string is not None:
        given.append(strings_of([value_string]).reshape(()))
    if value_strings is not None:
        given.append(strings_of(value_strings))
    if sparse_value is not None:
        given.append(sparse_value.dense())
    (array,) = given
    return Constant(array)


@onnx_op("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    element = np.float32(0) if value is None else value.reshape(())[()]
    return shapes.full(integers(shape), element, as_dtype(element.dtype))


@onnx_op("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return Constant(np.array(x.shape[start:end], np.int64))


@onnx_op("Size")
def size(x: Tensor) -> Tensor:
    return Constant(np.array(x.size, np.int64))


@onnx_op("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return shapes.reshape(x, integers(shape), zero_copies=not allowzero)


@onnx_op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if not -x.ndim <= axis <= x.ndim:
        raise ShapeError(f"The axis {axis} is out of range for rank {x.ndim}.")
    return shapes.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@onnx_op("Squeeze")
def squeeze(x: Tensor, given: Tensor | None = None, *, axes: Ints | None = None) -> Tensor:
    return shapes.squeeze(x, axes=listed(given, axes) if given is not None else axes or None)


@onnx_op("Unsqueeze")
def unsqueeze(x: Tensor, given: Tensor | None = None, *, axes: Ints | None = None) -> Tensor:
    if (new := listed(given, axes)) is None:
        raise ProgramError("It needs axes.")
    return shapes.expand_dims(x, axes=new)


@onnx_op("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return shapes.transpose(x, axes=tuple(reversed(range(x.ndim))) if perm is None else perm)


@onnx_op("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return shapes.broadcast_to(x, broadcast_shapes(x.shape, tuple(integers(shape))))


@onnx_op("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return shapes.tile(x, integers(repeats))


@onnx_op("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return shapes.concatenate(*parts, axis=axis)


@onnx_op("Split")
def split(
    x: Tensor, given: Tensor | None = None, *, axis: int = 0, split: Ints | None = None, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    sizes, extent = listed(given, split), x.shape[normalize_axis(axis, x.ndim)]
    return tuple(shapes.split(x, axis, sizes or shapes.even_sizes(extent, num_outputs or len(current().op.results))))


@onnx_op("Slice")
def slice_(
    x: Tensor,
    first: Tensor | None = None,
    last: Tensor | None = None,
    along: Tensor | None = None,
    steps: Tensor | None = None,
    *,
    starts: Ints | None = None,
    ends: Ints | None = None,
    axes: Ints | None = None,
) -> Tensor:
    begins = listed(first, starts) or ()
    parts = (
        listed(along, axes) or range(len(begins)),
        begins,
        listed(last, ends) or (),
        listed(steps, None) or [1] * len(begins),
    )
    for axis, start, stop, step in zip(*parts, strict=True):
        # Unlike Python, ONNX clamps a start before the beginning to the first element when it steps backwards.
        x = shapes.slice_(x, axis=axis, start=max(start, -x.shape[axis]), stop=stop, step=step)
    return x


@onnx_op("Pad")
def pad(
    x: Tensor,
    amounts: Tensor | None = None,
    filling: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: shapes.PadMode = "constant",
    pads: Ints | None = None,
    value: float = 0.0,
) -> Tensor:
    given = listed(amounts, pads) or ()
    padded = [normalize_axis(axis, x.ndim) for axis in listed(axes, range(x.ndim)) or ()]
    sides = [dict(zip(padded, half, strict=True)) for half in (given[: len(padded)], given[len(padded) :])]
    before, after = (tuple(side.get(axis, 0) for axis in range(x.ndim)) for side in sides)
    if filling is None or not filling.size:
        filling = None if x.dtype is string else Cast(x.dtype, shapes.full((), value, float64))
    return shapes.pad(x, filling, before=before, after=after, mode=mode)


BlockOrder = Literal["DCR", "CRD"]


@onnx_op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: BlockOrder = "DCR") -> Tensor:
    return shapes.depth_to_space(x, blocksize, channels_first=mode == "CRD")


@onnx_op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: BlockOrder = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = shapes.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    moved = shapes.transpose(blocks, axes=(0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return shapes.reshape(moved, (batch, channels * blocksize**2, rows, columns))


@onnx_op("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return shapes.triangle(x, 0 if k is None else only(k), bool(upper))


@onnx_op("EyeLike", rounds=False)
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    return compute(x.shape, lambda row, column: column - row == k, element_type(dtype) if dtype else x.dtype)


@onnx_op("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    if stash_type != 1 and start.dtype.bits < 32 and start.dtype.is_float:
        raise UnsupportedError("Only float32 is supported as its stash_type.")
    return shapes.progression(wide(start), wide(limit), wide(delta))


@onnx_op("OneHot", rounds=False)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    classes, axis = int(value_of(depth).reshape(())), normalize_axis(axis, indices.ndim + 1)

    def element(*index: Any) -> Any:
        chosen = Cast(int64, indices[replaced(index, axis)])
        return Select(Select(chosen < 0, chosen + classes, chosen) == index[axis], values[1], values[0])

    if values.shape != (2,):
        raise ShapeError(f"Its values must be two, not {values!r}.")
    return compute((*indices.shape[:axis], classes, *indices.shape[axis:]), element)


def reverse_within(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    if lengths.shape != (x.shape[batch_axis],):
        raise ShapeError(f"{x!r} needs one length for each of its {x.shape[batch_axis]} sequences, not {lengths!r}.")
    check((lengths < 0) | (lengths > x.shape[time_axis]), "the sequence length at position {position} is out of range.")

    def element(*index: Any) -> Any:
        length, time = loops.minimum(Cast(int64, lengths[index[batch_axis]]), x.shape[time_axis]), index[time_axis]
        return x[replaced(index, time_axis, Select(time < length, length - 1 - time, time))]

    return compute(x.shape, element)


@onnx_op("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    return reverse_within(x, lengths, batch_axis, time_axis)
