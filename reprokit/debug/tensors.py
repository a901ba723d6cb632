"""The tensors that an example holds, as inputs and as constants: listing them and changing them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from reprokit.ir.graph import Op, Value
from reprokit.ir.types import AnyType, TensorType, TupleType, as_dtype, type_of_array
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example

Change = Callable[[np.ndarray], np.ndarray]
_CONVOLUTIONS, _RECURRENT = ("onnx.Conv", "onnx.ConvTranspose"), ("onnx.LSTM", "onnx.GRU", "onnx.RNN")
_INTEGER_LIST = "pd_op.full_int_array"


def is_float_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) and as_dtype(value.dtype).is_float


def tensors_of(example: Example) -> dict[Value, np.ndarray]:
    """The inputs, and then the constants at any depth."""
    found = example.input_values()
    for op in filter(surgery.is_constant, example.program.walk()):
        stored = op.attributes.get("value")
        found[op.results[0]] = np.array(stored, np.int64) if op.kind == _INTEGER_LIST else stored
    return {value: tensor for value, tensor in found.items() if isinstance(tensor, np.ndarray)}


def _restated(op: Op, tensors: Mapping[Any, np.ndarray]) -> Op:
    """With the attributes that hold a tensor, or repeat the shape of its weights, brought in line with `tensors`."""
    attributes = dict(op.attributes)
    if op.results and (stored := tensors.get(op.results[0])) is not None:
        attributes["value"] = tuple(stored.tolist()) if op.kind == _INTEGER_LIST else stored
    if op.kind in _CONVOLUTIONS and (weights := tensors.get(op.operands[1])) is not None:
        if "kernel_shape" in attributes:
            attributes["kernel_shape"] = weights.shape[2:]
        if attributes.get("group", 1) > 1:
            attributes["group"] = math.gcd(attributes["group"], len(weights))
    if op.kind in _RECURRENT and (weights := tensors.get(op.operands[2])) is not None:
        attributes["hidden_size"] = weights.shape[-1]
    return op._replace(attributes=attributes)


def _loosened(declared: AnyType) -> AnyType:
    """With no extent declared, so that other shapes may flow through."""
    if isinstance(declared, TupleType):
        return TupleType(tuple(map(_loosened, declared.elements)))
    if isinstance(declared, TensorType) and declared.shape:
        return TensorType(declared.dtype, (None,) * len(declared.shape))
    return declared


def with_tensors(example: Example, change: Change, only: Value | None = None) -> Example:
    """With `change` made to every tensor, or to `only` one."""
    before = tensors_of(example)
    after = {value: np.asarray(change(x)) if only in (None, value) else x for value, x in before.items()}
    is_reshaped = any(after[value].shape != x.shape for value, x in before.items())

    def retype(value: Value) -> AnyType:
        if not is_reshaped:
            return value.type
        return type_of_array(after[value]) if value in after else _loosened(value.type)

    body = example.program.body
    inputs = example.inputs | {value.name: np.array(after[value]) for value in body.arguments if value in after}
    return example.with_body(surgery.retyped(body, retype, lambda op: _restated(op, after)))._replace(inputs=inputs)
