"""The tensors that an example holds, as inputs and as constants: listing them and changing them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from reprokit.ir.graph import Op, Value
from reprokit.ir.types import AnyType, DType, TensorType, TupleType, as_dtype, type_of_array
from reprokit.ops.rules import MISUSE
from reprokit.ops.traits import traits_of
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example, Values

Change = Callable[[np.ndarray], np.ndarray]
_LONGEST_SHAPE_VECTOR = 8


def is_float_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) and as_dtype(value.dtype).is_float


def may_be_shape(x: np.ndarray) -> bool:
    """A short integer vector may be a shape, axis numbers or padding, and not data."""
    return x.dtype.kind == "i" and x.ndim == 1 and x.size <= _LONGEST_SHAPE_VECTOR


def tensors_of(example: Example) -> dict[Value, np.ndarray]:
    """The inputs, and then the constants at any depth."""
    found = example.input_values()
    for op in filter(surgery.is_constant, example.program.walk()):
        found[op.results[0]] = traits_of(op).constant_value(op)
    return {value: tensor for value, tensor in found.items() if isinstance(tensor, np.ndarray)}


def _updated(op: Op, tensors: Mapping[Any, np.ndarray], is_reshaped: bool) -> Op:
    """A constant takes its new array. Any other op updates the attributes that repeat the shape of an operand."""
    traits = traits_of(op)
    if traits.is_constant:
        return traits.with_constant_value(op, tensors[op.results[0]]) if op.results[0] in tensors else op
    try:
        return traits.fitted_to_operands(op, [tensors.get(operand) for operand in op.operands]) if is_reshaped else op
    except MISUSE:
        # An operand has lost the axis that an attribute repeats. Our own run then rejects the candidate.
        return op


def _loosened(declared: AnyType, keep_rank: bool) -> AnyType:
    """With no extent declared, so that other shapes may flow through."""
    if isinstance(declared, TupleType):
        return TupleType(tuple(_loosened(element, keep_rank) for element in declared.elements))
    if isinstance(declared, TensorType) and declared.shape is not None:
        return TensorType(declared.dtype, (None,) * len(declared.shape) if keep_rank else None)
    return declared


def with_tensors(example: Example, change: Change, only: Value | None = None) -> Example:
    """With `change` made to every tensor, or to `only` one."""
    before = tensors_of(example)
    after = {value: np.asarray(change(x)) if only in (None, value) else x for value, x in before.items()}
    is_reshaped = any(after[value].shape != x.shape for value, x in before.items())
    keep_rank = all(after[value].ndim == x.ndim for value, x in before.items())

    def retype(value: Value) -> AnyType:
        if not is_reshaped:
            return value.type
        return type_of_array(after[value]) if value in after else _loosened(value.type, keep_rank)

    body = example.program.body
    inputs = example.inputs | {value.name: np.array(after[value]) for value in body.arguments if value in after}
    changed = surgery.retyped(body, retype, lambda op: _updated(op, after, is_reshaped))
    return example.with_body(changed)._replace(inputs=inputs)


def with_ranks_declared(example: Example, values: Values) -> Example:
    """Each tensor of unknown rank gets the rank that it has in `values`."""

    def retype(value: Value) -> AnyType:
        declared = value.type
        if (
            isinstance(declared, TensorType)
            and declared.shape is None
            and isinstance(x := values.get(value), np.ndarray)
        ):
            return TensorType(declared.dtype, (None,) * x.ndim)
        return declared

    return example.with_body(surgery.retyped(example.program.body, retype))


def with_dtype(example: Example, old: DType, new: DType) -> Example:
    """Every tensor and declared type of `old` becomes `new`. An attribute that names a dtype is left as it is."""

    def converted(x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return x.astype(new.numpy) if as_dtype(x.dtype) is old else x

    def retype(value: Value) -> AnyType:
        declared = value.type
        return (
            TensorType(new, declared.shape) if isinstance(declared, TensorType) and declared.dtype is old else declared
        )

    changed = with_tensors(example, converted)
    return changed.with_body(surgery.retyped(changed.program.body, retype))
