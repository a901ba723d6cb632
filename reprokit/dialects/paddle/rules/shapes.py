"""Constants, shapes and rearrangements."""

import math
from typing import Literal

import numpy as np

from reprokit.dialects.paddle.rules.common import (
    Integers,
    declared_dtype,
    integer_list,
    number,
    number_tensor,
    paddle_op,
)
from reprokit.dialects.paddle.weights import PARAMETER
from reprokit.errors import ProgramError
from reprokit.ir.nodes import Field
from reprokit.ir.registry import register_op
from reprokit.ir.types import float64, int64
from reprokit.loops import Cast, Constant, Expr, Select, Tensor, Var, compute
from reprokit.loops.tensors import broadcast_shapes
from reprokit.ops import shapes
from reprokit.ops.lowering import integers
from reprokit.ops.rules import Floats, Ints, normalize_axis, only, replaced, wide
from reprokit.ops.traits import STORED_CONSTANT, Traits

_ATTRIBUTES = {
    "parameter_name": Field(kind=str),
    "value": Field(kind=np.ndarray, doc="Give the weights with --weights FILE (.npz or .pdiparams)."),
}
_PAD_MODES: dict[str, shapes.PadMode] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
register_op(PARAMETER, _ATTRIBUTES, lower=lambda op, _: [Constant(op.attributes["value"])], traits=STORED_CONSTANT)


@paddle_op("full", ignored=["dtype"], traits=Traits(is_constant=True))
def full(*, shape: Ints, value: float | bool) -> Tensor:
    return compute(shape, lambda *_: number(value, declared_dtype()))


_INTEGER_LIST = Traits(
    is_constant=True,
    constant_value=lambda op: np.array(op.attributes["value"], np.int64),
    with_constant_value=lambda op, array: op._replace(attributes={**op.attributes, "value": tuple(array.tolist())}),
)


@paddle_op("full_int_array", ignored=["dtype"], traits=_INTEGER_LIST)
def full_int_array(*, value: Ints) -> Tensor:
    return Cast(declared_dtype(), Constant(np.array(value, np.int64)))


@paddle_op("assign_value", rounds=False, ignored=["dtype"])
def assign_value(_placeholder: Tensor | None = None, *, shape: Ints, values: Floats | tuple[bool, ...]) -> Tensor:
    is_whole = all(isinstance(value, int) for value in values)
    return Cast(declared_dtype(), Constant(np.array(values, np.int64 if is_whole else np.float64).reshape(shape)))


@paddle_op("full_like", rounds=False, ignored=["dtype"])
def full_like(x: Tensor, value: Tensor) -> Tensor:
    return compute(x.shape, lambda *_: only(value), declared_dtype())


@paddle_op("full_with_tensor", rounds=False, ignored=["dtype"])
def full_with_tensor(value: Tensor, shape: Integers) -> Tensor:
    return compute(integer_list(shape), lambda *_: only(value), declared_dtype())


@paddle_op("arange", rounds=False, ignored=["dtype"])
def arange(start: Tensor, end: Tensor, step: Tensor) -> Tensor:
    return Cast(declared_dtype(), shapes.progression(*(wide(Cast(declared_dtype(), x)) for x in (start, end, step))))


