"""Ways to make an example smaller. Each is a generator of candidates, the boldest first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from reprokit.debug import surgery
from reprokit.debug.surgery import Example, Values
from reprokit.ir.graph import Op, Value
from reprokit.ir.program import Program
from reprokit.ir.types import DType, TensorType, as_dtype, type_of_array

T = TypeVar("T")
Candidates = Iterator[Example | None]
Selection = Callable[[int], Sequence[int]]
"""From the extent of an axis to the positions that are kept."""
_LONGEST_SHAPE_VECTOR = 8
_MOST_GAPS = 14
"""Halves, quarters and eighths."""
_CONVOLUTIONS, _RECURRENT = ("onnx.Conv", "onnx.ConvTranspose"), ("onnx.LSTM", "onnx.GRU", "onnx.RNN")


def chunks(items: Sequence[T]) -> Iterator[list[T]]:
    """Halves, then quarters, and so on down to single items."""
    size = len(items)
    while size > 1:
        size = -(-size // 2)
        yield from (list(items[start : start + size]) for start in range(0, len(items), size))


def bisected(example: Example, values: Values) -> Candidates:
    """The first half, then the first half of the rest, and so on.

    Most faults lie in one op. Such a fault is in the second half if it is not in the first, so that needs no check.
    """
    rest = surgery.working_ops(example.program.ops)
    while rest:
        half = -(-len(rest) // 2)
        yield surgery.subset(example.program, rest[:half], values)
        rest = rest[half:]


def fewer_ops(example: Example, values: Values) -> Candidates:
    """Each half alone; then all but one chunk. What the dropped ops gave is fed in as it was."""
    program = example.program
    ops = surgery.working_ops(program.ops)
    for chunk in chunks(ops):
        dropped = {id(op) for op in chunk}
        yield surgery.subset(program, [op for op in ops if id(op) not in dropped], values)


def single_ops(example: Example, values: Values) -> Candidates:
    """A wrong value can be masked by the ops after it, in every half that has both."""
    ops = surgery.working_ops(example.program.ops)
    return (surgery.subset(example.program, [op], values) for op in ops if len(ops) > 2)


def bypasses(example: Example, values: Values) -> Candidates:
    """Inside loops and branches too. Ops that nothing uses there go first, since they need no stand-in."""
    program = example.program
    live = surgery.without_dead_ops(program.body, at_any_depth=True)
    yield surgery.assemble(program, live.ops, live.results, surgery.inputs_of(example))
    for op in (op for holder in program.walk() for region in holder.regions for op in surgery.unused_ops(region)):
        yield surgery.bypassed(example, {id(op): {}})
    choices = surgery.bypass_choices(program, values)
    for chunk in chunks([(op, ways[0]) for op, ways in choices.items()]):
        yield surgery.bypassed(example, dict(chunk))
    yield from (surgery.bypassed(example, {op: way}) for op, ways in choices.items() for way in ways)


def constant_results(example: Example, _: Values) -> Candidates:
    """A branch or a loop's body has to give something, even where the fault needs none of its ops."""
    program = example.program
    for region in (region for holder in program.walk() for region in holder.regions):
        for op in surgery.working_ops(region.ops):
            declared = op.results[0].type if len(op.results) == 1 and op.results[0] in region.results else None
            if isinstance(declared, TensorType) and isinstance(declared.dtype, DType):
                shape = [extent if isinstance(extent, int) else 1 for extent in declared.shape or ()]
                zeros = Op("core.constant", (), op.results, {"value": np.zeros(shape, declared.dtype.numpy)})
                yield Example(program.replace(op, zeros), example.inputs)


def fewer_outputs(example: Example, _: Values) -> Candidates:
    program = example.program
    results = program.body.results
    return (surgery.assemble(program, program.ops, chunk, surgery.inputs_of(example)) for chunk in chunks(results))


def _data(op: Op) -> np.ndarray | None:
    value = op.attributes.get("value")
    if op.kind == "pd_op.full_int_array":
        return np.array(value, np.int64)
    return value if surgery.is_constant(op) and isinstance(value, np.ndarray) else None


def tensors_of(example: Example) -> list[np.ndarray]:
    """The inputs, and then the constants at any depth."""
    given = [example.inputs.get(name) for name in example.program.input_names]
    return [x for x in (*given, *map(_data, example.program.walk())) if isinstance(x, np.ndarray)]


def _restated(op: Op, arrays: Mapping[Value | None, np.ndarray]) -> dict[str, Any]:
    """An op's attributes, with those that repeat the shape of its weights brought in line with them."""
    attributes = dict(op.attributes)
    if op.kind in _CONVOLUTIONS and "kernel_shape" in attributes and op.operands[1] in arrays:
        attributes["kernel_shape"] = arrays[op.operands[1]].shape[2:]
    if op.kind in _CONVOLUTIONS and attributes.get("group", 1) > 1 and op.operands[1] in arrays:
        attributes["group"] = math.gcd(attributes["group"], len(arrays[op.operands[1]]))
    if op.kind in _RECURRENT and op.operands[2] in arrays:
        attributes["hidden_size"] = arrays[op.operands[2]].shape[-1]
    return attributes


