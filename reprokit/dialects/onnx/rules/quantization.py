"""Quantization, and arithmetic on quantized tensors."""

from typing import Any

from reprokit import loops
from reprokit.dialects.onnx.nodes import element_type
from reprokit.dialects.onnx.rules.common import onnx_op
from reprokit.dialects.onnx.rules.elementwise import convert
from reprokit.dialects.onnx.rules.neural import AutoPad, conv, convolution_traits
from reprokit.ir.graph import Op
from reprokit.ir.types import DType, ShapeError, as_dtype, float32, int32, uint8
from reprokit.loops import Cast, Select, Tensor, compute
from reprokit.loops.expressions import arithmetic_type
from reprokit.ops import contraction, reduction, shapes
from reprokit.ops.rules import Ints, normalize_axis, replaced, wide
from reprokit.ops.traits import Traits, Undefined, Values
from reprokit.ops.undefined import is_nan


def spread(parameter: Tensor, like: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole tensor, for each position along an axis, or for each block along it."""
    if parameter.size == 1:
        return shapes.reshape(parameter, ())
    if not block_size:
        return reduction.along_axis(parameter, axis, like)
    axis = normalize_axis(axis, like.ndim)
    if list(parameter.shape) != replaced(like.shape, axis, -(-like.shape[axis] // block_size)):
        raise ShapeError(f"{parameter!r} does not fit {like!r} in blocks of {block_size}.")
    return compute(like.shape, lambda *index: parameter[replaced(index, axis, index[axis] // block_size)])


def quantized(scaled: Tensor, zero: Any, dtype: DType, saturate: int = 1) -> Tensor:
    rounded = scaled if dtype.is_float else loops.rint(scaled)
    if zero is not None:
        offset = Cast(rounded.dtype, zero)
        rounded = Select(loops.equal(offset, 0), rounded, rounded + offset)
    return convert(rounded, dtype, saturate)


def nan_to_integer(op: Op, operands: Values, results: Values) -> Undefined | None:
    """The standard saturates every other float."""
    is_integer = as_dtype(results[0].dtype).is_integer
    return Undefined("a NaN that the integer type cannot hold", [is_nan(operands[0])]) if is_integer else None


@onnx_op("QuantizeLinear", rounds=False, traits=Traits(undefined=nan_to_integer))
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else uint8 if zero is None else zero.dtype
    working = scale.dtype if scale.dtype.is_float and scale.dtype.bits > 8 else float32
    if precision:
        working = element_type(precision)
    scaled = wide(Cast(working, Cast(working, x) / Cast(working, spread(scale, x, axis, block_size))))
    return quantized(scaled, None if zero is None else spread(zero, x, axis, block_size), dtype, saturate)


def centred(x: Tensor, zero: Tensor | None) -> Tensor:
    dtype = float32 if x.dtype.is_float else int32
    if zero is None:
        return Cast(dtype, x)
    # In one expression, so that the planner sees how few bits the difference has.
    return loops.elementwise(lambda value, offset: Cast(dtype, value) - Cast(dtype, offset), x, zero)


@onnx_op("DequantizeLinear", rounds=False)
def dequantize_linear(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    offsets = centred(x, None if zero is None else spread(zero, x, axis, block_size))
    working = arithmetic_type(dtype)
    return Cast(dtype, Cast(working, offsets) * Cast(working, spread(scale, x, axis, block_size)))


@onnx_op("DynamicQuantizeLinear", rounds=False)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = loops.minimum(reduction.min_(x), 0), loops.maximum(reduction.max_(x), 0)
    scale = Select(loops.equal(low, high), 1, (high - low) / 255)
    zero = Cast(uint8, loops.rint(-low / scale))
    return quantized(x / scale, zero, uint8), scale, zero


def _by_row(parameter: Tensor | None) -> Tensor | None:
    if parameter is not None and parameter.ndim == 1 and parameter.size > 1:
        return shapes.reshape(parameter, (-1, 1))
    return single(parameter)


def single(parameter: Any) -> Any:
    return shapes.reshape(parameter, ()) if parameter is not None and parameter.size == 1 else parameter


@onnx_op("MatMulInteger", rounds=False)
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return contraction.matmul(centred(a, _by_row(a_zero)), centred(b, single(b_zero)))


@onnx_op("QLinearMatMul", rounds=False)
def qlinear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    factor = _by_row(a_scale) * single(b_scale) / _by_row(scale)
    return quantized(Cast(float32, matmul_integer(a, b, a_zero, b_zero)) * factor, _by_row(zero), zero.dtype)


@onnx_op("ConvInteger", rounds=False, traits=convolution_traits(1))
def conv_integer(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    weights_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    filters = centred(weights, None if weights_zero is None else spread(weights_zero, weights, 0))
    return conv(
        centred(x, single(x_zero)),
        filters,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )


@onnx_op("QLinearConv", rounds=False, traits=convolution_traits(3))
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    weights_scale: Tensor,
    weights_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    total = conv_integer(
        x,
        weights,
        x_zero,
        weights_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    total = total if bias is None else total + reduction.along_axis(bias, 1, total)
    factor = single(x_scale) * spread(weights_scale, total, 1) / single(scale)
    return quantized(Cast(float32, total) * factor, single(zero), zero.dtype)
