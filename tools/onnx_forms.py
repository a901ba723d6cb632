"""Single ONNX nodes in forms that the standard's node cases leave out: old opsets, rare options and rare ops."""

import numpy as np

import reprokit as rk
from reprokit.dialects.onnx.nodes import OPSETS
from reprokit.ir.types import SequenceType, UnknownType, tensor_type, type_of_array
from reprokit.selfcheck.inputs import drawn
from tools import classical_forms

X = drawn(2, 3, 4, 5)
_LENGTHS = np.int32([3, 1, 2, 3])
_SEQUENCE = (X[0], X[1, :2])


def _form(op_type, opset, *operands, outputs=1, **attributes):
    """A program and its inputs. A tuple of arrays is a sequence."""
    builder, inputs, values = rk.Builder(), {}, []
    for position, operand in enumerate(operands):
        name, is_sequence = f"x{position}", isinstance(operand, tuple)
        if operand is not None:
            inputs[name] = list(operand) if is_sequence else np.asarray(operand)
            declared = SequenceType(tensor_type("float32")) if is_sequence else type_of_array(inputs[name])
        values.append(None if operand is None else builder.input(name, declared))
    results = builder.op(f"onnx.{op_type}", values, attributes, [UnknownType()] * outputs).results
    return builder.finish({f"y{i}": result for i, result in enumerate(results)}, {OPSETS: {"": opset}}), inputs


def _scales(*spatial):
    return np.float32([1, 1, *spatial])


def _cell(directions, gates):
    shapes = ((gates * 2, 5), (gates * 2, 2), (gates * 4,))
    return [X[0], *(drawn(directions, *shape) / 4 for shape in shapes), _LENGTHS]


DEFINED = {
    "Softmax 11": _form("Softmax", 11, X, axis=1),
    "Softmax 13": _form("Softmax", 13, X, axis=1),
    "LogSoftmax 7": _form("LogSoftmax", 7, X),
    "Hardmax 11": _form("Hardmax", 11, X, axis=2),
    "Squeeze 11": _form("Squeeze", 11, X[:1], axes=[0]),
    "Unsqueeze 11": _form("Unsqueeze", 11, X, axes=[-1, 0]),
    "Clip 7": _form("Clip", 7, X, min=-0.5),
    "Clip 13 of infinities": _form("Clip", 13, np.float32([-np.inf, 1, np.inf])),
    "ReduceSum 11": _form("ReduceSum", 11, X, axes=[1]),
    "ReduceMean 13": _form("ReduceMean", 13, X, axes=[-1], keepdims=0),
    "Slice 9": _form("Slice", 9, X, starts=[1], ends=[99], axes=[2]),
    "Slice 13 backwards": _form("Slice", 13, X, [-99], [-100], [3], [-1]),
    "Pad 7": _form("Pad", 7, X, pads=[0, 1, 0, 2, 0, 0, -1, 1], value=2.0),
    "Split 11": _form("Split", 11, X, split=[1, 2], axis=1, outputs=2),
    "TopK 9": _form("TopK", 9, X, k=2, outputs=2),
    "Upsample 7": _form("Upsample", 7, X, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
    "Upsample 9": _form("Upsample", 9, X, _scales(3, 2)),
    "Resize 10 linear": _form("Resize", 10, X, _scales(2.5, 2), mode="linear"),
    "Resize 10 shrinking": _form("Resize", 10, X, _scales(0.6, 0.5)),
    "Resize 11 for TensorFlow": _form(
        "Resize", 11, X, X[0, 0, 0, :0], _scales(2, 3), mode="linear",
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    ),
    "Resize 13 by an inexact scale": _form("Resize", 13, X, None, _scales(0.6, 0.6), nearest_mode="floor"),
    "Resize 13 cubic": _form(
        "Resize", 13, X, None, None, [2, 3, 7, 3], mode="cubic", coordinate_transformation_mode="pytorch_half_pixel"
    ),
    "BatchNormalization 7": _form("BatchNormalization", 7, X, *np.abs(drawn(4, 3))),
    "Dropout 10": _form("Dropout", 10, X),
    "Scatter 9": _form("Scatter", 9, X[0, 0], [[1, 0, 2, 3, 1]], X[0, 0, :1]),
    "Gemm 7": _form("Gemm", 7, X[0, 0], X[0, 1], X[0, 0, :, :1], transB=1),
    "GroupNormalization 21": _form("GroupNormalization", 21, X, *drawn(2, 3), num_groups=3),
    "ConvTranspose 11": _form("ConvTranspose", 11, X, drawn(3, 2, 3, 4), strides=[2, 3], auto_pad="SAME_UPPER"),
    "MaxPool 12": _form("MaxPool", 12, X, kernel_shape=[2, 3], outputs=2),
    "LSTM 14": _form(
        "LSTM", 14, *_cell(2, 4), None, None, drawn(2, 6), hidden_size=2, direction="bidirectional", clip=1.5,
        outputs=3,
    ),
    "GRU 14": _form(
        "GRU", 14, *_cell(1, 3), hidden_size=2, direction="reverse", activations=["HardSigmoid", "Softsign"],
        activation_alpha=[0.25], activation_beta=[0.375], outputs=2,
    ),
    "ConcatFromSequence 11": _form("ConcatFromSequence", 11, _SEQUENCE, axis=0),
    "SequenceAt 11": _form("SequenceAt", 11, _SEQUENCE, -1),
    "SequenceEmpty 11": _form("SequenceEmpty", 11),
    "SequenceErase 11": _form("SequenceErase", 11, _SEQUENCE, 0),
    "SequenceLength 11": _form("SequenceLength", 11, _SEQUENCE),
}  # fmt: skip
"""Forms whose results any runtime should agree on."""

RANDOM = {
    "RandomUniform 21": _form("RandomUniform", 21, shape=[4000], low=1.0, high=3.0),
    "RandomUniformLike 21": _form("RandomUniformLike", 21, np.zeros(4000), seed=5.0),
    "RandomNormal 21": _form("RandomNormal", 21, shape=[4000], mean=2.0, scale=0.5),
    "RandomNormalLike 21": _form("RandomNormalLike", 21, np.zeros(4000, np.float32)),
    "Multinomial 21": _form("Multinomial", 21, np.float32([[0, 1, -1]]), sample_size=4000),
}
"""Forms on which runtimes agree only in the distribution."""

FORMS = DEFINED | RANDOM | classical_forms.FORMS
