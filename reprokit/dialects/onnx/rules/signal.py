"""Fourier transforms, as products with a matrix of roots of unity in float64. They take time n^2, not n log n."""

import math
from typing import Any

from reprokit import loops
from reprokit.dialects.onnx.nodes import element_type
from reprokit.dialects.onnx.rules.common import onnx_op, opset
from reprokit.ir.types import ShapeError, float64
from reprokit.loops import Cast, Select, Tensor, compute
from reprokit.loops.approximations import approximate
from reprokit.ops import shapes
from reprokit.ops.contraction import matmul
from reprokit.ops.lowering import integers
from reprokit.ops.reduction import sum_
from reprokit.ops.rules import normalize_axis, only

_FAST_TRANSFORM_ULPS = 8


def _transform(signal: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Transforms the axis before the last. The last axis holds the real part, and perhaps the imaginary part."""
    given, parts = signal.shape[-2:]
    if parts not in (1, 2) or length < 1:
        raise ShapeError(f"{signal!r} cannot be transformed with the length {length}.")
    half = length // 2 + 1
    used, count = min(given, half if inverse and onesided else length), half if onesided and not inverse else length
    turns = Cast(float64, shapes.arange(length)) * (2 * math.pi) / length
    cosines, sines = loops.cos(turns), loops.sin(turns) * (1 if inverse else -1)

    def factor(n: Any, part: Any, k: Any, wanted: Any) -> Any:
        root = n * k % length
        value = Select(part == wanted, cosines[root], Select(part == 0, sines[root], -sines[root]))
        # Each bin of a one-sided spectrum also counts for its conjugate, except the zero and Nyquist bins.
        if inverse and onesided:
            return value * Select((n == 0) | (2 * n == length), 1, loops.constant(2, float64))
        return value

    matrix = compute((used, parts, count, 1 if inverse and onesided else 2), factor)
    rows = shapes.reshape(Cast(float64, shapes.strided(signal, -2, 0, used)), (*signal.shape[:-2], used * parts))
    result = shapes.reshape(
        matmul(rows, shapes.reshape(matrix, (used * parts, count * matrix.shape[3]))),
        (*rows.shape[:-1], *matrix.shape[2:]),
    )
    # A fast transform mixes all samples in the signal's own type, so even a bin that is exactly zero gets an error.
    norms = shapes.expand_dims(loops.sqrt(sum_(rows * rows, axes=(-1,), keepdims=True)), axes=(-1,))
    result = approximate(result, norms * (_FAST_TRANSFORM_ULPS * 2.0 ** (-52 if signal.dtype is float64 else -23)))
    return Cast(signal.dtype, result / length if inverse else result)


@onnx_op("DFT")
def dft(
    x: Tensor,
    length: Tensor | None = None,
    along: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    if opset() >= 20:
        axis = -2 if along is None else integers(along)[0]
    axis = normalize_axis(axis, x.ndim)
    usual = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    moved = shapes.move_axis(x, axis, -2)
    return shapes.move_axis(
        _transform(moved, usual if length is None else integers(length)[0], bool(inverse), bool(onesided)), -2, axis
    )


@onnx_op("STFT")
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = signal if signal.ndim == 3 else shapes.expand_dims(signal, axes=(-1,))
    (batch, samples, parts), (step,) = signal.shape, integers(frame_step)
    usual = samples if window is None else window.size
    length = usual if frame_length is None else integers(frame_length)[0]
    frames = compute(
        (batch, (samples - length) // step + 1, length, parts), lambda b, f, n, p: signal[b, f * step + n, p]
    )
    return _transform(
        frames if window is None else frames * shapes.reshape(window, (length, 1)), length, False, bool(onesided)
    )


@onnx_op("MelWeightMatrix", rounds=False)
def mel_weight_matrix(
    bands: Tensor, dft_length: Tensor, rate: Tensor, lower: Tensor, upper: Tensor, *, output_datatype: int = 1
) -> Tensor:
    (count,), (length,) = integers(bands), integers(dft_length)
    low, high = (2595 * loops.log10(1 + Cast(float64, only(edge)) / 700) for edge in (lower, upper))
    mels = Cast(float64, shapes.arange(count + 2)) * ((high - low) / (count + 2)) + low
    bins = loops.floor((length + 1) * (700 * (10 ** (mels / 2595) - 1)) / Cast(float64, only(rate)))

    def weight(row: Any, band: Any) -> Any:
        here, left, centre, right = Cast(float64, row), bins[band], bins[band + 1], bins[band + 2]
        slope = Select(here < centre, (here - left) / (centre - left), (right - here) / (right - centre))
        return Select(here == centre, 1, Select((here > left) & (here < right), slope, 0))

    return compute((length // 2 + 1, count), weight, element_type(output_datatype))
