"""Mixtures of experts: each token goes through the few feed-forward networks that a router scores highest."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from reprokit import loops
from reprokit.dialects.onnx.rules.microsoft.common import Flag, contrib_op, refuse_inputs, require_shape, required
from reprokit.dialects.onnx.rules.microsoft.packed_weights import (
    Bits,
    Weight,
    at_accuracy_level,
    bit_field,
    block_quantized,
)
from reprokit.dialects.onnx.rules.microsoft.routing import Groups
from reprokit.errors import UnsupportedError
from reprokit.ir.graph import Op
from reprokit.ir.types import float32
from reprokit.loops import Cast, Expr, Select, Tensor, Var, compute
from reprokit.ops import activations, reduction, shapes
from reprokit.ops.indexing import reorder
from reprokit.ops.ordering import top_k
from reprokit.ops.rules import wide
from reprokit.ops.traits import Traits, Undefined, Values

ActivationType = Literal["relu", "gelu", "silu", "identity", "swiglu"]
Network = Callable[[Tensor, Tensor], Tensor]
"""From [groups, rows, features] and the expert of each group, to the same form."""


class _Activation(NamedTuple):
    name: ActivationType
    alpha: float
    beta: float
    fusion: int
    limit: float

    def __call__(self, x: Tensor) -> Tensor:
        if self.name == "swiglu":
            return self._swiglu(x)
        if self.name == "gelu":
            return loops.elementwise(activations.gelu, x, True)
        return x if self.name == "identity" else activations.relu(x) if self.name == "relu" else activations.swish(x)

    def _swiglu(self, x: Tensor) -> Tensor:
        """The gates alternate with the values."""
        if not self.fusion:
            raise UnsupportedError("SwiGLU with a swiglu_fusion of 0 is not implemented.")
        gate, value = (shapes.slice_(x, axis=2, start=start, step=2) for start in (0, 1))
        opening = activations.swish(loops.minimum(gate, self.limit), self.alpha)
        return opening * (loops.clip(value, -self.limit, self.limit) + self.beta)


def _expert_of(group: Var, experts: Tensor, weights: Tensor) -> Expr:
    """Clipped, so that the planner sees a choice among the weights, and can pack them all ahead."""
    return loops.clip(experts[group], 0, weights.shape[0] - 1)


def _product(x: Tensor, experts: Tensor, weights: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """Each group of rows times the weights of its own expert. `weight` reads one from `weights`."""
    (groups, rows, depth), columns = x.shape, weights.shape[1]
    if bias is not None:
        require_shape("experts_bias", bias, weights.shape[:2])

    def element(group: Var, row: Var, column: Var) -> Expr:
        k = loops.reduce_axis(depth)
        return loops.contract(x[group, row, k], weight(_expert_of(group, experts, weights), column, k), k)

    y = compute((groups, rows, columns), element)
    if bias is None:
        return y
    return compute(y.shape, lambda group, row, column: y[group, row, column] + bias[experts[group], column])


def _float_product(x: Tensor, experts: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    require_shape("experts_weights", weights, (*weights.shape[:2], x.shape[2]))
    return _product(x, experts, weights, lambda *index: Cast(x.dtype, weights[index]), bias)


def _shares(logits: Tensor, best: Tensor, chosen: Tensor, given: Tensor | None, normalizes: int) -> Tensor:
    if given is not None:
        shares = reorder(wide(require_shape("router_weights", given, logits.shape)), chosen, 1)
        total = reduction.sum_(shares, axes=(1,), keepdims=True)
        return Select(total > 0, shares / total, 0) if normalizes else shares
    if normalizes:
        return reduction.softmax(best)
    return loops.exp(best - reduction.log_sum_exp(logits, axes=(1,), keepdims=True))


def _mixture(
    x: Tensor, logits: Tensor, weights: tuple[Tensor, Tensor], k: int, normalizes: int, network: Network,
    given_shares: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`network` runs on the tokens that chose each expert. A row's result does not depend on the others."""
    rows, count = shapes.reshape(wide(x), (math.prod(x.shape[:-1]), x.shape[-1])), weights[0].shape[0]
    logits = wide(require_shape("router_probs", logits, (rows.shape[0], count)))
    require_shape("fc2_experts_weights", weights[1], (count, rows.shape[1], weights[1].shape[-1]))
    best, chosen = top_k(logits, k, 1, largest=True)
    shares, groups = _shares(logits, best, chosen, given_shares, normalizes), Groups.of(chosen, count)
    shape = (*groups.tokens.shape, rows.shape[1])
    grouped = compute(shape, lambda group, row, feature: rows[groups.tokens[group, row], feature])
    results = shapes.reshape(network(grouped, groups.experts), (groups.tokens.size, rows.shape[1]))

    def element(token: Var, feature: Var) -> Expr:
        rank = loops.reduce_axis(k)
        return loops.sum(shares[token, rank] * results[groups.rows[token, rank], feature], rank)

    return shapes.reshape(compute(rows.shape, element), x.shape)