@paddle_op("linspace", rounds=False, ignored=["dtype"])
def linspace(start: Tensor, stop: Tensor, count: Tensor) -> Tensor:
    (length,), first, last = integers(count), Cast(float64, only(start)), Cast(float64, only(stop))
    step = (last - first) / max(length - 1, 1)

    def element(i: Var) -> Expr:
        # Each half counts from its own end, so both ends are exact.
        from_first, from_last = first + step * Cast(float64, i), last - step * Cast(float64, length - 1 - i)
        return Select(i < max(length // 2, 1), from_first, from_last)

    return compute((length,), element, declared_dtype())


@paddle_op("eye", rounds=False, ignored=["dtype"])
def eye(rows: Tensor, columns: Tensor) -> Tensor:
    (height,), (width,) = integers(rows), integers(columns)
    return compute((height, height if width < 0 else width), lambda row, column: row == column, declared_dtype())


@paddle_op("shape", "shape64", rounds=False)
def shape_of(x: Tensor) -> Tensor:
    return Cast(declared_dtype(), Constant(np.array(x.shape, np.int64)))


@paddle_op("numel", rounds=False)
def numel(x: Tensor) -> Tensor:
    return shapes.full((), x.size, int64)


@paddle_op("builtin.combine")
def combine(*parts: Tensor) -> list[Tensor]:
    return list(parts)


@paddle_op("builtin.split")
def unpack(parts: list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(parts)


@paddle_op("builtin.slice")
def element_of(parts: list[Tensor], *, index: int) -> Tensor:
    return parts[index]


@paddle_op("reshape", "cinn_op.reshape")
def reshape(x: Tensor, given: Integers = None, *, shape: Ints = ()) -> Tensor:
    wanted = integer_list(given, shape)
    return shapes.reshape(x, wanted, zero_copies=x.size > 0 or -1 in wanted)


@paddle_op("flatten")
def flatten(x: Tensor, *, start_axis: int, stop_axis: int) -> Tensor:
    first, last = (normalize_axis(axis, max(x.ndim, 1)) for axis in (start_axis, stop_axis))
    return shapes.reshape(x, (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@paddle_op("squeeze")
def squeeze(x: Tensor, axes: Integers) -> Tensor:
    """An axis whose extent is not 1 is left as it is."""
    named = {normalize_axis(axis, max(x.ndim, 1)) for axis in integer_list(axes)} or range(x.ndim)
    return shapes.squeeze(x, axes=tuple(axis for axis in named if x.shape[axis : axis + 1] == (1,)))


@paddle_op("unsqueeze")
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    for axis in integer_list(axes):
        x = shapes.expand_dims(x, axes=(axis,))
    return x


@paddle_op("transpose", "cinn_op.transpose")
def transpose(x: Tensor, *, perm: Ints) -> Tensor:
    return shapes.transpose(x, axes=perm)


@paddle_op("expand")
def expand(x: Tensor, shape: Integers) -> Tensor:
    wanted = integer_list(shape)
    extents = [x.shape[axis - len(wanted)] if extent == -1 else extent for axis, extent in enumerate(wanted)]
    return shapes.broadcast_to(x, extents)


@paddle_op("expand_as")
def expand_as(x: Tensor, like: Tensor | None = None, *, target_shape: Ints = ()) -> Tensor:
    return shapes.broadcast_to(x, target_shape if like is None else like.shape)


@paddle_op("broadcast_tensors")
def broadcast_together(parts: list[Tensor]) -> list[Tensor]:
    shape = broadcast_shapes(*(part.shape for part in parts))
    return [shapes.broadcast_to(part, shape) for part in parts]


@paddle_op("cinn_op.broadcast")
def broadcast(x: Tensor, *, broadcast_axes: Ints, out_shape: Ints) -> Tensor:
    own = dict(zip(broadcast_axes, x.shape, strict=True))
    placed = shapes.reshape(x, [own.get(axis, 1) for axis in range(len(out_shape))])
    return shapes.broadcast_to(placed, [own[axis] if extent == -1 else extent for axis, extent in enumerate(out_shape)])


@paddle_op("tile")
def tile(x: Tensor, repeats: Integers) -> Tensor:
    counts = integer_list(repeats)
    source = shapes.reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    return shapes.tile(source, (1,) * (x.ndim - len(counts)) + counts)


@paddle_op("repeat_interleave", ignored=["output_size"])
def repeat_interleave(x: Tensor, *, repeats: int, axis: int) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    shape = replaced(x.shape, axis, x.shape[axis] * repeats)
    return compute(shape, lambda *index: x[replaced(index, axis, index[axis] // repeats)])


@paddle_op("concat")
def concat(parts: list[Tensor], axis: Tensor) -> Tensor:
    return shapes.concatenate(*parts, axis=integers(axis)[0])


paddle_op("cinn_op.concat")(shapes.concatenate)


@paddle_op("stack")
def stack(parts: list[Tensor], *, axis: int = 0) -> Tensor:
    return shapes.stack(parts, axis)


@paddle_op("split")
def split(x: Tensor, sections: Integers, axis: Tensor) -> list[Tensor]:
    sizes, (along,) = integer_list(sections), integers(axis)
    rest = x.shape[along] - sum(size for size in sizes if size != -1)
    return shapes.split(x, along, [rest if size == -1 else size for size in sizes])


@paddle_op("split_with_num")
def split_evenly(x: Tensor, axis: Tensor, *, num: int) -> list[Tensor]:
    (along,) = integers(axis)
    return shapes.split(x, along, [x.shape[along] // num] * num)


@paddle_op("unbind", "unstack", ignored=["num"])
def unbind(x: Tensor, *, axis: int = 0) -> list[Tensor]:
    return [shapes.squeeze(part, axes=(axis,)) for part in shapes.split(x, axis, [1] * x.shape[axis])]


@paddle_op("meshgrid")
def meshgrid(parts: list[Tensor]) -> list[Tensor]:
    vectors = [shapes.reshape(part, (-1,)) for part in parts]

    def spread(axis: int) -> Tensor:
        return compute([vector.size for vector in vectors], lambda *index: vectors[axis][index[axis]])

    return list(map(spread, range(len(vectors))))


def sliced(x: Tensor, axes: Ints, starts: Ints, ends: Ints, steps: Ints) -> Tensor:
    for axis, start, end, step in zip(axes, starts, ends, steps or (1,) * len(axes), strict=True):
        x = shapes.slice_(x, axis=axis, start=start, stop=end, step=step)
    return x


@paddle_op("slice", "cinn_op.slice", ignored=["infer_flags"])
def slice_(
    x: Tensor,
    first: Integers = None,
    last: Integers = None,
    *,
    axes: Ints,
    decrease_axis: Ints = (),
    starts: Ints = (),
    ends: Ints = (),
) -> Tensor:
    begins = integer_list(first, starts)
    # Indexing with -1 is lowered to the slice from -1 to 0, which then means the last element.
    stops = [
        x.shape[axis] if (begin, end) == (-1, 0) and axis in decrease_axis else end
        for axis, begin, end in zip(axes, begins, integer_list(last, ends), strict=True)
    ]
    return shapes.squeeze(sliced(x, axes, begins, tuple(stops), ()), axes=decrease_axis)


@paddle_op("strided_slice")
def strided_slice(x: Tensor, starts: Integers, ends: Integers, steps: Integers, *, axes: Ints) -> Tensor:
    return sliced(x, axes, *map(integer_list, (starts, ends, steps)))


@paddle_op("flip", "cinn_op.reverse")
def flip(x: Tensor, *, axis: Ints) -> Tensor:
    """An axis that is named twice, as 1 and as -1, is flipped once."""
    return shapes.flip(x, list(dict.fromkeys(normalize_axis(along, x.ndim) for along in axis)))


@paddle_op("roll")
def roll(x: Tensor, shifts: Integers, *, axis: Ints = ()) -> Tensor:
    result = x if axis else shapes.reshape(x, (x.size,))
    for along, shift in zip(axis or (0,), integer_list(shifts), strict=True):
        cut = -shift % max(result.shape[along], 1)
        result = shapes.concatenate(*shapes.split(result, along, [cut, result.shape[along] - cut])[::-1], axis=along)
    return shapes.reshape(result, x.shape)


@paddle_op("tril")
def tril(x: Tensor, *, diagonal: int = 0) -> Tensor:
    return shapes.triangle(x, diagonal, upper=False)


@paddle_op("triu")
def triu(x: Tensor, *, diagonal: int = 0) -> Tensor:
    return shapes.triangle(x, diagonal, upper=True)


@paddle_op("pad")
def pad(x: Tensor, value: Tensor | None = None, *, paddings: Ints, pad_value: float = 0) -> Tensor:
    filling = number_tensor(pad_value, x.dtype) if value is None else Cast(x.dtype, value)
    return shapes.pad(x, filling, before=paddings[::2], after=paddings[1::2])


@paddle_op("pad3d")
def pad3d(
    x: Tensor,
    paddings: Integers,
    *,
    mode: Literal["constant", "reflect", "replicate", "circular"],
    pad_value: float = 0,
    data_format: Literal["NCDHW", "NDHWC"] = "NCDHW",
) -> Tensor:
    amounts = integer_list(paddings)
    if len(amounts) != 6:
        raise ProgramError(f"It needs 6 amounts of padding, not {len(amounts)}.")
    # The amounts come in pairs, from the last axis to the first.
    sides = amounts[-2::-2], amounts[::-2]
    before, after = ((0, 0, *side) if data_format == "NCDHW" else (0, *side, 0) for side in sides)
    if mode == "constant":
        return shapes.pad(x, number_tensor(pad_value, x.dtype), before=before, after=after)
    # Paddle pads before it crops, so the padding may repeat elements that are cropped on the other side.
    low, high = shapes.without_cropping(before), shapes.without_cropping(after)
    return shapes.crop(shapes.pad(x, before=low, after=high, mode=_PAD_MODES[mode]), before, after)


@paddle_op("pixel_shuffle")
def pixel_shuffle(x: Tensor, *, upscale_factor: int, data_format: Literal["NCHW", "NHWC"] = "NCHW") -> Tensor:
    axis = data_format.index("C")
    shuffled = shapes.depth_to_space(shapes.move_axis(x, axis, 1), upscale_factor, channels_first=True)
    return shapes.move_axis(shuffled, 1, axis)
