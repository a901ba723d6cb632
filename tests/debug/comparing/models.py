"""Small models, and what ONNX Runtime's own tools make of them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tests.support import model_of, normal

X = {"x": normal(8, 16)}


def node(op_type, inputs, output, **attributes):
    """It has the name of its result."""
    return helper.make_node(op_type, inputs.split(), [output], output, **attributes)


def model(*nodes, inputs=X, outputs=("y",), **constants):
    return model_of(list(nodes), inputs, list(outputs), initializers=constants)


def typed(untyped):
    """As the quantizer and the converter need it."""
    return onnx.shape_inference.infer_shapes(untyped)


def perceptron(layers=6, outliers=()):
    """An outlier among a layer's weights makes quantizing that layer coarse."""
    nodes, constants = [], {}
    for layer in range(layers):
        weights = normal(16, 16, seed=layer + 1) / 4
        weights[0, 0] = 12 if layer in outliers else weights[0, 0]
        constants |= {f"weights{layer}": weights, f"bias{layer}": normal(16, seed=layer + 20) / 4}
        nodes += [
            node("MatMul", f"{f'tanh{layer - 1}' if layer else 'x'} weights{layer}", f"product{layer}"),
            node("Add", f"product{layer} bias{layer}", f"sum{layer}"),
            node("Tanh", f"sum{layer}", f"tanh{layer}" if layer < layers - 1 else "y"),
        ]
    return typed(model(*nodes, **constants))


def with_constant(original, name, change):
    copy = onnx.ModelProto.FromString(original.SerializeToString())
    (tensor,) = (tensor for tensor in copy.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(numpy_helper.to_array(tensor)), np.float32), name))
    return copy


def snr_on_onnx_runtime(first, second, inputs=X):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    want, got = (
        onnxruntime.InferenceSession(own.SerializeToString(), options).run(None, inputs)[0] for own in (first, second)
    )
    return 20 * np.log10(np.linalg.norm(want) / np.linalg.norm(got - want))


def names(comparison):
    return [source.name for source in comparison.sources]
