"""Mixtures of experts: each token goes through the few feed-forward networks that a router scores highest."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from reprokit import loops
from reprokit.dialects.onnx.rules.microsoft.common import Flag, contrib_op, refuse_inputs, require_shape, required
from reprokit.dialects.onnx.rules.microsoft.packed_weights import Bits, at_accuracy_level, block_quantized
from reprokit.errors import UnsupportedError
from reprokit.ir.graph import Op
from reprokit.loops import Expr, Tensor, Var, compute
from reprokit.ops import activations, reduction, shapes
from reprokit.ops.contraction import matmul, swap_last_axes
from reprokit.ops.ordering import top_k
from reprokit.ops.rules import wide
from reprokit.ops.traits import Traits, Undefined, Values

ActivationType = Literal["relu", "gelu", "silu", "identity", "swiglu"]
Layer = Callable[[Tensor], Tensor]
"""All experts' products, from [experts, tokens, features] to the same form."""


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


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    return y + shapes.expand_dims(require_shape("experts_bias", bias, (y.shape[0], y.shape[2])), axes=(1,))


def _mixture(x: Tensor, logits: Tensor, k: int, normalizes: int, network: Layer) -> Tensor:
    """Every expert runs on every token, which keeps the shapes fixed. Only the chosen ones' results are read."""
    rows = shapes.reshape(wide(x), (math.prod(x.shape[:-1]), x.shape[-1]))
    logits = wide(require_shape("router_probs", logits, (rows.shape[0], logits.shape[-1])))
    best, chosen = top_k(logits, k, 1, largest=True)
    if normalizes:
        shares = reduction.softmax(best)
    else:
        shares = loops.exp(best - reduction.log_sum_exp(logits, axes=(1,), keepdims=True))
    shape = (logits.shape[1], *rows.shape)
    results = require_shape("fc2_experts_weights", network(shapes.broadcast_to(rows, shape)), shape)

    def element(token: Var, feature: Var) -> Expr:
        rank = loops.reduce_axis(k)
        return loops.sum(shares[token, rank] * results[chosen[token, rank], token, feature], rank)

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

    def network(rows: Tensor) -> Tensor:
        inner = activate(_biased(matmul(rows, swap_last_axes(wide(first))), first_bias))
        return _biased(matmul(inner, swap_last_axes(wide(second))), second_bias)

    return _mixture(x, logits, k, normalize_routing_weights, network)


def _packed_product(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block_size: int, accuracy_level: int
) -> Tensor:
    """Without a block size, each row of the weights is one block."""
    (experts, tokens, depth), columns = x.shape, packed.shape[1]
    require_shape("experts_weights", packed, (experts, columns, depth * bits // 8))
    block_size = block_size or depth
    scales = shapes.reshape(scales, (experts, columns, depth // block_size))
    if zeros is not None:
        if scales.shape[2] == 1:
            raise UnsupportedError("Zero points without blocks are not implemented.")
        require_shape("zero_points", zeros, (experts, columns, -(-scales.shape[2] * bits // 8)))
    weight = block_quantized(packed, scales, zeros, bits, lambda k: k // block_size)
    x = at_accuracy_level(x, accuracy_level, block_size)

    def element(expert: Var, token: Var, column: Var) -> Expr:
        k = loops.reduce_axis(depth)
        return loops.contract(x[expert, token, k], weight(expert, column, k), k)

    return compute((experts, tokens, columns), element)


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
    refuse_inputs(fc3_zero_points=third_zeros, router_weights=router_weights)
    if any(scale is not None for scale in float_scales):
        raise UnsupportedError("Its global_scale, act_scale and act_block_scale inputs are not implemented.")
    activate = _Activation(activation_type, activation_alpha, activation_beta, swiglu_fusion, swiglu_limit)
    # The definition allows int8 activations only with blocks: for 8 bits always, and otherwise at level 4.
    may_quantize = block_size > 0 and (expert_weight_bits == 8 or accuracy_level == 4)
    packing = expert_weight_bits, block_size, 4 if may_quantize else 0

    def network(rows: Tensor) -> Tensor:
        inner = _packed_product(rows, first, required("fc1_scales", first_scales), first_zeros, *packing)
        inner = activate(_biased(inner, first_bias))
        outer = _packed_product(inner, second, required("fc2_scales", second_scales), second_zeros, *packing)
        return _biased(outer, second_bias)

    return _mixture(x, logits, k, normalize_routing_weights, network)
