"""Models in float16 and int8, made by ONNX Runtime's own tools, and advice that those tools take."""

import ast
import copy

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.onnx_model import OnnxModel

import reprokit as rk
from tests.debug.comparing.models import X, model, names, node, perceptron, snr_on_onnx_runtime, typed


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([X])

    def get_next(self):
        return next(self.feeds, None)


def quantized(original, form, folder, **options):
    """To unsigned bytes, since ONNX Runtime's kernels for signed weights saturate on x86 CPUs that lack VNNI."""
    source, target = folder / "float.onnx", folder / "int8.onnx"
    onnx.save(original, source)
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8, **options)
    else:
        options |= {"quant_format": quantization.QuantFormat[form], "op_types_to_quantize": ["MatMul", "Add"]}
        options |= dict.fromkeys(("weight_type", "activation_type"), quantization.QuantType.QUInt8)
        quantization.quantize_static(source, target, Calibration(), **options)
    return onnx.load(target)


def halved(original, **options):
    half = OnnxModel(copy.deepcopy(original))
    half.convert_float_to_float16(use_symbolic_shape_infer=False, **options)
    half.topological_sort()
    return half.model


def keywords(advice):
    name, _, value = advice.argument.partition("=")
    return {name: ast.literal_eval(value)}


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_the_advice_gains_what_it_says_when_the_quantizer_gets_it(form, tmp_path):
    original = perceptron(4, outliers=[2])
    int8 = quantized(original, form, tmp_path)
    found = rk.compare(original, int8, X)
    assert found.exit_status == 1 and "product2" in found.sources[0].replaces
    assert {source.cause for source in found.sources} == {"quantization"}
    assert {"product0", "sum0", "tanh0"} <= {own.left for own in found.tensors}
    advice, after = found.advice, quantized(original, form, tmp_path, **keywords(found.advice))
    assert "product2" in advice.keep and advice.snr_db_after > advice.snr_db_before + 5
    measured = [snr_on_onnx_runtime(original, own) for own in (int8, after)]
    assert measured == pytest.approx([advice.snr_db_before, advice.snr_db_after], abs=0.01 if form == "dynamic" else 3)


@pytest.mark.parametrize(("scale", "event"), [(300, "overflow"), (1e-4, "underflow")])
def test_ops_that_leave_the_range_of_float16_are_named_and_kept(scale, event):
    norm = [
        node("Mul", "x x", "square"),
        node("ReduceMean", "square axes", "mean"),
        node("Sqrt", "mean", "root"),
        node("Div", "x root", "unit"),
        node("Sin", "unit", "a"),
        node("Cos", "a", "y"),
    ]
    original, inputs = typed(model(*norm, axes=np.array([1]))), {"x": np.float32(scale) * X["x"]}
    found = rk.compare(original, halved(original, keep_io_types=True), inputs)
    assert found.exit_status == 1 and found.sources[0].name in ("square", "mean", "root")
    assert "square" in [source.name for source in found.sources if source.cause == f"float16 {event}"]
    assert found.advice.keep == ["square", "mean", "root"]
    mended = rk.compare(original, halved(original, keep_io_types=True, **keywords(found.advice)), inputs)
    assert found.tensors[-1].snr_db < 20 and min(mended.tensors[-1].snr_db, found.advice.snr_db_after) > 55


def test_inputs_and_outputs_in_float16_are_converted_and_moving_values_adds_no_error():
    nodes = [node("Transpose", "x", "turned"), node("Exp", "turned", "a"), node("Transpose", "a", "y")]
    original = typed(model(*nodes))
    half = halved(original, keep_io_types=False)
    found = rk.compare(original, half, X)
    assert (found.exit_status, names(found)[0], found.sources[0].cause) == (1, "a", "float16")
    assert "y" not in names(found) and 60 < found.tensors[-1].snr_db < 80
    allowed = rk.compare(original, half, X, policy=rk.Policy(precision="float16"))
    assert (allowed.exit_status, allowed.sources) == (0, [])


def test_a_change_that_the_noise_of_a_quantized_model_hides_is_still_a_difference(tmp_path):
    int8 = quantized(perceptron(4), "dynamic", tmp_path)
    other = copy.deepcopy(int8)
    (bias,) = (tensor for tensor in other.graph.initializer if tensor.name == "bias0")
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) * np.float32(1.05), "bias0"))
    found = rk.compare(int8, other, X)
    assert (found.exit_status, names(found), found.advice) == (1, ["sum0"], None)
