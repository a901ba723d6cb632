"""Branches, loops, sequences and optionals. A sequence is a Python list of tensors, and an empty optional is None."""

from collections.abc import Sequence
from typing import Any

from reprokit.dialects.onnx.nodes import Subgraph
from reprokit.dialects.onnx.rules.common import onnx_op, opset
from reprokit.errors import ExecutionError
from reprokit.ir.graph import Region, Value
from reprokit.ir.types import boolean, int64
from reprokit.loops import Tensor, compute
from reprokit.ops import shapes
from reprokit.ops.control import empty_stacks, row_at, scan_region
from reprokit.ops.lowering import Lowered, as_flag, current, integers, scalar, value_of
from reprokit.ops.rules import Ints, normalize_axis, only
from reprokit.ops.traits import BRANCH, Traits


def _region(subgraph: Subgraph) -> Region:
    return current().op.regions[subgraph.region]


@onnx_op("If", rounds=False, traits=BRANCH)
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Lowered, ...]:
    lowering, then, otherwise = current(), _region(then_branch), _region(else_branch)
    return tuple(
        lowering.branch(condition, lambda: lowering.call_region(then, []), lambda: lowering.call_region(otherwise, []))
    )


def _passes_condition_on(body: Region) -> bool:
    source = body.results[0]
    for op in reversed(body.ops):
        if op.kind == "onnx.Identity" and op.results[0] is source and op.operands[0]:
            source = op.operands[0]
    return source is body.arguments[1]


@onnx_op("Loop", rounds=False)
def loop(
    limit: Tensor | None = None, condition: Tensor | None = None, *initial: Lowered, body: Subgraph
) -> tuple[Lowered, ...]:
    lowering, region, count = current(), _region(body), len(initial)
    stacks = region.results[1 + count :]
    true = scalar(True, boolean)
    going = true if condition is None else as_flag(condition)
    length = None
    if stacks and limit is not None and (condition is None or _passes_condition_on(region)):
        length = max(integers(limit)[0], 0) if value_of(going) else 0

    def declared_like(argument: Value, tensor: Tensor) -> Tensor:
        return shapes.reshape(tensor, (1,)) if getattr(argument.type, "shape", None) == (1,) else tensor

    def round_(number: Tensor, carried: list[Lowered]) -> tuple[Tensor, Sequence[Lowered], Sequence[Tensor]]:
        leading = map(declared_like, region.arguments, (number, true))
        again, *results = lowering.call_region(region, [*leading, *carried])
        return true if condition is None else as_flag(again), results[:count], results[count:]

    most = None if limit is None else compute((), lambda: only(limit))
    carried, stacked = lowering.loop(going, initial, round_, length, most)
    return (*carried, *(empty_stacks(stacks) if stacked is None else stacked))


def _flipped_if(is_reversed: int, x: Tensor) -> Tensor:
    return shapes.flip(x, [0] if is_reversed else [])


def _scan_batches(
    body: Region, lengths: Tensor | None, operands: Sequence[Tensor], count: int, directions: Ints
) -> tuple[Tensor, ...]:
    """Opset 8 had a batch axis in front of everything."""
    batches, longest = operands[-1].shape[:2]
    outputs = []
    for batch, length in enumerate([longest] * batches if lengths is None else integers(lengths)):
        rows = [row_at(x, scalar(batch, int64)) for x in operands]
        scanned = zip(rows[-count:], directions or [0] * count, strict=True)
        inputs = [_flipped_if(reverse, shapes.slice_(x, axis=0, stop=length)) for x, reverse in scanned]
        state, stacked = scan_region(body, rows[:-count], inputs)
        padded = [shapes.pad(y, before=(0,) * y.ndim, after=(longest - length, *(0,) * (y.ndim - 1))) for y in stacked]
        outputs.append(state + padded)
    return tuple(shapes.stack(parts) for parts in zip(*outputs, strict=True))


@onnx_op("Scan", rounds=False)
def scan(
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Tensor, ...]:
    if opset() < 9:
        return _scan_batches(_region(body), operands[0], operands[1:], num_scan_inputs, directions)

    def with_options(tensors: Sequence[Tensor], axes: Ints, reversals: Ints) -> Any:
        return zip(tensors, axes or [0] * len(tensors), reversals or [0] * len(tensors), strict=True)

    given = with_options(operands[-num_scan_inputs:], scan_input_axes, scan_input_directions)
    inputs = [_flipped_if(reverse, shapes.move_axis(x, axis, 0)) for x, axis, reverse in given]
    state, stacked = scan_region(_region(body), operands[:-num_scan_inputs], inputs)
    outputs = with_options(stacked, scan_output_axes, scan_output_directions)
    return (*state, *(shapes.move_axis(_flipped_if(reverse, y), 0, axis) for y, axis, reverse in outputs))


def _position(position: Tensor, count: int, past_end: bool = False) -> int:
    (place,) = integers(position)
    if not -count <= place < count + past_end:
        raise ExecutionError(f"the position {place} is out of range for a sequence of {count}.")
    return place + count if place < 0 else place


@onnx_op("SequenceEmpty", ignored=["dtype"], traits=Traits(is_constant=True))
def sequence_empty() -> list[Tensor]:
    return []


@onnx_op("SequenceConstruct")
def sequence_construct(*items: Tensor) -> list[Tensor]:
    return list(items)


@onnx_op("SequenceLength")
def sequence_length(sequence: list[Tensor]) -> Tensor:
    return scalar(len(sequence), int64)


@onnx_op("SequenceAt")
def sequence_at(sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[_position(position, len(sequence))]


@onnx_op("SequenceInsert")
def sequence_insert(sequence: list[Tensor], item: Tensor, position: Tensor | None = None) -> list[Tensor]:
    place = len(sequence) if position is None else _position(position, len(sequence), past_end=True)
    return [*sequence[:place], item, *sequence[place:]]


@onnx_op("SequenceErase")
def sequence_erase(sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    place = _position(scalar(-1, int64) if position is None else position, len(sequence))
    return [*sequence[:place], *sequence[place + 1 :]]


@onnx_op("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return shapes.stack(sequence, axis) if new_axis else shapes.concatenate(*sequence, axis=axis)


@onnx_op("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    extent = x.shape[normalize_axis(axis, x.ndim)]
    sizes = [1] if split is None else integers(split)
    if split is None or not split.ndim:
        sizes = [min(sizes[0], extent - start) for start in range(0, extent, sizes[0])]
    parts = shapes.split(x, axis, sizes)
    return parts if keepdims or split is not None else [shapes.squeeze(part, axes=(axis,)) for part in parts]


@onnx_op("SequenceMap")
def sequence_map(sequence: list[Tensor], *others: Lowered, body: Subgraph) -> tuple[list[Tensor], ...]:
    region = _region(body)
    rows = zip(
        sequence, *(other if isinstance(other, list) else [other] * len(sequence) for other in others), strict=True
    )
    results = [current().call_region(region, row) for row in rows]
    return tuple([row[position] for row in results] for position in range(len(region.results)))


@onnx_op("Optional", ignored=["type"], traits=Traits(makes_optional=True))
def optional(value: Lowered = None) -> tuple[Lowered]:
    return (value,)


@onnx_op("OptionalHasElement")
def optional_has_element(value: Lowered = None) -> Tensor:
    return scalar(value is not None, boolean)


@onnx_op("OptionalGetElement")
def optional_get_element(value: Lowered) -> tuple[Lowered]:
    if value is None:
        raise ExecutionError("the optional is empty.")
    return (value,)
