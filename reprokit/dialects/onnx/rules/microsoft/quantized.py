"""Ops on 8-bit tensors. Each QLinear op is a float op between a dequantization and a quantization."""

from reprokit import loops
from reprokit.dialects.onnx.rules import neural, quantization, recurrent
from reprokit.dialects.onnx.rules.microsoft.common import Flag, contrib_op, required, with_bias
from reprokit.dialects.onnx.rules.neural import AutoPad
from reprokit.dialects.onnx.rules.quantization import centred, dequantize_linear, single
from reprokit.dialects.onnx.rules.recurrent import Direction, Names
from reprokit.ir.types import DType, float32
from reprokit.loops import Cast, Select, Tensor
from reprokit.loops.approximations import approximate
from reprokit.ops import activations, reduction, shapes
from reprokit.ops.contraction import matmul, swap_last_axes
from reprokit.ops.rules import Floats, Ints, normalize_axis
from reprokit.ops.traits import Traits

# The definitions leave open which way a half rounds, and whether the zero point is added first. In steps of the
# result, this is a few roundings of a float32 as large as 255.
_TIE_MARGIN = 2.0**-13


@contrib_op("QuantizeLinear", rounds=False, traits=Traits(undefined=quantization.nan_to_integer))
def quantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return quantization.quantize_linear(x, scale, zero, axis=axis)


@contrib_op("DequantizeLinear", rounds=False)
def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return dequantize_linear(x, scale, zero, axis=axis)


