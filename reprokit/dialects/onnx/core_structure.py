"""The ONNX forms of the core ops that reduce, scan or rearrange."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reprokit.dialects.onnx.emitter import Emitter
from reprokit.ir.graph import Value
from reprokit.ir.types import DType, boolean, int64, tensor_type
from reprokit.ops.rules import Ints, normalize_axes, replaced

REDUCTIONS = {"sum": "ReduceSum", "prod": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin", "mean": "ReduceMean"}
_TRUTH_REDUCTIONS = {"all": "ReduceMin", "any": "ReduceMax"}
POSITIONS = {"argmax": "ArgMax", "argmin": "ArgMin"}


def _integers(items: Sequence[int] | None) -> np.ndarray | None:
    return None if items is None else np.array(items, np.int64)


def _shape(emit: Emitter, shape: Sequence[int | None], extents: Sequence[Value]) -> Any:
    """A shape operand, in which each None of `shape` is replaced by the next value of `extents`."""
    given = iter(extents)
    parts = [emit.cast(emit("Reshape", next(given), [1]), int64) if extent is None else [extent] for extent in shape]
    return emit("Concat", *parts, axis=0) if extents else np.array(shape, np.int64)


def _reduced(emit: Emitter, op_type: str, x: Value, axes: Ints | None, keepdims: bool) -> Value:
    return emit(op_type, x, _integers(axes), keepdims=int(keepdims), noop_with_empty_axes=int(axes == ()))


def _position(emit: Emitter, op_type: str, x: Value, rank: int, axes: Ints | None, keepdims: bool) -> Value:
    """ONNX searches one axis, so several are first moved to the end and merged."""
    searched = normalize_axes(axes, rank)
    if len(searched) == 1:
        return emit(op_type, x, axis=searched[0], keepdims=int(keepdims))
    kept = [axis for axis in range(rank) if axis not in searched]
    extents = emit("Shape", x)
    length = emit("ReduceProd", emit("Gather", extents, _integers(searched)))
    shape = emit("Concat", emit("Gather", extents, _integers(kept)), length, axis=0)
    merged = emit("Reshape", emit("Transpose", x, perm=kept + searched) if rank else x, shape, allowzero=1)
    found = emit(op_type, merged, axis=len(kept), keepdims=0)
    return emit("Unsqueeze", found, searched) if keepdims and searched else found


def _running_product(
    emit: Emitter, x: Value, dtype: DType, rank: int, axis: int, exclusive: bool, reverse: bool
) -> Value:
    """CumProd came only with opset 26."""
    axis, row = axis % rank, tensor_type(dtype, [None] * (rank - 1))
    row_shape = emit("Gather", emit("Shape", x), _integers(replaced(range(rank), axis)))
    ones = emit("Expand", np.ones((), dtype.numpy), row_shape)
    before, factor = emit.builder.begin_region([row, row])
    after = emit("Mul", before, factor)
    body = emit.builder.end_region([emit.typed(after, row), emit.typed(before if exclusive else after, row)])
    options = {f"scan_{side}_axes": [axis] for side in ("input", "output")}
    options |= {f"scan_{side}_directions": [int(reverse)] for side in ("input", "output")}
    return emit.nodes("Scan", 2, ones, x, body=body, num_scan_inputs=1, **options)[1]


def _slice(emit: Emitter, x: Value, axis: int, start: int | None, stop: int | None, step: int) -> Value:
    least, greatest = int64.limits
    if step < 0:
        # Stepping backwards, ONNX and Python clamp the start differently.
        x = emit("Slice", x, [-1], [least], [axis], [-1])
        start, stop = (None if end is None else ~end for end in (start, stop))
    return emit("Slice", x, [start or 0], [greatest if stop is None else stop], [axis], [abs(step)])


def _conv(emit: Emitter, operands: Sequence[Value], before: Ints, after: Ints, groups: int, **steps: Ints) -> Value:
    zeros = (0,) * max(len(before), len(after))
    options = {**steps, "pads": (before or zeros) + (after or zeros)}
    return emit("Conv", *operands, group=groups, **{name: value for name, value in options.items() if value})


def arange_form(emit: Emitter, extents: Sequence[Value], shape: Sequence[int | None]) -> Value:
    return emit("Range", 0, emit("Squeeze", _shape(emit, shape, extents)), 1)


def structural_form(
    emit: Emitter, name: str, dtype: DType, rank: int, operands: Sequence[Value], attributes: Mapping[str, Any]
) -> Value | None:
    """The function that emits `core.NAME` for a first operand of `dtype` and `rank`, or None if there is none here."""
    x, *others = operands
    axis, axes = attributes.get("axis"), attributes.get("axes")
    if name in REDUCTIONS:
        return _reduced(emit, REDUCTIONS[name], x, **attributes)
    if name in _TRUTH_REDUCTIONS:
        return _reduced(emit, _TRUTH_REDUCTIONS[name], emit.cast(x, boolean), **attributes)
    if name in POSITIONS:
        return _position(emit, POSITIONS[name], x, rank, **attributes)
    match name:
        case "reshape":
            shape = attributes["shape"]
            return emit("Reshape", x, _shape(emit, shape, others), allowzero=int(-1 not in shape))
        case "broadcast_to":
            return emit("Expand", x, _shape(emit, attributes["shape"], others))
        case "dimension":
            return emit("Gather", emit("Shape", x), axis)
        case "transpose":
            return emit("Transpose", x, perm=[source % len(axes) for source in axes]) if axes else x
        case "expand_dims" | "squeeze":
            return x if axes == () else emit("Squeeze" if name == "squeeze" else "Unsqueeze", x, _integers(axes))
        case "slice":
            return _slice(emit, x, **attributes)
        case "take" | "take_along_axis":
            return emit("Gather" if name == "take" else "GatherElements", x, emit.cast(others[0], int64), axis=axis)
        case "pad":
            return emit(
                "Pad", x, _integers(attributes["before"] + attributes["after"]), *others, mode=attributes["mode"]
            )
        case "cumsum":
            return emit("CumSum", x, axis, exclusive=int(attributes["exclusive"]), reverse=int(attributes["reverse"]))
        case "cumprod":
            return _running_product(emit, x, dtype, rank, **attributes)
        case "argsort":
            count = emit("Gather", emit("Shape", x), [axis])
            return emit.nodes("TopK", 2, x, count, axis=axis, largest=int(attributes["descending"]))[1]
        case "conv":
            return _conv(emit, operands, **attributes)
    return None