def with_tensors(example: Example, change: Callable[[int, np.ndarray], np.ndarray]) -> Example:
    """`change` gets each tensor with its position in `tensors_of`."""
    program = example.program
    names = [name for name in program.input_names if isinstance(example.inputs.get(name), np.ndarray)]
    inputs = example.inputs | {
        name: np.array(change(position, example.inputs[name])) for position, name in enumerate(names)
    }
    holders = [(op, data) for op in program.walk() if (data := _data(op)) is not None]
    changed: dict[Value | None, np.ndarray] = {
        op.results[0]: np.asarray(change(position, data))
        for position, (op, data) in enumerate(holders, start=len(names))
    }

    arrays = changed | {value: inputs[value.name] for value in program.body.arguments if value.name in names}

    def update(op: Op) -> Op:
        attributes = _restated(op, arrays)
        if op.results and op.results[0] in changed:
            data = changed[op.results[0]]
            attributes["value"] = tuple(data.tolist()) if op.kind == "pd_op.full_int_array" else data
        return op._replace(attributes=attributes)

    is_reshaped = any(
        old.shape != new.shape
        for old, new in zip(tensors_of(example), [*(inputs[n] for n in names), *changed.values()], strict=True)
    )
    body = surgery.substituted(program.body, lambda value: value, update)
    if is_reshaped:
        body = surgery.retyped(
            body, lambda value: type_of_array(arrays[value]) if value in arrays else surgery.loosened(value.type)
        )
    return Example(Program(body, program.output_names, program.attributes), inputs)


def _is_shape(x: np.ndarray) -> bool:
    return x.dtype.kind == "i" and x.ndim == 1 and x.size <= _LONGEST_SHAPE_VECTOR


def _everywhere(example: Example, select: Selection) -> Candidates:
    """Along every axis of every tensor. Short integer vectors may be shapes or indices, or may be plain data."""

    def as_data(_: int, x: np.ndarray) -> np.ndarray:
        for axis in range(x.ndim):
            x = np.take(x, np.array(select(x.shape[axis]), np.intp), axis)
        return x

    def as_shapes(position: int, x: np.ndarray) -> np.ndarray:
        if not _is_shape(x):
            return as_data(position, x)
        return np.array([len(select(n)) if n > 1 else n for n in x.tolist()], x.dtype)

    yield with_tensors(example, as_shapes)
    if any(map(_is_shape, tensors_of(example))):
        yield with_tensors(example, as_data)


def _at_most(most: int, extent: int) -> range:
    return range(min(extent, most))


def _divided(divisor: int, extent: int) -> range:
    return range(extent if extent % divisor else extent // divisor)


def _where_extent_is(wanted: int, kept: Sequence[int], extent: int) -> Sequence[int]:
    return kept if extent == wanted else range(extent)


def _parts(extent: int) -> list[tuple[int, ...]]:
    """The positions to keep along an axis: the first alone, and then all but a half, a quarter and so on."""
    every = range(extent)
    gaps = itertools.islice(chunks(every), _MOST_GAPS)
    return list(dict.fromkeys([(0,), *((*every[: gap[0]], *every[gap[-1] + 1 :]) for gap in gaps)]))


def smaller_shapes(example: Example, _: Values) -> Candidates:
    """Equal extents usually have to stay equal, and multiples stay multiples, so they first shrink together."""
    tensors = tensors_of(example)
    extents = sorted({n for x in tensors for n in x.shape if n > 1}, reverse=True)
    for most in (1, 2):
        yield from _everywhere(example, partial(_at_most, most))
    for extent in extents:
        yield from _everywhere(example, partial(_divided, extent))
    for extent in extents:
        for kept in _parts(extent):
            yield from _everywhere(example, partial(_where_extent_is, extent, kept))
    for position, tensor in enumerate(tensors):
        for axis, extent in enumerate(tensor.shape):
            for kept in _parts(extent)[:3] if extent > 1 else ():
                yield with_tensors(example, _only(position, partial(np.take, indices=kept, axis=axis)))


def _only(position: int, change: Callable[[np.ndarray], np.ndarray]) -> Callable[[int, np.ndarray], np.ndarray]:
    return lambda own, x: change(x) if own == position else x


def _all_data(change: Callable[[np.ndarray], np.ndarray]) -> Callable[[int, np.ndarray], np.ndarray]:
    return lambda _, x: x if _is_shape(x) or x.dtype == object else change(x)


def _pattern(x: np.ndarray) -> np.ndarray:
    """Small whole numbers of both signs that depend on the position alone."""
    steps = np.arange(x.size).reshape(x.shape) * 5 % 7
    return np.asarray(steps - 3 if as_dtype(x.dtype).is_float else steps % 2).astype(x.dtype)


def _rounded(decimals: int) -> Callable[[np.ndarray], np.ndarray]:
    def change(x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return (
                np.asarray(np.round(x.astype(np.float64), decimals)).astype(x.dtype)
                if as_dtype(x.dtype).is_float
                else x
            )

    return change


_SIMPLE_FORMS: list[Callable[[np.ndarray], np.ndarray]] = [
    np.ones_like,
    np.zeros_like,
    _pattern,
    _rounded(0),
    _rounded(1),
]


def complexity(x: np.ndarray) -> int:
    """0 for the simplest values. Real weights get the highest number."""
    if x.dtype == object:
        return 0
    return next(
        (rank for rank, form in enumerate(_SIMPLE_FORMS) if form(x).tobytes() == x.tobytes()), len(_SIMPLE_FORMS)
    )


def simpler_values(example: Example, _: Values) -> Candidates:
    tensors = tensors_of(example)
    for form in _SIMPLE_FORMS if len(tensors) > 1 else ():
        yield with_tensors(example, _all_data(form))
    for position, tensor in sorted(enumerate(tensors), key=lambda pair: -pair[1].size):
        yield from (with_tensors(example, _only(position, form)) for form in _SIMPLE_FORMS[: complexity(tensor)])


def size_of(example: Example) -> tuple[int, ...]:
    """Only a strictly smaller candidate is taken, which is why a reduction ends."""
    tensors, program = tensors_of(example), example.program
    return (
        len(surgery.working_ops(program.walk())),
        len(program.output_names),
        sum(x.size for x in tensors),
        sum(map(complexity, tensors)),
    )