def _tied_experts(op: Op, operands: Values, results: Values) -> Undefined:
    k, ranked = op.attributes.get("k", 1), np.sort(operands[1])[:, ::-1]
    is_tied = (ranked[:, k - 1 : k] == ranked[:, k : k + 1]).any(axis=1)
    return Undefined("the choice between experts with equal scores", [is_tied.reshape(*results[0].shape[:-1], 1)])


_ROUTED = Traits(undefined=_tied_experts)


@contrib_op("MoE", traits=_ROUTED)
def mixture_of_experts(
    x: Tensor, logits: Tensor, first: Tensor, first_bias: Tensor | None, second: Tensor,
    second_bias: Tensor | None = None, third: Tensor | None = None, third_bias: Tensor | None = None, *,
    k: int = 1, normalize_routing_weights: Flag = 0, activation_type: ActivationType = "relu",
    activation_alpha: float = 1.0, activation_beta: float = 0.0, swiglu_fusion: Flag = 0,
    swiglu_limit: float = math.inf, swiglu_limit_after_activation: Literal[0] = 0, use_sparse_mixer: Literal[0] = 0,
) -> Tensor:  # fmt: skip
    refuse_inputs(fc3_experts_weights=third, fc3_experts_bias=third_bias)
    activate = _Activation(activation_type, activation_alpha, activation_beta, swiglu_fusion, swiglu_limit)

    def network(rows: Tensor, experts: Tensor) -> Tensor:
        return _float_product(activate(_float_product(rows, experts, first, first_bias)), experts, second, second_bias)

    return _mixture(x, logits, (first, second), k, normalize_routing_weights, network)


def _packed_product(
    x: Tensor, experts: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, bits: int,
    block_size: int, accuracy_level: int,
) -> Tensor:  # fmt: skip
    """Without a block size, each row of the weights is one block, and the zero points are packed along the rows."""
    (count, columns, _), depth = packed.shape, x.shape[2]
    require_shape("experts_weights", packed, (count, columns, depth * bits // 8))
    block_size = block_size or depth
    scales = shapes.reshape(scales, (count, columns, depth // block_size))
    if zeros is not None and zeros.ndim == 2:
        by_row = require_shape("zero_points", zeros, (count, -(-columns * bits // 8)))
        zeros = compute(scales.shape, lambda expert, column, _: bit_field(by_row, (expert, column), bits), float32)
    elif zeros is not None:
        require_shape("zero_points", zeros, (count, columns, -(-scales.shape[2] * bits // 8)))
    weight = block_quantized(packed, scales, zeros, bits, lambda k: k // block_size)
    return _product(at_accuracy_level(x, accuracy_level, block_size), experts, packed, weight, bias)


@contrib_op("QMoE", traits=_ROUTED)
def quantized_mixture_of_experts(
    x: Tensor, logits: Tensor, first: Tensor, first_scales: Tensor | None, first_bias: Tensor | None, second: Tensor,
    second_scales: Tensor | None = None, second_bias: Tensor | None = None, third: Tensor | None = None,
    third_scales: Tensor | None = None, third_bias: Tensor | None = None, first_zeros: Tensor | None = None,
    second_zeros: Tensor | None = None, third_zeros: Tensor | None = None, router_weights: Tensor | None = None,
    *float_scales: Tensor | None,
    k: int = 1, normalize_routing_weights: Flag = 0, activation_type: ActivationType = "relu",
    activation_alpha: float = 1.0, activation_beta: float = 0.0, swiglu_fusion: Flag = 0,
    swiglu_limit: float = math.inf, swiglu_limit_after_activation: Literal[0] = 0, use_sparse_mixer: Literal[0] = 0,
    expert_weight_bits: Bits = 4, block_size: int = 0, accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    quant_type: Literal["int"] = "int", weights_prepacked: Literal[-1, 0] = -1,
) -> Tensor:  # fmt: skip
    refuse_inputs(fc3_experts_weights=third, fc3_scales=third_scales, fc3_experts_bias=third_bias)
    refuse_inputs(fc3_zero_points=third_zeros)
    if any(scale is not None for scale in float_scales):
        raise UnsupportedError("Its global_scale, act_scale and act_block_scale inputs are not implemented.")
    activate = _Activation(activation_type, activation_alpha, activation_beta, swiglu_fusion, swiglu_limit)
    # The definition allows int8 activations only with blocks: for 8 bits always, and otherwise at level 4.
    may_quantize = block_size > 0 and (expert_weight_bits == 8 or accuracy_level == 4)
    packing = expert_weight_bits, block_size, 4 if may_quantize else 0

    first_layer = first, required("fc1_scales", first_scales), first_zeros, first_bias
    second_layer = second, required("fc2_scales", second_scales), second_zeros, second_bias

    def network(rows: Tensor, experts: Tensor) -> Tensor:
        inner = activate(_packed_product(rows, experts, *first_layer, *packing))
        return _packed_product(inner, experts, *second_layer, *packing)

    return _mixture(x, logits, (first, second), k, normalize_routing_weights, network, router_weights)
