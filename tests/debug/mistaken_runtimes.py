"""Runtimes for `MODULE:FUNCTION`, each with a mistake of a kind that real ones make."""

import numpy as np
import onnx

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from tests.faulty_runtimes import healthy


def named(function):
    return f"{__name__}:{function.__name__}"


def nodes_of(graph, depth=0):
    for node in graph.node:
        yield node, depth
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_of(attribute.g, depth + 1)


def kinds_in(model):
    return {node.op_type for node, _ in nodes_of(model.graph)}


def exact(model, inputs):
    """Right in every bit, so that a test of `fuzz` meets only the mistakes that it plants."""
    return list(rk.run(from_model(model), inputs, "reference").values())


def _replaced(model, old, new, least_depth=0):
    for node, depth in nodes_of(model.graph):
        if node.op_type == old and depth >= least_depth:
            node.op_type = new
    return model


def tanh_as_sin(model, inputs):
    return healthy(_replaced(model, "Tanh", "Sin"), inputs)


def nested_tanh_as_sin(model, inputs):
    return healthy(_replaced(model, "Tanh", "Sin", least_depth=1), inputs)


def one_percent_off(model, inputs):
    return [x * x.dtype.type(1.01) for x in healthy(model, inputs)]


def tanh_as_sin_and_exp_slightly_off(model, inputs):
    for node in list(model.graph.node):
        if node.op_type == "Exp":
            node.op_type = "Pow"
            node.input.insert(0, "base")
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(2.72), "base"))
    return tanh_as_sin(model, inputs)


def softmax_on_the_last_axis(model, inputs):
    for node, _ in nodes_of(model.graph):
        if node.op_type == "Softmax":
            del node.attribute[:]
    return healthy(model, inputs)


def split_fused_wrongly(model, inputs):
    return (one_percent_off if {"Split", "Exp"} <= kinds_in(model) else healthy)(model, inputs)


def bad_fusion_and_bad_cos_of_ones(model, inputs):
    is_fused = {"Abs", "Cos"} <= kinds_in(model)
    has_only_ones = "Cos" in kinds_in(model) and all((x == 1).all() for x in inputs.values())
    return (one_percent_off if is_fused or has_only_ones else healthy)(model, inputs)


def cast_that_rounds(model, inputs):
    """Wrong for fractions. For NaN it gives a number of its own, as it may."""
    if kinds_in(model) != {"Cast"}:
        return healthy(model, inputs)
    return [np.asarray(np.rint(np.nan_to_num(x, nan=77))).astype(np.int32) for x in inputs.values()]


def division_off_by_one(model, inputs):
    """Wrong for large quotients. For a divisor of 0 it gives a number of its own, as it may."""
    dividend, divisor = inputs.values()
    quotient = dividend // np.where(divisor == 0, 1, divisor)
    return [np.asarray(np.where(divisor == 0, 77, quotient + (quotient > 5)))]


def inverse_as_transpose(model, inputs):
    for node, _ in nodes_of(model.graph):
        if node.op_type == "Inverse":
            node.op_type, node.domain = "Transpose", ""
    return healthy(model, inputs)


def no_transpose(model, inputs):
    assert "Transpose" not in kinds_in(model), "no such kernel"
    return exact(model, inputs)


class Wordy(rk.Runtime):
    """Its errors begin with a line that says nothing."""

    def prepare(self, model, options):
        model = onnx.load(model)
        if kinds_in(model) & {"Floor", "Ceil"}:
            raise RuntimeError(f"Exception from core.cpp:\nthe rounding mode is not set, {len(model.graph.node)} nodes")
        if "Sin" in kinds_in(model):
            raise RuntimeError("Exception from core.cpp:\nthe table of sines is missing")
        if "Cos" in kinds_in(model):
            raise NotImplementedError("Exception from core.cpp:\nno kernel")
        return lambda inputs: exact(model, inputs)

    def headline(self, message):
        return message.splitlines()[-1]


def supports_nothing(model, inputs):
    raise NotImplementedError("no kernels have been written yet")


def _with_data(model, inputs, change):
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(np.asarray(change(onnx.numpy_helper.to_array(tensor))), tensor.name)
        )
    return model, {name: np.asarray(change(x)) for name, x in inputs.items()}


def in_32_bits(model, inputs):
    def narrowed(x):
        return x.astype(np.int32).astype(np.int64) if x.dtype == np.int64 else x

    return list(map(narrowed, exact(*_with_data(model, inputs, narrowed))))


def in_float32(model, inputs):
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    dtype = (
        next(iter(inputs.values())).dtype if inputs else onnx.numpy_helper.to_array(model.graph.initializer[0]).dtype
    )
    with np.errstate(all="ignore"):
        return [x.astype(dtype) for x in exact(*_with_data(model, inputs, lambda x: x.astype(np.float32)))]


def integers_in_float32(model, inputs):
    def rounded(x):
        return x.astype(np.float32).astype(np.int64).clip(-(2**31), 2**31 - 1).astype(x.dtype)

    return list(map(rounded, exact(*_with_data(model, inputs, rounded))))


def wrong_for_the_least_integer(model, inputs):
    return exact(*_with_data(model, inputs, lambda x: np.where(x == np.iinfo(x.dtype).min, 1, x)))


def reads_nan_as_zero(model, inputs):
    return exact(*_with_data(model, inputs, lambda x: np.where(x != x, np.zeros_like(x), x)))


def flushes_subnormals(model, inputs):
    return exact(*_with_data(model, inputs, lambda x: np.where(abs(x) < 1e-38, x * 0, x)))


def wrong_in_32_bit_range_too(model, inputs):
    return [np.zeros_like(x) + 5 for x in exact(model, inputs)]


def wrong_when_large(model, inputs):
    """Wrong only for programs of several ops, whichever they are."""
    outputs = exact(model, inputs)
    return [x + 1 for x in outputs] if len(model.graph.node) > 2 else outputs