def _real(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """For one scale and one zero point."""
    return dequantize_linear(x, shapes.reshape(scale, ()), None if zero is None else shapes.reshape(zero, ()))


def _requantized(y: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    return quantization.quantized(approximate(y / shapes.reshape(scale, ()), _TIE_MARGIN), single(zero), dtype)


@contrib_op("QLinearAdd", rounds=False)
def add(
    a: Tensor, a_scale: Tensor, a_zero: Tensor | None, b: Tensor, b_scale: Tensor, b_zero: Tensor | None,
    scale: Tensor, zero: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return _requantized(_real(a, a_scale, a_zero) + _real(b, b_scale, b_zero), scale, zero, a.dtype)


@contrib_op("QLinearMul", rounds=False)
def multiply(
    a: Tensor, a_scale: Tensor, a_zero: Tensor | None, b: Tensor, b_scale: Tensor, b_zero: Tensor | None,
    scale: Tensor, zero: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return _requantized(_real(a, a_scale, a_zero) * _real(b, b_scale, b_zero), scale, zero, a.dtype)


@contrib_op("QLinearWhere", rounds=False)
def where(
    condition: Tensor, a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
    scale: Tensor, zero: Tensor,
) -> Tensor:  # fmt: skip
    return _requantized(Select(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero, a.dtype)


@contrib_op("QLinearConcat", rounds=False)
def concatenate(scale: Tensor, zero: Tensor, *operands: Tensor, axis: int) -> Tensor:
    """Each part is followed by its scale and its zero point."""
    parts = [_real(*part) for part in zip(operands[::3], operands[1::3], operands[2::3], strict=True)]
    return _requantized(shapes.concatenate(*parts, axis=axis), scale, zero, zero.dtype)


@contrib_op("QLinearSigmoid", rounds=False)
def sigmoid(x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return _requantized(loops.sigmoid(_real(x, x_scale, x_zero)), scale, zero, x.dtype)


@contrib_op("QLinearLeakyRelu", rounds=False)
def leaky_relu(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None, *,
    alpha: float = 0.009999999776482582,
) -> Tensor:  # fmt: skip
    return _requantized(activations.leaky_relu(_real(x, x_scale, x_zero), alpha), scale, zero, x.dtype)


@contrib_op("QLinearSoftmax", rounds=False)
def softmax(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor, *, opset: int, axis: int = -1
) -> Tensor:
    """Before opset 13, Softmax ran over `axis` and all later axes together."""
    axis = normalize_axis(axis, x.ndim)
    real = _real(x, x_scale, x_zero)
    y = reduction.softmax(shapes.reshape(real, (*x.shape[:axis], -1)) if opset < 13 else real, axis=axis)
    return _requantized(shapes.reshape(y, x.shape), scale, zero, x.dtype)


def _channels_first(x: Tensor, channels_last: int) -> Tensor:
    return shapes.move_axis(x, -1, 1) if channels_last else x


def _channels_back(y: Tensor, channels_last: int) -> Tensor:
    return shapes.move_axis(y, 1, -1) if channels_last else y


@contrib_op("QLinearGlobalAveragePool", rounds=False)
def global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor, *, channels_last: Flag = 0
) -> Tensor:
    y = neural.global_average_pool(_channels_first(_real(x, x_scale, x_zero), channels_last))
    return _requantized(_channels_back(y, channels_last), scale, zero, x.dtype)


@contrib_op("QLinearAveragePool", rounds=False)
def average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None, *,
    kernel_shape: Ints, auto_pad: AutoPad = "NOTSET", ceil_mode: int = 0, channels_last: Flag = 0,
    count_include_pad: int = 0, pads: Ints = (), strides: Ints = (),
) -> Tensor:  # fmt: skip
    y = neural.average_pool(
        _channels_first(_real(x, x_scale, x_zero), channels_last), kernel_shape=kernel_shape, auto_pad=auto_pad,
        ceil_mode=ceil_mode, count_include_pad=count_include_pad, pads=pads, strides=strides,
    )  # fmt: skip
    return _requantized(_channels_back(y, channels_last), scale, zero, x.dtype)


@contrib_op("NhwcMaxPool")
def channels_last_max_pool(
    x: Tensor, *,
    kernel_shape: Ints, auto_pad: AutoPad = "NOTSET", ceil_mode: int = 0, dilations: Ints = (), pads: Ints = (),
    strides: Ints = (),
) -> Tensor:  # fmt: skip
    y, *_ = neural.max_pool(
        _channels_first(x, True), kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode,
        dilations=dilations, pads=pads, strides=strides,
    )  # fmt: skip
    return _channels_back(y, True)


@contrib_op("QLinearConv", rounds=False, traits=neural.convolution_traits(3))
def conv(
    x: Tensor, *operands: Tensor, auto_pad: AutoPad = "NOTSET", channels_last: Flag = 0, dilations: Ints = (),
    group: int = 1, kernel_shape: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Tensor:  # fmt: skip
    y = quantization.qlinear_conv(
        _channels_first(x, channels_last), *operands,
        auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    return _channels_back(y, channels_last)


@contrib_op("QGemm", rounds=False)
def gemm(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, c: Tensor | None = None,
    scale: Tensor | None = None, zero: Tensor | None = None, *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    """`c` is on the scale of the product. Without `scale`, the result is in floats."""
    left, right = (swap_last_axes(x) if is_transposed else x for x, is_transposed in ((a, transA), (b, transB)))
    total = quantization.matmul_integer(left, right, a_zero, b_zero)
    total = total if c is None else total + shapes.broadcast_to(c, total.shape)
    y = Cast(float32, total) * (alpha * single(a_scale) * single(b_scale))
    if scale is None and zero is None:
        return y
    return _requantized(y, required("y_scale", scale), zero, required("y_zero_point", zero).dtype)


@contrib_op("MatMulIntegerToFloat", rounds=False)
def matmul_integer_to_float(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, a_zero: Tensor | None = None,
    b_zero: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    total = Cast(float32, matmul(centred(a, single(a_zero)), centred(b, single(b_zero))))
    factor = shapes.broadcast_to(single(a_scale) * single(b_scale), total.shape)
    return Cast(a_scale.dtype, with_bias(total * factor, bias))


@contrib_op("DynamicQuantizeMatMul", rounds=False)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    quantized, a_scale, a_zero = quantization.dynamic_quantize_linear(a)
    return matmul_integer_to_float(quantized, b, a_scale, b_scale, a_zero, b_zero, bias)


def _quantized_by_the_runtime(x: Tensor) -> Tensor:
    """A runtime quantizes `x` in parts of its own choice, so all that is certain is the size of the steps."""
    span = loops.maximum(reduction.max_(x), 0) - loops.minimum(reduction.min_(x), 0)
    return approximate(x, span / (2 * 255))


def _recurrent_weights(weights: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """They are stored transposed, with one scale for each direction or for each of its columns."""
    by_column = (weights.shape[0], 1, -1)
    offsets = centred(weights, shapes.reshape(zero, by_column))
    return swap_last_axes(Cast(float32, offsets) * shapes.reshape(scale, by_column))


@contrib_op("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Tensor, weights: Tensor, recurrence: Tensor, bias: Tensor | None, lengths: Tensor | None,
    initial_hidden: Tensor | None, initial_memory: Tensor | None, peepholes: Tensor | None, weights_scale: Tensor,
    weights_zero: Tensor, recurrence_scale: Tensor, recurrence_zero: Tensor, *,
    activation_alpha: Floats = (), activation_beta: Floats = (), activations: Names = (), clip: float | None = None,
    direction: Direction = "forward", hidden_size: int | None = None, input_forget: Flag = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    operands = (
        _quantized_by_the_runtime(x),
        _recurrent_weights(weights, weights_scale, weights_zero),
        _recurrent_weights(recurrence, recurrence_scale, recurrence_zero),
        bias,
        lengths,
    )
    options = recurrent.Options(activation_alpha, activation_beta, activations, clip, direction, hidden_size, 0)
    initial = [initial_hidden, initial_memory]
    return recurrent.run_lstm(operands, initial, peepholes, input_forget, options, _quantized_by_the_runtime)
