"""Products with weights that are quantized in blocks and packed several to a byte.

A weight is an expression inside the contraction, never a tensor of its own, so that no plan stores it unpacked.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.onnx.rules.microsoft.common import Flag, contrib_op, with_bias
from reprokit.errors import UnsupportedError
from reprokit.ir.graph import Op
from reprokit.ir.types import ShapeError, float32, int32, uint8
from reprokit.loops import Cast, Constant, Expr, Tensor, Var, compute
from reprokit.loops.approximations import approximate
from reprokit.ops import reduction, shapes
from reprokit.ops.indexing import checked_indices
from reprokit.ops.rules import normalize_axis, replaced, wide
from reprokit.ops.traits import Traits, Values

Bits = Literal[2, 4, 8]
Weight = Callable[..., Expr]
"""From the index of a weight to its value."""
_RELATIVE_ERRORS = {2: 2.0**-11, 3: 2.0**-8}
"""For each accuracy level that allows it, the most that a rounding to float16 or bfloat16 changes a number by."""
_FP4_SIZES = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4], np.float32)
_FP4 = np.concatenate([_FP4_SIZES, -_FP4_SIZES])
# The quantiles of a normal distribution, from appendix E of the QLoRA paper.
_NF4 = np.array([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
], np.float32)  # fmt: skip


def _whole_parts(count: int, size: int) -> int:
    return -(-count // size)


def bit_field(packed: Tensor, index: Sequence[Any], bits: int) -> Expr:
    """An element of bytes that hold several along the last axis, starting from the lowest bits."""
    *outer, place = index
    byte = Cast(int32, packed[[*outer, place // (8 // bits)]])
    return (byte >> Cast(int32, place % (8 // bits) * bits)) & ((1 << bits) - 1)


def block_quantized(
    packed: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block_of: Callable[[Any], Any]
) -> Weight:
    """Weights in blocks along the last axis. Zero points are floats or packed too, and by default in mid-range."""

    def weight(*index: Any) -> Expr:
        block = [*index[:-1], block_of(index[-1])]
        if zeros is None:
            zero: Any = 1 << (bits - 1)
        else:
            zero = Cast(float32, zeros[block] if zeros.dtype.is_float else bit_field(zeros, block, bits))
        return (Cast(float32, bit_field(packed, index, bits)) - zero) * Cast(float32, scales[block])

    return weight


def _product(a: Tensor, weight: Weight, columns: int, depth: int) -> Tensor:
    """`weight` takes a column and then a position along the last axis of `a`."""
    if a.shape[-1:] != (depth,):
        raise ShapeError(f"{a!r} cannot be contracted with weights for {depth} features.")

    def element(*index: Var) -> Expr:
        k = loops.reduce_axis(depth)
        return loops.contract(a[[*index[:-1], k]], weight(index[-1], k), k)

    return compute((*a.shape[:-1], columns), element)


def at_accuracy_level(a: Tensor, level: int, block_size: int) -> Tensor:
    """From level 2 on, a runtime may round `a`, but need not. At level 4 it may quantize each block to int8."""
    if level < 2:
        return a
    if level in _RELATIVE_ERRORS:
        return approximate(a, abs(a) * _RELATIVE_ERRORS[level])
    blocks, leading = _whole_parts(a.shape[-1], block_size), (0,) * (a.ndim - 1)
    padded = shapes.pad(abs(a), before=(*leading, 0), after=(*leading, -a.shape[-1] % block_size))
    half_steps = reduction.max_(shapes.reshape(padded, (*a.shape[:-1], blocks, block_size)), axes=(-1,)) / (2 * 127)
    bounds = compute(a.shape, lambda *index: half_steps[[*index[:-1], index[-1] // block_size]])
    return approximate(a, bounds)


def _fitted_to_weights(op: Op, operands: Values) -> Op:
    a, weights = operands[:2]
    sizes = ({} if a is None else {"K": a.shape[-1]}) | ({} if weights is None else {"N": len(weights)})
    return op._replace(attributes={**op.attributes, **sizes})


@contrib_op("MatMulNBits", traits=Traits(fitted_to_operands=_fitted_to_weights))
def matmul_n_bits(
    a: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor | None = None, groups: Tensor | None = None,
    bias: Tensor | None = None, *,
    K: int, N: int, block_size: int, bits: Bits = 4, accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:  # fmt: skip
    """`groups` gives the block of each feature, for weights that were quantized in another order."""
    if not weights.size:
        # Empty weights stand for a projection that is left out, such as an adapter's.
        return with_bias(shapes.full((*a.shape[:-1], N), 0, float32), bias)
    blocks = _whole_parts(K, block_size)
    if zeros is not None:
        zeros = shapes.reshape(zeros, (N, blocks if zeros.dtype.is_float else _whole_parts(blocks * bits, 8)))
    if groups is not None:
        groups = checked_indices(shapes.split(groups, 0, [K, groups.size - K])[0], [blocks], negative=False)
    packed, scales = shapes.reshape(weights, (N, blocks * block_size * bits // 8)), shapes.reshape(scales, (N, blocks))
    weight = block_quantized(packed, scales, zeros, bits, lambda k: k // block_size if groups is None else groups[k])
    return with_bias(_product(at_accuracy_level(wide(a), accuracy_level, block_size), weight, N, K), bias)


@contrib_op("MatMulBnb4", ignored=["training_mode"])
def matmul_bnb4(
    a: Tensor,
    weights: Tensor,
    maxima: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Flag,
    transB: Literal[1] = 1,
) -> Tensor:
    """Each code picks one of 16 numbers, which its block's maximum scales. Blocks run on from row to row."""
    packed = shapes.reshape(weights, (_whole_parts(N * K, 2),))
    maxima = shapes.reshape(maxima, (_whole_parts(N * K, block_size),))
    numbers = Constant(_NF4 if quant_type else _FP4)

    def weight(row: Var, k: Var) -> Expr:
        position = row * K + k
        # The first code of a byte is in its high bits.
        code = (Cast(int32, packed[position // 2]) >> Cast(int32, 4 - position % 2 * 4)) & 15
        return numbers[code] * Cast(float32, maxima[position // block_size])

    return _product(wide(a), weight, N, K)


@contrib_op("GatherBlockQuantized", rounds=False)
def gather_block_quantized(
    data: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None, *,
    bits: Bits = 4, block_size: int = 128, gather_axis: int = 0, quantize_axis: int = 1,
) -> Tensor:  # fmt: skip
    """`bits` applies only to bytes. Any other type holds one weight in each element."""
    gathered, blocked = normalize_axis(gather_axis, data.ndim), normalize_axis(quantize_axis, data.ndim)
    is_packed = data.dtype is uint8
    shape = replaced(data.shape, data.ndim - 1, data.shape[-1] * (8 // bits if is_packed else 1))
    block_size = block_size or shape[blocked]
    blocks = replaced(shape, blocked, _whole_parts(shape[blocked], block_size))
    if is_packed and blocked != data.ndim - 1:
        raise UnsupportedError("A quantize_axis other than the last is not implemented for uint8.")
    scales = shapes.broadcast_to(scales, blocks)
    if zeros is not None:
        zeros = shapes.reshape(zeros, [*blocks[:-1], _whole_parts(blocks[-1] * bits, 8)] if is_packed else blocks)
    safe, end = checked_indices(indices, [shape[gathered]]), gathered + indices.ndim

    def stored(tensor: Tensor, index: list[Any]) -> Expr:
        return Cast(float32, bit_field(tensor, index, bits) if is_packed else tensor[index])

    def element(*index: Var) -> Expr:
        source = [*index[:gathered], safe[index[gathered:end]], *index[end:]]
        block = replaced(source, blocked, source[blocked] // block_size)
        zero = (1 << (bits - 1)) * is_packed if zeros is None else stored(zeros, block)
        return (stored(data, source) - zero) * Cast(float32, scales[block])

    return compute(replaced(shape, gathered, *indices.shape), element, scales.dtype)
